"""The rows' half of a variational iteration: improve each row, then add its share to the columns' gradients.

A row's factor has the mean u and the diagonal variance s; a column's has v and t. With g and w the slope and minus
the second derivative of an entry's log-likelihood at the score u·v, and N(μ, P⁻¹) the row's prior, sums over the
row's entries give

    the gradient   b = Σ (g v − w t∘u) + P (μ − u),
    the variance   s = 1 / (diag P + Σ w (v² + t)).

The row steps along s∘b, by one Newton step on that line. It then adds g u − w s∘v to its columns' gradients.
No Gram matrix is formed, so the work per observation and the result per column grow with the rank and not its square.
"""

import math
from typing import NamedTuple

import numpy as np

from .block import Block
from .jit import inline, kernel
from .links import (
    CURVATURE,
    LOGIT,
    LOGIT_STEP,
    NOISE_SLOPE,
    SCORE,
    SLOPE,
    SPARE,
    WEIGHT,
    Link,
    apply_scales,
    differentiate,
    evidence,
    fill_edges,
    line_total,
    workspace,
)
from .rows import assign, axpy, combine, dot, dots
from .vectors import Array, aligned, blank, load, prefetch, simd_width, store, total, zeros

# A factor's coordinates are called lanes. There are `rank` of them, then these two, and zeros up to a whole vector.
# A row is (…, its bias, 1) and a column (…, 1, its bias), so the dot product includes both biases. A 1 is *pinned*.
ROW_BIAS, COLUMN_BIAS = -2, -1  # Counted from the end of the lanes in use.
PINNED_IN_ROWS, PINNED_IN_COLUMNS = COLUMN_BIAS, ROW_BIAS


class Posterior(NamedTuple):
    """Independent Gaussians for the factors of some rows or columns."""

    means: Array  # (n, width) float32, padded
    variances: Array  # (n, width)
    scales: Array  # (n,) An entry's inverse noise is the link's, times its row's scale, times its column's.

    def magnified(self, magnitudes: Array) -> Posterior:
        """For values that are so many times as large, noise and all."""
        means, variances = blank(self.means), blank(self.means)
        np.multiply(self.means, magnitudes[:, None], out=means)
        np.multiply(self.variances, magnitudes[:, None] ** 2, out=variances)
        return Posterior(means, variances, self.scales / magnitudes)


class RowPrior(NamedTuple):
    means: Array  # (n, width)
    precision: Array  # (lanes in use, width); zero in the pinned lane
    scale_shape: float  # Squared scales are Gamma(shape, shape). Infinity leaves the scales as they are.
    floor: float = 0.0  # For the sampler alone: the least eigenvalue of the precision in the free lanes.
    diagonals: Array = np.empty((0, 0), np.float32)  # (n, width) Each row's own, which a sweep writes into `precision`.


class ColumnTerms(NamedTuple):
    """Sums over each column's entries. They add up over blocks."""

    gradients: Array  # (columns, width) Σ (g u − w s∘v)
    curvatures: Array  # (columns,) Σ w
    noise_slopes: Array | None  # (columns,) In the log of the column's noise, with the rows' variances allowed for.


class Packed(NamedTuple):
    """The columns as the pass reads them: each mean beside its variance, where one fetch finds both."""

    both: Array
    scales: Array

    @classmethod
    def of(cls, side: Posterior) -> Packed:
        both = aligned(len(side.means), 2 * side.means.shape[1], np.float32)
        return cls(np.concatenate([side.means, side.variances], axis=1, out=both), side.scales)

    @property
    def unpacked(self) -> Posterior:
        means, variances = np.hsplit(self.both, 2)
        return Posterior(means, variances, self.scales)


