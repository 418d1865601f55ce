"""The learned priors of the Bayesian solvers, and the basis in which they keep the factors.

A factor has `rank` free lanes and two more. Rows hold their bias and then a 1, columns a 1 and then
their bias, so that the dot product includes both biases.
"""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Habit, Side, closed
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array, aligned, pad
from qmc_dask.parallel.memory import make_room

ROWS, COLUMNS = -1, -2  # Each side's pinned lane.
FLOOR = 1e-7  # Added to eigenvalues, as a share of the largest, so that an unused dimension stays invertible.
BIAS_BASE = 0.02  # The scale of the hyperprior on the variance of the biases.
OCTAVES = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128])  # Features from one of these to the next share a prior variance.
SHAPES = np.geomspace(8.0, 1e4, 600)  # Of the scales' prior. Looser ones let a factor devote itself to one column.
_GAMMA_CONSTANTS = np.array([shape * math.log(shape) - math.lgamma(shape) for shape in SHAPES])


class Moments(NamedTuple):
    """Sums over a side's non-empty rows. They add up over blocks."""

    n: float
    weighted: Array  # Σ count · E[u uᵀ]
    scatter: Array  # Σ E[(u − μ)(u − μ)ᵀ] about the prior means μ
    projections: Array  # Σ features ⊗ (u − μ)
    scale_sums: Array  # With τ the squared scales: Σ τ, Σ log τ, Σ (log τ)², and Σ of the data's share in τ.

    @property
    def typical_scale(self) -> float:
        """The geometric mean of the scales."""
        return math.exp(self.scale_sums[1] / self.n / 2)

    @classmethod
    def of(cls, side: Posterior, counts: Array, features: Array, expected: Array, prior: "Prior") -> "Moments":
        """`expected` holds the prior means."""
        shape, used = prior.shape, len(prior.covariance)
        weights, present = counts.astype(np.float32), np.ascontiguousarray(features[:, 0])
        residuals = side.means - expected
        residuals[counts == 0] = 0
        weighted, scatter = (side.means * weights[:, None]).T @ side.means, residuals.T @ residuals
        if len(side.variances):
            weighted += np.diag(weights @ side.variances)
            scatter += np.diag(present @ side.variances)
        sums = np.zeros(4)
        if shape < math.inf:
            logs = 2 * np.log(side.scales) * present
            sums[:] = np.exp(logs) @ present, logs.sum(), logs @ logs, (weights / (weights + 2 * shape)).sum()
        weighted, scatter = (matrix[:used, :used].astype(float) for matrix in (weighted, scatter))
        projections = (features.T @ residuals)[:, :used].astype(float)
        return cls(float(np.count_nonzero(counts)), weighted, scatter, projections, sums)


