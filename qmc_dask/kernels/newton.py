"""Passes for point estimates: the gradient in both factors, each row's own optimum, and Hessian products."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .block import Block
from .jit import inline, kernel
from .links import CURVATURE, GAUSSIAN, SCORE, SLOPE, SPARE, Link, fill_edges, line_total, measure, workspace
from .rows import assign, axpy, combine, dot, dots, gather, gram, scatter, transform, whiten
from .vectors import Array, aligned, blank, lanes, load, pad, padded, store, total, zeros

NEWTON_STEPS = 60


class Ridge(NamedTuple):
    """Each row w pays ½ wᵀ precision w, and gets back ½ refund · score² on each observed entry."""

    precision: Array  # (rank, rank)
    floor: float  # The least eigenvalue of the precision.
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
    block: Block, link: Link, own: Array, others: Array, own_slopes: Array, column_slopes: Array, work: Array
) -> float:
    loss = 0.0
    for i in range(len(own)):
        picks = block.columns[block.starts[i] : block.starts[i + 1]]
        fill_edges(block, block.starts[i], len(picks), link, work)
        dots(work[SCORE], others, picks, own[i])
        loss += measure(link.kind, work, len(picks))
        gather(own_slopes[i], others, picks, work[SLOPE])
        scatter(column_slopes, picks, work[SLOPE], own[i])
    return loss


def gradients(block: Block, link: Link, own: Array, others: Array) -> tuple[float, Array, Array]:
    """The loss, and the slope of the log-likelihood in the rows' and in the columns' factors."""
    rank, work = own.shape[1], workspace(block.longest, own.dtype)
    own_slopes, column_slopes = blank(own), blank(others)
    loss = _gradients(block, link, pad(own, own.dtype), pad(others, own.dtype), own_slopes, column_slopes, work)
    return loss, own_slopes[:, :rank].copy(), column_slopes[:, :rank].copy()


@inline
def _evaluate(
    kind: int, work: Array, others: Array, picks: Array, w: Array, offset: float, refund: float
) -> tuple[float, float, float]:
    """A row's loss, its refund and its slope in the offset. Leaves slopes and curvatures net of the refund."""
    n, squares = len(picks), zeros(work)
    dots(work[SPARE], others, picks, w)
    for e in range(0, n, lanes(work)):
        store(work, (SCORE, e), load(work, (SPARE, e)) + offset)
    loss, slope = measure(kind, work, n), line_total(work, SLOPE, n)
    for e in range(0, n, lanes(work)):
        score = load(work, (SPARE, e))
        squares += score * score
        store(work, (SLOPE, e), load(work, (SLOPE, e)) + refund * score)
        store(work, (CURVATURE, e), load(work, (CURVATURE, e)) - refund)
    return loss, 0.5 * refund * total(squares), slope


@kernel
def _solve(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, solution: Solution, column_slopes: Array,
    work: Array, matrix: Array, root: Array, scratch: Array,
) -> tuple[float, float, float, float, float]:  # fmt: skip
    gradient, whitened, step = scratch[0], scratch[1], scratch[2]
    costs = losses = slopes = curvatures = freedom = 0.0
    for i in range(len(solution.factors)):
        start, picks, w = (block.starts[i], block.columns[block.starts[i] : block.starts[i + 1]], solution.factors[i])
        fill_edges(block, start, len(picks), link, work)
        best = np.inf
        for attempt in range(NEWTON_STEPS + 1):
            loss, refunded, slope = _evaluate(link.kind, work, others, picks, w, offset, ridge.refund)
            combine(step, ridge.precision, w)
            cost = loss - refunded + 0.5 * dot(step, w)
            if attempt == (1 if link.kind == GAUSSIAN else NEWTON_STEPS):
                break
            if cost > best + 1e-12 * abs(best):  # Too far, as happens in the logit's flat tails: go halfway back.
                assign(whitened, 0.5, whitened)
                combine(step, root, whitened)
                axpy(w, -1.0, step)
                continue
            best = cost
            assign(gradient, -1.0, step)
            gather(gradient, others, picks, work[SLOPE])
            for d in range(len(root)):
                assign(matrix[d], 1.0, ridge.precision[d])
            gram(matrix, others, picks, work[CURVATURE])
            whiten(root, matrix, ridge.floor)
            transform(whitened, root, gradient)
            if link.kind != GAUSSIAN and dot(whitened, whitened) < 1e-16 * (1 + cost):
                break
            combine(step, root, whitened)
            axpy(w, 1.0, step)
        costs, losses, slopes = costs + cost, losses + loss, slopes + slope
        if len(column_slopes):
            scatter(column_slopes, picks, work[SLOPE], w)
            for d in range(len(root)):
                freedom += 1 - ridge.floor * dot(root[d], root[d])
                for k in range(len(root)):
                    solution.roots[i, d, k] = root[d, k]
            for e in range(len(picks)):
                curvatures += work[CURVATURE, e]
            if len(solution.curvatures):
                for e in range(len(picks)):
                    solution.curvatures[start + e] = work[CURVATURE, e]
            if len(solution.slopes):
                for e in range(len(picks)):
                    solution.slopes[start + e] = work[SLOPE, e]
    return costs, losses, slopes, curvatures, freedom


