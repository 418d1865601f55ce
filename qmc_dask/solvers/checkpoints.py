"""Checkpoints: a solver's state and the loop's own, in storage."""

import dataclasses
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from qmc_dask.errors import StorageError
from qmc_dask.factors import Factors
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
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
    converged: str = ""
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
    due: float = field(default=0.0, init=False)

    def restore(self, solver: Solver, problem: Problem, settings: dict[str, Any]) -> tuple[Problem, Progress | None]:
        """What was saved, on the split into tasks that it was saved with."""
        self.due = time.monotonic() + self.every
        url = locations.locate(self.source or self.path)
        if not groups.is_published(url):
            return problem, None
        stored = groups.Stored.open(url, "checkpoint")
        meta = stored.meta
        if changed := _differences(meta["settings"], settings, solver):
            raise StorageError(
                f"The checkpoint {redact(url)} belongs to a fit with different {' and '.join(changed)}. "
                "Remove it to start afresh, or choose another path."
            )
        problem = replace(problem, bounds=meta["bounds"])
        source = fields.source_of(stored, problem.spread)
        state = solver.schema.restore(source, "state")
        best = _BEST.restore(source, "best") if "best.loss" in meta["numbers"] else None
        return problem, Progress(state, meta["history"], meta["converged"], best)

    def save(self, solver: Solver, problem: Problem, progress: Progress, settings: dict[str, Any]) -> None:
        started = time.monotonic()
        with groups.Draft(self.path, "checkpoint", force=True) as draft:
            numbers = fields.write(draft, solver.schema.flatten(progress.state, "state"))
            if progress.best:
                numbers |= fields.write(draft, _BEST.flatten(progress.best, "best"))
            loop = {"history": progress.history, "converged": progress.converged}
            draft.publish({"settings": settings, "bounds": problem.bounds, "numbers": numbers} | loop)
        if self.every:  # However slow the storage, saving takes at most a fifth of the time.
            self.due = time.monotonic() + max(self.every, 4 * (time.monotonic() - started))


def _differences(saved: dict[str, Any], wanted: dict[str, Any], solver: Solver) -> list[str]:
    """The settings that differ. An option that the solver has gained since the checkpoint counts as its default."""
    defaults = {option.name: option.default for option in dataclasses.fields(solver)}
    saved = saved | {"options": defaults | saved["options"]}
    return [name for name, value in wanted.items() if saved.get(name) != value]
