"""A model's errors on some data, broken down for its report, beside those of two baselines."""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.triples import Triples
from qmc_dask.ingestion import readers
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Forecast
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.additive import Additive

from . import summaries
from .matrix import CompletedMatrix, Entries

BINS = 10
OCTAVES = 24


class Diagnosis(NamedTuple):
    """Sums over the data."""

    calibration: Array  # (3, K, BINS): entries, predicted chance and times observed
    by_count: Array  # (2, 3, OCTAVES): by side and training count: entries, our squared error, the biases'
    by_column: Array  # (3, columns + 1): the same, but with the error of knowing nothing of the row

    @property
    def rmse_of_biases(self) -> float:
        entries, _, squares = self.by_count[0].sum(axis=1)
        return math.sqrt(squares / entries)


def diagnose(matrix: CompletedMatrix, data: Any, **options: Any) -> Diagnosis:
    """In a table, rows have no biases that mean anything, so both baselines are the column's own."""
    additive = None if matrix.scales else Additive.of(*map(summaries.moments, (matrix.base.rows, matrix.base.columns)))
    return reduce(add, readers.stream(data, matrix.reading(options), Runner(), partial(_of_piece, matrix, additive)))


def _of_piece(matrix: CompletedMatrix, additive: Additive | None, triples: Triples) -> Diagnosis:
    (entries, _), observed = matrix.locate(triples.rows, triples.columns), matrix.observed(triples.values)
    columns = matrix.columns.find(triples.columns.distinct)[triples.columns.codes] % (len(matrix.columns) + 1)
    own, of_biases, of_column = np.empty((3, triples.size))
    calibration, counts = np.zeros((3, len(matrix.levels), BINS)), np.empty((2, triples.size))
    for some, batch in entries._replace(rows=np.full(triples.size, -1)).batches():
        of_biases[some] = of_column[some] = batch.forecast().misses(observed[some]).residuals ** 2
    for some, batch in entries.batches():
        forecast = batch.forecast()
        own[some] = forecast.misses(observed[some]).residuals ** 2
        counts[:, some] = batch.factors.rows.counts[batch.rows], batch.factors.columns.counts[batch.columns]
        if additive:
            of_biases[some] = _of_biases(additive, batch, forecast).misses(observed[some]).residuals ** 2
        for level, chances in enumerate(forecast.probabilities().T if matrix.levels else ()):
            bins = (chances * BINS).astype(int).clip(0, BINS - 1)
            calibration[:, level] += _sums(bins, BINS, chances, observed[some] == level)
    octaves = np.log2(counts + 1).astype(int).clip(0, OCTAVES - 1)
    by_count = np.array([_sums(side, OCTAVES, own, of_biases) for side in octaves])
    return Diagnosis(calibration, by_count, _sums(columns, len(matrix.columns) + 1, own, of_column))


def _of_biases(additive: Additive, entries: Entries, forecast: Forecast) -> Forecast:
    factors, ones = entries.factors, np.ones(len(entries.rows))
    scores = additive.scores(factors.rows.means[entries.rows], factors.columns.means[entries.columns]) + factors.offset
    return replace(
        forecast, scores=scores, inverse_noise=factors.link.predictive_inverse_noise(ones, additive.variance * ones)
    )


def _sums(bins: Array, size: int, first: Array, second: Array) -> Array:
    """Of 1, and of these."""
    return np.array([np.bincount(bins, weights, size) for weights in (None, first, second)], float)