class Prior(NamedTuple):
    """u ~ N(features @ weights, covariance), and the squared scale ~ Gamma(shape, shape)."""

    weights: Array  # (features, used) float32
    strengths: Array  # (features, used): the prior variance of each weight
    covariance: Array  # (used, used); zero in the pinned lane
    shape: float = math.inf

    @classmethod
    def initial(cls, rank: int, pinned: int, bias: float, variance: float, bias_variance: float) -> "Prior":
        weights, diagonal = np.zeros((1, rank + 2), np.float32), np.full(rank + 2, variance)
        weights[0, rank:], diagonal[rank:] = bias, bias_variance
        weights[0, pinned], diagonal[pinned] = 1, 0
        return cls(weights, np.append(np.full(rank, 10 * variance), [np.inf, np.inf])[None], np.diag(diagonal))

    @property
    def free(self) -> Array:
        return np.flatnonzero(self.covariance.diagonal())

    @property
    def precision(self) -> Array:
        pinned = np.diag(self.covariance.diagonal() == 0)
        return np.linalg.inv(self.covariance + pinned) - pinned

    def turned(self, change: Array) -> "Prior":
        """The prior of u @ change."""
        strengths = np.vstack([self.strengths[:1], self.strengths[1:] @ change**2])
        return Prior(
            (self.weights @ change).astype(np.float32), strengths, change.T @ self.covariance @ change, self.shape
        )

    def widened(self, size: int) -> "Prior":
        """With room for `size` features, which between them may at first explain half the variance."""
        guess = np.outer(0.1 / np.arange(len(self.weights), size), self.covariance.diagonal())
        return self._replace(
            weights=np.pad(self.weights, ((0, len(guess)), (0, 0))), strengths=np.vstack([self.strengths, guess])
        )

    def learn(self, moments: Moments, rng: np.random.Generator | None = None, most: float = 0.0) -> "Prior":
        """An empirical Bayes step; or with `rng`, a draw under hyperpriors whose scale is at most `most`."""
        n, free = moments.n, self.free
        square = np.ix_(free, free)
        weights, strengths, covariance = self.weights.copy(), self.strengths.copy(), np.zeros_like(self.covariance)
        # Features are orthogonal, so each one's weights have their own posterior. An octave shares its covariance.
        starts = OCTAVES[len(weights) > OCTAVES]
        sizes, variances = np.diff(starts, append=len(weights))[:, None], self.strengths[np.ix_(starts, free)]
        evidence = n * np.linalg.inv(self.covariance[square])
        estimates = (self.weights + moments.projections / n)[:, free]
        doubts = np.linalg.inv(evidence + np.eye(len(free)) / variances[:, None])
        rank = len(free) - 1
        base = min(most, 2 * n * rng.gamma((rank + 3) * rank / 2) / evidence[:rank, :rank].trace()) if rng else 0.0
        found = [group @ evidence @ doubt for group, doubt in zip(np.split(estimates, starts[1:]), doubts, strict=True)]
        if rng:
            found = [
                x + rng.standard_normal(x.shape) @ root.T
                for x, root in zip(found, np.linalg.cholesky(doubts), strict=True)
            ]
        weights[:, free] = np.concatenate(found)
        squares = np.add.reduceat(weights[:, free].astype(float) ** 2, starts)
        if rng:
            variances = (squares + 5e-5 * base) / rng.chisquare(sizes + 1, squares.shape)
        else:  # MacKay's update.
            informed = sizes * (1 - doubts.diagonal(axis1=1, axis2=2) / variances)
            variances = np.maximum(squares / np.maximum(informed, 1e-9), 1e-2 * self.covariance.diagonal()[free] / n)
        strengths[1:, free] = np.repeat(variances, sizes[:, 0], axis=0)[1:]
        change = (weights - self.weights).astype(float)
        cross = change.T @ moments.projections
        scatter = (moments.scatter - cross - cross.T + n * change.T @ change)[square]
        if rng:
            covariance[square] = _draw_covariance(scatter + np.diag([base] * rank + [min(most, BIAS_BASE)]), n, rng)
        else:
            covariance[square] = scatter / n + np.tensordot(sizes[:, 0], doubts, 1)
        covariance[square] = _definite(covariance[square])
        return Prior(weights, strengths, covariance, self._learn_shape(moments, rng))

    def _learn_shape(self, moments: Moments, rng: np.random.Generator | None) -> float:
        n, (total, logs, squares, informed) = moments.n, moments.scale_sums
        if self.shape == math.inf:
            return self.shape
        if rng is None:  # MacKay's update for the variance of log τ, which is about 1 / shape.
            return float(np.clip((informed + 1) / max(squares - logs**2 / n, 1e-12), SHAPES[0], SHAPES[-1]))
        density = n * _GAMMA_CONSTANTS + SHAPES * (logs - total)
        return float(SHAPES[np.argmax(density + rng.gumbel(size=len(SHAPES)))])


