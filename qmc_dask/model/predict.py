"""Predictions at pairs of ids: given as arrays, or streamed from any source."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded, as_column, is_single
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.values import check_lengths
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.runners import Runner

from .axes import Axis
from .matrix import BATCH, CompletedMatrix, Entries, warn_if_mostly_unknown
from .results import Deliver

_OF_VALUES = ("value", "weight", "levels", "missing", "decimal")


def pairwise(matrix: CompletedMatrix, rows: Any, columns: Any, compute: Callable[[Entries], Array]) -> Array:
    """``compute`` at pairs of the user's ids, on all cores."""
    matrix.check_has_values("A prediction")

    def part(rows: Any, columns: Any) -> tuple[Array, int]:
        entries, known = matrix.locate(ids.code_ids(rows), ids.code_ids(columns))
        return entries.compute(compute), len(known) - int(np.count_nonzero(known))

    (rows, columns), runner = paired(rows, columns), Runner()
    step = max(BATCH, -(-len(rows) // runner.slots()))
    jobs = ((rows[k : k + step], columns[k : k + step]) for k in range(0, max(len(rows), 1), step))
    results, unknown = zip(*runner.each(part, jobs), strict=True)
    warn_if_mostly_unknown(sum(unknown), len(rows))
    return np.concatenate(results)


def paired(rows: Any, columns: Any) -> tuple[Any, Any]:
    """Two columns of ids, of one length. A single id goes with every id of the other argument."""
    are_grids = all(isinstance(given, np.ndarray) and given.ndim > 1 for given in (rows, columns))
    if are_grids and rows.shape == columns.shape:
        rows, columns = rows.ravel(), columns.ravel()
    row_ids, column_ids = as_column(rows), as_column(columns)
    if is_single(rows):
        row_ids = row_ids.take(np.zeros(len(column_ids), np.int64))
    if is_single(columns):
        column_ids = column_ids.take(np.zeros(len(row_ids), np.int64))
    check_lengths((row_ids, column_ids))
    return row_ids, column_ids


class _Predicted(NamedTuple):
    """What a task says of its piece."""

    batch: Any  # As it was delivered.
    size: int
    unknown: int
    starts_with_names: bool


def predict_batches(
    matrix: CompletedMatrix, pairs: Any, proba: bool, options: dict[str, Any], runner: Runner, deliver: Deliver
) -> Iterator[Any]:
    """See `Model.predict_batches`."""
    matrix.check_has_values("A prediction")
    if proba:
        matrix.check_has_probabilities()
    unknown = total = 0
    reading = replace(Options.from_keywords(options), pairs=True)
    if not reading.wide and (idle := [name for name in _OF_VALUES if options.get(name) is not None]):
        flags = " and ".join(f"--{name}" for name in idle)
        warnings.warn(f"Every pair is predicted, whatever its value, so {flags} can have no effect.", stacklevel=3)
    for piece in readers.stream(pairs, reading, runner, partial(_predict, matrix, proba, deliver)):
        if not total and reading.header is None and piece.starts_with_names:
            _check_header(pairs, reading)
        unknown, total = unknown + piece.unknown, total + piece.size
        yield piece.batch
    if not total:
        raise InputError("There are no pairs to predict.")
    warn_if_mostly_unknown(unknown, total)


def _predict(matrix: CompletedMatrix, proba: bool, deliver: Deliver, triples: Triples) -> _Predicted:
    def forecast(entries: Entries) -> tuple[Array, Array | None]:
        found = entries.forecast()
        return found.typical(), found.probabilities() if proba else None

    entries, known = matrix.locate(triples.rows, triples.columns)
    predictions, probabilities = entries.compute(forecast)
    batch = {
        "row": spelled(triples.rows, matrix.rows),
        "column": spelled(triples.columns, matrix.columns),
        "prediction": as_one_column(predictions, matrix),
        "known": known,
    }
    if probabilities is not None:
        batch |= zip((f"p_{level}" for level in matrix.levels.values), probabilities.T, strict=True)
    return _Predicted(deliver(batch), len(known), int((~known).sum()), _starts_with_names(batch, matrix))


def _starts_with_names(batch: dict[str, Any], matrix: CompletedMatrix) -> bool:
    """Whether both ids of the first pair are unknown words unlike any below them, while most pairs are known."""
    if len(batch["known"]) < 2 or batch["known"][0] or 2 * batch["known"][1:].sum() <= len(batch["known"]) - 1:
        return False
    for name, axis in (("row", matrix.rows), ("column", matrix.columns)):
        first, *others = (re.sub(r"\d+", "0", str(x)) for x in ids.to_array(batch[name][:1000]))
        if first in others or axis.find(batch[name][:1])[0] >= 0:
            return False
    return True


def _check_header(pairs: Any, reading: Options) -> None:
    source = next(readers.sources(pairs, reading))
    if "header" in source.takes and source.layout and not source.layout.has_header:
        raise InputError(
            f"{source.description}. The model knows neither id on its first line, which could be a header or a pair. "
            "Say which with --header or --no-header."
        )


def as_one_column(values: Array, matrix: CompletedMatrix) -> Array:
    """A file's column has one type. So if any of a table's columns holds words, all values are text."""
    if not any(scale.levels.are_words for scale in matrix.scales.by_name.values()):
        return values
    return np.array([x if isinstance(x, str) else f"{x:.10g}" for x in values.tolist()], object)


def spelled(side: Coded, axis: Axis) -> Any:
    """Ids as text if the model's are, so that every batch has the same type."""
    return (ids.as_text(side.distinct) if ids.is_text(axis.root.index.table) else side.distinct).take(side.codes)
