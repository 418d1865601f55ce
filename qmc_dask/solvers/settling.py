"""Whether a loss has stopped falling."""

import numpy as np

from qmc_dask.kernels.vectors import Array


def remember(losses: Array, loss: float, window: int) -> Array:
    """The last `window` losses."""
    return np.append(losses, loss)[-window:]


def has_settled(losses: Array, window: int, tol: float, rise: float = 1.0) -> bool:
    """Whether the loss fell by less than `tol` an iteration, from the first half of the window to the second.

    It may also have risen, by up to `rise` times as much.
    """
    if len(losses) < window:
        return False
    earlier, later = np.array_split(losses[-window:], 2)
    fall = (earlier.mean() - later.mean()) / (window / 2)
    return bool(-rise * tol < fall < tol)
