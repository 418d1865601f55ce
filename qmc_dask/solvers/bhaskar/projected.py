"""Bhaskar's Algorithm 1: gradient steps on both factors, rescaled so that no entry leaves ±α.

The factors have one column more than the rank, and are cut back at the end. An iteration takes a round
for each trial step, one for the exact ‖U Vᵀ‖∞ over all entries, and one more after a rescaling.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels import newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad, padded
from qmc_dask.likelihoods.ordinal import Gaussian
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem, Report, Solver

ARMIJO = 0.3
TRIALS = 30
LINK_EVERY = 10  # Iterations between steps on the thresholds.


class Rows(NamedTuple):
    factors: Array
    pulls: Array  # The negative gradient.


class State(NamedTuple):
    rows: Blocks[Rows]
    columns: Rows
    link: Link
    alpha: float  # In the user's units.
    loss: float
    steepness: float  # The squared norm of the gradient.
    gram: Array  # Of the rows' factors.
    tau: float
    losses: Array = np.empty(0)  # Of the last few iterations.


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
    state_type = State
    tol = 1e-5
    patience = 30

    def __post_init__(self) -> None:
        if self.alpha is not None and not 0 < self.alpha < math.inf:
            raise InputError(f"alpha must be a positive number, not {self.alpha}.")

    def max_iter(self, data: Observations) -> int:
        return 1000

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        return 48 * padded(rank + 1, float), 32 * padded(rank + 1, float), 0

    def check(self, problem: Problem) -> None:
        scaled_link(problem, self.alpha)

    def start(self, problem: Problem) -> State:
        link, alpha = scaled_link(problem, self.alpha)
        size = 0.01 * alpha / link.unit
        rows, columns = (random_factors(problem, side, size) for side in (0, 1))
        if problem.init:
            left, right, _, link = points.earlier_factors(problem, link, problem.rank + 1)
            rows, columns = left + 0.1 * rows, right + 0.1 * columns
        blank = State(
            problem.spread(Rows(rows, 0 * rows)), Rows(columns, 0 * columns), link, alpha, 0.0, 0.0, np.empty(0), 0.0
        )
        state = _rescaled(problem, blank, stale=True)
        return state._replace(tau=0.1 * state.loss / max(state.steepness, 1e-100))

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        # Armijo's rule judges the step before the rescaling, which is no true projection: near the
        # bound every rescaled step can raise the loss, long before the factors have taken shape.
        rose = len(state.losses) > 1 and state.losses[-1] > state.losses[-2]
        tau = (0.7 if rose else 1.3) * state.tau
        for _ in range(TRIALS):
            length = tau / math.sqrt(iteration)
            trial = _moved(problem, state, length, 1.0)
            if trial.loss <= state.loss - ARMIJO * length * state.steepness:
                state = trial._replace(tau=tau)
                break
            tau /= 2
        relinked = points.learns_thresholds(problem) and iteration % LINK_EVERY == 1
        if relinked:
            link = points.refit(problem, state.link, state.rows.map(factors_of), state.columns.factors)
            state = state._replace(link=link)
        state = _rescaled(problem, state, relinked)
        losses = np.append(state.losses, state.loss)[-2 * LINK_EVERY :]
        early, late = losses[:LINK_EVERY], losses[LINK_EVERY:]
        settled = len(late) == LINK_EVERY and abs(early.mean() - late.mean()) <= LINK_EVERY * problem.tol * state.loss
        record = {"loss": state.loss / problem.size, "rank_deficient": is_deficient(state.gram, state.columns.factors)}
        return state._replace(losses=losses), Report(record, "the loss has settled" if settled else "")

    def factors(self, problem: Problem, state: State) -> Factors:
        bound, link = state.alpha / state.link.unit, points.with_noise(problem, state.link, state.loss)
        left, right, values = cut_back(problem, state.rows.map(factors_of), state.columns.factors, bound)
        # Repeated rescaling shrinks the factors just as a ridge would. A new row gets that ridge, or if it
        # is weaker, one that matches the spread of the old rows.
        ridge = float(np.vdot(*state.columns)) / values.sum()
        rows, columns = (
            Side.point(side, counts, np.diag(np.maximum(ridge, len(side) / values / link.sharpness**2)))
            for side, counts in zip((left, right), problem.data.tally.counts, strict=True)
        )
        return Factors(rows, columns, link, 0.0, bound)


def scaled_link(problem: Problem, alpha: float | None) -> tuple[Link, float]:
    """A first link and a bound that suit each other, keeping whatever was given."""
    likelihood, (link, _) = problem.likelihood, problem.likelihood.start(problem.data)
    if isinstance(likelihood, Gaussian):  # A given bound is about zero, and ours about the mean.
        centre = link.centre if alpha is None else 0.0
        places = (problem.data.labels.numbers - centre) / link.unit
        return Link(link.kind, places, places, centre, link.unit), alpha or 8 * link.unit
    reach = abs(link.thresholds).max()
    if likelihood.sigma is None and (likelihood.thresholds is None or not likelihood.learns):
        sigma = (alpha or max(1.0, reach * link.unit / 0.6)) / (5.5 * math.sqrt(link.variance))
        link = replace(likelihood, sigma=sigma).start(problem.data)[0]
    outermost = abs(link.thresholds).max() * link.unit
    if alpha is not None and likelihood.thresholds is not None and outermost >= alpha:
        raise InputError(
            f"The thresholds reach {outermost:g}, outside ±alpha = ±{alpha:g}. Raise alpha, or leave it out."
        )
    return link, alpha or float(max(1.0, round(outermost / 0.6, 12), 3 * link.unit))


def random_factors(problem: Problem, side: int, size: float) -> Array:
    """Factors whose product has entries of about this size."""
    height, width = (problem.height, problem.width)[side], problem.rank + 1
    return normals(derive(problem.seed, side), 0, height, width).astype(float) * math.sqrt(size / math.sqrt(width))


def is_deficient(gram: Array, columns: Array) -> bool:
    """Whether the extra column has vanished, which by the paper's Remark 4.1 certifies a global optimum."""
    squares = abs(np.linalg.eigvals(gram @ (columns.T @ columns)))
    return bool(squares.min() <= 1e-6 * squares.max())


