"""Orthonormal bases of tall matrices."""

from typing import Any

import numpy as np

from qmc_dask.factors import Tall
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks


def orthonormaliser(gram: Array, dtype: Any = np.float32) -> Array:
    """M with Mᵀ gram M = I, strongest direction first. Those that are lost in the rounding of `dtype` get zeros."""
    values, vectors = np.linalg.eigh(gram.astype(float))
    kept = values > 100 * np.finfo(dtype).eps * values.max(initial=0)
    return (vectors * kept / np.sqrt(np.where(kept, values, 1)))[:, ::-1]


def orthonormal(matrix: Tall) -> Tall:
    """A basis of its columns, from their Gram matrix. On a tall matrix that is several times faster than QR."""
    gram = matrix.sum(_gram) if isinstance(matrix, Blocks) else _gram(matrix)
    change = orthonormaliser(gram, gram.dtype).astype(gram.dtype)
    return matrix.map(np.matmul, change) if isinstance(matrix, Blocks) else matrix @ change


def _gram(matrix: Array) -> Array:
    return matrix.T @ matrix
