"""Work over all entries of a factored matrix, a tile at a time: its largest, and its barrier."""

import itertools
from typing import NamedTuple

import numpy as np

from .jit import kernel
from .rows import dot
from .special import log
from .vectors import Array, aligned, any_above, load, simd_width, store, total, zeros

TILE_HEIGHT, TILE_WIDTH = 96, 512  # A tile of float64 stays within the second-level cache.


def largest_entry(left: Array, right: Array, known: float = 0.0) -> float:
    """max(known, ‖left @ rightᵀ‖∞), exactly. Sorting by norm lets Cauchy–Schwarz rule out most pairs."""
    return _largest_entry(left, *_by_norm(left), right, *_by_norm(right), float(known))


def _by_norm(side: Array) -> tuple[Array, Array]:
    norms = np.sqrt(np.einsum("ij,ij->i", side, side))
    order = np.argsort(-norms)
    return order, norms[order]


@kernel
def _largest_entry(
    u: Array, rows: Array, row_norms: Array, v: Array, columns: Array, norms: Array, best: float
) -> float:
    for a in range(len(rows)):
        for b in range(len(columns)):
            if row_norms[a] * norms[b] * (1 + 1e-12) <= best:
                break
            best = max(best, abs(dot(u[rows[a]], v[columns[b]])))
    return best


class Barrier(NamedTuple):
    value: float  # Infinite if any |x| ≥ 1.
    row_gradient: Array
    column_gradient: Array
    row_squares: Array  # Each row's sum of squared slopes, which tells how near the bound it is.
    column_squares: Array


def barrier(left: Array, right: Array) -> Barrier:
    """−Σ log(1 − x²) over the entries x of left @ rightᵀ."""
    rank, size = left.shape[1], len(right)
    right = np.vstack([right, np.zeros((-size % 16, rank))])
    own, other = np.zeros_like(left), np.zeros_like(right)
    own_squares, squares = np.zeros(len(left)), np.zeros(len(right))
    value, buffer = 0.0, aligned(1, min(TILE_HEIGHT, len(left)) * min(TILE_WIDTH, len(right)), float)[0]
    for i, j in itertools.product(range(0, len(left), TILE_HEIGHT), range(0, size, TILE_WIDTH)):
        rows, columns = slice(i, i + TILE_HEIGHT), slice(j, j + TILE_WIDTH)
        u, v = left[rows], right[columns]
        tile = np.matmul(u, v.T, out=buffer[: len(u) * len(v)].reshape(len(u), len(v)))
        value += _barrier(tile, own_squares[rows], squares[columns])
        if value == np.inf:
            break
        own[rows] += tile @ v
        other[columns] += tile.T @ u
    return Barrier(value, own, other[:size], own_squares, squares[:size])


@kernel
def _barrier(tile: Array, row_squares: Array, column_squares: Array) -> float:
    """Replace scores by the barrier's slopes. Logarithms and divisions are slow, so entries share them."""
    step, logs, least = simd_width(tile), zeros(tile), zeros(tile) + 1.0
    for i in range(len(tile)):
        squares = zeros(tile)
        for first in range(0, tile.shape[1], 16 * step):
            product = zeros(tile) + 1.0
            for e in range(first, min(first + 16 * step, tile.shape[1]), 2 * step):
                x, y = load(tile, (i, e)), load(tile, (i, e + step))
                p, q = 1.0 - x * x, 1.0 - y * y
                product, least, inverse = product * (p * q), np.minimum(least, np.minimum(p, q)), 2.0 / (p * q)
                x, y = x * q * inverse, y * p * inverse
                store(tile, (i, e), x)
                store(tile, (i, e + step), y)
                store(column_squares, e, load(column_squares, e) + x * x)
                store(column_squares, e + step, load(column_squares, e + step) + y * y)
                squares += x * x + y * y
            logs += log(product)
        row_squares[i] += total(squares)
    return np.inf if any_above(-least, -1e-15) else -total(logs)
