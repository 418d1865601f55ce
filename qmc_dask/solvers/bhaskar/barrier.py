"""Bhaskar's Algorithm 2: minimise loss − λ Σ log(1 − (X/α)²), over all entries of X = U Vᵀ.

It starts from Algorithm 1, and descends by Nesterov's method for each λ in turn. Then the spare dimension is cut, and
the descent goes on at the true rank. An iteration is one round for each trial step: usually one, and at most forty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import FitError, InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.solvers import points, settling
from qmc_dask.solvers.base import LINEAGE, Footprint, Report, Solver
from qmc_dask.solvers.fields import InBlocks, Record, Under
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import LINK

from . import cross_validation
from .constraints import check_alpha, cut_back, is_deficient
from .nesterov import Descent, Factor, State
from .projected import ProjectedGradient

FIRST_STAGE = 100  # Iterations of Algorithm 1, at most.

_FACTOR = Record(Factor, values="factors", descent="pulls", velocity="velocity")
SCHEMA = Record(
    State,
    rows=Under("rows", InBlocks(_FACTOR)),
    columns=Under("columns", _FACTOR),
    link=Under("link", LINK),
    alpha="alpha",
    path="path",
    objective="objective",
    loss="loss",
    row_gram="gram",
    length="length",
    steps_since_restart="run",
    objectives="recent",
    is_deficient="deficient",
)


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
    schema = SCHEMA
    takes_intervals = False
    tol = 1e-6
    diagnostic = "objective_change"
    patience = 50

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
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

    def footprint(self, data: Observations, rank: int) -> Footprint:
        vector = 8 * padded(rank + 1, float)
        if self.lam == "cv":  # Each fold has its own factors and observations.
            return Footprint(per_row=24 * vector, per_column_in_slot=12 * vector, per_observation=60)
        return Footprint(per_row=8 * vector, per_column_in_slot=8 * vector)

    def round_seconds(self, data: Observations, rank: int) -> float:
        return 1e-9 * math.prod(data.shape) * (1 + 0.25 * rank)

    def check(self, problem: Problem) -> None:
        problem.likelihood.start_within(problem.data, self.alpha)
        entries, evaluations = problem.height * problem.width, 2000 if isinstance(self.lam, str) else 300
        hours = evaluations * self.round_seconds(problem.data, problem.rank) / 3600 / problem.runner.slots()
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
            if report.stop:
                break
            if iteration % LINEAGE == 0:  # The loop is not yet running to cut it.
                found = found._replace(rows=found.rows.rooted())
        columns = 0.9 * found.columns.values  # Algorithm 1 ends on the bound, where the barrier is infinite.
        return self._descent(problem).start(found.row_values, columns, found.link, found.alpha, self._path(problem))

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        descent, has_spare = self._descent(problem), state.columns.values.shape[1] > problem.rank
        state = descent.iterate(state, iteration)
        if has_spare:
            state = state._replace(is_deficient=is_deficient(state.row_gram, state.columns.values))
        record = {
            "loss": state.loss / problem.size,
            "objective": state.objective / problem.size,
            "objective_change": settling.change(state.objectives) / problem.size,
            "lam": state.lam,
            "rank_deficient": state.is_deficient,
        }
        if not state.has_settled(10 * problem.tol if has_spare else problem.tol):  # Only the last stage needs it all.
            return state, Report(record)
        if len(state.path) > 1:
            return descent.with_path(state, state.path[1:]), Report(record)
        if has_spare:
            cut = cut_back(problem, state.row_values, state.columns.values, 0.99 * state.bound)
            narrower = descent.start(cut.rows, cut.columns, state.link, state.alpha, state.path)
            return narrower._replace(is_deficient=state.is_deficient), Report(record)
        if state.is_stuck:
            return state, Report(record, "the line search found no step that lowers the objective", falls_short=True)
        return state, Report(record, "the objective has settled")

    def factors(self, problem: Problem, state: State) -> Factors:
        found = cut_back(problem, state.row_values, state.columns.values, state.bound)
        ridge = 2 * state.lam / state.bound**2 * found.singular_values  # From the barrier's curvature at zero.
        rows, columns = points.as_sides(problem, found, ridge, ridge)
        return Factors(rows, columns, points.with_noise(problem, state.link, state.loss), bound=state.bound)

    def _descent(self, problem: Problem) -> Descent:
        return Descent(problem, problem.blocks, self.accelerate)

    def _path(self, problem: Problem) -> Array:
        if self.lam == "cv":
            link, alpha = problem.likelihood.start_within(problem.data, self.alpha)
            return np.array([cross_validation.best_weight(problem, link, alpha, self.accelerate)])
        if self.lam == "path":
            return cross_validation.natural_weight(problem) * 4.0 ** np.arange(2, -4, -1)
        return np.array(self.lam, float).reshape(-1)
