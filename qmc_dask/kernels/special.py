"""Branch-free special functions on vectors, as Chebyshev interpolants of NumPy's and SciPy's."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
lazy from scipy.special import erfcx, ndtri_exp

from .jit import inline
from .vectors import Array, Vector, binary_exponent, polynomial, positive, power_of_two

LOG_2 = math.log(2)
ROOT_2_PI = math.sqrt(2 * math.pi)
LOG_ROOT_2_PI = math.log(ROOT_2_PI)
UNDERFLOW = -60.0  # Smaller exponentials become zero, since subnormal numbers are slow.
MILLS_PIVOT = 4.0
DEEPEST = 6.0  # The quantile is fitted for log t in [0, DEEPEST], where t² = −2 log p.


def _interpolant(function: Callable[[Array], Array], low: float, high: float) -> Callable[[int], Array]:
    return lambda degree: Chebyshev.interpolate(function, degree, (low, high)).convert(kind=Polynomial).coef


def _scaled_mills(t: Array) -> Array:
    z = MILLS_PIVOT * (1 + t) / (1 - t)
    return erfcx(z / math.sqrt(2)) * ROOT_2_PI / 2 * (z + MILLS_PIVOT)


def _scaled_quantile(s: Array) -> Array:
    t = np.exp((s + 1) * DEEPEST / 2)
    return ndtri_exp(-t * t / 2) / t


_exp2 = polynomial(_interpolant(np.exp2, -0.5, 0.5), 5, 11)
_atanh = polynomial(_interpolant(lambda s: 2 * np.arctanh(np.sqrt(s)) / np.sqrt(s), 0.0, 0.03), 3, 7)
_mills = polynomial(_interpolant(_scaled_mills, -1.0, 1.0), 9, 21)
_quantile = polynomial(_interpolant(_scaled_quantile, -1.0, 1.0), 13, 23)


@inline
def exp(x: Vector) -> Vector:
    """eˣ for x ≤ 0."""
    scaled = np.maximum(x, UNDERFLOW) * (1 / LOG_2)
    whole = np.rint(scaled)
    return positive(UNDERFLOW - x, 0.0, _exp2(scaled - whole) * power_of_two(whole))


@inline
def log(x: Vector) -> Vector:
    """The natural logarithm of x > 0."""
    whole = binary_exponent(x * math.sqrt(2))
    mantissa = x * power_of_two(-whole)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return whole * LOG_2 + s * _atanh(s * s)


@inline
def mills(z: Vector) -> Vector:
    """Φ(−z)/φ(z) for z ≥ 0: the normal tail without its underflow."""
    inverse = 1.0 / (z + MILLS_PIVOT)
    return _mills(1.0 - 2 * MILLS_PIVOT * inverse) * inverse


@inline
def quantile(log_p: Vector) -> Vector:
    """Φ⁻¹(p) for p ≤ ½, from log p."""
    square = -2.0 * log_p
    return math.sqrt(square) * _quantile(np.minimum(log(square) * (1 / DEEPEST) - 1.0, 1.0))
