"""Features of rows or columns, from a frame or a file."""

from typing import Any

import numpy as np
lazy import pandas as pd

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell
from qmc_dask.data.features import FeatureTable, Words
from qmc_dask.errors import InputError
from qmc_dask.store.locations import is_location

from . import listing
from .candidates import Candidate
from .formats import parquet, workbooks
from .layout.comments import is_comment
from .layout.dialects import sniff
from .layout.names import ends_in_id, role_of
from .options import BLANKS, Options, folded, number

BETWEEN_TAGS = "[|;,]"


def read_features(source: Any, role: str) -> FeatureTable:
    """The role is "row" or "column". Every fault is told with it."""
    try:
        return _table(_indexed(_frame(source), role, is_frame=not is_location(source)))
    except BadCell as fault:
        raise InputError(f"In the {role} features, record {fault.position + 1}: {fault.reason}.") from None
    except InputError as error:
        raise InputError(f"In the {role} features: {error}") from None


def _frame(source: Any) -> pd.DataFrame:
    if is_location(source):
        return pd.concat([_read(Candidate(file, Options(pairs=True))) for file in listing.expand(source)])
    if not isinstance(source, pd.DataFrame | pd.Series):
        raise InputError(f"Give a pandas frame indexed by id, or a file, and not {type(source).__name__}.")
    return pd.DataFrame(source)


def _read(candidate: Candidate) -> pd.DataFrame:
    if parquet.recognises(candidate):
        with parquet.reader(candidate.file) as opened:
            return opened.read().to_pandas()
    candidate = workbooks.as_text(candidate) if workbooks.recognises(candidate) else candidate
    dialect, _ = sniff(candidate.head, candidate.options)
    records = dialect.records(b"".join(data for _, data in candidate.text.spans(2**24)))
    lines = [(line, cells) for line, cells in records if any(cells) and not is_comment(cells)]
    titles = next((k for k, (_, cells) in enumerate(lines) if sum(map(bool, cells)) > 1), None)
    if titles is None:
        raise InputError(f"{candidate.file.name} needs a column of ids, and at least one more.")
    if uneven := [line for line, cells in lines[titles:] if len(cells) != dialect.width]:
        raise InputError(f"{candidate.file.name}, line {uneven[0]}: expected {dialect.width} fields.")
    first, *others = (cells for _, cells in lines[titles:])
    if number(first[0]) is None:
        return pd.DataFrame(others, columns=first)
    return pd.DataFrame([first, *others], columns=range(1, dialect.width + 1))


def _indexed(frame: pd.DataFrame, role: str, is_frame: bool) -> pd.DataFrame:
    """By its own index if that is more than line numbers; else by a column that is named as ids, or a file's first."""
    frame = frame.rename(columns=lambda name: folded(str(name).strip()))
    if frame.columns.has_duplicates:
        raise InputError(f"Two columns are called {frame.columns[frame.columns.duplicated()][0]!r}.")
    named = [x for x in frame if role_of(x) == role and x.endswith("id")] or [x for x in frame if x == "id"]
    named = named or [x for x in frame if role_of(x) == role or (x == frame.columns[0] and ends_in_id(x))]
    if frame.index.name is not None or not (named or not is_frame):
        return frame
    return frame.set_index(named[0] if named else frame.columns[0])


def _table(frame: pd.DataFrame) -> FeatureTable:
    names = ids.code_ids(frame.index).decoded()
    if (repeated := pd.Index(ids.to_array(names)).duplicated()).any():
        raise InputError(f"The id {ids.to_array(names)[repeated][0]} has several lines. Give its tags in one, as a|b.")
    return FeatureTable(names, {name: _cells(column.reset_index(drop=True)) for name, column in frame.items()})


def _cells(column: pd.Series) -> np.ndarray | Words:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind == "M":
        return (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds().to_numpy()
    text = column.astype(object).explode().dropna().map(lambda cell: folded(str(cell).strip())).astype(str)
    text = text[~text.isin(BLANKS)]
    if column.dtype != "category" and text.index.is_unique and (numbers := text.map(number)).notna().all():
        return numbers.reindex(column.index).to_numpy(float, na_value=np.nan)
    tags = text.str.split(BETWEEN_TAGS).explode().str.strip()
    return Words(tags.index.to_numpy()[tags != ""], tags.to_numpy(object)[tags != ""])
