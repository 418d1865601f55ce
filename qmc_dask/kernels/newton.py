"""Passes for point estimates: the gradient in both factors, each row's own optimum, and Hessian products."""

from typing import NamedTuple

import numpy as np

from .block import Block
from .jit import inline, kernel
from .links import CURVATURE, GAUSSIAN, SCORE, SLOPE, SPARE, Link, bracket, line_total, measure, workspace
from .rows import assign, axpy, combine, dot, dots, gather, gram, scatter, transform, whiten
from .vectors import Array, aligned, blank, lanes, load, pad, store, total, zeros

NEWTON_STEPS = 60


class Ridge(NamedTuple):
    """Each row w pays ½ wᵀ precision w, and is refunded ½ relief · score² on its observed entries."""

    precision: Array  # (rank, width)
    floor: float  # The least eigenvalue of the precision.
    relief: float = 0.0


class Solution(NamedTuple):
    """Every row at its optimum, with what Hessian products need. Arrays that are not wanted are empty."""

    factors: Array  # (rows, width) float64
    roots: Array  # (rows, rank, width): rootᵀ root is the inverse of the row's Hessian
    curvatures: Array  # per entry; empty when all are 1 − relief
    slopes: Array  # per entry; empty for Gauss–Newton products


class Totals(NamedTuple):
    """Sums over the rows at their optimum."""

    cost: float  # With the ridge.
    loss: float
    slope: float  # Of the log-likelihood in a common offset.
    curvature: float
    freedom: float  # The effective number of parameters in the rows.
    pulls: Array  # (columns, width): the slope of the log-likelihood in the other side


@kernel
def _gradients(
    block: Block, link: Link, own: Array, others: Array, own_pulls: Array, pulls: Array, work: Array
) -> float:
    loss = 0.0
    for i in range(len(own)):
        picks = block.columns[block.starts[i] : block.starts[i + 1]]
        bracket(block, block.starts[i], len(picks), link, work)
        dots(work[SCORE], others, picks, own[i])
        loss += measure(link.kind, work, len(picks))
        gather(own_pulls[i], others, picks, work[SLOPE])
        scatter(pulls, picks, work[SLOPE], own[i])
    return loss


def gradients(block: Block, link: Link, own: Array, others: Array) -> tuple[float, Array, Array]:
    """The loss, and the slope of the log-likelihood in the rows' and in the columns' factors."""
    rank, work = own.shape[1], workspace(block.longest, own.dtype)
    own_pulls, pulls = blank(own), blank(others)
    loss = _gradients(block, link, pad(own, own.dtype), pad(others, own.dtype), own_pulls, pulls, work)
    return loss, own_pulls[:, :rank].copy(), pulls[:, :rank].copy()


@inline
def _evaluate(
    kind: int, work: Array, others: Array, picks: Array, w: Array, offset: float, relief: float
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
        store(work, (SLOPE, e), load(work, (SLOPE, e)) + relief * score)
        store(work, (CURVATURE, e), load(work, (CURVATURE, e)) - relief)
    return loss, 0.5 * relief * total(squares), slope


@kernel
def _solve(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, solution: Solution, pulls: Array,
    work: Array, matrix: Array, root: Array, scratch: Array,
) -> tuple[float, float, float, float, float]:  # fmt: skip
    gradient, whitened, step = scratch[0], scratch[1], scratch[2]
    costs = losses = slopes = curvatures = freedom = 0.0
    for i in range(len(solution.factors)):
        start, picks, w = (block.starts[i], block.columns[block.starts[i] : block.starts[i + 1]], solution.factors[i])
        bracket(block, start, len(picks), link, work)
        best = np.inf
        for attempt in range(NEWTON_STEPS + 1):
            loss, refund, slope = _evaluate(link.kind, work, others, picks, w, offset, ridge.relief)
            combine(step, ridge.precision, w)
            cost = loss - refund + 0.5 * dot(step, w)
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
        if len(pulls):
            scatter(pulls, picks, work[SLOPE], w)
            for d in range(len(root)):
                freedom += 1 - ridge.floor * dot(root[d], root[d])
                for k in range(len(root)):
                    solution.roots[i, d, k] = root[d, k]
            for e in range(len(picks)):
                curvatures += work[CURVATURE, e]
            for e in range(len(picks) if len(solution.curvatures) else 0):
                solution.curvatures[start + e] = work[CURVATURE, e]
            for e in range(len(picks) if len(solution.slopes) else 0):
                solution.slopes[start + e] = work[SLOPE, e]
    return costs, losses, slopes, curvatures, freedom


def solve(
    block: Block, link: Link, offset: float, ridge: Ridge, others: Array, solution: Solution, with_roots: bool = False
) -> Totals:
    """Move ``solution.factors`` to each row's optimum by Newton's method, and `with_roots` fill in the rest."""
    rank = len(ridge.precision)
    pulls = aligned(len(others) * with_roots, rank, float)
    matrices = aligned(rank + 3 & ~3, rank, float), aligned(rank, rank, float), aligned(3, rank, float)
    sums = _solve(
        block, link, offset, ridge, others, solution, pulls, workspace(block.longest, others.dtype), *matrices
    )
    return Totals(*sums, pulls[:, :rank])


@kernel
def _product(
    block: Block, solution: Solution, relief: float, others: Array, direction: Array, shift: float,
    out: Array, work: Array, scratch: Array,
) -> float:  # fmt: skip
    pull, whitened, change, in_offset = scratch[0], scratch[1], scratch[2], 0.0
    for i in range(len(solution.factors)):
        start, stop, w = block.starts[i], block.starts[i + 1], solution.factors[i]
        picks, n, sums = block.columns[start:stop], stop - start, zeros(work)
        for e in range(0, n, lanes(work)):
            given = load(solution.curvatures, start + e) if len(solution.curvatures) else zeros(work) + (1 - relief)
            store(work, (CURVATURE, e), given)
        dots(work[SCORE], direction, picks, w)
        for e in range(0, n, lanes(work)):
            store(work, (SLOPE, e), -(load(work, (CURVATURE, e)) * (load(work, (SCORE, e)) + shift) + relief * shift))
        assign(pull, 0.0, w)
        gather(pull, others, picks, work[SLOPE])
        if len(solution.slopes):
            gather(pull, direction, picks, solution.slopes[start:stop])
        transform(whitened, solution.roots[i], pull)
        combine(change, solution.roots[i], whitened)
        dots(work[SPARE], others, picks, change)
        store(work, (CURVATURE, n), zeros(work) - relief)
        for e in range(0, n, lanes(work)):
            curvature, moved = (load(work, (CURVATURE, e)), load(work, (SCORE, e)) + load(work, (SPARE, e)) + shift)
            store(work, (SLOPE, e), curvature * moved + relief * shift)
            sums += (curvature + relief) * moved
        in_offset += total(sums)
        scatter(out, picks, work[SLOPE], w)
        if len(solution.slopes):
            assign(change, -1.0, change)
            scatter(out, picks, solution.slopes[start:stop], change)
    return in_offset


def product(
    block: Block, solution: Solution, relief: float, others: Array, direction: Array, shift: float
) -> tuple[Array, float]:
    """How the gradient in the other side and in the offset changes along (direction, shift), rows following.

    All arrays have one precision, and ``solution.curvatures`` a vector's padding after its last entry.
    """
    out, work = blank(others), workspace(block.longest, others.dtype)
    scratch = aligned(3, others.shape[1], others.dtype)
    return out, _product(block, solution, relief, others, direction, shift, out, work, scratch)
