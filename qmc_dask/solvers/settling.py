"""Whether a loss has stopped falling."""

import numpy as np

from qmc_dask.kernels.vectors import Array


def remember(losses: Array, loss: float, window: int) -> Array:
    """The last `window` losses."""
    return np.append(losses, loss)[-window:]


def change(losses: Array) -> float:
    """In an iteration, from their first half to their second."""
    if len(losses) < 2:
        return 0.0
    earlier, later = np.array_split(losses, 2)
    return float(later.mean() - earlier.mean()) / (len(losses) / 2)


def has_settled(losses: Array, window: int, tol: float, rise: float = 1.0) -> bool:
    """Whether the loss fell by less than `tol` an iteration over the window.

    It may also have risen, by up to `rise` times as much.
    """
    return len(losses) >= window and -tol < change(losses[-window:]) < rise * tol
