"""The loss as if each observation had been left out, on a sample. Thresholds fitted to it suit new entries."""

import math

import numpy as np

from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem


def samples(problem: Problem) -> Blocks[Block]:
    """A few thousand observations of each level, or more of a large data set, weighted to stand for all."""
    counts = problem.data.tally.level_counts if len(problem.data.labels.levels) else np.array([problem.size])
    quota = max(12_000, problem.size / 512) / len(counts)
    rates = np.minimum(1, quota / np.maximum(counts, 1)).astype(np.float32)
    return problem.blocks.map(_sample, derive(problem.seed, 2), rates)


def terms(sample: Block, link: Link, rows: Posterior, columns: Posterior) -> ThresholdTerms:
    """Undo each observation's own pull on its score, and widen the noise by the doubt that is left."""
    at = sample.rows
    scores, doubts = products.score_moments(*rows[:2], *columns[:2], at, sample.columns)
    scales = rows.scales.take(at) * columns.scales.take(sample.columns)
    slope, curvature = links.slopes(sample._replace(weights=sample.weights[:0]), link, scores, scales * link.sharpness)
    doubts = doubts / (1 - np.minimum(curvature * doubts, 0.5))
    sharpness = link.blurred(scales, doubts)
    found = links.threshold_terms(sample, link, scores - slope * doubts, sharpness)
    if link.kind == links.GAUSSIAN:
        return found._replace(loss=found.loss + float(sample.weights @ np.log(math.sqrt(2 * math.pi) / sharpness)))
    return found


def _sample(block: Block, seed: int, rates: Array) -> Block:
    entries = block.sample(seed, rates)
    sample = block.take(entries)
    chances = rates[sample.levels] if len(sample.levels) else np.full(sample.size, rates[0])
    return sample._replace(weights=(sample.weights if len(sample.weights) else 1) / chances)
