"""Safeguard: a λ that follows the ratio of noise to signal, and so reaches zero on noiseless data."""

from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem

from .cost import QuadraticModel
from .state import State

LEAST_PENALTY = 1e-14  # λ², as a share of the density. It keeps rows with too few entries solvable.


def first_penalty(problem: Problem, state: State) -> float:
    """As `learned_penalty` would be if noise and signal were equal. From near zero, the first steps overfit."""
    freedom = min(state.rank * (problem.height + problem.width), problem.size)
    return freedom / (problem.height * problem.width) / state.link.standard_variance


def learned_penalty(model: QuadraticModel, state: State) -> float:
    """MacKay's rule for λ²: the noise variance, times the effective number of parameters, over ‖W‖²."""
    return float(noise_variance(model.problem, state) * state.freedom / max(model.gram.trace(), 1e-100))


def noise_variance(problem: Problem, state: State) -> float:
    """On the solver's scale."""
    return points.with_noise(problem, state.link, state.loss, state.freedom).inverse_noise ** -2
