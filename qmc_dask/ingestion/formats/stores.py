"""Observations and stores, as the source of another ingest or of an evaluation."""

from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.data import ids
from qmc_dask.data.ids import BadCell, Coded
from qmc_dask.data.observations import Labels, Observations
from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, folded
from qmc_dask.ingestion.values import PIECE, Piece, Source, Triples, code_values, without_missing
from qmc_dask.store import groups


def source(given: Any, options: Options) -> Source:
    data = given if isinstance(given, Observations) else Observations.open(given)

    def piece(first: int, height: int) -> Piece:
        labels = data.labels._replace(long_ids=data.labels.long_ids[first : first + height])
        return Piece(_parse_block, (data.reader(first, first + height), labels, options), PIECE)

    pieces = (piece(chunk.first, chunk.height) for chunk in data.chunks)
    numbers = [] if data.labels.levels.dtype == object else data.labels.levels.tolist()
    return Source("observations", pieces, levels=_not_missing(numbers, options))


def declared_levels(stores: list[Any], options: Options) -> list[Any] | None:
    """The levels that were declared for these stores, less any that now mean no answer."""
    found = [levels for levels in map(_declared, stores) if levels]
    if not found:
        return None
    if all(levels == found[0] for levels in found):
        return _not_missing(found[0], options)
    if any(isinstance(levels[0], str) for levels in found):
        raise InputError("These stores have different levels. Put all of them in order with --levels.")
    return _not_missing(sorted({level for levels in found for level in levels}), options)


def _declared(given: Any) -> list[Any]:
    if isinstance(given, Observations):
        return list(given.labels.levels.tolist()) if given.labels.declared else []
    meta = groups.Stored.open(given, "store").meta
    return list(meta["levels"]) if meta["declared"] else []


def _not_missing(levels: list[Any], options: Options) -> list[Any]:
    words = set(map(folded, options.selection("missing")))
    return [x for x in levels if (folded(x) not in words if isinstance(x, str) else x not in options.missing_numbers)]


def _parse_block(read: Any, labels: Labels, options: Options) -> Triples:
    block = read()
    sides = Coded(block.rows, _canonical(labels.long_ids)), Coded(block.columns, _canonical(labels.short_ids))
    if options.pairs:
        observed = np.zeros(block.size)
    elif labels.levels.dtype == object:
        observed = pa.array(labels.levels).take(block.levels)
    else:
        observed = labels.levels[block.levels] if len(labels.levels) else block.values
    try:
        values = code_values(observed, Options() if options.pairs else options)
    except BadCell as fault:
        raise InputError(f"In the observations, {fault.reason}.") from None
    return without_missing(Triples(*labels.orient(*sides), values, block.weights))


def _canonical(table: np.ndarray) -> ids.Ids:
    """A store that was written under an older Arrow holds its ids in the form NFD."""
    return ids.composed(ids.from_array(table)) if table.dtype == object else table
