"""The task that runs a job on the cluster. If its worker dies, Dask runs it again, and it resumes."""

import os
import platform
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from qmc_dask.data.observations import Observations
from qmc_dask.display import brief
from qmc_dask.errors import QMCError
from qmc_dask.fitting import fit, share_options
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.pipeline import ingest
from qmc_dask.parallel.runners import ClusterRunner
from qmc_dask.solvers.checkpoints import Checkpoint
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import is_location

from . import settings
from .folder import HEARTBEAT, Folder


class Stopped(Exception):
    """The job was cancelled, or a newer driver has taken it over."""


def drive(url: str, key: str) -> None:
    import distributed

    folder = Folder.open(url)
    if folder.read("submission.json")["key"] == key and folder.status()["state"] != "done":
        with distributed.worker_client() as client:
            Attempt(folder, key).run(client)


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
        self.stopping = False
        self.lines: list[str] = []
        self.written, self.checked, self.finished = 0, 0.0, threading.Event()

    def run(self, client: Any) -> None:
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            self._work(ClusterRunner(client, self.job["slots"]))
            ending = {"state": "done"}
        except Stopped:
            ending = {"state": "cancelled" if self.folder.is_cancelled(self.key) else "lost"}
        except Exception as error:  # Dask would keep no trace of it.
            self._log(traceback.format_exc())
            message = str(error) if isinstance(error, QMCError) else f"{type(error).__name__}: {error}"
            ending = {
                "state": "lost" if _is_disconnection(error, client) else "failed",
                "error": redact(message),
            }
        finally:
            self.finished.set()
            heart.join()
        self._log(ending["state"])
        self.report |= ending
        self._write()

    def _work(self, runner: ClusterRunner) -> None:
        target, (reading, fitting) = self.job["model"], settings.decode(self.job["options"])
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
            model = fit(
                data,
                client=runner,
                forget=self.submission.get("forget", False),
                checkpoint=checkpoint,
                callback=self._iterated,
                pulse=self._pulse,
                progress=False,
                **fitting,
            )
            self.checked = 0.0
            self._pulse("saving")
            replace(
                model, description=model.description._replace(settings=model.settings | {"job": self.job["id"]})
            ).save(target, force=self.submission["force"])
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
        self.stopping = self.stopping or self.folder.is_cancelled(self.key) or self.folder.attempts()[0] != self.name
        return self.stopping

    def _iterated(self, record: dict[str, Any]) -> bool:
        self.report |= {"stage": "fitting", "iteration": record["iteration"], "loss": record["loss"]}
        self._log(brief(record))
        return self._must_stop()

    def _pulse(self, stage: str) -> None:
        if self.report["stage"] != stage:
            self.report["stage"] = stage
            self._log(stage)
        if time.monotonic() > self.checked + 0.2:
            self.checked = time.monotonic()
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


def _is_disconnection(error: Exception, client: Any) -> bool:
    """Whether the cluster went away, which is no fault of the job's."""
    from concurrent.futures import CancelledError

    from distributed.comm import CommClosedError

    return client.status != "running" or isinstance(error, CommClosedError | CancelledError)
