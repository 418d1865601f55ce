"""The linear algebra of one row, from which every pass is built.

`picks` names lines of a padded matrix; usually they are the columns that a row has observed. A `Vector` here is as wide
as such a line, and `like` is any one of that width.
"""

import math

from .jit import inline, routine
from .vectors import (
    Array,
    Vector,
    aligned,
    load,
    load_like,
    prefetch,
    read,
    simd_width,
    store,
    store_totals,
    total,
    zeros,
)


@inline
def dot(x: Array, y: Array) -> float:
    sums = zeros(x)
    for k in range(0, len(x), simd_width(x)):
        sums += load(x, k) * load(y, k)
    return total(sums)


@inline
def axpy(out: Array, scale: float, x: Array) -> None:
    """out += scale · x."""
    for k in range(0, len(out), simd_width(out)):
        store(out, k, load(out, k) + scale * load(x, k))


@inline
def fetch(matrix: Array, j: int, like: Vector) -> None:
    """Start to bring a line into the cache."""
    for k in range(0, simd_width(like), simd_width(matrix)):
        prefetch(matrix, (j, k))


@inline
def _four_dots(out: Array, e: int, matrix: Array, p: int, q: int, r: int, s: int, x: Vector) -> None:
    a, b = x * load_like(matrix, p, x), x * load_like(matrix, q, x)
    store_totals(out, e, (a, b, x * load_like(matrix, r, x), x * load_like(matrix, s, x)))


@inline
def dots(out: Array, matrix: Array, picks: Array, x: Vector) -> None:
    """out[e] = matrix[picks[e]] · x, and zeros for a vector's length after the last."""
    last = len(picks) - 1
    for e in range(0, len(picks), 4):
        q, r, s = read(picks, min(e + 1, last)), read(picks, min(e + 2, last)), read(picks, min(e + 3, last))
        _four_dots(out, e, matrix, read(picks, e), q, r, s, x)
    store(out, len(picks), zeros(out))


@inline
def transform(out: Array, matrix: Array, x: Vector) -> None:
    """out = matrix @ x, for a small matrix. Up to three more numbers are written."""
    last = len(matrix) - 1
    for d in range(0, len(matrix), 4):
        _four_dots(out, d, matrix, d, min(d + 1, last), min(d + 2, last), min(d + 3, last), x)


@inline
def gather(matrix: Array, picks: Array, scales: Array, start: Vector, lane: int = 0) -> Vector:
    """start + Σ scales[e] · matrix[picks[e], lane:]."""
    n, even, odd = len(picks), start, zeros(start)
    for e in range(0, n - 1, 2):
        even += read(scales, e) * load_like(matrix, (read(picks, e), lane), start)
        odd += read(scales, e + 1) * load_like(matrix, (read(picks, e + 1), lane), start)
    if n % 2:
        even += read(scales, n - 1) * load_like(matrix, (read(picks, n - 1), lane), start)
    return even + odd


@inline
def scatter(matrix: Array, picks: Array, scales: Array, x: Vector, lane: int = 0) -> None:
    """matrix[picks[e], lane:] += scales[e] · x."""
    for e in range(len(picks)):
        at = (read(picks, e), lane)
        store(matrix, at, load_like(matrix, at, x) + read(scales, e) * x)


@inline
def combine(scales: Array, matrix: Array, like: Vector) -> Vector:
    """scales @ matrix, for a small matrix."""
    n, even, odd = len(matrix), zeros(like), zeros(like)
    for d in range(0, n - 1, 2):
        even += read(scales, d) * load_like(matrix, d, like)
        odd += read(scales, d + 1) * load_like(matrix, d + 1, like)
    if n % 2:
        even += read(scales, n - 1) * load_like(matrix, n - 1, like)
    return even + odd


@inline
def times(x: Vector, matrix: Array, spare: Array) -> Vector:
    """x @ matrix, by way of a spare line."""
    store(spare, 0, x)
    return combine(spare, matrix, x)


def in_room_for_gram(matrix: Array) -> Array:
    """A copy of a padded matrix with more lines, as `gram` works on four at a time."""
    room = aligned(-(-len(matrix) // 4) * 4, matrix.shape[1], matrix.dtype)
    room[: len(matrix)] = matrix
    return room


@routine
def gram(out: Array, start: Array, matrix: Array, picks: Array, scales: Array) -> None:
    """out = start + Σ scales[e] · v vᵀ over the picked lines v, on and above the diagonal.

    `out` and `start` are as from `in_room_for_gram`. Tiles of four vectors stay in registers.
    """
    for first in range(0, max(len(picks), 1), 128):  # These lines stay in the fastest cache for all the tiles.
        so_far = out if first else start
        for d in range(0, len(out), 4):
            for k in range(d - d % simd_width(out), out.shape[1], simd_width(out)):
                a, b = load(so_far, (d, k)), load(so_far, (d + 1, k))
                c, z = load(so_far, (d + 2, k)), load(so_far, (d + 3, k))
                for e in range(first, min(first + 128, len(picks))):
                    v = matrix[read(picks, e)]
                    part = read(scales, e) * load(v, k)
                    a += read(v, d) * part
                    b += read(v, d + 1) * part
                    c += read(v, d + 2) * part
                    z += read(v, d + 3) * part
                store(out, (d, k), a)
                store(out, (d + 1, k), b)
                store(out, (d + 2, k), c)
                store(out, (d + 3, k), z)


@inline
def whiten(root: Array, matrix: Array, floor: float, like: Vector) -> None:
    """Set `root` so that rootᵀ root is the inverse of a positive definite matrix, given its upper triangle.

    This is Cholesky elimination applied to the identity. It destroys `matrix`. No pivot falls below
    `floor`, a known bound on the eigenvalues, whatever the rounding.
    """
    for d in range(len(root)):
        own, of_root = load_like(matrix, d, like), zeros(like)
        for above in range(d):
            factor = read(matrix[above], d)
            own -= factor * load_like(matrix, above, like)
            of_root -= factor * load_like(root, above, like)
        store(matrix, d, own)
        scale = 1.0 / math.sqrt(max(read(matrix[d], d), floor))
        store(matrix, d, scale * own)
        store(root, d, scale * of_root)
        root[d, d] = scale
