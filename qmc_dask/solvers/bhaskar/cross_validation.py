"""The barrier's weight λ, chosen by the held-out loss."""

import numpy as np

from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Problem

from .constraints import random_factors
from .nesterov import Descent, State

FOLDS = 5
HALVINGS = 14  # Of λ, at most. It starts at 2⁷ natural weights.
ITERATIONS = 60  # For each fold and λ, at most. Each goes on from the last λ's result.
TOL = 1e-4


def natural_weight(problem: Problem) -> float:
    """The share of all entries that the factors can fit, which sets the scale of a useful λ."""
    return problem.rank * (problem.height + problem.width) / (problem.height * problem.width)


def best_weight(problem: Problem, link: Link, alpha: float, accelerate: bool) -> float:
    """Halve λ until the held-out loss rises. Folds start afresh, since Algorithm 1 has seen all the data."""
    lam, seed = 128 * natural_weight(problem), derive(problem.seed, 2)
    descents = [
        Descent(problem, problem.blocks.map(Block.fold, seed, FOLDS, fold, False), accelerate) for fold in range(FOLDS)
    ]
    held_out = [problem.blocks.map(Block.fold, seed, FOLDS, fold, True) for fold in range(FOLDS)]
    rows, columns = random_factors(problem, size=0.003 * alpha / link.unit)
    rows, columns = rows.view(_without_spare), _without_spare(columns)
    states = [descent.start(rows, columns, link, alpha, np.array([lam])) for descent in descents]
    losses: list[float] = []
    for _ in range(HALVINGS):
        states = [_fitted(descent, state, lam) for descent, state in zip(descents, states, strict=True)]
        losses.append(sum(map(_loss, held_out, states, strict=True)))
        if losses[-1] > min(losses):
            break
        lam /= 2
    if len(losses) < 3 or losses[-1] == min(losses):
        return 2 * lam
    before, least, after = losses[-3:]  # The vertex of the parabola through them.
    return float(2 * lam * 2 ** ((after - before) / (2 * (before + after - 2 * least))))


def _fitted(descent: Descent, state: State, lam: float) -> State:
    state = descent.with_path(state, np.array([lam]))
    for iteration in range(1, ITERATIONS + 1):
        descent.problem.pulse(f"cross-validating λ = {lam:.3g}")
        state = descent.iterate(state, iteration)
        if state.has_settled(TOL):
            break
    # The loop is not yet running to cut the lineage, so it is cut here.
    return state._replace(rows=state.rows.rooted(), steps_since_restart=0)


def _without_spare(factors: Array) -> Array:
    return factors[:, 1:]


def _loss(blocks: Blocks[Block], state: State) -> float:
    return points.threshold_terms(blocks, state.link, state.row_values, state.columns.values).loss
