"""Bhaskar's Algorithm 2: minimise loss − λ Σ log(1 − (X/α)²), over all entries of X = U Vᵀ.

It starts from Algorithm 1. Nesterov's method restarts whenever the objective would rise or a step would
leave ±α. Gradients are scaled by each row's count and the other factor's Gram matrix, which changes the
speed and not the optimum. At the end the spare column is cut, and the descent goes on at the true rank.
An iteration is one round, and takes time in proportion to rows × columns.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import FitError, InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels import dense, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem, Report, Solver

from .projected import LINK_EVERY, ProjectedGradient, cut_back, factors_of, is_deficient, random_factors, scaled_link

FOLDS = 5
FIRST_STAGE = 100  # Iterations of Algorithm 1, at most.
FOLD_ITERATIONS = 60  # For each fold and λ, at most.


class Rows(NamedTuple):
    factors: Array
    pulls: Array  # The negative gradient, divided by each row's stiffness.
    velocity: Array


class State(NamedTuple):
    rows: Blocks[Rows]
    columns: Rows
    link: Link
    alpha: float
    path: Array  # The current λ, and then any that are still to come.
    objective: float = math.inf
    loss: float = math.inf
    gram: Array = np.empty(0)
    length: float = 0.1
    run: int = 0  # Steps since the last restart.
    recent: Array = np.empty(0)  # Objectives.
    deficient: bool = False  # As last seen, while the factors had their spare column.

    @property
    def bound(self) -> float:
        return self.alpha / self.link.unit


@dataclass(frozen=True)
class LogBarrier(Solver):
    """Bhaskar's logarithmic barrier method.

    Parameters
    ----------
    alpha
        As for `ProjectedGradient`.
    lam
        The barrier's weight: "cv" to choose it by five-fold cross-validation, a number, a falling
        sequence of numbers to follow, or "path" for such a sequence that ends near zero.
    accelerate
        Use Nesterov's method, and not plain gradient descent.
    max_hours
        Refuse a fit that is estimated to take longer.
    """

    alpha: float | None = None
    lam: str | float | Sequence[float] = "cv"
    accelerate: bool = True
    max_hours: float = 1.0

    name = "log-barrier"
    state_type = State
    tol = 1e-6
    patience = 50

    def __post_init__(self) -> None:
        ProjectedGradient(self.alpha)
        if isinstance(self.lam, str):
            valid = self.lam in ("cv", "path")
        else:
            given = np.asarray(self.lam, float)
            valid = bool(given.size and (given > 0).all() and np.isfinite(given).all())
            object.__setattr__(self, "lam", given.tolist())
        if not valid:
            raise InputError(f"lam must be 'cv', 'path', a positive number or a list of them, not {self.lam!r}.")

    def max_iter(self, data: Observations) -> int:
        return 2000

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        vector = 8 * padded(rank + 1, float)
        return (24 * vector, 12 * vector, 60) if self.lam == "cv" else (8 * vector, 8 * vector, 0)

    def check(self, problem: Problem) -> None:
        scaled_link(problem, self.alpha)
        entries, evaluations = problem.height * problem.width, 2000 if isinstance(self.lam, str) else 300
        hours = entries * (1 + 0.25 * problem.rank) * 1e-9 * evaluations / problem.runner.slots() / 3600
        if hours > self.max_hours:
            raise FitError(
                f"The barrier ranges over all {entries:,} entries, which would take about {hours:,.1f} hours here. Use "
                "solver='projected-gradient' for the same constraints, or the default solver, or raise max_hours."
            )

    def start(self, problem: Problem) -> State:
        first = ProjectedGradient(self.alpha)
        found = first.start(problem)
        for iteration in range(1, FIRST_STAGE + 1):
            problem.pulse("running Algorithm 1")
            found, report = first.step(problem, found, iteration)
            if report.converged:
                break
        if self.lam == "cv":
            path = np.array([self._cross_validate(problem)])
        elif self.lam == "path":
            path = _unit_weight(problem) * 4.0 ** np.arange(2, -4, -1)
        else:
            path = np.array(self.lam, float).reshape(-1)
        # Algorithm 1 ends on the bound, where the barrier is infinite.
        rows = found.rows.map(factors_of).joined()
        return _begin(problem, problem.blocks, rows, 0.9 * found.columns.factors, found.link, found.alpha, path)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        spare = state.columns.factors.shape[1] > problem.rank
        # Only the last stage needs the full precision.
        state, settled = self._descend(problem, problem.blocks, state, iteration, problem.tol * (10 if spare else 1))
        state = state._replace(deficient=is_deficient(state.gram, state.columns.factors)) if spare else state
        record = {"loss": state.loss / problem.size, "objective": state.objective / problem.size}
        record |= {"lam": float(state.path[0]), "rank_deficient": state.deficient}
        if settled and len(state.path) > 1:
            state = _standing(problem, problem.blocks, state._replace(path=state.path[1:], recent=np.empty(0)))
        elif settled and spare:
            left, right, _ = cut_back(problem, state.rows.map(factors_of), state.columns.factors, 0.99 * state.bound)
            state = _begin(problem, problem.blocks, left, right, state.link, state.alpha, state.path)._replace(
                deficient=state.deficient
            )
        elif settled:
            return state, Report(record, "the objective has settled")
        return state, Report(record)

    def factors(self, problem: Problem, state: State) -> Factors:
        found = cut_back(problem, state.rows.map(factors_of), state.columns.factors, state.bound)
        sides = points.as_sides(problem, *found, 2 * float(state.path[0]) / state.bound**2)
        return Factors(*sides, points.with_noise(problem, state.link, state.loss), 0.0, state.bound)

    def _descend(
        self, problem: Problem, blocks: Blocks[Block], state: State, iteration: int, tol: float
    ) -> tuple[State, bool]:
        for _ in range(40):
            momentum = state.run / (state.run + 3) * self.accelerate
            trial = _moved(problem, blocks, state, momentum, state.length)
            if trial.objective <= state.objective:
                state = trial._replace(run=state.run + 1, length=min(1.0, 1.1 * state.length))
                break
            state = state._replace(run=0, length=state.length / 2)
        if points.learns_thresholds(problem) and iteration % LINK_EVERY == 1:
            terms = blocks.sum(points.terms_of, state.rows.map(factors_of), state.columns.factors, 0.0, state.link)
            link = problem.likelihood.refit(state.link, terms)  # type: ignore[union-attr]
            columns = state.columns._replace(factors=state.columns.factors * min(1, state.link.unit / link.unit))
            state = _standing(problem, blocks, state._replace(link=link, columns=columns))
        recent = np.append(state.recent, state.objective)[-LINK_EVERY - 1 :]
        settled = len(recent) > LINK_EVERY and np.ptp(recent) <= LINK_EVERY * tol * state.objective
        return state._replace(recent=recent), settled

    def _cross_validate(self, problem: Problem) -> float:
        """Halve λ until the held-out loss rises. Folds start afresh, since Algorithm 1 has seen all the data."""
        link, alpha = scaled_link(problem, self.alpha)
        lam, seed = 128 * _unit_weight(problem), derive(problem.seed, 2)
        folds = [
            [problem.blocks.map(_fold, seed, fold, held_out) for held_out in (False, True)] for fold in range(FOLDS)
        ]
        rows, columns = (random_factors(problem, side, 0.003 * alpha / link.unit)[:, 1:] for side in (0, 1))
        states = [_begin(problem, train, rows, columns, link, alpha, np.array([lam])) for train, _ in folds]
        losses: list[float] = []
        for _ in range(14):
            losses.append(0.0)
            for fold, (train, test) in enumerate(folds):
                state = _standing(problem, train, states[fold]._replace(path=np.array([lam]), recent=np.empty(0)))
                for iteration in range(1, FOLD_ITERATIONS + 1):
                    problem.pulse(f"cross-validating λ = {lam:.3g}")
                    state, settled = self._descend(problem, train, state, iteration, 1e-4)
                    if settled:
                        break
                states[fold] = _anchored(problem, state)
                losses[-1] += test.sum(
                    points.terms_of, state.rows.map(factors_of), state.columns.factors, 0.0, state.link
                ).loss
            if losses[-1] > min(losses):
                break
            lam /= 2
        if len(losses) < 3 or losses[-1] == min(losses):
            return 2 * lam
        before, least, after = losses[-3:]  # The vertex of the parabola through them.
        return float(2 * lam * 2 ** ((after - before) / (2 * (before + after - 2 * least))))


def _unit_weight(problem: Problem) -> float:
    """The share of all entries that the factors can fit, which sets the scale of a useful λ."""
    return problem.rank * (problem.height + problem.width) / (problem.height * problem.width)


def _fold(block: Block, seed: int, fold: int, held_out: bool) -> Block:
    return block.take(np.flatnonzero(((block.chances(seed) * FOLDS).astype(int) == fold) == held_out))


def _anchored(problem: Problem, state: State) -> State:
    """The same state with no lineage, at rest."""
    return state._replace(rows=state.rows.like(state.rows.collect()), run=0)


def _begin(
    problem: Problem, blocks: Blocks[Block], rows: Array, columns: Array, link: Link, alpha: float, path: Array
) -> State:
    resting = [Rows(side, 0 * side, 0 * side) for side in (rows, columns)]
    return _standing(
        problem, blocks, State(problem.spread(resting[0]), resting[1], link, alpha, path, gram=rows.T @ rows)
    )


def _standing(problem: Problem, blocks: Blocks[Block], state: State) -> State:
    """The objective and gradient where the state stands."""
    return _moved(problem, blocks, state, None, 0.0)


def _moved(problem: Problem, blocks: Blocks[Block], state: State, momentum: float | None, length: float) -> State:
    factors, lam, bound = state.columns.factors, float(state.path[0]), state.bound
    columns = _stride(state.columns, momentum, length * _inverse(state.gram / problem.height))
    metric = length * _inverse(factors.T @ factors / problem.width)
    rows, (loss, barrier, pulls, squares, gram) = blocks.map_sum(
        _evaluate, state.rows, momentum, metric, columns.factors, state.link, lam, bound
    )
    pulls /= _stiffness(problem.column_counts, problem.height, squares, state.link, lam, bound)
    return state._replace(
        rows=rows, columns=columns._replace(pulls=pulls), objective=loss + lam * barrier, loss=loss, gram=gram
    )


def _inverse(moment: Array) -> Array:
    return np.linalg.inv(moment + (0.01 * moment.trace() / len(moment) + 1e-6) * np.eye(len(moment)))


def _stiffness(counts: Array, others: int, squares: Array, link: Link, lam: float, bound: float) -> Array:
    """About each row's total curvature. A row near the bound is stiff, and need not hold the others back."""
    return (counts / link.variance + lam / bound**2 * (2 * others + 4 * squares) + 1)[:, None]


def _stride(rows: Rows, momentum: float | None, metric: Array) -> Rows:
    """Nesterov's step, written for the look-ahead point so that it needs one evaluation."""
    if momentum is None:
        return rows
    push = rows.pulls @ metric
    velocity = momentum * rows.velocity + push
    return Rows(rows.factors + momentum * velocity + push, rows.pulls, velocity)


def _evaluate(
    block: Block,
    rows: Rows,
    momentum: float | None,
    metric: Array,
    columns: Array,
    link: Link,
    lam: float,
    bound: float,
) -> tuple[Rows, tuple[Any, ...]]:
    rows = _stride(rows, momentum, metric)
    barrier, own_push, push = dense.barrier(rows.factors / bound, columns)
    loss, own, pulls = newton.gradients(block, link, rows.factors, columns)
    own = (own - lam / bound * own_push[:, :-1]) / _stiffness(
        block.counts, len(columns), own_push[:, -1], link, lam, bound
    )
    shares = loss, barrier, pulls - lam * push[:, :-1], push[:, -1], rows.factors.T @ rows.factors
    return rows._replace(pulls=own), shares
