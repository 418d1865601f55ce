"""New directions for a basis, from the leading singular vectors of the zero-filled residual."""

import numpy as np

from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad, padded
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem

POWER_PASSES = 5


def directions(problem: Problem, link: Link, rows: Blocks[Array], basis: Array, offset: float, wanted: int) -> Array:
    """At least one new column, and as many more as stand out, up to `wanted`."""
    counts = problem.column_weights
    size = min(padded(wanted + 4, np.float32), problem.width)
    # Rows and columns are scaled by their counts, so that no busy one dominates.
    scale = (1 / np.sqrt(counts + 0.1 * counts.mean())).astype(np.float32)[:, None]
    entries, norm = problem.blocks.map_sum(_residuals, rows, basis, offset, link)
    vectors = start = normals(derive(problem.seed, 0, wanted), 0, problem.width, size)
    for _ in range(POWER_PASSES):
        problem.pulse("finding a start")
        images = problem.blocks.sum(products.normal, entries, vectors * scale / (norm or 1.0) ** 0.5)[:, :size] * scale
        images /= np.float32(np.linalg.norm(images) or 1.0)
        squares, turn = np.linalg.eigh((images.T @ images).astype(float))
        vectors = images @ (turn / np.sqrt(squares.clip(0) + 1e-7))[:, ::-1].astype(np.float32)
    values = squares[::-1].clip(0) ** 0.25
    floor = values[min(wanted + 1, size - 1)]  # The edge of the noise, if the rank is high enough.
    count = wanted if values[0] <= 1.1 * floor else int((values[:wanted] - floor >= 0.3 * (values[0] - floor)).sum())
    return ((vectors + 1e-9 * start)[:, :count] * scale).astype(float)


def _residuals(block: Block, rows: Array, basis: Array, offset: float, link: Link) -> tuple[Array, float]:
    scores = np.full(block.size, offset, float if basis.size else np.float32)
    if basis.size:
        scores += products.scores(pad(rows, float), pad(basis, float), block.rows, block.columns)
    slopes = links.slopes(block, link, scores, scores[:0])[0].astype(np.float32)
    return slopes * np.repeat(1 / np.sqrt(block.counts + 1, dtype=np.float32), block.counts), float(slopes @ slopes)
