"""Arrays whose lines are fetched only when they are indexed."""

import math
from typing import Any

import numpy as np


class LazyArray:
    """Indexing gives a NumPy array, and `numpy.asarray` the whole."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def lines(self, positions: np.ndarray) -> np.ndarray:
        """At positions that are not negative."""
        raise NotImplementedError

    def run(self, start: int, stop: int) -> np.ndarray:
        return self.lines(np.arange(start, stop))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.run(0, len(self))

    def __getitem__(self, key: Any) -> Any:
        """Slices take no step."""
        if isinstance(key, tuple):
            return self[key[0]][:, *key[1:]]
        if isinstance(key, slice):
            start, stop, _ = key.indices(len(self))
            return self.run(start, max(start, stop))
        positions = np.asarray(key, np.int64)
        return self.lines(positions % len(self)) if positions.ndim else self[positions[None]][0]


class Patched(LazyArray):
    """An array with other values in some of its lines."""

    source: Any
    positions: np.ndarray
    values: np.ndarray

    def __init__(self, source: Any, positions: np.ndarray, values: np.ndarray) -> None:
        if isinstance(source, Patched):  # Of equal positions the first is kept, and so the newer.
            positions, values = np.append(positions, source.positions), np.concatenate([values, source.values])
            source = source.source
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.positions, first = np.unique(positions, return_index=True)
        self.values = values[first]

    def run(self, start: int, stop: int) -> np.ndarray:
        lines, inside = np.array(self.source[start:stop]), slice(*self.positions.searchsorted([start, stop]))
        lines[self.positions[inside] - start] = self.values[inside]
        return lines

    def lines(self, positions: np.ndarray) -> np.ndarray:
        lines, at = self.source[positions], self.positions.searchsorted(positions).clip(0, len(self.positions) - 1)
        is_patched = self.positions[at] == positions
        lines[is_patched] = self.values[at[is_patched]]
        return lines
