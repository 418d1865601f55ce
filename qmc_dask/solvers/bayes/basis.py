"""The basis in which the Bayesian solvers keep their factors.

Scores do not change if the rows are multiplied by a matrix and the columns by its inverse transpose. That freedom is
used to make the lanes uncorrelated, which is what lets a diagonal variance and a diagonal step serve.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.variational import COLUMN_BIAS, PINNED_IN_COLUMNS, PINNED_IN_ROWS, ROW_BIAS
from qmc_dask.kernels.vectors import Array, aligned, pad

FLOOR = 1e-7  # Added to eigenvalues, as a share of the largest, so that an unused dimension stays invertible.
ROUNDING = 1e-6


class ChangeOfBasis(NamedTuple):
    """Matrices to multiply each side's factors by. Together they leave every score as it is."""

    rows: Array
    columns: Array


def canonical(row_moments: Array, column_moments: Array) -> ChangeOfBasis:
    """The change that centres both sides, and makes their covariances equal and diagonal, strongest lane first.

    It takes each side's Σ count · E[u uᵀ]. The pinned lane's line of that holds the total count and the sum.
    """
    rank = len(row_moments) - 2
    rows = row_moments / row_moments[PINNED_IN_ROWS, PINNED_IN_ROWS]
    columns = column_moments / column_moments[PINNED_IN_COLUMNS, PINNED_IN_COLUMNS]
    row_mean, column_mean = rows[PINNED_IN_ROWS, :rank], columns[PINNED_IN_COLUMNS, :rank]
    mean_bias = rows[PINNED_IN_ROWS, ROW_BIAS]
    balancing = _balancing(_covariance(rows[:rank, :rank], row_mean), _covariance(columns[:rank, :rank], column_mean))
    inverse = np.linalg.inv(balancing).T
    change = ChangeOfBasis(np.eye(rank + 2), np.eye(rank + 2))
    change.rows[:rank, :rank], change.columns[:rank, :rank] = balancing, inverse
    # Each side subtracts its mean by way of its pinned lane, and the other side's bias makes up for that.
    change.rows[PINNED_IN_ROWS, :rank], change.columns[:rank, COLUMN_BIAS] = -row_mean @ balancing, row_mean
    change.columns[PINNED_IN_COLUMNS, :rank], change.rows[:rank, ROW_BIAS] = -column_mean @ inverse, column_mean
    # The product of the means has then been added twice. And the rows' mean bias moves to the columns.
    change.rows[PINNED_IN_ROWS, ROW_BIAS] = -row_mean @ column_mean - mean_bias
    change.columns[PINNED_IN_COLUMNS, COLUMN_BIAS] = mean_bias
    return change


def mean_square_score(row_moments: Array, column_moments: Array) -> float:
    """From the moments that `canonical` takes, as if rows met columns at random."""
    count = row_moments[PINNED_IN_ROWS, PINNED_IN_ROWS] * column_moments[PINNED_IN_COLUMNS, PINNED_IN_COLUMNS]
    return float(np.vdot(row_moments, column_moments) / count)


def _covariance(second_moment: Array, mean: Array) -> Array:
    """Moments are summed in float32. Where the mean dwarfs the spread, what is left of them is mostly rounding."""
    symmetric = (second_moment + second_moment.T) / 2
    return definite(symmetric - np.outer(mean, mean) + ROUNDING * np.diag(symmetric.diagonal()))


def _balancing(rows: Array, columns: Array) -> Array:
    """A with Aᵀ rows A = A⁻¹ columns A⁻ᵀ, both diagonal. Lanes keep their sign."""
    root = np.linalg.cholesky(rows)
    values, vectors = np.linalg.eigh(root.T @ columns @ root)
    balancing = np.linalg.solve(root.T, vectors * np.maximum(values, 1e-30) ** 0.25)[:, ::-1]
    return balancing * np.where(balancing.diagonal() < 0, -1, 1)


def padded_product(factors: Array, matrix: Array) -> Array:
    """``factors @ matrix`` as the kernels need it. Any padding of the factors is ignored."""
    out = aligned(len(factors), matrix.shape[1], np.float32)
    if len(matrix) == 1:  # matmul is slow at an outer product.
        return np.dot(factors.astype(np.float32, copy=False), pad(matrix, np.float32), out=out)
    return np.matmul(factors[:, : len(matrix)], pad(matrix, np.float32), out=out)


def definite(matrix: Array) -> Array:
    """A matrix that is semidefinite but for rounding, made safely definite."""
    values = np.linalg.eigvalsh(matrix)
    return matrix + (FLOOR * abs(values[-1]) + 1e-12 - 2 * min(values[0], 0)) * np.eye(len(matrix))
