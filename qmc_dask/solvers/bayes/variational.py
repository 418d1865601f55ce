"""Variational Bayes for Bhaskar's observation model, with a learned Gaussian prior in place of its box.

Every factor has an independent Gaussian posterior with a diagonal variance. They are moved to raise the expected
log-likelihood, taken to second order in each score, less their divergence from the priors. docs/model.md has the model.

An iteration is a round over the observations and one over the columns, but for the one that finds the features.
`Variational.step` lists its parts, and `schedule` says when each of them begins.
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.links import GAUSSIAN, LOGIT, PROBIT, Link
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.variational import PINNED_IN_COLUMNS, PINNED_IN_ROWS, Posterior
from qmc_dask.kernels.vectors import Array, pad, padded
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import settling
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.fields import Added, InBlocks, Record, Under, Value
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import LINK

from . import features, schedule, sides
from .basis import ChangeOfBasis, canonical, mean_square_score, padded_product
from .columns import Steps, improve_columns
from .features import Features
from .priors import Moments, Prior
from .rows import Broadcast, improve_rows
from .schedule import Phase
from .schema import FEATURES, POSTERIOR, PRIOR

FIRST_VARIANCE = 0.1  # Of each lane, at a noise of 1. A larger random start takes longer to forget.
HIGH_SIGNAL = 4  # The ratio of the scores' variance to the noise's past which the cheap steps are too crude.
MOST_SPREAD = 15  # Levels whose scores spread further than this many times the usual are fitted with more noise.
ENOUGH_FOR_THIRTY = 25  # Observations for each row and column: about one for each parameter at rank 30.
# Taken to second order, levels understate a variance that rests on a few entries for each id.
# This much on each step of EM undoes most of that on generated data, and does nothing where ids have many entries.
FOR_LEVELS = 1.03
OPEN = 1.4  # Times the noise, over the root of an id's entries: the prior variance at which any signal in a lane grows.
CLEAR_LANE = 10  # A ratio of squared means to variances. What is left of a random start can have half as much.
FEW_LEVELS = 50_000  # Observations.
FEATURE_BYTES = 140  # For a row of large data: 34 features in float32, rounded up.
SAMPLE_BYTES = 0.15  # For each observation: a bound on the leave-one-out sample and its scratch space.


class State(NamedTuple):
    rows: Blocks[Posterior]
    columns: Blocks[Posterior]
    row_prior: Prior
    column_prior: Prior
    row_moments: Array  # As `Moments.by_count`.
    column_moments: Array
    link: Link
    steps: Blocks[Steps]
    age: int  # Iterations so far, counting those that a warm start is worth.
    target: float | None  # The inverse noise that a given sigma stands for, which is reached by degrees.
    features: Features | None = None
    row_scale_divisor: float = 1.0  # The rows' scales have yet to be divided by this.
    losses: Array = np.empty(0)  # Of the last few iterations.
    is_piloted: bool = False  # Whether it began where a fit of some of the rows ended.

    @property
    def is_annealing(self) -> bool:
        return self.target is not None and self.link.inverse_noise < self.target


SCHEMA = Record(
    State,
    rows=Under("rows", InBlocks(POSTERIOR)),
    columns=Under("columns", InBlocks(POSTERIOR, "columns")),
    row_prior=Under("row_prior", PRIOR),
    column_prior=Under("column_prior", PRIOR),
    row_moments="row_moments",
    column_moments="column_moments",
    link=Under("link", LINK),
    steps=Under("steps", InBlocks(Record(Steps, vectors="vectors", slopes="gains", damping="damping"), "columns")),
    age="age",
    target=Value("target", codes={None: 0.0}),
    features=Under("habits", FEATURES),
    row_scale_divisor="row_gauge",
    losses="losses",
    is_piloted=Added(Value("piloted"), False),
)


@dataclass(frozen=True)
class Variational(Solver):
    """Variational Bayes: the fastest solver, with nothing to tune.

    Parameters
    ----------
    scales
        Learn a noise scale for each row and each column, unless the likelihood's sigma is given.
    implicit
        Learn from who rated what: each side's prior mean, and the tastes by which lists are ranked.
    """

    scales: bool = True
    implicit: bool = True

    name = "variational"
    schema = SCHEMA
    tol = 1e-4
    diagnostic = "loss_change"
    is_bayesian = True

    @property
    def reads_pattern(self) -> bool:
        return self.implicit

    def choose_rank(self, data: Observations) -> int:
        """With the biases, fourteen or thirty fill whole vectors. Dimensions that the data cannot support fade away."""
        return min(30 if data.n_observations > ENOUGH_FOR_THIRTY * sum(data.shape) else 14, *data.shape)

    def footprint(self, data: Observations, rank: int) -> Footprint:
        """A row has a mean and a variance, both before and after an iteration."""
        vector = 4 * padded(rank + 2, np.float32)
        return Footprint(
            per_row=4 * vector,
            per_column=8 * vector + (2 * FEATURE_BYTES if self.implicit else 0),
            per_touched_column=4 * vector,
            per_resident_row=FEATURE_BYTES if self.implicit and not data.labels.is_table else 0,
            per_observation=SAMPLE_BYTES,
        )

    def check(self, problem: Problem) -> None:
        link, _ = problem.likelihood.start(problem.data)
        if link.inverse_noise > schedule.MOST_INVERSE_NOISE:
            raise InputError(
                f"sigma is less than 1/{schedule.MOST_INVERSE_NOISE:,.0f} of the values' spread, which is past this "
                "solver's precision. Leave it out, or use solver='rtrmc'."
            )

    def start(self, problem: Problem) -> State:
        return _after_pilot(self, problem) or _first_state(problem)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        phase = _phase(self, problem, state)
        state = _with_new_parts(self, problem, state, phase)
        is_high_signal = iteration > 1 and _signal_to_noise(state) > HIGH_SIGNAL  # It needs the moments of a pass.

        # 1. Change to the basis in which the lanes are uncorrelated.
        change = canonical(state.row_moments, state.column_moments)
        state = _in_basis(state, change)

        # 2. Tasks improve the rows, and sum the columns' gradients.
        sent = Broadcast(
            change_of_basis=change.rows,
            scale_divisor=state.row_scale_divisor,
            prior=state.row_prior,
            likelihood=problem.likelihood,
            link=state.link,
            phase=phase,
            is_high_signal=is_high_signal,
        )
        blocks, exchange = problem.by_row
        row_features, samples = features.of_rows(problem, state.features), problem.sample
        rows, from_rows, row_sums = exchange.push(
            blocks.view(improve_rows, state.rows, row_features, samples, exchange.pull(state.columns), sent)
        )

        get_row_sums = row_sums.first()

        # 3. Tasks improve the columns, with no word from the driver in between.
        moved, (column_moments, residuals) = state.columns.map_sum(
            improve_columns,
            state.steps,
            from_rows,
            features.of_columns(problem, state.features),
            problem.counts_of_columns,
            problem.weights_of_columns,
            state.column_prior,
            row_sums,
            state.link,
            phase,
        )

        # 4. The driver learns the priors and the link.
        sums = get_row_sums()
        loss = sums.left_out.loss / sums.left_out_weight
        state = state._replace(
            rows=rows,
            # Both sides' scales get a geometric mean of 1. Otherwise they and the link would drift apart.
            row_scale_divisor=sums.moments.typical_scale,
            columns=moved.view(itemgetter(0)).view(sides.with_divided_scales, column_moments.typical_scale),
            row_prior=_next_prior(problem, state.link, phase, state.row_prior, sums.moments),
            column_prior=_next_prior(problem, state.link, phase, state.column_prior, column_moments),
            row_moments=sums.moments.by_count,
            column_moments=column_moments.by_count,
            link=_next_link(problem, state, phase, sums.left_out, residuals),
            steps=moved.view(itemgetter(1)),
            age=state.age + 1,
            losses=settling.remember(state.losses, loss, schedule.WINDOW),
        )
        is_done = _has_settled(state, problem.tol) and phase.may_stop and not state.is_annealing
        record = {"loss": loss, "loss_change": settling.change(state.losses)}
        return state, Report(record, "the loss has settled" if is_done else "", usable=phase.learns_priors)

    def factors(self, problem: Problem, state: State) -> Factors:
        rows = state.rows.view(sides.with_divided_scales, state.row_scale_divisor)
        priors = state.row_prior, state.column_prior
        return Factors(*sides.as_sides(problem, (rows, state.columns), priors, state.features), state.link)


def _first_state(problem: Problem) -> State:
    likelihood, rank = problem.likelihood, problem.rank
    link, offset = likelihood.start(problem.data)
    spread = likelihood.score_spread(problem.data)  # It is 1 unless thresholds are given with a small sigma.
    target = link.inverse_noise * min(1, MOST_SPREAD / spread) if likelihood.fixes_noise else None
    # A small given sigma would freeze the random start, so the noise begins as wide as the scores.
    link = link._replace(inverse_noise=min(link.inverse_noise, 1 / spread))

    noise = spread * math.sqrt(link.standard_variance)
    # A score is a product of two factors, so their variance goes as the noise, and that of a bias as its square.
    variances = FIRST_VARIANCE * np.array([noise] * rank + [noise**2] * 2)
    row_prior = Prior.initial(variances, pinned=PINNED_IN_ROWS, bias=0.0)
    column_prior = Prior.initial(variances, pinned=PINNED_IN_COLUMNS, bias=offset)
    if problem.init is None:
        rows = problem.rows.map(sides.at_prior_mean, row_prior)
        columns = problem.columns.view(sides.at_prior_mean, column_prior)
        age, inherited = 0, 0
    else:
        earlier, age = problem.init.factors, schedule.WARM_START_AGE
        link, scale, shift = likelihood.start_from(earlier.link_without_origin, link)
        shift, inherited = shift + scale * earlier.offset, earlier.rank
        rows, row_prior = sides.inherit(problem, problem.rows, row_prior, earlier.rows, problem.init.rows, scale, 0.0)
        columns, column_prior = sides.inherit(
            problem, problem.columns, column_prior, earlier.columns, problem.init.columns, scale, shift
        )
    lanes, deviation = slice(inherited, rank), math.sqrt(variances[0])
    columns = columns.map(_with_random_lanes, problem.columns, lanes, deviation, derive(problem.seed, 0))
    return State(
        rows=rows,
        columns=columns,
        row_prior=row_prior,
        column_prior=column_prior,
        row_moments=np.eye(rank + 2),  # With these, the first change of basis only reorders the lanes.
        column_moments=np.eye(rank + 2),
        link=link,
        steps=columns.view(Steps.none),
        age=age,
        target=target,
    )


def _with_new_parts(solver: Variational, problem: Problem, state: State, phase: Phase) -> State:
    """With the scales and the features, once their time has come."""
    if phase.has_scales and not state.row_prior.has_scales:
        state = state._replace(row_prior=state.row_prior.with_scales(), column_prior=state.column_prior.with_scales())
    if phase.has_features and state.features is None:
        state = _with_features(problem, state, features.find(problem, _wants_pattern(solver, problem)))
    return state


def _with_features(problem: Problem, state: State, found: Features) -> State:
    in_rows, in_columns = problem.n_given_features
    return state._replace(
        features=found,
        row_prior=state.row_prior.with_features(len(found.row_map), in_rows),
        column_prior=state.column_prior.with_features(len(found.column_map), in_columns),
    )


def _after_pilot(solver: Variational, problem: Problem) -> State | None:
    """The state that a fit of some of the rows leaves for all of them, if there is such a pilot and it is of use."""
    if not (_may_be_piloted(problem) and problem.pilot):
        return None
    pilot, wants_pattern = problem.pilot, _wants_pattern(solver, problem)
    found = features.find(problem, wants_pattern) if wants_pattern or any(problem.n_given_features) else None
    state = _first_state(pilot)
    while not schedule.pilot_has_ended(state.age, state.losses):
        problem.pulse("fitting some of the rows")
        if found and state.age + 1 == schedule.PRIORS_FROM:
            state = _with_features(pilot, state, found.for_columns_of(pilot))
        state, _ = solver.step(pilot, state, state.age + 1)
        if _signal_to_noise(state) > HIGH_SIGNAL:  # Rows must then be led to their places as the noise shrinks.
            return None
    whole = state.columns.joined()
    if state.is_annealing or not _has_found_a_lane(whole, pilot):
        return None
    columns = problem.spread(problem.columns, whole)
    return state._replace(
        rows=features.of_rows(problem, found).view(sides.as_features_suggest, state.row_prior),
        columns=columns,
        steps=columns.view(Steps.none),
        age=schedule.PILOTED_AGE,
        features=found,
        row_scale_divisor=1.0,
        losses=np.empty(0),
        is_piloted=True,
    )


def _may_be_piloted(problem: Problem) -> bool:
    """A noise that is learned swings for many iterations, and a few rows would miss the rare ones of given features."""
    has_one_scale_of_levels = problem.likelihood.kind in (PROBIT, LOGIT) and not problem.data.labels.is_table
    return has_one_scale_of_levels and problem.tol > 0 and not (problem.init or problem.n_given_features[0])


def _has_found_a_lane(columns: Posterior, pilot: Problem) -> bool:
    """One whose means far outweigh its variances. If there is none, all the rows may show what a few could not."""
    excess = pilot.column_counts @ (columns.means**2 - CLEAR_LANE * columns.variances)
    return bool((excess[: pilot.rank] > 0).any())


def _has_settled(state: State, tol: float) -> bool:
    if state.is_piloted:  # Passes are dear, and their losses are exact enough to extrapolate.
        return settling.yet_to_fall(state.losses) < schedule.PILOTED_TOL * tol
    return settling.has_settled(state.losses, schedule.WINDOW, tol, schedule.RISE)


def _with_random_lanes(columns: Posterior, span: range, lanes: slice, deviation: float, seed: int) -> Posterior:
    means = pad(columns.means, np.float32)
    means[:, lanes] = deviation * normals(seed, span.start, len(span), lanes.stop)[:, lanes]
    return columns._replace(means=means)


def _in_basis(state: State, change: ChangeOfBasis) -> State:
    """The columns and both priors. The rows change as they are improved."""
    return state._replace(
        columns=state.columns.view(_columns_in_basis, change.columns),
        row_prior=state.row_prior.in_basis(change.rows),
        column_prior=state.column_prior.in_basis(change.columns),
        steps=state.steps.view(_steps_in_basis, change.columns),
    )


def _columns_in_basis(columns: Posterior, change: Array) -> Posterior:
    """Variances keep only their diagonal."""
    return Posterior(
        padded_product(columns.means, change), padded_product(columns.variances, change**2), columns.scales
    )


def _steps_in_basis(steps: Steps, change: Array) -> Steps:
    return steps._replace(vectors=padded_product(steps.vectors, change))


def _signal_to_noise(state: State) -> float:
    """The scores' variance over the noise's.

    The biases and what is not yet fitted count for 1. Without that, rows of very uneven size fail twice as often.
    """
    rank, count = state.row_prior.lanes - 2, state.row_moments[PINNED_IN_ROWS, PINNED_IN_ROWS]
    signal = np.vdot(state.row_moments[:rank, :rank], state.column_moments[:rank, :rank]) / count**2
    return float((1 + signal) * state.link.inverse_noise**2 / state.link.standard_variance)


def _phase(solver: Variational, problem: Problem, state: State) -> Phase:
    # On large sets of levels, lanes that are held open would spoil the scales, which are worth more there.
    holds_lanes = problem.init is None and (state.link.kind == GAUSSIAN or problem.size < FEW_LEVELS)
    wants_scales = solver.scales and not problem.likelihood.fixes_noise
    features_from = schedule.FEATURES_FROM if _wants_pattern(solver, problem) else math.inf
    if any(problem.n_given_features):
        features_from = schedule.PRIORS_FROM
    return schedule.phase_at(state.age + 1, wants_scales, features_from, holds_lanes, state.is_piloted)


def _wants_pattern(solver: Variational, problem: Problem) -> bool:
    """Which facets a table's row has follows from its answers, so the pattern would give them away."""
    return solver.implicit and not problem.data.labels.is_table


