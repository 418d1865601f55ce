"""The user's ids in one canonical form, so that 196, 196.0 and "196" are one id, and "007" and "7" two.

A set of ids is int64 if every one is a whole number, and text otherwise.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dask.base import is_dask_collection

from qmc_dask.errors import InputError
from qmc_dask.kernels import assembly

Ids: TypeAlias = Any  # A NumPy array of int64, or an Arrow array of strings.
FORMULA = r"[=']|[+@-].*[^\pL\pN_.-]"  # The start of text that a spreadsheet could run, or that looks guarded.
WHOLE = r"^(0|-?[1-9][0-9]{0,18})$"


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

    def refuse(self, faulty: np.ndarray, reason: str) -> None:
        """Raise at the first entry whose value is marked as faulty. `reason` may show it as {}."""
        if faulty.any() and (entries := faulty[self.codes]).any():
            position = int(entries.argmax())
            value = self.distinct[self.codes[position]]
            shown = repr(value.as_py()) if isinstance(value, pa.Scalar) else repr(value.item()).removesuffix(".0")
            raise BadCell(position, reason.replace("{}", shown, 1))

    def trimmed(self) -> "Coded":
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
    try:
        array = pa.array(values, from_pandas=True)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        is_own_text = isinstance(array.type, pa.BaseExtensionType)  # UUIDs and periods, whose text is the id.
        # Arrow takes a list of integers and floats as floats, which would merge large ids.
        is_mixed = pa.types.is_floating(array.type) and (dtype is None or dtype == np.dtype(object))
        if not is_own_text and not (is_mixed and any(isinstance(x, Integral) and abs(int(x)) > 2**53 for x in values)):
            return _from_arrow(array)
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    import pandas as pd

    return pa.array([None if pd.isna(x) is True else _text(x, k) for k, x in enumerate(values)], pa.string())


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


def as_numbers(column: Any) -> Any:
    """Plainly written whole numbers as int64, which is far quicker to encode than text. Anything else as it is."""
    if not (isinstance(column, pa.StringArray | pa.LargeStringArray) and len(column)) or column.null_count:
        return column
    lengths = to_numpy(pc.binary_length(column))
    if lengths.max() > 18 or not pc.all(pc.ascii_is_decimal(column)).as_py():
        return column
    padded = to_numpy(pc.starts_with(column, "0")) & (lengths > 1)
    return column if padded.any() else to_numpy(column.cast(pa.int64()))


def code_ids(values: Any) -> Coded:
    """A column of ids, with its distinct values in canonical form."""
    column = as_numbers(as_column(values))
    if isinstance(column, np.ndarray):
        coded = _code_numbers(column)
        return coded if coded.distinct.dtype == np.int64 else _from_numbers(coded, column.dtype)
    if pa.types.is_dictionary(column.type) and not pa.types.is_string(column.type.value_type):
        return code_ids(column.dictionary_decode())
    coded = code_text(column)
    if pa.types.is_timestamp(column.type):  # As a text file would spell them.
        coded = Coded(coded.codes, pc.replace_substring_regex(coded.distinct, r"( 00:00:00)?(\.0+)?$", ""))
    coded.refuse(matches(coded.distinct, "^$"), "the id is empty")
    return Coded(coded.codes, canonical(coded.distinct))


def canonical(text: Any) -> Ids:
    """Strings as whole numbers if all are, and otherwise as composed text in which "196.0" reads "196"."""
    whole = matches(text, WHOLE)
    if not whole.all():
        if matches(text, r"^-?[0-9]\.[0-9]{18}e\+(0[0-9]|1[0-4])$").all():  # As `numpy.savetxt` writes numbers.
            numbers = to_numpy(text.cast(pa.float64()))
            if not (numbers % 1).any():
                return numbers.astype(np.int64)
        text = composed(text)
        text = pc.replace_substring_regex(text, r"^(0|-?[1-9][0-9]*)\.0+$", r"\1")
        whole = matches(text, WHOLE)
    try:
        return to_numpy(text.cast(pa.int64())) if whole.all() else text
    except pa.ArrowInvalid:  # Nineteen digits can lie past the range of int64.
        return text


def composed(text: Any) -> Any:
    """Strings in Unicode's form NFC. Arrow's own function for that gives NFD before its version 26."""
    end_to_end = str(text.buffers()[2] or b"", errors="ignore")  # One call on all of them is far quicker than many.
    if unicodedata.is_normalized("NFC", end_to_end):
        return text
    return pa.array(map(_nfc, text.to_pylist()), text.type)


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def as_text(ids: Ids) -> Any:
    return ids if isinstance(ids, pa.Array) else pa.array(ids).cast(pa.string())


def concatenate(sets: list[Ids]) -> Ids:
    if all(isinstance(ids, np.ndarray) for ids in sets):
        return np.concatenate(sets)
    return pa.concat_arrays([as_text(ids) for ids in sets])


def union(sets: list[Ids]) -> Ids:
    """All the ids once, sorted."""
    ids = concatenate(sets)
    if isinstance(ids, pa.Array):
        return ids.unique().sort()
    ids.sort()
    return ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]


def positions(ids: Ids, table: Ids) -> np.ndarray:
    """Where each id stands in a sorted table that holds them all."""
    if isinstance(table, pa.Array):
        return to_numpy(pc.index_in(as_text(ids), table)).astype(np.uint32)
    if len(table) and (span := int(table[-1]) - int(table[0])) < 64 * len(ids):
        direct = np.zeros(span + 1, np.uint32)
        direct[table - table[0]] = np.arange(len(table))
        return assembly.take(direct, ids - table[0])
    return np.asarray(np.searchsorted(table, ids), np.uint32)


def to_array(ids: Ids) -> np.ndarray:
    """Ids as users see them: int64, or objects that are str."""
    return np.array(ids.to_pylist(), dtype=object) if isinstance(ids, pa.Array) else ids


def from_array(ids: np.ndarray) -> Ids:
    return pa.array(ids, pa.string()) if ids.dtype == object else ids


class Index:
    """Finds the positions of ids in a table, in any order."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    def find(self, ids: Ids) -> np.ndarray:
        """Positions of canonical ids, and −1 for those that are not in the table."""
        if self.table.dtype == object:
            find = self._by_text.get
            return np.array([find(_nfc(str(x)), -1) for x in to_array(ids).tolist()], np.int64)
        if isinstance(ids, pa.Array):
            numbers = [int(x) if re.match(WHOLE, x) and abs(int(x)) < 2**63 else None for x in ids.to_pylist()]
            found = self.find(np.array([x or 0 for x in numbers], np.int64))
            return np.where([x is not None for x in numbers], found, -1)
        order, table = self._sorted
        at = np.minimum(table.searchsorted(ids), len(table) - 1)
        return np.where(table[at] == ids, order[at], -1)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """A model that was saved under an older Arrow holds its ids in the form NFD."""
        return {_nfc(text): position for position, text in enumerate(self.table.tolist())}

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.table.argsort(kind="stable")
        return order, self.table[order]


