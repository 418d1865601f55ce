"""Nesterov's method on the barrier objective, loss − λ Σ log(1 − (X/α)²) over all entries of X = U Vᵀ.

With the preconditioned descent direction d at the look-ahead point y, which is all that is kept, a step is

    velocity ← momentum · velocity + length · d,        y ← y + momentum · velocity + length · d.

The momentum is k / (k + 3) after k steps. It restarts, and the length is halved, whenever the objective would rise or
an entry would leave ±α. The preconditioner changes the speed and not the optimum: it divides each row's gradient by
its total curvature, and by the other factor's Gram matrix. Each trial is one round, over rows × columns entries.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import dense, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points, settling
from qmc_dask.solvers.problem import Problem

from .constraints import LINK_EVERY, is_time_for_edges

TRIALS = 40  # In one iteration, each half as long as the last.
WINDOW = LINK_EVERY + 1  # So that it holds a step on the thresholds.


class Factor(NamedTuple):
    """U, or V."""

    values: Array
    descent: Array  # The negative gradient, divided by each row's curvature.
    velocity: Array

    @classmethod
    def at_rest(cls, values: Array) -> Factor:
        return cls(values, np.zeros_like(values), np.zeros_like(values))


class Move(NamedTuple):
    momentum: float
    scaling: Array  # The step's length, times the inverse of the other factor's Gram matrix.

    def applied_to(self, factor: Factor) -> Factor:
        push = factor.descent @ self.scaling
        velocity = self.momentum * factor.velocity + push
        return Factor(factor.values + self.momentum * velocity + push, factor.descent, velocity)


class State(NamedTuple):
    rows: Blocks[Factor]
    columns: Factor
    link: Link
    alpha: float  # In the user's units.
    path: Array  # The current λ, and then any that are still to come.
    objective: float = math.inf
    loss: float = math.inf
    row_gram: Array = np.empty(0)
    length: float = 0.1
    steps_since_restart: int = 0
    objectives: Array = np.empty(0)  # Of the last few iterations.
    is_deficient: bool = False  # As last seen, while the factors had their spare dimension.

    @property
    def lam(self) -> float:
        return float(self.path[0])

    @property
    def bound(self) -> float:
        return self.alpha / self.link.unit

    @property
    def row_values(self) -> Blocks[Array]:
        return self.rows.field("values")

    @property
    def is_stuck(self) -> bool:
        """Whether the line search has all but run out."""
        return self.length < 2 ** (-TRIALS / 2)

    def has_settled(self, tol: float) -> bool:
        return settling.has_settled(self.objectives, WINDOW, tol * self.objective)


@dataclass(frozen=True)
class Descent:
    """The method on some of a problem's observations."""

    problem: Problem
    blocks: Blocks[Block]
    accelerate: bool = True  # If not, this is plain gradient descent.

    def start(self, rows: Blocks[Array], columns: Array, link: Link, alpha: float, path: Array) -> State:
        return self._evaluated(State(rows.view(Factor.at_rest), Factor.at_rest(columns), link, alpha, path))

    def with_path(self, state: State, path: Array) -> State:
        """The same point under another λ."""
        return self._evaluated(state._replace(path=path, objectives=np.empty(0)))

    def iterate(self, state: State, iteration: int) -> State:
        state = self._step(state)
        if is_time_for_edges(self.problem, iteration):
            state = self._with_better_edges(state)
        return state._replace(objectives=settling.remember(state.objectives, state.objective, WINDOW))

    def _step(self, state: State) -> State:
        row_scaling = _inverse(state.columns.values.T @ state.columns.values / self.problem.width)
        column_scaling = _inverse(state.row_gram / self.problem.height)
        for _ in range(TRIALS):
            k = state.steps_since_restart
            momentum = k / (k + 3) if self.accelerate else 0.0
            columns = Move(momentum, state.length * column_scaling).applied_to(state.columns)
            trial = self._evaluated(state._replace(columns=columns), Move(momentum, state.length * row_scaling))
            if trial.objective <= state.objective:  # It is infinite outside the bound.
                return trial._replace(steps_since_restart=k + 1, length=min(1.0, 1.1 * state.length))
            state = state._replace(steps_since_restart=0, length=state.length / 2)
        return state

    def _with_better_edges(self, state: State) -> State:
        """A larger σ tightens the bound on the solver's scale, so the factors shrink with it."""
        terms = points.threshold_terms(self.blocks, state.link, state.row_values, state.columns.values)
        link = self.problem.likelihood.refined(state.link, terms)
        columns = state.columns._replace(values=state.columns.values * min(1, state.link.unit / link.unit))
        return self._evaluated(state._replace(link=link, columns=columns))

    def _evaluated(self, state: State, row_move: Move | None = None) -> State:
        """With the objective and both descent directions, once the tasks have made any move of their rows."""
        lam, link, bound = state.lam, state.link, state.bound
        rows, sums = self.blocks.map_sum(_evaluate, state.rows, row_move, state.columns.values, link, lam, bound)
        curvatures = row_curvatures(
            self.problem.column_counts, self.problem.height, sums.column_squares, link, lam, bound
        )
        return state._replace(
            rows=rows,
            columns=state.columns._replace(descent=sums.column_descent / curvatures),
            objective=sums.loss + lam * sums.barrier,
            loss=sums.loss,
            row_gram=sums.row_gram,
        )


def row_curvatures(counts: Array, width: int, squares: Array, link: Link, lam: float, bound: float) -> Array:
    """About each row's total, from the sum of its barrier's squared slopes. One near the bound holds no other back."""
    return (counts / link.standard_variance + lam / bound**2 * (2 * width + 4 * squares) + 1)[:, None]


def _inverse(gram: Array) -> Array:
    """With a ridge, since the spare dimension may vanish."""
    return np.linalg.inv(gram + (0.01 * gram.trace() / len(gram) + 1e-6) * np.eye(len(gram)))


class _Sums(NamedTuple):
    loss: float
    barrier: float
    column_descent: Array
    column_squares: Array
    row_gram: Array


def _evaluate(
    block: Block, rows: Factor, move: Move | None, columns: Array, link: Link, lam: float, bound: float
) -> tuple[Factor, _Sums]:
    if move is not None:
        rows = move.applied_to(rows)
    loss, row_descent, column_descent = newton.gradients(block, link, rows.values, columns)
    barrier = dense.barrier(rows.values / bound, columns)
    row_descent -= lam / bound * barrier.row_gradient
    column_descent -= lam * barrier.column_gradient
    row_descent /= row_curvatures(block.counts, len(columns), barrier.row_squares, link, lam, bound)
    sums = _Sums(loss, barrier.value, column_descent, barrier.column_squares, rows.values.T @ rows.values)
    return rows._replace(descent=row_descent), sums
