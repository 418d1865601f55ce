"""Features of rows or columns, from a frame or a file."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
lazy import pandas as pd

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, spell
from qmc_dask.data.features import Encoder, FeatureTable, Words
from qmc_dask.display import counted
from qmc_dask.errors import InputError
from qmc_dask.store.locations import is_location

from . import listing, times
from .candidates import Candidate
from .formats import parquet, workbooks
from .layout.comments import is_comment
from .layout.dialects import sniff
from .layout.names import ends_in_id, role_of
from .layout.table import SUMMARY
from .options import BLANKS, Options, folded, number

BETWEEN_TAGS = "[|;,]"
AROUND_TAGS = " []'\""  # As in a list that was saved as text.
MOST_STRAYS = 0.25  # The share of words that a column of numbers may have.


def read_features(source: Any, role: str, count_known: Callable[[ids.Ids], int], like: Encoder | None) -> FeatureTable:
    """The role is "row" or "column". `like` is how a model's own were read."""
    try:
        frame = _frame(source).rename(columns=lambda name: folded(str(name).strip()))
        if frame.columns.has_duplicates:
            raise InputError(f"Two columns are called {frame.columns[frame.columns.duplicated()][0]!r}.")
        key = like.key if like and like.key in frame else _id_column(frame, role, count_known)
        return _table(frame if key is None else frame.set_index(key), key, like)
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
    if number(first[0]) is not None:
        return pd.DataFrame([first, *others], columns=range(1, dialect.width + 1)).set_index(1)
    frame = pd.DataFrame(others, columns=first)
    if first[0]:  # The lines then have no ids of their own.
        return frame.set_axis([""] * len(frame))
    return frame.iloc[:, 1:].set_axis(frame.iloc[:, 0].to_numpy())  # As pandas writes its index.


def _id_column(frame: pd.DataFrame, role: str, count_known: Callable[[ids.Ids], int]) -> str | None:
    """Or None for the index. Unless a name settles it, that is whichever holds the most known ids."""

    def known_in(cells: Any) -> int:
        with suppress(BadCell):
            return count_known(ids.code_ids(cells).decoded()) if pd.Index(cells.astype(str)).is_unique else 0
        return 0

    if frame.index.name is not None:
        return None
    if named := [x for x in frame if x == "id" or (role_of(x) == role and x.endswith("id"))]:
        return str(max(named, key=lambda x: (x != "id", known_in(frame[x]))))
    likely = [x for x in frame if x == frame.columns[0] or role_of(x) == role or ends_in_id(x)]
    found = {x: known_in(frame[x]) for x in likely if frame[x].dtype.kind in "iuO" and frame[x].map(np.isscalar).all()}
    best, in_index = max(found, key=found.__getitem__, default=None), known_in(frame.index)
    if (frame.index == "").all():
        return best
    if best is None or found[best] < max(in_index, 1):
        return None
    index = frame.index.astype(str)
    if found[best] == in_index and not any(
        index.equals(pd.Index(x).astype(str)) for x in (range(len(index)), frame[best])
    ):
        raise InputError(f"The ids could be the index or the column {best!r}. Give the right one the name 'id'.")
    return str(best)


def _table(frame: pd.DataFrame, key: str | None, like: Encoder | None) -> FeatureTable:
    if len(frame) > 1 and re.match(SUMMARY, last := str(frame.index[-1])):
        raise InputError(f"{last!r} looks like a summary of the other lines. Delete it.")
    names = ids.code_ids(frame.index).decoded()
    if (repeated := pd.Index(ids.to_array(names)).duplicated()).any():
        raise InputError(f"The id {ids.to_array(names)[repeated][0]} has several lines. Give its tags in one, as a|b.")
    worded = {x.column for x in like.features if x.word is not None} if like else set()
    columns = frame.reset_index(drop=True).items()
    return FeatureTable(
        names, key, {x: _cells(cells, x in worded or cells.dtype == "category") for x, cells in columns}
    )


def _cells(column: pd.Series, are_words: bool) -> np.ndarray | Words:
    if column.dtype.kind in "biuf" and not are_words:
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    text = column.astype(object).explode().dropna().map(lambda cell: spell(cell, 0).strip()).astype(str)
    text = text[~text.map(folded).isin(BLANKS)]
    if not are_words and text.index.is_unique and (numbers := _numbers(text)) is not None:
        return numbers.reindex(column.index).to_numpy()
    tags = text.map(folded).astype(str).str.split(BETWEEN_TAGS).explode().str.strip(AROUND_TAGS)
    return Words(tags.index.to_numpy()[tags != ""], tags.to_numpy(object)[tags != ""])


def _numbers(text: pd.Series) -> pd.Series | None:
    """If most cells are numbers or dates. A comma marks decimals if it ever stands where no thousands do."""
    decimal = "," if text.str.fullmatch(r"[-+0-9.]+,([0-9]{1,2}|[0-9]{4,})").any() else "."
    plain = text.str.normalize("NFKC").str.replace(r"[ '.]" if decimal == "," else "[ ',]", "", regex=True)
    numbers = plain.str.strip("$€£¥%").map(number).astype(float)
    if (is_date := text.str.fullmatch(times.DATE)).any():
        numbers[is_date] = times.seconds(text[is_date])
    if numbers.isna().mean() > MOST_STRAYS:
        return None
    if len(strays := text[numbers.isna()]):
        warnings.warn(
            f"The feature {text.name!r} holds numbers, so {counted(len(strays), 'cell')} such as {strays.iloc[0]!r} "
            "count as blank.",
            stacklevel=1,
        )
    return numbers
