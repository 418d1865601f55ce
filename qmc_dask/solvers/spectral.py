"""Orthonormal bases, and the leading singular vectors of a matrix that is known only by its products."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from qmc_dask.kernels.vectors import Array

T = TypeVar("T")


def orthonormaliser(gram: Array, dtype: Any = np.float32) -> Array:
    """M with Mᵀ gram M = I, strongest direction first. Those that are lost in the rounding of `dtype` get zeros."""
    values, vectors = np.linalg.eigh(gram.astype(float))
    kept = values > 100 * np.finfo(dtype).eps * values.max(initial=0)
    return (vectors * kept / np.sqrt(np.where(kept, values, 1)))[:, ::-1]


def orthonormal(matrix: Array) -> Array:
    """A basis of its columns, from their Gram matrix. On a tall matrix that is several times faster than QR."""
    return matrix @ orthonormaliser(matrix.T @ matrix, matrix.dtype).astype(matrix.dtype)


class LastPass(NamedTuple, Generic[T]):
    basis: Array
    image: Array
    by_product: T


def subspace_iteration(multiply: Callable[[Array], tuple[Array, T]], start: Array, passes: int) -> LastPass[T]:
    """Turn `start` towards the leading eigenvectors of a symmetric matrix.

    `multiply` gives that matrix times a basis, and anything else that the same pass over the data can find.
    """
    image = start
    for _ in range(passes):
        basis = orthonormal(image)
        image, by_product = multiply(basis)
    return LastPass(basis, image, by_product)
