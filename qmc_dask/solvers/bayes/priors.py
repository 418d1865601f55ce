"""The prior of one side's factors and scales, which is learned from them. "Row" here means a row or a column.

A factor is u ~ N(φ B, Σ), where φ holds the row's features. The coefficients B have a Gaussian prior too.
`Prior.learn` is a step of empirical Bayes, and `Prior.draw` a step of the sampler.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.variational import COLUMN_BIAS, ROW_BIAS
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import add, cut_rows

from .basis import definite, padded_product
from .hyperpriors import Broad, SpikeAndSlab

OCTAVES = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128])  # Features from one of these to the next share a prior variance.
GIVEN_OCTAVES = np.array([0, 4, 16, 64])  # Likewise among those that the user has given.
SCALE_SHAPES = np.geomspace(8.0, 1e4, 600)  # Those allowed. Looser ones let the sampler devote a lane to one column.
SLAB = 4096  # Rows whose intermediate arrays stay in the cache.
_GAMMA_CONSTANTS = np.array([shape * math.log(shape) - math.lgamma(shape) for shape in SCALE_SHAPES])


def inverse_in_free_lanes(matrix: Array) -> Array:
    """Of a precision or a covariance, which is zero in the pinned lane."""
    pinned = np.diag(matrix.diagonal() == 0)
    return np.linalg.inv(matrix + pinned) - pinned


class ScaleSums(NamedTuple):
    """Of τ, the squared scales."""

    total: float = 0.0  # Σ τ
    logs: float = 0.0  # Σ log τ
    squared_logs: float = 0.0
    informed: float = 0.0  # Σ of the share in each τ that its observations have, as against the prior.


class Moments(NamedTuple):
    """Sums over a side's non-empty rows, which add up over blocks. μ is a row's prior mean."""

    n: float
    by_count: Array  # Σ count · E[u uᵀ]
    scatter: Array  # Σ E[(u − μ)(u − μ)ᵀ]
    projections: Array  # Σ φ ⊗ (u − μ)
    scales: ScaleSums

    @property
    def typical_scale(self) -> float:
        """The geometric mean of the scales."""
        return math.exp(self.scales.logs / self.n / 2)


class _Regression(NamedTuple):
    """Of B, in the free lanes. Features are orthogonal, so each one's coefficients are independent of the others'."""

    starts: Array  # Each octave's first feature.
    sizes: Array  # (octaves, 1)
    means: Array  # (features, free lanes)
    covariances: Array  # (octaves, free lanes, free lanes)

    def squares(self, coefficients: Array) -> Array:
        """Summed over each octave."""
        return np.add.reduceat(coefficients**2, self.starts)


class Prior(NamedTuple):
    coefficients: Array  # B, (features, lanes) float32. The first feature is a constant.
    coefficient_variances: Array  # The prior variance of each coefficient. The constant's are not learned.
    covariance: Array  # Σ, (lanes, lanes); zero in the pinned lane
    scale_shape: float = math.inf  # Squared scales are Gamma(shape, shape).
    n_given: int = 0  # The last features, which are the user's.

    @classmethod
    def initial(cls, variances: Array, pinned: int, bias: float) -> Prior:
        """With these variances in all lanes but the pinned one, and no feature but the constant."""
        coefficients, diagonal = np.zeros((1, len(variances)), np.float32), variances.copy()
        coefficients[0, [ROW_BIAS, COLUMN_BIAS]] = bias
        coefficients[0, pinned], diagonal[pinned] = 1, 0
        # One side's mean can be traded for the other's biases, so with a flat prior the sampler's would wander.
        coefficient_variances = 10 * variances
        coefficient_variances[[ROW_BIAS, COLUMN_BIAS]] = np.inf
        return cls(coefficients, coefficient_variances[None], np.diag(diagonal))

    @property
    def lanes(self) -> int:
        return len(self.covariance)

    @property
    def free(self) -> Array:
        """All lanes but the pinned one. The last is the bias."""
        return np.flatnonzero(self.covariance.diagonal())

    @property
    def precision(self) -> Array:
        return inverse_in_free_lanes(self.covariance)

    @property
    def has_scales(self) -> bool:
        return self.scale_shape < math.inf

    def with_scales(self) -> Prior:
        return self._replace(scale_shape=float(SCALE_SHAPES[0]))

    def with_features(self, n_features: int, n_given: int = 0) -> Prior:
        """With room for so many. The k-th of each kind may at first explain a share 0.1 / k of the variance."""
        places = np.append(np.arange(len(self.coefficients), n_features - n_given), np.arange(n_given) + 1)
        variances = np.outer(0.1 / places, self.covariance.diagonal())
        coefficients = np.pad(self.coefficients, ((0, len(variances)), (0, 0)))
        return self._replace(
            coefficients=coefficients,
            coefficient_variances=np.vstack([self.coefficient_variances, variances]),
            n_given=n_given,
        )

    def with_least_variance(self, least: float) -> Prior:
        """In every lane but the biases."""
        shortfall = np.maximum(least - self.covariance.diagonal(), 0)
        shortfall[[ROW_BIAS, COLUMN_BIAS]] = 0
        return self._replace(covariance=self.covariance + np.diag(shortfall))

    def about_zero(self) -> Prior:
        """With a mean near zero in every lane but the bias. Any other would only repeat the other side's biases."""
        variances, rank = self.coefficient_variances.copy(), self.lanes - 2
        variances[0, :rank] = 0.01 * self.covariance.diagonal()[:rank]
        return self._replace(coefficient_variances=variances)

    def in_basis(self, change: Array) -> Prior:
        """The prior of u @ change."""
        return self._replace(
            coefficients=(self.coefficients @ change).astype(np.float32),
            coefficient_variances=np.vstack(
                [self.coefficient_variances[0], self.coefficient_variances[1:] @ change**2]
            ),
            covariance=change.T @ self.covariance @ change,
        )

    def at(self, features: Array, counts: Array) -> AppliedPrior:
        return AppliedPrior(self, features, counts, padded_product(features, self.coefficients))

    def learn(self, moments: Moments, bias_correction: float) -> Prior:
        """B's posterior mean, MacKay's update of its prior variances, and an EM step for Σ.

        The biases' variance is then multiplied by `bias_correction`.
        """
        posterior, free = self._regression(moments, self.precision), self.free
        prior_variances = self.coefficient_variances[np.ix_(posterior.starts, free)]
        informed = posterior.sizes * (1 - posterior.covariances.diagonal(axis1=1, axis2=2) / prior_variances)
        variances = posterior.squares(posterior.means) / np.maximum(informed, 1e-9)
        least = 0.01 * self.covariance.diagonal()[free] / moments.n  # From zero, a variance could never come back.
        from_regression = np.tensordot(posterior.sizes[:, 0], posterior.covariances, 1)
        covariance = self._scatter(moments, posterior.means) / moments.n + from_regression
        covariance[-1, -1] *= bias_correction
        return self._with(
            posterior, posterior.means, np.maximum(variances, least), covariance, self._learn_shape(moments)
        )

    def draw(self, moments: Moments, hyperprior: Broad | SpikeAndSlab, rng: np.random.Generator) -> Prior:
        """B, its prior variances and Σ, each given the rest."""
        posterior, rank = self._regression(moments, self.precision), self.lanes - 2
        roots = np.linalg.cholesky(posterior.covariances)
        noise = [
            rng.standard_normal((size, rank + 1)) @ root.T
            for size, root in zip(posterior.sizes[:, 0], roots, strict=True)
        ]
        coefficients = posterior.means + np.concatenate(noise)
        faint = 5e-5 * hyperprior.scale  # A prior which keeps the variances from zero.
        squares = posterior.squares(coefficients) + faint
        variances = squares / rng.chisquare(posterior.sizes + 1, squares.shape)
        covariance = hyperprior.covariance(self._scatter(moments, coefficients), moments.n, rng)
        return self._with(posterior, coefficients, variances, covariance, self._draw_shape(moments, rng))

    def _regression(self, moments: Moments, precision: Array) -> _Regression:
        free, first_given = self.free, len(self.coefficients) - self.n_given
        starts = np.append(OCTAVES[first_given > OCTAVES], first_given + GIVEN_OCTAVES[self.n_given > GIVEN_OCTAVES])
        least_squares = (self.coefficients + moments.projections / moments.n)[:, free]
        from_data = moments.n * precision[np.ix_(free, free)]
        from_prior = np.eye(len(free)) / self.coefficient_variances[np.ix_(starts, free)][:, None]
        covariances = np.linalg.inv(from_data + from_prior)
        octaves = zip(np.split(least_squares, starts[1:]), covariances, strict=True)
        means = np.concatenate([estimates @ from_data @ covariance for estimates, covariance in octaves])
        return _Regression(starts, np.diff(starts, append=len(self.coefficients))[:, None], means, covariances)

    def _scatter(self, moments: Moments, coefficients: Array) -> Array:
        """In the free lanes, about the prior means that these coefficients give."""
        free = self.free
        change = coefficients - self.coefficients[:, free]
        cross = change.T @ moments.projections[:, free]
        return moments.scatter[np.ix_(free, free)] - cross - cross.T + moments.n * change.T @ change

    def _with(
        self, posterior: _Regression, coefficients: Array, variances: Array, covariance: Array, shape: float
    ) -> Prior:
        """From values for the free lanes, with the coefficients' variances by octave."""
        free = self.free
        new = Prior(
            self.coefficients.copy(),
            self.coefficient_variances.copy(),
            np.zeros_like(self.covariance),
            shape,
            self.n_given,
        )
        new.coefficients[:, free] = coefficients
        new.coefficient_variances[1:, free] = np.repeat(variances, posterior.sizes[:, 0], axis=0)[1:]
        new.covariance[np.ix_(free, free)] = definite(covariance)
        return new

    def _learn_shape(self, moments: Moments) -> float:
        """MacKay's update for the variance of log τ, which is about 1 / shape."""
        if not self.has_scales:
            return math.inf
        sums = moments.scales
        shape = (sums.informed + 1) / max(sums.squared_logs - sums.logs**2 / moments.n, 1e-12)
        return float(np.clip(shape, SCALE_SHAPES[0], SCALE_SHAPES[-1]))

    def _draw_shape(self, moments: Moments, rng: np.random.Generator) -> float:
        """From the grid of shapes, by the Gumbel trick."""
        if not self.has_scales:
            return math.inf
        log_density = moments.n * _GAMMA_CONSTANTS + SCALE_SHAPES * (moments.scales.logs - moments.scales.total)
        return float(SCALE_SHAPES[np.argmax(log_density + rng.gumbel(size=len(SCALE_SHAPES)))])


