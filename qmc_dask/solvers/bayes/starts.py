"""Where a variational fit begins: at random, at an earlier model, or where a fit of some of the rows has ended."""

import math

import numpy as np

from qmc_dask.kernels.links import LOGIT, PROBIT
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.variational import PINNED_IN_COLUMNS, PINNED_IN_ROWS, Posterior
from qmc_dask.kernels.vectors import pad
from qmc_dask.solvers.base import Solver
from qmc_dask.solvers.problem import Problem

from . import features, schedule, sides
from .columns import Steps
from .priors import Prior
from .state import State

FIRST_VARIANCE = 0.1  # Of each lane, at a noise of 1. A larger random start takes longer to forget.
MOST_SPREAD = 15  # Levels whose scores spread further than this many times the usual are fitted with more noise.
CLEAR_LANE = 10  # A ratio of squared means to variances. What is left of a random start can have half as much.


def first_state(problem: Problem) -> State:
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


def after_pilot(solver: Solver, problem: Problem) -> State | None:
    """The state that a fit of some of the rows leaves for all of them, if there is such a pilot and it is of use."""
    if not (_may_be_piloted(problem) and problem.pilot):
        return None
    pilot, wants_pattern = problem.pilot, solver.reads_pattern
    found = features.find(problem, wants_pattern) if wants_pattern or any(problem.n_given_features) else None
    state = first_state(pilot)
    while not schedule.pilot_has_ended(state.age, state.losses):
        problem.pulse("fitting some of the rows")
        if found and state.age + 1 == schedule.PRIORS_FROM:
            state = state.with_features(pilot, found.for_columns_of(pilot))
        state, _ = solver.step(pilot, state, state.age + 1)
        if state.is_high_signal:  # Rows must then be led to their places as the noise shrinks.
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


def _with_random_lanes(columns: Posterior, span: range, lanes: slice, deviation: float, seed: int) -> Posterior:
    means = pad(columns.means, np.float32)
    means[:, lanes] = deviation * normals(seed, span.start, len(span), lanes.stop)[:, lanes]
    return columns._replace(means=means)
