"""Passes for point estimates: the gradient in both factors, each row's own optimum, and Hessian products.

With the columns v fixed, an offset c and a `Ridge` of precision P and refund ρ, a row w has the cost

    Σ −log f(w·v + c)  +  ½ wᵀ P w  −  ½ ρ Σ (w·v)²,

summed over its entries. Net of the refund, an entry has the slope r = its slope + ρ w·v and the curvature h = its
curvature − ρ. So the row's negative gradient is Σ r v − P w, and its Hessian is H = P + Σ h v vᵀ.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .block import Block
from .jit import inline, kernel
from .links import CURVATURE, GAUSSIAN, SCORE, SLOPE, SPARE, Link, fill_edges, line_total, measure, workspace
from .rows import combine, dots, gather, gram, in_room_for_gram, scatter, times, transform, whiten
from .vectors import (
    Array,
    Vector,
    Width,
    aligned,
    blank,
    load,
    load_like,
    pad,
    padded,
    simd_width,
    store,
    total,
    wide_zeros,
    width_of,
    zeros,
)

NEWTON_STEPS = 60  # For a row, at most.
ROUNDING = 1e-12  # A rise in a row's cost that is a smaller share of it than this is no overshoot.
SOLVED = 1e-16  # A row is at its optimum when the next step promises a smaller share of its cost than this.


class Ridge(NamedTuple):
    """Each row w pays ½ wᵀ precision w, and gets back ½ refund · score² on each observed entry."""

    precision: Array  # (rank, rank)
    least: float  # The precision's least eigenvalue.
    refund: float = 0.0


class Solution(NamedTuple):
    """Every row at its optimum, with what Hessian products need. Only kernels look inside."""

    factors: Array  # (rows, width)
    roots: Array  # (rows, rank, width): rootᵀ root is the inverse of the row's Hessian
    curvatures: Array  # per entry; empty when all are 1 − refund
    slopes: Array  # per entry; empty for Gauss–Newton products


class Totals(NamedTuple):
    """Sums over the rows at their optimum."""

    cost: float  # With the ridge.
    loss: float
    slope: float  # Of the log-likelihood in a common offset.
    curvature: float
    freedom: float  # The effective number of parameters in the rows.
    column_slopes: Array  # (columns, rank): the slope of the log-likelihood, and of the refund, in the other side


@kernel
def _gradients(
    block: Block, link: Link, own: Array, others: Array, own_slopes: Array, column_slopes: Array, work: Array,
    width: Width,
) -> float:  # fmt: skip
    loss, zero = 0.0, wide_zeros(own, width)
    for i in range(len(own)):
        picks, w = block.columns[block.starts[i] : block.starts[i + 1]], load_like(own, i, zero)
        fill_edges(block, block.starts[i], len(picks), link, work)
        dots(work[SCORE], others, picks, w)
        loss += measure(link.kind, work, len(picks))
        store(own_slopes, i, gather(others, picks, work[SLOPE], zero))
        scatter(column_slopes, picks, work[SLOPE], w)
    return loss


def gradients(block: Block, link: Link, own: Array, others: Array) -> tuple[float, Array, Array]:
    """The loss, and the slope of the log-likelihood in the rows' and in the columns' factors."""
    rank, work = own.shape[1], workspace(block.longest, own.dtype)
    own_slopes, column_slopes = blank(own), blank(others)
    own, others = pad(own, own.dtype), pad(others, own.dtype)
    loss = _gradients(block, link, own, others, own_slopes, column_slopes, work, width_of(own))
    return loss, own_slopes[:, :rank].copy(), column_slopes[:, :rank].copy()


@inline
def _evaluate(
    kind: int, work: Array, others: Array, picks: Array, w: Vector, offset: float, refund: float
) -> tuple[float, float, float]:
    """A row's loss, its refund and its slope in the offset. Leaves slopes and curvatures net of the refund."""
    n, squares = len(picks), zeros(work)
    dots(work[SPARE], others, picks, w)
    for e in range(0, n, simd_width(work)):
        store(work, (SCORE, e), load(work, (SPARE, e)) + offset)
    loss, slope = measure(kind, work, n), line_total(work, SLOPE, n)
    for e in range(0, n, simd_width(work)):
        score = load(work, (SPARE, e))
        squares += score * score
        store(work, (SLOPE, e), load(work, (SLOPE, e)) + refund * score)
        store(work, (CURVATURE, e), load(work, (CURVATURE, e)) - refund)
    return loss, 0.5 * refund * total(squares), slope


class _Scratch(NamedTuple):
    work: Array
    precision: Array  # The ridge's, with room for `gram`.
    hessian: Array
    root: Array  # rootᵀ root = H⁻¹
    spare: Array


