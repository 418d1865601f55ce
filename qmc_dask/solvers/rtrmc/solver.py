"""Boumal and Absil's RTRMC: trust regions over the column space, with every row solved exactly.

For an orthonormal basis V and an offset c, the Gaussian cost is

    ½ min_W  Σ_observed weight · (W Vᵀ + c − X)²  +  λ² Σ_unobserved (W Vᵀ)²,

and under probit or logit it is min_W Σ_observed −log f + ½ λ² ‖W‖². An iteration takes two rounds, and
one more for each Hessian product. Products are in float32, and cost and gradient in float64.

Dimensions come in only as the residual calls for them. Spare ones could fit the observed entries
exactly and still be wrong elsewhere, so this is what makes a rank set too high harmless.
"""

import math
from dataclasses import dataclass

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels import links
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem, Report, Solver

from . import grassmann
from . import rank as spectral
from .cost import Point, State, has_offset

STALLED = 0.002  # When a step could remove less than this share of the loss, the rank is reconsidered.
SIGNAL = 4 / 3  # Gavish and Donoho's threshold on a squared singular value, as a multiple of the noise's largest.
LEAST_PENALTY = 1e-14  # As a share of the density. It keeps rows with too few entries solvable.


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
    state_type = State
    tol = 1e-12
    prefers_levels = False
    patience = 4

    def __post_init__(self) -> None:
        if self.hessian not in ("gauss-newton", "exact"):
            raise InputError(f"hessian must be 'gauss-newton' or 'exact', not {self.hessian!r}.")
        if self.lam is not None and (isinstance(self.lam, str) or not 0 <= self.lam < math.inf):
            raise InputError(f"lam must be a number that is not negative, not {self.lam!r}.")

    def max_iter(self, data: Observations) -> int:
        return 300

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        single, double = 4 * padded(rank, np.float32), 8 * padded(rank, float)
        return (rank + 1) * single + 3 * double, 4 * double, 4 + 4 * (self.hessian == "exact")

    def check(self, problem: Problem) -> None:
        if problem.rank > problem.width:
            raise InputError(f"The rank cannot exceed the matrix's shorter side, which is {problem.width}.")

    def start(self, problem: Problem) -> State:
        link, offset = problem.likelihood.start(problem.data)
        link, columns = link._replace(sharpness=1.0), np.empty((problem.width, 0))
        if problem.init:
            rank = min(problem.rank, problem.init.factors.rank)
            _, columns, offset, link = points.earlier_factors(problem, link, rank)
        rows = problem.spread(np.zeros((problem.height, columns.shape[1])))
        state = State(rows, np.linalg.qr(columns)[0], offset * has_offset(problem), link, problem.rank)
        state = state if problem.init else _grown(problem, state, problem.rank)
        freedom = min(state.basis.shape[1] * (problem.height + problem.width), problem.size)
        return state._replace(penalty=self._penalty(problem, problem.density * freedom / problem.size / link.variance))

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        here = Point(problem, state, self.hessian == "exact")
        loss, gradient = here.totals.loss, here.distance / math.sqrt(here.energy)
        state = state._replace(rows=here.rows, loss=loss, freedom=here.freedom)
        reducible = here.distance**2 / max(2 * loss, 1e-300)
        record = {"gradient": gradient, "lam": math.sqrt(state.penalty), "rank": here.rank, "products": 0}
        exact = loss <= max(100 * problem.tol, 1e-13) ** 2 * here.energy
        steady = abs(math.log(self._penalty(problem, here.wanted_penalty(loss)) / state.penalty)) < 0.02
        revised = self._revised(here, state) if reducible < STALLED and not exact else None
        if revised is not None:
            state, reason = revised, ""
        elif gradient <= problem.tol and (steady or exact):
            reason = "the gradient vanished"
        elif reducible <= math.sqrt(problem.tol) and steady:
            reason = "the cost has settled"
        else:
            # Solve the model only as well as the step's size warrants, and no further than the tolerance.
            forcing = max(gradient, 0.2 * problem.tol / max(gradient, 1e-300), 1e-4, 0.1 - 4 * reducible)
            (state, record["products"]), reason = self._advance(here, state, min(forcing, 0.1)), ""
        return state, Report({"loss": state.loss / problem.size} | record, reason)

    def factors(self, problem: Problem, state: State) -> Factors:
        found = points.balanced(state.rows.joined(), state.basis, problem.rank)
        link = points.with_noise(problem, state.link, state.loss, state.freedom)
        return Factors(*points.as_sides(problem, *found, state.penalty), link, state.offset)

    def _penalty(self, problem: Problem, automatic: float) -> float:
        wanted = min(automatic, 100 * problem.density, 0.5) if self.lam is None else self.lam**2
        return max(wanted, LEAST_PENALTY * problem.density)

    def _advance(self, here: Point, state: State, forcing: float) -> tuple[State, int]:
        """One trust-region step, if the cost agrees well enough with its model; then new thresholds and λ."""
        problem, products = here.problem, 0
        if here.distance > 1e-15 * math.sqrt(here.energy):
            radius = min(state.radius, math.sqrt(here.energy)) / here.magnitude
            step = grassmann.truncated_cg(here.gradient, here.hessian, here.precondition, radius, forcing)
            basis, triangle, offset = grassmann.retract(
                state.basis, state.offset, here.magnitude * step.vector.astype(float)
            )
            rows, (totals, _) = here.solve(here.rows, basis, offset, triangle.T)
            rounding = 1e-14 * (abs(here.totals.cost) + math.sqrt(here.totals.loss)) + 1e-300
            agreement = (here.totals.cost - totals.cost + rounding) / (step.decrease * here.magnitude**2 + rounding)
            products = step.products
            state = state._replace(radius=grassmann.resized(radius, step, agreement) * here.magnitude)
            if agreement > 0.1:
                state = state._replace(rows=rows, basis=basis, offset=offset, loss=totals.loss)
        if points.learns_thresholds(problem):
            state = state._replace(link=points.refit(problem, state.link, state.rows, state.basis, state.offset))
        return state._replace(penalty=self._penalty(problem, here.wanted_penalty(state.loss))), products

    def _revised(self, here: Point, state: State) -> State | None:
        """When progress stalls: drop dimensions that fit only noise, add more, or look for a better offset."""
        problem, (squares, turn) = here.problem, np.linalg.eigh(here.gram)
        seen = here.curvature * problem.density
        edge = here.noise(state.loss) * (math.sqrt(problem.height) + math.sqrt(problem.width)) ** 2
        supported = max(1, int((squares * (seen + state.penalty) ** 2 / seen > SIGNAL * edge).sum()))
        if self.lam is None and supported < here.rank <= state.ceiling and here.rank < problem.width:
            kept = (supported + here.rank) // 2  # Spare dimensions blur the test, so they go half at a time.
            return _turned(state, turn[:, -kept:])._replace(ceiling=kept)
        if here.rank < state.ceiling:
            return _grown(problem, state, state.ceiling)
        # The offset can be trapped only if the constant vector lies near the column space.
        suspect = np.sum(state.basis.sum(axis=0) ** 2) > problem.width / 2 and here.rank < problem.width
        if suspect and state.link.kind == links.GAUSSIAN and not state.recentred:
            return self._recentred(problem, state)
        return None

    def _recentred(self, problem: Problem, state: State) -> State:
        """Subtracting the mean raises an exact matrix's rank by one, and the offset cannot always creep back.

        So fit one dimension more, move the offset to where that dimension is least needed, and compare.
        """

        def improved(trial: State) -> State:
            for _ in range(3):
                problem.pulse("validating the offset")
                here = Point(problem, trial, False)
                trial, _ = self._advance(here, trial._replace(rows=here.rows, loss=here.totals.loss), 0.1)
            return trial

        rank = state.basis.shape[1]
        wider = improved(_grown(problem, state, rank + 1))
        shift, basis = _best_shift(wider.rows.joined(), wider.basis, rank)
        trial = improved(
            state._replace(basis=basis, offset=wider.offset + shift, penalty=wider.penalty, radius=math.inf)
        )
        return (trial if trial.loss < 0.9 * state.loss else state)._replace(recentred=True)


