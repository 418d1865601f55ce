"""Predictions for inputs of any size: streamed pairs, and the whole matrix as a lazy array."""

import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.ingestion import readers
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.runners import Runner

from . import scores as metrics
from .scores import Forecast

if TYPE_CHECKING:
    from .model import Model


_OF_VALUES = ("value", "weight", "levels", "missing", "decimal")


def predict_batches(model: "Model", pairs: Any, proba: bool, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """See `Model.predict_batches`."""
    levels: Any = model.require_levels("Probabilities") if proba else []

    def predict(triples: readers.Triples) -> dict[str, Any]:
        factors, i, j, known = model.locate(triples.rows, triples.columns)
        forecast = Forecast.of(factors, i, j)
        chances = (
            dict(zip((f"p_{level}" for level in levels), forecast.probabilities().T, strict=True)) if proba else {}
        )
        rows, columns = (
            _spelled(side, axis.root.index.table)
            for side, axis in zip(triples[:2], (model.rows, model.columns), strict=True)
        )
        return {"row": rows, "column": columns, "prediction": forecast.typical(model.levels), "known": known} | chances

    unknown = total = 0
    reading = readers.Options(pairs=True, **options)
    if not reading.wide and (idle := [name for name in _OF_VALUES if options.get(name) is not None]):
        flags = " and ".join(f"--{name}" for name in idle)
        warnings.warn(f"Every pair is predicted, whatever its value, so {flags} can have no effect.", stacklevel=3)
    for batch in readers.stream(pairs, reading, Runner(), predict):
        if not total and reading.header is None and _starts_with_names(batch, model):
            _check_header(pairs, reading)
        unknown, total = unknown + int((~batch["known"]).sum()), total + len(batch["known"])
        yield batch
    if not total:
        raise InputError("There are no pairs to predict.")
    metrics.warn_if_mostly_unknown(unknown, total)


def _starts_with_names(batch: dict[str, Any], model: "Model") -> bool:
    """Whether both ids of the first pair are unknown words unlike any below them, while most pairs are known."""
    if len(batch["known"]) < 2 or batch["known"][0] or 2 * batch["known"][1:].sum() <= len(batch["known"]) - 1:
        return False
    for name, axis in (("row", model.rows), ("column", model.columns)):
        first, *others = (re.sub(r"\d+", "0", str(x)) for x in ids.to_array(batch[name][:1000]))
        if first in others or axis.find(batch[name][:1])[0] >= 0:
            return False
    return True


def _check_header(pairs: Any, reading: readers.Options) -> None:
    source = next(readers.sources(pairs, reading))
    if "header" in source.takes and source.layout and not source.layout.has_header:
        raise InputError(
            f"{source.description}. The model knows neither id on its first line, which could be a header or a pair. "
            "Say which with --header or --no-header."
        )


def _spelled(side: ids.Coded, table: Array) -> Any:
    """Ids as text if the model's are, so that every batch has the same type."""
    return (ids.as_text(side.distinct) if table.dtype == object else side.distinct).take(side.codes)


def lazy_matrix(model: "Model", kind: str, chunks: Any) -> Any:
    import dask.array as da

    if kind not in ("predict", "latent"):
        raise InputError(f"kind must be 'predict' or 'latent', not {kind!r}.")
    heights, widths = da.core.normalize_chunks(chunks, model.shape, limit=2**24, dtype=float)
    sides = [_pieces(axis, sizes) for axis, sizes in ((model.rows, heights), (model.columns, widths))]
    shell = model.base._replace(rows=None, columns=None)  # type: ignore[arg-type]
    text = kind == "predict" and model.levels is not None and model.levels.dtype == object
    tile = partial(_tile, shell, model.levels, kind)
    chunked = {"i": heights, "j": widths}
    return da.blockwise(
        tile,
        "ij",
        sides[0],
        "i",
        sides[1],
        "j",
        adjust_chunks=chunked,
        meta=np.empty((0, 0), object if text else float),
    )


def _pieces(axis: Any, sizes: tuple[int, ...]) -> Any:
    """A Dask array with one side per chunk, so that a task is sent only the factors that it needs."""
    import dask.array as da

    held, ends = np.empty(len(sizes), object), np.cumsum(sizes)
    for k, size in enumerate(sizes):
        side = axis.pick(np.arange(ends[k] - size, ends[k]))
        held[k] = side._replace(habit=None)
    return da.from_array(held, chunks=1, name=False)


def _tile(shell: Factors, levels: Array | None, kind: str, rows: Array, columns: Array) -> Array:
    factors = shell._replace(rows=rows[0], columns=columns[0])
    shape = len(factors.rows.means) - 1, len(factors.columns.means) - 1
    i, j = np.indices(shape).reshape(2, -1)
    values = metrics.latent(factors, i, j) if kind == "latent" else Forecast.of(factors, i, j).typical(levels)
    return values.reshape(shape)
