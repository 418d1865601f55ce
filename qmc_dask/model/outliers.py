"""The observations that lie far from what a model expects of them."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.data import intervals
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.parallel.runners import Runner

from .matrix import CompletedMatrix, Entries, warn_if_mostly_unknown
from .predict import as_one_column, spelled


class _Found(NamedTuple):
    outliers: pa.Table
    size: int  # Of the piece.
    unknown: int  # Its pairs with an unknown id, of which none is an outlier.


def find(
    matrix: CompletedMatrix, data: Any, threshold: float, mean_weight: float, options: dict[str, Any], runner: Runner
) -> dict[str, Any]:
    """See `Model.outliers`. The data is streamed, and only what is found is held."""
    if not 0 <= threshold < math.inf:
        raise InputError(f"The threshold is a number of deviations, such as 5, and cannot be {threshold}.")
    search = partial(_in_piece, matrix, threshold, mean_weight)
    pieces = list(readers.stream(data, matrix.reading(options), runner, search))
    if not (total := sum(piece.size for piece in pieces)):
        raise InputError("There are no observations to look through.")
    warn_if_mostly_unknown(sum(piece.unknown for piece in pieces), total)
    found = pa.concat_tables([piece.outliers for piece in pieces], promote_options="permissive")
    found = found.take(np.argsort(-abs(found["deviations"].to_numpy()), kind="stable"))
    return {name: found[name].to_numpy() for name in found.column_names}


def _in_piece(matrix: CompletedMatrix, threshold: float, mean_weight: float, triples: Triples) -> _Found:
    entries, known = matrix.locate(triples.rows, triples.columns)
    observed, deviations = matrix.observed(triples.values), np.empty(triples.size)
    for some, batch in entries.batches():
        deviations[some] = batch.forecast().deviations(observed[some])
    if triples.weights is not None and mean_weight:
        deviations *= np.sqrt(np.minimum(triples.weights, matrix.base.recoding.largest_weight) / mean_weight)
    far = np.flatnonzero(known & (abs(deviations) > threshold))
    some = entries._replace(rows=entries.rows[far], columns=entries.columns[far])
    values = intervals.middles(observed[far]) if intervals.are_intervals(observed) else observed[far]
    found = {
        "row": spelled(triples.rows, matrix.rows).take(far),
        "column": spelled(triples.columns, matrix.columns).take(far),
        "value": as_one_column(matrix.values_of(some, values), matrix),
        "prediction": as_one_column(some.compute(Entries.predictions), matrix),
        "deviations": deviations[far],
    }
    if intervals.are_intervals(observed):
        found |= {"lower": observed[far].real, "upper": observed[far].imag}
    return _Found(pa.table(found), triples.size, int(np.count_nonzero(~known)))
