"""The Gibbs pass, which serves rows and columns alike: draw the noise, then each scale and factor."""

import math
from typing import NamedTuple

import numpy as np

from .block import Block
from .jit import inline, kernel, routine
from .links import (
    CURVATURE,
    GAUSSIAN,
    INVERSE_NOISE,
    LOGIT,
    NOISE_SLOPE,
    SCORE,
    SLOPE,
    SPARE,
    TINY,
    WEIGHT,
    Link,
    apply_scales,
    distances,
    evidence,
    fill_edges,
    line_total,
    workspace,
)
from .random import fill_normal, gamma, normal, stream, uniform
from .rows import dots, gather, gram, in_room_for_gram, times, transform, whiten
from .special import LOG_ROOT_2_PI, ROOT_2_PI, exp, log, mills, quantile
from .variational import RowPrior
from .vectors import (
    Array,
    Vector,
    Width,
    aligned,
    blank,
    load,
    load_like,
    positive,
    simd_width,
    store,
    wide_zeros,
    width_of,
    zeros,
)

SERIES = 6  # Terms of the Pólya–Gamma series that are drawn. The rest add their mean.
SQUARED_NOISE = NOISE_SLOPE  # The sampler has no other use for that line of the workspace.


class Draw(NamedTuple):
    """The factors of some rows or columns, and each one's factor on the inverse noise."""

    factors: Array  # (n, width) float32, padded
    scales: Array  # (n,)


@inline
def truncated_normal(a: Vector, b: Vector, u: Vector) -> Vector:
    """The u-quantile of a standard normal variable between a and b, where a + b ≤ 0."""
    nearest = np.minimum(b, 0.0)
    below = exp(0.5 * (nearest - a) * (nearest + a)) * mills(-a)
    tail = exp(0.5 * (nearest - b) * (nearest + b)) * mills(abs(b))
    mass = positive(b, ROOT_2_PI - tail, tail) - below
    lower, upper = below + u * mass, positive(b, tail + (1.0 - u) * mass, ROOT_2_PI)
    flip = positive(b, lower - upper, 0.0)
    z = quantile(log(np.maximum(positive(flip, upper, lower), TINY)) - 0.5 * nearest * nearest - LOG_ROOT_2_PI)
    return positive(flip, -z, z)


@inline
def truncated_logistic(a: Vector, b: Vector, u: Vector) -> Vector:
    """As `truncated_normal`, from F(z) = F(b) · share."""
    at_b = exp(-abs(b))
    nearest, above = np.minimum(b, 0.0), positive(b, at_b, 1.0) / (1.0 + at_b)
    share = u + (1.0 - u) * exp(a - nearest) * (1.0 + at_b) / (1.0 + exp(a))
    return nearest + log(share / ((1.0 + at_b) * np.maximum(1.0 - share + share * above, TINY)))


@inline
def _uniforms(key: int, e: int, work: Array) -> Vector:
    for lane in range(simd_width(work)):
        work[SPARE, lane] = uniform(key, e + lane)
    return load(work, (SPARE, 0))


@inline
def _logistic_precision(key: int, e: int, z: Vector, work: Array) -> Vector:
    """A logistic z is normal with a random precision, which given z is Pólya–Gamma(2, z)."""
    size = np.maximum(abs(z), 0.05)
    precision = (1.0 - exp(-size)) / ((1.0 + exp(-size)) * size)
    for k in range(SERIES):
        twice = -log(_uniforms(stream(key, 2 * k), e, work) * _uniforms(stream(key, 2 * k + 1), e, work))
        precision += (twice - 2.0) / (2 * math.pi**2 * (k + 0.5) ** 2 + 0.5 * size * size)
    return precision


@inline
def _student_precision(key: int, e: int, z: Vector, freedom: float, work: Array) -> Vector:
    """Student's z is normal with a random precision, which given z is Gamma((ν + 1) / 2, (ν + w z²) / 2).

    By Wilson and Hilferty, the cube root of a Gamma variable is all but normal.
    """
    variance = 2 / (9 * (freedom + 1))
    root = np.maximum(1.0 - variance + math.sqrt(variance) * normal(_uniforms(key, e, work)), 0.0)
    return root * root * root * (freedom + 1.0) / (freedom + load(work, (WEIGHT, e)) * z * z)


