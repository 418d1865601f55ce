"""Check the layout that was guessed, and the ids, against all the entries, and name the option that settles it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.data.cells import to_arrow
from qmc_dask.data.levels import MOST_LEVELS_BY_DEFAULT
from qmc_dask.errors import InputError
from qmc_dask.ingestion.layout.names import role_of
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.pieces import Source

from .strays import Histogram


def check_long(layout: Layout, row_ids: ids.Ids, column_ids: ids.Ids, histogram: Histogram) -> None:
    """In a wide table read by position, the second column holds answers, just as the third does."""

    def like_values(side: ids.Ids) -> bool:
        if not isinstance(side, np.ndarray) or not histogram.complete or len(side) > MOST_LEVELS_BY_DEFAULT:
            return False
        return bool(histogram.values[0] - 1 <= side[0] and side[-1] <= histogram.values[-1] + 1)

    size = histogram.size
    if not layout.has_values or size < (2 if layout.has_header else 8) or not like_values(column_ids):
        return
    one_line_each = len(row_ids) == size and size > 2
    # Without a header, row, column, value is the documented order, so it takes many repeats to doubt it.
    all_guessed = layout.has_header and len(layout.guessed) == 3
    if one_line_each or (like_values(row_ids) and (all_guessed or size > 2 * len(row_ids) * len(column_ids))):
        raise InputError(
            "The second column looks like answers and not like ids. If the table has one line per row and one "
            f"column per item, give --wide. If it is long, give {layout.as_flags()}."
        )


def warn_of_lookalikes(side: str, table: ids.Ids) -> None:
    """Ids are exact, so `Ann` and `ann.` are two. Where that is rare among them, it is more likely a slip."""
    if isinstance(table, np.ndarray):
        return
    keys = np.concatenate([_lookalike_keys(run) for run in ids.runs_of(table)])
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if 0 < (surplus := len(repeated)) <= max(2, len(table) / 4):
        first = keys[np.isin(keys, repeated).argmax()]
        example = table.take(to_arrow(np.flatnonzero(keys == first)[:2])).to_pylist()
        warnings.warn(
            f"{surplus:,} of the {side} ids differ from another only in letter case, width or a final stop, such as "
            f"{example[0]!r} and {example[1]!r}. They are kept apart; if they are one, spell them alike.",
            stacklevel=1,
        )


def _lookalike_keys(text: Any) -> np.ndarray:
    """As hashes, which take little room."""
    text = text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFKD")
    return np.fromiter(map(hash, pc.utf8_rtrim(pc.utf8_lower(text), ". ").to_pylist()), np.int64, len(text))


def check_order(sources: Sequence[Source]) -> None:
    """When a table was cut into files, only the first may have its header, and the others must not be guessed at."""
    layouts = [(source.layout, source.description) for source in sources if source.layout]
    named = {len(x.names): text for x, text in layouts if x.has_header and (x.row, x.column) != (0, 1)}
    for layout, text in layouts:
        if not layout.has_header and (layout.items or layout.guessed) and len(layout.names) in named:
            raise InputError(
                f"Two files disagree on their columns. {named[len(layout.names)]}; but {text}. Give each file a "
                "header, or for a long table give the positions with --row, --column and --value."
            )


def warn_of_unread_times(sources: Sequence[Source], duplicates: int) -> None:
    """They matter only if there is a later entry to be found."""
    layouts = [x.layout for x in sources if duplicates and x.layout and x.layout.time is None and not x.layout.items]
    if unread := [name for x in layouts for name in x.unused_names if role_of(name) == "time"]:
        warnings.warn(
            f"Of {duplicates:,} duplicates the last line was kept, since {unread[0]!r} holds no Unix times and no "
            "dates such as 2024-01-31. Write them so, or if they are numbers give --time.",
            stacklevel=1,
        )


def check_duplicates(sources: Sequence[Source], entries: int, duplicates: int) -> None:
    """Columns that were taken for ids on a guess are something else if they repeat. Clicks often do."""
    for source in sources if duplicates else ():
        if (layout := source.layout) is None or layout.row is None or not layout.has_values:
            continue
        if layout.items and "row" in layout.guessed:
            raise layout.repeated_ids(source.description)
        if {"row", "column"} & set(layout.guessed) and entries >= 10 and 2 * duplicates > entries:
            raise InputError(
                f"With the columns taken by position, {duplicates:,} of {entries:,} entries are duplicates "
                f"({source.description}). Name the right ones with --row, --column and --value. If these are right, "
                f"give {layout.as_flags()}."
            )
