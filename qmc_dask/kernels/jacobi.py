"""A block-diagonal preconditioner: each column's own Hessian, Σ h w wᵀ over its rows, as if those stood still."""

import numpy as np

from .block import Block, group
from .jit import kernel
from .rows import combine, gram, in_room_for_gram, transform, whiten
from .vectors import Array, Width, aligned, blank, load_like, pad, store, wide_zeros, width_of


def hessians(block: Block, rows: Array, curvatures: Array, n_columns: int, rank: int) -> Array:
    """The upper triangles, with room for `gram`, from padded rows. If there are no curvatures, all are 1."""
    starts, order = group(block.columns, n_columns)
    zero = in_room_for_gram(aligned(rank, rank, rows.dtype))
    out = aligned(n_columns * len(zero), rank, rows.dtype).reshape(n_columns, *zero.shape)
    scales = curvatures.take(order) if len(curvatures) else np.ones(block.size, rows.dtype)
    _hessians(starts, block.rows.take(order), scales, rows, zero, out)
    return out


def invert(matrices: Array, common: Array, shares: Array, floor: float) -> Array:
    """For each matrix plus its share of the common one, a root of the inverse. `floor` is as in `whiten`."""
    common = pad(common, matrices.dtype)
    roots = aligned(len(matrices) * len(common), len(common), common.dtype).reshape(-1, *common.shape)
    _invert(matrices, common, shares.astype(common.dtype), floor, blank(common), roots, width_of(common))
    return roots


def solve(roots: Array, vectors: Array) -> Array:
    """Each padded vector times its own inverse."""
    out = blank(vectors)
    _solve(roots, vectors, out, blank(vectors[:1])[0], width_of(vectors))
    return out


@kernel
def _hessians(starts: Array, picks: Array, scales: Array, rows: Array, zero: Array, out: Array) -> None:
    for j in range(len(out)):
        gram(out[j], zero, rows, picks[starts[j] : starts[j + 1]], scales[starts[j] :])


@kernel
def _invert(
    matrices: Array, common: Array, shares: Array, floor: float, total: Array, roots: Array, width: Width
) -> None:
    zero = wide_zeros(common, width)
    for j in range(len(matrices)):
        for d in range(len(common)):
            store(total, d, load_like(matrices[j], d, zero) + shares[j] * load_like(common, d, zero))
        whiten(roots[j], total, shares[j] * floor, zero)


@kernel
def _solve(roots: Array, vectors: Array, out: Array, spare: Array, width: Width) -> None:
    zero = wide_zeros(vectors, width)
    for j in range(len(vectors)):
        transform(spare, roots[j], load_like(vectors, j, zero))
        store(out, j, combine(spare, roots[j], zero))
