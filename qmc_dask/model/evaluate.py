"""A model's errors on held-out data of any size."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.checks.strays import Histogram, check_strays
from qmc_dask.ingestion.options import Options
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner

from .baseline import Baseline
from .matrix import CompletedMatrix, warn_if_mostly_unknown
from .metrics import Errors


def means(matrix: CompletedMatrix, mean: float, data: Any, options: dict[str, Any], runner: Runner) -> dict[str, float]:
    """Levels catch a code for no answer. A Gaussian model has none, so its raw data is checked as by `ingest`."""
    reading, errors_of = matrix.reading(options), partial(_errors_of, matrix, Baseline.of(matrix, mean))
    if reading.declared or reading.scales or reading.has_intervals or readers.is_stored(data) or options.get("as_is"):
        pieces = readers.stream(data, reading, runner, errors_of)
    else:
        pieces = _checked_for_strays(errors_of, data, reading, runner)
    with serial_blas():
        errors = reduce(add, pieces, Errors())
    if not errors.n:
        raise InputError("There are no observations to evaluate.")
    warn_if_mostly_unknown(errors.n_foreign, errors.n)
    return errors.means(matrix.levels) | errors.comparisons()


def _checked_for_strays(
    errors_of: Callable[[Triples], Errors], data: Any, reading: Options, runner: Runner
) -> Iterator[Errors]:
    def measure(triples: Triples) -> tuple[Errors, Histogram]:
        return errors_of(triples), Histogram.of(triples)

    histograms = []
    for piece, histogram in readers.stream(data, reading, runner, measure):
        histograms.append(histogram)
        yield piece
    if histograms:
        check_strays(Histogram.merge(histograms), reading)


def _errors_of(matrix: CompletedMatrix, baseline: Baseline, triples: Triples) -> Errors:
    entries, has_ids = matrix.locate(triples.rows, triples.columns)
    sides = (matrix.rows, triples.rows), (matrix.columns, triples.columns)
    rows, columns = (axis.knows(axis.find(side.distinct))[side.codes] for axis, side in sides)
    errors = Errors.of(entries, matrix.observed(triples.values), triples.weights, rows & columns, baseline)
    return errors._replace(n_foreign=triples.size - int(has_ids.sum()))
