"""Fits that run on a cluster and outlive the process that submitted them."""

import socket
import time
import uuid
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import urlsplit

lazy import distributed

from qmc_dask.errors import InputError, StorageError
from qmc_dask.ingestion import readers
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import Location
lazy from qmc_dask.parallel.choice import choose_runner
lazy from qmc_dask.parallel.clusters import connect
lazy from qmc_dask.parallel.preflight import check_cluster, check_workers_write
lazy from qmc_dask.parallel.remote import ClusterRunner

from .folder import ACTIVE, LEASE, VERSION, Folder
lazy from . import settings
lazy from .driver import drive


def submit(
    data: Any,
    model: Location,
    *,
    job: Location,
    scheduler: str | None = None,
    client: Any = None,
    force: bool = False,
    forget: bool = False,
    checkpoint_every: float = 60.0,
    **options: Any,
) -> dict[str, Any]:
    """Start a fit on a cluster, or resume one, and return its `status`.

    Parameters
    ----------
    data
        A store, or raw files, which the job first ingests into its folder.
    model
        Where the model is to be saved. With `force`, an older model there is replaced.
    job
        The folder for the job's settings, state, log and checkpoints. Workers must reach all three paths.
    scheduler, client
        An address or scheduler file, or a client. By default the active client.
    forget
        As for `fit`. Like `force`, it may change when a job is submitted again.
    checkpoint_every
        Seconds between checkpoints.
    **options
        Those of `fit` and `ingest`.
    """
    if scheduler and client is not None:
        raise InputError("Give scheduler= or client=, not both.")
    folder, wanted = Folder(settings.place(job, "job folder")), settings.describe(data, model, options)
    inputs = readers.places([data, options.get("validation")])
    locations.check_apart([model, f"{folder.url}/job.json", f"{folder.url}/attempts"], inputs)
    stores = [groups.Stored.open(url, "store").folder for url in wanted["data"] if groups.is_stored(url)]
    if _is_resumed(folder, wanted) and status(job)["state"] == "done" and locations.names_in(wanted["model"]):
        return status(job)
    with ExitStack() as stack:
        runner = choose_runner(client=stack.enter_context(connect(scheduler)) if scheduler else client)
        if not isinstance(runner, ClusterRunner):
            raise InputError("A job needs a cluster: give scheduler= or client=.")
        check_cluster(runner, *(f"{store}/zarr.json" for store in stores))
        if folder.read("job.json") is None:
            groups.check_target(model, "model", force)
            folder.create("job.json", wanted | {"version": VERSION, "id": uuid.uuid4().hex, "slots": runner.slots()})
            _is_resumed(folder, wanted)  # Another submitter may have been first.
        check_cluster(runner, f"{folder.url}/job.json")
        check_workers_write(runner, f"{folder.url}/probe")

        def is_known(key: str) -> bool:
            return bool(runner.watch.wait(partial(runner.client.run_on_scheduler, _is_known, key)))

        earlier = folder.read("submission.json")
        going = earlier and status(job)["state"] in ACTIVE and not folder.is_cancelled(earlier["key"])
        if going and is_known(earlier["key"]):
            return status(job)
        key, address = f"job-{uuid.uuid4().hex}", runner.client.scheduler.address
        terms = {"force": force, "forget": forget, "checkpoint_every": checkpoint_every}
        folder.write("submission.json", {"key": key, "time": time.time(), "scheduler": address} | terms)
        future = runner.client.submit(drive, folder.url, key, key=key)
        distributed.fire_and_forget(future)
        deadline = time.monotonic() + LEASE
        while not (future.done() or is_known(key)) and time.monotonic() < deadline:
            time.sleep(0.02)
    return status(job)


def status(job: Location, wait: bool = False, timeout: float | None = None) -> dict[str, Any]:
    """A job's state (queued, running, done, failed, cancelled or lost) and progress, from its folder.

    A job that has stayed queued is lost if nothing listens at its scheduler's address.
    With `wait`, return when it is no longer queued or running, or after `timeout` seconds.
    """
    if timeout is not None and not wait:
        raise InputError("--timeout limits --wait. Give that too.")
    folder, deadline = Folder.open(job), time.monotonic() + (float("inf") if timeout is None else timeout)
    setbacks, excused_until = Setbacks(), 0.0
    while True:
        report = setbacks.outlast(folder.status) if wait else folder.status()
        if setbacks.outage_began is not None:  # The driver could not write either, so it is given time to.
            excused_until = time.monotonic() + LEASE
            setbacks.clear()
        if (
            report["state"] == "queued"
            and time.time() - report["updated"] > LEASE
            and not _listens(report["scheduler"])
        ):
            report["state"] = "lost"
        is_active = report["state"] in ACTIVE or (report["state"] == "lost" and time.monotonic() < excused_until)
        if not wait or not is_active or time.monotonic() > deadline:
            return report
        time.sleep(0.25)


def cancel(job: Location) -> dict[str, Any]:
    """Ask a job to stop after its current iteration and leave a checkpoint. Submitting it again resumes it."""
    folder = Folder.open(job)
    if submission := folder.read("submission.json"):
        folder.write("cancel.json", {"key": submission["key"]})
    return status(job)


def _is_resumed(folder: Folder, wanted: dict[str, Any]) -> bool:
    shown = redact(folder.url)
    if "job.json" not in (names := locations.names_in(folder.url)):
        if locations.kind_of(folder.url) in ("file", "other") or not all(name.endswith(".partial") for name in names):
            raise StorageError(f"{shown} exists and is not a job folder.")
        return False
    recorded = Folder.open(folder.url).read("job.json")
    if changed := [name for name, value in wanted.items() if recorded.get(name, value) != value]:
        raise InputError(
            f"{shown} holds a job with different {' and '.join(changed)}. "
            "Repeat them to resume it, or choose another folder."
        )
    return True


def _is_known(key: str, dask_scheduler: Any) -> bool:
    return key in dask_scheduler.tasks and dask_scheduler.tasks[key].state not in ("memory", "erred", "released")


def _listens(address: str | None) -> bool:
    """Whether the scheduler that a job is queued on is still there."""
    place = urlsplit(address or "")
    try:
        with socket.create_connection((place.hostname, place.port), timeout=5):
            return True
    except OSError, TypeError, ValueError:
        return False
