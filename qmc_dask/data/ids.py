"""The user's ids in one canonical form, so that 196, 196.0 and "196" are one id, and "007" and "7" two.

A set of ids is int64 if every one is a whole number, and text otherwise.
"""

import unicodedata
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.kernels import assembly

from .cells import Coded, as_column, code_text, matches, replaced, spell, to_numpy

type Ids = Any  # A NumPy array of int64, or an Arrow array of strings.
FORMULA = r"[=']|[+@-].*[^\pL\pN_.-]"  # The start of text that a spreadsheet could run, or that looks guarded.
RUN = 2**17  # Text ids that are worked on at a time, where a copy of all would be large.
WHOLE = r"^(0|-?[1-9][0-9]{0,18})$"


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
        text = replaced(text, r"^(0|-?[1-9][0-9]*)\.0+$", r"\1")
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
    return pa.array(map(nfc, text.to_pylist()), text.type)


def nfc(text: str) -> str:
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


def interleaved(table: Ids, more: Ids) -> list[Ids]:
    """The `union` of two that are each one already, in consecutive runs. Long text is not sorted or hashed again."""
    if not len(table):
        return [more]
    if not (isinstance(table, pa.Array) and isinstance(more, pa.Array)):
        return [union([table, more])]
    places = to_numpy(pc.search_sorted(table, more)).astype(np.int64)
    is_new = to_numpy(pc.not_equal(table.take(np.minimum(places, len(table) - 1)), more))
    more, places, runs = more.filter(is_new), places[is_new], []
    for start in range(0, len(table) + 1, RUN):
        run, (low, high) = table[start : start + RUN], places.searchsorted([start, start + RUN])
        order = np.insert(np.arange(len(run)), places[low:high] - start, len(run) + np.arange(high - low))
        runs.append(pa.concat_arrays([run, more[low:high]]).take(order))
    return runs


def positions(ids: Ids, table: Ids) -> np.ndarray:
    """Where each id stands in a sorted table that holds them all."""
    if isinstance(table, pa.Array):
        text, found = as_text(ids), np.empty(len(ids), np.uint32)
        order = pc.sort_indices(text)  # One search then leaves in the cache what the next needs.
        found[to_numpy(order)] = to_numpy(pc.search_sorted(table, text.take(order)))
        return found
    if len(table) and (span := int(table[-1]) - int(table[0])) < 64 * len(ids):
        direct = np.zeros(span + 1, np.uint32)
        direct[table - table[0]] = np.arange(len(table))
        return assembly.take(direct, ids - table[0])
    return np.asarray(np.searchsorted(table, ids), np.uint32)


def between(ids: Ids, least: Any, greatest: Any) -> np.ndarray:
    """The places of the ids that sort from one entry of a table to another."""
    if isinstance(least, pa.Scalar):
        text = as_text(ids)
        return to_numpy(pc.indices_nonzero(pc.and_(pc.greater_equal(text, least), pc.less_equal(text, greatest))))
    return np.flatnonzero((ids >= least) & (ids <= greatest))


def is_text(table: np.ndarray) -> bool:
    """Of ids as users see them."""
    return table.dtype == object


def to_array(ids: Ids) -> np.ndarray:
    """Ids as users see them: int64, or objects that are str."""
    if not isinstance(ids, pa.Array):
        return ids
    return np.fromiter(chain.from_iterable(run.to_pylist() for run in runs_of(ids)), object, len(ids))


def runs_of(ids: Ids) -> Iterator[Ids]:
    return (ids[start : start + RUN] for start in range(0, len(ids), RUN))


def with_numbers(text: np.ndarray) -> np.ndarray:
    """Text ids, with integers in place of those that spell one."""
    mixed, is_whole = text.copy(), matches(from_array(text), WHOLE)
    mixed[is_whole] = [int(x) for x in text[is_whole]]
    return mixed


def from_array(ids: np.ndarray) -> Ids:
    return pa.array(ids, pa.string()) if is_text(ids) else ids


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
    return Coded(coded.codes, pa.array([spell(given.type(x), 0) for x in numbers], pa.string()))