def _turned(state: State, turn: Array) -> State:
    return state._replace(rows=state.rows.map(np.matmul, turn), basis=state.basis @ turn, radius=math.inf)


def _grown(problem: Problem, state: State, most: int) -> State:
    """With the directions that stand out in the residual added to the basis."""
    rank = state.basis.shape[1]
    fresh = spectral.directions(problem, state.link, state.rows, state.basis, state.offset, most - rank)
    basis, triangle = np.linalg.qr(np.hstack([state.basis, fresh]))
    return state._replace(rows=state.rows.map(np.matmul, triangle[:, :rank].T), basis=basis, radius=math.inf)


def _best_shift(rows: Array, basis: Array, rank: int) -> tuple[float, Array]:
    """The constant whose removal brings rows @ basisᵀ closest to this rank, and the column space that is left."""
    left = points.triangle(np.column_stack([rows, np.ones(len(rows))]))
    wider, right = np.linalg.qr(np.column_stack([basis, np.ones(len(basis))]))
    shifts = np.outer([-1, 1], np.geomspace(0.01, 1000, 400)).reshape(-1)
    cores = left[:, :-1] @ right[:, :-1].T - shifts[:, None, None] * np.outer(left[:, -1], right[:, -1])
    best = (np.linalg.svd(cores, compute_uv=False)[:, rank:] ** 2).sum(axis=1).argmin()
    return float(shifts[best]), wider @ np.linalg.svd(cores[best])[2][:rank].T
