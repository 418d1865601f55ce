"""What both algorithms need for their constraints: a bound on every entry, and a rank that they exceed by one."""

import math

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.points import Balanced
from qmc_dask.solvers.problem import Problem

LINK_EVERY = 10  # Iterations between steps on the thresholds, each of which takes a round.


def check_alpha(alpha: float | None) -> None:
    if alpha is not None and not 0 < alpha < math.inf:
        raise InputError(f"alpha must be a positive number, not {alpha}.")


def is_time_for_edges(problem: Problem, iteration: int) -> bool:
    return problem.likelihood.learns_edges and iteration % LINK_EVERY == 1


def random_factors(problem: Problem, size: float) -> tuple[Blocks[Array], Array]:
    """Rows and columns, with the spare dimension, whose product has entries of about this size."""
    width = problem.rank + 1
    scale = math.sqrt(size / math.sqrt(width))
    rows = problem.rows.map(_random, derive(problem.seed, 0), width, scale)
    return rows, _random(range(problem.width), derive(problem.seed, 1), width, scale)


def _random(lines: range, seed: int, width: int, scale: float) -> Array:
    return normals(seed, lines.start, len(lines), width).astype(float) * scale


def largest(rows: Blocks[Array], columns: Array, at_least: float) -> float:
    """max(at_least, ‖rows @ columnsᵀ‖∞). It takes one round."""
    return rows.view(pad, float).sum(largest_entry, pad(columns, float), at_least, combine=max)


def is_deficient(row_gram: Array, columns: Array) -> bool:
    """Whether the spare dimension has vanished, which by the paper's Remark 4.1 certifies a global optimum."""
    squares = abs(np.linalg.eigvals(row_gram @ (columns.T @ columns)))
    return bool(squares.min() <= 1e-6 * squares.max())


def cut_back(problem: Problem, rows: Blocks[Array], columns: Array, bound: float) -> Balanced:
    """The factors at the rank that was asked for, and within the bound."""
    found = points.balanced(rows, columns, problem.rank)
    inside = bound * (1 - 1e-12)  # So that rounding cannot carry an entry over.
    shrink = math.sqrt(inside / largest(found.rows, found.columns, inside))
    return Balanced(found.rows.view(np.multiply, shrink), shrink * found.columns, shrink**2 * found.singular_values)
