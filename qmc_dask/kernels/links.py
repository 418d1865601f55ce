"""The likelihoods, written once: score and observation in; loss, slope and curvature out.

An observation says that score + noise fell between two edges, which coincide for a real value. In
units of the noise they lie at a and b from the score, and the probability is f = F(b) − F(a).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .block import Block
from .jit import inline, kernel, routine
from .special import LOG_ROOT_2_PI, ROOT_2_PI, exp, log, mills
from .vectors import Array, Vector, aligned, load, positive, read, simd_width, store, total, zeros

PROBIT, LOGIT, GAUSSIAN, INTERVAL = range(4)  # The last is probit, with edges that may also coincide.
NARROW = 0.1  # Of the noise. A narrower interval is taken for its middle, as its probability would be lost to rounding.
FAR = 1e15  # Stands for infinity; its square is finite in float32.
FURTHEST_VALUE = 1e10  # On the solver's scale. Over the least noise, that is `FAR`.
TINY = 1e-30
LOGISTIC_VARIANCE = 8 / np.pi  # Of the normal distribution that the logistic one resembles most.
LOGIT_STEP = 2.0  # The logit's curvature vanishes in its tails, where Newton's step is far too long without this cap.

# The lines of a workspace, each with one number per entry of the row in hand. SLOPE and CURVATURE are those of the
# weighted log-likelihood in the score, the latter negated, and NOISE_SLOPE is its slope in the log of the noise.
SCORE, LOW, HIGH, INVERSE_NOISE, WEIGHT, SLOPE, CURVATURE, NOISE_SLOPE, SPARE = range(9)


class Link(NamedTuple):
    """A likelihood as the kernels see it, on the solver's own scale."""

    kind: int
    lower: Array  # (K,) each level's lower edge
    upper: Array
    centre: float = 0.0  # The user's score is centre + unit · ours.
    unit: float = 1.0
    inverse_noise: float = 1.0  # 1 / σ
    freedom: float = np.inf  # If it is finite, the noise of a real value follows Student's t in place of the normal.

    @classmethod
    def ordinal(cls, kind: int, thresholds: Array, unit: float = 1.0) -> Link:
        return cls(kind, np.append(-FAR, thresholds), np.append(thresholds, FAR), 0.0, float(unit))

    @property
    def thresholds(self) -> Array:
        return self.upper[:-1]

    @property
    def noise_deviation(self) -> float:
        return math.sqrt(self.standard_variance) / self.inverse_noise

    @property
    def standard_variance(self) -> float:
        """Of the noise, when σ is 1."""
        return LOGISTIC_VARIANCE if self.kind == LOGIT else 1.0

    @property
    def longest_step(self) -> float | None:
        """The root mean square by which one step may move the scores of a row or column, if there is a limit."""
        return LOGIT_STEP if self.kind == LOGIT else None

    def in_users_units(self, scores: Array) -> Array:
        return self.centre + self.unit * scores.astype(float)

    def predictive_inverse_noise(self, scales: Array, score_variances: Array) -> Array:
        """1 / σ for entries with these scales, once the variances of their scores have been added to the noise."""
        return 1 / np.sqrt(1 / np.square(scales * self.inverse_noise) + score_variances / self.standard_variance)


def workspace(entries: int, dtype: DTypeLike) -> Array:
    return aligned(SPARE + 1, entries + 16, dtype)


@inline
def probit(a: Vector, b: Vector) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """−log f, then F′/f and F″/f at each edge. Needs a + b ≤ 0, so that no tail cancels."""
    nearest = np.minimum(b, 0.0)  # Everything is divided by the density here, so nothing underflows.
    at_a, at_b = exp(0.5 * (nearest - a) * (nearest + a)), exp(0.5 * (nearest - b) * (nearest + b))
    tail = at_b * mills(abs(b))
    mass = np.maximum(positive(b, ROOT_2_PI - tail, tail) - at_a * mills(-a), TINY)
    inverse = 1.0 / mass
    pa, pb = at_a * inverse, at_b * inverse
    return 0.5 * nearest * nearest + LOG_ROOT_2_PI - log(mass), pa, pb, -a * pa, -b * pb


@inline
def logit(a: Vector, b: Vector) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """As `probit`, from f = F(b) F(−a) (1 − exp(a − b))."""
    at_a, at_b, ratio = exp(a), exp(-abs(b)), exp(a - b)
    below_a, above_b = at_a / (1.0 + at_a), positive(b, at_b, 1.0) / (1.0 + at_b)
    gap = np.maximum(1.0 - ratio, TINY)
    pa, pb = below_a + ratio / gap, above_b + ratio / gap
    loss = log((1.0 + at_a) * (1.0 + at_b) / gap) - np.minimum(b, 0.0)
    return loss, pa, pb, pa * (1.0 - 2.0 * below_a), pb * (2.0 * above_b - 1.0)


