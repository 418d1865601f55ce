"""A reading that is known only to lie between two ends.

It is held as one complex number, with the upper end as the imaginary part, and so goes wherever a real value does.
"""

import numpy as np

from qmc_dask.kernels.vectors import Array


def between(lower: Array, upper: Array) -> Array:
    """Arithmetic would turn infinite ends into NaN."""
    return np.column_stack([lower, upper]).astype(float, copy=False).view(complex).reshape(-1)


def are_intervals(observed: Array) -> bool:
    return observed.dtype == complex


def as_intervals(observed: Array) -> Array:
    """An exact value is an interval too."""
    return observed if are_intervals(observed) else between(observed, observed)


def middles(intervals: Array) -> Array:
    """Or the one end that is not open."""
    lower, upper = intervals.real, intervals.imag
    return np.where(np.isinf(lower), upper, lower) / 2 + np.where(np.isinf(upper), lower, upper) / 2
