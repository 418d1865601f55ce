"""From unordered triples to blocks: encode ids, deal entries to blocks, sort them, and pack columns."""

from typing import Any

import numpy as np
from numba import types

from .block import group
from .jit import inline, kernel
from .vectors import Array, intrinsic

ONE = np.uint64(1)


def take(table: Array, index: Array) -> Array:
    """``table[index]``, without NumPy's widened copy of the index."""
    out = np.empty(len(index), table.dtype)
    _take(table, index, out)
    return out


def count(keys: Array, size: int) -> Array:
    """``np.bincount``, without its widened copy of the keys."""
    out = np.zeros(size, np.int64)
    _count(keys, out)
    return out


def encode(numbers: Array, limit: int) -> tuple[Array, Array] | None:
    """Codes and distinct values of 64-bit numbers, or None if more than `limit` are distinct."""
    keys, codes = np.require(numbers, requirements="C").view(np.uint64), np.empty(len(numbers), np.uint32)
    keys.flags.writeable = False  # One signature, whether or not the caller's array is writable.
    distinct, done, found, bits = np.empty(min(len(keys), limit + 1), np.uint64), 0, 0, 12
    while done < len(keys) and found <= limit:
        bits += 3
        done, found = _encode(keys, codes, distinct, np.zeros(2**bits, np.uint32), bits, done, found)
    return (codes, distinct[:found].view(numbers.dtype).copy()) if found <= limit else None


def places(chunks: Array, codes: Array, n_chunks: int) -> tuple[Array, Array]:
    """Where each chunk starts, and each entry goes, in a stable sort by ``chunks[codes]``."""
    sizes = np.bincount(chunks, count(codes, len(chunks)), n_chunks).astype(np.int64)
    starts, out = np.append(0, sizes.cumsum()), np.empty(len(codes), np.uint32)
    _places(chunks, codes, starts.copy(), out)
    return starts, out


def put(table: Array, index: Array, places: Array) -> Array:
    """The array that has ``table[index]`` at `places`."""
    out = np.empty(len(index), table.dtype)
    _put(table, index, places, out)
    return out


