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
    TINY,
    WEIGHT,
    Link,
    apply_scales,
    differentiate,
    evidence,
    fill_edges,
    line_total,
    workspace,
)
from .rows import dots, fetch, times
from .vectors import (
    Array,
    Vector,
    Width,
    aligned,
    blank,
    load,
    load_like,
    positive,
    read,
    simd_width,
    store,
    total,
    wide_zeros,
    width_of,
    zeros,
)

# A factor's coordinates are called lanes. There are `rank` of them, then these two, and zeros up to a whole vector.
# A row is (…, its bias, 1) and a column (…, 1, its bias), so the dot product includes both biases. A 1 is *pinned*.
ROW_BIAS, COLUMN_BIAS = -2, -1  # Counted from the end of the lanes in use.
PINNED_IN_ROWS, PINNED_IN_COLUMNS = COLUMN_BIAS, ROW_BIAS
SETTLED, SOME_ENTRIES = 1e-4, 10  # A row takes no more steps once one gains so little for each entry, and these more.
FEW_ENTRIES, LONGEST_STRIDE = 64, 8  # See `_sum_of_variances`.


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


def sweep(
    block: Block, link: Link, rows: Posterior, prior: RowPrior, columns: Posterior,
    steps: int = 1, over_relaxation: float = 1.0, with_scales: bool = False, with_noise_slopes: bool = False,
    with_terms: bool = True,
) -> ColumnTerms:  # fmt: skip
    """Improve `rows` in place by up to so many steps each, `over_relaxation` times as long as the line search says.

    Without `with_scales` the columns' scales are all 1, and the pass is spared fetching them. Without
    `with_terms` the result has no lines.
    """
    gradients = blank(columns.means[: None if with_terms else 0])
    noise_slopes = np.zeros(len(gradients) if with_noise_slopes else 0, np.float32)
    columns = columns if with_scales else columns._replace(scales=columns.scales[:0])
    work = workspace(block.longest, np.float32)
    scratch = aligned(2, rows.means.shape[1], np.float32)
    _sweep(
        block, link, rows, prior, columns, gradients, noise_slopes, work, scratch, width_of(scratch),
        steps, over_relaxation,
    )  # fmt: skip
    pinned = len(prior.precision) + PINNED_IN_COLUMNS  # See `_sweep`.
    curvatures = gradients[:, pinned].copy()
    gradients[:, pinned] = 0
    return ColumnTerms(gradients, curvatures, noise_slopes if with_noise_slopes else None)


@kernel
def _sweep(
    block: Block, link: Link, rows: Posterior, prior: RowPrior, columns: Posterior, gradients: Array,
    noise_slopes: Array, work: Array, scratch: Array, width: Width, steps: int, over_relaxation: float,
) -> None:  # fmt: skip
    used, ahead = len(prior.precision), gradients if len(gradients) else columns.means  # Which is only prefetched.
    diagonal, spare, zero = scratch[0], scratch[1], wide_zeros(scratch, width)
    for d in range(used):
        diagonal[d] = prior.precision[d, d]
    spare[used + PINNED_IN_COLUMNS] = 1
    is_free, is_pinned_in_columns = positive(load_like(diagonal, 0, zero), 1.0, 0.0), load_like(spare, 0, zero)
    for i in range(len(block.starts) - 1):
        start, stop = block.starts[i], block.starts[i + 1]
        picks, n = block.columns[start:stop], stop - start
        if n == 0:
            continue
        for d in range(used if len(prior.diagonals) else 0):
            prior.precision[d, d] = diagonal[d] = prior.diagonals[i, d]
        for j in block.columns[stop : stop + min(n, 16)]:  # A short row would spend most of its time waiting for them.
            fetch(columns.means, j, zero)
            fetch(columns.variances, j, zero)
            fetch(ahead, j, zero)
        u, s = load_like(rows.means, i, zero), zero
        pull = times(load_like(prior.means, i, zero) - u, prior.precision, spare)  # P (μ − u)
        from_row = 0.0  # Σ w s·v²: what the row's own variance adds to its expected squared residuals.
        for _ in range(steps):
            fill_edges(block, start, n, link, work)
            apply_scales(work, picks, rows.scales[i], columns.scales)
            dots(work[SCORE], columns.means, picks, u)
            differentiate(link, work, n)
            from_entries, squares = _sum_over_entries(columns.means, ahead, picks, work, zero)
            t = _sum_of_variances(columns.variances, picks, work, zero)
            gradient = from_entries - t * u + pull
            s = is_free / (load_like(diagonal, 0, zero) + squares + t + (1.0 - is_free))
            from_row, from_columns = total(s * squares), total(t * (u * u + s))

            direction = s * gradient
            bend = times(direction, prior.precision, spare)
            dots(work[SPARE], columns.means, picks, direction)
            slope, curvature = total(gradient * direction), total((t * direction + bend) * direction)
            length = over_relaxation * _line_search(link.kind, work, n, slope, curvature)
            u, pull = u + length * direction, pull - length * bend
            _update_slopes(work, n, length)
            if prior.scale_shape < np.inf:
                rows.scales[i] = _next_scale(link, rows.scales[i], prior.scale_shape, work, n, from_row + from_columns)
            if slope * length < SETTLED * (SOME_ENTRIES + n):
                break
        store(rows.means, i, u)
        store(rows.variances, i, s)
        if len(gradients):
            # The lane where v is pinned to 1 needs no gradient. With u = 0 and s = −1, it sums w at no cost.
            u, s = positive(is_pinned_in_columns, 0.0, u), positive(is_pinned_in_columns, -1.0, s)
            _contribute(gradients, columns.means, picks, work, u, s)
        if len(noise_slopes):
            share = np.float32(from_row / n)
            for e in range(n):
                noise_slopes[picks[e]] += work[NOISE_SLOPE, e] + share


@inline
def _sum_over_entries(means: Array, gradients: Array, picks: Array, work: Array, zero: Vector) -> tuple[Vector, Vector]:
    """Σ g v and Σ w v². The columns' `gradients` are only fetched, as they will be needed next."""
    slopes, curvatures, gradient, squares = work[SLOPE], work[CURVATURE], zero, zero
    for e in range(len(picks)):
        v = load_like(means, read(picks, e), zero)
        fetch(gradients, read(picks, e), zero)
        gradient += read(slopes, e) * v
        squares += read(curvatures, e) * v * v
    return gradient, squares


@inline
def _sum_of_variances(variances: Array, picks: Array, work: Array, zero: Vector) -> Vector:
    """Σ w t. In a long row it is a small term, so some of the entries stand for all, and spare fetching the others."""
    sums, weight, stride = zero, np.float32(TINY), min(1 + len(picks) // FEW_ENTRIES, LONGEST_STRIDE)
    e = 0
    while e < len(picks):  # A range would divide by its step.
        sums += read(work[CURVATURE], e) * load_like(variances, read(picks, e), zero)
        weight += read(work[CURVATURE], e)
        e += stride
    return sums if stride == 1 else sums * (line_total(work, CURVATURE, len(picks)) / weight)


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
def _contribute(gradients: Array, means: Array, picks: Array, work: Array, u: Vector, s: Vector) -> None:
    """Add g u − w s∘v to each column's gradient."""
    slopes, curvatures = work[SLOPE], work[CURVATURE]
    for e in range(len(picks)):
        j = read(picks, e)
        change = load_like(gradients, j, u) + read(slopes, e) * u
        store(gradients, j, change - read(curvatures, e) * (s * load_like(means, j, u)))
