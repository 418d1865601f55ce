"""The task that runs a job on the cluster. If its worker dies or is evicted, Dask runs it again, and it resumes."""

import os
import platform
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import Any

import distributed

from qmc_dask.data.observations import Observations
from qmc_dask.display import brief
from qmc_dask.errors import FitError, QMCError, SchedulerLost, StorageOutage
from qmc_dask.fitting import fit, share_options
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.pipeline import ingest
from qmc_dask.model.delivery import Destination
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.parallel.remote import ClusterRunner
from qmc_dask.solvers.checkpoints import Checkpoint
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import is_location

from . import settings
from .folder import EVICTED, HEARTBEAT, Folder

MOST_DEATHS = 6


class Stopped(Exception):
    """The job was cancelled, or a newer driver has taken it over."""


def drive(url: str, key: str) -> None:
    def begin() -> Attempt | None:
        folder = Folder.open(url)
        is_wanted = folder.read("submission.json")["key"] == key and folder.status()["state"] != "done"
        return Attempt(folder, key) if is_wanted else None

    if attempt := Setbacks().outlast(begin):
        attempt.run(distributed.get_client())


class Attempt:
    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key, self.name = folder, key, folder.claim()
        self.job, self.submission = folder.read("job.json"), folder.read("submission.json")
        self.report: dict[str, Any] = {
            "state": "running",
            "stage": "starting",
            "attempt": int(self.name.rpartition("/")[2]),
            "key": key,
        }
        self.report |= {"host": platform.node(), "pid": os.getpid()}
        self.stopping = ""  # The state to end in, once there is a reason to.
        self.lines: list[str] = []
        self.written, self.checked, self.finished = 0, 0.0, threading.Event()

    def run(self, client: Any) -> None:
        runner = ClusterRunner(client, self.job["slots"])
        runner.on_trouble = self._on_trouble
        self.setbacks = Setbacks(self._on_trouble)
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            self.setbacks.outlast(lambda: self._work(runner))
            ending = {"state": "done"}
        except Stopped:
            ending = {"state": self.stopping}
        except Exception as error:  # Dask would keep no trace of it.
            ending = {"stage": EVICTED} if _is_leaving(runner.own_worker) else self._failure(error)
        finally:
            self.finished.set()
            heart.join()
        self._log(ending.get("state", EVICTED))
        self.report = {name: value for name, value in self.report.items() if name != "waiting"} | ending
        Setbacks().outlast(self._write)
        if "state" not in ending:
            raise distributed.Reschedule

    def _failure(self, error: Exception) -> dict[str, str]:
        self._log(traceback.format_exc())
        message = str(error) if isinstance(error, QMCError) else f"{type(error).__name__}: {error}"
        return {"state": "lost" if isinstance(error, SchedulerLost) else "failed", "error": redact(message)}

    def _work(self, runner: ClusterRunner) -> None:
        target, (reading, fitting) = self.job["model"], settings.decode(self.job["options"])
        runner.watch.wait(partial(runner.client.run_on_scheduler, _forgive, self.key))
        if self.folder.fruitless_deaths(self.key) >= MOST_DEATHS:
            raise FitError(
                f"The job's driver has died {MOST_DEATHS} times with nothing saved in between. The usual cause is "
                "memory: give the workers more, and submit it again."
            )
        if not self._is_published():
            held_out = fitting.get("validation")
            for_data, for_validation = share_options(reading, self.job["data"], held_out)
            data = self._data(runner, for_data)
            if is_location(held_out) and not readers.is_stored(held_out):
                fitting["validation"] = ingest(held_out, None, **for_validation | {"as_is": True})
            self._pulse("fitting")
            checkpoint = Checkpoint(
                self._own("checkpoint.zarr"),
                self.submission["checkpoint_every"],
                False,
                self.folder.newest("checkpoint.zarr"),
            )
            fit(
                data,
                client=runner,
                forget=self.submission.get("forget", False),
                path=Destination(target, self.submission["force"], {"job": self.job["id"]}),
                checkpoint=checkpoint,
                callback=self._iterated,
                pulse=self._pulse,
                progress=False,
                **fitting,
            )
        for attempt in self.folder.attempts():
            locations.remove(f"{self.folder.url}/{attempt}/checkpoint.zarr")

    def _data(self, runner: ClusterRunner, reading: dict[str, Any]) -> Observations:
        sources = self.job["data"]
        if len(sources) == 1 and readers.is_stored(sources[0]) and not reading:
            return Observations.open(sources[0])
        if ingested := self.folder.newest("data.zarr"):
            return Observations.open(ingested)
        self._pulse("ingesting")
        for attempt in self.folder.attempts()[1:]:
            for name in locations.names_in(f"{self.folder.url}/{attempt}"):
                if name.startswith("data.zarr"):  # Unfinished, or it would have been used.
                    locations.remove(f"{self.folder.url}/{attempt}/{name}")
        runner.pulse = lambda: self._pulse("ingesting")
        data = ingest(sources, self._own("data.zarr"), client=runner, progress=False, **reading)
        runner.pulse = None
        self._log(brief(data.summary()))
        return data

    def _is_published(self) -> bool:
        """Whether an earlier attempt saved the model, and died before it could say so."""
        target = self.job["model"]
        settings = groups.Stored.open(target, "model").meta["settings"] if groups.is_published(target) else {}
        if settings.get("job") == self.job["id"]:
            return True
        groups.check_writable(target, "model", self.submission["force"])
        return False

    def _own(self, name: str) -> str:
        return f"{self.folder.url}/{self.name}/{name}"

    def _must_stop(self) -> bool:
        """During an outage it cannot be told, and the work goes on."""
        with suppress(StorageOutage):
            if self.folder.is_cancelled(self.key):
                self.stopping = "cancelled"
            elif self.folder.attempts()[:1] != [self.name]:
                self.stopping = "lost"
        return bool(self.stopping)

    def _iterated(self, record: dict[str, Any]) -> bool:
        self.report = {name: value for name, value in self.report.items() if name != "waiting"}
        self.report |= {"stage": "fitting", "iteration": record["iteration"], "loss": record["loss"]}
        self._log(brief(record))
        self.setbacks.clear()
        return self._must_stop()

    def _pulse(self, stage: str) -> None:
        is_new = self.report["stage"] != stage
        if is_new and not self.stopping:
            self.report["stage"] = stage
            self._log(stage)
        if is_new or time.monotonic() > self.checked + 0.2:
            self.checked = time.monotonic()
            if self._must_stop():
                raise Stopped

    def _on_trouble(self, trouble: str) -> None:
        if self.report.get("waiting") != trouble:
            self.report = self.report | {"waiting": redact(trouble)}
            self._log(trouble)
        if self._must_stop():
            raise Stopped

    def _log(self, text: str) -> None:
        self.lines.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {redact(text)}\n")

    def _beat(self) -> None:
        while not self.finished.is_set():
            with suppress(OSError):  # One missed beat is no reason to stop.
                self._write()
            self.finished.wait(HEARTBEAT)

    def _write(self) -> None:
        if (count := len(self.lines)) > self.written:
            locations.write_bytes(self._own("log.txt"), "".join(self.lines[:count]).encode())
            self.written = count
        self.folder.write(f"{self.name}/status.json", self.report | {"updated": time.time()})


def _is_leaving(worker: Any) -> bool:
    return worker.status.name.startswith("clos")


def _forgive(key: str, dask_scheduler: Any) -> None:
    """Dask silently gives a task up once four workers have gone under it, whatever it had gained and why they went."""
    dask_scheduler.tasks[key].suspicious = 0
