"""What a solver is given, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from qmc_dask.data.observations import BLOCK_SIZE, Observations, even_cuts
from qmc_dask.errors import FitError, InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import GAUSSIAN, Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.ordinal import Likelihood
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.runners import Runner

T = TypeVar("T")
LEAST_TASK = 5_000  # Observations. With fewer, another task costs more than it saves.


class Start(NamedTuple):
    """An earlier model, and where each of our rows and columns is in it, or −1."""

    factors: Factors
    rows: Array
    columns: Array

    def carried_to(self, link: Link, likelihood: Likelihood) -> tuple[Link, float, float]:
        """Our link with what the earlier one had learned, and the scale and shift from its scores to ours."""
        old = self.factors.link
        if old.kind == link.kind == GAUSSIAN:
            return link, old.unit / link.unit, (old.centre - link.centre) / link.unit
        if GAUSSIAN in (old.kind, link.kind):  # Both scales have a spread of about 1, which serves for a start.
            return link, 1.0, 0.0
        scale = (link.variance / old.variance) ** 0.5
        if getattr(likelihood, "thresholds", None) is None and len(old.upper) == len(link.upper):
            link = Link.ordinal(link.kind, scale * old.thresholds, link.unit)
        return link, scale, float(link.thresholds.mean() - scale * old.thresholds.mean())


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
    init: Start | None = None
    pulse: Callable[[str], None] = lambda activity: None  # Long preparations call it, and may be interrupted.
    _derived: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def height(self) -> int:
        return len(self.data.labels.long_ids)

    @property
    def width(self) -> int:
        return len(self.data.labels.short_ids)

    @property
    def size(self) -> int:
        return self.data.n_observations

    @property
    def density(self) -> float:
        return self.size / (self.height * self.width)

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

    def spread(self, rows: Any) -> Blocks[Any]:
        """An array with one entry per row, or a record of such, cut into the blocks."""

        def cut(whole: Any, span: tuple[int, int]) -> Any:
            return type(whole)(*(cut(x, span) for x in whole)) if isinstance(whole, tuple) else whole[slice(*span)]

        return self.blocks.like([cut(rows, span) for part in self.bounds for span in pairwise(part)])


class Report(NamedTuple):
    """What one iteration tells the loop."""

    record: dict[str, Any]  # A line of the history, with at least the loss per observation.
    converged: str = ""  # The reason, if there is no need to go on.
    usable: bool = True  # False while the state is only warming up, and should not be judged by validation.


@dataclass(frozen=True)
class Solver:
    """Frozen options. A solver's state is a NamedTuple of arrays, numbers, and `Blocks` with one entry per row."""

    name: ClassVar[str]
    state_type: ClassVar[type]
    tol: ClassVar[float]
    prefers_levels: ClassVar[bool] = True
    patience: ClassVar[int] = 10  # Iterations without a better validation loss before stopping.
    copies: ClassVar[int] = 1  # Of the observations, when they stay in memory.

    def max_iter(self, data: Observations) -> int:
        raise NotImplementedError

    def choose_rank(self, data: Observations) -> int:
        raise InputError(
            f"The {self.name} solver needs a rank. Give one, or use the default solver, which chooses its own."
        )

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        """Bytes of state for each row, for each column in each task, and for each observation."""
        raise NotImplementedError

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this solver cannot take, before any work is done."""

    def start(self, problem: Problem) -> Any:
        raise NotImplementedError

    def step(self, problem: Problem, state: Any, iteration: int) -> tuple[Any, Report]:
        """Iterations count from 1."""
        raise NotImplementedError

    def factors(self, problem: Problem, state: Any) -> Factors:
        raise NotImplementedError


def task_count(data: Observations, runner: Runner) -> int:
    return max(1, min(runner.slots(), data.n_observations // LEAST_TASK))


def plan(
    solver: Solver, data: Observations, rank: int, runner: Runner, limit: int | None
) -> tuple[list[list[int]], bool]:
    """The split into tasks and whether to stream, given the memory. Refuses a fit that cannot fit."""
    tasks = task_count(data, runner)
    per_row, per_column, per_entry = solver.footprint(data, rank)
    labels, allowed = data.labels, limit or runner.memory()
    entry = 4 + (1 if len(labels.levels) else 8) + 4 * (data.tally.mean_weight > 0)
    state = (
        per_row * len(labels.long_ids)
        + per_column * len(labels.short_ids) * (tasks + 1)
        + per_entry * data.n_observations
    )
    resident = entry * data.n_observations * solver.copies
    streamed = bool(data.stored and state + resident > 0.8 * allowed)
    needed = state + (min(resident, 3 * entry * BLOCK_SIZE * tasks) if streamed else resident)
    if needed > allowed and (needed > runner.memory() or state > allowed):
        raise FitError(
            f"This fit needs about {needed / 1e6:,.0f} MB of memory, but {runner.describe_memory(limit)}. "
            "Lower the rank, or add memory"
            + ("." if data.stored else ", or ingest into a store, which can be streamed.")
        )
    return data.bounds(tasks), streamed


def _load(read: Callable[[], Block], mean_weight: float) -> Block:
    block = read()
    # Weights are relative. Otherwise their unit would pass for an amount of evidence.
    return block._replace(weights=block.weights / np.float32(mean_weight)) if mean_weight else block


def _column_weights(block: Block, width: int) -> Array:
    return np.bincount(block.columns, block.weights, width)
