"""A model's errors on some data, broken down for its report, beside those of two baselines."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.triples import Triples
from qmc_dask.ingestion import readers
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner

from .baseline import Baseline
from .matrix import CompletedMatrix

BINS = 10
OCTAVES = 24


class Diagnosis(NamedTuple):
    """Sums over the data."""

    calibration: Array  # (3, K, BINS): entries, predicted chance and times observed
    by_count: Array  # (2, 3, OCTAVES): by side and training count: entries, our squared error, the biases'
    by_column: Array  # (3, columns + 1): the same, but with the error of knowing nothing of the row


def diagnose(matrix: CompletedMatrix, mean: float, data: Any, **options: Any) -> Diagnosis:
    of_piece = partial(_of_piece, matrix, Baseline.of(matrix, mean))
    return reduce(add, readers.stream(data, matrix.reading(options), Runner(), of_piece))


def _of_piece(matrix: CompletedMatrix, baseline: Baseline, triples: Triples) -> Diagnosis:
    (entries, _), observed = matrix.locate(triples.rows, triples.columns), matrix.observed(triples.values)
    columns = matrix.columns.find(triples.columns.distinct)[triples.columns.codes] % (len(matrix.columns) + 1)
    own, of_biases, of_column = np.empty((3, triples.size))
    calibration, counts = np.zeros((3, len(matrix.levels), BINS)), np.empty((2, triples.size))
    for some, batch in entries._replace(rows=np.full(triples.size, -1)).batches():
        of_column[some] = batch.forecast().misses(observed[some]).residuals ** 2
    for some, batch in entries.batches():
        forecast = batch.forecast()
        own[some] = forecast.misses(observed[some]).residuals ** 2
        counts[:, some] = batch.factors.rows.counts[batch.rows], batch.factors.columns.counts[batch.columns]
        of_biases[some] = baseline.residuals(batch, observed[some], forecast) ** 2
        for level, chances in enumerate(forecast.probabilities().T if matrix.levels else ()):
            bins = (chances * BINS).astype(int).clip(0, BINS - 1)
            calibration[:, level] += _sums(bins, BINS, chances, observed[some] == level)
    octaves = np.log2(counts + 1).astype(int).clip(0, OCTAVES - 1)
    by_count = np.array([_sums(side, OCTAVES, own, of_biases) for side in octaves])
    return Diagnosis(calibration, by_count, _sums(columns, len(matrix.columns) + 1, own, of_column))


def _sums(bins: Array, size: int, first: Array, second: Array) -> Array:
    """Of 1, and of these."""
    return np.array([np.bincount(bins, weights, size) for weights in (None, first, second)], float)
