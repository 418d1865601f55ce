"""Checkpoints: a solver's state and the loop's own, in storage."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from qmc_dask.data.observations import Observations
from qmc_dask.errors import StorageError
from qmc_dask.factors import Factors
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.groups import Stored
from qmc_dask.store.locations import Location

from . import fields
from .base import Solver
from .fields import Record, Under
from .problem import Problem
from .schema import FACTORS


class Best(NamedTuple):
    """The iteration with the lowest validation loss so far."""

    iteration: int
    loss: float
    factors: Factors


_BEST = Record(Best, iteration="iteration", loss="loss", factors=Under("factors", FACTORS))


class Progress(NamedTuple):
    """All that a fit needs in order to go on."""

    state: Any
    history: list[dict[str, Any]]
    stop: str = ""  # This and the next are as in a `Report`.
    falls_short: bool = False
    best: Best | None = None


@dataclass
class Checkpoint:
    """Where and when a fit saves its progress. It also saves when it is interrupted.

    Parameters
    ----------
    path
        The fit resumes from here, if there is a checkpoint.
    every
        Seconds between saves.
    final
        Also save when the fit ends, so that a higher `max_iter` can go on from there.
    source
        Resume from here instead, and never write to it.
    """

    path: Location
    every: float = 60.0
    final: bool = True
    source: Location | None = None

    def open(self) -> Stored | None:
        """What there is to resume from."""
        url = locations.locate(self.source or self.path)
        return Stored.open(url, "checkpoint") if groups.is_published(url) else None


class Identity(NamedTuple):
    """What a checkpoint must agree with."""

    settings: dict[str, Any]
    inputs: dict[str, Observations | None]

    def as_saved(self) -> dict[str, Any]:
        given = {name: data for name, data in self.inputs.items() if data is not None}
        return {
            "settings": self.settings | dict.fromkeys(self.inputs) | {name: x.fingerprint for name, x in given.items()},
            "chunk_rows": {name: data.chunk_rows for name, data in given.items()},
        }

    def check(self, stored: Stored, solver: Solver) -> None:
        """An option that the solver has gained since the checkpoint counts as its default."""
        defaults = {option.name: option.default for option in dataclasses.fields(solver)}
        saved, chunk_rows = stored.meta["settings"], stored.meta.get("chunk_rows", {})
        saved = saved | {"options": defaults | saved["options"]}
        wanted = self.settings | {
            name: data and data.fingerprint_in(chunk_rows.get(name, data.chunk_rows))
            for name, data in self.inputs.items()
        }
        if changed := [name for name in wanted | saved if saved.get(name) != wanted.get(name)]:
            raise StorageError(
                f"The checkpoint {redact(stored.url)} belongs to a fit with different {' and '.join(changed)}. "
                "Remove it to start afresh, or choose another path."
            )


def save(path: Location, solver: Solver, problem: Problem, progress: Progress, identity: Identity | None) -> Stored:
    """Only one with an identity can be resumed by another call of `fit`."""
    with groups.Draft(path, "checkpoint", force=True) as draft:
        numbers = fields.write(draft, solver.schema.flatten(progress.state, "state"))
        if progress.best:
            numbers |= fields.write(draft, _BEST.flatten(progress.best, "best"))
        meta = {"bounds": problem.plan.bounds, "history": progress.history, "numbers": numbers}
        meta |= {"converged": progress.stop, "falls_short": progress.falls_short}
        return draft.publish(meta | (identity.as_saved() if identity else {}))


def restore(stored: Stored, solver: Solver, problem: Problem) -> Progress:
    source, best = fields.Source.of(stored, problem=problem), None
    if "best.loss" in source.values:
        best = _BEST.restore(source.lazily, "best")
        best = best._replace(factors=problem.spread_factors(best.factors))
    state, meta = solver.schema.restore(source, "state"), stored.meta
    return Progress(state, meta["history"], meta["converged"], meta.get("falls_short", False), best)
