"""Whether a loss has stopped falling."""

import math

import numpy as np

from qmc_dask.kernels.vectors import Array

SLOWEST = 0.9


def remember(losses: Array, loss: float, window: int) -> Array:
    """The last `window` losses."""
    return np.append(losses, loss)[-window:]


def change(losses: Array) -> float:
    """In an iteration, from their first half to their second."""
    if len(losses) < 2:
        return 0.0
    earlier, later = np.array_split(losses, 2)
    return float(later.mean() - earlier.mean()) / (len(losses) / 2)


def yet_to_fall(losses: Array) -> float:
    """By how much, if each fall is the same share of the one before as the last was. That is Aitken's extrapolation."""
    if len(losses) < 3:
        return math.inf
    earlier, later = -np.diff(losses[-3:])
    ratio = min(later / earlier, SLOWEST) if 0 < later < earlier else SLOWEST
    return float(max(later, 0) * ratio / (1 - ratio))


def has_settled(losses: Array, window: int, tol: float, rise: float = 1.0) -> bool:
    """Whether the loss fell by less than `tol` an iteration over the window.

    It may also have risen, by up to `rise` times as much.
    """
    return len(losses) >= window and -tol < change(losses[-window:]) < rise * tol
