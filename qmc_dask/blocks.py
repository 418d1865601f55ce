"""Run one function over many blocks, on threads or on a cluster. Only this module builds Dask graphs.

Tasks are pure, so Dask replays them when a worker dies, and results are added in a fixed order.
"""

import os
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import dask
import dask.threaded
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef
from threadpoolctl import ThreadpoolController

from .errors import FitError, InputError

T = TypeVar("T")
R = TypeVar("R")
FAN_IN = 8  # Results that one task, or the driver, adds up.


class Deferred(NamedTuple):
    """A value that is loaded each time a task needs it, and never kept."""

    load: Callable[[], Any]


def add(a: Any, b: Any) -> Any:
    """Add numbers, arrays, or records of them."""
    if isinstance(a, tuple):
        return getattr(type(a), "_make", tuple)(map(add, a, b))
    return a + b


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS to one thread, since Dask supplies the threads."""
    return _blas().limit(limits=1)


class Runner:
    """Runs tasks on this machine's threads. A result's handle is the result itself."""

    pulse: Callable[[], None] | None = None  # Called before each wave of `each`, which it can end by raising.

    def __init__(self, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        self.threads = threads or _cores()

    def slots(self) -> int:
        """How many tasks can run at once."""
        return self.threads

    def memory(self) -> int:
        """The bytes that tasks may use in all."""
        import psutil

        return int(min(psutil.virtual_memory().available, _container_memory()))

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
        name = _name("load")
        graph = {(name, i): Task((name, i), call) for i, call in enumerate(calls)}
        return self.submit(graph, list(graph))

    def fetch(self, handles: list[Any]) -> list[Any]:
        return handles

    def refer(self, handle: Any) -> Any:
        """A handle as the argument of a task."""
        return DataNode(None, handle)

    def each(self, function: Callable[..., R], jobs: Iterable[tuple[Any, ...]]) -> Iterator[R]:
        """``function(*job)`` for every job, in order. Only one wave of jobs is held at a time."""
        pending = iter(jobs)
        while wave := list(islice(pending, self.slots())):
            if self.pulse:
                self.pulse()
            yield from self._wave(function, wave)

    def roster(self) -> list[str]:
        """Who the workers are. When that changes, blocks are worth placing anew."""
        return []

    def _wave(self, function: Callable[..., R], wave: list[tuple[Any, ...]]) -> list[R]:
        wave = [tuple(x.compute() if isinstance(x, Delayed) else x for x in job) for job in wave]
        return [function(*wave[0])] if len(wave) == 1 else self.place([partial(function, *job) for job in wave])


class ClusterRunner(Runner):
    """Runs tasks through a `distributed.Client`. A result's handle is its future."""

    def __init__(self, client: Any, least_slots: int = 0) -> None:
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
        name = _name("load")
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
                distributed.wait(handles, timeout=2)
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

    def _wave(self, function: Callable[..., R], wave: list[tuple[Any, ...]]) -> list[R]:
        def argument(x: Any) -> Any:
            return self.refer(lazy[id(x)]) if isinstance(x, Delayed) else DataNode(None, x)

        name, lazy = (
            _name(function),
            {id(x): self.client.compute(x) for job in wave for x in job if isinstance(x, Delayed)},
        )
        graph = {(name, i): Task((name, i), function, *map(argument, job)) for i, job in enumerate(wave)}
        return self.fetch(self.submit(graph, list(graph)))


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