@routine
def augment(link: Link, key: int, work: Array, n: int) -> None:
    """Draw each entry's noise. The slope and curvature are then those of a Gaussian observation."""
    kind = link.kind
    for e in range(0, n, simd_width(work)):
        a, b = distances(work, e)
        z, precision = a, zeros(work) + 1.0
        if kind != GAUSSIAN:
            low, high, u = np.minimum(a, -b), np.minimum(b, -a), _uniforms(key, e, work)
            z = truncated_logistic(low, high, u) if kind == LOGIT else truncated_normal(low, high, u)
            z = np.minimum(np.maximum(z, low), high)
            z = positive(a + b, -z, z)
        if kind == LOGIT:
            precision = _logistic_precision(stream(key, -2), e, z, work)
        elif link.freedom < np.inf:
            precision = _student_precision(key, e, z, link.freedom, work)
        precision, inverse_noise = precision * load(work, (WEIGHT, e)), load(work, (INVERSE_NOISE, e))
        store(work, (SLOPE, e), precision * inverse_noise * z)
        store(work, (CURVATURE, e), precision * inverse_noise * inverse_noise)
        store(work, (SQUARED_NOISE, e), precision * z * z)


@kernel
def _draw(
    block: Block, link: Link, own: Draw, prior: RowPrior, others: Array, scales: Array, seed: int, overshoot: float,
    work: Array, matrix: Array, root: Array, scratch: Array, start: Array, width: Width,
) -> None:  # fmt: skip
    noise, spare, zero = scratch[0], scratch[1], wide_zeros(scratch, width)
    for i in range(len(block.starts) - 1):
        picks = block.columns[block.starts[i] : block.starts[i + 1]]
        n, factor, key, change = len(picks), load_like(own.factors, i, zero), stream(seed, block.first + i), 1.0
        if n == 0:
            continue
        fill_edges(block, block.starts[i], n, link, work)
        apply_scales(work, picks, own.scales[i], scales)
        dots(work[SCORE], others, picks, factor)
        augment(link, stream(key, 0), work, n)
        if prior.scale_shape < np.inf:
            old = own.scales[i] ** 2
            rate = prior.scale_shape + 0.5 * line_total(work, SQUARED_NOISE, n) / old
            change = gamma(stream(key, 1), prior.scale_shape + 0.5 * evidence(link, work, n)) / rate / old
            own.scales[i] *= math.sqrt(change)
            for e in range(0, n, simd_width(work)):
                store(work, (SLOPE, e), change * load(work, (SLOPE, e)))
                store(work, (CURVATURE, e), change * load(work, (CURVATURE, e)))

        pull = times(load_like(prior.means, i, zero) - factor, prior.precision, spare)
        gradient = gather(others, picks, work[SLOPE], pull)
        gram(matrix, start, others, picks, work[CURVATURE])
        for d in range(len(root)):
            # The pinned lane stays where it is. The others get enough to outweigh the rounding of float32.
            matrix[d, d] = matrix[d, d] * (1 + 1e-5) if prior.precision[d, d] else 1e32
        whiten(root, matrix, prior.floor, zero)
        fill_normal(stream(key, 2), noise)
        transform(spare, root, gradient)
        # A Newton step to the conditional mean, plus a draw about it.
        whitened = (1 + overshoot) * load_like(spare, 0, zero) + math.sqrt(1 - overshoot**2) * load_like(noise, 0, zero)
        store(own.factors, i, factor + times(whitened, root, spare))


def draw(
    block: Block,
    link: Link,
    own: Draw,
    prior: RowPrior,
    others: Array,
    scales: Array | None,
    seed: int,
    overshoot: float,
) -> None:
    """Replace the factors and scales of `own` by a draw given the other side's factors and any scales.

    A new factor's correlation with the old one is −`overshoot`. That leaves its distribution as it is.
    """
    scales = np.empty(0, np.float32) if scales is None else scales.copy()
    used, dtype = len(prior.precision), others.dtype
    start = in_room_for_gram(prior.precision)
    scratch = workspace(block.longest, dtype), blank(start), aligned(used, used, dtype), aligned(2, used, dtype)
    _draw(block, link, own, prior, others, scales, seed, overshoot, *scratch, start, width_of(others))
