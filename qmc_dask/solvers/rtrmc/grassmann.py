"""Trust-region steps on the product of a Grassmann manifold and the real line, apart from any cost.

A point is an orthonormal basis (n, r) and an offset. A tangent vector is an (n + 1, width) array: a
matrix orthogonal to the basis, and then a line that starts with the change of the offset.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.vectors import Array

MOST_PRODUCTS = 200


def orthonormal(matrix: Array) -> tuple[Array, Array]:
    """Q and R for a well-conditioned matrix, several times faster than Householder's method."""
    triangle = np.linalg.cholesky(matrix.T @ matrix).T
    return matrix @ np.linalg.inv(triangle), triangle


def project(basis: Array, vector: Array) -> Array:
    """Make a vector tangent, in place."""
    vector[:-1] -= basis @ (basis.T @ vector[:-1])
    return vector


def retract(basis: Array, offset: float, step: Array) -> tuple[Array, Array, float]:
    """The point reached, with the triangle R such that ``basis + step`` is the new basis times R."""
    return *orthonormal(basis + step[:-1, : basis.shape[1]]), offset + float(step[-1, 0])


def inner(a: Array, b: Array) -> float:
    return float(np.vdot(a, b))


class Step(NamedTuple):
    vector: Array
    decrease: float  # That the quadratic model predicts.
    length: float  # In the preconditioner's norm.
    products: int


def truncated_cg(
    gradient: Array,
    hessian: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    radius: float,
    forcing: float,
) -> Step:
    """Steihaug and Toint's method: descend until the residual has shrunk by `forcing`, or the radius is met."""
    step, residual, direction = np.zeros_like(gradient), gradient.copy(), -precondition(gradient)
    first = size = -inner(residual, direction)
    decrease, step_step, step_direction, direction_direction = 0.0, 0.0, 0.0, size
    for products in range(1, MOST_PRODUCTS + 1):
        bent = hessian(direction)
        curvature = inner(direction, bent)
        room = (
            math.sqrt(step_direction**2 + direction_direction * (radius**2 - step_step)) - step_direction
        ) / direction_direction
        length = min(size / curvature, room) if curvature > 0 else room
        step += length * direction
        decrease += length * (size - 0.5 * length * curvature)
        if length == room:
            return Step(step, decrease, radius, products)
        step_step += length * (2 * step_direction + length * direction_direction)
        residual += length * bent
        descent = precondition(residual)
        previous, size = size, inner(residual, descent)
        if size <= forcing**2 * first:
            break
        ratio = size / previous
        direction *= ratio
        direction -= descent
        step_direction = ratio * (step_direction + length * direction_direction)
        direction_direction = size + ratio**2 * direction_direction
    return Step(step, decrease, math.sqrt(step_step), products)


def resized(radius: float, step: Step, agreement: float) -> float:
    """The next radius, given the ratio of the true decrease to the predicted one."""
    if agreement < 0.25:
        return step.length / 4
    return 2 * radius if agreement > 0.75 and step.length == radius else radius
