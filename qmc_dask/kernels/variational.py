"""The variational pass: improve each row, then add its share to the columns' gradients.

No Gram matrix is formed, so the work per observation and the result per column grow with the rank
and not with its square. A row takes one preconditioned step with an exact line search.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .block import Block
from .jit import inline, kernel
from .links import (
    CURVATURE,
    LOGIT,
    SCORE,
    SLOPE,
    SPARE,
    SPREAD,
    WEIGHT,
    Link,
    bracket,
    differentiate,
    line_total,
    sharpen,
    workspace,
)
from .rows import assign, axpy, combine, dot, dots
from .vectors import Array, aligned, as_aligned, lanes, load, prefetch, store, total, zeros

LOGIT_STEP = 2.0  # The logit's curvature vanishes in its tails, so the scores' steps need a cap.


class Posterior(NamedTuple):
    """Independent Gaussians for the factors of some rows or columns, and each one's inverse noise."""

    means: Array  # (n, width) float32, padded
    variances: Array  # (n, width)
    scales: Array  # (n,)


class RowPrior(NamedTuple):
    means: Array  # (n, width)
    precision: Array  # (used lanes, width); zero in the lane that is pinned to 1
    shape: float  # Squared scales are Gamma(shape, shape). Infinity leaves the scales alone.
    floor: float = 0.0  # The least eigenvalue of the precision in the free lanes.


class Pulls(NamedTuple):
    """What the rows say about the columns."""

    sums: Array  # (columns, width): the gradient, and in the pinned lane the total curvature
    spreads: Array  # (columns,) slope of the log-likelihood in the log of each column's noise