def _draw_covariance(scatter: Array, n: float, rng: np.random.Generator) -> Array:
    """From the inverse Wishart posterior, by Bartlett's decomposition."""
    size = len(scatter)
    bartlett = np.tril(rng.standard_normal((size, size)), -1) + np.diag(
        np.sqrt(rng.chisquare(n + size + 2 - np.arange(size)))
    )
    half = np.linalg.solve(bartlett, np.linalg.cholesky(_definite(scatter)).T)
    return half.T @ half


def as_side(pieces: list[Posterior], counts: Array, prior: Prior, habit: Habit) -> Side:
    """One side of the model. Unknown and empty rows are like the rarely seen ones, before any evidence."""
    width, used, counts = pieces[0].means.shape[1], len(prior.covariance), closed(counts)
    make_room(8 * width * len(counts))
    means, variances = (aligned(len(counts), width, np.float32) for _ in range(2))
    np.concatenate([piece.means for piece in pieces], out=means[:-1])
    np.concatenate([piece.variances for piece in pieces], out=variances[:-1])
    scales = np.concatenate([*(piece.scales for piece in pieces), np.ones(1, np.float32)])
    blank, rarity = counts == 0, (counts > 0) / np.maximum(counts, 1).astype(np.float32) ** 2
    typical = rarity @ means / rarity.sum()
    typical[:used][prior.covariance.diagonal() == 0] = 1
    means[blank], variances[blank, :used], scales[blank] = typical, prior.covariance.diagonal(), 1
    return Side(means, variances, scales, counts, prior.precision, prior.shape, habit)


def turn(means: Array, matrix: Array) -> Array:
    """``means @ matrix``, padded."""
    out = aligned(len(means), matrix.shape[1], np.float32)
    if len(matrix) == 1:  # BLAS is slow at an outer product.
        return np.multiply(means, pad(matrix, np.float32), out=out)
    return np.matmul(means[:, : len(matrix)], pad(matrix, np.float32), out=out)


def canonical(rows: Array, columns: Array) -> tuple[Array, Array]:
    """The change of basis that centres both sides and makes their second moments equal and diagonal.

    It takes each side's weighted moments and returns a turn for each. Scores do not change.
    """
    rank = len(rows) - 2
    rows, columns = rows / rows[ROWS, ROWS], columns / columns[COLUMNS, COLUMNS]
    row_mean, column_mean = rows[ROWS, :rank], columns[COLUMNS, :rank]
    row_spread = _definite(rows[:rank, :rank] - np.outer(row_mean, row_mean))
    column_spread = _definite(columns[:rank, :rank] - np.outer(column_mean, column_mean))
    root = np.linalg.cholesky(row_spread)
    values, vectors = np.linalg.eigh(root.T @ column_spread @ root)
    rotation = np.linalg.solve(root.T, vectors * np.maximum(values, 1e-30) ** 0.25)[:, ::-1]
    rotation = rotation * np.where(rotation.diagonal() < 0, -1, 1)
    inverse = np.linalg.inv(rotation).T
    row_turn, column_turn = np.eye(rank + 2), np.eye(rank + 2)
    row_turn[:rank, :rank], column_turn[:rank, :rank] = rotation, inverse
    row_turn[ROWS, :rank], column_turn[COLUMNS, :rank] = -row_mean @ rotation, -column_mean @ inverse
    row_turn[:rank, COLUMNS], column_turn[:rank, ROWS] = column_mean, row_mean
    # The rows' mean bias moves to the columns' as well.
    shift = rows[ROWS, COLUMNS]
    row_turn[ROWS, COLUMNS], column_turn[COLUMNS, ROWS] = -row_mean @ column_mean - shift, shift
    return row_turn, column_turn


def _definite(matrix: Array) -> Array:
    """A matrix that is semidefinite but for rounding, made safely definite."""
    values = np.linalg.eigvalsh(matrix)
    return matrix + (FLOOR * abs(values[-1]) + 1e-12 - 2 * min(values[0], 0)) * np.eye(len(matrix))
