"""What runs tasks. This one uses the threads of this process, and `remote` has the one for a cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from dask.delayed import Delayed
lazy from dask.system import CPU_COUNT

from qmc_dask.errors import InputError

from . import memory
from .layouts import Home


class Request(NamedTuple):
    """A task: ``function(list of the inputs' values, *constants)``."""

    function: Callable[..., Any]
    inputs: Sequence[Any]  # Handles.
    constants: tuple[Any, ...]
    home: str | None  # The worker that should run it.
    label: str  # For the dashboard.


class Runner:
    """A result is known by its handle, which here is the result itself."""

    is_cluster = False
    pulse: Callable[[], None] | None = None  # Called before each result of `each`, which it can end by raising.
    on_trouble: Callable[[str], None] | None = None  # Told again and again what holds a cluster up. It may raise too.

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        self.threads = threads or _cores()

    def homes(self) -> list[Home]:
        return [Home(None, self.threads)]

    def has_changed(self) -> bool:
        """Whether workers have come or gone since the last call of `homes`."""
        return False

    def slots(self) -> int:
        """How many threads to share work among."""
        return self.threads

    def room(self, wanted: float = 0, for_driver: float = 0) -> memory.Room:
        """The memory that tasks have, beside what the driver takes."""
        free = memory.available()
        return memory.Room(free - for_driver, 0, f"this machine has {free / 1e6:,.0f} MB free")

    def is_local(self) -> bool:
        """Whether tasks run on this machine."""
        return True

    def sees(self, folder: str, writing: bool = False) -> bool:
        """Whether tasks can reach this Zarr group."""
        return True

    def share(self, value: Any, copies: float) -> Any:
        """A handle on a value that so many tasks need."""
        return value

    def task(self, request: Request) -> Any:
        """Its handle. It may run at any time up to the next `fetch`."""
        return request.function(request.inputs, *request.constants)

    def fetch(self, handles: Sequence[Any]) -> list[Any]:
        return list(handles)

    def ask(self, requests: Sequence[Request], common: Any) -> list[Any] | None:
        """The results by a quicker way than tasks, if there is one. `common` comes before each one's inputs."""
        return None

    def each[R](self, function: Callable[..., R], jobs: Iterable[tuple[Any, ...]], *common: Any) -> Iterator[R]:
        """``function(*common, *job)`` for every job, in order. Jobs are taken only a little ahead of the tasks."""
        jobs = iter(jobs)
        first, running = list(islice(jobs, 2)), deque[Any]()
        if len(first) == 1:  # A lone job is spared the trip to a thread.
            yield function(*common, *_computed(first[0]))
            return
        pool = _pool(self.threads, os.getpid())
        started = (pool.submit(function, *common, *_computed(job)) for job in chain(first, jobs))
        try:
            running.extend(islice(started, self.threads + 1))
            while running:
                if self.pulse:
                    self.pulse()
                result = running.popleft().result()
                running.extend(islice(started, 1))
                yield result
        finally:  # After a failure, let running tasks end, so that none writes into a draft that has been removed.
            wait([future for future in running if not future.cancel()])


def in_threads[R](function: Callable[[Any], R], items: Sequence[Any], threads: int) -> list[R]:
    """The results for all the items. Even after a failure, no call is left running."""
    if threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    futures = [_pool(threads, os.getpid()).submit(function, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def _computed(job: tuple[Any, ...]) -> list[Any]:
    return [x.compute() if isinstance(x, Delayed) else x for x in job]


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="qmc-dask")


@cache
def _cores() -> int:
    return int(CPU_COUNT)