class AppliedPrior(NamedTuple):
    """A prior at some rows."""

    prior: Prior
    features: Array
    counts: Array
    means: Array  # μ, padded

    def moments(self, means: Array, scales: Array, variances: Array | None = None) -> Moments:
        """Of these rows' posteriors, or without variances of their draws."""

        def of_slab(start: int) -> Moments:
            own, given = cut_rows(
                ((self.features, self.counts, self.means), (means, scales, variances)), start, start + SLAB
            )
            return AppliedPrior(self.prior, *own)._moments(*given)

        return reduce(add, map(of_slab, range(0, max(len(means), 1), SLAB)))

    def _moments(self, means: Array, scales: Array, variances: Array | None) -> Moments:
        lanes, counts = self.prior.lanes, self.counts.astype(np.float32)
        present = self.features[:, 0].round()  # The constant. In a pilot, a column can be present with no entries.
        residuals, weighted = means - self.means, means * np.sqrt(counts)[:, None]
        residuals[np.flatnonzero(present == 0)] = 0
        by_count, scatter = weighted.T @ weighted, residuals.T @ residuals
        if variances is not None:
            by_count += np.diag(counts @ variances)
            scatter += np.diag(present @ variances)
        sums = ScaleSums()
        if self.prior.has_scales:
            logs, informed = 2 * np.log(scales) * present, counts / (counts + 2 * self.prior.scale_shape)
            sums = ScaleSums(
                float(np.exp(logs) @ present), float(logs.sum()), float(logs @ logs), float(informed.sum())
            )
        return Moments(
            n=float(np.count_nonzero(present)),
            by_count=by_count[:lanes, :lanes].astype(float),
            scatter=scatter[:lanes, :lanes].astype(float),
            projections=(self.features.T @ residuals)[:, :lanes].astype(float),
            scales=sums,
        )
