"""Variational Bayes for Bhaskar's observation model, with a learned Gaussian prior in place of its box.

Every factor has a mean and a diagonal variance. An iteration is one round: each task improves its rows
and returns the columns' gradients, and the driver steps the columns, the priors and the link.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..blocks import Blocks
from ..errors import InputError
from ..factors import NOTHING, Factors, Side
from ..kernels import links, products
from ..kernels.block import Block
from ..kernels.links import Link, ThresholdTerms
from ..kernels.random import derive, normals
from ..kernels.variational import LOGIT_STEP, Posterior, Pulls, RowPrior, pack, sweep
from ..kernels.vectors import Array, aligned, blank, pad, padded
from ..likelihoods import Gaussian
from ..observations import Observations
from . import habits, leave_one_out
from .habits import Habits
from .priors import COLUMNS, ROWS, Moments, Prior, as_side, canonical, turn
from .problem import Problem, Report, Solver

# The iteration in which each part starts to learn. Before, it would only chase unfinished factors.
LINK_FROM, PRIORS_FROM, SCALES_FROM, HABITS_FROM = 2, 3, 7, 9
SCALES_UNTIL = 12  # Left to run, the scales would reward whichever rows the factors have overfitted.
STRETCH = 1.35  # While the factors are growing every step falls short, and longer ones save an iteration in five.
SHARPEST = 1e5  # Float32 cannot resolve noise much smaller than this share of the values' spread.
SHARP, SHARP_PASSES = 4, 5  # Past this ratio of signal to noise, rows take more steps and columns their own curvature.
CRISPEST = 15  # Levels with less noise than this share of the usual are fitted as if they had that much.
WINDOW = 5  # Iterations over which the loss must have settled.


class Steps(NamedTuple):
    """Each column's last step, the slope along it at the time, and the factor by which its steps are shortened."""

    last: Array
    gains: Array
    damping: Array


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


class Orders(NamedTuple):
    """What every task is sent."""

    turn: Array
    gauge: float
    prior: Prior
    columns: Posterior
    link: Link
    learns_scales: bool
    wants_spreads: bool
    stretch: float
    is_sharp: bool


class Shares(NamedTuple):
    """What a task returns."""

    pulls: Pulls
    moments: Moments
    squares: Array  # For each column, Σ E[u²] over its rows; empty unless the data is sharp.
    terms: ThresholdTerms
    weight: float  # Of the sample behind `terms`.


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
        link, target = (
            link._replace(sharpness=min(link.sharpness, 1 / spread)),
            min(target, CRISPEST / spread if spread > 1 else target),
        )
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
        state, row_turn = _turned(self._widen(problem, state._replace(age=state.age + 1)))
        scaled = state.row_prior.shape < math.inf and state.age <= SCALES_UNTIL
        learns_noise = isinstance(problem.likelihood, Gaussian) and problem.likelihood.sigma is None
        stretch = STRETCH if 1 < state.age < SCALES_FROM - 1 else 1.0
        orders = Orders(
            row_turn,
            state.row_gauge,
            state.row_prior,
            state.columns,
            state.link,
            scaled,
            scaled or learns_noise,
            stretch,
            _is_sharp(state),
        )
        row_features, samples = habits.row_features(problem, state.habits), problem.derived(leave_one_out.samples)
        rows, shares = problem.blocks.map_sum(_improve_rows, state.rows, row_features, samples, orders)

        features = habits.column_features(problem, state.habits)
        expected = turn(features, state.column_prior.weights)
        columns, steps = _improve_columns(problem, state, shares, expected, stretch)
        columns, misfit = _rescale_columns(problem, columns, state.column_prior.shape if scaled else math.inf, shares)
        moments = Moments.of(columns, problem.column_counts, features, expected, state.column_prior)
        # The link alone sets the overall noise. Otherwise it and the scales would drift apart.
        columns = columns._replace(scales=columns.scales / moments.typical_scale)

        priors, link, loss = state[2:4], state.link, shares.terms.loss / shares.weight
        if state.age >= PRIORS_FROM:
            priors = state.row_prior.learn(shares.moments), state.column_prior.learn(moments)
        if state.age >= LINK_FROM and not isinstance(problem.likelihood, Gaussian):
            link = problem.likelihood.refit(link, shares.terms)
        elif state.age >= LINK_FROM and learns_noise:
            link = _sharpened(link, link.sharpness * math.sqrt(problem.size / max(misfit, 1e-9)))
        if state.age >= PRIORS_FROM and link.sharpness < state.target:
            link = _sharpened(link, state.target)
        losses = np.append(state.losses, loss)[-WINDOW - 1 :]
        settled = (
            state.age > HABITS_FROM + WINDOW and link.sharpness >= state.target and _has_settled(losses, problem.tol)
        )
        weighted = shares.moments.weighted, moments.weighted
        state = State(
            rows,
            columns,
            *priors,
            *weighted,
            link,
            steps,
            state.age,
            state.target,
            state.habits,
            shares.moments.typical_scale,
            losses,
        )
        return state, Report({"loss": loss}, "the loss has settled" if settled else "", state.age > 2)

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
        if (
            self.scales
            and problem.likelihood.sigma is None
            and state.age >= SCALES_FROM
            and priors[0].shape == math.inf
        ):
            priors = priors[0]._replace(shape=20.0), priors[1]._replace(shape=20.0)
        if self.implicit and state.age >= HABITS_FROM and not len(state.habits.basis):
            state = state._replace(habits=habits.find(problem))
            priors = priors[0].widened(state.habits.size), priors[1].widened(state.habits.size)
        return state._replace(row_prior=priors[0], column_prior=priors[1])


