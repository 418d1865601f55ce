"""Safeguard: a second look at the offset.

It starts at the mean, but subtracting the mean raises an exact matrix's rank by one, and it cannot always creep back.
"""

import math
from collections.abc import Callable

import numpy as np

from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem

from .rank import with_more_dimensions
from .state import State

STEPS = 3  # Of the trust region, for each trial.
CLEARLY_BETTER = 0.9  # The share of the loss that a trial must get below. Less is only the gain of a few more steps.
SHIFTS = np.outer([-1, 1], np.geomspace(0.01, 1000, 400)).reshape(-1)  # Those tried, in deviations of the values.


def offset_may_be_trapped(problem: Problem, state: State) -> bool:
    """It can be only if values are scores plus noise, and the constant vector lies near the column space."""
    if state.offset_is_checked or state.rank == problem.width or not problem.likelihood.has_constant_curvature:
        return False
    return bool(np.sum(state.basis.sum(axis=0) ** 2) > problem.width / 2)


def with_checked_offset(problem: Problem, state: State, step: Callable[[State], State]) -> State:
    """Fit one dimension more, move the offset to where that dimension is least needed, and keep the better state."""

    def improved(trial: State) -> State:
        for _ in range(STEPS):
            problem.pulse("validating the offset")
            trial = step(trial)
        return trial

    wider = improved(with_more_dimensions(problem, state, state.rank + 1))
    shift, basis = _best_shift(wider.rows, wider.basis, state.rank)
    trial = improved(state._replace(basis=basis, offset=wider.offset + shift, penalty=wider.penalty, radius=math.inf))
    better = trial if trial.loss < CLEARLY_BETTER * state.loss else state
    return better._replace(offset_is_checked=True)


def _best_shift(rows: Blocks[Array], basis: Array, wanted: int) -> tuple[float, Array]:
    """The constant whose removal brings rows @ basisᵀ closest to the wanted rank, and the column space that is left."""
    left = points.triangle(rows.view(_with_ones))
    wider, right = np.linalg.qr(_with_ones(basis))
    matrix, ones = left[:, :-1] @ right[:, :-1].T, np.outer(left[:, -1], right[:, -1])  # Both in those two bases.
    shifted = matrix - SHIFTS[:, None, None] * ones
    best = (np.linalg.svd(shifted, compute_uv=False)[:, wanted:] ** 2).sum(axis=1).argmin()
    return float(SHIFTS[best]), wider @ np.linalg.svd(shifted[best]).Vh[:wanted].T


def _with_ones(matrix: Array) -> Array:
    return np.column_stack([matrix, np.ones(len(matrix))])
