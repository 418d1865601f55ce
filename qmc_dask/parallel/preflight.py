"""Checks of a cluster before the first round. Each failure names the machine and the remedy."""

import pkgutil
from functools import partial
from typing import cast

from qmc_dask import __version__
from qmc_dask.errors import FitError, StorageError, StorageOutage
from qmc_dask.store import groups
from qmc_dask.store.credentials import redact
from qmc_dask.store.manifests import owner_of

from .runners import Runner
lazy from .remote import ClusterRunner, obstacle


def check_cluster(runner: Runner, *files: str) -> None:
    """Our package on the scheduler and on every worker, and these small files in view of every worker."""
    if not runner.is_cluster:
        return
    cluster, question = cast("ClusterRunner", runner), "qmc_dask:__version__"
    # Only the standard library can be called safely on a machine that may lack our package.
    answers = {f"The worker {address}": x for address, x in cluster.on_workers(pkgutil.resolve_name, question).items()}
    scheduler = f"The scheduler {cluster.watch.address}"
    try:
        answers[scheduler] = cluster.watch.wait(
            partial(cluster.client.run_on_scheduler, pkgutil.resolve_name, question)
        )
    except ImportError as error:
        answers[scheduler] = error
    for machine, answer in answers.items():
        if answer != __version__ and not isinstance(answer, OSError):  # A worker that has just died is no obstacle.
            found = f"has qmc_dask {answer}" if isinstance(answer, str) else f"cannot import qmc_dask ({answer})"
            raise FitError(f"{machine} {found}. Install qmc_dask {__version__} there, and restart it.")
    for url in files:
        for address, answer in cluster.on_workers(obstacle, url).items():
            if isinstance(answer, StorageOutage):
                raise answer
            if isinstance(answer, str):
                place = redact(owner_of(url.rpartition("/")[0]))
                raise FitError(
                    f"The worker {address} cannot see {place} ({answer}). Put it on storage that every worker "
                    "reaches by the same path or URL, and give the workers any credentials that it needs."
                )


def check_workers_write(runner: ClusterRunner, url: str) -> None:
    """A job's driver may run on any worker, and one that cannot write has no way to say so."""
    for address, answer in runner.on_workers(groups.check_writable, url, "checkpoint", True).items():
        if isinstance(answer, StorageError):
            raise FitError(f"On the worker {address}: {answer}")
