"""A model's arrays and metadata by name, as docs/formats.md specifies them. The quoted names never change."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.factors import Factors, Tall
from qmc_dask.solvers import fields
from qmc_dask.solvers.fields import Source
from qmc_dask.solvers.schema import FACTORS, TASTES
from qmc_dask.solvers.tastes import Tastes
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.locations import Location

from .matrix import CompletedMatrix
from .table import completed

LARGE = 2**27  # Bytes of a side's means: about a million ids at rank 30.


class Description(NamedTuple):
    """How a model came about."""

    history: list[dict[str, Any]]
    converged: bool
    stop_reason: str
    settings: dict[str, Any]
    diagnostics: dict[str, Any]


class Contents(NamedTuple):
    matrix: CompletedMatrix
    description: Description
    tastes: Callable[[], Tastes | None]  # They may have yet to be learned.


def flatten(
    row_ids: Tall, column_ids: Tall, factors: Factors, levels: Levels, description: Description, tastes: Tastes | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its arrays and numbers, and its metadata."""
    values = {"row_ids": row_ids, "column_ids": column_ids} | dict(FACTORS.flatten(factors, "factors"))
    values |= TASTES.flatten(tastes if tastes and tastes.vectors.size else None, "tastes")
    meta = {
        "history": description.history,
        "converged": description.converged,
        "stop_reason": description.stop_reason,
        "settings": description.settings,
        "diagnostics": description.diagnostics,
        "levels": levels.tolist() or None,
    }
    return values, meta


def restore(source: Source, meta: dict[str, Any]) -> Contents:
    factors, levels = FACTORS.restore(source, "factors"), Levels.of(meta["levels"] or [])
    matrix = completed(source.get("row_ids"), source.get("column_ids"), factors, levels)
    axes = zip((matrix.rows, matrix.columns), meta.get("mixed_ids", (False, False)), strict=True)
    rows, columns = (replace(axis, began_as_numbers=is_mixed) for axis, is_mixed in axes)
    diagnostics, tastes = meta.get("diagnostics", {}), TASTES.restore(source, "tastes")
    description = Description(meta["history"], meta["converged"], meta["stop_reason"], meta["settings"], diagnostics)
    return Contents(replace(matrix, rows=rows, columns=columns), description, lambda: tastes)


def write(path: Location, values: dict[str, Any], meta: dict[str, Any], force: bool) -> None:
    with Draft(path, "model", force) as draft:
        draft.publish(meta | {"numbers": fields.write(draft, values.items())})


def read(path: Location, in_memory: bool) -> Contents:
    """All that has a line for each id of a large side is left in storage."""
    stored = Stored.open(path, "model")
    means = [stored.array(f"factors.{side}.means") for side in ("rows", "columns")]
    large_ids = [len(x) - 1 for x in means if is_large(x.shape, x.dtype) and not in_memory]  # One line is for no id.
    return restore(Source.of(stored, lazy_from=min(large_ids, default=math.inf)), stored.meta)


def is_large(shape: tuple[int, ...], dtype: Any) -> bool:
    """Of a side's means."""
    return math.prod(shape) * np.dtype(dtype).itemsize > LARGE
