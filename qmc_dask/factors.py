"""The plain record that every solver returns. It lives on the solver's own scale, which the link describes."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array, pad

NOTHING = np.empty((0, 0), np.float32)


def closed(counts: Array) -> Array:
    """Counts with the unknown id's at the end."""
    return np.append(counts, 0).astype(np.uint32)


class Habit(NamedTuple):
    """How a row's prior mean follows from which columns it has observed, n of them:

    trend[0] + trend[1] · log n + Σ_j hints[j] / √n, with n clipped to `counts` inside the logarithm.
    """

    trend: Array  # (2, width)
    hints: Array  # (columns, width), or empty
    counts: Array  # (2,) the fewest and most observations of a row in training


class Side(NamedTuple):
    """The rows, or the columns. Each array has one more entry, the last, that stands for an unknown id."""

    means: Array  # (n + 1, width), padded to whole vectors
    variances: Array  # (n + 1, width); empty for a point estimate
    scales: Array  # (n + 1,) each one's factor on the inverse noise
    counts: Array  # (n + 1,) uint32: each one's observations
    precision: Array  # (used, used) of the prior, for new rows; zero in a lane that is pinned to 1
    shape: float  # Squared scales are Gamma(shape, shape).
    habit: Habit

    @classmethod
    def point(cls, factors: Array, counts: Array, precision: Array) -> "Side":
        """A point estimate. An unknown id is the average one, and new rows are found by ridge regression."""
        means = pad(np.vstack([factors, factors[counts > 0].mean(axis=0)]), np.float64)
        return cls(
            means,
            NOTHING,
            np.ones(len(means), np.float32),
            closed(counts),
            precision,
            np.inf,
            Habit(NOTHING, NOTHING, np.ones(2)),
        )


class Factors(NamedTuple):
    """score = offset + rows.means @ columns.meansᵀ, and the user's score is link.centre + link.unit · score."""

    rows: Side
    columns: Side
    link: Link
    offset: float = 0.0
    bound: float = np.inf  # No score lies further from zero than this.

    @property
    def is_bayesian(self) -> bool:
        return len(self.rows.variances) > 0

    @property
    def used(self) -> int:
        """The lanes in use: the rank, and for a Bayesian model two more for the biases."""
        return len(self.rows.precision)

    @property
    def rank(self) -> int:
        return self.used - 2 * self.is_bayesian

    def transposed(self) -> "Factors":
        return self._replace(rows=self.columns, columns=self.rows)