@inline
def _optimise_row(
    kind: int, w: Vector, picks: Array, others: Array, offset: float, ridge: Ridge, floor: float, scratch: _Scratch
) -> tuple[Vector, float, float, float]:
    """Newton's method. Returns w, the cost, the loss and its slope in the offset; leaves r, h and the root of H⁻¹."""
    work, precision, hessian, root, spare = scratch
    best, step, most_steps = np.inf, zeros(w), 1 if kind == GAUSSIAN else NEWTON_STEPS  # One step solves a quadratic.
    for steps in range(most_steps + 1):
        loss, refunded, slope = _evaluate(kind, work, others, picks, w, offset, ridge.refund)
        pull = -times(w, ridge.precision, spare)
        cost = loss - refunded - 0.5 * total(pull * w)
        if steps == most_steps:
            break
        if cost > best + ROUNDING * abs(best):  # Too far, as happens in the logit's flat tails: go halfway back.
            step = 0.5 * step
            w -= step
            continue
        best, gradient = cost, gather(others, picks, work[SLOPE], pull)
        gram(hessian, precision, others, picks, work[CURVATURE])
        whiten(root, hessian, floor, w)
        transform(spare, root, gradient)
        step = combine(spare, root, w)
        if kind != GAUSSIAN and total(step * gradient) < SOLVED * (1 + cost):
            break
        w += step
    return w, cost, loss, slope


@inline
def _keep_derivatives(
    solution: Solution, i: int, start: int, n: int, penalty: float, scratch: _Scratch, zero: Vector
) -> tuple[float, float]:
    """Copy what products need of row i. Returns Σ h, and the row's effective parameters, rank − penalty · trace H⁻¹."""
    work, root, squares, curvature = scratch.work, scratch.root, zero, 0.0
    for d in range(len(root)):
        line = load_like(root, d, zero)
        squares += line * line
        for k in range(d + 1):
            solution.roots[i, d, k] = root[d, k]
    for e in range(n):
        curvature += work[CURVATURE, e]
    if len(solution.curvatures):
        for e in range(n):
            solution.curvatures[start + e] = work[CURVATURE, e]
    if len(solution.slopes):
        for e in range(n):
            solution.slopes[start + e] = work[SLOPE, e]
    return curvature, len(root) - penalty * total(squares)


@kernel
def _solve(
    block: Block, link: Link, offset: float, ridge: Ridge, floor: float, others: Array, solution: Solution,
    column_slopes: Array, scratch: _Scratch, width: Width,
) -> tuple[float, float, float, float, float]:  # fmt: skip
    with_derivatives, zero = len(column_slopes) > 0, wide_zeros(others, width)
    costs = losses = slopes = curvatures = freedoms = 0.0
    for i in range(len(solution.factors)):
        start, stop, w = block.starts[i], block.starts[i + 1], load_like(solution.factors, i, zero)
        picks = block.columns[start:stop]
        fill_edges(block, start, len(picks), link, scratch.work)
        w, cost, loss, slope = _optimise_row(link.kind, w, picks, others, offset, ridge, floor, scratch)
        store(solution.factors, i, w)
        costs, losses, slopes = costs + cost, losses + loss, slopes + slope
        if with_derivatives:
            scatter(column_slopes, picks, scratch.work[SLOPE], w)
            curvature, freedom = _keep_derivatives(solution, i, start, len(picks), ridge.least, scratch, zero)
            curvatures, freedoms = curvatures + curvature, freedoms + freedom
    return costs, losses, slopes, curvatures, freedoms


def solve(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, start: Array | None = None
) -> tuple[Array, Totals]:
    """Each row's optimum by Newton's method, and the cost and loss there. `start` only saves steps."""
    nothing = np.empty(0, np.float32)
    solution = Solution(_first_guess(block, link, others, start), nothing.reshape(0, 0, 0), nothing, nothing)
    totals = _solve_into(solution, block, link, offset, ridge, others, aligned(0, others.shape[1], float))
    return np.ascontiguousarray(solution.factors[:, : others.shape[1]]), totals


def solve_with_derivatives(
    block: Block,
    link: Link,
    offset: float,
    ridge: Ridge,
    others: Array,
    start: Array | None,
    exact: bool,
    dtype: DTypeLike,
) -> tuple[Array, Totals, Solution]:
    """As `solve`, with all the totals, and with what `exact` or Gauss–Newton products in `dtype` need."""
    rank = others.shape[1]
    is_uniform = link.kind == GAUSSIAN and block.given_weights is None
    solution = Solution(
        factors=_first_guess(block, link, others, start),
        roots=aligned(block.height * rank, rank, dtype).reshape(-1, rank, padded(rank, dtype)),
        curvatures=np.zeros(0 if is_uniform else block.size + 16, dtype),  # With room to load a last whole vector.
        slopes=np.empty(block.size if exact else 0, dtype),
    )
    totals = _solve_into(solution, block, link, offset, ridge, others, blank(others))
    rows = np.ascontiguousarray(solution.factors[:, :rank])
    return rows, totals, solution._replace(factors=pad(rows, dtype))


