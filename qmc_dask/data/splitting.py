"""Which observations a split holds out."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, load_chunk

DRAWS = 8  # A fair draw is rejected at worst two times in five, and that only for a handful of observations.
SAMPLE = 2**20  # Times from which the cut is found. With no more observations than this, it is exact.

type Split = AtRandom | ByTime | Last | LastInColumns


class AtRandom(NamedTuple):
    """An entry is held out if its chance, which follows from the key, its row and its column, is below the share."""

    key: int
    share: float

    @classmethod
    def draw(cls, chunks: Sequence[Chunk], size: int, share: float, seed: int, runner: Runner) -> AtRandom:
        """The seed's own split, unless it misses the share.

        It does when the data came from an earlier split with that seed, even by way of a file, since only the entries
        on one side of that share are left. The next keys depend on the size, which every split changes.
        """
        _check_share(share)
        for attempt in range(DRAWS):
            split = cls(derive(seed, size, attempt) if attempt else derive(seed), share)
            if split._is_fair(sum(runner.each(split._count, ((chunk,) for chunk in chunks))), size):
                break
        return split

    def holds_out(self, block: Block) -> np.ndarray:
        return block.chances(self.key) < self.share

    def _count(self, chunk: Chunk) -> int:
        return int(np.count_nonzero(self.holds_out(load_chunk(chunk))))

    def _is_fair(self, held_out: int, size: int) -> bool:
        """Within three standard deviations of the share, and with no part empty that should have an entry."""
        expected = self.share * size
        if (held_out == 0 and expected >= 1) or (held_out == size and size - expected >= 1):
            return False
        return abs(held_out - expected) <= 3 * math.sqrt(expected * (1 - self.share))


class ByTime(NamedTuple):
    """Entries from this time on are held out. One that has no time never is."""

    first: float

    @classmethod
    def find(cls, chunks: Sequence[Chunk], size: int, share: float, runner: Runner) -> ByTime:
        """The time that comes nearest to the share, and leaves neither part empty."""
        _check_share(share)
        sample = np.concatenate(list(runner.each(_some_times, ((chunk,) for chunk in chunks), -(-size // SAMPLE))))
        times, earlier = np.unique(np.sort(sample), return_index=True)
        if len(times) < 2:
            raise InputError("All the observations have the same time, or none, so time cannot split them.")
        return cls(times[1 + abs(earlier[1:] - (1 - share) * len(sample)).argmin()])

    def holds_out(self, block: Block) -> np.ndarray:
        return block.times >= self.first


class _Firsts(NamedTuple):
    """Each row's earliest entry among those that are held out. Of equal times, the greater index counts as later."""

    times: np.ndarray
    indices: np.ndarray

    @classmethod
    def of(cls, block: Block, test: float) -> _Firsts:
        counts, times = block.counts, _times_or_earliest(block)
        wanted = np.minimum(np.maximum(np.round(test * counts) if test < 1 else test, 1), counts - 1).astype(int)
        firsts, some = cls(np.full(block.height, np.inf), np.zeros(block.height, np.uint32)), wanted > 0
        entries = np.lexsort((times, block.rows))[(block.starts[1:] - wanted)[some]]
        firsts.times[some], firsts.indices[some] = times[entries], block.columns[entries]
        return firsts

    def are_reached(self, owners: np.ndarray, indices: np.ndarray, times: np.ndarray) -> np.ndarray:
        first = self.times[owners]
        return (times > first) | ((times == first) & (indices >= self.indices[owners]))


class Last(NamedTuple):
    """Each row's latest entries are held out."""

    test: float

    def holds_out(self, block: Block) -> np.ndarray:
        return _Firsts.of(block, self.test).are_reached(block.rows, block.columns, block.times)


class LastInColumns(NamedTuple):
    """The same, where the user's rows are the columns of the blocks."""

    firsts: _Firsts

    @classmethod
    def find(cls, readers: Iterable[Callable[[], Block]], test: float, runner: Runner) -> LastInColumns:
        """The readers give the columns in turn."""
        return cls(join_rows(list(runner.each(_read_firsts, ((read,) for read in readers), test))))

    def holds_out(self, block: Block) -> np.ndarray:
        return self.firsts.are_reached(block.columns, block.first + block.rows, block.times)


def part_of(chunk: Chunk, split: Split, held_out: bool, with_times: bool) -> Block:
    block = load_chunk(chunk, with_times)
    return block.take(np.flatnonzero(split.holds_out(block) == held_out))


def check_last(test: float) -> float:
    if not (0 < test < 1 or (test >= 1 and test % 1 == 0)):
        raise InputError(f"What each row holds out is a share below 1, or a whole number, and not {test}.")
    return test


def _check_share(share: float) -> None:
    if not 0 < share < 1:
        raise InputError(f"The share to hold out must lie between 0 and 1, not {share}.")


def _times_or_earliest(block: Block) -> np.ndarray:
    return np.nan_to_num(block.times, nan=-np.inf)


def _some_times(step: int, chunk: Chunk) -> np.ndarray:
    return np.sort(_times_or_earliest(load_chunk(chunk, with_times=True)))[step // 2 :: step]


def _read_firsts(test: float, read: Callable[[], Block]) -> _Firsts:
    return _Firsts.of(read(), test)
