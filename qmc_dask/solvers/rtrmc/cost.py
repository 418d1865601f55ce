"""RTRMC's cost as a function of the basis and the offset alone, with every row at its optimum; and its quadratic model.

Since V is orthonormal, the penalty on the unobserved entries is λ² ‖W‖² less the same on the observed ones. So a row
pays a ridge, and gets a *refund* on each observed entry. Under probit or logit there is no refund: their curvature
vanishes far from a threshold, so nothing would then hold back a row whose entries all lie on one side.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import jacobi, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.newton import Ridge, Solution, Totals
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem

from .grassmann import MATRIX, OFFSET, inner, tangent
from .state import State

SPARE_SHIFT = 0.02  # Spare dimensions make WᵀW singular, so this share of the loss is spread over its diagonal.
FEW_IN_COLUMN = 15  # Entries for each dimension. With more, a column's Hessian is much like WᵀW.
MOST_IN_HESSIANS = 2**23  # Numbers. Each block sends them to the driver.


def evaluate(problem: Problem, state: State, basis: Array, offset: float) -> tuple[Blocks[Array], Totals]:
    """The best rows for another basis and offset, and the totals there. It takes one round."""
    at = state.link, offset, _ridge(problem, state), basis
    if problem.likelihood.has_constant_curvature:  # The next model needs no first guess, so they need not be kept.
        solved = problem.blocks.view(newton.solve, *at)
        return solved.view(itemgetter(0)), solved.quick_sum(itemgetter(1))
    return problem.blocks.map_sum(newton.solve, *at, state.rows.view(np.matmul, state.basis.T @ basis))


def quadratic_model(problem: Problem, state: State, exact: bool, dtype: type = np.float32) -> QuadraticModel:
    """Solve every row, and keep what Hessian products in `dtype` need. It takes one round."""
    ridge, guesses = _ridge(problem, state), None if problem.likelihood.has_constant_curvature else state.rows
    solved, (totals, gram) = problem.blocks.map_sum(
        _solve_with_derivatives, guesses, state.link, state.offset, ridge, state.basis, exact, dtype
    )
    mean_curvature = totals.curvature / problem.size + ridge.refund
    # A column's Hessian is about WᵀW times its *share*: that of the rows which it has observed, plus λ².
    from_data = mean_curvature * problem.column_weights / problem.height
    shares = from_data + mean_curvature / problem.height + state.penalty  # With one more entry, for empty ones.
    # Its parameters count by the data's part in that. A change of basis takes rank² of them all.
    in_columns = np.minimum(state.rank * from_data / shares, problem.column_counts).sum() - state.rank**2
    shift = SPARE_SHIFT * totals.loss / (state.rank * problem.density) + 1e-12 * gram.trace() + 1e-30

    # The ridge's gradient, λ² V WᵀW, lies in the span of V, so the projection removes it. Its Hessian stays.
    gradient = tangent(state.basis, -totals.column_slopes, _if_offset_is_free(problem, -totals.slope))
    gradient_norm = float(np.linalg.norm(gradient)) or 1.0
    return QuadraticModel(
        problem=problem,
        state=state._replace(
            rows=solved.field("rows").kept(), loss=totals.loss, freedom=float(totals.freedom + max(in_columns, 0))
        ),
        cost=totals.cost,
        gram=gram,
        mean_curvature=mean_curvature,
        gradient_norm=gradient_norm,
        unit_gradient=(gradient / gradient_norm).astype(dtype),
        refund=ridge.refund,
        solved=solved,
        basis=state.basis.astype(dtype),
        ridge_hessian=(state.penalty * gram).astype(dtype),
        shifted_gram=gram + shift * np.eye(state.rank),
        inverse_gram=np.linalg.inv(gram + shift * np.eye(state.rank)).astype(dtype),
        inverse_shares=(1 / shares).astype(dtype)[:, None],
    )


@dataclass(frozen=True)
class QuadraticModel:
    """The cost near a state. The norm of a step is about that of the change which it makes to the observed scores."""

    problem: Problem
    state: State  # With its rows at their optimum.
    cost: float
    gram: Array  # WᵀW
    mean_curvature: float  # Of an entry's loss in its score.
    gradient_norm: float
    unit_gradient: Array  # The gradient itself can be too small for float32.

    # For products and the preconditioner, in their precision.
    refund: float
    solved: Blocks[_Solved]
    basis: Array
    ridge_hessian: Array
    shifted_gram: Array
    inverse_gram: Array
    inverse_shares: Array

    @property
    def total_curvature(self) -> float:
        return self.mean_curvature * self.problem.size

    @cached_property
    def distance(self) -> float:
        """About the norm of the Newton step."""
        return self.gradient_norm * math.sqrt(max(inner(self.unit_gradient, self.precondition(self.unit_gradient)), 0))

    @property
    def movement(self) -> float:
        """About the root mean square by which the observed scores have yet to move."""
        return self.distance / math.sqrt(self.total_curvature)

    @property
    def reducible(self) -> float:
        """About the share of the loss that the Newton step would remove."""
        return 0.5 * self.distance**2 / max(self.state.loss, 1e-300)

    def hessian(self, vector: Array) -> Array:
        """Times a tangent vector. It takes one quick round."""
        in_basis, in_offset = self.problem.blocks.quick_sum(_product, self.solved, self.refund, vector)
        in_basis = in_basis + vector[MATRIX] @ self.ridge_hessian
        return tangent(self.basis, in_basis, _if_offset_is_free(self.problem, in_offset))

    def precondition(self, vector: Array) -> Array:
        matrix = vector[MATRIX] @ self.inverse_gram
        matrix *= self.inverse_shares
        return tangent(self.basis, matrix, vector[OFFSET] / self.total_curvature)

    def close_preconditioner(self) -> Callable[[Array], Array]:
        """From each column's own Hessian, if those differ much. It takes a round, and saves two products in three."""
        problem, rank = self.problem, self.state.rank
        if problem.size > FEW_IN_COLUMN * rank * problem.width or problem.width * rank**2 > MOST_IN_HESSIANS:
            return self.precondition
        hessians, common = problem.blocks.quick_sum(_column_hessians, self.solved), self.shifted_gram
        shares = np.full(problem.width, self.mean_curvature / problem.height + self.state.penalty)
        roots = jacobi.invert(hessians, common, shares, float(np.linalg.eigvalsh(common)[0]))

        def precondition(vector: Array) -> Array:
            matrix = jacobi.solve(roots, pad(vector[MATRIX], vector.dtype))[:, :rank]
            return tangent(self.basis, matrix, vector[OFFSET] / self.total_curvature)

        return precondition


