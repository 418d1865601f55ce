"""Factors for new rows from their observations and a model alone, by the kernels that fitted the old ones."""

import math
import warnings
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import even_cuts
from qmc_dask.data.triples import Triples
from qmc_dask.factors import Factors, Side, with_unknown
from qmc_dask.kernels import assembly, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.vectors import Array, aligned
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.bayes import new_rows

from .axes import Axis
from .features import Described, Descriptions
from .matrix import CompletedMatrix

LEAST_PART = 50_000  # Entries that are worth a thread.


class _Additions(NamedTuple):
    """The entries to fold in, from the point of view of one axis."""

    own_ids: Coded
    other_places: Coded
    is_new: Array  # Whether an entry's own id is unknown and its other one known.
    described: Described | None
    observed: Array
    weights: Array | None
    times: Array | None
    mean_weight: float  # Of the training data.


def extend(matrix: CompletedMatrix, triples: Triples, described: Descriptions, mean_weight: float) -> CompletedMatrix:
    """With the new ids among the triples folded in."""
    rows = Coded(triples.rows.codes, matrix.rows.find(triples.rows.distinct))
    columns = Coded(triples.columns.codes, matrix.columns.find(triples.columns.distinct))
    row_is_new, column_is_new = (assembly.take(places.distinct < 0, places.codes) for places in (rows, columns))
    if matrix.has_values:
        _warn_of_unused(row_is_new, column_is_new)
    entries = matrix.observed(triples.values), triples.weights, triples.times, mean_weight
    by_row = _Additions(triples.rows, columns, row_is_new & ~column_is_new, described.rows, *entries)
    by_column = _Additions(triples.columns, rows, column_is_new & ~row_is_new, described.columns, *entries)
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
    runner, counts = Runner(), assembly.count(new.own_ids.codes[new.is_new], len(new.own_ids.distinct))
    base = base if base.recoding.margins else base._replace(columns=other.whole)
    used = np.flatnonzero(counts)
    table = ids.union([new.own_ids.distinct.take(used)])
    rows = np.zeros(len(counts), np.uint32)
    rows[used] = ids.positions(new.own_ids.distinct.take(used), table)
    names, parts = ids.to_array(table), min(runner.slots(), 1 + int(counts.sum()) // LEAST_PART)
    cuts = sorted({*even_cuts(np.bincount(rows, counts).astype(np.int64), parts)})
    sides = runner.each(_folded, pairwise(cuts), base, new, Coded(new.own_ids.codes, rows), names)
    return own.extended(names, _joined(list(sides)))


def _folded(base: Factors, new: _Additions, rows: Coded, names: Array, first: int, stop: int) -> Side:
    """The new ids ``names[first:stop]``. `rows` has each entry's place among the names."""
    entries = np.flatnonzero(new.is_new & assembly.take((first <= rows.distinct) & (rows.distinct < stop), rows.codes))
    others = new.other_places.where(entries).trimmed()
    known = ids.union([others.distinct])
    own = assembly.take(rows.distinct - np.uint32(first), rows.codes[entries])
    columns = assembly.take(ids.positions(others.distinct, known), others.codes)
    times = None if new.times is None else new.times[entries]
    starts, columns, order = assembly.arrange(own, columns, stop - first, len(known), times)
    entries = assembly.take(entries, order)
    block = Block.of(0, starts, columns, new.observed[entries], None if new.weights is None else new.weights[entries])
    if base.recoding.margins:  # It goes by the table's own columns, and gives all their facets.
        block, known = block._replace(columns=known[columns].astype(np.uint32)), np.arange(len(base.columns.means) - 1)
    block = base.recoding.applied_to(block, Levels())
    block = block._replace(weights=block.weights / np.float32(new.mean_weight or 1))
    if not base.is_bayesian:
        return _points(block, base, known)
    return new_rows.posteriors(block, base, known, new.described and new.described.of(names[first:stop]))


def _joined(sides: list[Side]) -> Side:
    """Each has a last line for an unknown id, of which one is kept."""
    *earlier, last = sides
    return last.with_arrays(lambda name: np.concatenate([*(x.arrays[name][:-1] for x in earlier), last.arrays[name]]))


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
