"""Each row's best columns in a factored matrix, without forming it. A bit for each entry can rule it out."""

import math
from typing import NamedTuple

import numpy as np

from .assembly import lowest_bit
from .jit import inline, kernel, routine
from .rows import axpy
from .vectors import Array, Vector, aligned, any_above, load, padded, simd_width, store, zeros

RUN = 32  # Panels that stay in the cache while all rows meet them.
LEAST = 1e-12  # Of a score that is multiplied by a liking, which must then still decide between those that have none.


class Panels(NamedTuple):
    """Columns in order of falling norm, transposed a vector at a time."""

    values: Array  # (panels, lanes, columns in a vector)
    order: Array  # Which column is in each place. The padding counts on from the last.
    norms: Array  # Of each panel's first column, rounded up.
    liked: Array  # The same for the factors of any liking. Without one it has no lanes.

    @classmethod
    def of(cls, columns: Array, liked: Array | None = None) -> Panels:
        step, norms = padded(1, columns.dtype), _norms(columns)
        order = np.argsort(-norms, kind="stable")
        liked = columns[:, :0] if liked is None else liked
        return cls(
            values=_transposed(columns, order, columns.dtype),
            order=np.append(order, np.arange(len(order), len(order) + step)),
            norms=norms[order[::step]] * 1.001,
            liked=_transposed(liked, order, columns.dtype),
        )

    def best(self, rows: Array, n: int, hidden: Array, likers: Array | None = None) -> tuple[Array, Array]:
        """Each row's n highest scores and their columns, which are −1 past the last.

        With `likers`, a score is multiplied by ½ + x / (2 √(1 + x²)), where x is the entry of likers @ likedᵀ.
        """
        scores, columns = np.full((len(rows), n), -np.inf, rows.dtype), np.full((len(rows), n), -1)
        lines = np.empty((4, self.values.shape[2]), rows.dtype)
        _keep_best(rows, _norms(rows), rows if likers is None else likers, self, hidden, scores, columns, lines)
        _sort_heaps(scores, columns)
        return scores, columns


def packed(marks: Array) -> Array:
    """One row's bits, in whole words. Those past the last column are set."""
    return np.packbits(np.append(marks, np.ones(16 + -(len(marks) + 16) % 64, bool)), bitorder="little")


def no_bits(height: int, width: int) -> Array:
    """As many for each row as `packed` gives."""
    return np.zeros((height, -(-(width + 16) // 64) * 8), np.uint8)


def sum_marked(bits: Array, lines: Array) -> Array:
    """For each row, the sum of the padded lines whose bits are set."""
    out = aligned(len(bits), lines.shape[1], lines.dtype)
    _sum_marked(bits.view(np.uint64), lines, out)
    return out


@kernel
def mark(bits: Array, rows: Array, starts: Array, columns: Array, places: Array) -> None:
    """Set the bits of the entries of a block's `rows`. Negative rows and places are passed over."""
    for i in range(len(rows)):
        row = rows[i]
        if 0 <= row < len(starts) - 1:
            for e in range(starts[row], starts[row + 1]):
                j = places[columns[e]]
                if j >= 0:
                    bits[i, j >> 3] |= 1 << (j & 7)


def _norms(lines: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", lines, lines))


def _transposed(columns: Array, order: Array, dtype: np.dtype) -> Array:
    step, lanes = padded(1, dtype), columns.shape[1]
    count = -(-len(columns) // step)
    out = aligned(count * lanes, step, dtype).reshape(count, lanes, step)
    for place in range(step):
        out[: len(order[place::step]), :, place] = columns[order[place::step]]
    return out


@kernel
def _sum_marked(words: Array, lines: Array, out: Array) -> None:
    for i in range(len(words)):
        for k in range(words.shape[1]):
            word = words[i, k]
            while word:
                axpy(out[i], 1.0, lines[64 * k + np.int64(lowest_bit(word))])
                word &= word - np.uint64(1)


@kernel
def _keep_best(
    left: Array, norms: Array, likers: Array, right: Panels, hidden: Array, scores: Array, columns: Array, lines: Array
) -> None:
    """Offer the entries to their rows' heaps, but for those that Cauchy–Schwarz rules out.

    Four rows meet one panel in registers, so that a score is stored only if it could enter a heap. A liking is at
    most 1, so it is worked out only then too.
    """
    last, step, has_liking = len(left) - 1, simd_width(left), right.liked.shape[1] > 0
    for first in range(0, len(right.values), RUN):
        for i in range(0, len(left), 4):
            rows, is_open = (i, min(i + 1, last), min(i + 2, last), min(i + 3, last)), False
            for row in rows:
                is_open |= norms[row] * right.norms[first] + LEAST > scores[row, 0]
            for k in range(first, min(first + RUN, len(right.values)) if is_open else first):
                a, b, c, z = _products(left, rows, right.values, k)
                if has_liking:
                    a, b, c, z = np.maximum(a, LEAST), np.maximum(b, LEAST), np.maximum(c, LEAST), np.maximum(z, LEAST)
                    if not _could_enter(a, b, c, z, rows, scores):
                        continue
                    p, q, r, s = _products(likers, rows, right.liked, k)
                    a, b, c, z = a * _liking(p), b * _liking(q), c * _liking(r), z * _liking(s)
                if _could_enter(a, b, c, z, rows, scores):
                    store(lines, (0, 0), a)
                    store(lines, (1, 0), b)
                    store(lines, (2, 0), c)
                    store(lines, (3, 0), z)
                    for row in range(i, min(i + 4, len(left))):
                        if any_above(load(lines, (row - i, 0)), scores[row, 0]):
                            _offer(lines[row - i], right.order[k * step :], hidden[row], scores[row], columns[row])


@inline
def _products(left: Array, rows: tuple[int, ...], panels: Array, k: int) -> tuple[Vector, Vector, Vector, Vector]:
    p, q, r, s = left[rows[0]], left[rows[1]], left[rows[2]], left[rows[3]]
    a = b = c = z = zeros(left)
    for d in range(panels.shape[1]):
        part = load(panels, (k, d, 0))
        a += p[d] * part
        b += q[d] * part
        c += r[d] * part
        z += s[d] * part
    return a, b, c, z


@inline
def _liking(x: Vector) -> Vector:
    """It nears 0 and 1 slowly, so that float32 keeps even sure likings in order."""
    return 0.5 + 0.5 * x / math.sqrt(1.0 + x * x)


@inline
def _could_enter(a: Vector, b: Vector, c: Vector, z: Vector, rows: tuple[int, ...], scores: Array) -> bool:
    above = np.maximum(a - scores[rows[0], 0], b - scores[rows[1], 0])
    return bool(any_above(np.maximum(above, np.maximum(c - scores[rows[2], 0], z - scores[rows[3], 0])), 0.0))


@routine
def _offer(line: Array, order: Array, hidden: Array, scores: Array, columns: Array) -> None:
    for e in range(len(line)):
        j = order[e]
        if line[e] > scores[0] and not hidden[j >> 3] >> (j & 7) & 1:
            _sink(scores, columns, line[e], j)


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


@kernel
def _sort_heaps(scores: Array, columns: Array) -> None:
    """Best first."""
    for i in range(len(scores)):
        for last in range(scores.shape[1] - 1, 0, -1):
            score, column = scores[i, last], columns[i, last]
            scores[i, last], columns[i, last] = scores[i, 0], columns[i, 0]
            _sink(scores[i, :last], columns[i, :last], score, column)
