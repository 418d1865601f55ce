"""A model's rows, or its columns: their ids and factors, in segments so that adding some copies none."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.ids import Ids
from qmc_dask.data.index import Index
from qmc_dask.factors import Side, Tall
from qmc_dask.kernels.vectors import Array, aligned
from qmc_dask.store.lazy import LazyArray, Patched


@dataclass(frozen=True, eq=False)
class Axis:
    """The ids of `parent`, if there is one, and then those of `index`. Position −1 is an unknown id."""

    index: Index
    side: Side
    parent: Axis | None = None
    began_as_numbers: bool = False  # Whether a root's ids are text only since some text has joined them.

    def __post_init__(self) -> None:
        for array in (self.index.table, *self.side.arrays.values()):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    def __len__(self) -> int:
        return self.start + len(self.index.table)

    @cached_property
    def start(self) -> int:
        return len(self.parent) if self.parent else 0

    @property
    def root(self) -> Axis:
        return self.parent.root if self.parent else self

    @cached_property
    def ids(self) -> Array:
        if self.parent is None:
            table = np.asarray(self.index.table)
            table.flags.writeable = False
            return table
        return ids.to_array(ids.concatenate([ids.from_array(self.parent.ids), ids.from_array(self.index.table)]))

    @property
    def is_mixed(self) -> bool:
        """Whether text has joined ids that were all whole numbers."""
        if self.parent is None:
            return self.began_as_numbers
        return self.parent.is_mixed or (ids.is_text(self.index.table) and not ids.is_text(self.root.index.table))

    def as_given(self, names: Array) -> Array:
        """Ids as Python's callers get them back. Those that were whole numbers stay so."""
        return ids.with_numbers(names) if ids.is_text(names) and self.is_mixed else names

    @property
    def tall_ids(self) -> Tall:
        """The same, but left in storage if they are there."""
        return self.ids if self.parent else self.index.table

    @cached_property
    def whole(self) -> Side:
        """All the segments as one."""
        if self.parent is None:
            return self.side
        if self.root.side.is_lazy:
            return self.root.side.with_arrays(partial(_Segments, self))
        return self.pick(np.arange(len(self)))

    def find(self, wanted: Ids) -> Array:
        found = self.index.find(wanted)
        return found if self.parent is None else np.where(found < 0, self.parent.find(wanted), found + self.start)

    def knows(self, positions: Array) -> Array:
        """Whether anything was learned of each. A split keeps ids that have no entries, and features may serve them."""
        return positions >= 0 if self.root.side.prior.encoder else self.lines("counts", positions) > 0

    def view(self, positions: Array) -> tuple[Side, Array]:
        """A side that holds these positions, and where it holds them."""
        if self.parent is None or len(positions) > len(self) or self.root.side.is_lazy:
            return self.whole, positions
        return self.pick(positions), np.arange(len(positions))

    def pick(self, positions: Array) -> Side:
        """A side in memory with just these entries."""
        positions = np.append(positions, -1)
        return self.root.side.with_arrays(lambda name: self.lines(name, positions))

    def lines(self, name: str, positions: Array) -> Array:
        """Of one of the side's arrays."""
        picked = _room_for(len(positions), self.side.arrays[name])
        axis: Axis | None = self
        while axis is not None:
            here = positions < len(axis)
            if axis.parent:  # The root also serves the unknown id.
                here &= positions >= axis.start
            picked[here] = getattr(axis.side, name)[positions[here] - axis.start]
            axis = axis.parent
        return picked

    def extended(self, new_ids: Array, side: Side) -> Axis:
        """With more ids. Segments of like size are merged, so that a long run of additions stays shallow."""
        if self.side.biases is not None:
            side = side._replace(biases=np.full(len(side.means), np.nan, np.float32))
        axis = Axis(Index(new_ids), side, self)
        while (parent := axis.parent) and parent.parent and len(parent.index.table) <= len(axis.index.table):
            both = ids.concatenate([ids.from_array(parent.index.table), ids.from_array(axis.index.table)])
            axis = Axis(Index(ids.to_array(both)), axis.pick(np.arange(parent.start, len(axis))), parent.parent)
        return axis

    def with_lines(self, names: Array, positions: Array, side: Side) -> Axis:
        """With the side's lines for these ids: in place of those at their positions, or at −1 as new ones."""
        is_new = np.append(positions < 0, True)
        axis = self._patched(positions, side)
        if not is_new[:-1].any():
            return axis
        new_ids = ids.to_array(ids.code_ids(names[positions < 0]).decoded())
        return axis.extended(new_ids, side.with_arrays(lambda name: side.arrays[name][is_new]))

    def _patched(self, positions: Array, side: Side) -> Axis:
        parent = self.parent and self.parent._patched(positions, side)
        here = np.flatnonzero((positions >= self.start) & (positions < len(self)))
        if not len(here):
            return self if parent is self.parent else replace(self, parent=parent)

        def patched(name: str) -> Tall:
            array = Patched(self.side.arrays[name], positions[here] - self.start, side.arrays[name][here])
            return array if self.side.is_lazy else np.asarray(array)

        return replace(self, side=self.side.with_arrays(patched), parent=parent)


class _Segments(LazyArray):
    """One array of all the segments, whose root stays in storage."""

    def __init__(self, axis: Axis, name: str) -> None:
        self.axis, self.name, like = axis, name, axis.side.arrays[name]
        self.shape, self.dtype = (len(axis) + 1, *like.shape[1:]), like.dtype

    def lines(self, positions: Array) -> Array:
        return self.axis.lines(self.name, np.where(positions == len(self.axis), -1, positions))


def _room_for(size: int, like: Tall) -> Array:
    return aligned(size, like.shape[1], like.dtype) if len(like.shape) == 2 else np.empty(size, like.dtype)
