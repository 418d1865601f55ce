"""Work over all entries of a factored matrix, a tile at a time: its largest, its barrier, each row's best."""

import itertools
from typing import NamedTuple

import numpy as np

from .jit import inline, kernel, routine
from .rows import dot
from .special import log
from .vectors import Array, aligned, any_above, load, padded, simd_width, store, total, zeros

TILE_HEIGHT, TILE_WIDTH = 96, 512  # A tile of float64 stays within the second-level cache.
PANELS = 96  # As do so many panels.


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


@inline
def _sink(scores: Array, columns: Array, score: float, column: int) -> None:
    """Replace the root of a heap whose root is its worst entry. Of equal scores, the later column is worse."""
    at = 0
    while 2 * at + 1 < len(scores):
        child = 2 * at + 1
        other = min(child + 1, len(scores) - 1)
        if scores[other] < scores[child] or (scores[other] == scores[child] and columns[other] > columns[child]):
            child = other
        if scores[child] > score or (scores[child] == score and columns[child] < column):
            break
        scores[at], columns[at], at = scores[child], columns[child], child
    scores[at], columns[at] = score, column


def panels(right: Array, used: int) -> Array:
    """The first `used` lanes of a side, transposed a vector at a time: (len(right) / lanes, used, lanes)."""
    step = padded(1, right.dtype)
    count = -(-len(right) // step)
    out = aligned(count * used, step, right.dtype).reshape(count, used, step)
    out[...] = np.pad(right[:, :used], ((0, -len(right) % step), (0, 0))).reshape(count, step, used).transpose(0, 2, 1)
    return out


@routine
def _offer(line: Array, first: int, hidden: Array, scores: Array, columns: Array) -> None:
    for e in range(len(line)):
        j = first + e
        if line[e] > scores[0] and not hidden[j >> 3] >> (j & 7) & 1:
            _sink(scores, columns, line[e], j)


@kernel
def keep_best(left: Array, right: Array, hidden: Array, scores: Array, columns: Array, line: Array) -> None:
    """Offer every entry of the product with `panels` to its row's heap. Bits in `hidden` rule entries out.

    Four rows meet one panel in registers, so that a score is stored only if it could enter a heap.
    """
    last, step = len(left) - 1, simd_width(left)
    for first in range(0, len(right), PANELS):
        for i in range(0, len(left), 4):
            rows = (i, min(i + 1, last), min(i + 2, last), min(i + 3, last))
            p, q, r, s = left[rows[0]], left[rows[1]], left[rows[2]], left[rows[3]]
            for k in range(first, min(first + PANELS, len(right))):
                a = b = c = z = zeros(left)
                for d in range(right.shape[1]):
                    part = load(right, (k, d, 0))
                    a += p[d] * part
                    b += q[d] * part
                    c += r[d] * part
                    z += s[d] * part
                above = np.maximum(a - scores[rows[0], 0], b - scores[rows[1], 0])
                if any_above(np.maximum(above, np.maximum(c - scores[rows[2], 0], z - scores[rows[3], 0])), 0.0):
                    store(line, (0, 0), a)
                    store(line, (1, 0), b)
                    store(line, (2, 0), c)
                    store(line, (3, 0), z)
                    for row in range(i, min(i + 4, len(left))):
                        if any_above(load(line, (row - i, 0)), scores[row, 0]):
                            _offer(line[row - i], k * step, hidden[row], scores[row], columns[row])


@kernel
def sort_heaps(scores: Array, columns: Array) -> None:
    """Best first."""
    for i in range(len(scores)):
        for last in range(scores.shape[1] - 1, 0, -1):
            score, column = scores[i, last], columns[i, last]
            scores[i, last], columns[i, last] = scores[i, 0], columns[i, 0]
            _sink(scores[i, :last], columns[i, :last], score, column)


@kernel
def hide(hidden: Array, rows: Array, starts: Array, columns: Array, places: Array) -> None:
    """Set the bits of what each of a block's `rows` has seen. Negative rows and places are passed over."""
    for i in range(len(rows)):
        row = rows[i]
        if 0 <= row < len(starts) - 1:
            for e in range(starts[row], starts[row + 1]):
                j = places[columns[e]]
                if j >= 0:
                    hidden[i, j >> 3] |= 1 << (j & 7)
