"""Waiting on a cluster. Whatever holds it up is named, and is borne only for so long."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError, Future, wait
from typing import Any

lazy import distributed

from qmc_dask.display import say
from qmc_dask.errors import FitError, SchedulerLost, WorkLost

from .patience import LONGER, patience

TICK = 0.5  # Seconds between looks at the cluster during a wait.
SILENCE = 8.0  # Seconds without a heartbeat that are worth a message. On a large cluster they come every five.


class Watch:
    def __init__(self, client: Any, on_trouble: Callable[[str], None]) -> None:
        self.client, self.on_trouble, self.patience = client, on_trouble, patience()
        self.address = client.scheduler.address if client.scheduler else "of this client"
        self.given_up: dict[str, float] = {}  # Silent workers, with the time of their last heartbeat.
        self._said: set[str] = set()

    def present(self) -> dict[str, Any]:
        """The workers that there are, by address."""
        if self.client.status != "running":
            raise self._scheduler_lost()
        asking = _in_background(lambda: self.client.sync(self.client.scheduler.identity, n_workers=-1))
        began = time.monotonic()
        while not wait([asking], TICK).done:
            if self.client.status != "running" or time.monotonic() > began + self.patience:
                raise self._scheduler_lost()
            if time.monotonic() > began + SILENCE:
                self.complain(f"The scheduler {self.address} does not answer.")
        if asking.exception():
            raise self._scheduler_lost() from asking.exception()
        workers = sorted(asking.result()["workers"].items())
        return {address: worker for address, worker in workers if worker["last_seen"] != self.given_up.get(address)}

    def workers(self) -> dict[str, Any]:
        """The same, as soon as there is one."""
        began, pending = time.monotonic(), None
        while not (workers := self.present()):
            if time.monotonic() > began + self.patience:
                raise FitError(
                    f"The scheduler has had no workers for {self.patience:g} s. Start some with `dask worker`. {LONGER}"
                )
            pending = pending or self.client.submit(int, pure=False)  # An adaptive cluster grows only for a task.
            self.complain("No worker has joined.")
            time.sleep(TICK / 2)
        return workers

    def wait(self, call: Callable[[], Any], homes: Collection[str] = (), needs_all: bool = False) -> Any:
        """Make a call that blocks, or await a coroutine function, for work that is pinned to these homes."""
        calling, troubles = self._start(call), dict[tuple[str, Any], float]()
        try:
            while not wait([calling], TICK).done:
                workers = self.workers()
                troubles = self._check_health(workers, troubles)
                # Dask never reschedules a pinned task if, when it lost its worker, no other could take it.
                if (gone := set(homes) - set(workers)) and (needs_all or self._has_stranded_tasks(gone)):
                    raise WorkLost(f"The worker {min(gone)} has gone.")
        finally:
            calling.cancel()
        try:
            return calling.result()
        except distributed.KilledWorker as error:
            raise FitError(
                f"Workers keep dying on one task, most recently {error.last_worker.address}. The usual "
                "cause is memory: give them more, lower the rank, or set a lower memory_limit."
            ) from error
        except (CancelledError, distributed.comm.CommClosedError) as error:
            self.present()
            raise WorkLost("A worker has gone with data that it was handed.") from error

    def complain(self, trouble: str) -> None:
        if trouble not in self._said:
            self._said.add(trouble)
            say(f"{trouble} Waiting up to {self.patience:g} s.", True)
        self.on_trouble(trouble)

    def _start(self, call: Callable[[], Any]) -> Future[Any]:
        if not inspect.iscoroutinefunction(call):
            return _in_background(call)
        if self.client.status != "running":
            raise self._scheduler_lost()
        return asyncio.run_coroutine_threadsafe(call(), self.client.loop.asyncio_loop)

    def _check_health(self, workers: dict[str, Any], before: dict[Any, float]) -> dict[Any, float]:
        """Each worker is paused, or else has its last heartbeat. Returns since when that has been so."""
        now, since = time.monotonic(), {}
        for address, worker in workers.items():
            is_paused = worker["status"] == "paused"
            sign = address, "paused" if is_paused else worker["last_seen"]
            since[sign] = before.get(sign, now)
            trouble = f"The worker {address} {'has paused for want of memory' if is_paused else 'does not answer'}."
            if now - since[sign] > self.patience:
                if is_paused:
                    raise FitError(f"{trouble} Give the workers more, lower the rank, or set a lower memory_limit.")
                self.given_up[address] = worker["last_seen"]
                raise WorkLost(trouble)
            if now - since[sign] > min(SILENCE, self.patience / 2):
                self.complain(trouble)
        return since

    def _has_stranded_tasks(self, gone: set[str]) -> bool:
        asking = _in_background(lambda: self.client.run_on_scheduler(_is_any_stranded, gone))
        return bool(wait([asking], SILENCE).done and not asking.exception() and asking.result())

    def _scheduler_lost(self) -> SchedulerLost:
        return SchedulerLost(f"The scheduler {self.address} has gone.")


def _is_any_stranded(gone: set[str], dask_scheduler: Any) -> bool:
    return any(gone & (task.worker_restrictions or set()) for task in dask_scheduler.unrunnable)


def _in_background[R](call: Callable[[], R]) -> Future[R]:
    """In a thread that can be left behind, and that does not keep the program from ending."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # Dask passes on asyncio's cancellation, which is no Exception.
            future.set_exception(error if isinstance(error, Exception) else CancelledError())

    threading.Thread(target=run, daemon=True).start()
    return future
