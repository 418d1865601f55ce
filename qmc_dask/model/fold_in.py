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
from .features import Described, Descriptions
from .matrix import CompletedMatrix


class _Additions(NamedTuple):
    """The entries to fold in, from the point of view of one axis."""

    own_ids: Coded
    is_new: Array  # Whether an entry's own id is unknown and its other one known.
    other_places: Array
    described: Described | None
    observed: Array
    weights: Array | None
    times: Array | None
    mean_weight: float  # Of the training data.


def extend(matrix: CompletedMatrix, triples: Triples, described: Descriptions, mean_weight: float) -> CompletedMatrix:
    """With the new ids among the triples folded in."""
    rows = matrix.rows.find(triples.rows.distinct)[triples.rows.codes]
    columns = matrix.columns.find(triples.columns.distinct)[triples.columns.codes]
    if matrix.has_values:
        _warn_of_unused(rows < 0, columns < 0)
    entries = matrix.observed(triples.values), triples.weights, triples.times, mean_weight
    by_row = _Additions(triples.rows, (rows < 0) & (columns >= 0), columns, described.rows, *entries)
    by_column = _Additions(triples.columns, (columns < 0) & (rows >= 0), rows, described.columns, *entries)
    return replace(
        matrix,
        rows=_extended(matrix.rows, matrix.columns, matrix.base, by_row),
        columns=_extended(matrix.columns, matrix.rows, matrix.base.transposed(), by_column),
    )


def choosers(triples: Triples, columns: Axis, first_new: int) -> tuple[Coded, Array]:
    """The entries in the model's columns from `first_new` on: their rows' ids, and their columns' positions."""
    positions = columns.find(triples.columns.distinct)[triples.columns.codes]
    return triples.rows.where(positions >= first_new).trimmed(), positions[positions >= first_new]


def _warn_of_unused(row_is_new: Array, column_is_new: Array) -> None:
    unused, both_new = np.count_nonzero(row_is_new == column_is_new), np.count_nonzero(row_is_new & column_is_new)
    if unused:
        warnings.warn(
            f"fold_in did not use {unused:,} of the {len(row_is_new):,} entries: {unused - both_new:,} have two known "
            f"ids, and {both_new:,} two new ones. It fits only new ids, to known ones. update learns from all entries.",
            stacklevel=4,
        )


def _extended(own: Axis, other: Axis, base: Factors, new: _Additions) -> Axis:
    """`own` with the new ids, which are the rows of `base`."""
    if not new.is_new.any():
        return own
    entries, new_ids = np.flatnonzero(new.is_new), new.own_ids.where(new.is_new).decoded()
    table, known = ids.union([new_ids]), ids.union([new.other_places[entries]])
    rows, columns = ids.positions(new_ids, table), ids.positions(new.other_places[entries], known)
    times = None if new.times is None else new.times[entries]
    starts, columns, order = assembly.arrange(rows, columns, len(table), len(known), times)
    entries = entries[order]
    block = Block.of(0, starts, columns, new.observed[entries], None if new.weights is None else new.weights[entries])
    if base.recoding.margins:  # It goes by the table's own columns, and gives all their facets.
        block, known = block._replace(columns=known[columns].astype(np.uint32)), np.arange(len(base.columns.means) - 1)
    else:
        base = base._replace(columns=other.whole)
    block = base.recoding.applied_to(block, Levels())
    block = block._replace(weights=block.weights / np.float32(new.mean_weight or 1))
    names = ids.to_array(table)
    if not base.is_bayesian:
        return own.extended(names, _points(block, base, known))
    return own.extended(names, new_rows.posteriors(block, base, known, new.described and new.described.of(names)))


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