def solve(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, start: Array | None = None
) -> tuple[Array, Totals]:
    """Each row's optimum by Newton's method, and the cost and loss there. `start` only saves steps."""
    nothing = np.empty(0, np.float32)
    solution = Solution(_first_guess(block, link, others, start), nothing.reshape(0, 0, 0), nothing, nothing)
    totals = _solve_into(solution, block, link, offset, ridge, others, aligned(0, others.shape[1], float))
    return np.ascontiguousarray(solution.factors[:, : others.shape[1]]), totals


def solve_with_derivatives(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, start: Array, exact: bool, dtype: DTypeLike
) -> tuple[Array, Totals, Solution]:
    """As `solve`, with all the totals, and with what `exact` or Gauss–Newton products in `dtype` need."""
    rank = others.shape[1]
    is_uniform = link.kind == GAUSSIAN and block.given_weights is None
    solution = Solution(
        factors=_first_guess(block, link, others, start),
        roots=aligned(block.height * rank, rank, dtype).reshape(-1, rank, padded(rank, dtype)),
        curvatures=np.zeros(
            0 if is_uniform else block.size + 16, dtype
        ),  # With room to load a whole vector at the end.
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
    rank = others.shape[1]
    ridge = ridge._replace(precision=pad(ridge.precision, float))
    scratch = (
        workspace(block.longest, float),
        aligned(rank + 3 & ~3, rank, float),
        aligned(rank, rank, float),
        aligned(3, rank, float),
    )
    sums = _solve(block, link, offset, ridge, pad(others, float), solution, column_slopes, *scratch)
    return Totals(*sums, column_slopes[:, :rank])


@kernel
def _product(
    block: Block, solution: Solution, refund: float, others: Array, direction: Array, shift: float,
    out: Array, work: Array, scratch: Array,
) -> float:  # fmt: skip
    right_side, whitened, change, in_offset = scratch[0], scratch[1], scratch[2], 0.0
    for i in range(len(solution.factors)):
        start, stop, w = block.starts[i], block.starts[i + 1], solution.factors[i]
        picks, n, sums = block.columns[start:stop], stop - start, zeros(work)
        for e in range(0, n, lanes(work)):
            given = load(solution.curvatures, start + e) if len(solution.curvatures) else zeros(work) + (1 - refund)
            store(work, (CURVATURE, e), given)
        dots(work[SCORE], direction, picks, w)
        for e in range(0, n, lanes(work)):
            store(work, (SLOPE, e), -(load(work, (CURVATURE, e)) * (load(work, (SCORE, e)) + shift) + refund * shift))
        assign(right_side, 0.0, w)
        gather(right_side, others, picks, work[SLOPE])
        if len(solution.slopes):
            gather(right_side, direction, picks, solution.slopes[start:stop])
        transform(whitened, solution.roots[i], right_side)
        combine(change, solution.roots[i], whitened)
        dots(work[SPARE], others, picks, change)
        store(work, (CURVATURE, n), zeros(work) - refund)
        for e in range(0, n, lanes(work)):
            curvature, moved = (load(work, (CURVATURE, e)), load(work, (SCORE, e)) + load(work, (SPARE, e)) + shift)
            store(work, (SLOPE, e), curvature * moved + refund * shift)
            sums += (curvature + refund) * moved
        in_offset += total(sums)
        scatter(out, picks, work[SLOPE], w)
        if len(solution.slopes):
            assign(change, -1.0, change)
            scatter(out, picks, solution.slopes[start:stop], change)
    return in_offset


def product(
    block: Block, solution: Solution, refund: float, others: Array, direction: Array, shift: float
) -> tuple[Array, float]:
    """How the gradient in the other side and in the offset changes along (direction, shift), rows following.

    `others` and `direction` are padded, and have the precision of the solution.
    """
    out, work = blank(others), workspace(block.longest, others.dtype)
    scratch = aligned(3, others.shape[1], others.dtype)
    return out, _product(block, solution, refund, others, direction, shift, out, work, scratch)
