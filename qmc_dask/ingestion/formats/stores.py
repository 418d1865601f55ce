"""Observations and stores, as the source of another ingest or of an evaluation."""

from dataclasses import replace
from typing import Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, folded
from qmc_dask.ingestion.pieces import PIECE, Piece, Source
from qmc_dask.ingestion.values import code_by_column, code_values, no_values
from qmc_dask.kernels.block import Block


def source(given: Any, options: Options) -> Source:
    data = given if isinstance(given, Observations) else Observations.open(given)
    if options.needs_values and data.labels.levels.are_clicks:
        raise InputError("These are clicks, but values are needed. If all values are 1, ingest with --levels.")

    def piece(first: int, height: int) -> Piece:
        labels = data.labels._replace(long_ids=data.labels.long_ids[first : first + height])
        return Piece(
            _parse_block, (data.reader(first, first + height, with_times=not options.pairs), labels, options), PIECE
        )

    pieces = (piece(chunk.first, chunk.height) for chunk in data.chunks)
    levels = data.labels.levels
    numbers = [] if levels.are_words else levels.tolist()
    kept = _not_missing(numbers, options)
    return Source("observations", pieces, levels=kept, has_intervals=data.labels.are_intervals)


def with_what_they_declare(stores: list[Any], options: Options) -> Options:
    """With the levels or the scales of these stores, for reading them into one."""
    labels = [(x if isinstance(x, Observations) else Observations.open(x)).labels for x in stores]
    scales = next((x.scales for x in labels if x.scales), options.scales)
    return replace(options, levels=_declared_levels([x.levels for x in labels], options), scales=scales)


def _declared_levels(of_stores: list[Levels], options: Options) -> list[Any] | None:
    """The levels that were declared for these stores, less any that now mean no answer."""
    declared = [levels for levels in of_stores if levels.declared]
    if not declared:
        return None
    first, *others = (levels.tolist() for levels in declared)
    if all(other == first for other in others):
        return _not_missing(first, options)
    if any(levels.are_words for levels in declared):
        raise InputError("These stores have different levels. Put all of them in order with --levels.")
    return _not_missing(sorted(set(first).union(*others)), options)


def _not_missing(levels: list[Any], options: Options) -> list[Any]:
    words = set(map(folded, options.selection("missing")))
    return [x for x in levels if (folded(x) not in words if isinstance(x, str) else x not in options.missing_numbers)]


def _parse_block(read: Any, labels: Labels, options: Options) -> Triples:
    block = read()
    long, short = Coded(block.rows, _canonical(labels.long_ids)), Coded(block.columns, _canonical(labels.short_ids))
    if options.pairs or (options.clicks and labels.levels.are_words):
        values = no_values(block.size)
    elif labels.scales or options.scales:
        values = _on_scales(block, labels, labels.orient(long, short)[1], options)
    else:
        values = values_of(block, labels.levels, options)
    return Triples(*labels.orient(long, short), values, block.given_weights, times=block.given_times).without_missing()


def values_of(block: Block, levels: Levels, options: Options) -> Coded:
    """The block's values as the options read them. Each level that occurs is read once."""
    if len(block.intervals):
        return Coded(np.arange(block.size, dtype=np.uint32), block.intervals)
    try:
        if not levels:
            return code_values(block.values, options)
        occurring = Coded(block.levels, levels.values).trimmed()
        return Coded(occurring.codes, code_values(occurring.distinct, options).decoded())
    except BadCell as fault:
        raise InputError(f"In the observations, {fault.reason}.") from None


def _on_scales(block: Block, labels: Labels, columns: Coded, options: Options) -> Coded:
    if not options.scales:
        raise InputError("These observations have a scale for each column, but are read as being on one.")
    cells = labels.scales.values_of(labels.column_ids, columns.codes, labels.levels.decode(block.observed))
    try:
        return code_by_column(columns, cells, options)
    except BadCell as fault:
        raise InputError(f"In the observations, {fault.reason}.") from None


def _canonical(table: np.ndarray) -> ids.Ids:
    """A store that was written under an older Arrow holds its ids in the form NFD."""
    return ids.composed(ids.from_array(table)) if ids.is_text(table) else table
