"""Counter-based random numbers: a replayed task, or another split into tasks, draws the same ones."""

import math

import numpy as np

from .jit import inline, kernel
from .special import log, quantile
from .vectors import Array, Vector, aligned, load, positive, simd_width, store


def derive(*path: int) -> int:
    """A seed for the kernels that is particular to, say, ``(seed, iteration, purpose)``."""
    return int(np.random.SeedSequence(path).generate_state(1, np.uint64)[0] >> np.uint64(1))


def normals(seed: int, first: int, height: int, width: int) -> Array:
    """Rows ``first:first + height`` of an endless matrix of standard normal numbers."""
    out = aligned(height, width, np.float32)
    _normals(seed, first, out)
    return out[:, :width]


def uniforms(seed: int, first: int, size: int) -> Array:
    """Items ``first:first + size`` of an endless sequence."""
    out = np.empty(size, np.float32)
    _uniforms(seed, first, out)
    return out


def choose(counts: Array, weights: Array, seed: int) -> Array:
    """For each count, that many distinct columns, drawn one by one in proportion to their weights."""
    out, ends = np.empty(counts.sum(), np.uint32), np.cumsum(weights, dtype=float)
    if len(out):
        guide = np.searchsorted(ends, np.linspace(0, ends[-1], 4 * len(ends), endpoint=False), "right")
        _choose(counts, ends, guide, seed, np.full(len(ends), -1), out)
    return out


@inline
def stream(seed: int, index: int) -> int:
    """The `index`-th output of Steele, Lea and Flood's SplitMix generator."""
    x = np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(x ^ (x >> np.uint64(31)))  # type: ignore[return-value]


@inline
def uniform(key: int, index: int) -> np.float32:
    """Strictly between 0 and 1, also in float32."""
    return (np.float32(stream(key, index) & (2**23 - 1)) + np.float32(0.5)) * np.float32(2.0**-23)


@inline
def normal(u: Vector) -> Vector:
    """Standard normal numbers from uniform ones."""
    z = quantile(log(np.minimum(u, 1.0 - u)))
    return positive(u - 0.5, -z, z)


@inline
def fill_normal(key: int, out: Array) -> None:
    for k in range(len(out)):
        out[k] = uniform(key, k)
    for k in range(0, len(out), simd_width(out)):
        store(out, k, normal(load(out, k)))


@inline
def gamma(key: int, shape: float) -> float:
    """A Gamma(shape, 1) number for shape ≥ 1, by Marsaglia and Tsang's method."""
    d = shape - 1 / 3
    for k in range(0, 300, 3):
        x = math.sqrt(-2 * math.log(uniform(key, k))) * math.cos(2 * math.pi * uniform(key, k + 1))
        v = (1 + x / math.sqrt(9 * d)) ** 3
        if v > 0 and math.log(uniform(key, k + 2)) < 0.5 * x * x + d * (1 - v + math.log(v)):
            return d * v
    return shape


@kernel
def _normals(seed: int, first: int, out: Array) -> None:
    for i in range(len(out)):
        fill_normal(stream(seed, first + i), out[i])


@kernel
def _uniforms(seed: int, first: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = uniform(seed, first + i)


@kernel
def _choose(counts: Array, ends: Array, guide: Array, seed: int, owner: Array, out: Array) -> None:
    filled = draws = 0
    for i in range(len(counts)):
        stop = filled + counts[i]
        while filled < stop:
            u, draws = (stream(seed, draws) & (2**52 - 1)) * 2.0**-52, draws + 1
            column = guide[int(u * len(guide))]
            while ends[column] <= u * ends[-1]:
                column += 1
            if owner[column] != i:
                owner[column], out[filled], filled = i, column, filled + 1
