"""Running tasks on a Dask cluster.

The scheduler sees only small things. Results come straight from the workers, and bulky values go straight to them.
Dask replays the tasks of a worker that dies. It cannot replay a value that was handed over, and `WorkLost` says so.
"""

import asyncio
import math
import os
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import distributed
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef
from distributed.protocol import to_serialize

from qmc_dask.errors import StorageError, StorageOutage, WorkLost
from qmc_dask.store import locations

from . import (
    memory,
    tls,  # noqa: F401
)
from .layouts import Home
from .parcels import Parcel, Performer, pass_on, perform
from .patience import Setbacks
from .runners import Request, Runner
from .watch import TICK, Watch

BULK = 2**20  # Bytes past which a value does not pass through the scheduler.
MOST_ASKED = 2**25  # Bytes that the driver sends itself in one round. With more, workers pass them on sooner.
RETRIES = 2  # Of a task that raises, as one does when storage times out.
LAST_WAIT = 10.0  # Seconds for which tasks are left to end after a failure.
BATCHING = 0.001  # Seconds for which the client collects messages to the scheduler.
KNOCK = 3.0  # Seconds in which a worker must answer, to count as within the driver's reach.


@dataclass(eq=False)
class Handle:
    """A result on the workers, which is kept for as long as this is."""

    key: Any
    future: Any = None  # Once its task has been sent.


