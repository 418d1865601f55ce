"""Threads or a cluster."""

import math
import sys
from collections.abc import Callable
from typing import Any

lazy import distributed

from qmc_dask.errors import InputError

from .runners import Runner
lazy from .remote import ClusterRunner, current_worker

ROUND, ROUND_PER_WORKER = 0.04, 0.003  # Seconds that a round on a cluster takes beside its work.
WORTH = 1.1  # A cluster that someone has started is used unless it is slower than threads by more than this factor.


def choose_runner(threads: int | None = None, client: Any = None, work: Callable[[], float] | None = None) -> Runner:
    """The given client or threads. Else any active client, if it pays for rounds of ``work()`` core-seconds."""
    if isinstance(client, Runner):
        return client
    if client is not None and threads is not None:
        raise InputError("Give threads or a cluster, not both.")
    if threads is not None or (client is None and "distributed" not in sys.modules):
        return Runner(threads)
    if client is not None:
        return ClusterRunner(client)
    if current_worker():  # This is someone's task, which has one thread.
        return Runner(1)
    try:
        cluster = ClusterRunner(distributed.Client.current())
    except ValueError:
        return Runner()
    return cluster if work is None or _pays(work(), cluster.watch.present()) else Runner()


def asked_for(client: Any) -> Runner:
    """The given client, or else all cores."""
    return Runner() if client is None else choose_runner(client=client)


def _pays(work: float, workers: dict[str, Any]) -> bool:
    threads = sum(worker["nthreads"] for worker in workers.values()) or math.inf  # An empty cluster may yet grow.
    return (
        work == math.inf or work / threads + ROUND + ROUND_PER_WORKER * len(workers) <= WORTH * work / Runner().threads
    )
