"""The Riemannian trust-region method of Absil, Baker and Gallivan, apart from any cost. Its constants are theirs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.vectors import Array

from .grassmann import inner

MOST_PRODUCTS = 200  # In one step.
ACCEPTED, POOR, GOOD = 0.1, 0.25, 0.75  # Levels of ρ, the ratio of the true decrease to the predicted one.


class Step(NamedTuple):
    vector: Array
    decrease: float  # That the quadratic model predicts.
    length: float  # In the trust region's norm.
    products: int


def truncated_cg(
    gradient: Array,
    hessian: Callable[[Array], Array],
    precondition: Callable[[Array], Array],
    radius: float,
    forcing: float,
) -> Step:
    """Steihaug and Toint's method for the least of ⟨gradient, s⟩ + ½ ⟨s, H s⟩ within the radius.

    It stops at the boundary, or once the residual has shrunk by the factor `forcing`. The region's norm is that of the
    matrix which `precondition` inverts. In it, products of the step s and the direction d are kept up by recurrences.
    """
    step, residual, direction = np.zeros_like(gradient), gradient.copy(), -precondition(gradient)
    first_square = square = -inner(residual, direction)  # The residual's squared norm.
    decrease, s_s, s_d, d_d = 0.0, 0.0, 0.0, square
    for products in range(1, MOST_PRODUCTS + 1):
        product = hessian(direction)
        curvature = inner(direction, product)
        to_boundary = (math.sqrt(s_d**2 + d_d * (radius**2 - s_s)) - s_d) / d_d
        length = min(square / curvature, to_boundary) if curvature > 0 else to_boundary
        step += length * direction
        decrease += length * (square - 0.5 * length * curvature)
        if length == to_boundary:
            return Step(step, decrease, radius, products)
        s_s += length * (2 * s_d + length * d_d)

        residual += length * product
        preconditioned = precondition(residual)
        last_square, square = square, inner(residual, preconditioned)
        if square <= forcing**2 * first_square:
            break
        beta = square / last_square
        direction *= beta
        direction -= preconditioned
        s_d, d_d = beta * (s_d + length * d_d), square + beta**2 * d_d
    return Step(step, decrease, math.sqrt(s_s), products)


def next_radius(radius: float, step: Step, rho: float) -> float:
    if rho < POOR:
        return step.length / 4
    return 2 * radius if rho > GOOD and step.length == radius else radius