class ClusterRunner(Runner):
    """Tasks are collected into one graph, which is sent when a result is fetched."""

    is_cluster = True

    def __init__(self, client: Any, least_slots: int = 0) -> None:
        super().__init__()
        self.client, self.most_slots = client, least_slots
        self.watch = Watch(client, lambda trouble: self.on_trouble(trouble) if self.on_trouble else None)
        self.own_worker = current_worker()
        if self.own_worker:  # The driver gives its thread back, or it would wait for tasks that need it.
            with suppress(KeyError):
                distributed.secede()
        if client.scheduler_comm:  # Or each round's graph would wait 10 ms behind the release of the last results.
            client.scheduler_comm.interval = BATCHING
        self._homes: set[str] = set()
        self._answering: set[str] = set()  # Where tasks without a home go, once a worker has been given up.
        self._performers: dict[str, Any] = {}
        self._tasks: dict[str, Any] = {}  # Not yet sent, with their pins and the futures that they need.
        self._pins: dict[str, list[str]] = {}
        self._needed: list[Any] = []
        self._handles: WeakValueDictionary[str, Handle] = WeakValueDictionary()

    def homes(self) -> list[Home]:
        homes = [Home(address, worker["nthreads"]) for address, worker in self.watch.workers().items()]
        self._homes = {str(home.address) for home in homes}
        return homes

    def has_changed(self) -> bool:
        return self._homes != set(self.watch.workers())

    def slots(self) -> int:
        """It never falls, so that the loss of a worker changes no result."""
        self.most_slots = max(self.most_slots, _threads(self.watch.workers()))
        return self.most_slots

    def room(self, wanted: float = 0, for_driver: float = 0) -> memory.Room:
        """If it is less than is wanted because workers are missing, they are waited for."""
        deadline, driver = time.monotonic() + self.watch.patience, getattr(self.own_worker, "address", None)
        while True:
            workers = self.watch.workers()
            room = memory.of_workers(workers, driver, for_driver)
            if room.free >= wanted or _threads(workers) >= self.most_slots or time.monotonic() > deadline:
                return room
            self.watch.complain("Some workers are missing, and the rest lack the memory.")
            time.sleep(TICK)

    def is_local(self) -> bool:
        return isinstance(self.client.cluster, distributed.LocalCluster)

    def sees(self, folder: str, writing: bool = False) -> bool:
        answers = self.on_workers(obstacle, f"{folder}/zarr.json", writing)
        return not any(isinstance(answer, str | StorageError) for answer in answers.values())

    def on_workers(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """What a quick call returns or raises on each worker, by its address."""

        def attempt() -> dict[str, Any]:
            workers = list(self.watch.workers())
            call = partial(self.client.run, function, *arguments, workers=workers, on_error="return")
            return self.watch.wait(call, workers, needs_all=True)

        return Setbacks().outlast(attempt)

    def share(self, value: Any, copies: float, home: str | None = None) -> Any:
        parcel = Parcel.sealed(value)
        if (size := sys.getsizeof(parcel)) > BULK:
            return self._hand_over(parcel, home)
        if size * copies > 2 * BULK:  # It leaves the scheduler once, and workers pass it on.
            return self._add(pass_on, [parcel], home, "broadcast")
        return parcel

    def task(self, request: Request) -> Handle:
        call = self.share((request.function, request.constants), 1, request.home)
        return self._add(perform, [call, *request.inputs], request.home, request.label)

    def fetch(self, handles: Sequence[Handle]) -> list[Any]:
        self._send()
        futures = [handle.future for handle in handles]
        is_direct = self._is_direct

        async def gather() -> Any:
            return await self.client.gather(futures, direct=is_direct, asynchronous=True)

        return [parcel.open() for parcel in self.watch.wait(gather, self._homes | self._answering)]

    def ask(self, requests: Sequence[Request], common: Any) -> list[Any] | None:
        """Through a long-lived task on each worker. After any mishap, plain tasks recover or give the error."""
        parcel, homes = Parcel.sealed(common), {str(request.home) for request in requests}
        inputs = [handle for request in requests for handle in request.inputs]
        is_ready = all(handle.future and handle.future.status == "finished" for handle in inputs)
        if not (is_ready and self._is_direct and sys.getsizeof(parcel) * len(requests) <= MOST_ASKED):
            return None

        async def ask_one(request: Request) -> Any:
            arguments = Parcel((request.function, request.constants)), parcel, [x.key for x in request.inputs]
            return await self.client.rpc(request.home).actor_execute(
                function="perform", actor=self._performers[str(request.home)].key, args=[*map(to_serialize, arguments)]
            )

        async def ask_all() -> Any:
            return await asyncio.gather(*map(ask_one, requests))

        with suppress(OSError, WorkLost):
            if self._has_performers(homes):
                answers = self.watch.wait(ask_all, homes, needs_all=True)
                if all(answer["status"] == "OK" for answer in answers):
                    return [answer["result"].open() for answer in answers]
        return None

    def each[R](self, function: Callable[..., R], jobs: Iterable[tuple[Any, ...]], *common: Any) -> Iterator[R]:
        jobs, setbacks = iter(jobs), Setbacks()
        waiting, running, shared = deque(islice(jobs, self.slots() + 1)), deque[Handle](), None
        try:
            while waiting:
                if self.pulse:
                    self.pulse()
                try:
                    shared = shared or self.share(partial(function, *common), math.inf if common else 1)
                    running.extend([self._start(function, shared, job) for job in islice(waiting, len(running), None)])
                    (result,) = self.fetch([running[0]])
                except (WorkLost, StorageOutage) as error:
                    setbacks.bear(error)
                    running, shared = deque(), None
                    continue
                setbacks.clear()
                running.popleft()
                waiting.popleft()
                waiting.extend(islice(jobs, 1))
                yield result
        finally:  # After a failure, a task that is still running could write into a draft that has been removed.
            deadline = time.monotonic() + LAST_WAIT
            for future in filter(None, (handle.future for handle in running)):
                with suppress(Exception):  # The failure that brought us here is the one to report.
                    future.exception(timeout=max(deadline - time.monotonic(), 0.01))

    def _start(self, function: Callable[..., Any], shared: Any, job: tuple[Any, ...]) -> Handle:
        lazy = {k: self.client.compute(x) for k, x in enumerate(job) if isinstance(x, Delayed)}
        inputs = [shared, *(Handle(future.key, future) for future in lazy.values())]
        plain = [None if k in lazy else x for k, x in enumerate(job)]
        return self.task(Request(_do_job, inputs, (plain, list(lazy)), None, function.__name__))

    def _add(self, function: Callable[..., Any], inputs: list[Any], home: str | None, label: str) -> Handle:
        key = _fresh_key(label)
        arguments = (TaskRef(x.key) if isinstance(x, Handle) else DataNode(None, x) for x in inputs)
        self._tasks[key] = Task(key, function, *arguments)
        self._needed += [x.future for x in inputs if isinstance(x, Handle)]
        if home:
            self._pins[key] = [home]
        elif self.watch.given_up:
            self._answering = set(self.watch.workers())
            self._pins[key] = list(self._answering)
        self._handles[key] = handle = Handle(key)
        return handle

    def _send(self) -> None:
        """Only the tasks whose handles are still held get futures. Dask lets the others go once they have served."""
        tasks, pins, needed, handles = self._tasks, self._pins, self._needed, dict(self._handles)
        self._tasks, self._pins, self._needed, self._handles = {}, {}, [], WeakValueDictionary()
        if not handles:
            return
        if self.client.status != "running":
            self.watch.present()
        # For minutes the scheduler takes a silent worker for an idle one, and would let it steal loosely pinned tasks.
        notes = {"workers": pins.get, "allow_other_workers": not self.watch.given_up, "retries": RETRIES}
        graph = HighLevelGraph({"round": MaterializedLayer(tasks, annotations=notes)}, {"round": set()})
        for handle, future in zip(handles.values(), self.client.get(graph, list(handles), sync=False), strict=True):
            handle.future = future
        del needed  # Only now that the scheduler has been told of the tasks may it hear that their inputs are let go.

    def _hand_over(self, parcel: Parcel, home: str | None) -> Handle:
        workers = self.watch.workers()
        running = [address for address, worker in workers.items() if worker["status"] == "running"] or list(workers)
        target = home if home in workers else running[uuid.uuid4().int % len(running)]
        key = _fresh_key("handed")
        call = partial(self.client.scatter, {key: parcel}, workers=[target], direct=self._is_direct)
        try:
            return Handle(key, self.watch.wait(call, [target], needs_all=True)[key])
        except OSError as error:
            raise WorkLost(f"The worker {target} takes no data.") from error

    def _has_performers(self, homes: set[str]) -> bool:
        """Any that are missing are started."""
        self._performers = {home: future for home, future in self._performers.items() if home in self._homes}
        if missing := homes - set(self._performers):
            for home in missing:
                self._performers[home] = self.client.submit(Performer, actor=True, workers=home, pure=False)
            self.watch.wait(lambda: [self._performers[home].exception() for home in missing], missing, needs_all=True)
        return all(self._performers[home].status == "finished" for home in homes)

    @cached_property
    def _is_direct(self) -> bool:
        """Whether the driver can reach the workers. Through a tunnel to the scheduler, say, it cannot."""
        if self.client.direct_to_workers is not None:
            return bool(self.client.direct_to_workers)

        async def knock(addresses: list[str]) -> bool:
            knocks = [asyncio.ensure_future(self.client.rpc(address).identity()) for address in addresses]
            answered, unanswered = await asyncio.wait(knocks, timeout=KNOCK, return_when=asyncio.FIRST_COMPLETED)
            for future in unanswered:
                future.cancel()
            return None in [future.exception() for future in answered]

        return bool(self.client.sync(knock, list(self.watch.workers())[:3]))


def current_worker() -> Any:
    """The Dask worker in one of whose tasks we are, if any."""
    with suppress(ValueError):
        return distributed.get_worker()


def obstacle(url: str, writing: bool = False) -> str | None:
    """Why this process cannot read a file, or write beside it."""
    try:
        if locations.read_bytes(url) is None:
            return "it is not there"
    except StorageOutage:
        raise
    except StorageError as error:
        return str(error)
    is_shut = writing and not locations.is_url(url) and not os.access(os.path.dirname(url), os.W_OK)
    return "it is read-only" if is_shut else None


def _threads(workers: dict[str, Any]) -> int:
    return sum(worker["nthreads"] for worker in workers.values())


def _fresh_key(label: str) -> str:
    """A key that is never reused, so that Dask cannot answer with a result from before a re-ingest."""
    return f"{label.strip('_<>')}-{uuid.uuid4().hex}"


def _do_job(inputs: list[Any], arguments: list[Any], lazy: list[int]) -> Any:
    function, *computed = inputs
    found = dict(zip(lazy, computed, strict=True))
    return function(*(found.get(k, x) for k, x in enumerate(arguments)))
