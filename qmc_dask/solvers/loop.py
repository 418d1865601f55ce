"""The one loop: stopping, progress, history, validation, checkpoints and changes of workers, for every solver."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from qmc_dask.display import progress_bar, say
from qmc_dask.errors import FitError, InputError, SchedulerLost
from qmc_dask.factors import Factors
from qmc_dask.parallel import memory
from qmc_dask.parallel.layouts import Bounds
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.store import manifests
from qmc_dask.store.credentials import redact

from . import checkpoints
from .anchors import Anchors
from .assessment import against_biases
from .base import Solver
from .checkpoints import Best, Checkpoint, Identity, Progress
from .interrupts import deferred_interrupts
from .planning import Planner
from .preparation import Prepared
from .problem import Problem

POLL = 1.0  # Seconds between looks for workers that have come or gone.
_NOT_BEGUN = Progress(None, [])


class Outcome(NamedTuple):
    factors: Factors  # In blocks.
    history: list[dict[str, Any]]
    converged: bool
    stop_reason: str
    diagnostics: dict[str, Any]


@dataclass
class Loop:
    solver: Solver
    problem: Problem
    planner: Planner
    max_iter: int
    identity: Identity
    prepared: Prepared  # Which made the problem's data.
    validate: Callable[[Problem, Factors], dict[str, float]] | None = None
    assesses: bool = True  # Whether the result is compared with biases alone.
    checkpoint: Checkpoint | None = None
    callback: Callable[[dict[str, Any]], Any] | None = None
    on_draw: Callable[[int, Callable[[], Factors]], None] | None = None  # With each iteration's number.
    show: bool | None = None

    progress: Progress = field(default=_NOT_BEGUN, init=False)
    anchors: Anchors = field(init=False)
    setbacks: Setbacks = field(init=False)
    bar: Any = field(init=False)
    reported: int = field(init=False)  # The iterations that the user has been told of.
    stop_at: float = field(default=math.inf, init=False)  # Where the callback has asked to stop.
    slots: int = field(init=False)  # That the runner had when the blocks were laid out.
    started: float = field(init=False)
    polled: float = field(init=False)

    def run[R](self, deliver: Callable[[Problem, Outcome], R]) -> R:
        """Fit, and have the outcome taken from the tasks. After a setback, both go on from what was last saved."""
        runner = self.problem.runner
        self.anchors = Anchors(self.checkpoint, self.solver, self.identity, runner.is_cluster)
        self.setbacks, self.reported = Setbacks(runner.on_trouble), self.anchors.iteration
        self.started = self.polled = time.monotonic()
        if latest := self.anchors.latest:
            if self.reported > self.max_iter:
                raise InputError(f"The checkpoint is at iteration {self.reported}, past max_iter={self.max_iter}.")
            say(f"Resuming after iteration {self.reported}.", self.show)
            self.started -= latest.meta["history"][-1]["seconds"] if self.reported else 0
        self.bar = progress_bar(self.solver.name, " iterations", self.show, initial=self.reported)
        try:
            with self.bar, closing(self.anchors):
                return self.setbacks.outlast(lambda: self._attempt(deliver))
        except SchedulerLost as error:
            raise SchedulerLost(f"{error} {self._where_to_resume()}".strip()) from None

    def _attempt[R](self, deliver: Callable[[Problem, Outcome], R]) -> R:
        if self.problem.runner.is_cluster or self.progress is _NOT_BEGUN:  # Threads lose nothing in a setback.
            self._begin()
        with self._saving_if_interrupted() as raise_any_interrupt:
            while not self.progress.stop and len(self.progress.history) < min(self.max_iter, self.stop_at):
                self.progress = self._iterate()
                self._save_if_due()
                self._report()
                raise_any_interrupt()
                if self.problem.plan.streamed:  # Memory is short.
                    memory.release()
            if self.checkpoint and (self.checkpoint.final or self.stop_at < math.inf):
                self._save_and_read_back()
        return deliver(self.problem, self._outcome())

    def _begin(self) -> None:
        """On the workers that there are now, and with the slots of any checkpoint, which then gives the same bits."""
        self.progress = _NOT_BEGUN  # The next state needs its room.
        latest = self.anchors.latest
        self._lay_out(latest.meta["bounds"] if latest else self.problem.plan.bounds)
        if latest:
            self.progress = checkpoints.restore(latest, self.solver, self.problem)
        else:
            self.progress = Progress(self.solver.start(self.problem), [])

    def _lay_out(self, bounds: Bounds | None) -> None:
        runner, plan = self.problem.runner, self.problem.plan
        if runner.is_cluster or bounds != plan.bounds:
            plan = self.planner.plan(runner, bounds)
        self.problem, self.slots = replace(self.problem, plan=plan), runner.slots()

    def _iterate(self) -> Progress:
        history, best = self.progress.history, self.progress.best
        iteration = len(history) + 1
        state, report = self.solver.step(self.problem, self.progress.state, iteration)
        if not all(map(math.isfinite, report.record.values())):
            raise FitError(
                f"The fit broke down in iteration {iteration}: {report.record}. Check any sigma or thresholds given."
            )
        record = {"iteration": iteration} | report.record
        if self.validate:
            factors = self.solver.factors(self.problem, state)
            errors = self.validate(self.problem, self.prepared.restored(factors))
            record |= {f"validation_{name}": errors[name] for name in ("rmse", "log_loss")}
            loss = errors[self.problem.likelihood.criterion]
            if best is None or loss < best.loss or not report.usable:
                best = Best(iteration, loss, factors)
            elif iteration - best.iteration >= self.solver.patience:
                report = report._replace(stop="the validation loss stopped improving", falls_short=False)
        record |= {"seconds": time.monotonic() - self.started}
        return Progress(state, [*history, record], report.stop, report.falls_short, best)

    def _report(self) -> None:
        """An iteration that had to be done again is not reported again."""
        record = self.progress.history[-1]
        if record["iteration"] <= self.reported:
            return
        self.reported = record["iteration"]
        self.setbacks.clear()
        self.bar.set_postfix({name: value for name, value in record.items() if name.endswith("loss")}, refresh=False)
        self.bar.update()
        if self.on_draw:
            self.on_draw(self.reported, self._drawn_factors)
        if self.callback and self.callback(dict(record)) is True:
            self.stop_at = self.reported

    def _drawn_factors(self) -> Factors:
        return self.prepared.restored(self.solver.drawn_factors(self.problem, self.progress.state))

    def _save_if_due(self) -> None:
        workers_changed = False
        if time.monotonic() > self.polled + POLL:
            workers_changed, self.polled = self.problem.runner.has_changed(), time.monotonic()
        if self.anchors.is_due(len(self.progress.history), workers_changed):
            self._save_and_read_back()

    def _save_and_read_back(self) -> None:
        """Only a cluster reads back, on the workers that there are now."""
        runner = self.problem.runner
        if not (self.anchors.save(self.problem, self.progress) and runner.is_cluster):
            return
        if runner.has_changed():
            has_grown = runner.slots() > self.slots and self.planner.slots(runner) > len(self.problem.plan.bounds)
            self._lay_out(None if has_grown else self.problem.plan.bounds)
        assert self.anchors.latest
        self.problem.forget()
        self.progress = checkpoints.restore(self.anchors.latest, self.solver, self.problem)

    def _outcome(self) -> Outcome:
        state, history, stop, falls_short, best = self.progress
        self.problem.forget()  # The model needs the room.
        factors = best.factors if best else self.solver.factors(self.problem, state)
        if stored := self.problem.data.stored:
            manifests.require_current(stored.url, stored.generation)
        is_stopped = self.stop_at < math.inf
        reason = stop or ("stopped by the callback" if is_stopped else f"reached max_iter={self.max_iter}")
        if best and best.iteration < len(history):
            reason += f"; iteration {best.iteration} of {len(history)} validated best"
            history = history[: best.iteration]
        diagnostics = {name: value for name, value in history[-1].items() if name == self.solver.diagnostic}
        if self.assesses:
            found = against_biases(self.problem, factors, self.prepared.magnitudes, self.solver.sample_moments(state))
            diagnostics, factors = diagnostics | found.diagnostics, found.noted_in(factors)
        return Outcome(self.prepared.restored(factors), history, bool(stop) and not falls_short, reason, diagnostics)

    def _where_to_resume(self) -> str:
        if not (self.checkpoint and self.anchors.latest):
            return ""
        return f"{redact(self.anchors.latest.url)} holds iteration {self.anchors.iteration}. Run again to resume."

    @contextmanager
    def _saving_if_interrupted(self) -> Iterator[Callable[[], None]]:
        """Give a call that raises any interrupt so far. States are immutable, so the last whole one is intact.

        If the cluster is held up, the interrupt is raised at once, and the last checkpoint has to do.
        """
        if self.checkpoint is None:
            yield lambda: None
            return
        runner, usual, troubled_at = self.problem.runner, self.problem.runner.on_trouble, -math.inf

        def on_trouble(trouble: str) -> None:
            nonlocal troubled_at
            troubled_at = time.monotonic()
            raise_any()
            if usual:
                usual(trouble)

        with deferred_interrupts() as raise_any:
            runner.on_trouble = on_trouble
            try:
                yield raise_any
            except KeyboardInterrupt, SystemExit:
                is_saved = False
                with suppress(FitError):  # The workers may have had the same signal.
                    is_saved = time.monotonic() > troubled_at + POLL and self.anchors.save(self.problem, self.progress)
                if is_saved:
                    say(f"Saved a checkpoint after iteration {self.anchors.iteration}. Run again to resume.", self.show)
                elif where := self._where_to_resume():
                    say(where, self.show)
                raise
            finally:
                runner.on_trouble = usual
