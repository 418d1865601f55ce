"""Put values into the blanks of a pandas frame or an Arrow table, in each column's own type if that holds them."""

from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.ingestion.formats import frames
from qmc_dask.ingestion.options import folded, spelled

from .filler import Filler

_TRUTHS = {0: False, 1: True, "false": False, "true": True}


def fill_frame(frame: Any, filler: Filler) -> Any:
    indexed, layout = frames.recognise(frame, filler.reading)
    filled, shift = frame.copy(), indexed.shape[1] - frame.shape[1]
    for column, lines, values in filler.blanks(layout, np.arange(len(frame))):
        filled.isetitem(
            column - shift, _filled_series(filled.iloc[:, column - shift], lines, values, filler.levels.are_words)
        )
    return filled


def _filled_series(cells: Any, lines: np.ndarray, values: np.ndarray, are_words: bool) -> Any:
    """A pandas column with values at these lines: in its own type if that holds them, and otherwise in floats."""
    import pandas as pd

    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _as_categories(_filled_series(cells.astype(object), lines, values, are_words), cells.dtype)
    if isinstance(cells.dtype, pd.ArrowDtype):
        own = _filled(pa.table({"cells": cells})["cells"].combine_chunks(), lines, pa.array(values))
        return pd.Series(pd.arrays.ArrowExtensionArray(own), cells.index)
    if (fitting := _like(cells, values, are_words)) is not None:
        cells, values = cells.copy(), fitting
    elif are_words:
        cells = cells.astype(object)
    else:  # As when integers meet expected values.
        cells = cells.astype("Float64").astype(float if isinstance(cells.dtype, np.dtype) else "Float64")
    cells.iloc[lines] = values
    return cells


def _like(cells: Any, values: np.ndarray, are_words: bool) -> np.ndarray | None:
    """The values in the type of a pandas column's cells, or None if it cannot hold them."""
    import pandas as pd

    held, kind = pd.api.types.infer_dtype(cells, skipna=True), cells.dtype
    if held == "string":
        return np.array([value if are_words else spelled(value) for value in values], object)
    if held == "boolean":
        truths = [_TRUTHS.get(folded(value) if are_words else value) for value in values]
        return None if None in truths else np.array(truths)
    if kind == np.dtype(object):
        return values
    if are_words:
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


def fill_arrow(table: Any, filler: Filler) -> Any:
    extended, layout = frames.recognise(table, filler.reading)
    columns = table.columns
    for column, lines, values in filler.blanks(layout, np.arange(len(table))):
        columns[column] = _filled(columns[column].combine_chunks(), lines, pa.array(values))
    schema = [field.with_type(column.type) for field, column in zip(table.schema, columns, strict=True)]
    if schema == list(table.schema):  # Otherwise pandas' notes on the types would be wrong, and must go.
        return pa.table(columns, schema=table.schema)
    added = range(len(columns), extended.num_columns)  # Ids that were only in those notes.
    return pa.table([*columns, *map(extended.column, added)], schema=pa.schema([*schema, *map(extended.field, added)]))


def _filled(cells: Any, lines: np.ndarray, values: Any) -> Any:
    """An Arrow column with values at these lines: in its own type if that holds them, and otherwise in theirs."""
    cells = cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    blank = np.zeros(len(cells), bool)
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
