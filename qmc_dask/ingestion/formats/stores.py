"""Observations and stores, as the source of another ingest or of an evaluation."""

from typing import Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.schema import read_levels
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, folded
from qmc_dask.ingestion.pieces import PIECE, Piece, Source
from qmc_dask.ingestion.values import code_values, no_values
from qmc_dask.kernels.block import Block
from qmc_dask.store.groups import Stored


def source(given: Any, options: Options) -> Source:
    data = given if isinstance(given, Observations) else Observations.open(given)

    def piece(first: int, height: int) -> Piece:
        labels = data.labels._replace(long_ids=data.labels.long_ids[first : first + height])
        return Piece(_parse_block, (data.reader(first, first + height), labels, options), PIECE)

    pieces = (piece(chunk.first, chunk.height) for chunk in data.chunks)
    levels = data.labels.levels
    numbers = [] if levels.are_words else levels.tolist()
    return Source("observations", pieces, levels=_not_missing(numbers, options))


def declared_levels(stores: list[Any], options: Options) -> list[Any] | None:
    """The levels that were declared for these stores, less any that now mean no answer."""
    declared = [levels for levels in map(_levels_of, stores) if levels.declared]
    if not declared:
        return None
    first, *others = (levels.tolist() for levels in declared)
    if all(other == first for other in others):
        return _not_missing(first, options)
    if any(levels.are_words for levels in declared):
        raise InputError("These stores have different levels. Put all of them in order with --levels.")
    return _not_missing(sorted(set(first).union(*others)), options)


def _levels_of(given: Any) -> Levels:
    if isinstance(given, Observations):
        return given.labels.levels
    return read_levels(Stored.open(given, "store"))


def _not_missing(levels: list[Any], options: Options) -> list[Any]:
    words = set(map(folded, options.selection("missing")))
    return [x for x in levels if (folded(x) not in words if isinstance(x, str) else x not in options.missing_numbers)]


def _parse_block(read: Any, labels: Labels, options: Options) -> Triples:
    block = read()
    long, short = Coded(block.rows, _canonical(labels.long_ids)), Coded(block.columns, _canonical(labels.short_ids))
    values = no_values(block.size) if options.pairs else values_of(block, labels.levels, options)
    return Triples(*labels.orient(long, short), values, block.given_weights).without_missing()


def values_of(block: Block, levels: Levels, options: Options) -> Coded:
    """The block's values as the options read them. Each level that occurs is read once."""
    try:
        if not levels:
            return code_values(block.values, options)
        occurring = Coded(block.levels, levels.values).trimmed()
        return Coded(occurring.codes, code_values(occurring.distinct, options).decoded())
    except BadCell as fault:
        raise InputError(f"In the observations, {fault.reason}.") from None


def _canonical(table: np.ndarray) -> ids.Ids:
    """A store that was written under an older Arrow holds its ids in the form NFD."""
    return ids.composed(ids.from_array(table)) if ids.is_text(table) else table
