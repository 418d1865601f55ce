"""RTRMC's cost as a function of the column space alone, with every row projected out, and its derivatives."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import links, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.newton import Ridge, Solution, Totals
from qmc_dask.kernels.vectors import Array, aligned, as_aligned, blank, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem

from . import grassmann


class State(NamedTuple):
    rows: Blocks[Array]
    basis: Array
    offset: float
    link: Link
    ceiling: int  # The rank to which the basis may still grow.
    penalty: float = 0.0  # λ²
    radius: float = np.inf
    loss: float = 0.0
    freedom: float = 0.0  # The effective number of parameters.
    recentred: bool = False


class Point:
    """The cost at a state, with its derivatives. The gradient is divided by `magnitude`, to suit float32."""

    def __init__(self, problem: Problem, state: State, exact: bool, dtype: type = np.float32) -> None:
        self.problem, self.state, self.rank = problem, state, state.basis.shape[1]
        self.relief = state.penalty * (state.link.kind == links.GAUSSIAN)
        pairs, (self.totals, self.gram) = self.solve(
            state.rows, state.basis, state.offset, np.eye(self.rank), dtype, exact
        )
        self.rows, self.solutions = pairs.map(_first), pairs.map(_second)
        gradient = aligned(problem.width + 1, self.rank, float)
        gradient[:-1, : self.rank], gradient[-1, 0] = (-self.totals.pulls, -self.totals.slope * has_offset(problem))
        grassmann.project(state.basis, gradient)
        self.magnitude = float(np.linalg.norm(gradient)) or 1.0
        self.gradient, self.basis = pad(gradient / self.magnitude, dtype), pad(state.basis, dtype)

        # A column's curvature is about its share of the rows' Gram matrix. The shift covers a rank set too high.
        self.curvature = self.totals.curvature / problem.size + self.relief
        shift = 0.02 * self.totals.loss / (self.rank * problem.density) + 1e-12 * self.gram.trace() + 1e-30
        size = self.basis.shape[1]
        self.padded_gram, self.inverse = aligned(size, size, dtype), aligned(size, size, dtype)
        self.padded_gram[: self.rank, : self.rank] = state.penalty * self.gram
        self.inverse[: self.rank, : self.rank] = np.linalg.inv(self.gram + shift * np.eye(self.rank))
        stiffness = self.curvature * (problem.column_weights + 1) / problem.height + state.penalty
        self.give = (1 / stiffness).astype(dtype)[:, None]
        self.energy = self.curvature * problem.size
        # The preconditioned gradient measures how far the observed scores still have to move.
        self.distance = max(grassmann.inner(self.gradient, self.precondition(self.gradient)), 0) ** 0.5 * self.magnitude
        data_share = self.curvature * problem.column_weights / problem.height / stiffness
        self.freedom = self.totals.freedom + max(
            np.minimum(self.rank * data_share, problem.column_counts).sum() - self.rank**2, 0
        )

    def solve(
        self,
        rows: Blocks[Array],
        basis: Array,
        offset: float,
        turn: Array,
        dtype: type | None = None,
        exact: bool = False,
    ) -> tuple[Blocks, tuple[Totals, Array]]:
        ridge = Ridge(self.state.penalty * np.eye(self.rank), self.state.penalty, self.relief)
        return self.problem.blocks.map_sum(_solve, rows, turn, basis, offset, self.state.link, ridge, dtype, exact)

    def hessian(self, vector: Array) -> Array:
        bent = np.empty_like(vector)
        shares, in_offset = self.problem.blocks.sum(_product, self.solutions, self.relief, self.basis, vector)
        np.add(shares, vector[:-1] @ self.padded_gram, out=bent[:-1])
        bent[-1], bent[-1, 0] = 0, in_offset * has_offset(self.problem)
        return grassmann.project(self.basis, bent)

    def precondition(self, vector: Array) -> Array:
        eased = vector @ self.inverse
        eased[:-1] *= self.give
        eased[-1], eased[-1, 0] = 0, vector[-1, 0] / self.energy
        return grassmann.project(self.basis, eased)

    def wanted_penalty(self, loss: float) -> float:
        """MacKay's rule: the noise variance times the effective number of parameters, over ‖W‖²."""
        return float(self.noise(loss) * self.freedom / max(self.gram.trace(), 1e-100))

    def noise(self, loss: float) -> float:
        return (
            points.noise_variance(self.problem, loss, self.freedom) if self.state.link.kind == links.GAUSSIAN else 1.0
        )


def has_offset(problem: Problem) -> bool:
    """Given thresholds fix the origin of the scores."""
    return getattr(problem.likelihood, "thresholds", None) is None


def _solve(
    block: Block,
    rows: Array,
    turn: Array,
    basis: Array,
    offset: float,
    link: Link,
    ridge: Ridge,
    dtype: type | None,
    exact: bool,
) -> tuple[Array | tuple[Array, Solution], tuple[Totals, Array]]:
    """Each row's optimum; and with a `dtype`, what Hessian products in that precision need."""
    rank, kept = basis.shape[1], dtype or np.float32
    factors = blank(rows) if link.kind == links.GAUSSIAN else pad(rows @ turn, float)
    uniform = link.kind == links.GAUSSIAN and not len(block.weights)
    roots = aligned(block.height * rank * bool(dtype), rank, kept)
    curvatures: Array = np.zeros((block.size + 16) * bool(dtype and not uniform), kept)
    solution = Solution(
        factors, roots.reshape(-1, rank, roots.shape[1]), curvatures, np.empty(block.size * exact, kept)
    )
    totals = newton.solve(
        block,
        link,
        offset,
        ridge._replace(precision=pad(ridge.precision, float)),
        pad(basis, float),
        solution,
        bool(dtype),
    )
    rows = np.ascontiguousarray(factors[:, :rank])
    return (rows, solution._replace(factors=pad(rows, kept))) if dtype else rows, (totals, rows.T @ rows)


def _first(pair: tuple[Array, Solution]) -> Array:
    return pair[0]


def _second(pair: tuple[Array, Solution]) -> Solution:
    return pair[1]


def _product(block: Block, solution: Solution, relief: float, basis: Array, vector: Array) -> tuple[Array, float]:
    return newton.product(block, solution, relief, as_aligned(basis), as_aligned(vector[:-1]), float(vector[-1, 0]))