def _spread(problem: Problem, link: Link) -> float:
    """How many times further apart the thresholds are than those of noisy data would be."""
    if isinstance(problem.likelihood, Gaussian) or len(link.thresholds) < 2:
        return 1.0
    return max(
        1.0, float(np.ptp(link.thresholds) / np.ptp(type(problem.likelihood)().start(problem.data)[0].thresholds)) / 1.5
    )


def _sharpened(link: Link, wanted: float) -> Link:
    """The noise shrinks slowly while the factors take shape, or spare dimensions would settle on the largest rows."""
    pace = 1.1 if 1.5 < link.sharpness < 100 else 1.3
    return link._replace(sharpness=min(wanted, pace * link.sharpness, SHARPEST))


def _is_sharp(state: State) -> bool:
    signal = np.vdot(state.row_moments[:-2, :-2], state.column_moments[:-2, :-2]) / state.row_moments[ROWS, ROWS] ** 2
    return bool(state.age > 1 and (1 + signal) * state.link.sharpness**2 > SHARP * state.link.variance)


def _has_settled(losses: Array, tol: float) -> bool:
    """Whether the leave-one-out loss has stopped falling, and is not swinging either."""
    return bool(losses[0] - losses[1:].min() < WINDOW * tol and np.ptp(losses) < 10 * WINDOW * tol)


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


def _turned(state: State) -> tuple[State, Array]:
    """The driver's part of the change to the canonical basis, and the turn that tasks owe their rows."""
    row_turn, column_turn = canonical(state.row_moments, state.column_moments)
    means, variances, scales = state.columns
    return state._replace(
        columns=Posterior(turn(means, column_turn), turn(variances, column_turn**2), scales),
        row_prior=state.row_prior.turned(row_turn),
        column_prior=state.column_prior.turned(column_turn),
        steps=state.steps._replace(last=turn(state.steps.last, column_turn)),
    ), row_turn


def _improve_rows(
    block: Block, rows: Posterior, features: Array, sample: Block, orders: Orders
) -> tuple[Posterior, Shares]:
    prior, columns = orders.prior, orders.columns
    own = Posterior(turn(rows.means, orders.turn), blank(rows.means), rows.scales / orders.gauge)
    scales = columns.scales[: len(columns.scales) * (prior.shape < math.inf)].copy()
    pulls = Pulls(blank(columns.means), np.zeros(len(columns.means) * orders.wants_spreads, np.float32))
    row_prior = RowPrior(
        turn(features, prior.weights),
        pad(prior.precision, np.float32),
        prior.shape if orders.learns_scales else math.inf,
    )
    sweep(
        block,
        orders.link,
        own,
        row_prior,
        pack(columns),
        scales,
        pulls,
        SHARP_PASSES if orders.is_sharp else 1,
        orders.stretch,
    )
    squares = NOTHING
    if orders.is_sharp:
        squares = products.multiply_transposed(
            block, np.ones(block.size, np.float32), own.means**2 + own.variances, len(columns.means)
        )
    moments = Moments.of(own, block.counts, features, row_prior.means, prior)
    return own, Shares(
        pulls, moments, squares, leave_one_out.terms(sample, orders.link, own, columns), float(sample.weights.sum())
    )


