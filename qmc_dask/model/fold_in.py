"""Factors for new rows from their observations and a model alone, by the kernels that fitted the old ones."""

import math
import warnings

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.ids import Coded
from qmc_dask.factors import NOTHING, Factors, Side, closed
from qmc_dask.ingestion.values import Triples
from qmc_dask.kernels import assembly, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.variational import Packed, Posterior, Pulls, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, aligned, blank, pad

from .axes import Axis

PASSES = 40


def extend(
    rows: Axis, columns: Axis, base: Factors, triples: Triples, observed: Array, mean_weight: float
) -> tuple[Axis, Axis]:
    """Both axes with the new ids among the triples folded in."""
    i, j = (axis.find(side.distinct)[side.codes] for axis, side in zip((rows, columns), triples[:2], strict=True))
    weights = triples.weights / np.float32(mean_weight or 1)
    if (i >= 0).all() and (j >= 0).all():
        warnings.warn(
            "The model knows all these ids, and fold_in changes only new ones. "
            "To learn from new entries of known rows, fit the old and the new data together with init=.",
            stacklevel=3,
        )
    new_rows = _extend(rows, columns, base, triples.rows, (i < 0) & (j >= 0), j, observed, weights)
    return new_rows, _extend(
        columns, rows, base.transposed(), triples.columns, (j < 0) & (i >= 0), i, observed, weights
    )


def _extend(
    own: Axis, other: Axis, base: Factors, names: Coded, new: Array, at: Array, observed: Array, weights: Array
) -> Axis:
    """`own` with the ids of the `new` entries. `at` holds each entry's position on the other axis."""
    if not new.any():
        return own
    entries, new_ids = np.flatnonzero(new), names.distinct.take(names.codes[new])
    table, known = ids.union([new_ids]), ids.union([at[entries]])
    rows, columns = ids.positions(new_ids, table), ids.positions(at[entries], known)
    starts, columns, order = assembly.arrange(rows, columns, len(table), len(known))
    block = Block.of(0, starts, columns, observed[entries[order]], weights[entries[order]] if len(weights) else weights)
    return own.extended(ids.to_array(table), fold(block, base._replace(columns=other.whole), known))


def fold(block: Block, factors: Factors, known: Array) -> Side:
    """The block's rows as a side of the model. Its column j is the factors' column ``known[j]``."""
    old = factors.rows
    fit = _posterior if factors.is_bayesian else _point
    means, variances, scales = fit(block, factors, known)
    return Side(means, variances, scales, closed(block.counts), *old[4:])


def _posterior(block: Block, factors: Factors, known: Array) -> Posterior:
    old, columns, used = factors.rows, factors.columns, factors.used
    counts, (trend, hints, (fewest, most)) = block.counts[:, None], old.habit
    expected = trend[0] + np.log(np.clip(counts, fewest, most)) * trend[1]
    if len(hints):
        # Columns that were themselves folded in have no hints.
        each = hints.take(known, axis=0, mode="clip") * (known < len(hints))[:, None]
        sums = np.vstack([np.zeros(used), each[block.columns].cumsum(axis=0, dtype=float)])
        expected += np.diff(sums[block.starts], axis=0) / np.sqrt(counts)
    prior = RowPrior(pad(expected, np.float32), pad(old.precision, np.float32), old.shape)
    means = aligned(block.height + 1, used, np.float32)
    own = Posterior(means, blank(means), np.ones(len(means), np.float32))
    own.means[:-1] = prior.means
    others = Packed.of(Posterior(*(array.take(known, axis=0) for array in columns[:3])))
    others = others if old.shape < math.inf else others._replace(scales=others.scales[:0])
    sweep(block, factors.link, own, prior, others, Pulls(NOTHING, others.scales[:0]), PASSES)
    return own


def _point(block: Block, factors: Factors, known: Array) -> Posterior:
    precision, rank = factors.rows.precision, factors.rank
    means, none = aligned(block.height + 1, rank, float), np.empty(0, np.float32)
    ridge = newton.Ridge(pad(precision, float), float(precision.diagonal().min()))
    solution = newton.Solution(means[:-1], np.empty((0, 0, 0), np.float32), none, none)
    newton.solve(
        block, factors.link._replace(sharpness=1.0), factors.offset, ridge, factors.columns.means[known], solution
    )
    if factors.bound < math.inf:
        for row in means[:-1, None]:
            row *= factors.bound / largest_entry(row, factors.columns.means, factors.bound)
    return Posterior(means, NOTHING, np.ones(len(means), np.float32))