def _first_guess(block: Block, link: Link, others: Array, start: Array | None) -> Array:
    """A quadratic cost takes one step from anywhere. From zero, a row with few entries gets its least optimum."""
    return (
        aligned(block.height, others.shape[1], float) if start is None or link.kind == GAUSSIAN else pad(start, float)
    )


def _solve_into(
    solution: Solution, block: Block, link: Link, offset: float, ridge: Ridge, others: Array, column_slopes: Array
) -> Totals:
    rank, floor = others.shape[1], ridge.least  # No eigenvalue of H is lower, whatever the rounding.
    if ridge.refund:  # Along a row's own columns, that leaves only the entries' weights.
        floor = min(floor, float(block.weights.min(initial=1.0)))
    ridge = ridge._replace(precision=pad(ridge.precision, float))
    precision, others = in_room_for_gram(ridge.precision), pad(others, float)
    work, root, (spare,) = workspace(block.longest, float), aligned(rank, rank, float), aligned(1, rank, float)
    scratch = _Scratch(work, precision, blank(precision), root, spare)
    sums = _solve(block, link, offset, ridge, floor, others, solution, column_slopes, scratch, width_of(others))
    return Totals(*sums, column_slopes[:, :rank])


# In a product, the workspace's lines hold other things.
FROM_COLUMNS, FROM_ROW, COEFFICIENT = SCORE, SPARE, SLOPE


@kernel
def _product(
    block: Block, solution: Solution, refund: float, others: Array, direction: Array, shift: float,
    out: Array, work: Array, spare: Array, width: Width,
) -> float:  # fmt: skip
    """Let each column move by D and the offset by δ, so that a score moves by x = w·D + δ + δw·v.

    To stay at its optimum, a row moves by   δw = H⁻¹ Σ [r D − (h (w·D + δ) + ρ δ) v].
    A column's gradient then changes by      Σ [(h x + ρ δ) w − r δw],   and the offset's by   Σ (h + ρ) x.

    Gauss–Newton products leave out both terms in r.
    """
    in_offset, is_exact, zero = 0.0, len(solution.slopes) > 0, wide_zeros(others, width)
    for i in range(len(solution.factors)):
        start, stop, w = block.starts[i], block.starts[i + 1], load_like(solution.factors, i, zero)
        picks, n = block.columns[start:stop], stop - start
        for e in range(0, n, simd_width(work)):
            h = load(solution.curvatures, start + e) if len(solution.curvatures) else zeros(work) + (1 - refund)
            store(work, (CURVATURE, e), h)

        # How the row moves.
        dots(work[FROM_COLUMNS], direction, picks, w)
        for e in range(0, n, simd_width(work)):
            h = load(work, (CURVATURE, e))
            store(work, (COEFFICIENT, e), -(h * (load(work, (FROM_COLUMNS, e)) + shift) + refund * shift))
        right_side = gather(others, picks, work[COEFFICIENT], zero)
        if is_exact:
            right_side = gather(direction, picks, solution.slopes[start:stop], right_side)
        transform(spare, solution.roots[i], right_side)
        row_change = combine(spare, solution.roots[i], zero)

        # How the gradients change.
        dots(work[FROM_ROW], others, picks, row_change)
        store(work, (CURVATURE, n), zeros(work) - refund)  # So that h + ρ is zero past the last entry.
        sums = zeros(work)
        for e in range(0, n, simd_width(work)):
            h, x = load(work, (CURVATURE, e)), load(work, (FROM_COLUMNS, e)) + load(work, (FROM_ROW, e)) + shift
            store(work, (COEFFICIENT, e), h * x + refund * shift)
            sums += (h + refund) * x
        in_offset += total(sums)
        scatter(out, picks, work[COEFFICIENT], w)
        if is_exact:
            scatter(out, picks, solution.slopes[start:stop], -row_change)
    return in_offset


def product(
    block: Block, solution: Solution, refund: float, others: Array, direction: Array, shift: float
) -> tuple[Array, float]:
    """How the gradient in the other side and in the offset changes along (direction, shift), rows following.

    `others` and `direction` are padded, and have the precision of the solution.
    """
    out, work = blank(others), workspace(block.longest, others.dtype)
    (spare,) = aligned(1, others.shape[1], others.dtype)
    return out, _product(block, solution, refund, others, direction, shift, out, work, spare, width_of(others))
