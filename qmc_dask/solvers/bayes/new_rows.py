"""The posteriors of new rows, given their observations and a Bayesian model whose columns stay as they are."""

import math

import numpy as np

from qmc_dask.data import magnitudes
from qmc_dask.factors import Factors, MeanFormula, Side, SidePrior, with_unknown
from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Packed, Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, aligned, blank, pad

STEPS = 40  # For each row.
SLACK = 0.05  # Added to each lane's variance. Where a bias follows from the other lanes, steps would otherwise crawl.
GRADES = 4  # In which the prior widens as a new row has fewer entries.


def posteriors(block: Block, factors: Factors, known: Array, steps: int = STEPS) -> Side:
    """The block's rows as a side of the model. Its column j is the factors' column ``known[j]``."""
    prior, columns = factors.rows.prior, factors.columns
    assert prior.mean
    assert columns.variances is not None
    assert factors.rows.variances is not None
    unknown = factors.rows.means[-1:][0, : factors.lanes], factors.rows.variances[-1:][0, : factors.lanes]
    prior_means = pad(_prior_means(block, prior.mean, known, unknown[0]), np.float32)
    means = aligned(block.height + 1, factors.lanes, np.float32)
    means[:-1] = prior_means
    rows = Posterior(means, blank(means), np.ones(len(means), np.float32))
    picked = Posterior(columns.means[known], columns.variances[known], columns.scales[known])
    own, link = np.ones(len(means), np.float32), factors.link_without_origin
    if typical_size := factors.recoding.typical_size:
        others = picked.means[:, columns.prior.pinned]
        own[:-1] = magnitudes.of_new_rows(block, others, typical_size)
        block, picked = magnitudes.divided(block, own[:-1], others), picked.magnified(1 / others)
    packed, has_scales = Packed.of(picked), prior.scale_shape < math.inf
    lacking = np.round(GRADES * _lacking(block, prior.mean)) / GRADES
    for share in np.unique(lacking):  # A sweep takes one precision, and passes over rows with no entries.
        some = (
            block if (lacking == share).all() else block.take(np.flatnonzero(np.repeat(lacking == share, block.counts)))
        )
        row_prior = RowPrior(prior_means, pad(_widened(prior, unknown[1], share), np.float32), prior.scale_shape)
        for wider in _annealing(link):
            sweep(some, wider, rows, row_prior, packed, steps // 4)
        sweep(some, link, rows, row_prior, packed, steps, with_scales=has_scales)
    rows = rows.magnified(own)
    return Side(rows.means, rows.variances, rows.scales, with_unknown(block.counts), prior)


def _annealing(link: Link) -> list[Link]:
    """With wider noise, halving it each time. From afar, heavy tails would take every value for an outlier."""
    halvings = 0 if link.freedom == math.inf else math.ceil(math.log2(link.inverse_noise))
    return [link._replace(inverse_noise=2.0**k) for k in range(halvings)]


def _lacking(block: Block, formula: MeanFormula) -> Array:
    """The share of the usual number of entries that each new row has yet to get."""
    return np.maximum(1 - block.counts / formula.count_range[0], 0)


def _prior_means(block: Block, formula: MeanFormula, known: Array, unknown: Array) -> Array:
    """The entries that a row lacks are taken to be those of an unknown one."""
    counts, lacking = np.maximum(block.counts, formula.count_range[0])[:, None], _lacking(block, formula)[:, None]
    means = formula.trend[0] + np.log(np.minimum(counts, formula.count_range[1])) * formula.trend[1]
    means += lacking * (unknown - means)
    if formula.effects is None:
        return means
    effects = formula.effects[np.minimum(known, len(formula.effects) - 1)]
    effects[known >= len(formula.effects)] = 0  # Columns that were themselves folded in have none.
    sums = products.multiply(block, np.ones(block.size, np.float32), pad(effects, np.float32))
    return means + sums[:, : means.shape[1]] / np.sqrt(counts + formula.padding)


def _widened(prior: SidePrior, unknown_variances: Array, share: float) -> Array:
    """The precision, with the covariance moved this far towards that of an unknown row."""
    pinned = np.diag(prior.precision.diagonal() == 0)
    covariance = np.linalg.inv(prior.precision + pinned) - pinned
    more = share * np.maximum(unknown_variances - covariance.diagonal(), 0) + SLACK * covariance.diagonal()
    return np.linalg.inv(covariance + np.diag(more) + pinned) - pinned
