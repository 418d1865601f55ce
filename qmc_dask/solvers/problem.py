"""What a solver is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qmc_dask.data.observations import BLOCK_SIZE, Observations, even_cuts
from qmc_dask.factors import Factors
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.records import cut_rows
from qmc_dask.parallel.runners import Runner

T = TypeVar("T")


class WarmStart(NamedTuple):
    """An earlier model, and where each of our rows and columns is in it, or −1."""

    factors: Factors
    rows: Array
    columns: Array


@dataclass
class Problem:
    """Observations beside the workers, with the settings of one fit. Rows are the longer side."""

    data: Observations
    likelihood: Likelihood
    rank: int
    seed: int
    tol: float
    runner: Runner
    bounds: list[list[int]]  # For each task, the rows at which its blocks begin and end.
    streamed: bool = False
    init: WarmStart | None = None
    pulse: Callable[[str], None] = lambda activity: None  # Long preparations call it, and may be interrupted.
    _derived: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def height(self) -> int:
        """The number of rows."""
        return len(self.data.labels.long_ids)

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.data.labels.short_ids)

    @property
    def size(self) -> int:
        """The number of observations."""
        return self.data.n_observations

    @property
    def density(self) -> float:
        return self.size / (self.height * self.width)

    @property
    def row_counts(self) -> Array:
        return self.data.tally.long_counts

    @property
    def column_counts(self) -> Array:
        return self.data.tally.short_counts

    @cached_property
    def column_weights(self) -> Array:
        """Each column's total weight, which is its count unless observations are weighted."""
        weighted = self.data.tally.mean_weight
        return self.blocks.sum(_column_weights, self.width) if weighted else self.column_counts.astype(float)

    @cached_property
    def blocks(self) -> Blocks[Block]:
        return self._load(self.data.reader, self.bounds)

    @cached_property
    def column_blocks(self) -> Blocks[Block]:
        """A second copy of the observations, in blocks of columns."""
        tasks = len(self.bounds)
        each = -(-self.size // (8 * BLOCK_SIZE * tasks)) if self.streamed else 1
        edges = even_cuts(self.column_counts, tasks * each)
        return self._load(self.data.column_reader, [edges[k * each : (k + 1) * each + 1] for k in range(tasks)])

    def _load(self, reader: Callable[[int, int], Callable[[], Block]], bounds: list[list[int]]) -> Blocks[Block]:
        weight, keep = self.data.tally.mean_weight, not self.streamed
        return Blocks.read(self.runner, lambda *span: partial(_load, reader(*span), weight), bounds, keep)

    def derived(self, make: Callable[..., T], *arguments: Any) -> T:
        """``make(self, *arguments)``, computed once. For what follows from the data and need not be saved."""
        if make not in self._derived:
            self._derived[make] = make(self, *arguments)
        return self._derived[make]

    def forget(self) -> None:
        """Let go of what was derived."""
        self._derived.clear()

    def spread(self, rows: T) -> Blocks[T]:
        """An array with one entry per row, or a record of such, cut into the blocks."""
        return self.blocks.like([cut_rows(rows, start, stop) for part in self.bounds for start, stop in pairwise(part)])


def _load(read: Callable[[], Block], mean_weight: float) -> Block:
    block = read()
    # Weights are relative. Otherwise their unit would pass for an amount of evidence.
    return block._replace(weights=block.weights / np.float32(mean_weight)) if mean_weight else block


def _column_weights(block: Block, width: int) -> Array:
    return np.bincount(block.columns, block.given_weights, width)