def sweep(
    block: Block, link: Link, rows: Posterior, prior: RowPrior, columns: Packed,
    steps: int = 1, over_relaxation: float = 1.0, with_scales: bool = False, with_noise_slopes: bool = False,
    with_terms: bool = True,
) -> ColumnTerms:  # fmt: skip
    """Improve `rows` in place by so many steps each, `over_relaxation` times as long as the line search says.

    Without `with_scales` the columns' scales are all 1, and the pass is spared fetching them. Without
    `with_terms` the result has no lines.
    """
    gradients = blank(columns.unpacked.means[: None if with_terms else 0])
    noise_slopes = np.zeros(len(gradients) if with_noise_slopes else 0, np.float32)
    scales = columns.scales if with_scales else columns.scales[:0]
    work = workspace(block.longest, np.float32)
    vectors = _Vectors(*aligned(len(_Vectors._fields), rows.means.shape[1], np.float32))
    _sweep(
        block, link, rows, prior, columns.both, scales, gradients, noise_slopes, work, vectors, steps, over_relaxation
    )
    pinned = len(prior.precision) + PINNED_IN_COLUMNS  # See `_contribute`.
    curvatures = gradients[:, pinned].copy()
    gradients[:, pinned] = 0
    return ColumnTerms(gradients, curvatures, noise_slopes if with_noise_slopes else None)


class _Vectors(NamedTuple):
    """Scratch space for the row in hand."""

    gradient: Array
    column_squares: Array  # Σ w v²
    column_variances: Array  # Σ w t
    direction: Array
    spare: Array
    prior_diagonal: Array
    is_free: Array  # 0 in the pinned lane and the padding, and otherwise 1.


@kernel
def _sweep(
    block: Block, link: Link, rows: Posterior, prior: RowPrior, columns: Array, scales: Array,
    gradients: Array, noise_slopes: Array, work: Array, vectors: _Vectors, steps: int, over_relaxation: float,
) -> None:  # fmt: skip
    used, ahead = len(prior.precision), gradients if len(gradients) else columns  # The second is only prefetched.
    for d in range(used):
        vectors.prior_diagonal[d], vectors.is_free[d] = prior.precision[d, d], prior.precision[d, d] > 0
    for i in range(len(block.starts) - 1):
        start, stop = block.starts[i], block.starts[i + 1]
        picks, n, mean, variance = block.columns[start:stop], stop - start, rows.means[i], rows.variances[i]
        if n == 0:
            continue
        for d in range(used if len(prior.diagonals) else 0):
            prior.precision[d, d] = vectors.prior_diagonal[d] = prior.diagonals[i, d]
        _look_ahead(block.columns[stop : stop + min(n, 16)], columns, ahead)
        from_row = 0.0  # Σ w s·v²: what the row's own variance adds to its expected squared residuals.
        for _ in range(steps):
            fill_edges(block, start, n, link, work)
            apply_scales(work, picks, rows.scales[i], scales)
            dots(work[SCORE], columns, picks, mean)
            differentiate(link, work, n)
            _sum_over_entries(columns, ahead, picks, work, vectors)
            curvature, from_columns = _find_direction(prior.means[i], prior.precision, mean, variance, vectors)

            dots(work[SPARE], columns, picks, vectors.direction)
            slope = dot(vectors.gradient, vectors.direction)
            length = over_relaxation * _line_search(link.kind, work, n, slope, curvature)
            axpy(mean, length, vectors.direction)
            _update_slopes(work, n, length)

            from_row = dot(variance, vectors.column_squares)
            if prior.scale_shape < np.inf:
                rows.scales[i] = _next_scale(link, rows.scales[i], prior.scale_shape, work, n, from_row + from_columns)
        if len(gradients):
            _contribute(gradients, columns, picks, work, mean, variance, used + PINNED_IN_COLUMNS, vectors)
        if len(noise_slopes):
            share = np.float32(from_row / n)
            for e in range(n):
                noise_slopes[picks[e]] += work[NOISE_SLOPE, e] + share


