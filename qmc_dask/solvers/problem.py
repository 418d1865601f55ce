"""What a solver is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations, gather
from qmc_dask.factors import Factors
from qmc_dask.kernels.block import Block, join
from qmc_dask.kernels.random import derive, uniforms
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel import storing
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.exchange import Exchange
from qmc_dask.parallel.layouts import Bounds, Home, Layout
from qmc_dask.parallel.lines import Indices
from qmc_dask.parallel.runners import Runner

from .samples import Place, Sample, rates_for

Reader = Callable[[int, int], Callable[[], Block]]
MANY = 2**15  # Lines of a side past which a block gets only those that it touches.
COLUMN_BLOCK = 2**13  # Columns whose factors stay in the cache while they are updated.
PILOT_ENTRIES = 300  # For each column: ten for each of its parameters.
PILOT_ROWS, PILOT_SIZE = 10_000, 1_000_000  # At least.
LARGEST_PILOT, LARGEST_PILOT_SHARE = 2**25, 1 / 3  # The driver holds it. With a larger share it would save little.
PILOT_SLOTS = 8


class WarmStart(NamedTuple):
    """An earlier model, and where each of our rows and columns is in it, or −1."""

    factors: Factors
    rows: Array
    columns: Array


class Plan(NamedTuple):
    """How the work is shared out."""

    bounds: Bounds  # Of the rows.
    column_bounds: Bounds | None = None  # By default, they are even.
    streamed: bool = False  # Whether each pass reads the store again.
    spills: bool = False  # Whether the state exceeds the workers' memory, so that each slot must be a task.


class Pass(NamedTuple):
    """Blocks of observations, and their exchange with the other side. A block's columns are the lines that it pulls."""

    blocks: Blocks[Block]
    exchange: Exchange

    @classmethod
    def read(cls, runner: Runner, layout: Layout, other: Layout, reader: Reader, keep: bool) -> Pass:
        if other.height <= MANY:
            blocks = Blocks.read(runner, layout, reader, keep)
            return cls(blocks, Exchange.with_all(blocks, other))
        pairs = Blocks.read(runner, layout, lambda *span: partial(_compacted, reader(*span), other.height), keep)
        return cls(pairs.view(itemgetter(0)), Exchange(pairs.view(itemgetter(1)), other, touches_all=False))


