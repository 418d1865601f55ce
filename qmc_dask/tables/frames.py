"""Put values into the blanks of a pandas frame or an Arrow table, in each column's own type if that holds them."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from qmc_dask.ingestion.formats import frames
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import folded, spelled

from .filler import Filling, Fills

_TRUTHS = {0: False, 1: True, "false": False, "true": True}


def is_frame(table: Any) -> bool:
    return isinstance(table, pa.Table) or hasattr(table, "isetitem")


def fill(table: Any, filling: Filling) -> Any:
    return _fill_arrow(table, filling) if isinstance(table, pa.Table) else _fill_pandas(table, filling)


def _fill_pandas(frame: Any, filling: Filling) -> Any:
    indexed, layout = frames.recognise(frame, filling.filler.reading)
    filled, shift = frame.copy(), indexed.shape[1] - frame.shape[1]
    for fills in filling.fills(layout, np.arange(len(frame))):
        filled.isetitem(fills.column - shift, _filled_series(filled.iloc[:, fills.column - shift], fills))
    return filled


def _filled_series(cells: Any, fills: Fills) -> Any:
    """A pandas column with its blanks filled: in its own type if that holds them, and otherwise in floats."""
    lines, values, are_words = fills.entries, fills.values, fills.values.dtype == object
    if isinstance(kind := cells.dtype, pd.CategoricalDtype):
        if are_words:  # A category may be spelled with spaces around it, or be no text at all.
            own = {str(category).strip(): category for category in cells.dtype.categories}
            cells, words = cells.astype(object), pd.Series([own.get(word, word) for word in values], dtype=object)
            cells.iloc[lines] = words.to_numpy()
        return _as_categories(cells if are_words else _filled_series(cells.astype(object), fills), kind)
    if isinstance(kind, pd.SparseDtype):
        filled = _filled_series(cells.sparse.to_dense(), fills)
        return filled.astype(pd.SparseDtype(filled.dtype, kind.fill_value))
    if isinstance(cells.dtype, pd.ArrowDtype):
        own = _filled(pa.table({"cells": cells})["cells"].combine_chunks(), fills)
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
    held, kind = pd.api.types.infer_dtype(cells, skipna=True), cells.dtype
    if held == "string":
        return np.array([value if are_words else spelled(value) for value in values], object)
    if held == "boolean":
        truths = [_TRUTHS.get(folded(value) if are_words else value) for value in values]
        return None if None in truths else np.array(truths)
    if held == "decimal" and not are_words:
        return np.array([Decimal(f"{value:.15g}") for value in values], object)
    if kind == np.dtype(object):
        return values
    if are_words:
        return None
    cast = values.astype(kind.type)
    return cast if kind.kind == "f" or (cast == values).all() else None


def _as_categories(cells: Any, kind: Any) -> Any:
    """With the categories of `kind`, and any new ones. Numbers that were in order stay so."""
    old = kind.categories.tolist()
    if not (new := [value for value in cells.unique() if value not in old]):
        return cells.astype(kind)
    is_rising = kind.categories.inferred_type != "string" and kind.categories.is_monotonic_increasing
    return cells.astype(pd.CategoricalDtype(sorted(old + new) if is_rising and old else old + new, kind.ordered))


def _fill_arrow(table: Any, filling: Filling) -> Any:
    extended, layout = frames.recognise(table, filling.filler.reading)
    return with_own_notes(fill_lines(extended, layout, np.arange(len(table)), filling), table.schema)


def with_own_notes(filled: Any, original: Any) -> Any:
    """If a type has changed, pandas' notes on the types are wrong and must go. Ids that were only there then stay."""
    own = filled.select(range(len(original)))
    return (
        own.replace_schema_metadata(original.metadata) if own.schema == original else filled.replace_schema_metadata()
    )


def fill_lines(table: Any, layout: Layout, lines: np.ndarray, filling: Filling) -> Any:
    """For an Arrow table of the lines with these numbers. Its types do not depend on which they are."""
    columns = table.columns
    for fills in filling.fills(layout, lines):
        columns[fills.column] = _filled(columns[fills.column].combine_chunks(), fills)
    fields = [field.with_type(column.type) for field, column in zip(table.schema, columns, strict=True)]
    return pa.table(columns, schema=pa.schema(fields, table.schema.metadata))


def _filled(cells: Any, fills: Fills) -> Any:
    """An Arrow column with its blanks filled: in its own type if that holds all that is possible, or else in theirs."""
    cells = cells.cast(pa.string()) if pa.types.is_string_view(cells.type) else cells
    is_coded, possible = pa.types.is_dictionary(cells.type), pa.array(fills.possible)
    kind = cells.type.value_type if is_coded else cells.type
    try:
        own = _cast(possible, kind)
        holds = pa.types.is_floating(kind) or own.cast(possible.type).equals(possible)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        holds = False
    new = pa.array(fills.values, possible.type)
    new = _cast(new, kind) if holds else new
    places = np.arange(len(cells))
    places[fills.entries] = len(cells) + np.arange(len(new))
    is_kept = pa.array(places < len(cells))  # What stood for no answer may not be of the new type.
    filled = pa.concat_arrays([pc.if_else(is_kept, cells, None).cast(new.type), new]).take(places)
    if not (is_coded and holds and fills.possible.dtype == object):
        return filled
    words = pa.concat_arrays([cells.dictionary, own]).unique()
    codes = pc.index_in(filled, words).cast(cells.type.index_type)
    return pa.DictionaryArray.from_arrays(codes, words, ordered=cells.type.ordered)


def _cast(values: Any, kind: Any) -> Any:
    if pa.types.is_decimal(kind):  # Arrow rounds a float to the type's digits, and takes integers only with room.
        values = values.cast(pa.float64())
    return values.cast(kind)
