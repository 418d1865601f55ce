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
