"""The posteriors of new rows, given their observations and a Bayesian model whose columns stay as they are."""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.data import magnitudes
from qmc_dask.factors import Factors, MeanFormula, Side, with_unknown
from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, aligned, pad

from .priors import inverse_in_free_lanes

STEPS = 40  # For each row.
SLACK = 0.05  # Added to each lane's variance. Where a bias follows from the other lanes, steps would otherwise crawl.
GRADES = 4  # In which the prior widens as a new row has fewer entries.


class NewRowPrior(NamedTuple):
    """What is assumed of a new row, given where its entries lie. Those that it lacks are an unknown row's."""

    formula: MeanFormula  # Without its effects.
    covariance: Array
    unknown_means: Array
    unknown_variances: Array

    @classmethod
    def of(cls, side: Side) -> NewRowPrior:
        prior, lanes = side.prior, len(side.prior.precision)
        assert prior.mean
        assert side.variances is not None
        unknown = side.means[-1:][0, :lanes], side.variances[-1:][0, :lanes]
        return cls(prior.mean._replace(effects=None), inverse_in_free_lanes(prior.precision), *unknown)

    def lacking(self, counts: Array) -> Array:
        """The share of the usual number of entries that each has yet to get."""
        return np.maximum(1 - counts / self.formula.count_range[0], 0)

    def means(self, block: Block, effects: Array | None, features: Array | None) -> Array:
        """`effects` are those of the block's columns."""
        trend, _, (usual, most), padding, of_features = self.formula
        counts, unknown = np.maximum(block.counts, usual)[:, None], self.unknown_means
        means = trend[0] + np.log(np.minimum(counts, most)) * trend[1]
        if features is not None and of_features:
            means, unknown = means + features @ of_features.beside_pattern, unknown + features @ of_features.alone
        means += self.lacking(block.counts)[:, None] * (unknown - means)
        if effects is not None:
            sums = summed_effects(block, effects)
            means += sums[:, : means.shape[1]] / np.sqrt(counts + padding)
        return pad(means, np.float32)

    def more_variances(self, lacking: Array | float, has_features: bool) -> Array:
        """Beyond the covariance's own, on the way to those of an unknown row."""
        own, of_features = self.covariance.diagonal(), self.formula.of_features
        unknown = self.unknown_variances - (of_features.explained if has_features and of_features else 0)
        return np.multiply.outer(lacking, np.maximum(unknown - own, 0)) + SLACK * own

    def posterior(self, block: Block, effects: Array | None, features: Array | None) -> Posterior:
        """The prior in that form, with only the diagonal of its covariance."""
        more = self.more_variances(self.lacking(block.counts), features is not None)
        variances = pad(self.covariance.diagonal() + more, np.float32)
        return Posterior(self.means(block, effects, features), variances, np.ones(block.height, np.float32))


def posteriors(block: Block, factors: Factors, known: Array, features: Array | None = None, steps: int = STEPS) -> Side:
    """The block's rows as a side of the model. Its column j is the factors' column ``known[j]``."""
    prior, new, columns = factors.rows.prior, NewRowPrior.of(factors.rows), factors.columns
    assert prior.mean
    assert columns.variances is not None
    start = new.posterior(block, effects_of(prior.mean, known), features)
    means, variances = (aligned(block.height + 1, factors.lanes, np.float32) for _ in range(2))
    means[:-1], variances[:-1] = start.means, start.variances
    rows = Posterior(means, variances, np.ones(len(means), np.float32))
    picked = Posterior(columns.means[known], columns.variances[known], columns.scales[known])
    own, link = np.ones(len(means), np.float32), factors.link_without_origin
    if typical_size := factors.recoding.typical_size:
        others = picked.means[:, columns.prior.pinned]
        own[:-1] = magnitudes.of_new_rows(block, others, typical_size)
        block, picked = magnitudes.divided(block, own[:-1], others), picked.magnified(1 / others)
    has_scales = prior.scale_shape < math.inf
    lacking = np.round(GRADES * new.lacking(block.counts)) / GRADES
    for share in np.unique(lacking):  # A sweep takes one precision, and passes over rows with no entries.
        some = (
            block if (lacking == share).all() else block.take(np.flatnonzero(np.repeat(lacking == share, block.counts)))
        )
        precision = inverse_in_free_lanes(new.covariance + np.diag(new.more_variances(share, features is not None)))
        row_prior = RowPrior(start.means, pad(precision, np.float32), prior.scale_shape)
        for wider in annealing(link):
            sweep(some, wider, rows, row_prior, picked, steps // 4, with_terms=False)
        sweep(some, link, rows, row_prior, picked, steps, with_scales=has_scales, with_terms=False)
    rows = rows.magnified(own)
    return Side(rows.means, rows.variances, rows.scales, with_unknown(block.counts), prior)


def effects_of(formula: MeanFormula, columns: Array) -> Array | None:
    """Columns that are unknown, or were added after the fit, have none."""
    if formula.effects is None:
        return None
    has_none = (columns < 0) | (columns >= len(formula.effects))
    effects = formula.effects[np.where(has_none, 0, columns)]
    effects[has_none] = 0
    return effects


def summed_effects(block: Block, effects: Array) -> Array:
    """Over each row's columns, padded."""
    return products.multiply(block, None, pad(effects, np.float32))


def annealing(link: Link) -> list[Link]:
    """With wider noise, halving it each time. From afar, heavy tails would take every value for an outlier."""
    halvings = 0 if link.freedom == math.inf else math.ceil(math.log2(link.inverse_noise))
    return [link._replace(inverse_noise=2.0**k) for k in range(halvings)]