def _improve_columns(
    problem: Problem, state: State, shares: Shares, expected: Array, stretch: float
) -> tuple[Posterior, Steps]:
    """One preconditioned step for every column.

    A column's curvature is close to its total weight times the rows' second moment. In the basis that
    makes both that and the prior diagonal, the step is a division.
    """
    prior, used, (means, _, scales) = state.column_prior, problem.rank + 2, state.columns
    free, precision, moment = prior.free, prior.precision, shares.moments.weighted / problem.size
    root = np.linalg.cholesky(prior.covariance[np.ix_(free, free)])
    stiffness, vectors = np.linalg.eigh(root.T @ moment[np.ix_(free, free)] @ root)
    basis, stiffness = np.zeros((used, len(free))), stiffness.clip(0).astype(np.float32)
    basis[free] = root @ vectors

    weight, gradient = shares.pulls.sums[:, used + COLUMNS], turn(expected - means, precision) + shares.pulls.sums
    stiff = np.full(means.shape[1], np.inf, np.float32)
    stiff[free] = precision.diagonal()[free]
    diagonal, easing = np.outer(weight, pad(moment.diagonal()[None], np.float32)) + stiff, np.float32(1)
    if len(shares.squares):
        own = shares.squares * (weight / np.maximum(problem.column_counts, 1).astype(np.float32))[:, None] + stiff
        diagonal, easing = own, np.sqrt(np.divide(diagonal, own, out=np.ones_like(own), where=own < np.inf))
    give = 1 / (1 + np.outer(weight, stiffness))
    # The fewer observations per dimension, the further a column's own curvature strays from the shared one.
    leverage = give @ stiffness * weight / np.maximum(problem.column_counts, 1).astype(np.float32)
    # If the slope along the last step has turned strongly against it, that step was too long.
    overshoot = -np.einsum("jd,jd->j", gradient, state.steps.last) / np.maximum(state.steps.gains, 1e-12)
    damping = np.clip(state.steps.damping * np.clip(0.7 + overshoot, 0.7, 4), 1, 1e4)
    give *= (stretch / (damping * (1 + leverage)))[:, None]
    whitened = (gradient * easing)[:, :used] @ basis.astype(np.float32) * give
    if state.link.kind == links.LOGIT:
        whitened /= np.maximum(1, np.sqrt(whitened**2 @ stiffness) / LOGIT_STEP)[:, None]
    steps = turn(whitened, basis.T) * easing
    return Posterior(means + steps, 1 / diagonal, scales), Steps(steps, np.einsum("jd,jd->j", gradient, steps), damping)


def _rescale_columns(problem: Problem, columns: Posterior, shape: float, shares: Shares) -> tuple[Posterior, float]:
    """New scales if they are learned, and the expected sum of squared residuals in units of the noise."""
    if not len(shares.pulls.spreads):
        return columns, 0.0
    used, moments = problem.rank + 2, (shares.moments.weighted.diagonal() / problem.size).astype(np.float32)
    if len(shares.squares):
        moments = shares.squares[:, :used] / np.maximum(problem.column_counts, 1)[:, None]
    blur = (columns.variances[:, :used] * moments).sum(axis=1) * shares.pulls.sums[:, used + COLUMNS]
    misfits = np.maximum(problem.column_weights + shares.pulls.spreads + blur, 0)
    if shape < math.inf:
        squares = (2 * shape + problem.column_weights) / (2 * shape + misfits / columns.scales**2)
        columns = columns._replace(scales=np.sqrt(squares).astype(np.float32))
    return columns, float(misfits.sum())
