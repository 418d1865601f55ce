"""Some lines of a tall array, or of a record of such arrays, with their indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from . import memory
from .records import cut_rows, map_leaves

type Indices = range | np.ndarray  # Rising.


@dataclass(frozen=True)
class Lines:
    indices: Indices
    values: Any

    def within(self, span: range) -> Lines:
        """A view."""
        start, stop = _places(np.array([span.start, span.stop]), self.indices).clip(0, len(self.indices))
        return Lines(self.indices[start:stop], cut_rows(self.values, start, stop))

    def __add__(self, other: Lines) -> Lines:
        """A line that either lacks counts as zero."""
        if not len(self.indices) or not len(other.indices):
            return self if len(self.indices) else other
        if isinstance(self.indices, range) and isinstance(other.indices, range) and self.indices == other.indices:
            return Lines(self.indices, map_leaves(np.add, self.values, other.values))
        first, last = min(self.indices[0], other.indices[0]), max(self.indices[-1], other.indices[-1])
        is_there = np.zeros(last + 1 - first, bool)
        ours, theirs = _as_array(self.indices) - first, _as_array(other.indices) - first
        is_there[ours] = is_there[theirs] = True
        places, indices = is_there.cumsum() - 1, np.flatnonzero(is_there) + first

        def total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            out = _zeros(len(indices), a)
            out[places[ours]] = a
            out[places[theirs]] += b
            return out

        return Lines(indices.astype(np.uint32), map_leaves(total, self.values, other.values))

    def over(self, span: range) -> Any:
        """The values of all these lines, with zeros for those that are absent. None may lie outside."""
        if len(self.indices) == len(span):
            return self.values
        places = _as_array(self.indices) - span.start

        def spread(array: np.ndarray) -> np.ndarray:
            out = _zeros(len(span), array)
            out[places] = array
            return out

        return map_leaves(spread, self.values)


def pick(pieces: Sequence[Lines], wanted: Indices) -> Any:
    """The values of the wanted lines, each of which is in one of these pieces. Those are in order."""
    span = range(int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else range(0)
    near = [found for piece in pieces if len((found := piece.within(span)).indices)]
    if not near:
        return cut_rows(pieces[0].values, 0, 0)
    if len(near) == 1 and len(near[0].indices) == len(wanted):
        return near[0].values
    out = map_leaves(lambda array: _zeros(len(wanted), array), near[0].values)
    for piece in near:
        start, stop = _places(np.array([piece.indices[0], piece.indices[-1] + 1]), wanted)
        is_all = stop - start == len(piece.indices)
        places = None if is_all else _places(_as_array(wanted[start:stop]), piece.indices)
        map_leaves(partial(_copy, places), piece.values, cut_rows(out, start, stop))
    return out


def _copy(places: np.ndarray | None, source: np.ndarray, target: np.ndarray) -> None:
    if places is None:
        target[...] = source
    else:
        source.take(places, axis=0, out=target, mode="clip")  # In the default mode it would go through a buffer.


def _places(sought: np.ndarray, indices: Indices) -> np.ndarray:
    if isinstance(indices, range):
        return sought - indices.start
    return indices.searchsorted(sought.astype(indices.dtype, copy=False))


def _as_array(indices: Indices) -> np.ndarray:
    return np.arange(indices.start, indices.stop, dtype=np.uint32) if isinstance(indices, range) else indices


def _zeros(height: int, like: np.ndarray) -> np.ndarray:
    return memory.aligned_zeros((height, *like.shape[1:]), like.dtype)
