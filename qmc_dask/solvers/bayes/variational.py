"""Variational Bayes for Bhaskar's observation model, with a learned Gaussian prior in place of its box.

Every factor has a mean and a diagonal variance. An iteration is one round: each task improves its rows
and returns the columns' gradients, and the driver steps the columns, the priors and the link.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.variational import Packed, Posterior
from qmc_dask.kernels.vectors import Array, aligned, padded
from qmc_dask.likelihoods.ordinal import Gaussian
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem, Report, Solver

from . import features as habits
from . import leave_one_out
from .features import Habits
from .priors import COLUMNS, ROWS, Moments, Prior, as_side, canonical, turn
from .rows import Orders, Steps, improve_columns, improve_rows, rescale_columns

# The iteration in which each part starts to learn. Before, it would only chase unfinished factors.
LINK_FROM, PRIORS_FROM, SCALES_FROM, HABITS_FROM = 2, 3, 7, 9
SCALES_UNTIL = 12  # Left to run, the scales would reward whichever rows the factors have overfitted.
STRETCH = 1.35  # While the factors are growing every step falls short, and longer ones save an iteration in five.
SHARPEST = 1e5  # Float32 cannot resolve noise much smaller than this share of the values' spread.
SHARP = 4  # Past this ratio of signal to noise, rows take more steps and columns their own curvature.
CRISPEST = 15  # Levels with less noise than this share of the usual are fitted as if they had that much.
WINDOW = 5  # Iterations over which the loss must have settled.


class State(NamedTuple):
    rows: Blocks[Posterior]
    columns: Posterior
    row_prior: Prior
    column_prior: Prior
    row_moments: Array  # Weighted, as in `Moments`.
    column_moments: Array
    link: Link
    steps: Steps
    age: int  # Iterations so far, counting those that a warm start is worth.
    target: float  # The sharpness that a given sigma stands for, which is reached by degrees; else zero.
    habits: Habits = Habits()
    row_gauge: float = 1.0  # The rows' scales have yet to be divided by this.
    losses: Array = np.empty(0)  # Of the last few iterations.


@dataclass(frozen=True)
class Variational(Solver):
    """Variational Bayes: the fastest solver, with nothing to tune.

    Parameters
    ----------
    scales
        Learn a noise scale for each row and each column, unless the likelihood's sigma is given.
    implicit
        Learn each side's prior mean from who rated what.
    """

    scales: bool = True
    implicit: bool = True

    name = "variational"
    state_type = State
    tol = 1e-4

    def max_iter(self, data: Observations) -> int:
        return 200

    def choose_rank(self, data: Observations) -> int:
        """Fourteen or thirty fill whole vectors. Dimensions that the data cannot support fade away."""
        return min(30 if data.n_observations > 25 * sum(data.shape) else 14, *data.shape)

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        vector = 4 * padded(rank + 2, np.float32)
        return 4 * vector + 140 * self.implicit, 5 * vector, 0.15

    def check(self, problem: Problem) -> None:
        link, _ = problem.likelihood.start(problem.data)
        if link.sharpness > SHARPEST:
            raise InputError(
                f"sigma is less than 1/{SHARPEST:,.0f} of the values' spread, which is past this solver's precision. "
                "Leave it out, or use solver='rtrmc'."
            )

    def start(self, problem: Problem) -> State:
        link, offset = problem.likelihood.start(problem.data)
        # A small given sigma would freeze the random start, so the noise begins as wide as the scores.
        spread, target = _spread(problem, link), link.sharpness * (problem.likelihood.sigma is not None)
        link = link._replace(sharpness=min(link.sharpness, 1 / spread))
        target = min(target, CRISPEST / spread) if spread > 1 else target
        rank, variance = problem.rank, 0.1 * spread * math.sqrt(link.variance)
        priors = [
            Prior.initial(rank, *lane, variance, 0.3 * spread**2 * link.variance)
            for lane in ((ROWS, 0.0), (COLUMNS, offset))
        ]
        rows, columns = _at_prior(priors[0], problem.height), _at_prior(priors[1], problem.width)
        columns.means[:, :rank] = math.sqrt(variance) * normals(derive(problem.seed, 0), 0, problem.width, rank)
        moments, age = [np.eye(rank + 2)] * 2, 0
        if problem.init:
            link, scale, shift = problem.init.carried_to(link, problem.likelihood)
            earlier = problem.init.factors
            shift += scale * earlier.offset
            priors[0] = _inherit(rows, priors[0], earlier, earlier.rows, problem.init.rows, scale, 0.0)
            priors[1] = _inherit(columns, priors[1], earlier, earlier.columns, problem.init.columns, scale, shift)
            age = HABITS_FROM - 2
        nothing = np.zeros(problem.width, np.float32)
        steps = Steps(aligned(problem.width, rank + 2, np.float32), nothing, nothing + 1)
        return State(
            problem.spread(rows), columns, priors[0], priors[1], moments[0], moments[1], link, steps, age, target
        )

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        state, orders = _prepared(problem, self._widen(problem, state._replace(age=state.age + 1)))
        row_features, samples = habits.row_features(problem, state.habits), problem.derived(leave_one_out.samples)
        rows, shares = problem.blocks.map_sum(improve_rows, state.rows, row_features, samples, orders)

        prior, features = state.column_prior, habits.column_features(problem, state.habits)
        expected = turn(features, prior.weights)
        columns, steps = improve_columns(problem, orders, state.columns, prior, state.steps, shares, expected)
        columns, misfit = rescale_columns(problem, columns, prior.shape if orders.learns_scales else math.inf, shares)
        moments = Moments.of(columns, problem.column_counts, features, expected, prior)
        if state.age >= PRIORS_FROM:
            state = state._replace(row_prior=state.row_prior.learn(shares.moments), column_prior=prior.learn(moments))

        loss = shares.terms.loss / shares.weight
        state = state._replace(
            rows=rows,
            # The link alone sets the overall noise. Otherwise it and the scales would drift apart.
            columns=columns._replace(scales=columns.scales / moments.typical_scale),
            row_gauge=shares.moments.typical_scale,
            row_moments=shares.moments.weighted,
            column_moments=moments.weighted,
            link=_next_link(problem, state, shares.terms, misfit),
            steps=steps,
            losses=np.append(state.losses, loss)[-WINDOW - 1 :],
        )
        reason = "the loss has settled" if _has_settled(state, problem.tol) else ""
        return state, Report({"loss": loss}, reason, usable=state.age > 2)

    def factors(self, problem: Problem, state: State) -> Factors:
        formulas = habits.as_formulas(problem, state.habits, state.row_prior.weights, state.column_prior.weights)
        pieces = [piece._replace(scales=piece.scales / state.row_gauge) for piece in state.rows.collect()]
        rows = as_side(pieces, problem.data.tally.long_counts, state.row_prior, formulas[0])
        return Factors(
            rows, as_side([state.columns], problem.column_counts, state.column_prior, formulas[1]), state.link
        )

    def _widen(self, problem: Problem, state: State) -> State:
        """Bring in the scales and the habits when their time has come."""
        priors = state.row_prior, state.column_prior
        wants_scales = self.scales and problem.likelihood.sigma is None
        if wants_scales and state.age >= SCALES_FROM and priors[0].shape == math.inf:
            priors = priors[0]._replace(shape=20.0), priors[1]._replace(shape=20.0)
        if self.implicit and state.age >= HABITS_FROM and not len(state.habits.basis):
            state = state._replace(habits=habits.find(problem))
            priors = priors[0].widened(state.habits.size), priors[1].widened(state.habits.size)
        return state._replace(row_prior=priors[0], column_prior=priors[1])


def _spread(problem: Problem, link: Link) -> float:
    """How many times further apart the thresholds are than those of noisy data would be."""
    if isinstance(problem.likelihood, Gaussian) or len(link.thresholds) < 2:
        return 1.0
    usual, _ = type(problem.likelihood)().start(problem.data)
    return max(1.0, float(np.ptp(link.thresholds) / np.ptp(usual.thresholds)) / 1.5)


def _next_link(problem: Problem, state: State, terms: ThresholdTerms, misfit: float) -> Link:
    link, likelihood = state.link, problem.likelihood
    if state.age >= LINK_FROM and not isinstance(likelihood, Gaussian):
        link = likelihood.refit(link, terms)
    elif state.age >= LINK_FROM and likelihood.sigma is None:
        link = _sharpened(link, link.sharpness * math.sqrt(problem.size / max(misfit, 1e-9)))
    return _sharpened(link, state.target) if state.age >= PRIORS_FROM and link.sharpness < state.target else link


def _sharpened(link: Link, wanted: float) -> Link:
    """The noise shrinks slowly while the factors take shape, or spare dimensions would settle on the largest rows."""
    pace = 1.1 if 1.5 < link.sharpness < 100 else 1.3
    return link._replace(sharpness=min(wanted, pace * link.sharpness, SHARPEST))


def _has_settled(state: State, tol: float) -> bool:
    """Whether every part has had its turn, and the leave-one-out loss has stopped falling and is not swinging."""
    if state.age <= HABITS_FROM + WINDOW or state.link.sharpness < state.target:
        return False
    return bool(state.losses[0] - state.losses[1:].min() < WINDOW * tol and np.ptp(state.losses) < 10 * WINDOW * tol)


def _at_prior(prior: Prior, size: int) -> Posterior:
    used = len(prior.covariance)
    means = aligned(size, used, np.float32)
    means[:, :used] = prior.weights[0]
    return Posterior(means, aligned(size, used, np.float32), np.ones(size, np.float32))


def _inherit(new: Posterior, prior: Prior, earlier: Factors, old: Side, at: Array, scale: float, shift: float) -> Prior:
    """Copy an earlier side's factors and bias into `new`, and return a prior that fits them."""
    shared, bias = min(len(prior.covariance) - 2, earlier.rank), prior.free[-1]
    sources, targets = list(range(shared)), list(range(shared))
    new.means[:, bias] = 0
    if earlier.is_bayesian:
        sources, targets = [*sources, np.flatnonzero(old.precision.diagonal())[-1]], [*targets, bias]
    stretch = np.where(np.array(targets) == bias, scale, math.sqrt(scale))
    new.means[:, targets] = old.means[at][:, sources] * stretch
    new.means[:, bias] += shift
    if earlier.is_bayesian:
        new.variances[:, targets] = old.variances[at][:, sources] * stretch**2
    weights, covariance = prior.weights.copy(), prior.covariance.copy()
    weights[0, prior.free] = new.means[:, prior.free].mean(axis=0)
    covariance[targets, targets] = new.means[:, targets].var(axis=0) + new.variances[:, targets].mean(axis=0) + 0.01
    return prior._replace(weights=weights, covariance=covariance)


