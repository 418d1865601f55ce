"""Bhaskar's theory as a tool: the constants and bound of Theorem 3.1, and the quality of a sampling pattern."""

import math
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion.pipeline import as_observations
from qmc_dask.kernels import assembly, links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.ordinal import Ordinal
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.choice import choose_runner
from qmc_dask.parallel.layouts import Layout
from qmc_dask.parallel.parcels import serial_blas


def gamma_alpha(likelihood: Ordinal, alpha: float) -> float:
    """γ_α: the least curvature of −log f over all levels and all scores within ±α."""
    return float(_derivatives(likelihood, alpha)[1].min())


def lipschitz_alpha(likelihood: Ordinal, alpha: float) -> float:
    """L_α: the steepest slope of log f over the same range."""
    return float(abs(_derivatives(likelihood, alpha)[0]).max())


class SamplingGraph(NamedTuple):
    """The bipartite graph that joins a row to each column that it has observed."""

    shape: tuple[int, int]
    n_observations: int
    sigma_1: float
    sigma_2: float
    components: int  # Among the rows and columns that have an observation.
    empty_rows: int
    empty_columns: int

    @property
    def c3(self) -> float:
        """The paper's C₃: σ₂ over the root of the mean degree."""
        return self.sigma_2 / math.sqrt(self.n_observations / max(self.shape))

    @property
    def verdict(self) -> str:
        """Whether the pattern allows recovery, in plain words."""
        degrees = sum(self.shape) - self.empty_rows - self.empty_columns
        if self.components > 1:
            return f"Too poor for recovery: the entries form {self.components:,} groups with nothing to link them."
        if self.n_observations < 3 * degrees:
            return "Too poor for recovery: fewer than three entries for each row and column allow little but biases."
        if self.sigma_2 > 0.8 * self.sigma_1:
            return "Too poor for even recovery: the entries form weakly linked clusters, with doubt between them."
        if empty := self.empty_rows + self.empty_columns:
            return f"Well connected. Nothing can be recovered in its {empty:,} empty rows and columns."
        return "Well connected."


def sampling_graph(data: Any) -> SamplingGraph:
    """The two leading singular values and the components of the pattern of observed entries."""
    data = as_observations(data)
    runner, width = choose_runner(work=lambda: 2e-8 * len(data)), len(data.labels.short_ids)
    keep = data.stored is None or 26 * data.n_observations < runner.room().free
    blocks = Blocks.read(runner, Layout.of(data.bounds(runner.slots()), runner.homes()), data.reader, keep)
    roots = blocks.sum(_roots, width, combine=assembly.merge_components)
    vectors = np.column_stack([data.tally.short_counts, np.random.default_rng(0).standard_normal((width, 15))])
    bases, images, values = np.empty((width, 0)), np.empty((width, 0)), np.zeros(2)
    with serial_blas():
        # Block Lanczos, as at the edge of a continuum, where σ₂ lies, subspace iteration takes three times the rounds.
        while bases.shape[1] < min(width, 240):
            fresh = np.linalg.qr(np.hstack([bases, vectors]))[0][:, bases.shape[1] :]
            vectors = blocks.sum(_normal_product, fresh)[:, : fresh.shape[1]].astype(float)
            bases, images = np.hstack([bases, fresh]), np.hstack([images, vectors])
            previous, values = (values, np.sqrt(np.append(np.linalg.eigvalsh(bases.T @ images)[::-1], 0)[:2].clip(0)))
            if (values - previous <= 1e-3 * values).all():
                break
    empty = data.labels.orient(*(int((counts == 0).sum()) for counts in data.tally.counts))
    components = len(np.unique(roots[data.tally.short_counts > 0]))
    return SamplingGraph(data.shape, data.n_observations, float(values[0]), float(values[1]), components, *empty)


def error_bound(likelihood: Ordinal, alpha: float, rank: int, graph: SamplingGraph) -> float:
    """Theorem 3.1's bound on the root mean square error. Its constants are huge: only its rate is informative."""
    longest, entries, size = float(max(graph.shape)), math.prod(graph.shape), float(graph.n_observations)
    gamma = gamma_alpha(likelihood, alpha)
    sampling = 8 * alpha * graph.c3 * math.sqrt(rank**2 * longest**3 / (size * entries))
    noise = 32.16 * math.sqrt(2) * lipschitz_alpha(likelihood, alpha) / gamma if gamma > 0 else math.inf
    return max(sampling, noise * math.sqrt(rank**3 * longest**9 / (size**4 * entries)))


def _derivatives(likelihood: Ordinal, alpha: float) -> tuple[Array, Array]:
    """The slope and curvature of log f for every level, on a fine grid of scores."""
    if not isinstance(likelihood, Ordinal) or likelihood.thresholds is None or likelihood.sigma is None:
        raise InputError("The theory needs a Probit or Logit with its thresholds and sigma, such as model.likelihood.")
    grid, n_levels = np.linspace(-alpha, alpha, 2001), len(likelihood.thresholds) + 1
    levels = np.repeat(np.arange(n_levels, dtype=np.uint8), len(grid))
    block = Block.of(0, np.array([0, len(levels)]), np.zeros(len(levels), np.uint32), levels)
    link = Link.ordinal(likelihood.kind, np.array(likelihood.thresholds))
    return links.slopes(block, link, np.tile(grid, n_levels), np.full(len(levels), 1 / likelihood.sigma))


def _roots(block: Block, width: int) -> Array:
    return assembly.components(block.starts, block.columns, width)


def _normal_product(block: Block, vectors: Array) -> Array:
    return products.normal(block, np.ones(block.size, np.float32), vectors)
