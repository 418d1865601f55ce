"""Run one function over many blocks, on threads or on a cluster.

Tasks are pure, so Dask replays them when a worker dies, and results are added in a fixed order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from .records import add, join_rows, map_leaves
from .runners import ClusterRunner, Runner, fresh_name

T = TypeVar("T")
R = TypeVar("R")
FAN_IN = 8  # Results that one task, or the driver, adds up.


class Deferred(NamedTuple):
    """A value that is loaded each time a task needs it, and never kept."""

    load: Callable[[], Any]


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
    def read(
        cls, runner: Runner, reader: Callable[[int, int], Callable[[], T]], bounds: list[list[int]], keep: bool = True
    ) -> "Blocks[T]":
        """A block from ``reader(start, stop)()`` between each part's bounds: once, or in every task if not kept."""
        return cls._place(runner, [[reader(*span) for span in pairwise(part)] for part in bounds], keep)

    @classmethod
    def _place(cls, runner: Runner, parts: list[list[Callable[[], Any]]], keep: bool) -> "Blocks[Any]":
        return cls(runner, runner.place([partial(_load, part, keep) for part in parts]), tuple(map(len, parts)))

    def like(self, values: Sequence[R]) -> "Blocks[R]":
        """One of these values beside each block. They depend on no earlier task, so lineage ends here."""
        rest = iter(values)
        return self._place(
            self.runner, [[partial(_arrived, x) for x in islice(rest, size)] for size in self.sizes], True
        )

    def collect(self) -> list[T]:
        """Bring every value to the driver."""
        return [value for part in self.runner.fetch(self.parts) for value in part]

    def joined(self) -> T:
        """Bring blocks of rows to the driver, as one."""
        return join_rows(self.collect())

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
            return Blocks(self.runner, list(kept), self.sizes), reduce(add, _tree(list(sums), partial(reduce, add)))
        halves = []
        for half, name in enumerate([fresh_name("keep"), fresh_name("share")]):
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
        name, shared = fresh_name(function), fresh_name("broadcast")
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


def _tree(items: list[Any], merge: Callable[[list[Any]], Any]) -> list[Any]:
    """Merge neighbours, level by level, until few enough are left for the driver."""
    while len(items) > FAN_IN:
        items = [merge(items[i : i + FAN_IN]) for i in range(0, len(items), FAN_IN)]
    return items


def _reduce(graph: dict[Any, Any], keys: list[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """Add that tree to the graph."""

    def merge(group: list[Any]) -> str:
        key = fresh_name("reduce")
        graph[key] = Task(key, _fold, combine, *map(TaskRef, group))
        return key

    return _tree(keys, merge)


def _fold(combine: Callable[[Any, Any], Any], *values: Any) -> Any:
    return reduce(combine, values)


def _load(part: Sequence[Callable[[], Any]], keep: bool) -> list[Any]:
    return [load() if keep else Deferred(load) for load in part]


def _same(value: T) -> T:
    return value


def _arrived(record: T) -> T:
    """Arrays come off the wire at any address. NumPy multiplies unaligned ones another way, which rounds otherwise."""
    return map_leaves(partial(np.require, requirements="A"), record)


def _half(pair: tuple[Any, Any], half: int) -> Any:
    return pair[half]