@inline
def _look_ahead(picks: Array, columns: Array, gradients: Array) -> None:
    """Ask for the columns that come next. A short row would otherwise spend most of its time waiting for them."""
    for j in picks:
        for k in range(0, columns.shape[1], simd_width(columns)):
            prefetch(columns, (j, k))
            prefetch(gradients, (j, k // 2))


@inline
def _sum_over_entries(columns: Array, gradients: Array, picks: Array, work: Array, out: _Vectors) -> None:
    """Σ g v, Σ w v² and Σ w t. The columns' `gradients` are only fetched, as they will be needed next."""
    slope, curvature, width = work[SLOPE], work[CURVATURE], len(out.gradient)
    for k in range(0, width, simd_width(columns)):
        gradient = squares = variances = zeros(columns)
        for e in range(len(picks)):
            v = load(columns, (picks[e], k))
            prefetch(gradients, (picks[e], k))
            gradient += slope[e] * v
            squares += curvature[e] * v * v
            variances += curvature[e] * load(columns, (picks[e], width + k))
        store(out.gradient, k, gradient)
        store(out.column_squares, k, squares)
        store(out.column_variances, k, variances)


@inline
def _find_direction(
    prior_mean: Array, precision: Array, mean: Array, variance: Array, vectors: _Vectors
) -> tuple[float, float]:
    """Complete the gradient b, and set the variance s and the direction s∘b.

    Returns the curvature along it that the prior and the columns' variances give; and Σ w t·(u² + s), which is what
    those variances add to the row's expected squared residuals.
    """
    assign(vectors.direction, 1.0, prior_mean)
    axpy(vectors.direction, -1.0, mean)
    combine(vectors.spare, precision, vectors.direction)  # P (μ − u)
    curvature = from_columns = zeros(mean)
    for k in range(0, len(mean), simd_width(mean)):
        u, t, is_free = load(mean, k), load(vectors.column_variances, k), load(vectors.is_free, k)
        b = load(vectors.gradient, k) - t * u + load(vectors.spare, k)
        s = is_free / (load(vectors.prior_diagonal, k) + load(vectors.column_squares, k) + t + (1.0 - is_free))
        store(vectors.gradient, k, b)
        store(variance, k, s)
        store(vectors.direction, k, s * b)
        curvature += t * (s * b) * (s * b)
        from_columns += t * (u * u + s)
    combine(vectors.spare, precision, vectors.direction)
    return total(curvature) + dot(vectors.spare, vectors.direction), total(from_columns)


@inline
def _line_search(kind: int, work: Array, n: int, slope: float, other_curvature: float) -> float:
    """The Newton step along a direction whose changes to the scores are in the spare line."""
    curvature = squares = zeros(work)
    for e in range(0, n, simd_width(work)):
        square = load(work, (SPARE, e)) * load(work, (SPARE, e))
        curvature += load(work, (CURVATURE, e)) * square
        squares += square
    length = slope / max(other_curvature + total(curvature), 1e-30)
    return min(length, LOGIT_STEP * math.sqrt(n / max(total(squares), 1e-30))) if kind == LOGIT else length


@inline
def _update_slopes(work: Array, n: int, length: float) -> None:
    """To first order, for scores that have moved by `length` times the spare line. That saves evaluating them again.

    The noise slopes stay as they were, so the scales and the noise lag one step behind, until the steps vanish.
    """
    for e in range(0, n, simd_width(work)):
        change = length * load(work, (SPARE, e))
        store(work, (SLOPE, e), load(work, (SLOPE, e)) - load(work, (CURVATURE, e)) * change)


@inline
def _next_scale(link: Link, scale: float, shape: float, work: Array, n: int, from_variances: float) -> float:
    """The root of the Gamma posterior's mean. In units of the noise, a squared residual is 1 + the noise slope."""
    squared_residuals = max(line_total(work, WEIGHT, n) + line_total(work, NOISE_SLOPE, n) + from_variances, 0.0)
    return math.sqrt((2 * shape + evidence(link, work, n)) / (2 * shape + squared_residuals / scale**2))


@inline
def _contribute(
    gradients: Array,
    columns: Array,
    picks: Array,
    work: Array,
    mean: Array,
    variance: Array,
    pinned: int,
    vectors: _Vectors,
) -> None:
    """Add g u − w s∘v to each column's gradient.

    The lane where v is pinned to 1 needs none. There we substitute u = 0 and s = −1, so that it sums w at no cost.
    """
    assign(vectors.direction, 1.0, mean)
    assign(vectors.spare, 1.0, variance)
    vectors.direction[pinned], vectors.spare[pinned] = 0, -1
    slope, curvature = work[SLOPE], work[CURVATURE]
    for k in range(0, len(mean), simd_width(gradients)):
        u, s = load(vectors.direction, k), load(vectors.spare, k)
        for e in range(len(picks)):
            at = (picks[e], k)
            store(gradients, at, load(gradients, at) + slope[e] * u - curvature[e] * s * load(columns, at))
