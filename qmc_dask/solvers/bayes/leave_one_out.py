"""The loss as if each observation had been left out, on a sample. Thresholds fitted to it suit new entries."""

from typing import Any

import numpy as np

from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.lines import Indices
from qmc_dask.solvers.leverage import left_out
from qmc_dask.solvers.problem import Problem

LEAST_SAMPLE = 12_000  # Observations, shared evenly among the levels.
SAMPLE_SHARE = 1 / 512  # Of a data set so large that this is more.
MOST_LEVERAGE = 0.5  # Early in a fit the variances are too rough for more.


def samples(problem: Problem) -> Blocks[Block]:
    """Some observations of each level, weighted to stand for all."""
    counts = problem.data.tally.level_counts if problem.data.labels.levels else np.array([problem.size])
    quota = max(LEAST_SAMPLE, SAMPLE_SHARE * problem.size) / len(counts)
    rates = np.minimum(1, quota / np.maximum(counts, 1)).astype(np.float32)
    blocks, exchange = problem.by_row
    return blocks.map(_sample, exchange.touched, derive(problem.seed, 2), rates)


def terms(sample: Block, likelihood: Likelihood, link: Link, rows: Posterior, columns: Posterior) -> Any:
    """The likelihood's."""
    scores, inverse_noise = left_out(sample.without_weights(), link, rows, columns, MOST_LEVERAGE)
    found = likelihood.terms(sample, link, scores, inverse_noise)
    return found._replace(loss=found.loss + float(sample.weights @ likelihood.log_normaliser(inverse_noise)))


def _sample(block: Block, touched: Indices, seed: int, rates: Array) -> Block:
    """Chances go by the matrix's own columns, so that they do not depend on the split into blocks."""
    original = block if isinstance(touched, range) else block._replace(columns=touched[block.columns])
    sample = block.take(original.sample(seed, rates))
    chances = rates[sample.levels] if len(rates) > 1 else np.full(sample.size, rates[0])
    return sample._replace(weights=(1 if sample.given_weights is None else sample.weights) / chances)
