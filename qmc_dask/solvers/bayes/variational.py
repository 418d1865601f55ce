"""Variational Bayes for Bhaskar's observation model, with a learned Gaussian prior in place of its box.

Every factor has an independent Gaussian posterior with a diagonal variance. They are moved to raise the expected
log-likelihood, taken to second order in each score, less their divergence from the priors. docs/model.md has the model.

An iteration is a round over the observations and one over the columns, but for the one that finds the features.
`Variational.step` lists its parts, and `schedule` says when each of them begins.
"""

import math
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.links import GAUSSIAN, Link
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.solvers import settling
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.problem import Problem

from . import features, schedule, sides, starts
from .basis import ChangeOfBasis, canonical, mean_square_score, padded_product
from .columns import Steps, improve_columns
from .priors import Moments, Prior
from .rows import Broadcast, improve_rows
from .schedule import Phase
from .state import SCHEMA, State

ENOUGH_FOR_THIRTY = 25  # Observations for each row and column: about one for each parameter at rank 30.
# Taken to second order, levels understate a variance that rests on a few entries for each id.
# This much on each step of EM undoes most of that on generated data, and does nothing where ids have many entries.
FOR_LEVELS = 1.03
OPEN = 1.4  # Times the noise, over the root of an id's entries: the prior variance at which any signal in a lane grows.
FEW_LEVELS = 50_000  # Observations.
FEATURE_BYTES = 140  # For a row of large data: 34 features in float32, rounded up.
SAMPLE_BYTES = 0.15  # For each observation: a bound on the leave-one-out sample and its scratch space.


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
        return starts.after_pilot(self, problem) or starts.first_state(problem)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        phase = _phase(self, problem, state)
        state = _with_new_parts(self, problem, state, phase)
        is_high_signal = iteration > 1 and state.is_high_signal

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


def _with_new_parts(solver: Variational, problem: Problem, state: State, phase: Phase) -> State:
    """With the scales and the features, once their time has come."""
    if phase.has_scales and not state.row_prior.has_scales:
        state = state._replace(row_prior=state.row_prior.with_scales(), column_prior=state.column_prior.with_scales())
    if phase.has_features and state.features is None:
        state = state.with_features(problem, features.find(problem, _wants_pattern(solver, problem)))
    return state


def _has_settled(state: State, tol: float) -> bool:
    if state.is_piloted:  # Passes are dear, and their losses are exact enough to extrapolate.
        return settling.yet_to_fall(state.losses) < schedule.PILOTED_TOL * tol
    return settling.has_settled(state.losses, schedule.WINDOW, tol, schedule.RISE)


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
