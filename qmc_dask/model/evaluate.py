"""A model's errors on held-out data of any size."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

from qmc_dask.data.triples import Triples
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.checks.strays import Histogram, check_strays
from qmc_dask.ingestion.options import Options
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner

from .matrix import CompletedMatrix
from .metrics import Errors


def errors(matrix: CompletedMatrix, data: Any, options: dict[str, Any], runner: Runner) -> Errors:
    """Levels catch a code for no answer. A Gaussian model has none, so its raw data is checked as by `ingest`."""
    reading = matrix.reading(options)
    if reading.declared or reading.scales or reading.has_intervals or readers.is_stored(data) or options.get("as_is"):
        pieces = readers.stream(data, reading, runner, partial(_errors_of, matrix))
    else:
        pieces = _checked_for_strays(matrix, data, reading, runner)
    with serial_blas():
        return reduce(add, pieces, Errors())


def _checked_for_strays(matrix: CompletedMatrix, data: Any, reading: Options, runner: Runner) -> Iterator[Errors]:
    def measure(triples: Triples) -> tuple[Errors, Histogram]:
        return _errors_of(matrix, triples), Histogram.of(triples)

    histograms = []
    for piece, histogram in readers.stream(data, reading, runner, measure):
        histograms.append(histogram)
        yield piece
    if histograms:
        check_strays(Histogram.merge(histograms), reading)


def _errors_of(matrix: CompletedMatrix, triples: Triples) -> Errors:
    entries, known = matrix.locate(triples.rows, triples.columns)
    return Errors.of(entries, matrix.observed(triples.values), triples.weights, known)
