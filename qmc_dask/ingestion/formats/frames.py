"""Tables with typed columns: pandas, Arrow and Dask frames."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.data.cells import BadCell
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion.layout.roles import choose
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import TABLE, Options
from qmc_dask.ingestion.pieces import PIECE, Piece, Source, piece_size

type Implied = dict[str, str | range]  # Columns that a table does not spell out: a constant, or a count.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def frame(table: Any, options: Options, tasks: int, name: str = "The table") -> Source:
    """A pandas frame or an Arrow table."""
    table, layout = recognise(table, options)
    across = max(1, len(layout.items))
    step = max(1, piece_size(len(table) * across, tasks) // across)
    cut = table.slice if isinstance(table, pa.Table) else lambda start, n: table.iloc[start : start + n]
    pieces = [Piece(parse, (cut(k, step), layout, options, name, k), PIECE) for k in range(0, len(table), step)]
    return Source(f"table, {layout.describe()}", pieces, layout=layout, takes=TABLE)


def dask_frame(lazy: Any, options: Options) -> Source:
    """Each partition is parsed by the task that computes it."""
    head = lazy.partitions[0].map_partitions(lambda part: part.head(100)).compute()
    _, layout = _recognise_frame(head, options, lazy.known_divisions or _has_own_ids(head))
    pieces = [Piece(_parse_partition, (part, layout, options, k), PIECE) for k, part in enumerate(lazy.to_delayed())]
    return Source(f"Dask frame, {layout.describe()}", pieces, layout=layout, takes=TABLE)


def recognise(table: Any, options: Options) -> tuple[Any, Layout]:
    """A table, with any index that holds ids among its columns, and its layout."""
    if not isinstance(table, pa.Table):
        return _recognise_frame(table, options, options.wide and _has_own_ids(table))
    implied = implied_columns(table.schema, len(table))
    table = extended(table, implied)
    return table, arrow_layout(table, implied, options)


def ordered_levels(table: Any, options: Options) -> list[Any] | None:
    """The categories of a long pandas frame's values, if they are text and their type gives their order."""
    if options.has_intervals or not any(getattr(kind, "ordered", False) for kind in table.dtypes):
        return None
    table, layout = recognise(table, options)
    if layout.value is None:
        return None
    kind = table.dtypes.iloc[layout.value]
    worded = getattr(kind, "ordered", False) and kind.categories.inferred_type == "string"
    return list(kind.categories) if worded else None


def implied_columns(schema: Any, height: int, partition: tuple[tuple[str, str], ...] = ()) -> Implied:
    """pandas stores an evenly spaced index as a note, and a partitioned folder has columns in its names."""
    implied: Implied = dict(partition)
    for note in _index_notes(schema):
        count = range(note["start"], note["stop"], note["step"]) if isinstance(note, dict) else None
        if count and len(count) == height and (note["name"] or count != range(height)):
            implied[str(note["name"] or "__index_level_0__")] = count
    return {name: value for name, value in implied.items() if name not in schema.names}


def extended(table: Any, implied: Implied, start: int = 0) -> Any:
    """Some of an Arrow table's lines, from `start` on, with its implied columns."""
    for name, value in implied.items():
        lines = start + np.arange(table.num_rows)
        column = pa.repeat(value, len(lines)) if isinstance(value, str) else pa.array(value.start + value.step * lines)
        table = table.append_column(name, column)
    return table


def arrow_layout(table: Any, implied: Implied, options: Options) -> Layout:
    index_names = [*_index_notes(table.schema), *(name for name, x in implied.items() if isinstance(x, range))]
    indexes = [k for k, name in enumerate(table.column_names) if name in index_names]
    names = ["" if _UNNAMED_INDEX.fullmatch(name) else name for name in table.column_names]
    columns = [column.to_pylist() for column in table.slice(0, _sample_size(len(names))).columns]
    layout = _layout(names, list(zip(*columns, strict=True)), indexes, options)
    if options.items is None and (keys := [names[k] for k in layout.items if names[k] in implied]):
        raise InputError(f"The folders are partitioned by {keys[0]!r}, which is no item. Give it to --drop or --row.")
    # Indexes and partitions come last, wherever they once stood.
    moved = [k for k in (getattr(layout, role) for role in layout.guessed) if k in indexes or names[k] in implied]
    if moved and len(layout.guessed) > 1:
        raise InputError(
            f"The column {names[moved[0]]!r} was an index or a partition, so its position says nothing. "
            "Name the columns with --row, --column and --value."
        )
    return layout


def fields_of(table: Any, layout: Layout) -> Callable[[int], Any]:
    """A table's columns by position. pandas is slow to hand out many, so numeric items are taken at once."""
    if not hasattr(table, "iloc"):
        return table.__getitem__
    items, columns = table.iloc[:, list(layout.items)], {}
    if all(kind.kind in "iuf" for kind in set(items.dtypes)):
        plain = all(isinstance(kind, np.dtype) for kind in set(items.dtypes))
        matrix = items.to_numpy() if plain else items.to_numpy(float, na_value=np.nan)
        columns = dict(zip(layout.items, matrix.T, strict=True))
    return lambda k: columns[k] if k in columns else table.iloc[:, k]


def parse(table: Any, layout: Layout, options: Options, name: str, start: int) -> Triples:
    try:
        return layout.triples(fields_of(table, layout), options)
    except BadCell as fault:
        raise InputError(f"{name}, record {start + fault.position + 1}: {fault.reason}.") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{name} has ids or values that are neither numbers nor text: {error}") from None


def _parse_partition(part: Any, layout: Layout, options: Options, number: int) -> Triples:
    if part.shape[1] < len(layout.names):
        part = part.reset_index(allow_duplicates=True)
    return parse(part, layout, options, f"Partition {number}", 0)


def _has_own_ids(table: Any) -> bool:
    """Whether an index without a name is more than line numbers, which repeat when frames are put together."""
    return bool(table.index.is_unique and not np.array_equal(table.index, np.arange(len(table))))


def _recognise_frame(table: Any, options: Options, has_own_ids: bool) -> tuple[Any, Layout]:
    names = list(table.index.names)
    needless = not (options.wide and has_own_ids) if names == [None] else len(names) == 1 and names[0] in table.columns
    if not needless:
        table = table.rename_axis([name or "" for name in names]).reset_index(allow_duplicates=True)
    head = table.iloc[: _sample_size(table.shape[1])]
    lines = np.where(head.isna(), "", head.to_numpy(object)).tolist()
    return table, _layout(list(table.columns), lines, [] if needless else list(range(len(names))), options)


def _index_notes(schema: Any) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", []))


def _sample_size(width: int) -> int:
    """The lines that are looked at to recognise a table."""
    return min(100, 10 + 10_000 // max(width, 1))


def _layout(names: list[Any], head: list[Any], indexes: list[int], options: Options) -> Layout:
    sample = [[_spelled(cell) for cell in line] for line in head]
    header = None if not options.wide and names == list(range(len(names))) else [str(name).strip() for name in names]
    layout = choose(header, sample, len(names), options, indexes[0] if indexes else None)
    if options.items is None and (strays := [k for k in indexes if k in layout.items]):
        raise InputError(
            f"The index has several levels, and {names[strays[0]]!r} is no item. Join them into one id, or --drop it."
        )
    return layout


def _spelled(cell: Any) -> str:
    """A cell of any type as text, with nothing for what is missing."""
    text = str(int(cell) if isinstance(cell, bool) else "" if cell is None else cell)
    return "" if text == "nan" else text
