"""The one loop: stopping, progress, history, validation, checkpoints and changes of workers, for every solver."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qmc_dask.display import progress_bar, say
from qmc_dask.errors import FitError, InputError
from qmc_dask.factors import Factors
from qmc_dask.parallel import memory
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.store import groups
from qmc_dask.store.credentials import redact

from .base import Solver
from .checkpoints import Best, Checkpoint, Progress
from .interrupts import deferred_interrupts
from .planning import task_count
from .problem import Problem

LINEAGE = 25  # Iterations after which state on a cluster is copied, so that a lost worker replays no more.


class Outcome(NamedTuple):
    factors: Factors
    history: list[dict[str, Any]]
    converged: bool
    stop_reason: str


@dataclass
class Loop:
    solver: Solver
    problem: Problem
    max_iter: int
    settings: Callable[[], dict[str, Any]]  # What a checkpoint must agree with.
    validate: Callable[[Factors], dict[str, float]] | None = None
    checkpoint: Checkpoint | None = None
    callback: Callable[[dict[str, Any]], Any] | None = None
    show: bool | None = None

    def run(self) -> Outcome:
        self.started = self.polled = time.monotonic()
        self.roster = self.problem.runner.roster()
        self.progress = self._begin()
        history, stopped = self.progress.history, False
        self.started -= history[-1]["seconds"] if history else 0
        bar = progress_bar(self.solver.name, " iterations", self.show, initial=len(history))
        with bar, self._saving_if_interrupted() as raise_any_interrupt:
            while not (self.progress.converged or stopped) and len(self.progress.history) < self.max_iter:
                self.progress = self._iterate()
                record = self.progress.history[-1]
                bar.set_postfix({name: value for name, value in record.items() if "loss" in name}, refresh=False)
                bar.update()
                if self.checkpoint and time.monotonic() >= self.checkpoint.due:
                    self._save()
                stopped = bool(self.callback and self.callback(dict(record)) is True)
                raise_any_interrupt()
                self._follow_workers()
                if self.problem.streamed:  # Memory is short.
                    memory.release()
            if self.checkpoint and (stopped or self.checkpoint.final):
                self._save()
            return self._outcome(stopped)

    def _begin(self) -> Progress:
        if self.checkpoint:
            self.problem, saved = self.checkpoint.restore(self.solver, self.problem, self.settings())
            if saved and len(saved.history) > self.max_iter:
                raise InputError(f"The checkpoint is at iteration {len(saved.history)}, past max_iter={self.max_iter}.")
            if saved:
                say(f"Resuming after iteration {len(saved.history)}.", self.show)
                return saved
        return Progress(self.solver.start(self.problem), [])

    def _iterate(self) -> Progress:
        history, best = self.progress.history, self.progress.best
        iteration = len(history) + 1
        state, report = self.solver.step(self.problem, self.progress.state, iteration)
        if not all(map(math.isfinite, report.record.values())):
            raise FitError(
                f"The fit broke down in iteration {iteration}: {report.record}. Check any sigma or thresholds given."
            )
        record, converged = {"iteration": iteration} | report.record, report.converged
        if self.validate:
            factors = self.solver.factors(self.problem, state)
            errors = self.validate(factors)
            record |= {f"validation_{name}": errors[name] for name in ("rmse", "log_loss")}
            loss = errors[self.problem.likelihood.criterion]
            if best is None or loss < best.loss or not report.usable:
                best = Best(iteration, loss, factors)
            elif iteration - best.iteration >= self.solver.patience:
                converged = "the validation loss stopped improving"
        return Progress(state, [*history, record | {"seconds": time.monotonic() - self.started}], converged, best)

    def _follow_workers(self) -> None:
        """On a cluster, cut the lineage now and then, and use workers that have joined."""
        problem, state, moved = self.problem, self.progress.state, False
        if self.roster and time.monotonic() > self.polled + 1:
            roster, self.polled = problem.runner.roster(), time.monotonic()
            moved, self.roster = not set(roster) <= set(self.roster), roster
        if moved:
            slots = task_count(problem.data, problem.runner)
            problem = replace(
                problem, bounds=problem.data.bounds(slots) if slots > len(problem.bounds) else problem.bounds
            )
        if moved or (self.roster and len(self.progress.history) % LINEAGE == 0):
            fields = (problem.spread(x.joined()) if isinstance(x, Blocks) else x for x in state)
            self.problem, self.progress = problem, self.progress._replace(state=type(state)(*fields))

    def _outcome(self, stopped: bool) -> Outcome:
        state, history, converged, best = self.progress
        self.problem.forget()  # The model needs the room.
        factors = best.factors if best else self.solver.factors(self.problem, state)
        if not all(math.isfinite(side.means.sum(dtype=float)) for side in (factors.rows, factors.columns)):
            raise FitError("The fit broke down: its factors are not finite. Check any sigma or thresholds given.")
        if stored := self.problem.data.stored:
            groups.require_current(stored.url, stored.generation)
        reason = converged or ("stopped by the callback" if stopped else f"reached max_iter={self.max_iter}")
        if best and best.iteration < len(history):
            reason += f"; iteration {best.iteration} of {len(history)} validated best"
            history = history[: best.iteration]
        return Outcome(factors, history, bool(converged), reason)

    def _save(self) -> bool:
        assert self.checkpoint
        try:
            self.checkpoint.save(self.solver, self.problem, self.progress, self.settings())
        except OSError as error:  # A full disk is no reason to throw the fit away.
            warnings.warn(f"The checkpoint could not be saved: {redact(str(error))}", stacklevel=1)
            self.checkpoint.due = time.monotonic() + self.checkpoint.every
            return False
        return True

    @contextmanager
    def _saving_if_interrupted(self) -> Iterator[Callable[[], None]]:
        """Give a call that raises any interrupt so far. States are immutable, so the last whole one is intact."""
        if self.checkpoint is None:
            yield lambda: None
            return
        with deferred_interrupts() as raise_any:
            try:
                yield raise_any
            except (KeyboardInterrupt, SystemExit):
                if self._save():
                    say(
                        f"Saved a checkpoint after iteration {len(self.progress.history)}. Run again to resume.",
                        self.show,
                    )
                raise
