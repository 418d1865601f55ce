"""The block: consecutive rows of observations in compressed sparse row form."""

from typing import NamedTuple

import numpy as np

from .jit import kernel
from .random import stream, uniform
from .vectors import Array


class Block(NamedTuple):
    """Row ``first + i`` owns the entries ``starts[i]:starts[i + 1]``, in order of column.

    An array that the data does not use is empty, so that blocks have one type and kernels are compiled once. Only
    a table with a scale for each column has a second, as its levels are too many for a byte.
    """

    first: int
    starts: Array  # int64
    columns: Array  # uint32
    levels: Array  # uint8. Of this and the next two, only one is in use.
    values: Array  # float64
    intervals: Array  # complex128: the lower end, and as the imaginary part the upper one
    weights: Array  # float32; empty when all are equal
    times: Array = np.empty(0)  # float64. They are loaded only for those who ask.

    @classmethod
    def of(
        cls,
        first: int,
        starts: Array,
        columns: Array,
        observed: Array,
        weights: Array | None = None,
        times: Array | None = None,
    ) -> Block:
        """A block from levels, real values or intervals, which their type tells apart."""
        kind = observed.dtype.kind
        return cls(
            first=int(first),
            starts=starts,
            columns=columns,
            levels=observed if kind == "u" else np.empty(0, np.uint8),
            values=np.empty(0) if kind in "uc" else observed,
            intervals=observed if kind == "c" else np.empty(0, complex),
            weights=np.empty(0, np.float32) if weights is None else weights.astype(np.float32, copy=False),
            times=np.empty(0) if times is None else times,
        )

    @property
    def height(self) -> int:
        return len(self.starts) - 1

    @property
    def size(self) -> int:
        return len(self.columns)

    @property
    def counts(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @property
    def longest(self) -> int:
        return int(self.counts.max(initial=0))

    @property
    def observed(self) -> Array:
        return next((x for x in (self.levels, self.intervals) if len(x)), self.values)

    @property
    def given_weights(self) -> Array | None:
        return self.weights if len(self.weights) else None

    @property
    def given_times(self) -> Array | None:
        return self.times if len(self.times) else None

    @property
    def rows(self) -> Array:
        """Each entry's row, counted from the block's first."""
        return np.repeat(np.arange(self.height, dtype=np.uint32), self.counts)

    def with_observed(self, observed: Array) -> Block:
        return Block.of(self.first, self.starts, self.columns, observed, self.given_weights, self.times)

    def without_weights(self) -> Block:
        return self._replace(weights=self.weights[:0])

    def without_times(self) -> Block:
        return self._replace(times=np.empty(0)) if len(self.times) else self

    def cut(self, start: int, stop: int) -> Block:
        """A view of the rows that lie in ``start:stop`` of the whole matrix."""
        low, high = (min(max(row - self.first, 0), self.height) for row in (start, stop))
        entries = slice(self.starts[low], self.starts[high])
        starts = self.starts[low : high + 1] - entries.start
        return self._with(self.first + int(low), starts, self.columns[entries], entries)

    def take(self, entries: Array) -> Block:
        """The same rows with only these entries, given in rising order."""
        return self._with(self.first, np.searchsorted(entries, self.starts), self.columns[entries], entries)

    def only_rows(self, is_kept: Array) -> Block:
        """The marked rows, one after the other."""
        taken = self.take(np.flatnonzero(np.repeat(is_kept, self.counts)))
        return taken._replace(starts=np.append(0, self.counts[is_kept].cumsum()))

    def transposed(self, width: int) -> Block:
        """The same entries by column. Its `columns` count rows from this block's first."""
        starts, order = group(self.columns, width)
        return self._with(0, starts, self.rows[order], order)

    def compacted(self, width: int) -> tuple[Block, Array]:
        """With only the columns that it touches, numbered from zero; and which ones those are."""
        is_touched = np.zeros(width, bool)
        is_touched[self.columns] = True
        numbers = is_touched.cumsum(dtype=np.uint32) - np.uint32(1)
        return self._replace(columns=numbers[self.columns]), np.flatnonzero(is_touched).astype(np.uint32)

    def chances(self, seed: int) -> Array:
        """A uniform number per entry that depends on nothing but the seed, the row and the column."""
        out = np.empty(self.size, np.float32)
        _chances(self, seed, out)
        return out

    def fold(self, seed: int, folds: int, k: int, held_out: bool) -> Block:
        """The entries in the k-th of so many folds, or else the others."""
        return self.take(np.flatnonzero(((self.chances(seed) * folds).astype(int) == k) == held_out))

    def sample(self, seed: int, rates: Array) -> Array:
        """The entries whose `chances` lie below the rate of their level; real values have one rate."""
        chances, entries = self.chances(seed), np.empty(self.size + 1, np.int64)
        return entries[: _below(chances, self.levels, rates, entries)].copy()

    def _with(self, first: int, starts: Array, columns: Array, entries: Array | slice) -> Block:
        arrays = self.levels, self.values, self.intervals, self.weights, self.times
        return Block(first, starts, columns, *(x[entries] if len(x) else x for x in arrays))


def join(blocks: list[Block]) -> Block:
    """One block from consecutive ones."""
    if len(blocks) == 1:
        return blocks[0]
    return Block(
        first=blocks[0].first,
        starts=np.concatenate([[0], *(block.counts for block in blocks)]).cumsum(),
        columns=np.concatenate([block.columns for block in blocks]),
        levels=np.concatenate([block.levels for block in blocks]),
        values=np.concatenate([block.values for block in blocks]),
        intervals=np.concatenate([block.intervals for block in blocks]),
        weights=np.concatenate([block.weights for block in blocks]),
        times=np.concatenate([block.times for block in blocks]),
    )


def group(keys: Array, size: int) -> tuple[Array, Array]:
    """A stable counting sort of keys below `size`: where each key's run starts, and the order."""
    starts, order = np.zeros(size + 2, np.int64), np.empty(len(keys), np.uint32)
    _group(keys, starts, order)
    return starts[:-1], order


@kernel
def _group(keys: Array, starts: Array, order: Array) -> None:
    for key in keys:
        starts[key + 2] += 1
    for k in range(2, len(starts)):
        starts[k] += starts[k - 1]
    for position in range(len(keys)):
        slot = keys[position] + 1
        order[starts[slot]] = position
        starts[slot] += 1


@kernel
def _chances(block: Block, seed: int, out: Array) -> None:
    for i in range(len(block.starts) - 1):
        key = stream(seed, block.first + i)
        for entry in range(np.uint64(block.starts[i]), np.uint64(block.starts[i + 1])):
            out[entry] = uniform(key, block.columns[entry])


@kernel
def _below(chances: Array, levels: Array, rates: Array, entries: Array) -> int:
    found = 0
    for entry in range(len(chances)):
        if chances[entry] < rates[levels[entry] if len(levels) else 0]:
            entries[found] = entry
            found += 1
    return found
