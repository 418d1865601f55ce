"""Boumal and Absil's RTRMC: trust regions over the column space, with every row solved exactly.

For an orthonormal basis V and an offset c, the Gaussian cost is

    ½ min_W [ Σ_observed weight · (W Vᵀ + c − X)²  +  λ² Σ_unobserved (W Vᵀ)² ],

and for levels or intervals it is min_W [ Σ_observed −log f + ½ λ² ‖W‖² ]. An iteration takes two rounds, and one more
if thresholds, or the noise of intervals, are learned. Each Hessian product is a quick round, in float32. The rest is in
float64.

The module `step` has the published method, on `cost`, `grassmann` and `trust_region`. Five safeguards stand beside
it, so that nothing needs tuning: `penalty`, `rank`, `offset`, `noise` and `validation`. Adding dimensions takes six
passes in place of a step, and the one check of the offset takes that and six steps.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.solvers import points
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.problem import Problem

from .cost import QuadraticModel, quadratic_model
from .noise import noise_change, with_noise_times
from .offset import offset_may_be_trapped, with_checked_offset
from .penalty import LEAST_PENALTY, first_penalty, learned_penalty
from .rank import with_more_dimensions, without_spare_dimensions
from .state import SCHEMA, State
from .step import LOOSEST, forcing_term, trust_region_step
from .validation import needs_validation, validated_floor

# The rank and the offset are reconsidered when a step could remove less than this share of the loss. Much later, spare
# dimensions have overfitted; much sooner, useful ones have not yet grown and are dropped.
STALLED = 0.01
PILOT_ITERATIONS = 30


@dataclass(frozen=True)
class RTRMC(Solver):
    """Riemannian trust regions: for exact recovery, and for maximum likelihood at a known rank.

    Parameters
    ----------
    lam
        The weight λ that draws unobserved entries towards the offset. By default it follows the
        ratio of noise to signal, and so reaches zero on noiseless data.
    hessian
        "gauss-newton", or "exact" as published.
    """

    lam: float | None = None
    hessian: str = "gauss-newton"

    name = "rtrmc"
    schema = SCHEMA
    tol = 1e-12
    diagnostic = "gradient"
    prefers_levels = False
    patience = 4

    def __post_init__(self) -> None:
        if self.hessian not in ("gauss-newton", "exact"):
            raise InputError(f"hessian must be 'gauss-newton' or 'exact', not {self.hessian!r}.")
        if self.lam is not None and (isinstance(self.lam, str) or not 0 <= self.lam < math.inf):
            raise InputError(f"lam must be a number that is not negative, not {self.lam!r}.")

    def max_iter(self, data: Observations) -> int:
        return 300

    def footprint(self, data: Observations, rank: int) -> Footprint:
        """Each row keeps a root of its inverse Hessian, so memory grows with the square of the rank."""
        single, double = 4 * padded(rank, np.float32), 8 * padded(rank, float)
        per_observation = 8 if self.hessian == "exact" else 4
        return Footprint(
            per_row=(rank + 1) * single + 3 * double, per_column_in_slot=4 * double, per_observation=per_observation
        )

    def check(self, problem: Problem) -> None:
        if problem.rank > problem.width:
            raise InputError(f"The rank cannot exceed the matrix's shorter side, which is {problem.width}.")

    def start(self, problem: Problem) -> State:
        link, offset = problem.likelihood.start(problem.data)
        link, basis = link._replace(inverse_noise=1.0), np.empty((problem.width, 0))
        if problem.init:
            earlier, offset, link = points.warm_start(problem, link, min(problem.rank, problem.init.factors.rank))
            basis = np.linalg.qr(earlier.columns).Q
        rows = problem.rows.map(_zeros, basis.shape[1])
        state = State(rows, basis, 0.0 if problem.likelihood.fixes_origin else offset, link, most_rank=problem.rank)
        if not problem.init:
            state = with_more_dimensions(problem, state, problem.rank)
        return self._with_penalty(problem, state, first_penalty(problem, state))

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        model = quadratic_model(problem, state, exact=self.hessian == "exact")
        # All but the loss describe the point that the step starts from.
        record = {"gradient": model.movement, "lam": math.sqrt(state.penalty), "rank": state.rank}
        state, products, converged = model.state, 0, ""
        change = noise_change(problem, state)
        has_stalled = model.reducible < STALLED and change == 1
        if has_stalled and (revised := self._revised(model)):
            state = revised
        elif model.movement <= problem.tol and change == 1:
            converged = "the gradient vanished"
        elif has_stalled and model.reducible <= math.sqrt(problem.tol):  # With noise, half the digits are plenty.
            converged = "the cost has settled"
        else:
            state, products = self._advance(model, forcing_term(model, problem.tol))
            state = with_noise_times(change, state)
        if converged and self.lam is None and needs_validation(problem, state):
            floor = validated_floor(problem, self._pilot)
            converged = converged if floor <= state.penalty else ""
            state = self._with_penalty(problem, state._replace(penalty_floor=floor, radius=math.inf), state.penalty)
        return state, Report({"loss": state.loss / problem.size} | record | {"products": products}, converged)

    def factors(self, problem: Problem, state: State) -> Factors:
        found = points.balanced(state.rows.kept(), state.basis, problem.rank)
        link = points.with_noise(problem, state.link, state.loss, state.freedom)
        ridge = state.penalty * found.singular_values
        return Factors(*points.as_sides(problem, found, ridge, ridge), link, state.offset)

    def _advance(self, model: QuadraticModel, forcing: float) -> tuple[State, int]:
        """The published step, and then new thresholds and a new λ. Also returns the Hessian products taken."""
        problem = model.problem
        state, products = trust_region_step(model, forcing)
        if problem.likelihood.learns_edges:
            terms = points.threshold_terms(problem.blocks, state.link, state.rows, state.basis, state.offset)
            state = state._replace(link=problem.likelihood.refined(state.link, terms))
        return self._with_penalty(problem, state, learned_penalty(model, state)), products

    def _revised(self, model: QuadraticModel) -> State | None:
        """When progress stalls: add dimensions, or else drop those that fit only noise, or else check the offset."""
        problem, state = model.problem, model.state
        if state.rank < state.most_rank:
            return with_more_dimensions(problem, state, state.most_rank)
        # Not before all are in, since the signal of a missing dimension would pass for noise.
        if self.lam is None and (narrower := without_spare_dimensions(model)):
            return narrower
        if offset_may_be_trapped(problem, state):
            return with_checked_offset(problem, state, partial(self._rough_step, problem))
        return None

    def _pilot(self, problem: Problem, penalty_floor: float) -> State:
        state = self.start(problem)
        state = self._with_penalty(problem, state._replace(penalty_floor=penalty_floor), state.penalty)
        for iteration in range(1, PILOT_ITERATIONS + 1):
            problem.pulse("cross-validating")
            state, report = self.step(problem, state, iteration)
            if report.stop:
                break
        return state

    def _rough_step(self, problem: Problem, state: State) -> State:
        state, _ = self._advance(quadratic_model(problem, state, exact=False), LOOSEST)
        return state

    def _with_penalty(self, problem: Problem, state: State, automatic: float) -> State:
        wanted = max(automatic, state.penalty_floor or 0) if self.lam is None else self.lam**2
        return state._replace(penalty=max(wanted, LEAST_PENALTY * problem.density))


def _zeros(rows: range, rank: int) -> Array:
    return np.zeros((len(rows), rank))
