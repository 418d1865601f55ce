"""The geometry of RTRMC's search: a Grassmann manifold, times the real line for the offset.

A point is an orthonormal basis (n, r) and an offset. A tangent vector is a matrix orthogonal to the basis, and a change
of the offset. Both lie in one array, with the change in a line of its own, so that vectors add as arrays do.
"""

import numpy as np

from qmc_dask.kernels.vectors import Array
from qmc_dask.solvers import spectral

MATRIX = np.s_[:-1]
OFFSET = np.s_[-1, 0]


def tangent(basis: Array, matrix: Array, offset: float) -> Array:
    """The tangent vector nearest to these parts."""
    vector = np.empty((len(matrix) + 1, matrix.shape[1]), matrix.dtype)
    np.subtract(matrix, basis @ (basis.T @ matrix), out=vector[MATRIX])
    vector[-1] = 0
    vector[OFFSET] = offset
    return vector


def inner(a: Array, b: Array) -> float:
    return float(np.vdot(a, b))


def retract(basis: Array, offset: float, step: Array) -> tuple[Array, float]:
    """The point that a step leads to."""
    return spectral.orthonormal(basis + step[MATRIX]), offset + float(step[OFFSET])