@inline
def edge_terms(kind: int, a: Vector, b: Vector) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """`probit` or `logit` for any a < b, by reflecting into the lower tail."""
    flip, low, high = a + b, np.minimum(a, -b), np.minimum(b, -a)
    loss, pa, pb, ca, cb = logit(low, high) if kind == LOGIT else probit(low, high)
    return (loss, positive(flip, pb, pa), positive(flip, pa, pb), positive(flip, -cb, ca), positive(flip, -ca, cb))


@inline
def terms(kind: int, a: Vector, b: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """−log f, the slope of log f in the score, minus its second derivative, and its slope in the log of the noise.

    The curvature of an interval lies between 0 and 1, and the clipping mends only rounding in a far tail.
    """
    if kind == GAUSSIAN:
        return 0.5 * a * a, a, 0.0 * a + 1.0, a * a - 1.0
    loss, pa, pb, ca, cb = edge_terms(kind, a, np.maximum(b, a + 0.5 * NARROW) if kind == INTERVAL else b)
    slope, noise_slope = pa - pb, a * pa - b * pb
    curvature = np.minimum(np.maximum(slope * slope + ca - cb, 0.0), 1.0)
    if kind != INTERVAL:
        return loss, slope, curvature, noise_slope
    room, middle = b - a - NARROW, 0.5 * (a + b)
    as_point = 0.5 * middle * middle + LOG_ROOT_2_PI - log(positive(b - a, np.maximum(b - a, TINY), 1.0))
    return (
        positive(room, loss, as_point),
        positive(room, slope, middle),
        positive(room, curvature, 1.0),
        positive(room, noise_slope, middle * middle - 1.0),
    )


@inline
def _on_our_scale(value: float, link: Link) -> float:
    return min(max((value - link.centre) / link.unit, -FURTHEST_VALUE), FURTHEST_VALUE)


@routine
def fill_edges(block: Block, start: int, n: int, link: Link, work: Array) -> None:
    """Fill in the edges, weights and inverse noise of n entries. The padding gets no weight."""
    low, high, weight = work[LOW], work[HIGH], work[WEIGHT]
    for e in range(0, n, simd_width(work)):
        store(work, (WEIGHT, e), zeros(work) + 1.0)
        store(work, (INVERSE_NOISE, e), zeros(work) + link.inverse_noise)
    if len(block.levels):
        for e in range(n):
            level = read(block.levels, start + e)
            low[e], high[e] = link.lower[level], link.upper[level]
    elif len(block.intervals):
        for e in range(n):
            ends = block.intervals[start + e]
            low[e], high[e] = _on_our_scale(ends.real, link), _on_our_scale(ends.imag, link)
    else:
        for e in range(n):
            low[e] = high[e] = _on_our_scale(read(block.values, start + e), link)
    if len(block.weights):
        for e in range(n):
            weight[e] = read(block.weights, start + e)
    store(work, (WEIGHT, n), zeros(work))
    store(work, (LOW, n), zeros(work))
    store(work, (HIGH, n), zeros(work) + 1.0)


@inline
def apply_scales(work: Array, picks: Array, scale: float, scales: Array) -> None:
    """Multiply the entries' inverse noise by their row's and columns' scales, if there are any."""
    if len(scales):
        for e in range(len(picks)):
            work[INVERSE_NOISE, e] *= scale * scales[picks[e]]


@inline
def line_total(work: Array, line: int, n: int) -> float:
    sums = zeros(work)
    for e in range(0, n, simd_width(work)):
        sums += load(work, (line, e))
    return total(sums)


@inline
def distances(work: Array, e: int) -> tuple[Vector, Vector]:
    """From the scores to their edges, in units of the noise."""
    score, inverse_noise = load(work, (SCORE, e)), load(work, (INVERSE_NOISE, e))
    return (load(work, (LOW, e)) - score) * inverse_noise, (load(work, (HIGH, e)) - score) * inverse_noise


@inline
def _differentiate(kind: int, work: Array, n: int) -> float:
    losses = zeros(work)
    for e in range(0, n, simd_width(work)):
        a, b = distances(work, e)
        loss, slope, curvature, noise_slope = terms(kind, a, b)
        weight, inverse_noise = load(work, (WEIGHT, e)), load(work, (INVERSE_NOISE, e))
        store(work, (SLOPE, e), weight * inverse_noise * slope)
        store(work, (CURVATURE, e), weight * inverse_noise * inverse_noise * curvature)
        store(work, (NOISE_SLOPE, e), weight * noise_slope)
        losses += weight * loss
    return total(losses)


@inline
def _discount_outliers(freedom: float, work: Array, n: int) -> None:
    """Student's noise is normal with a random precision, whose mean at a distance a is (ν + 1) / (ν + w a²).

    So a weight w narrows the noise. As a power of the density, a small one would leave that with no finite total.
    """
    for e in range(0, n, simd_width(work)):
        a, _ = distances(work, e)
        precision = (freedom + 1.0) / (freedom + load(work, (WEIGHT, e)) * a * a)
        store(work, (SLOPE, e), precision * load(work, (SLOPE, e)))
        store(work, (CURVATURE, e), precision * load(work, (CURVATURE, e)))
        store(work, (NOISE_SLOPE, e), load(work, (WEIGHT, e)) * (precision * a * a - 1.0))


@inline
def evidence(link: Link, work: Array, n: int) -> float:
    """What n entries count for, when the size of their noise is learned.

    A weight narrows the noise of a real value, which remains one observation. A level counts as so many.
    """
    return n if link.kind == GAUSSIAN else line_total(work, WEIGHT, n)


@routine
def differentiate(link: Link, work: Array, n: int) -> None:
    """Fill in the slopes, curvatures and noise slopes of n entries."""
    _differentiate(link.kind, work, n)  # The compiler drops the logarithms along with the unused loss.
    if link.freedom < np.inf:
        _discount_outliers(link.freedom, work, n)


@routine
def measure(kind: int, work: Array, n: int) -> float:
    """As `differentiate`, but never for Student's noise; and return the summed loss."""
    return _differentiate(kind, work, n)


@inline
def _fill(block: Block, link: Link, scores: Array, inverse_noise: Array, start: int, size: int, work: Array) -> int:
    """Put up to `size` entries whose scores are known into the workspace, and return how many."""
    n = min(size, len(scores) - start)
    fill_edges(block, start, n, link, work)
    for e in range(n):
        work[SCORE, e] = read(scores, start + e)
    if len(inverse_noise):
        for e in range(n):
            work[INVERSE_NOISE, e] = read(inverse_noise, start + e)
    store(work, (SCORE, n), zeros(work))
    return n


@kernel
def _threshold_sums(block: Block, link: Link, scores: Array, inverse_noise: Array, work: Array, sums: Array) -> float:
    loss, size = 0.0, work.shape[1] - 16
    for start in range(0, len(scores), size):
        n = _fill(block, link, scores, inverse_noise, start, size, work)
        if link.kind in (GAUSSIAN, INTERVAL):
            loss += measure(link.kind, work, n)
            continue
        for e in range(0, n, simd_width(work)):
            a, b = distances(work, e)
            losses, pa, pb, ca, cb = edge_terms(link.kind, a, b)
            weight, k = load(work, (WEIGHT, e)), load(work, (INVERSE_NOISE, e))
            loss += total(weight * losses)
            slope, curvature = weight * k, weight * k * k
            store(work, (0, e), slope * pa)  # The first five lines are spent, and take the terms for each edge.
            store(work, (1, e), -slope * pb)
            store(work, (2, e), curvature * (pa * pa + ca))
            store(work, (3, e), curvature * (pb * pb - cb))
            store(work, (4, e), -curvature * pa * pb)
        for e in range(n):
            for line in range(5):
                sums[block.levels[start + e], line] += work[line, e]
    return loss


class ThresholdTerms(NamedTuple):
    """The loss, with its gradient (K − 1,) and Hessian in the thresholds. They add up over blocks."""

    loss: float
    gradient: Array
    hessian: Array


def threshold_terms(block: Block, link: Link, scores: Array, inverse_noise: Array | None = None) -> ThresholdTerms:
    """The terms of a block's entries, given each one's score and, optionally, inverse noise."""
    sums, work = np.zeros((max(len(link.lower), 1), 5)), workspace(512, scores.dtype)
    loss = _threshold_sums(block, link, scores, scores[:0] if inverse_noise is None else inverse_noise, work, sums)
    low, high, low_low, high_high, low_high = sums.T
    coupling = np.diag(low_high[1:-1], 1)[: len(low) - 1, : len(low) - 1]
    return ThresholdTerms(loss, low[1:] + high[:-1], np.diag(low_low[1:] + high_high[:-1]) + coupling + coupling.T)


class NoiseTerms(NamedTuple):
    """Weighted sums over some intervals, in units of their noise. They add up over blocks."""

    loss: float
    slope: float  # Of the log-likelihood, in the log of the noise.
    information: float  # The sum of those slopes' squares.
    curvature: float  # In the scores. An exact value has 1, and an interval less.


@kernel
def _noise_sums(block: Block, link: Link, scores: Array, inverse_noise: Array, work: Array, sums: Array) -> None:
    size = work.shape[1] - 16
    for start in range(0, len(scores), size):
        n = _fill(block, link, scores, inverse_noise, start, size, work)
        for e in range(0, n, simd_width(work)):
            a, b = distances(work, e)
            loss, _, curvature, noise_slope = terms(INTERVAL, a, b)
            loss -= positive(b - a, 0.0, log(load(work, (INVERSE_NOISE, e))))  # An exact value has a density.
            weight = load(work, (WEIGHT, e))
            sums[0] += total(weight * loss)
            sums[1] += total(weight * noise_slope)
            sums[2] += total(weight * noise_slope * noise_slope)
            sums[3] += total(weight * curvature)


def noise_terms(block: Block, link: Link, scores: Array, inverse_noise: Array) -> NoiseTerms:
    sums = np.zeros(len(NoiseTerms._fields))
    _noise_sums(block, link, scores, inverse_noise, workspace(512, scores.dtype), sums)
    return NoiseTerms(*sums.tolist())


@inline
def _lower_tail(kind: int, z: Vector) -> Vector:
    """F(−|z|)."""
    if kind == PROBIT:
        return exp(-0.5 * z * z) * mills(abs(z)) * (1 / ROOT_2_PI)
    odds = exp(-abs(z))
    return odds / (1.0 + odds)


@kernel
def _probabilities(link: Link, lines: Array, out: Array) -> None:
    for e in range(0, lines.shape[1], simd_width(lines)):
        score, inverse_noise = load(lines, (0, e)), load(lines, (1, e))
        a, tail_a = zeros(lines) - 1.0, zeros(lines)
        for level in range(len(out)):
            b = (link.upper[level] - score) * inverse_noise
            tail_b = _lower_tail(link.kind, b)
            mass = positive(a, tail_a - tail_b, positive(b, 1.0 - tail_a - tail_b, tail_b - tail_a))
            store(out, (level, e), np.maximum(mass, TINY))
            a, tail_a = b, tail_b


@kernel
def _expectation(link: Link, lines: Array, steps: Array) -> None:
    for e in range(0, lines.shape[1], simd_width(lines)):
        score, inverse_noise, above = load(lines, (0, e)), load(lines, (1, e)), zeros(lines)
        for level in range(len(steps)):
            z = (link.upper[level] - score) * inverse_noise
            tail = _lower_tail(link.kind, z)
            above += steps[level] * positive(z, tail, 1.0 - tail)
        store(lines, (0, e), above)


def _lines(scores: Array, inverse_noise: Array, dtype: DTypeLike) -> Array:
    lines = aligned(2, len(scores), dtype)
    lines[0, : len(scores)], lines[1, : len(scores)] = scores, inverse_noise
    return lines


def probabilities(link: Link, scores: Array, inverse_noise: Array) -> Array:
    """(n, K), in float64 so that each line sums to one."""
    out = aligned(len(link.upper), len(scores), np.float64)
    _probabilities(link, _lines(scores, inverse_noise, np.float64), out)
    return out[:, : len(scores)].T


def expectation(link: Link, scores: Array, inverse_noise: Array, numbers: Array) -> Array:
    """``probabilities(…) @ numbers``, in the scores' precision and without the matrix."""
    lines, span = _lines(scores, inverse_noise, scores.dtype), numbers[-1] - numbers[0]
    _expectation(link, lines, np.diff(numbers) / span)
    return numbers[0] + span * np.minimum(lines[0, : len(scores)], 1.0, dtype=float)


@kernel
def _slopes(block: Block, link: Link, scores: Array, inverse_noise: Array, work: Array, out: Array) -> None:
    size = work.shape[1] - 16
    for start in range(0, len(scores), size):
        n = _fill(block, link, scores, inverse_noise, start, size, work)
        differentiate(link, work, n)
        for e in range(n):
            out[0, start + e], out[1, start + e] = work[SLOPE, e], work[CURVATURE, e]


def slopes(block: Block, link: Link, scores: Array, inverse_noise: Array | None = None) -> tuple[Array, Array]:
    """The slope and curvature of each entry's log-likelihood, given its score and, optionally, inverse noise."""
    out = np.empty((2, len(scores)), scores.dtype)
    inverse_noise = scores[:0] if inverse_noise is None else inverse_noise
    _slopes(block, link, scores, inverse_noise, workspace(512, scores.dtype), out)
    return out[0], out[1]
