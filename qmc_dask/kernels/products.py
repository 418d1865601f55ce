"""Products with a block as a sparse matrix, and entries of a factored matrix."""

from typing import Any

import numpy as np

from .block import Block
from .jit import inline, kernel
from .rows import dot, gather, scatter
from .vectors import Array, Width, aligned, load, load_like, pad, simd_width, store, total, wide_zeros, width_of, zeros


def multiply(block: Block, entries: Array | None, right: Array) -> Array:
    """B @ right, where B has the block's pattern and these entries, or else ones."""
    out = aligned(block.height, right.shape[1], right.dtype)
    _multiply(block.starts, block.columns, *_or_ones(block, entries, right), right, out, _strip(out))
    return out


def multiply_transposed(block: Block, entries: Array | None, left: Array, width: int) -> Array:
    """Bᵀ @ left, for a matrix with `width` columns."""
    out = aligned(width, left.shape[1], left.dtype)
    _multiply_transposed(block.starts, block.columns, *_or_ones(block, entries, left), left, out, _strip(out))
    return out


def normal(block: Block, entries: Array, right: Array) -> Array:
    """Bᵀ B @ right, padded and in the entries' precision."""
    return multiply_transposed(block, entries, multiply(block, entries, pad(right, entries.dtype)), len(right))


def scores(left: Array, right: Array, rows: Array, columns: Array) -> Array:
    """The entries of left @ rightᵀ at (rows, columns)."""
    out = np.empty(len(rows), left.dtype)
    _scores(left, right, rows, columns, out)
    return out


def score_moments(left: Any, right: Any, rows: Array, columns: Array) -> tuple[Array, Array]:
    """The mean and variance of those entries, for independent factors. Each side has `means` and `variances`."""
    means, linear, product = score_parts(left, right, rows, columns)
    return means, np.add(linear, product, out=linear)


def score_parts(left: Any, right: Any, rows: Array, columns: Array) -> Array:
    """(3, entries): the mean, and the variance in two parts. The second is Σ s t, which no mean has a part in."""
    out = np.empty((3, len(rows)), left.means.dtype)
    _score_parts(left.means, left.variances, right.means, right.variances, rows, columns, out)
    return out


def _or_ones(block: Block, entries: Array | None, like: Array) -> tuple[Array, Array]:
    """The entries, and where each row's begin. All rows can share their ones."""
    if entries is None:
        return np.ones(block.longest, like.dtype), np.zeros_like(block.starts)
    return entries, block.starts


def _strip(matrix: Array) -> Width:
    """The width that is worked on at a time. With only two, there is little to compile."""
    return (0,) if len(width_of(matrix)) % 2 else (0, 0)


@kernel
def _multiply(
    starts: Array, columns: Array, entries: Array, firsts: Array, right: Array, out: Array, strip: Width
) -> None:
    zero = wide_zeros(out, strip)
    for i in range(len(out)):
        for k in range(0, out.shape[1], simd_width(zero)):
            store(out, (i, k), gather(right, columns[starts[i] : starts[i + 1]], entries[firsts[i] :], zero, k))


@kernel
def _multiply_transposed(
    starts: Array, columns: Array, entries: Array, firsts: Array, left: Array, out: Array, strip: Width
) -> None:
    zero = wide_zeros(out, strip)
    for i in range(len(left)):
        for k in range(0, out.shape[1], simd_width(zero)):
            scatter(out, columns[starts[i] : starts[i + 1]], entries[firsts[i] :], load_like(left, (i, k), zero), k)


@kernel
def _scores(left: Array, right: Array, rows: Array, columns: Array, out: Array) -> None:
    for e in range(len(out)):
        out[e] = dot(left[rows[e]], right[columns[e]])


@inline
def _moments(u: Array, s: Array, v: Array, t: Array) -> tuple[float, float, float]:
    mean = linear = product = zeros(u)
    for k in range(0, len(u), simd_width(u)):
        a, b = load(u, k), load(v, k)
        mean += a * b
        linear += a * a * load(t, k) + load(s, k) * b * b
        product += load(s, k) * load(t, k)
    return total(mean), total(linear), total(product)


@kernel
def _score_parts(u: Array, s: Array, v: Array, t: Array, rows: Array, columns: Array, out: Array) -> None:
    for e in range(len(rows)):
        i, j = rows[e], columns[e]
        out[0, e], out[1, e], out[2, e] = _moments(u[i], s[i], v[j], t[j])
