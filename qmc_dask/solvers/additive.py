"""A fitted model without its interactions: each side meets only the other's mean, and the rest joins the noise."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import products
from qmc_dask.kernels.vectors import Array


class SideSums(NamedTuple):
    """Weighted, over some of a side's factors. They add up over blocks."""

    weight: float
    first: Array  # Σ E[u]
    second: Array  # Σ E[u uᵀ]

    @classmethod
    def of(cls, means: Array, variances: Array | None, weights: Array) -> SideSums:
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
    def of(cls, rows: SideSums, columns: SideSums) -> Additive:
        return cls(rows.mean, columns.mean, max(float(np.vdot(rows.covariance, columns.covariance)), 0))

    def scores(self, row_factors: Array, column_factors: Array, rows: Array, columns: Array) -> Array:
        """At pairs of indices."""
        of_rows, of_columns = _dots(row_factors, rows, self.column_mean), _dots(column_factors, columns, self.row_mean)
        return of_rows + of_columns - self.row_mean @ self.column_mean


def _dots(factors: Array, picks: Array, vector: Array) -> Array:
    return products.scores(factors, vector[None].astype(factors.dtype), picks, np.zeros_like(picks))
