"""What the three solvers that give point estimates share."""

import math

import numpy as np

from qmc_dask.factors import Side
from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.likelihoods.ordinal import Ordinal
from qmc_dask.parallel.blocks import Blocks

from .problem import Problem


def triangle(matrix: Array) -> Array:
    """R of the QR decomposition, a slab at a time so that it stays in the cache."""
    slabs = [np.linalg.qr(matrix[k : k + 2048], "r") for k in range(0, len(matrix), 2048)]
    return np.asarray(np.linalg.qr(np.vstack(slabs), "r"))


def balanced(left: Array, right: Array, rank: int) -> tuple[Array, Array, Array]:
    """The best approximation of left @ rightᵀ with `rank` columns, as U √S, V √S and the diagonal of S."""
    basis, upper = np.linalg.qr(right)
    left = left @ upper.T
    _, values, turn = np.linalg.svd(triangle(left))
    values = np.maximum(np.pad(values, (0, len(turn) - len(values))), 1e-14 * values[0] + 1e-100)[:rank]
    spare = ((0, 0), (0, rank - len(values)))
    sides = (
        np.pad(left @ turn[:rank].T / np.sqrt(values), spare),
        np.pad(basis @ turn[:rank].T * np.sqrt(values), spare),
    )
    return *sides, np.pad(values, spare[1], mode="edge")


def as_sides(problem: Problem, left: Array, right: Array, values: Array, penalty: float) -> tuple[Side, Side]:
    """Balanced factors, with the ridge that ½ penalty · ‖X‖² puts on a new row or column."""
    tally, precision = problem.data.tally, np.diag(penalty * values)
    return Side.point(left, tally.long_counts, precision), Side.point(right, tally.short_counts, precision)


def earlier_factors(problem: Problem, link: Link, rank: int) -> tuple[Array, Array, float, Link]:
    """A warm start on our scale: both factors, an offset, and a link with any thresholds carried over."""
    assert problem.init
    link, scale, shift = problem.init.carried_to(link, problem.likelihood)
    old = problem.init.factors
    left, right = (side.means[at, : old.used].astype(float) for side, at in zip(old[:2], problem.init[1:], strict=True))
    return *balanced(scale * left, right, rank)[:2], shift + scale * old.offset, link


def learns_thresholds(problem: Problem) -> bool:
    return isinstance(problem.likelihood, Ordinal) and problem.likelihood.learns


def refit(problem: Problem, link: Link, rows: Blocks[Array], columns: Array, offset: float = 0.0) -> Link:
    """A Newton step on the thresholds, which takes one round."""
    assert isinstance(problem.likelihood, Ordinal)
    return problem.likelihood.refit(link, problem.blocks.sum(terms_of, rows, columns, offset, link))


def terms_of(block: Block, rows: Array, columns: Array, offset: float, link: Link) -> ThresholdTerms:
    scores = products.scores(pad(rows, float), pad(columns, float), block.rows, block.columns)
    return links.threshold_terms(block, link, scores + offset)


def noise_variance(problem: Problem, loss: float, freedom: float) -> float:
    """Of Gaussian noise, on the solver's scale: as given, or from the residuals and what the fit has absorbed."""
    if (sigma := problem.likelihood.sigma) is not None:
        return (sigma / (problem.data.tally.deviation or 1.0)) ** 2
    return max(2 * loss / max(problem.size - freedom, 0.05 * problem.size), 1e-32)


def with_noise(problem: Problem, link: Link, loss: float, freedom: float | None = None) -> Link:
    """Point estimates are fitted at a sharpness of 1, but a Gaussian model's density needs the true one."""
    freedom = problem.rank * (problem.height + problem.width) if freedom is None else freedom
    if link.kind != links.GAUSSIAN:
        return link
    return link._replace(sharpness=1 / math.sqrt(noise_variance(problem, loss, freedom)))
