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


def random_factors(problem: Problem, size: float) -> tuple[Array, Array]:
    """Rows and columns, with the spare dimension, whose product has entries of about this size."""
    width = problem.rank + 1
    scale = math.sqrt(size / math.sqrt(width))
    rows = normals(derive(problem.seed, 0), 0, problem.height, width)
    columns = normals(derive(problem.seed, 1), 0, problem.width, width)
    return rows.astype(float) * scale, columns.astype(float) * scale


def is_deficient(row_gram: Array, columns: Array) -> bool:
    """Whether the spare dimension has vanished, which by the paper's Remark 4.1 certifies a global optimum."""
    squares = abs(np.linalg.eigvals(row_gram @ (columns.T @ columns)))
    return bool(squares.min() <= 1e-6 * squares.max())


def cut_back(problem: Problem, rows: Blocks[Array], columns: Array, bound: float) -> Balanced:
    """The factors at the rank that was asked for, and within the bound."""
    found = points.balanced(rows.joined(), columns, problem.rank)
    inside = bound * (1 - 1e-12)  # So that rounding cannot carry an entry over.
    shrink = math.sqrt(inside / largest_entry(pad(found.rows, float), pad(found.columns, float), inside))
    return Balanced(shrink * found.rows, shrink * found.columns, shrink**2 * found.singular_values)
