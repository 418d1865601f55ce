"""Factors for new rows from their observations and a model alone, by the kernels that fitted the old ones."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.levels import Levels
from qmc_dask.data.triples import Triples
from qmc_dask.factors import Factors, Side, with_unknown
from qmc_dask.kernels import assembly, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.vectors import Array, aligned
from qmc_dask.solvers.bayes import new_rows

from .axes import Axis
from .matrix import CompletedMatrix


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
    observed = matrix.observed(triples.values)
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
    fit = new_rows.posteriors if base.is_bayesian else _points
    return own.extended(ids.to_array(table), fit(block, base, known))


def _points(block: Block, factors: Factors, known: Array) -> Side:
    """As `new_rows.posteriors`, by ridge regression."""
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
