"""Which observations a random split holds out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, load_chunk

DRAWS = 8  # A fair draw is rejected at worst two times in five, and that only for a handful of observations.


class Split(NamedTuple):
    """An entry is held out if its chance, which follows from the key, its row and its column, is below the share."""

    key: int
    share: float

    @classmethod
    def draw(cls, chunks: Sequence[Chunk], size: int, share: float, seed: int, runner: Runner) -> "Split":
        """The seed's own split, unless it misses the share.

        It does when the data came from an earlier split with that seed, even by way of a file, since only the entries
        on one side of that share are left. The next keys depend on the size, which every split changes.
        """
        if not 0 < share < 1:
            raise InputError(f"The share to hold out must lie between 0 and 1, not {share}.")
        for attempt in range(DRAWS):
            split = cls(derive(seed, size, attempt) if attempt else derive(seed), share)
            if split._is_fair(sum(runner.each(split._count, ((chunk,) for chunk in chunks))), size):
                break
        return split

    def part(self, chunk: Chunk, held_out: bool) -> Block:
        block = load_chunk(chunk)
        return block.take(np.flatnonzero(self._holds_out(block) == held_out))

    def _holds_out(self, block: Block) -> np.ndarray:
        return block.chances(self.key) < self.share

    def _count(self, chunk: Chunk) -> int:
        return int(np.count_nonzero(self._holds_out(load_chunk(chunk))))

    def _is_fair(self, held_out: int, size: int) -> bool:
        """Within three standard deviations of the share, and with no part empty that should have an entry."""
        expected = self.share * size
        if (held_out == 0 and expected >= 1) or (held_out == size and size - expected >= 1):
            return False
        return abs(held_out - expected) <= 3 * math.sqrt(expected * (1 - self.share))
