"""What the three solvers that give point estimates share. Their passes always take the noise to be 1."""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Side, SidePrior, counts_with_unknown, weighted_mean
from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks

from .problem import Problem

SLAB = 2048  # Lines of a tall matrix that stay in the cache.


class Balanced(NamedTuple):
    """U S Vᵀ, as U √S, V √S and the diagonal of S."""

    rows: Blocks[Array]
    columns: Array
    singular_values: Array


def triangle(matrix: Blocks[Array]) -> Array:
    """R of the QR decomposition."""
    return matrix.sum(_triangle, combine=_triangle)


def _triangle(*matrices: Array) -> Array:
    """Of these on top of each other, a slab at a time."""
    slabs = [np.linalg.qr(x[k : k + SLAB], "r") for x in matrices for k in range(0, len(x), SLAB)]
    return np.asarray(np.linalg.qr(np.vstack(slabs), "r")) if slabs else matrices[0]


def balanced(rows: Blocks[Array], columns: Array, rank: int) -> Balanced:
    """The best approximation of rows @ columnsᵀ at this rank. Dimensions that it lacks are zero."""
    basis, upper = np.linalg.qr(columns)
    rows = rows.view(np.matmul, upper.T)
    _, values, rotation = np.linalg.svd(triangle(rows))
    values = np.pad(values, (0, len(rotation) - len(values)))
    values = np.maximum(values, 1e-14 * values[0] + 1e-100)[:rank]  # They are divided by.
    rotation, lacking = rotation[:rank].T, (0, rank - len(values))
    return Balanced(
        rows=rows.view(np.matmul, np.pad(rotation / np.sqrt(values), ((0, 0), lacking))),
        columns=np.pad(basis @ rotation * np.sqrt(values), ((0, 0), lacking)),
        singular_values=np.pad(values, lacking, mode="edge"),
    )


def as_side(factors: Blocks[Array], counts: Blocks[Array], precision: Array) -> Side:
    """An unknown id is the average one, and new rows are found by ridge regression with this precision."""
    padded = factors.view(pad, np.float64)
    average = weighted_mean(padded, counts.view(np.greater, 0))
    scales = counts.view(np.ones_like, np.float32)
    return Side(padded.appended(average), None, scales.appended(1), counts_with_unknown(counts), SidePrior(precision))


def as_sides(problem: Problem, found: Balanced, row_ridge: Array, column_ridge: Array) -> tuple[Side, Side]:
    """With these diagonal precisions. Under the penalty ½ λ² ‖X‖², both are λ² times the singular values."""
    columns = problem.spread(problem.columns, found.columns)
    return (
        as_side(found.rows, problem.counts_of_rows, np.diag(row_ridge)),
        as_side(columns, problem.counts_of_columns, np.diag(column_ridge)),
    )


def warm_start(problem: Problem, link: Link, rank: int) -> tuple[Balanced, float, Link]:
    """The earlier model on our scale: its factors, its offset, and our link with any thresholds carried over."""
    assert problem.init
    earlier = problem.init.factors
    link, scale, shift = problem.likelihood.start_from(earlier.link, link)
    in_use = scale * np.eye(earlier.rows.means.shape[1], earlier.lanes)
    rows = problem.spread(problem.rows, earlier.rows.means, problem.init.rows).view(np.matmul, in_use)
    columns = earlier.columns.means[problem.init.columns, : earlier.lanes].astype(float)
    return balanced(rows, columns, rank), shift + scale * earlier.offset, link


def threshold_terms(
    blocks: Blocks[Block], link: Link, rows: Blocks[Array], columns: Array, offset: float = 0.0
) -> ThresholdTerms:
    """One round."""
    return blocks.sum(_threshold_terms, link, rows, columns, offset)


def scores(block: Block, rows: Array, columns: Array) -> Array:
    return products.scores(pad(rows, float), pad(columns, float), block.rows, block.columns)


def _threshold_terms(block: Block, link: Link, rows: Array, columns: Array, offset: float) -> ThresholdTerms:
    return links.threshold_terms(block, link, scores(block, rows, columns) + offset)


def with_noise(problem: Problem, link: Link, loss: float, freedom: float | None = None) -> Link:
    """The link with the true noise, for a fit that has absorbed `freedom` parameters: by default, all that it has."""
    if not problem.likelihood.has_constant_curvature:  # The noise is then the unit of the scores.
        return link
    if freedom is None:
        freedom = problem.rank * (problem.height + problem.width)
    left = max(problem.size - freedom, 0.05 * problem.size)  # There may be more parameters than observations.
    return problem.likelihood.with_noise(link, mean_square=2 * loss / left)