def _prepared(problem: Problem, state: State) -> tuple[State, Orders]:
    """The state in the canonical basis, but for the rows, which tasks turn themselves; and the tasks' orders."""
    row_turn, column_turn = canonical(state.row_moments, state.column_moments)
    (means, variances, scales), link = state.columns, state.link
    state = state._replace(
        columns=Posterior(turn(means, column_turn), turn(variances, column_turn**2), scales),
        row_prior=state.row_prior.turned(row_turn),
        column_prior=state.column_prior.turned(column_turn),
        steps=state.steps._replace(vectors=turn(state.steps.vectors, column_turn)),
    )
    learns_scales = state.row_prior.shape < math.inf and state.age <= SCALES_UNTIL
    signal = np.vdot(state.row_moments[:-2, :-2], state.column_moments[:-2, :-2]) / state.row_moments[ROWS, ROWS] ** 2
    return state, Orders(
        turn=row_turn,
        gauge=state.row_gauge,
        prior=state.row_prior,
        columns=Packed.of(state.columns),
        link=link,
        learns_scales=learns_scales,
        wants_spreads=learns_scales or (isinstance(problem.likelihood, Gaussian) and problem.likelihood.sigma is None),
        stretch=STRETCH if 1 < state.age < SCALES_FROM - 1 else 1.0,
        is_sharp=bool(state.age > 1 and (1 + signal) * link.sharpness**2 > SHARP * link.variance),
    )