@dataclass(frozen=True)
class Blocks(Generic[T]):
    """One immutable value per block, kept where it was computed.

    Blocks are grouped into parts, and one task serves one part. In every method, an argument that is a
    `Blocks` is zipped with these, and any other is broadcast.
    """

    runner: Runner
    parts: list[Any]  # Handles on lists of values.
    sizes: tuple[int, ...]  # Blocks in each part.

    @classmethod
    def load(cls, runner: Runner, parts: Sequence[Sequence[Callable[[], T]]], keep: bool = True) -> "Blocks[T]":
        """Load each block by calling it: once, or in every task if they are not to be kept."""
        calls = [partial(_load, part, keep) for part in parts]
        return cls(runner, runner.place(calls), tuple(map(len, parts)))

    def like(self, values: Sequence[R]) -> "Blocks[R]":
        """One of these values beside each block. They depend on no earlier task, so lineage ends here."""
        rest = iter(values)
        return Blocks.load(self.runner, [[partial(_same, x) for x in islice(rest, size)] for size in self.sizes])

    def collect(self) -> list[T]:
        """Bring every value to the driver."""
        return [value for part in self.runner.fetch(self.parts) for value in part]

    def map(self, function: Callable[..., R], *arguments: Any) -> "Blocks[R]":
        """``function(block, *arguments)`` for each block."""
        graph = self._graph(function, _map, arguments)
        return Blocks(self.runner, self.runner.submit(graph, list(graph)[-len(self.parts) :]), self.sizes)

    def sum(self, function: Callable[..., R], *arguments: Any, combine: Callable[[R, R], R] = add) -> R:
        """The total of ``function(block, *arguments)``."""
        graph = self._graph(function, partial(_sum, combine), arguments)
        keys = _reduce(graph, list(graph)[-len(self.parts) :], combine)
        return reduce(combine, self.runner.fetch(self.runner.submit(graph, keys)))

    def map_sum(self, function: Callable[..., tuple[R, Any]], *arguments: Any) -> "tuple[Blocks[R], Any]":
        """`map` and `sum` in one round, for a function that returns what to keep and what to add."""
        graph = self._graph(function, _map_sum, arguments)
        pairs = list(graph)[-len(self.parts) :]
        if not isinstance(self.runner, ClusterRunner):
            kept, sums = zip(*self.runner.submit(graph, pairs), strict=True)
            return Blocks(self.runner, list(kept), self.sizes), reduce(add, _grouped(list(sums)))
        halves = []
        for half, name in enumerate([_name("keep"), _name("share")]):
            halves.append([(name, i) for i in range(len(pairs))])
            graph |= {key: Task(key, _half, TaskRef(pair), half) for key, pair in zip(halves[-1], pairs, strict=True)}
        handles = self.runner.submit(graph, halves[0] + _reduce(graph, halves[1], add))
        total = reduce(add, self.runner.fetch(handles[len(pairs) :]))
        return Blocks(self.runner, handles[: len(pairs)], self.sizes), total

    def _graph(
        self, function: Callable[..., Any], body: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> dict[Any, Any]:
        """One task for each part, as the graph's last entries."""
        zipped = [self, *(argument for argument in arguments if isinstance(argument, Blocks))]
        call = _Call(function, tuple(_Zipped if isinstance(x, Blocks) else x for x in (self, *arguments)))
        name, shared = _name(function), _name("broadcast")
        # With many parts, workers pass the broadcast on, so that it leaves the scheduler only once.
        graph: dict[Any, Any] = {shared: Task(shared, _same, DataNode(None, call))} if len(self.parts) > 4 else {}
        broadcast = TaskRef(shared) if graph else DataNode(None, call)
        for i in range(len(self.parts)):
            graph[name, i] = Task((name, i), body, broadcast, *(self.runner.refer(x.parts[i]) for x in zipped))
        return graph


class _Zipped:
    """Marks the place of an argument that differs from block to block."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def over(self, parts: tuple[list[Any], ...]) -> Iterator[Any]:
        for values in zip(*parts, strict=True):
            own = (value.load() if isinstance(value, Deferred) else value for value in values)
            yield self.function(*(next(own) if x is _Zipped else x for x in self.arguments))


def _map(call: _Call, *parts: list[Any]) -> list[Any]:
    return list(call.over(parts))


def _sum(combine: Callable[[Any, Any], Any], call: _Call, *parts: list[Any]) -> Any:
    return reduce(combine, call.over(parts))


def _map_sum(call: _Call, *parts: list[Any]) -> tuple[list[Any], Any]:
    kept, total = [], None
    for value, share in call.over(parts):
        kept.append(value)
        total = share if total is None else add(total, share)
    return kept, total


def _reduce(graph: dict[Any, Any], keys: list[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """Add a tree to the graph, until few enough results are left for the driver."""
    while len(keys) > FAN_IN:
        name = _name("reduce")
        groups = {(name, i): keys[i : i + FAN_IN] for i in range(0, len(keys), FAN_IN)}
        graph |= {key: Task(key, _fold, combine, *map(TaskRef, group)) for key, group in groups.items()}
        keys = list(groups)
    return keys


def _grouped(values: list[Any]) -> list[Any]:
    """The same tree as `_reduce`, on values at hand."""
    while len(values) > FAN_IN:
        values = [reduce(add, values[i : i + FAN_IN]) for i in range(0, len(values), FAN_IN)]
    return values


def _fold(combine: Callable[[Any, Any], Any], *values: Any) -> Any:
    return reduce(combine, values)


def _load(part: Sequence[Callable[[], Any]], keep: bool) -> list[Any]:
    return [load() if keep else Deferred(load) for load in part]


def _on_worker(call: Callable[[], R]) -> R:
    serial_blas()  # Left in force: an exported OPENBLAS_NUM_THREADS overrides the nanny's own limit.
    return call()


def _same(value: T) -> T:
    return value


def _half(pair: tuple[Any, Any], half: int) -> Any:
    return pair[half]


def _name(what: Any) -> str:
    """A key that is never reused, so that Dask cannot answer with a result from before a re-ingest."""
    return f"{getattr(what, '__name__', 'task' if callable(what) else what).strip('_')}-{uuid.uuid4().hex}"


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="qmc-dask")


@cache
def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def _container_memory() -> float:
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return float(file.read())
    except (OSError, ValueError):
        return float("inf")
