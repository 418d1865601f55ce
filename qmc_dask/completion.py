"""The user's own wide table back, with its blanks filled in and everything else as it was."""

import io
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import outputs, readers, storage
from .errors import InputError
from .fitting import fit
from .ingestion import ingest
from .metrics import Forecast
from .readers import Options, files, tables
from .readers.layout import Layout
from .readers.text import Table


class Filler(NamedTuple):
    """How to read and to fit."""

    reading: dict[str, Any]
    fitting: dict[str, Any]
    expected: bool

    def blanks(self, layout: Layout, field: Any) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each item with blanks: its column, the lines that are blank, and their values.

        Lines are fitted by position, so two that share an id are still two respondents.
        """
        reading = Options(**self.reading)
        triples = layout._replace(row=None, has_header=False).triples(field, reading)
        rows, columns = (side.distinct[side.codes] for side in triples[:2])
        values = triples.values.distinct[triples.values.codes]
        values = reading.declared[values.astype(int)] if reading.declared.dtype == object else values
        model = fit(ingest((rows, columns, values), levels=reading.levels, as_is=True), **self.fitting)
        if self.expected and reading.declared.dtype == object:
            raise InputError("Text levels have no expected value.")
        missing = np.ones((len(layout.items), triples.unnamed), bool)
        missing[columns, rows] = False
        for item, (column, blank) in enumerate(zip(layout.items, missing, strict=True)):
            if len(lines := np.flatnonzero(blank)):
                j = np.full(len(lines), model.columns.find(np.array([item]))[0])
                forecast = Forecast.of(model.factors, model.rows.find(lines), j)
                levels = model.levels
                yield (
                    column,
                    lines,
                    forecast.typical(levels) if self.expected or levels is None else levels[forecast.median()],
                )


def complete(
    table: Any, out: storage.Location | None = None, *, expected: bool = False, force: bool = False, **options: Any
) -> Any:
    """Fill in the blanks of a table with one line per row and one column per item.

    Parameters
    ----------
    table
        A pandas frame or Arrow table, which is returned filled in; or a text, Parquet or Excel file.
    out
        Where to write a file's result, in the file's own format; by default, to standard output.
    expected
        Fill in expected values. By default a blank gets its median level.
    **options
        Those of `ingest` for a wide table, and those of `fit`.
    """
    names = {field.name for field in fields(Options)}
    reading: dict[str, Any] = {name: value for name, value in options.items() if name in names} | {"wide": True}
    filler = Filler(reading, {name: value for name, value in options.items() if name not in names}, expected)
    outputs.check_file(out, force, [table])
    ingest(table, progress=options.get("progress"), **reading)  # Its checks name the file and line of any fault.
    if not readers.is_location(table):
        if out is not None or not (isinstance(table, pa.Table) or hasattr(table, "isetitem")):
            raise InputError(
                "complete takes a file and where to write it, or else a pandas or Arrow table, which it returns."
            )
        return _fill_arrow(table, filler) if isinstance(table, pa.Table) else _fill_frame(table, filler)
    file, *others = files.expand(table)
    kind = _kind(file.name)
    if others or (_kind(str(out)) != kind and (kind, _kind(str(out))) != ("workbook", "text")):
        raise InputError(
            f"complete takes one file and writes the same kind: name the output like the input ({file.suffix})."
        )
    content = _fill_parquet(file, filler) if kind == "parquet" else _fill_text(file, filler, out)
    with outputs.open_file(out) as stream:
        stream.write(content)
    return None


def _kind(name: str) -> str:
    kinds = {"parquet": files.PARQUET, "workbook": files.WORKBOOKS}
    return next((kind for kind, suffixes in kinds.items() if name.lower().endswith(suffixes)), "text")


def _fill_frame(frame: Any, filler: Filler) -> Any:
    indexed, layout = tables.recognise(frame, Options(**filler.reading))
    filled, shift = frame.copy(), indexed.shape[1] - frame.shape[1]
    for column, lines, values in filler.blanks(layout, tables.fields_of(indexed, layout)):
        cells = filled.iloc[:, column - shift].copy()
        try:
            cells.iloc[lines] = values.astype(str) if cells.dtype == "string" else values
        except (
            TypeError,
            ValueError,
            NotImplementedError,
        ):  # Its type cannot hold them, as when integers meet expected values.
            cells = cells.astype(object)
            cells.iloc[lines] = values
            cells = cells.infer_objects()
        filled.isetitem(column - shift, cells)
    return filled


def _fill_arrow(table: Any, filler: Filler) -> Any:
    _, layout = tables.recognise(table, Options(**filler.reading))
    for column, lines, values in list(filler.blanks(layout, table.column)):
        cells = table[column].combine_chunks()
        if (
            pa.types.is_dictionary(cells.type)
            or pa.types.is_null(cells.type)
            or (values.dtype.kind == "f" and pa.types.is_integer(cells.type))
        ):
            cells = cells.cast(pa.array(values).type)
        filled = pc.replace_with_mask(cells, np.isin(np.arange(len(cells)), lines), pa.array(values).cast(cells.type))
        table = table.set_column(column, table.column_names[column], filled)
    return table


def _fill_parquet(file: files.File, filler: Filler) -> Any:
    import pyarrow.parquet as pq

    with file.open() as stream:
        table, sink = pq.read_table(stream), pa.BufferOutputStream()
    filled = _fill_arrow(table, filler)
    pq.write_table(filled if filled.schema.equals(table.schema) else filled.replace_schema_metadata(), sink)
    return sink.getvalue()


def _fill_text(file: files.File, filler: Filler, out: storage.Location | None) -> bytes:
    text, options = readers.as_text(file, Options(**filler.reading))
    _, form, layout, skip = Table.of(text, text.head(), options)
    content = b"".join(data for _, data in text.spans(2**24))
    ends, grid = zip(*form.records(content), strict=True)
    used = layout.used
    entries = [
        k for k, cells in enumerate(grid) if ends[k] > skip and len(cells) == form.width and any(cells[c] for c in used)
    ]
    changes: dict[int, dict[int, Any]] = {}
    for column, lines, values in filler.blanks(layout, lambda c: pa.array([grid[k][c] for k in entries])):
        for line, value in zip(lines.tolist(), values.tolist(), strict=True):
            changes.setdefault(entries[line], {})[column] = value
    if _kind(str(out)) == "workbook":
        return _fill_workbook(file, options, changes, str(out))
    comma = options.decimal == "," or (
        form.separator != ","
        and any(re.fullmatch(r"-?\d+,\d+", grid[k][c]) for k in entries[:500] for c in layout.items)
    )
    raw = io.StringIO(content.decode(errors="surrogateescape"), newline="").readlines()
    records = ["".join(raw[start:stop]) for start, stop in zip((0, *ends), ends, strict=False)]
    for k, change in changes.items():
        records[k] = _rewritten(records[k], form.separator, change, comma)
    if file.suffix in files.WORKBOOKS:
        return _sheet_as_csv("".join(records), "\t" if str(out).lower().endswith(".tsv") else ",")
    return "".join(records).encode(text.encoding, errors="surrogateescape")


def _rewritten(record: str, separator: str, change: dict[int, Any], comma: bool) -> str:
    """A record with some cells replaced, and every other character kept."""
    body, between = record.rstrip("\r\n"), r"[ \t]+" if separator == " " else re.escape(separator)
    start = len(body) - len(body.lstrip()) if separator == " " else 0
    cells = re.findall(rf'( *"(?:[^"]|"")*" *?|.*?)({between}|\Z)', body[start:], re.DOTALL)
    for column, value in change.items():
        cell = (
            outputs.guarded(pa.array([value]))[0].as_py()
            if isinstance(value, str)
            else f"{value:.10g}".replace(".", "," if comma else ".")
        )
        cells[column] = (
            '"' + cell.replace('"', '""') + '"' if separator in cell or '"' in cell else cell,
            cells[column][1],
        )
    return body[:start] + "".join(map("".join, cells)) + record[len(body) :]


def _sheet_as_csv(text: str, delimiter: str) -> bytes:
    """What was text in the workbook must stay text in a CSV file."""
    import csv

    result = io.StringIO()
    rows = csv.reader(io.StringIO(text, newline=""), delimiter="\t")
    csv.writer(result, delimiter=delimiter).writerows(
        outputs.guarded(pa.array(row, pa.string())).to_pylist() for row in rows
    )
    return result.getvalue().encode()


def _fill_workbook(file: files.File, options: Options, changes: dict[int, dict[int, Any]], out: str) -> bytes:
    import openpyxl

    if file.suffix != ".xlsx" or not out.lower().endswith(".xlsx"):
        raise InputError(
            "Only .xlsx workbooks can be written. Save the table as .xlsx, or name a .csv file as the output."
        )
    with file.open() as stream:
        book, result = openpyxl.load_workbook(io.BytesIO(stream.read())), io.BytesIO()
    # Formatting alone gives an empty sheet a size, so the table's sheet is told by its values.
    filled = (sheet for sheet in book.worksheets if any(cell is not None for row in sheet.values for cell in row))
    sheet = book[options.sheet] if options.sheet else next(filled)
    for line, change in changes.items():
        for column, value in change.items():
            sheet.cell(line + 1, column + 1, value).data_type = "s" if isinstance(value, str) else "n"
    book.save(result)
    return result.getvalue()