def cut_back(problem: Problem, rows: Blocks[Array], columns: Array, bound: float) -> tuple[Array, Array, Array]:
    """Balanced factors of the asked rank, within the bound, and their singular values."""
    left, right, values = points.balanced(rows.joined(), columns, problem.rank)
    inside = bound * (1 - 1e-12)  # So that rounding cannot carry an entry over.
    shrink = math.sqrt(inside / largest_entry(pad(left, float), pad(right, float), inside))
    return shrink * left, shrink * right, shrink**2 * values


def factors_of(rows: Rows) -> Array:
    return rows.factors


def _rescaled(problem: Problem, state: State, stale: bool) -> State:
    """The state within the bound. A `stale` one is evaluated again even if it was within it."""
    bound = state.alpha / state.link.unit
    largest = state.rows.sum(_largest, state.columns.factors, bound, combine=max)
    return _moved(problem, state, 0.0, math.sqrt(bound / largest)) if stale or largest > bound else state


def _moved(problem: Problem, state: State, length: float, shrink: float) -> State:
    """The state after a gradient step of this length, with both factors multiplied by `shrink`."""
    columns = state.columns.factors + length * state.columns.pulls
    columns = shrink * columns
    rows, (loss, steepness, pulls, gram) = problem.blocks.map_sum(
        _evaluate, state.rows, length, shrink, columns, state.link
    )
    return state._replace(
        rows=rows,
        columns=Rows(columns, pulls),
        loss=loss,
        steepness=steepness + float(np.vdot(pulls, pulls)),
        gram=gram,
    )


def _largest(rows: Rows, columns: Array, bound: float) -> float:
    return largest_entry(pad(rows.factors, float), pad(columns, float), bound)


def _evaluate(
    block: Block, rows: Rows, length: float, shrink: float, columns: Array, link: Link
) -> tuple[Rows, tuple[float, float, Array, Array]]:
    factors = shrink * (rows.factors + length * rows.pulls)
    loss, own, pulls = newton.gradients(block, link, factors, columns)
    return Rows(factors, own), (loss, float(np.vdot(own, own)), pulls, factors.T @ factors)