def arrange(
    rows: Array, columns: Array, height: int, width: int, times: Array | None = None
) -> tuple[Array, Array, Array]:
    """Sort entries by row and column: starts, columns and source positions.

    Of equal ones the last is kept, unless an earlier one has a later time.
    """
    times = np.empty(0) if times is None else times
    starts, order = group(rows, height)
    arranged = np.empty(len(rows), np.uint32)
    fine, coarse = np.zeros(width // 64 + 1, np.uint64), np.zeros(width // 4096 + 1, np.uint64)
    _sort_rows(starts, order, columns, times, arranged, np.empty(width, np.uint32), fine, coarse)
    return starts, arranged[: starts[-1]], order[: starts[-1]]


def to_gaps(starts: Array, columns: Array) -> Array:
    """Each row's first column and then the differences, which compress far better than the columns."""
    gaps = np.diff(columns, prepend=np.uint32(0))
    firsts = starts[:-1][starts[:-1] < starts[1:]]
    gaps[firsts] = columns[firsts]
    return gaps.astype(np.uint16 if gaps.max(initial=0) < 2**16 else np.uint32)


def from_gaps(starts: Array, gaps: Array) -> tuple[Array, int]:
    """The inverse of `to_gaps`, and the largest column."""
    columns = np.empty(len(gaps), np.uint32)
    return columns, _from_gaps(starts, gaps, columns)


def bins(columns: Array, values: Array, starts: Array, tops: Array) -> Array:
    """For each value, the first of its column's bins ``starts[j]:starts[j + 1]`` whose top it does not pass."""
    out = np.empty(len(values), np.uint32)
    _bins(columns, values, starts, tops, out)
    return out


def components(starts: Array, columns: Array, width: int) -> Array:
    """For each column, the lowest column that a chain of rows links it to."""
    roots = np.arange(width, dtype=np.uint32)
    _link_rows(starts, columns, roots)
    return roots


def merge_components(a: Array, b: Array) -> Array:
    """The `components` of two blocks together."""
    return components(
        np.arange(0, 3 * len(a) + 1, 3), np.column_stack([np.arange(len(a), dtype=np.uint32), a, b]).reshape(-1), len(a)
    )


@inline
def _root(roots: Array, column: int) -> int:
    while roots[column] != column:
        roots[column] = roots[roots[column]]
        column = roots[column]
    return column


@kernel
def _link_rows(starts: Array, columns: Array, roots: Array) -> None:
    for i in range(len(starts) - 1):
        for e in range(starts[i] + 1, starts[i + 1]):
            a, b = _root(roots, columns[e - 1]), _root(roots, columns[e])
            roots[max(a, b)] = min(a, b)
    for column in range(len(roots)):
        roots[column] = roots[roots[column]]


@kernel
def _bins(columns: Array, values: Array, starts: Array, tops: Array, out: Array) -> None:
    for e in range(len(values)):
        first, size = starts[columns[e]], starts[columns[e] + 1] - starts[columns[e]]
        while size > 1:  # A binary search with no branch to mispredict.
            half = size >> 1
            first += half * (tops[first + half - 1] < values[e])
            size -= half
        out[e] = first


@kernel
def _take(table: Array, index: Array, out: Array) -> None:
    for e in range(len(index)):
        out[e] = table[index[e]]


@kernel
def _put(table: Array, index: Array, places: Array, out: Array) -> None:
    for e in range(len(index)):
        out[places[e]] = table[index[e]]


@kernel
def _places(chunks: Array, codes: Array, cursors: Array, out: Array) -> None:
    for e in range(len(codes)):
        chunk = chunks[codes[e]]
        out[e] = cursors[chunk]
        cursors[chunk] += 1


@kernel
def _count(keys: Array, out: Array) -> None:
    for key in keys:
        out[key] += 1


@inline
def _find(key: np.uint64, distinct: Array, slots: Array, bits: int) -> np.uint64:
    """The slot of an open-addressed table that holds the key's code plus one, or the free slot for it."""
    slot = ((key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits)
    while slots[slot] and distinct[np.uint64(slots[slot]) - ONE] != key:
        slot = (slot + ONE) & np.uint64(len(slots) - 1)
    return slot


@kernel
def _encode(
    keys: Array, codes: Array, distinct: Array, slots: Array, bits: int, done: int, found: int
) -> tuple[int, int]:
    """Encode from `done` onwards until the table is too full or `distinct` is."""
    for code in range(found):
        slots[_find(distinct[code], distinct, slots, bits)] = code + 1
    for e in range(done, len(keys)):
        slot = _find(keys[e], distinct, slots, bits)
        if not slots[slot]:
            if found == len(distinct) or 3 * found > len(slots):
                return e, found
            distinct[found] = keys[e]
            found += 1
            slots[slot] = found
        codes[e] = slots[slot] - 1
    return len(keys), found


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], context.get_constant(types.boolean, True))

    return types.uint64(word), generate


@kernel
def _sort_rows(
    starts: Array,
    order: Array,
    columns: Array,
    times: Array,
    arranged: Array,
    latest: Array,
    fine: Array,
    coarse: Array,
) -> None:
    """Mark a row's columns in a two-level bitmap and read them back in order, with no comparisons."""
    kept, start, six, low = 0, 0, np.uint64(6), np.uint64(63)
    for i in range(1, len(starts)):
        stop = starts[i]
        for position in order[start:stop]:
            column = np.uint64(columns[position])
            if len(times) and fine[column >> six] >> (column & low) & ONE and times[latest[column]] > times[position]:
                continue
            latest[column] = position
            fine[column >> six] |= ONE << (column & low)
            coarse[column >> six >> six] |= ONE << (column >> six & low)
        for region in range(len(coarse) if stop > start else 0):
            words, coarse[region] = coarse[region], 0
            while words:
                word = np.uint64(region) << six | lowest_bit(words)
                words &= words - ONE
                marks, fine[word] = fine[word], 0
                while marks:
                    column = word << six | lowest_bit(marks)
                    marks &= marks - ONE
                    arranged[kept], order[kept] = column, latest[column]
                    kept += 1
        start, starts[i] = stop, kept


@kernel
def _from_gaps(starts: Array, gaps: Array, columns: Array) -> int:
    largest = 0
    for i in range(len(starts) - 1):
        column = 0
        for e in range(np.uint64(starts[i]), np.uint64(starts[i + 1])):
            column += gaps[e]
            columns[e] = column
        largest = max(largest, column)
    return largest
