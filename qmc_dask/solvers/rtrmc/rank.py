"""Safeguard: dimensions come in as the residual calls for them, and go if they fit only noise.

Spare ones could fit the observed entries exactly and still be wrong elsewhere, so this guards against a rank
that is set too high. It also gives the first basis, as the published method's SVD does.
"""

import math

import numpy as np

from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, padded
from qmc_dask.solvers import points, spectral
from qmc_dask.solvers.problem import Problem

from .cost import QuadraticModel
from .penalty import noise_variance
from .state import State

PASSES = 5  # Of subspace iteration. With fewer, the trust region needs more rounds than are saved.
OVERSAMPLING = 4  # Vectors beyond those wanted, which speed the iteration and show where the noise begins.
STANDS_OUT = 0.3  # The share of the top singular value's height above the noise that another needs, to come in with it.
# A squared singular value must be this many times the noise's largest. It is Gavish and Donoho's threshold for a square
# matrix. Theirs is higher for a thin one, so there we err towards keeping a dimension.
SIGNAL = 4 / 3


def with_more_dimensions(problem: Problem, state: State, most: int) -> State:
    """With at least one more dimension, and as many as stand out in the residual, up to a rank of `most`."""
    basis, upper = np.linalg.qr(np.hstack([state.basis, _residual_directions(problem, state, most - state.rank)]))
    return state._replace(rows=state.rows.map(np.matmul, upper[:, : state.rank].T), basis=basis, radius=math.inf)


def without_spare_dimensions(model: QuadraticModel) -> State | None:
    """Without the dimensions that noise alone could have made, or None if there are none. The rank then stays down."""
    problem, state = model.problem, model.state
    if state.rank == problem.width:  # A full basis has no subspace to test.
        return None
    squares, directions = np.linalg.eigh(model.gram)
    observed_share = model.mean_curvature * problem.density
    unshrunk = squares * (observed_share + state.penalty) ** 2 / observed_share  # As the penalty has shrunk them.
    noise_edge = noise_variance(problem, state) * (math.sqrt(problem.height) + math.sqrt(problem.width)) ** 2
    supported = max(1, int(np.count_nonzero(unshrunk > SIGNAL * noise_edge)))
    if supported == state.rank:
        return None
    kept = directions[:, -supported:]
    return state._replace(
        rows=state.rows.map(np.matmul, kept), basis=state.basis @ kept, radius=math.inf, most_rank=supported
    )


def _residual_directions(problem: Problem, state: State, wanted: int) -> Array:
    """Leading right singular vectors of the residual, with zeros for the unobserved entries."""
    size = min(padded(wanted + OVERSAMPLING, np.float32), problem.width)
    residuals, square = problem.blocks.map_sum(_residuals, state.rows, state.basis, state.offset, state.link)
    # Scaled by their counts, no busy column dominates. With the mean added, no rare one does either.
    scale = (1 / np.sqrt(problem.column_weights + problem.column_weights.mean())).astype(np.float32)[:, None]

    image = normals(derive(problem.seed, 0, wanted), 0, problem.width, size)
    for _ in range(PASSES):
        problem.pulse("finding a start")
        scaled = scale * spectral.orthonormal(image) / (square or 1.0)
        image = scale * problem.blocks.quick_sum(products.normal, residuals, scaled)[:, :size]
    # The image has been multiplied by the squared singular values, so its Gram matrix has their fourth powers.
    values = np.linalg.eigvalsh(image.T @ image)[::-1].clip(0) ** 0.25
    # No more than `wanted` can be signal. The one after the next stands for the noise, in case the next is the offset.
    above_noise = values - values[min(wanted + 1, size - 1)]
    count = np.count_nonzero(above_noise[:wanted] >= STANDS_OUT * above_noise[0])
    return (scale * spectral.orthonormal(image)[:, :count]).astype(float)


def _residuals(block: Block, rows: Array, basis: Array, offset: float, link: Link) -> tuple[Array, float]:
    """The slope of each entry's log-likelihood, and their sum of squares.

    Rows are scaled by their counts too. Without that, recovery from very few entries fails twice as often.
    """
    scores = points.scores(block, rows, basis) + offset if basis.size else np.full(block.size, offset, np.float32)
    slopes = links.slopes(block, link, scores)[0].astype(np.float32)
    slopes *= np.repeat(1 / np.sqrt(block.counts + 1, dtype=np.float32), block.counts)
    return slopes, float(slopes @ slopes)
