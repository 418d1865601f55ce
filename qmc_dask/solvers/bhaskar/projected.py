"""Bhaskar's Algorithm 1: minimise the loss by gradient steps on both factors, rescaled so that no entry leaves ±α.

The factors have one dimension more than the rank, and are cut back at the end. An iteration takes a round for each
trial step, one for the exact ‖U Vᵀ‖∞ over all entries, and one more after a rescaling.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.factors import Factors
from qmc_dask.kernels import newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points, settling
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.fields import InBlocks, Record, Under
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import LINK

from .constraints import LINK_EVERY, check_alpha, cut_back, is_deficient, is_time_for_edges, largest, random_factors

ARMIJO = 0.3  # The share of the decrease that the gradient promises which a step must bring.
TRIALS = 30
WINDOW = 2 * LINK_EVERY  # Each half has one step on the thresholds.


class Factor(NamedTuple):
    """U, or V."""

    values: Array
    descent: Array  # The negative gradient.

    @classmethod
    def at_rest(cls, values: Array) -> Factor:
        return cls(values, np.zeros_like(values))

    def moved(self, length: float, shrink: float) -> Array:
        return shrink * (self.values + length * self.descent)


class State(NamedTuple):
    rows: Blocks[Factor]
    columns: Factor
    link: Link
    alpha: float  # In the user's units.
    loss: float = math.inf
    squared_gradient: float = 0.0
    row_gram: Array = np.empty(0)
    tau: float = 0.0  # The step in iteration t is τ / √t.
    losses: Array = np.empty(0)  # Of the last few iterations.

    @property
    def bound(self) -> float:
        return self.alpha / self.link.unit

    @property
    def row_values(self) -> Blocks[Array]:
        return self.rows.field("values")


_FACTOR = Record(Factor, values="factors", descent="pulls")
SCHEMA = Record(
    State,
    rows=Under("rows", InBlocks(_FACTOR)),
    columns=Under("columns", _FACTOR),
    link=Under("link", LINK),
    alpha="alpha",
    loss="loss",
    squared_gradient="steepness",
    row_gram="gram",
    tau="tau",
    losses="losses",
)


@dataclass(frozen=True)
class ProjectedGradient(Solver):
    """Bhaskar's approximate projected gradient method.

    Parameters
    ----------
    alpha
        No entry of the matrix may lie further from zero. By default 1, or more if the likelihood needs it.
    """

    alpha: float | None = None

    name = "projected-gradient"
    schema = SCHEMA
    takes_intervals = False
    tol = 1e-5
    diagnostic = "loss_change"
    patience = 30

    def __post_init__(self) -> None:
        check_alpha(self.alpha)

    def max_iter(self, data: Observations) -> int:
        return 1000

    def footprint(self, data: Observations, rank: int) -> Footprint:
        vector = 8 * padded(rank + 1, float)
        return Footprint(per_row=6 * vector, per_column_in_slot=4 * vector)

    def check(self, problem: Problem) -> None:
        problem.likelihood.start_within(problem.data, self.alpha)

    def start(self, problem: Problem) -> State:
        link, alpha = problem.likelihood.start_within(problem.data, self.alpha)
        rows, columns = random_factors(problem, size=0.01 * alpha / link.unit)
        if problem.init:  # A little of the random start lets the spare dimension grow.
            earlier, _, link = points.warm_start(problem, link, problem.rank + 1)
            rows, columns = earlier.rows.map(_nudged, rows), _nudged(earlier.columns, columns)
        state = State(rows.view(Factor.at_rest), Factor.at_rest(columns), link, alpha)
        state = _moved(problem, state, shrink=_shrinkage(state))
        return state._replace(tau=0.1 * state.loss / max(state.squared_gradient, 1e-100))  # For a tenth off the loss.

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        stepped = _armijo_step(problem, state, iteration)
        state = stepped or state
        if has_new_link := is_time_for_edges(problem, iteration):
            terms = points.threshold_terms(problem.blocks, state.link, state.row_values, state.columns.values)
            state = state._replace(link=problem.likelihood.refined(state.link, terms))
        if (shrink := _shrinkage(state)) < 1 or has_new_link:
            state = _moved(problem, state, shrink=shrink)

        state = state._replace(losses=settling.remember(state.losses, state.loss, WINDOW))
        has_settled = settling.has_settled(state.losses, WINDOW, problem.tol * state.loss)
        record = {
            "loss": state.loss / problem.size,
            "loss_change": settling.change(state.losses) / problem.size,
            "rank_deficient": is_deficient(state.row_gram, state.columns.values),
        }
        if has_settled and stepped is None:
            return state, Report(record, "the line search found no step that lowers the loss", falls_short=True)
        return state, Report(record, "the loss has settled" if has_settled else "")

    def factors(self, problem: Problem, state: State) -> Factors:
        found = cut_back(problem, state.row_values, state.columns.values, state.bound)
        link = points.with_noise(problem, state.link, state.loss)
        # Repeated rescaling shrinks the factors just as a ridge would. A new row gets that ridge, or if it
        # is weaker, one that matches the spread of the old rows.
        ridge = float(np.vdot(state.columns.values, state.columns.descent)) / found.singular_values.sum()
        ridges = (
            np.maximum(ridge, size / found.singular_values / link.inverse_noise**2)
            for size in (problem.height, problem.width)
        )
        return Factors(*points.as_sides(problem, found, *ridges), link, bound=state.bound)


def _armijo_step(problem: Problem, state: State, iteration: int) -> State | None:
    """None if no trial passes. The rule judges the step before the rescaling, which is no true projection.

    Near the bound every rescaled step can raise the loss, long before the factors have taken shape. If the last one
    did, the search starts shorter.
    """
    rose = len(state.losses) > 1 and state.losses[-1] > state.losses[-2]
    tau = (0.7 if rose else 1.3) * state.tau
    for _ in range(TRIALS):
        length = tau / math.sqrt(iteration)
        trial = _moved(problem, state, length=length)
        if trial.loss <= state.loss - ARMIJO * length * state.squared_gradient:
            return trial._replace(tau=tau)
        tau /= 2
    return None


def _shrinkage(state: State) -> float:
    """The factor on both sides that brings every entry within the bound."""
    return math.sqrt(state.bound / largest(state.row_values, state.columns.values, state.bound))


def _nudged(earlier: Array, random: Array) -> Array:
    return earlier + 0.1 * random


class _Sums(NamedTuple):
    loss: float
    squared_gradient: float  # In the rows.
    column_descent: Array
    row_gram: Array


def _moved(problem: Problem, state: State, length: float = 0.0, shrink: float = 1.0) -> State:
    """After a gradient step of this length, with both factors multiplied by `shrink`; and with the new gradient."""
    columns = state.columns.moved(length, shrink)
    rows, sums = problem.blocks.map_sum(_move_rows, state.rows, length, shrink, columns, state.link)
    return state._replace(
        rows=rows,
        columns=Factor(columns, sums.column_descent),
        loss=sums.loss,
        squared_gradient=sums.squared_gradient + float(np.vdot(sums.column_descent, sums.column_descent)),
        row_gram=sums.row_gram,
    )


def _move_rows(
    block: Block, rows: Factor, length: float, shrink: float, columns: Array, link: Link
) -> tuple[Factor, _Sums]:
    values = rows.moved(length, shrink)
    loss, descent, column_descent = newton.gradients(block, link, values, columns)
    return Factor(values, descent), _Sums(loss, float(np.vdot(descent, descent)), column_descent, values.T @ values)
