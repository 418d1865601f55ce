"""The values that an entry can take. A *value* is what the user wrote, and a *level* is its place among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from qmc_dask.kernels.block import Block

from . import intervals

MOST_LEVELS_BY_DEFAULT = 21  # More distinct values than these count as real ones, unless they were declared.


@dataclass(frozen=True, eq=False)
class Levels:
    """Numbers or words, lowest first. Real values have no levels, so this is then empty, and false."""

    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    declared: bool = False  # Whether the user gave them.

    @classmethod
    def of(cls, listed: Sequence[Any], declared: bool = False) -> Levels:
        are_words = any(isinstance(value, str) for value in listed)
        return cls(np.array(listed, dtype=object if are_words else None), declared)

    def __len__(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        return ", ".join(value if self.are_words else f"{value:g}" for value in self.tolist())

    @property
    def are_words(self) -> bool:
        return self.values.dtype == object

    @property
    def are_clicks(self) -> bool:
        """Whether entries only say that they are there."""
        return self.tolist() == [1]

    @property
    def are_few(self) -> bool:
        """Whether they are fitted as ordered levels by default."""
        return self.declared or 2 <= len(self) <= MOST_LEVELS_BY_DEFAULT

    @cached_property
    def numbers(self) -> np.ndarray:
        """The float that stands for each. Words count from zero."""
        return np.arange(len(self), dtype=float) if self.are_words else self.values.astype(float)

    @property
    def values_or_none(self) -> np.ndarray | None:
        """As users see them."""
        return self.values if self else None

    def tolist(self) -> list[Any]:
        return list(self.values.tolist())

    def nearest(self, numbers: np.ndarray) -> np.ndarray:
        """The level that lies nearest to each number."""
        midpoints = (self.numbers[1:] + self.numbers[:-1]) / 2
        return np.searchsorted(midpoints, numbers).astype(np.uint8)

    def encode(self, numbers: np.ndarray) -> np.ndarray:
        """Numbers as blocks hold them: as levels if there are any, and otherwise as they are."""
        return self.nearest(numbers) if self else numbers

    def decode(self, observed: np.ndarray) -> np.ndarray:
        """The values of what a block holds."""
        return self.values[observed.astype(np.uint8, copy=False)] if self else observed

    def numbers_in(self, block: Block) -> np.ndarray:
        """An interval counts as its middle."""
        if self:
            return self.numbers[block.levels]
        return intervals.middles(block.intervals) if len(block.intervals) else block.values

    def whole_if_possible(self) -> Levels:
        """With integers in place of floats that are all whole."""
        if self.are_words or (self.values % 1).any() or (abs(self.values) >= 2**53).any():
            return self
        return replace(self, values=self.values.astype(np.int64))
