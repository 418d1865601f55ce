"""A fitted model without its interactions: each side meets only the other's mean, and the rest joins the noise."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.vectors import Array


class SideSums(NamedTuple):
    """Weighted, over some of a side's factors. They add up over blocks."""

    weight: float
    first: Array  # Σ E[u]
    second: Array  # Σ E[u uᵀ]

    @classmethod
    def of(cls, means: Array, variances: Array | None, weights: Array) -> "SideSums":
        means, weights = means.astype(float), weights.astype(float)
        uncertainty = 0 if variances is None else np.diag(weights @ variances)
        return cls(float(weights.sum()), weights @ means, (means * weights[:, None]).T @ means + uncertainty)

    @property
    def mean(self) -> Array:
        return self.first / self.weight

    @property
    def covariance(self) -> Array:
        return self.second / self.weight - np.outer(self.mean, self.mean)


class Additive(NamedTuple):
    row_mean: Array
    column_mean: Array
    variance: float  # Of the interactions.

    @classmethod
    def of(cls, rows: SideSums, columns: SideSums) -> "Additive":
        return cls(rows.mean, columns.mean, max(float(np.vdot(rows.covariance, columns.covariance)), 0))

    def scores(self, rows: Array, columns: Array) -> Array:
        """For pairs of factors."""
        return (rows - self.row_mean) @ self.column_mean + columns @ self.row_mean
