"""Make the chunks of a set of observations, and count what they hold."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, DerivedChunk, StoredChunk, chunk_name
from .labels import Labels
from .levels import Levels


class Tally(NamedTuple):
    """What a fit needs to know of the data before it reads any."""

    long_counts: np.ndarray
    short_counts: np.ndarray
    level_counts: np.ndarray
    mean: float
    deviation: float
    mean_weight: float  # Zero when there are no weights.

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.long_counts, self.short_counts


class _Sums(NamedTuple):
    short_counts: np.ndarray
    level_counts: np.ndarray
    weight: float


class _Spread(NamedTuple):
    """Of some values."""

    size: int
    mean: float
    squares: float  # Of their deviations from the mean.

    @classmethod
    def of(cls, values: np.ndarray) -> _Spread:
        return cls(len(values), values.mean(), values.var() * len(values)) if len(values) else cls(0, 0.0, 0.0)

    def pooled(self, other: _Spread) -> _Spread:
        """Chan, Golub and LeVeque's update, in which nothing cancels."""
        if not self.size:
            return other
        size, gap = self.size + other.size, other.mean - self.mean
        between = gap * gap * self.size * other.size / size
        return _Spread(size, self.mean + gap * other.size / size, self.squares + other.squares + between)


def make_chunks(
    labels: Labels, makers: Iterable[Callable[[], Block]], runner: Runner, folder: str | None, derived: bool = False
) -> tuple[Tally, tuple[Chunk, ...]]:
    """Run calls that make consecutive blocks. Each is written into `folder`, or if `derived` let go, or else kept."""
    width, levels = len(labels.short_ids), labels.levels
    jobs = ((make, folder, chunk_name(k), width, len(levels), derived) for k, make in enumerate(makers))
    chunks, spreads = [], []
    total = _Sums(np.zeros(width, np.int64), np.zeros(len(levels), np.int64), 0.0)
    for chunk, sums, spread in runner.each(_make_chunk, jobs):
        chunks.append(chunk)
        spreads.append(spread)
        total = add(total, sums)
    if levels:
        spreads = [_Spread(n, number, 0.0) for n, number in zip(total.level_counts, levels.numbers, strict=True)]
    spread = reduce(_Spread.pooled, spreads)
    tally = Tally(
        long_counts=np.concatenate([chunk.counts.astype(np.uint32) for chunk in chunks]),
        short_counts=total.short_counts,
        level_counts=total.level_counts,
        mean=float(spread.mean),
        deviation=math.sqrt(spread.squares / max(spread.size, 1)),
        mean_weight=float(total.weight / max(spread.size, 1)),
    )
    return tally, tuple(chunks)


def _make_chunk(
    make: Callable[[], Block], folder: str | None, name: str, width: int, n_levels: int, derived: bool
) -> tuple[Chunk, _Sums, _Spread]:
    block = make()
    sums = _Sums(
        short_counts=assembly.count(block.columns, width),
        level_counts=assembly.count(block.levels, n_levels),
        weight=float(block.weights.sum(dtype=float)),
    )
    chunk: Chunk = block
    if folder:
        chunk = StoredChunk.write(block, folder, name, width, n_levels)
    elif derived:
        chunk = DerivedChunk.of(make, block)
    return chunk, sums, _Spread.of(block.values if n_levels else Levels().numbers_in(block))
