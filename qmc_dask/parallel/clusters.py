"""Starting a local cluster, and connecting to any other."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

lazy import dask
lazy import distributed

from qmc_dask.errors import FitError, InputError
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import accessing

from . import memory

CONNECT_SECONDS = 10
# A local cluster has no dashboard, so what only feeds one would take the workers' cores for nothing.
UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


@contextmanager
def local_cluster(workers: int, threads: int = 1, **options: Any) -> Iterator[Any]:
    """A client of worker processes on this machine. Everything listens on loopback only."""
    if workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}.")
    # Workers inherit deafness to Ctrl-C, so that they are still there when the driver saves its checkpoint.
    in_main = threading.current_thread() is threading.main_thread()
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN) if in_main else None
    start = distributed.LocalCluster  # Imported within the block below, it would lose its own settings at the end.
    try:
        with dask.config.set(UNWATCHED):
            cluster = start(
                n_workers=workers,
                threads_per_worker=threads,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
                **{"memory_limit": memory.available() // workers} | options,
            )
    finally:
        if in_main:
            signal.signal(signal.SIGINT, usual)
    with cluster, distributed.Client(cluster) as client:
        yield client


def connect(
    scheduler: str | None = None,
    scheduler_file: str | None = None,
    tls_ca_file: str | None = None,
    tls_cert: str | None = None,
    tls_key: str | None = None,
) -> Any:
    """A client of a running scheduler. TLS files may also come from Dask's own configuration."""
    if scheduler and scheduler_file:
        raise InputError("Give --scheduler or --scheduler-file, not both.")
    if scheduler and os.path.isfile(scheduler):
        scheduler, scheduler_file = None, scheduler
    files = {"tls_ca_file": tls_ca_file, "tls_client_cert": tls_cert, "tls_client_key": tls_key}
    given = {name: path for name, path in files.items() if path}
    for path in filter(None, [scheduler_file, *given.values()]):
        with accessing(path, "read", InputError), open(path, "rb"):
            pass
    try:
        security = distributed.Security(require_encryption=True, **given) if given else None
        return distributed.Client(
            scheduler, scheduler_file=scheduler_file, security=security, timeout=CONNECT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise FitError(
            f"Cannot connect to the scheduler {redact(scheduler or scheduler_file or '')}: {redact(str(error))}. Check "
            "that it is running. If it uses TLS, give a tls:// address with --tls-ca-file, --tls-cert and --tls-key."
        ) from error


def silence_logs() -> None:
    """For a command, which says in one line that the scheduler has gone. Dask's client would add tracebacks."""
    import_module("distributed")  # That sets its own levels.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
