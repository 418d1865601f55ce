"""The linear algebra of one row, from which every pass is built.

`picks` names rows of a padded matrix; usually they are the columns that a row has observed.
"""

from numpy.typing import DTypeLike

from .jit import inline, routine
from .vectors import Array, aligned, load, read, simd_width, store, store_totals, total, zeros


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
def assign(out: Array, scale: float, x: Array) -> None:
    """out = scale · x."""
    for k in range(0, len(out), simd_width(out)):
        store(out, k, scale * load(x, k))


@inline
def _four_dots(out: Array, e: int, matrix: Array, picks: tuple[int, int, int, int], x: Array) -> None:
    (p, q, r, s), part = picks, load(x, 0)
    a, b = part * load(matrix, (p, 0)), part * load(matrix, (q, 0))
    c, d = part * load(matrix, (r, 0)), part * load(matrix, (s, 0))
    k = simd_width(x)
    while k < len(x):
        part = load(x, k)
        a += part * load(matrix, (p, k))
        b += part * load(matrix, (q, k))
        c += part * load(matrix, (r, k))
        d += part * load(matrix, (s, k))
        k += simd_width(x)
    store_totals(out, e, (a, b, c, d))


@inline
def dots(out: Array, matrix: Array, picks: Array, x: Array) -> None:
    """out[e] = matrix[picks[e]] · x, and zeros for a vector's length after the last."""
    n = len(picks)
    for e in range(0, n - 3, 4):
        _four_dots(out, e, matrix, (read(picks, e), read(picks, e + 1), read(picks, e + 2), read(picks, e + 3)), x)
    if n % 4:
        e = n - n % 4
        _four_dots(out, e, matrix, (picks[e], picks[min(e + 1, n - 1)], picks[n - 1], picks[n - 1]), x)
    store(out, n, zeros(x))


@inline
def gather(out: Array, matrix: Array, picks: Array, scales: Array) -> None:
    """out += Σ scales[e] · matrix[picks[e]]."""
    n = len(picks)
    for k in range(0, len(out), simd_width(out)):
        even, odd = load(out, k), zeros(out)
        for e in range(0, n - 1, 2):
            even += read(scales, e) * load(matrix, (read(picks, e), k))
            odd += read(scales, e + 1) * load(matrix, (read(picks, e + 1), k))
        if n % 2:
            even += scales[n - 1] * load(matrix, (picks[n - 1], k))
        store(out, k, even + odd)


@inline
def scatter(matrix: Array, picks: Array, scales: Array, x: Array) -> None:
    """matrix[picks[e]] += scales[e] · x."""
    for k in range(0, len(x), simd_width(x)):
        part = load(x, k)
        for e in range(len(picks)):
            at = (picks[e], k)
            store(matrix, at, load(matrix, at) + scales[e] * part)


@inline
def combine(out: Array, matrix: Array, scales: Array) -> None:
    """out = scales @ matrix, for a small matrix."""
    for k in range(0, len(out), simd_width(out)):
        sums = zeros(out)
        for d in range(len(matrix)):
            sums += scales[d] * load(matrix, (d, k))
        store(out, k, sums)


def room_for_gram(size: int, dtype: DTypeLike) -> Array:
    """`gram` works on four lines at a time."""
    return aligned(-(-size // 4) * 4, size, dtype)


@routine
def gram(out: Array, matrix: Array, picks: Array, scales: Array) -> None:
    """out += Σ scales[e] · v vᵀ over the picked rows v, on and above the diagonal.

    `out` comes from `room_for_gram`. Tiles of four vectors stay in registers.
    """
    for first in range(0, len(picks), 128):  # These rows stay in the fastest cache for all the tiles.
        for d in range(0, len(out), 4):
            for k in range(d - d % simd_width(out), out.shape[1], simd_width(out)):
                a, b, c, z = (load(out, (d, k)), load(out, (d + 1, k)), load(out, (d + 2, k)), load(out, (d + 3, k)))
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


@routine
def whiten(root: Array, matrix: Array, floor: float) -> None:
    """Set `root` so that rootᵀ root is the inverse of a positive definite matrix, given its upper triangle.

    This is Cholesky elimination applied to the identity. It destroys `matrix`. No pivot falls below
    `floor`, a known bound on the eigenvalues, whatever the rounding.
    """
    size, step = len(root), simd_width(root)
    for d in range(size):
        for k in range(0, root.shape[1], step):
            store(root, (d, k), zeros(root))
        root[d, d] = 1.0
    for d in range(size):
        inverse = 1.0 / max(matrix[d, d], floor)
        for below in range(d + 1, size):
            factor = matrix[d, below] * inverse
            for k in range(below - below % step, matrix.shape[1], step):
                store(matrix, (below, k), load(matrix, (below, k)) - factor * load(matrix, (d, k)))
            for k in range(0, d + 1, step):
                store(root, (below, k), load(root, (below, k)) - factor * load(root, (d, k)))
        assign(root[d], inverse**0.5, root[d])


@inline
def transform(out: Array, matrix: Array, x: Array) -> None:
    """out = matrix @ x, for a small matrix."""
    last = len(matrix) - 1
    for d in range(0, len(matrix), 4):
        _four_dots(out, d, matrix, (d, min(d + 1, last), min(d + 2, last), min(d + 3, last)), x)
    for d in range(len(matrix), (len(matrix) + 3) & ~3):
        out[d] = 0
