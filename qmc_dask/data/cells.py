"""One column of the user's input, from whatever container, as NumPy numbers or Arrow text."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.base import is_dask_collection
lazy import pandas as pd

from qmc_dask.errors import InputError
from qmc_dask.kernels import assembly


class BadCell(InputError):
    """A fault in one entry of a column. Readers catch it to name the file and line."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(position, reason)
        self.position, self.reason = position, reason

    def __str__(self) -> str:
        return f"Entry {self.position}: {self.reason}"


class Coded(NamedTuple):
    """A column as ``distinct[codes]``. The distinct values may repeat, or go unused."""

    codes: np.ndarray  # uint32
    distinct: Any

    def decoded(self) -> Any:
        return self.distinct.take(self.codes)

    def where(self, keep: np.ndarray) -> Coded:
        return Coded(self.codes[keep], self.distinct)

    def refuse(self, faulty: np.ndarray, reason: str) -> None:
        """Raise at the first entry whose value is marked as faulty. `reason` may show it as {}."""
        if faulty.any() and (entries := faulty[self.codes]).any():
            position = int(entries.argmax())
            value = self.distinct[self.codes[position]]
            shown = repr(value.as_py()) if isinstance(value, pa.Scalar) else repr(value.item()).removesuffix(".0")
            raise BadCell(position, reason.replace("{}", shown, 1))

    def trimmed(self) -> Coded:
        """Without the unused values."""
        used = assembly.count(self.codes, len(self.distinct)) > 0
        renumber = (used.cumsum() - 1).astype(np.uint32)
        return Coded(assembly.take(renumber, self.codes), self.distinct.take(np.flatnonzero(used)))


def as_column(values: Any) -> Any:
    """Ids or values as a flat NumPy array of numbers, or else as an Arrow array.

    They may be one item, any sequence, array or series, or a frame or matrix with one column.
    """
    values = _flat(values)
    if isinstance(values, pa.Array):
        return _from_arrow(values)
    if isinstance(values, np.ma.MaskedArray):
        return as_column(pa.array(values))
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "iuf":
        return np.asarray(values)
    if getattr(getattr(dtype, "categories", None), "inferred_type", None) in ("interval", "period"):
        values = getattr(values, "array", values).rename_categories(str)  # Arrow cannot spell them.
    try:
        array = pa.array(values, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        is_own_text = isinstance(array.type, pa.BaseExtensionType)  # UUIDs and periods, whose text is the id.
        # Arrow takes a list of integers and floats as floats, which would merge large ids.
        is_mixed = pa.types.is_floating(array.type) and (dtype is None or dtype == np.dtype(object))
        if not is_own_text and not (is_mixed and any(isinstance(x, Integral) and abs(int(x)) > 2**53 for x in values)):
            return _from_arrow(array)
    except pa.ArrowException, OverflowError, TypeError:
        pass
    return pa.array([None if pd.isna(x) is True else spell(x, k) for k, x in enumerate(values)], pa.string())


def is_single(values: Any) -> bool:
    """Whether this is one id, such as a number, a string, a date or a UUID, and not a collection of them."""
    if isinstance(values, str | bytes | pa.Scalar) or getattr(values, "ndim", None) == 0:
        return True
    return not (isinstance(values, Iterable) or hasattr(values, "__array__"))


def _flat(values: Any) -> Any:
    """Whatever holds one column, as something with one dimension."""
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.Scalar):
        return [values.as_py()]
    if is_single(values):
        return np.ravel(values) if isinstance(values, np.ndarray) else [values]
    if isinstance(values, Mapping):
        raise InputError("Ids and values are given as a sequence, and not as a mapping.")
    if not hasattr(values, "shape"):
        if hasattr(values, "__array__"):
            return _flat(np.asarray(values))
        values = values if isinstance(values, list) else list(values)
        is_nested = len(values) > 0 and isinstance(values[0], list | np.ndarray)
        return _flat(np.array(values, dtype=object)) if is_nested else values
    if is_dask_collection(values):
        return _flat(values.compute())
    if math.prod(values.shape[1:]) != 1 and not (isinstance(values, np.ndarray) and len(values) == 1):
        raise InputError(f"Ids and values are given one column at a time, but this has the shape {values.shape}.")
    if isinstance(values, np.ndarray):
        return np.ravel(values)
    if hasattr(values, "iloc"):
        return values.iloc[:, 0] if values.ndim == 2 else values
    if hasattr(values, "columns"):  # Arrow's tables, and those of libraries that speak its protocol.
        return _flat(pa.table(values).column(0))
    return _flat(values.to_arrow()) if hasattr(values, "to_arrow") else values


def _from_arrow(array: Any) -> Any:
    """Arrow has few kernels for views of strings, so they become plain strings."""
    kind = array.type
    if pa.types.is_string_view(kind):
        return array.cast(pa.string())
    if pa.types.is_dictionary(kind) and pa.types.is_string_view(kind.value_type):
        return pa.DictionaryArray.from_arrays(array.indices, array.dictionary.cast(pa.string()))
    is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return to_numpy(array) if is_numeric and not array.null_count else array


def to_numpy(array: Any) -> np.ndarray:
    """An Arrow array without nulls, by a route that does not import pandas."""
    return np.from_dlpack(array.cast(pa.uint8())).view(bool) if array.type == pa.bool_() else np.from_dlpack(array)


def to_arrow(numbers: np.ndarray) -> Any:
    """The inverse for numbers, again without importing pandas, as `pyarrow.array` would."""
    content = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, content])


def code_text(column: Any) -> Coded:
    """An Arrow column as trimmed strings. Nulls become empty."""
    if pa.types.is_dictionary(column.type) and (column.null_count or column.dictionary.null_count):
        column = column.dictionary_decode()
    if column.null_count:
        column = column.cast(pa.string()).fill_null("")
    coded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    codes = to_numpy(coded.indices).astype(np.uint32)
    return Coded(codes, pc.utf8_trim_whitespace(coded.dictionary.cast(pa.string())))


def matches(text: Any, pattern: str) -> np.ndarray:
    return to_numpy(pc.match_substring_regex(text, pattern))


def replaced(text: Any, pattern: str, replacement: str) -> Any:
    """Text in which nothing matches is not copied."""
    return pc.replace_substring_regex(text, pattern, replacement) if matches(text, pattern).any() else text


def spell(value: Any, position: int) -> str:
    """Any cell as text, in which a whole number has no decimal point."""
    if isinstance(value, float | np.floating) and abs(float(value)) > 2**53:
        raise BadCell(position, f"{value} is a float too large to be an exact id; give ids as integers or text")
    return str(int(value)) if isinstance(value, float | np.floating) and value % 1 == 0 else str(value)
