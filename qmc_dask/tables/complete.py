"""The user's own wide table back, with its blanks filled in and everything else as it was."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.errors import InputError
from qmc_dask.fitting import fit
from qmc_dask.ingestion import files, listing, readers
from qmc_dask.ingestion.formats import frames
from qmc_dask.ingestion.layout.roles import Layout
from qmc_dask.ingestion.options import Options, folded, spelled
from qmc_dask.ingestion.pipeline import ingest
from qmc_dask.model.scores import Forecast
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location, is_location

from .text_files import Original

_TRUTHS = {0: False, 1: True, "false": False, "true": True}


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
        levels: Any = model.levels
        places = model.rows.find(np.arange(triples.unnamed)), model.columns.find(np.arange(len(layout.items)))
        missing = np.ones((len(layout.items), triples.unnamed), bool)
        missing[columns, rows] = False
        for item, (column, blank) in enumerate(zip(layout.items, missing, strict=True)):
            if len(lines := np.flatnonzero(blank)):
                forecast = Forecast.of(model.factors, places[0][lines], np.full(len(lines), places[1][item]))
                by_level = levels is not None and not self.expected
                yield column, lines, levels[forecast.median()] if by_level else forecast.typical(levels)


def complete(
    table: Any, out: Location | None = None, *, expected: bool = False, force: bool = False, **options: Any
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
    reading: dict[str, Any] = {"wide": True} | {name: value for name, value in options.items() if name in names}
    if not reading["wide"]:
        raise InputError("complete takes a wide table. For a long one, use fit and predict.")
    reading["levels"] = readers.options_for(table, **reading).levels
    filler = Filler(reading, {name: value for name, value in options.items() if name not in names}, expected)
    outputs.check_file(out, force, [table, options.get("validation"), options.get("init")])
    ingest(table, progress=options.get("progress"), **reading)  # Its checks name the file and line of any fault.
    if not is_location(table):
        if out is not None or not (isinstance(table, pa.Table) or hasattr(table, "isetitem")):
            raise InputError(
                "complete takes a file and where to write it, or else a pandas or Arrow table, which it returns."
            )
        return _fill_arrow(table, filler) if isinstance(table, pa.Table) else _fill_frame(table, filler)
    file, *others = listing.expand(table)
    kind = _kind(file.path)
    if kind == "text" and "header" not in next(readers.sources(table, Options(**reading))).takes:
        raise InputError(
            f"complete writes back delimited text, Parquet and workbooks, and {file.name} is none of them."
        )
    if others or (_kind(str(out)) != kind and (kind, _kind(str(out))) != ("workbook", "text")):
        raise InputError(
            f"complete takes one file and writes the same kind: name the output like the input ({file.suffix})."
        )
    content = _fill_parquet(file, filler) if kind == "parquet" else _fill_text(file, filler, str(out))
    with outputs.open_file(out) as stream:
        stream.write(content)
    return None


def _kind(name: str) -> str:
    suffix = files.format_suffix(name)
    return "parquet" if suffix in files.PARQUET else "workbook" if suffix in files.WORKBOOKS else "text"


def _fill_frame(frame: Any, filler: Filler) -> Any:
    indexed, layout = frames.recognise(frame, Options(**filler.reading))
    filled, shift = frame.copy(), indexed.shape[1] - frame.shape[1]
    for column, lines, values in filler.blanks(layout, frames.fields_of(indexed, layout)):
        filled.isetitem(column - shift, _filled_series(filled.iloc[:, column - shift], lines, values))
    return filled


def _filled_series(cells: Any, lines: np.ndarray, values: np.ndarray) -> Any:
    """A pandas column with values at these lines: in its own type if that holds them, and otherwise in floats."""
    import pandas as pd

    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _as_categories(_filled_series(cells.astype(object), lines, values), cells.dtype)
    if isinstance(cells.dtype, pd.ArrowDtype):
        own = _filled(pa.table({"cells": cells})["cells"].combine_chunks(), lines, pa.array(values))
        return pd.Series(pd.arrays.ArrowExtensionArray(own), cells.index)
    if (fitting := _like(cells, values)) is not None:
        cells, values = cells.copy(), fitting
    elif values.dtype == object:
        cells = cells.astype(object)
    else:  # As when integers meet expected values.
        cells = cells.astype("Float64").astype(float if isinstance(cells.dtype, np.dtype) else "Float64")
    cells.iloc[lines] = values
    return cells


def _like(cells: Any, values: np.ndarray) -> np.ndarray | None:
    """The values in the type of a pandas column's cells, or None if it cannot hold them."""
    import pandas as pd

    held, kind = pd.api.types.infer_dtype(cells, skipna=True), cells.dtype
    if held == "string":
        return np.array([value if isinstance(value, str) else spelled(value) for value in values], object)
    if held == "boolean":
        truths = [_TRUTHS.get(folded(value) if isinstance(value, str) else value) for value in values]
        return None if None in truths else np.array(truths)
    if kind == np.dtype(object):
        return values
    if values.dtype == object:
        return None
    cast = values.astype(kind.type)
    return cast if kind.kind == "f" or (cast == values).all() else None


def _as_categories(cells: Any, kind: Any) -> Any:
    """With the categories of `kind`, and any new ones. Numbers that were in order stay so."""
    import pandas as pd

    old = kind.categories.tolist()
    if not (new := [value for value in cells.unique() if value not in old]):
        return cells.astype(kind)
    is_rising = kind.categories.inferred_type != "string" and kind.categories.is_monotonic_increasing
    return cells.astype(pd.CategoricalDtype(sorted(old + new) if is_rising and old else old + new, kind.ordered))


def _fill_arrow(table: Any, filler: Filler) -> Any:
    extended, layout = frames.recognise(table, Options(**filler.reading))
    columns = table.columns
    for column, lines, values in filler.blanks(layout, table.column):
        columns[column] = _filled(columns[column].combine_chunks(), lines, pa.array(values))
    schema = [field.with_type(column.type) for field, column in zip(table.schema, columns, strict=True)]
    if schema == list(table.schema):  # Otherwise pandas' notes on the types would be wrong, and must go.
        return pa.table(columns, schema=table.schema)
    added = range(len(columns), extended.num_columns)  # Ids that were only in those notes.
    return pa.table([*columns, *map(extended.column, added)], schema=pa.schema([*schema, *map(extended.field, added)]))


def _filled(cells: Any, lines: np.ndarray, values: Any) -> Any:
    """An Arrow column with values at these lines: in its own type if that holds them, and otherwise in theirs."""
    cells = cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells
    blank, kind = (
        np.zeros(len(cells), bool),
        cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type,
    )
    blank[lines] = True
    try:
        own = (values.cast(pa.float64()) if pa.types.is_decimal(kind) else values).cast(kind)
        holds = pa.types.is_floating(kind) or own.cast(values.type).equals(values)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        holds = False
    new = own if holds else values
    return pa.concat_arrays([cells.filter(~blank).cast(new.type), new]).take(
        np.argsort(np.argsort(blank, kind="stable"))
    )


def _fill_parquet(file: files.File, filler: Filler) -> Any:
    import pyarrow.parquet as pq

    with file.open() as stream:
        table, sink = pq.read_table(stream), pa.BufferOutputStream()
    pq.write_table(_fill_arrow(table, filler), sink)
    return sink.getvalue()


def _fill_text(file: files.File, filler: Filler, out: str) -> bytes:
    original = Original(file, Options(**filler.reading))
    write = original.as_workbook if _kind(out) == "workbook" else original.as_text
    return write(filler.blanks(original.layout, original.field), out)
