"""Checkpoints: a solver's state and the loop's own, in storage."""

import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from qmc_dask.errors import StorageError
from qmc_dask.factors import Factors
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import Location

from . import schema
from .problem import Problem, Solver


class Best(NamedTuple):
    """The iteration with the lowest validation loss so far."""

    iteration: int
    loss: float
    factors: Factors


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
        if changed := [name for name, value in settings.items() if meta["settings"].get(name) != value]:
            raise StorageError(
                f"The checkpoint {redact(url)} belongs to a fit with different {' and '.join(changed)}. "
                "Remove it to start afresh, or choose another path."
            )
        problem = replace(problem, bounds=meta["bounds"])
        state = schema.read(stored, solver.state_type, "state", problem.spread)
        best = schema.read(stored, Best, "best") if "best.loss" in meta["numbers"] else None
        return problem, Progress(state, meta["history"], meta["converged"], best)

    def save(self, problem: Problem, progress: Progress, settings: dict[str, Any]) -> None:
        started = time.monotonic()
        with groups.Draft(self.path, "checkpoint", force=True) as draft:
            numbers = schema.write(draft, progress.state, "state")
            numbers |= schema.write(draft, progress.best, "best") if progress.best else {}
            loop = {"history": progress.history, "converged": progress.converged}
            draft.publish({"settings": settings, "bounds": problem.bounds, "numbers": numbers} | loop)
        # However slow the storage, saving takes at most a fifth of the time.
        self.due = time.monotonic() + (self.every and max(self.every, 4 * (time.monotonic() - started)))
