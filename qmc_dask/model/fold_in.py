"""Factors for new rows from their observations and a model alone, by the kernels that fitted the old ones."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids, intervals, magnitudes
from qmc_dask.data.cells import Coded
from qmc_dask.data.levels import Levels
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, MeanFormula, Side, SidePrior, with_unknown
from qmc_dask.kernels import assembly, links, newton, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Packed, Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, aligned, blank, pad

from .axes import Axis
from .matrix import CompletedMatrix, as_observed

STEPS = 40  # For each new row of a Bayesian model.
SLACK = 0.05  # Added to each lane's variance. Where a bias follows from the other lanes, steps would otherwise crawl.
GRADES = 4  # In which the prior widens as a new row has fewer entries.


class _Additions(NamedTuple):
    """The entries to fold in, from the point of view of one axis."""

    own_ids: Coded
    is_new: Array  # Whether an entry's own id is unknown and its other one known.
    other_places: Array
    observed: Array
    weights: Array | None
    mean_weight: float  # Of the training data.


def extend(matrix: CompletedMatrix, triples: Triples, mean_weight: float) -> CompletedMatrix:
    """With the new ids among the triples folded in."""
    rows = matrix.rows.find(triples.rows.distinct)[triples.rows.codes]
    columns = matrix.columns.find(triples.columns.distinct)[triples.columns.codes]
    if (rows >= 0).all() and (columns >= 0).all():
        warnings.warn(
            "The model knows all these ids, and fold_in changes only new ones. "
            "To learn from new entries of known rows, fit the old and the new data together with init=.",
            stacklevel=3,
        )
    observed = as_observed(triples.values, matrix.levels)
    if matrix.base.link.kind != links.INTERVAL and intervals.are_intervals(observed):
        raise InputError("This model was fitted to values, so it cannot take intervals.")
    by_row = _Additions(triples.rows, (rows < 0) & (columns >= 0), columns, observed, triples.weights, mean_weight)
    by_column = _Additions(triples.columns, (columns < 0) & (rows >= 0), rows, observed, triples.weights, mean_weight)
    return replace(
        matrix,
        rows=_extended(matrix.rows, matrix.columns, matrix.base, by_row),
        columns=_extended(matrix.columns, matrix.rows, matrix.base.transposed(), by_column),
    )


def _extended(own: Axis, other: Axis, base: Factors, new: _Additions) -> Axis:
    """`own` with the new ids, which are the rows of `base`."""
    if not new.is_new.any():
        return own
    entries, new_ids = np.flatnonzero(new.is_new), new.own_ids.where(new.is_new).decoded()
    table, known = ids.union([new_ids]), ids.union([new.other_places[entries]])
    rows, columns = ids.positions(new_ids, table), ids.positions(new.other_places[entries], known)
    starts, columns, order = assembly.arrange(rows, columns, len(table), len(known))
    entries = entries[order]
    block = Block.of(0, starts, columns, new.observed[entries], None if new.weights is None else new.weights[entries])
    if base.recoding.margins:  # It goes by the table's own columns, and gives all their facets.
        block, known = block._replace(columns=known[columns].astype(np.uint32)), np.arange(len(base.columns.means) - 1)
    else:
        base = base._replace(columns=other.whole)
    block = base.recoding.applied_to(block, Levels())
    block = block._replace(weights=block.weights / np.float32(new.mean_weight or 1))
    fit = _posteriors if base.is_bayesian else _points
    return own.extended(ids.to_array(table), fit(block, base, known))


def _posteriors(block: Block, factors: Factors, known: Array) -> Side:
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
        some = block.take(np.flatnonzero(np.repeat(lacking == share, block.counts)))
        row_prior = RowPrior(prior_means, pad(_widened(prior, unknown[1], share), np.float32), prior.scale_shape)
        for wider in _annealing(link):
            sweep(some, wider, rows, row_prior, packed, STEPS // 4)
        sweep(some, link, rows, row_prior, packed, STEPS, with_scales=has_scales)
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


def _points(block: Block, factors: Factors, known: Array) -> Side:
    """As `_posteriors`, by ridge regression."""
    prior, columns = factors.rows.prior, factors.columns.means
    ridge = newton.Ridge(prior.precision, least=float(prior.precision.diagonal().min()))
    rows, _ = newton.solve(
        block, factors.link._replace(inverse_noise=1.0), factors.offset, ridge, columns[known, : factors.rank]
    )
    means = aligned(block.height + 1, factors.rank, float)
    means[:-1, : factors.rank] = rows
    if factors.bound < math.inf:
        all_columns = np.asarray(columns)
        for row in means[:-1, None]:
            row *= factors.bound / largest_entry(row, all_columns, factors.bound)
    return Side(means, None, np.ones(len(means), np.float32), with_unknown(block.counts), prior)
