"""Checks of a cluster before the first round. Each failure names the machine and the remedy."""

import pkgutil
import posixpath

from qmc_dask import __version__
from qmc_dask.errors import FitError, StorageError
from qmc_dask.store import groups, locations
from qmc_dask.store.credentials import redact

from .runners import ClusterRunner


def check_cluster(runner: ClusterRunner, *files: str) -> None:
    """Our package on the scheduler and on every worker, and these JSON files in view of every worker."""
    client, question = runner.client, "qmc_dask:__version__"
    runner.workers()
    # Only the standard library can be called safely on a machine that may lack our package.
    answers = {
        f"The worker {address}": x
        for address, x in client.run(pkgutil.resolve_name, question, on_error="return").items()
    }
    try:
        answers[f"The scheduler {client.scheduler.address}"] = client.run_on_scheduler(pkgutil.resolve_name, question)
    except ImportError as error:
        answers[f"The scheduler {client.scheduler.address}"] = error
    for machine, answer in answers.items():
        if answer != __version__ and not isinstance(answer, OSError):  # A worker that has just died is no obstacle.
            found = f"has qmc_dask {answer}" if isinstance(answer, str) else f"cannot import qmc_dask ({answer})"
            raise FitError(f"{machine} {found}. Install qmc_dask {__version__} there, and restart it.")
    for url in files:
        for address, answer in client.run(_obstacle, url, on_error="return").items():
            if isinstance(answer, str):
                place = redact(groups.owner_of(posixpath.dirname(url)))
                raise FitError(
                    f"The worker {address} cannot see {place} ({answer}). Put it on storage that every worker "
                    "reaches by the same path or URL, and give the workers any credentials that it needs."
                )


def _obstacle(url: str) -> str | None:
    try:
        return "it is not there" if locations.read_bytes(url) is None else None
    except StorageError as error:
        return str(error)


def check_workers_write(runner: ClusterRunner, url: str) -> None:
    """A job's driver may run on any worker, and one that cannot write has no way to say so."""
    for address, answer in runner.client.run(groups.check_writable, url, "checkpoint", True, on_error="return").items():
        if isinstance(answer, StorageError):
            raise FitError(f"On the worker {address}: {answer}")