@dataclass
class Problem:
    """Observations beside the workers, with the settings of one fit. Rows are the longer side."""

    data: Observations
    likelihood: Likelihood
    rank: int
    seed: int
    tol: float
    runner: Runner
    plan: Plan
    init: WarmStart | None = None
    pulse: Callable[[str], None] = lambda activity: None  # Long preparations call it, and may be interrupted.
    features: tuple[Array | None, Array | None] = (None, None)  # Any that the user has given, of rows and of columns.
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
    def column_counts(self) -> Array:
        return self.data.tally.short_counts

    @cached_property
    def column_weights(self) -> Array:
        """Each column's total weight, which is its count unless observations are weighted."""
        weighted = self.data.tally.mean_weight
        return self.blocks.sum(_column_weights, self.width) if weighted else self.column_counts.astype(float)

    @cached_property
    def rows(self) -> Blocks[range]:
        """The rows of each block."""
        return Blocks.of_spans(self.runner, Layout.of(self.plan.bounds, self._homes, self.plan.spills))

    @cached_property
    def columns(self) -> Blocks[range]:
        """The columns, in blocks of their own."""
        bounds = self.plan.column_bounds or _column_bounds(self.width, len(self.plan.bounds))
        if self.plan.column_bounds or self.width > MANY:
            return Blocks.of_spans(self.runner, Layout.of(bounds, self._homes, self.plan.spills))
        return Blocks.of_spans(self.runner, Layout.of(bounds, self._homes[:1]))  # A few are not worth more messages.

    @cached_property
    def counts_of_rows(self) -> Blocks[Array]:
        return self.spread(self.rows, self.data.counts_for_tasks[0])

    @cached_property
    def counts_of_columns(self) -> Blocks[Array]:
        return self.spread(self.columns, self.data.counts_for_tasks[1])

    @property
    def n_given_features(self) -> list[int]:
        return [0 if given is None else given.shape[1] for given in self.features]

    @cached_property
    def given_features(self) -> list[Blocks[Array]]:
        """In blocks. A side that has none has empty lines."""
        sides = zip((self.rows, self.columns), self.features, strict=True)
        return [side.view(_no_features) if given is None else self.spread(side, given) for side, given in sides]

    @cached_property
    def weights_of_columns(self) -> Blocks[Array]:
        if not self.data.tally.mean_weight:
            return self.counts_of_columns
        blocks, exchange = self.by_row
        return exchange.push(blocks.view(_touched_weights, exchange.touched))[1].kept()

    @cached_property
    def blocks(self) -> Blocks[Block]:
        """The observations of each block of rows, for a solver that sends all the columns to all of them."""
        return Blocks.read(self.runner, self.rows.layout, self._relative(self.data.reader), not self.plan.streamed)

    @cached_property
    def by_row(self) -> Pass:
        """The same, for a solver that keeps the columns with the tasks too."""
        reader = self._relative(self.data.reader)
        return Pass.read(self.runner, self.rows.layout, self.columns.layout, reader, not self.plan.streamed)

    @cached_property
    def by_column(self) -> Pass:
        """A second copy of the observations, in blocks of columns."""
        reader = self._relative(self.data.column_reader)
        return Pass.read(self.runner, self.columns.layout, self.rows.layout, reader, not self.plan.streamed)

    @cached_property
    def sample(self) -> Blocks[Sample]:
        """Of `by_row`."""
        return self.sample_of(self.by_row)

    @cached_property
    def sample_places(self) -> Blocks[Place]:
        """Of each block's part in the whole sample, whose order does not depend on the blocks."""
        firsts, sizes = zip(*self.sample.view(_first_and_size).collect(), strict=True)
        ends = np.cumsum(sizes).tolist()
        return self.sample.view(_place, dict(zip(firsts, ends, strict=True)), ends[-1])

    @cached_property
    def pilot(self) -> Problem | None:
        """Where rows far outnumber columns, a few of them tell most of what the columns are like, and much sooner."""
        share = max(max(PILOT_ENTRIES * self.width, PILOT_SIZE) / self.size, PILOT_ROWS / self.height)
        is_small = share <= min(LARGEST_PILOT_SHARE, LARGEST_PILOT / self.size)
        return self.with_some_rows(share) if is_small else None

    def with_some_rows(self, share: float) -> Problem:
        """On this machine's threads, with all the columns."""
        (blocks, exchange), runner = self.by_row, Runner(self.runner.threads)
        block = join(blocks.view(_some_rows, exchange.touched, share, derive(self.seed, 4)).collect())._replace(first=0)
        data = gather(self.data.labels._replace(long_ids=np.arange(block.height)), [lambda: block], runner, None)
        # Values and weights keep the units of the whole.
        whole = self.data.tally
        tally = data.tally._replace(
            mean=whole.mean, deviation=whole.deviation, mean_weight=float(whole.mean_weight > 0)
        )
        plan = Plan(data.bounds(min(len(self.plan.bounds), PILOT_SLOTS)))
        features = None, self.features[1]
        return replace(self, data=replace(data, tally=tally), runner=runner, plan=plan, init=None, features=features)

    def sample_of(self, over: Pass) -> Blocks[Sample]:
        return over.blocks.map(Sample.of, over.exchange.touched, derive(self.seed, 2), rates_for(self.data))

    def spread[T](self, side: Blocks[range], whole: T, places: Array | None = None) -> Blocks[T]:
        """An array with a line for each of `rows` or of `columns`, or a record of such, cut into their blocks."""
        return storing.spread(self.runner, side.layout, whole, places)

    def spread_factors(self, factors: Factors) -> Factors:
        """From whole arrays to blocks, as a solver gives them."""

        def in_layout(layout: Layout) -> Callable[[Any], Blocks[Any]]:
            return partial(storing.spread, self.runner, layout)

        rows, columns = self.rows.layout, self.columns.layout
        return factors._replace(
            rows=factors.rows.converted(in_layout(rows.with_one_more_line()), in_layout(columns)),
            columns=factors.columns.converted(in_layout(columns.with_one_more_line()), in_layout(rows)),
        )

    def derived[T](self, make: Callable[..., T], *arguments: Any) -> T:
        """``make(self, *arguments)``, computed once. For what follows from the data and need not be saved."""
        if make not in self._derived:
            self._derived[make] = make(self, *arguments)
        return self._derived[make]

    def forget(self) -> None:
        """Let go of what was derived."""
        self._derived.clear()

    @cached_property
    def _homes(self) -> list[Home]:
        return self.runner.homes()

    def _relative(self, reader: Reader) -> Reader:
        mean_weight = self.data.tally.mean_weight
        return lambda start, stop: partial(_load, reader(start, stop), mean_weight)


def _column_bounds(width: int, slots: int) -> Bounds:
    share = MANY if width > MANY else COLUMN_BLOCK // 2  # For each slot, at least. Only many go to other workers.
    edges = np.linspace(0, width, min(slots, -(-width // share)) + 1).astype(int).tolist()
    return [[*range(start, stop, COLUMN_BLOCK), stop] for start, stop in pairwise(edges)]


def _load(read: Callable[[], Block], mean_weight: float) -> Block:
    block = read()
    # Weights are relative. Otherwise their unit would pass for an amount of evidence.
    return block._replace(weights=block.weights / np.float32(mean_weight)) if mean_weight else block


def _some_rows(block: Block, touched: Indices, share: float, seed: int) -> Block:
    """They do not depend on how the rows are cut into blocks."""
    some = block.only_rows(uniforms(seed, block.first, block.height) < share)
    return some if isinstance(touched, range) else some._replace(columns=touched[some.columns])


def _no_features(lines: range) -> Array:
    return np.empty((len(lines), 0), np.float32)


def _first_and_size(sample: Sample) -> tuple[int, int]:
    return sample.block.first, sample.block.size


def _place(sample: Sample, ends: dict[int, int], total: int) -> Place:
    end = ends[sample.block.first]
    return Place(slice(end - sample.block.size, end), total)


def _compacted(read: Callable[[], Block], width: int) -> tuple[Block, Array]:
    return read().compacted(width)


def _column_weights(block: Block, width: int) -> Array:
    return np.bincount(block.columns, block.given_weights, width)


def _touched_weights(block: Block, touched: Array) -> tuple[None, Array, None]:
    return None, _column_weights(block, len(touched)).astype(float), None
