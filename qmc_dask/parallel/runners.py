"""Where tasks run: on this machine's threads, or on a cluster."""

import os
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from threadpoolctl import ThreadpoolController

from qmc_dask.errors import FitError, InputError

from . import memory

R = TypeVar("R")


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread, since Dask supplies the threads."""
    return _blas().limit(limits=1)


class Runner:
    """Runs tasks on this machine's threads. A result's handle is the result itself."""

    pulse: Callable[[], None] | None = None  # Called before each result of `each`, which it can end by raising.

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        self.threads = threads or _cores()

    def slots(self) -> int:
        """How many tasks can run at once."""
        return self.threads

    def memory(self) -> int:
        """The bytes that tasks may use in all."""
        return memory.available()

    def is_local(self) -> bool:
        """Whether tasks see this machine's files."""
        return True

    def describe_memory(self, limit: int | None) -> str:
        return (
            f"the limit is {limit / 1e6:,.0f} MB" if limit else f"this machine has {self.memory() / 1e6:,.0f} MB free"
        )

    def submit(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        if self.threads == 1 or len(keys) == 1:
            return list(dask.get(graph, keys))
        return list(dask.threaded.get(graph, keys, pool=_pool(self.threads, os.getpid())))

    def place(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """Start one call on each slot."""
        name = fresh_name("load")
        graph = {(name, i): Task((name, i), call) for i, call in enumerate(calls)}
        return self.submit(graph, list(graph))

    def fetch(self, handles: list[Any]) -> list[Any]:
        return handles

    def refer(self, handle: Any) -> Any:
        """A handle as the argument of a task."""
        return DataNode(None, handle)

    def each(self, function: Callable[..., R], jobs: Iterable[tuple[Any, ...]]) -> Iterator[R]:
        """``function(*job)`` for every job, in order. Jobs are taken only a little ahead of the tasks."""
        slots, jobs = self.slots(), iter(jobs)
        first, running = list(islice(jobs, 2)), deque[Any]()
        if len(first) == 1 and type(self) is Runner:  # A lone job is spared the trip to a thread.
            yield function(*_computed(first[0]))
            return
        jobs = chain(first, jobs)
        try:
            running.extend(self._start(function, job) for job in islice(jobs, slots + 1))
            while running:
                if self.pulse:
                    self.pulse()
                result = self._finish(running.popleft())
                running.extend(self._start(function, job) for job in islice(jobs, 1))
                yield result
        finally:
            self._abandon(running)

    def roster(self) -> list[str]:
        """Who the workers are. When that changes, blocks are worth placing anew."""
        return []

    def _start(self, function: Callable[..., Any], job: tuple[Any, ...]) -> Any:
        return _pool(self.threads, os.getpid()).submit(function, *_computed(job))

    def _finish(self, future: Any) -> Any:
        return future.result()

    def _abandon(self, futures: Iterable[Any]) -> None:
        """After a failure, let running tasks end, so that none writes into a draft that has been removed."""
        wait([future for future in futures if not future.cancel()])


class ClusterRunner(Runner):
    """Runs tasks through a `distributed.Client`. A result's handle is its future."""

    def __init__(self, client: Any, least_slots: int = 0) -> None:
        super().__init__()
        self.client, self.least_slots = client, least_slots
        self.patience = float(dask.config.get("qmc-dask.worker-timeout", 120))

    def workers(self) -> dict[str, Any]:
        """The scheduler's workers, as soon as there is one."""
        deadline, warned = time.monotonic() + self.patience, False
        while not (workers := self.client.sync(self.client.scheduler.identity, n_workers=-1)["workers"]):
            if time.monotonic() > deadline:
                raise FitError(
                    f"The scheduler has had no workers for {self.patience:g} s. Start some with `dask worker`, "
                    "or wait longer by setting DASK_QMC_DASK__WORKER_TIMEOUT."
                )
            if not warned:
                print(f"Waiting up to {self.patience:g} s for a worker to join.", file=sys.stderr)
            warned = True
            time.sleep(0.2)
        return dict(sorted(workers.items()))

    def slots(self) -> int:
        return max(self.least_slots, sum(worker["nthreads"] for worker in self.workers().values()))

    def memory(self) -> int:
        # A worker starts to spill at 60% of its limit, and pauses at 80%.
        return int(sum(0.6 * (worker["memory_limit"] or 2**50) for worker in self.workers().values()))

    def is_local(self) -> bool:
        return type(self.client.cluster).__name__ == "LocalCluster"

    def describe_memory(self, limit: int | None) -> str:
        if limit and limit < self.memory():
            return super().describe_memory(limit)
        address, smallest = min(self.workers().items(), key=lambda item: item[1]["memory_limit"])
        return (
            f"the workers can use {self.memory() / 1e6:,.0f} MB, which is 60% of their limits "
            f"({address} has {smallest['memory_limit'] / 1e6:,.0f} MB)"
        )

    def submit(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        with warnings.catch_warnings():
            # Scattered data would be lost with its worker. Data in the graph is replayed.
            warnings.filterwarnings("ignore", "Sending large graph")
            return list(self.client.get(graph, keys, sync=False))

    def place(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        homes = [address for address, worker in self.workers().items() for _ in range(worker["nthreads"])]
        name = fresh_name("load")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return [
                self.client.submit(
                    _on_worker, call, key=(name, i), workers=homes[i % len(homes)], allow_other_workers=True
                )
                for i, call in enumerate(calls)
            ]

    def fetch(self, handles: list[Any]) -> list[Any]:
        import distributed

        while True:
            try:
                for future in handles:
                    if not future.done():
                        future.exception(timeout=2)
                return list(self.client.gather(handles))
            except TimeoutError:
                self.workers()
            except distributed.KilledWorker as error:
                raise FitError(
                    f"Workers keep dying on one task, most recently {error.last_worker.address}. The usual "
                    "cause is memory: give them more, lower the rank, or set a lower memory_limit."
                ) from error

    def refer(self, handle: Any) -> Any:
        return TaskRef(handle.key)

    def roster(self) -> list[str]:
        return list(self.workers())

    def _start(self, function: Callable[..., Any], job: tuple[Any, ...]) -> Any:
        given, key = [self.client.compute(x) if isinstance(x, Delayed) else x for x in job], fresh_name(function)
        arguments = (
            self.refer(y) if isinstance(x, Delayed) else DataNode(None, x) for x, y in zip(job, given, strict=True)
        )
        return self.submit({key: Task(key, function, *arguments)}, [key])

    def _finish(self, future: Any) -> Any:
        return self.fetch(future)[0]

    def _abandon(self, futures: Iterable[Any]) -> None:
        for (future,) in futures:
            with suppress(Exception):  # The failure that brought us here is the one to report.
                future.exception(timeout=10)


def choose_runner(threads: int | None = None, client: Any = None) -> Runner:
    """The given client; else threads, if a number is given; else the active client; else all cores."""
    if isinstance(client, Runner):
        return client
    if client is not None and threads is not None:
        raise InputError("Give threads or a cluster, not both.")
    if client is None and threads is None and "distributed" in sys.modules:
        try:
            client = sys.modules["distributed"].Client.current()
        except ValueError:
            client = None
    return Runner(threads) if client is None else ClusterRunner(client)


def _computed(job: tuple[Any, ...]) -> list[Any]:
    return [x.compute() if isinstance(x, Delayed) else x for x in job]


def _on_worker(call: Callable[[], R]) -> R:
    serial_blas()  # Left in force: an exported OPENBLAS_NUM_THREADS overrides the nanny's own limit.
    return call()


def fresh_name(what: Any) -> str:
    """A key that is never reused, so that Dask cannot answer with a result from before a re-ingest."""
    return f"{getattr(what, '__name__', 'task' if callable(what) else what).strip('_')}-{uuid.uuid4().hex}"


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="qmc-dask")


@cache
def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)
