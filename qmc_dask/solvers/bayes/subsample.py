"""For a tall table: the sampler learns the columns from some of the rows, and then every row is folded in.

A few thousand rows settle a table's columns. Variational Bayes on all of them would do worse, since a row has few
entries, and its posterior is then far from diagonal.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.factors import Factors, counts_with_unknown
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import padded
from qmc_dask.parallel import storing
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.fields import Added, Record, Under
from qmc_dask.solvers.planning import Planner
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import FACTORS

from . import new_rows
from .gibbs import Gibbs

ROWS = 20_000
LEAST_IN_COLUMN = 2_000  # More rows are taken, if that is needed to give each column so many entries.
STEPS = 12  # For each row.


class State(NamedTuple):
    sampled: Factors | None = None  # Of the rows, only the unknown id's line is kept.


def share_of_rows(data: Observations) -> float:
    counts = data.tally.short_counts
    return min(1.0, max(ROWS / data.n_rows, LEAST_IN_COLUMN / max(int(counts.min()), 1)))


@dataclass(frozen=True)
class Subsample(Solver):
    """What "auto" takes for a table that is too tall to be sampled whole. It has one iteration."""

    share: float = 1.0  # Of the rows.

    name = "gibbs-subsample"
    schema = Record(State, sampled=Under("sampled", Added(FACTORS)))
    tol = 0.0
    diagnostic = Gibbs.diagnostic
    is_bayesian = True

    def choose_rank(self, data: Observations) -> int:
        return Gibbs().choose_rank(data)

    def footprint(self, data: Observations, rank: int) -> Footprint:
        return Footprint(per_row=8 * padded(rank + 2, np.float32))

    def start(self, problem: Problem) -> State:
        return State()

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        few, sampler = problem.with_some_rows(self.share), Gibbs()
        few = replace(few, plan=Planner(sampler, few.data, few.rank, None).plan(few.runner))
        chain = sampler.start(few)
        for sweep in range(1, sampler.max_iter(few.data) + 1):
            problem.pulse("sampling")
            chain, report = sampler.step(few, chain, sweep)
        factors = sampler.factors(few, chain).converted(Blocks.joined)
        return State(factors._replace(rows=factors.rows.with_arrays(lambda x: factors.rows.arrays[x][-1:]))), report

    def factors(self, problem: Problem, state: State) -> Factors:
        assert state.sampled
        (blocks, _), unknown = problem.by_row, state.sampled.rows
        folded = blocks.map(_folded, state.sampled)
        arrays = {name: folded.field(name).appended(unknown.arrays[name][0]) for name in Posterior._fields}
        rows = unknown.with_arrays((arrays | {"counts": counts_with_unknown(problem.counts_of_rows)}).__getitem__)
        spread = partial(storing.spread, problem.runner, problem.columns.layout.with_one_more_line())
        return state.sampled._replace(rows=rows, columns=state.sampled.columns.converted(spread, spread))


def _folded(block: Block, sampled: Factors) -> Posterior:
    side = new_rows.posteriors(block, sampled, np.arange(len(sampled.columns.means) - 1), steps=STEPS)
    assert side.variances is not None
    assert sampled.rows.variances is not None
    side.variances[:-1][block.counts == 0] = sampled.rows.variances[0]
    return Posterior(side.means[:-1], side.variances[:-1], side.scales[:-1])