@inline
def _look_ahead(picks: Array, others: Array, sums: Array) -> None:
    """Ask for the columns that come next. A short row would otherwise spend most of its time waiting for them."""
    for j in picks:
        for k in range(0, others.shape[1], lanes(others)):
            prefetch(others, (j, k))
            prefetch(sums, (j, k // 2))


@inline
def _accumulate(
    others: Array, sums: Array, picks: Array, work: Array, gradient: Array, squares: Array, doubts: Array
) -> None:
    """Σ g v, Σ w v² and Σ w t, over the picked means v and variances t. The `sums` will be needed next."""
    slope, curvature, width = work[SLOPE], work[CURVATURE], len(gradient)
    for k in range(0, width, lanes(others)):
        g = square = doubt = zeros(others)
        for e in range(len(picks)):
            v = load(others, (picks[e], k))
            prefetch(sums, (picks[e], k))
            g += slope[e] * v
            square += curvature[e] * v * v
            doubt += curvature[e] * load(others, (picks[e], width + k))
        store(gradient, k, g)
        store(squares, k, square)
        store(doubts, k, doubt)


@inline
def _step_length(kind: int, work: Array, n: int, gain: float, stiffness: float) -> float:
    """The Newton step along a direction whose changes to the scores are in the spare line."""
    bend = travel = zeros(work)
    for e in range(0, n, lanes(work)):
        square = load(work, (SPARE, e)) * load(work, (SPARE, e))
        bend += load(work, (CURVATURE, e)) * square
        travel += square
    length = gain / max(stiffness + total(bend), 1e-30)
    return min(length, LOGIT_STEP * math.sqrt(n / max(total(travel), 1e-30))) if kind == LOGIT else length


@inline
def _contribute(sums: Array, others: Array, picks: Array, work: Array, mean: Array, variance: Array) -> None:
    slope, curvature = work[SLOPE], work[CURVATURE]
    for k in range(0, len(mean), lanes(sums)):
        u, s = load(mean, k), load(variance, k)
        for e in range(len(picks)):
            at = (picks[e], k)
            store(sums, at, load(sums, at) + slope[e] * u - curvature[e] * s * load(others, at))


@kernel
def _sweep(
    block: Block, link: Link, own: Posterior, prior: RowPrior, others: Array, scales: Array,
    pulls: Pulls, work: Array, scratch: Array, passes: int, stretch: float,
) -> None:  # fmt: skip
    gradient, squares, doubts, direction, pull, diagonal, free = (
        scratch[0], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5], scratch[6]
    )  # fmt: skip
    for d in range(len(prior.precision)):
        diagonal[d], free[d] = prior.precision[d, d], prior.precision[d, d] > 0
    for i in range(len(block.starts) - 1):
        picks = block.columns[block.starts[i] : block.starts[i + 1]]
        n, mean, variance, blur = len(picks), own.means[i], own.variances[i], 0.0
        _look_ahead(block.columns[block.starts[i + 1] : block.starts[i + 1] + min(n, 16)], others, pulls.sums)
        for _ in range(passes if n else 0):
            bracket(block, block.starts[i], n, link, work)
            sharpen(work, picks, own.scales[i], scales)
            dots(work[SCORE], others, picks, mean)
            differentiate(link.kind, work, n)
            _accumulate(others, pulls.sums, picks, work, gradient, squares, doubts)

            assign(direction, 1.0, prior.means[i])
            axpy(direction, -1.0, mean)
            combine(pull, prior.precision, direction)
            stiffness = doubt = zeros(work)
            for k in range(0, len(mean), lanes(work)):
                u, t, mask = load(mean, k), load(doubts, k), load(free, k)
                g = load(gradient, k) - t * u + load(pull, k)
                s = mask / (load(diagonal, k) + load(squares, k) + t + (1.0 - mask))
                store(gradient, k, g)
                store(variance, k, s)
                store(direction, k, s * g)
                stiffness += t * (s * g) * (s * g)
                doubt += t * (u * u + s)
            combine(pull, prior.precision, direction)
            dots(work[SPARE], others, picks, direction)
            length = _step_length(link.kind, work, n, dot(gradient, direction), total(stiffness) + dot(pull, direction))
            length *= stretch
            axpy(mean, length, direction)
            for e in range(0, n, lanes(work)):
                change = length * load(work, (SPARE, e))
                store(work, (SLOPE, e), load(work, (SLOPE, e)) - load(work, (CURVATURE, e)) * change)

            blur = dot(variance, squares)
            if prior.shape < np.inf:
                weight = line_total(work, WEIGHT, n)
                residual = max(weight + line_total(work, SPREAD, n) + blur + total(doubt), 0.0)
                own.scales[i] = math.sqrt(
                    (2 * prior.shape + weight) / (2 * prior.shape + residual / own.scales[i] ** 2)
                )
        if len(pulls.sums):
            # Where the columns are pinned to 1 they need no gradient, so that lane collects Σ w instead.
            assign(direction, 1.0, mean)
            assign(pull, 1.0, variance)
            direction[len(prior.precision) - 2], pull[len(prior.precision) - 2] = 0, -1
            _contribute(pulls.sums, others, picks, work, direction, pull)
        if len(pulls.spreads):
            share = np.float32(blur / max(n, 1))
            for e in range(n):
                pulls.spreads[picks[e]] += work[SPREAD, e] + share


class Packed(NamedTuple):
    """A side as the pass reads it: each mean beside its variance, where one fetch finds both."""

    both: Array
    scales: Array

    @classmethod
    def of(cls, side: Posterior) -> "Packed":
        both = aligned(len(side.means), 2 * side.means.shape[1], np.float32)
        return cls(np.concatenate(side[:2], axis=1, out=both), side.scales)

    @property
    def apart(self) -> Posterior:
        means, variances = np.hsplit(self.both, 2)
        return Posterior(means, variances, self.scales)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.both, self.scales)


def _arrived(both: Array, scales: Array) -> Packed:
    return Packed(as_aligned(both), scales.copy())


def sweep(
    block: Block,
    link: Link,
    own: Posterior,
    prior: RowPrior,
    others: Packed,
    pulls: Pulls,
    passes: int = 1,
    stretch: float = 1.0,
) -> None:
    """Update `own` and add to `pulls`, in place. Empty `others.scales` or `pulls` are left out at no cost.

    Steps are `stretch` times as long as the line search says.
    """
    work, scratch = workspace(block.longest, own.means.dtype), aligned(7, own.means.shape[1], np.float32)
    _sweep(block, link, own, prior, *others, pulls, work, scratch, passes, stretch)
