"""Safeguard: for intervals, the size of the noise. It is the unit of the scores, so they are rescaled as it moves."""

import math

import numpy as np

from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem

from .state import State

MOST_CHANGE = 2.0  # In one iteration. A small noise would freeze a rough start.
SETTLED = 1.02
LEAST_NOISE = 1e-6  # Of the values' deviation.
LEAST_LEFT = 0.25  # Of the information. However many parameters there are, they are taken to leave this much.


def noise_change(problem: Problem, state: State) -> float:
    """The factor by which the noise should grow, for rows at their optimum. It is 1 if that is near enough.

    By MacKay's rule its variance is the sum of the squared residuals, over the information that the parameters leave.
    """
    likelihood, link = problem.likelihood, state.link
    if link.kind != links.INTERVAL:
        return 1.0
    if likelihood.fixes_noise:
        return float(np.clip(likelihood.given["sigma"] / link.unit, 1 / MOST_CHANGE, MOST_CHANGE).round(12))
    terms = problem.blocks.sum(_terms, link, state.rows, state.basis, state.offset)
    left = max(terms.curvature - state.freedom, LEAST_LEFT * terms.curvature, 1e-300)
    wanted = math.sqrt(max(terms.slope + terms.curvature, 0) / left)
    deviation = (problem.data.tally.deviation or 1.0) / link.unit
    change = np.clip(np.clip(wanted, LEAST_NOISE * deviation, deviation), 1 / MOST_CHANGE, MOST_CHANGE)
    return 1.0 if 1 / SETTLED < change < SETTLED else float(change)


def with_noise_times(change: float, state: State) -> State:
    """The same scores in the user's units, under the same prior."""
    if change == 1:
        return state
    return state._replace(
        rows=state.rows.map(np.divide, change),
        offset=state.offset / change,
        link=state.link._replace(unit=state.link.unit * change),
        penalty=state.penalty * change**2,
        radius=state.radius / change,
    )


def _terms(block: Block, link: Link, rows: Array, basis: Array, offset: float) -> links.NoiseTerms:
    return links.noise_terms(block, link, points.scores(block, rows, basis) + offset, np.empty(0))