def _code_numbers(column: np.ndarray) -> Coded:
    wide = {"i": np.int64, "u": np.uint64 if column.itemsize == 8 else np.int64, "f": np.float64}[column.dtype.kind]
    if len(column) < 64:
        return Coded(np.arange(len(column), dtype=np.uint32), column.astype(wide))
    coded = assembly.encode(column.astype(wide, copy=False), len(column))
    assert coded is not None
    return Coded(*coded)


def _from_numbers(coded: Coded, given: np.dtype) -> Coded:
    numbers: Any = coded.distinct
    if given.kind == "f":
        coded.refuse(np.isnan(numbers), "the id is missing")
        exact = 2.0 ** (np.finfo(given).nmant + 1)
        coded.refuse(abs(numbers) > exact, "the id {} is a float too large to be exact; give ids as integers or text")
    if (numbers < 2**63).all() and (numbers % 1 == 0).all():
        return Coded(coded.codes, numbers.astype(np.int64))
    return Coded(coded.codes, pa.array([_text(given.type(x), 0) for x in numbers], pa.string()))


def _text(value: Any, position: int) -> str:
    if isinstance(value, float | np.floating) and abs(float(value)) > 2**53:
        raise BadCell(position, f"{value} is a float too large to be an exact id; give ids as integers or text")
    return str(int(value)) if isinstance(value, float | np.floating) and value % 1 == 0 else str(value)
