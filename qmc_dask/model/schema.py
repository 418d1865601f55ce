"""A model's arrays and metadata by name, as docs/formats.md specifies them. The quoted names never change."""

from typing import Any, NamedTuple

from qmc_dask.data.levels import Levels
from qmc_dask.solvers import fields
from qmc_dask.solvers.fields import Source
from qmc_dask.solvers.schema import FACTORS
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.locations import Location

from .matrix import CompletedMatrix


class Description(NamedTuple):
    """How a model came about."""

    history: list[dict[str, Any]]
    converged: bool
    stop_reason: str
    settings: dict[str, Any]


def flatten(matrix: CompletedMatrix, description: Description) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its arrays and numbers, and its metadata."""
    values = {"row_ids": matrix.rows.ids, "column_ids": matrix.columns.ids} | dict(
        FACTORS.flatten(matrix.factors, "factors")
    )
    meta = {
        "history": description.history,
        "converged": description.converged,
        "stop_reason": description.stop_reason,
        "settings": description.settings,
        "levels": matrix.levels.tolist() or None,
    }
    return values, meta


def restore(source: Source, meta: dict[str, Any]) -> tuple[CompletedMatrix, Description]:
    factors, levels = FACTORS.restore(source, "factors"), Levels.of(meta["levels"] or [])
    matrix = CompletedMatrix.of(source.get("row_ids"), source.get("column_ids"), factors, levels)
    return matrix, Description(meta["history"], meta["converged"], meta["stop_reason"], meta["settings"])


def write(path: Location, matrix: CompletedMatrix, description: Description, force: bool) -> None:
    with Draft(path, "model", force) as draft:
        values, meta = flatten(matrix, description)
        draft.publish(meta | {"numbers": fields.write(draft, values.items())})


def read(path: Location) -> tuple[CompletedMatrix, Description]:
    stored = Stored.open(path, "model")
    return restore(fields.source_of(stored), stored.meta)