def _next_prior(problem: Problem, link: Link, phase: Phase, prior: Prior, moments: Moments) -> Prior:
    if not phase.learns_priors:
        return prior
    prior = prior.learn(moments, bias_correction=1.0 if link.kind == GAUSSIAN else FOR_LEVELS)
    if not phase.holds_lanes:
        return prior
    # Spare lanes add to the noise that is learned. Unbounded, each would raise the other.
    noise = min(link.noise_deviation, math.sqrt(link.standard_variance))
    return prior.with_least_variance(OPEN * noise / math.sqrt(max(problem.size / moments.n, problem.rank)))


def _next_link(problem: Problem, state: State, phase: Phase, left_out: Any, residuals: float | None) -> Link:
    """Edges or tails are fitted to the leave-one-out sample, and the noise moves towards what is given or learned."""
    if not phase.learns_link:
        return state.link
    link = problem.likelihood.refined(state.link, left_out)
    wanted = link.inverse_noise
    if state.target is not None and phase.learns_priors:  # Until then the factors cannot grow to match.
        wanted = state.target
    elif state.target is None and residuals is not None:
        wanted = problem.likelihood.with_noise(link, residuals / problem.size).inverse_noise
    link = link._replace(inverse_noise=schedule.annealed(link.inverse_noise, wanted))
    return problem.likelihood.anchored(link, mean_square_score(state.row_moments, state.column_moments))