def _if_offset_is_free(problem: Problem, derivative: float) -> float:
    return 0.0 if problem.likelihood.fixes_origin else derivative


def _ridge(problem: Problem, state: State) -> Ridge:
    refund = state.penalty if problem.likelihood.has_constant_curvature else 0.0
    return Ridge(precision=state.penalty * np.eye(state.rank), least=state.penalty, refund=refund)


class _Solved(NamedTuple):
    rows: Array
    solution: Solution
    basis: Array  # Padded. It stays beside the solution, so that a product need not send it.


def _solve_with_derivatives(
    block: Block, guesses: Array | None, link: Link, offset: float, ridge: Ridge, basis: Array, exact: bool, dtype: type
) -> tuple[_Solved, tuple[Totals, Array]]:
    rows, totals, solution = newton.solve_with_derivatives(block, link, offset, ridge, basis, guesses, exact, dtype)
    return _Solved(rows, solution, pad(basis, dtype)), (totals, rows.T @ rows)


def _column_hessians(block: Block, solved: _Solved) -> Array:
    rows, _, curvatures, _ = solved.solution
    return jacobi.hessians(block, rows, curvatures, len(solved.basis), solved.rows.shape[1])


def _product(block: Block, solved: _Solved, refund: float, vector: Array) -> tuple[Array, float]:
    direction = pad(vector[MATRIX], vector.dtype)
    in_basis, in_offset = newton.product(block, solved.solution, refund, solved.basis, direction, float(vector[OFFSET]))
    return np.ascontiguousarray(in_basis[:, : vector.shape[1]]), in_offset
