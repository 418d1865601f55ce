"""Safeguard: on small data, a cross-validation against the mean.

Few entries, or a few huge ones, can be fitted so closely that the noise seems small, and λ then falls too far.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers import points
from qmc_dask.solvers.problem import Plan, Problem

from .noise import with_noise_times
from .penalty import noise_variance
from .state import State

MOST_SIZE = 30_000  # Observations.
FOLDS = 5
TOL = 1e-3
EXACT = 1e-3  # A noise variance below which the entries were fitted exactly.
DETERMINED = 0.9  # That is proof enough if there are at most so many parameters for each.
FLOORS = (0.0, 0.25, 1.0, 4.0, 16.0, 100.0, 10_000.0)  # On λ², in the order in which they are tried.


def needs_validation(problem: Problem, state: State) -> bool:
    if state.penalty_floor is not None or not 2 * FOLDS <= problem.size <= MOST_SIZE:
        return False
    parameters = state.rank * (problem.height + problem.width - state.rank)
    is_exact = problem.likelihood.has_constant_curvature and noise_variance(problem, state) < EXACT
    return not (is_exact and parameters <= DETERMINED * problem.size)


def validated_floor(problem: Problem, fit: Callable[[Problem, float], State]) -> float:
    """The least floor with which held-out entries are predicted better than with no factors. `fit` applies one."""
    runner, seed = Runner(1), derive(problem.seed, 3)  # Such small fits are quickest here.
    whole = replace(problem, runner=runner, plan=Plan([[0, problem.height]]), init=None, tol=TOL)
    parts = [[partial(_training_part, seed, k, chunk) for chunk in problem.data.chunks] for k in range(FOLDS)]
    folds = [replace(whole, data=problem.data.derive(part, runner)) for part in parts]
    held_out = [whole.blocks.map(Block.fold, seed, FOLDS, k, True) for k in range(FOLDS)]
    for floor in FLOORS:
        gains = (_gain(blocks, fold, fit(fold, floor)) for blocks, fold in zip(held_out, folds, strict=True))
        if sum(gains) > 0:
            break
    return floor


def _training_part(seed: int, k: int, chunk: Chunk) -> Block:
    return load_chunk(chunk).fold(seed, FOLDS, k, held_out=False)


def _gain(held_out: Blocks[Block], fold: Problem, state: State) -> float:
    """Over the mean. For real values it is in the user's units, since each fold has a scale of its own."""
    link, mean = fold.likelihood.start(fold.data)
    link = link._replace(inverse_noise=1.0)
    without = points.threshold_terms(held_out, link, state.rows, 0 * state.basis, mean)
    if link.kind == links.INTERVAL:  # The fitted noise leaves no room for the errors of the scores.
        state = with_noise_times(link.unit / state.link.unit, state)
    own = points.threshold_terms(held_out, state.link, state.rows, state.basis, state.offset)
    return (without.loss - own.loss) * link.unit**2
