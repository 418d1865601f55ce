"""RTRMC's cost as a function of the basis and the offset alone, with every row at its optimum; and its quadratic model.

Since V is orthonormal, the penalty on the unobserved entries is λ² ‖W‖² less the same on the observed ones. So a row
pays a ridge, and gets a *refund* on each observed entry. There is none unless the likelihood's curvature is constant,
because where that curvature falls below λ² the row's cost would no longer be convex.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.newton import Ridge, Solution, Totals
from qmc_dask.kernels.vectors import Array, as_aligned, pad, padded
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem

from .grassmann import MATRIX, OFFSET, inner, tangent
from .state import State

SPARE_SHIFT = 0.02  # Spare dimensions make WᵀW singular, so this share of the loss is spread over its diagonal.


def evaluate(problem: Problem, state: State, basis: Array, offset: float) -> tuple[Blocks[Array], Totals]:
    """The best rows for another basis and offset, and the totals there. It takes one round."""
    change = state.basis.T @ basis  # With it, the state's rows are a good first guess.
    return problem.blocks.map_sum(_solve, state.rows, change, state.link, offset, _ridge(problem, state), basis)


def quadratic_model(problem: Problem, state: State, exact: bool, dtype: type = np.float32) -> "QuadraticModel":
    """Solve every row, and keep what Hessian products in `dtype` need. It takes one round."""
    ridge = _ridge(problem, state)
    solved, (totals, gram) = problem.blocks.map_sum(
        _solve_with_derivatives, state.rows, state.link, state.offset, ridge, state.basis, exact, dtype
    )
    state = state._replace(rows=solved.map(attrgetter("rows")))
    return QuadraticModel(problem, state, totals, gram, solved.map(attrgetter("solution")), dtype)


class QuadraticModel:
    """The cost near a state. Norms of steps are those of the changes that they make to the observed scores."""

    def __init__(
        self, problem: Problem, state: State, totals: Totals, gram: Array, solutions: Blocks[Solution], dtype: type
    ) -> None:
        self.problem, self.cost, self.gram = problem, totals.cost, gram  # The Gram matrix is WᵀW.
        self._solutions, self._refund, self._basis = solutions, _ridge(problem, state).refund, pad(state.basis, dtype)
        self.mean_curvature = totals.curvature / problem.size + self._refund  # Of an entry's loss in its score.
        self.total_curvature = self.mean_curvature * problem.size

        # The gradient can be tiny, so it is kept at unit length to suit float32.
        gradient = tangent(state.basis, -totals.column_slopes, self._if_offset_is_free(-totals.slope))
        self.gradient_norm = float(np.linalg.norm(gradient)) or 1.0
        self.unit_gradient = pad(gradient / self.gradient_norm, dtype)
        self._penalty_hessian = _padded_square(state.penalty * gram, dtype)

        # The preconditioner: a column's Hessian is about WᵀW, times the share of the rows that it has observed.
        shift = SPARE_SHIFT * totals.loss / (state.rank * problem.density) + 1e-12 * gram.trace() + 1e-30
        shares = self.mean_curvature * (problem.column_weights + 1) / problem.height + state.penalty
        self._inverse_gram = _padded_square(np.linalg.inv(gram + shift * np.eye(state.rank)), dtype)
        self._inverse_shares = (1 / shares).astype(dtype)[:, None]
        # About the norm of the Newton step.
        self.distance = self.gradient_norm * math.sqrt(
            max(inner(self.unit_gradient, self.precondition(self.unit_gradient)), 0)
        )

        # A column's parameters count by the data's part in its Hessian. A change of basis takes rank² of them.
        from_data = self.mean_curvature * problem.column_weights / problem.height / shares
        in_columns = np.minimum(state.rank * from_data, problem.column_counts).sum() - state.rank**2
        self.state = state._replace(loss=totals.loss, freedom=float(totals.freedom + max(in_columns, 0)))

    @property
    def movement(self) -> float:
        """About the root mean square by which the observed scores have yet to move."""
        return self.distance / math.sqrt(self.total_curvature)

    @property
    def reducible(self) -> float:
        """About the share of the loss that the Newton step would remove."""
        return 0.5 * self.distance**2 / max(self.state.loss, 1e-300)

    def hessian(self, vector: Array) -> Array:
        """Times a tangent vector. It takes one round."""
        in_basis, in_offset = self.problem.blocks.sum(_product, self._solutions, self._refund, self._basis, vector)
        return tangent(
            self._basis, in_basis + vector[MATRIX] @ self._penalty_hessian, self._if_offset_is_free(in_offset)
        )

    def precondition(self, vector: Array) -> Array:
        matrix = vector[MATRIX] @ self._inverse_gram
        matrix *= self._inverse_shares
        return tangent(self._basis, matrix, vector[OFFSET] / self.total_curvature)

    def _if_offset_is_free(self, derivative: float) -> float:
        return 0.0 if self.problem.likelihood.fixes_origin else derivative


def _ridge(problem: Problem, state: State) -> Ridge:
    refund = state.penalty if problem.likelihood.has_constant_curvature else 0.0
    return Ridge(precision=state.penalty * np.eye(state.rank), floor=state.penalty, refund=refund)


def _padded_square(matrix: Array, dtype: type) -> Array:
    return np.pad(matrix, (0, padded(len(matrix), dtype) - len(matrix))).astype(dtype)


class _Solved(NamedTuple):
    rows: Array
    solution: Solution


def _solve(
    block: Block, rows: Array, change: Array, link: Link, offset: float, ridge: Ridge, basis: Array
) -> tuple[Array, Totals]:
    return newton.solve(block, link, offset, ridge, basis, rows @ change)


def _solve_with_derivatives(
    block: Block, rows: Array, link: Link, offset: float, ridge: Ridge, basis: Array, exact: bool, dtype: type
) -> tuple[_Solved, tuple[Totals, Array]]:
    rows, totals, solution = newton.solve_with_derivatives(block, link, offset, ridge, basis, rows, exact, dtype)
    return _Solved(rows, solution), (totals, rows.T @ rows)


def _product(block: Block, solution: Solution, refund: float, basis: Array, vector: Array) -> tuple[Array, float]:
    return newton.product(block, solution, refund, as_aligned(basis), as_aligned(vector[MATRIX]), float(vector[OFFSET]))
