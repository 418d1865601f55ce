"""Orthonormal bases, and the leading singular vectors of a matrix that is known only by its products."""

from collections.abc import Callable
from typing import Any, NamedTuple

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


class LastPass[T](NamedTuple):
    basis: Tall
    image: Tall
    by_product: T


def subspace_iteration[T](multiply: Callable[[Tall], tuple[Tall, T]], start: Tall, passes: int) -> LastPass[T]:
    """Turn `start` towards the leading eigenvectors of a symmetric matrix.

    `multiply` gives that matrix times a basis, and anything else that the same pass over the data can find.
    """
    image = start
    for _ in range(passes):
        basis = orthonormal(image)
        image, by_product = multiply(basis)
    return LastPass(basis, image, by_product)
