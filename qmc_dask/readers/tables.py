"""Tables with typed columns: pandas, Arrow and Dask frames, Parquet files and workbooks."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..ids import BadCell
from . import layout as layouts
from .files import File
from .layout import Layout
from .options import Options
from .triples import PIECE, Piece, Source, Triples, share


def frame(table: Any, options: Options, tasks: int) -> Source:
    """A pandas frame or an Arrow table."""
    table, layout = recognise(table, options)
    across = max(1, len(layout.items))
    step = max(1, share(len(table) * across, tasks) // across)
    cut = table.slice if isinstance(table, pa.Table) else lambda start, n: table.iloc[start : start + n]
    pieces = [Piece(_parse, (cut(k, step), layout, options, "The table", k), PIECE) for k in range(0, len(table), step)]
    return _source("table", layout, pieces)


def recognise(table: Any, options: Options) -> tuple[Any, Layout]:
    """A table, with any index that holds ids among its columns, and its layout."""
    if isinstance(table, pa.Table):
        return table, _arrow_layout(table, options)
    indexed = _with_index(table, options)
    head = indexed.iloc[: _sample_size(indexed.shape[1])].astype(object)
    lines = head.where(head.notna(), None).to_numpy().tolist()
    return indexed, _layout(list(indexed.columns), lines, None if indexed is table else 0, options)


def dask_frame(lazy: Any, options: Options) -> Source:
    """Each partition is parsed by the task that computes it."""
    _, layout = recognise(lazy.partitions[0].map_partitions(lambda part: part.head(100)).compute(), options)
    parts = enumerate(lazy.to_delayed())
    return _source(
        "Dask frame", layout, [Piece(_parse_partition, (part, layout, options, k), PIECE) for k, part in parts]
    )


def parquet(file: File, options: Options) -> Source:
    with _parquet_reader(file) as reader:
        head, metadata = next(reader.iter_batches(100), None), reader.metadata
    if head is None:
        return Source("empty", [])
    head = _with_partition(head, file)
    layout = _arrow_layout(head, options)
    sizes = [metadata.row_group(k).num_rows for k in range(metadata.num_row_groups)]
    return _source("Parquet", layout, _row_groups(file, sizes, head.column_names, layout, options))


def workbook(file: File, options: Options) -> File:
    """One sheet as delimited text, in which a line is a row of the sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with file.open() as stream:
            book = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
        if options.sheet not in (None, *book.sheet_names):
            raise InputError(f"It has no sheet {options.sheet!r}, only {', '.join(map(repr, book.sheet_names))}.")
        names = book.sheet_names if options.sheet is None else [options.sheet]
        sheets = {
            name: sheet for name in names if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height
        }
    except CalamineError as error:
        raise InputError(f"{file.name} cannot be read as a workbook: {error}") from error
    if len(sheets) > 1:
        raise InputError(f"{file.name} has the sheets {', '.join(map(repr, sheets))}. Choose one with --sheet.")
    text = io.StringIO()
    for sheet in sheets.values():
        csv.writer(text, delimiter="\t").writerows(map(_cells, sheet.to_python(skip_empty_area=False)))
    return file._replace(content=text.getvalue().encode())


def _cells(row: list[Any]) -> list[Any]:
    return [int(cell) if isinstance(cell, float) and cell % 1 == 0 and abs(cell) <= 2**53 else cell for cell in row]


def _with_index(table: Any, options: Options) -> Any:
    names = list(table.index.names)
    if names == [None] and (not options.wide or table.index.equals(type(table)(index=range(len(table))).index)):
        return table
    if len(names) == 1 and names[0] in table.columns:  # The index was kept as a column too.
        return table
    return table.rename_axis([name or "" for name in names]).reset_index(allow_duplicates=True)


def _arrow_layout(head: Any, options: Options) -> Layout:
    """pandas puts its index last, and notes its name."""
    indexes = (head.schema.pandas_metadata or {}).get("index_columns", [])
    index = next((k for k, name in enumerate(head.column_names) if name in indexes), None)
    names = ["" if name.startswith("__index_level_") else name for name in head.column_names]
    columns = [column.to_pylist() for column in head.slice(0, _sample_size(len(names))).columns]
    return _layout(names, list(zip(*columns, strict=True)), index, options)


def _sample_size(width: int) -> int:
    """The lines that are looked at to recognise a table."""
    return min(100, 10 + 10_000 // max(width, 1))


def _layout(names: list[Any], head: list[Any], index: int | None, options: Options) -> Layout:
    sample = [[_spelled(cell) for cell in line] for line in head]
    unnamed = not options.wide and names == list(range(len(names)))
    return layouts.choose(
        None if unnamed else [str(name).strip() for name in names], sample, len(names), options, index
    )


def _spelled(cell: Any) -> str:
    """A cell of any type as text, with nothing for what is missing."""
    text = str(int(cell) if isinstance(cell, bool) else "" if cell is None else cell)
    return "" if text == "nan" else text


def _source(kind: str, layout: Layout, pieces: Any) -> Source:
    return Source(f"{kind}, {layout.describe()}", pieces, layout=layout)


@contextmanager
def _parquet_reader(file: File) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with file.open() as stream:
        yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def _with_partition(table: Any, file: File) -> Any:
    for name, value in file.partition:
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, table.num_rows))
    return table


def _row_groups(file: File, sizes: list[int], names: list[str], layout: Layout, options: Options) -> Iterator[Piece]:
    """Tasks read their own row groups. One that is too large for a task is cut here, and travels in parts."""
    start, across, used = 0, max(1, len(layout.items)), {k: names[k] for k in layout.used}
    for group, size in enumerate(sizes):
        parts: Iterable[Any] = [group] if size * across <= 2 * PIECE else _batches(file, group, used, PIECE // across)
        for part in parts:
            height = size if isinstance(part, int) else part.num_rows
            yield Piece(_parse_group, (file, part, used, layout, options, start), height * across)
            start += height


def _batches(file: File, group: int, used: dict[int, str], height: int) -> Iterator[Any]:
    with _parquet_reader(file) as reader:
        yield from reader.iter_batches(max(1, height), [group], list(used.values()), use_threads=False)


def _parse_group(file: File, part: Any, used: dict[int, str], layout: Layout, options: Options, start: int) -> Triples:
    if isinstance(part, int):
        with _parquet_reader(file) as reader:
            part = reader.read_row_group(part, list(used.values()), use_threads=False)
    table = _with_partition(part, file)
    return _parse({k: table[name] for k, name in used.items()}, layout, options, file.name, start)


def _parse_partition(part: Any, layout: Layout, options: Options, number: int) -> Triples:
    if part.shape[1] < len(layout.names):
        part = part.reset_index(allow_duplicates=True)
    return _parse(part, layout, options, f"Partition {number}", 0)


def _parse(table: Any, layout: Layout, options: Options, name: str, start: int) -> Triples:
    try:
        return layout.triples(fields_of(table, layout), options)
    except BadCell as fault:
        raise InputError(f"{name}, record {start + fault.position + 1}: {fault.reason}.") from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{name} has ids or values that are neither numbers nor text: {error}") from None


def fields_of(table: Any, layout: Layout) -> Callable[[int], Any]:
    """A table's columns by position. pandas is slow to hand out many, so numeric items are taken at once."""
    if not hasattr(table, "iloc"):
        return table.__getitem__
    items = table.iloc[:, list(layout.items)]
    numeric = all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in set(items.dtypes))
    columns = dict(zip(layout.items, items.to_numpy().T, strict=True)) if numeric else {}
    return lambda k: columns[k] if k in columns else table.iloc[:, k]
