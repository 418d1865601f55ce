"""Run one function over many blocks, on threads or on a cluster.

Tasks are pure, so Dask replays them when a worker dies, and results are added in a fixed order. There is one task for
each part of the layout, which shares its slots among its worker's threads.
"""

import operator
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from .layouts import Layout, Part, fold, neighbours
from .records import add, join_rows
from .runners import Request, Runner, in_threads
from .terms import Applied, Cursor, Held, Received, Span, Term

type Branches = dict[int, Any]  # A value for each slot or branch of slots, under its first one.
FAN_IN = 8  # Results that one task, or the driver, adds up.


@dataclass(frozen=True)
class Blocks[T]:
    """One immutable value per block. It is held where it was computed, or is worked out from values that are.

    In every method, an argument that is a `Blocks` is zipped with these, and any other is broadcast.
    """

    runner: Runner
    layout: Layout
    term: Term
    inputs: dict[str, list[list[Any]]]  # For each name in the term, the handles that each part needs.

    @classmethod
    def of_spans(cls, runner: Runner, layout: Layout) -> Blocks[range]:
        """The lines of each block."""
        return Blocks(runner, layout, Span(), {})

    @classmethod
    def read(
        cls, runner: Runner, layout: Layout, reader: Callable[[int, int], Callable[[], T]], keep: bool = True
    ) -> Blocks[T]:
        """Each block from ``reader(start, stop)()``: once, or in every task if it is not kept."""

        def place(part: Part) -> Any:
            calls = {slot: [reader(span.start, span.stop) for span in part.spans(slot)] for slot in part.slots}
            return runner.task(Request(_given, [], (calls,), part.home.address, "place"))

        blocks = cls._holding(runner, layout, map(place, layout.parts)).view(operator.call, label="load")
        return blocks.kept() if keep else blocks

    @classmethod
    def received(cls, runner: Runner, layout: Layout, handles: list[list[Any]]) -> Blocks[list[Any]]:
        """Every block of a part has the list of the results that these handles of the part stand for."""
        name = uuid.uuid4().hex
        return Blocks(runner, layout, Received(name), {name: handles})

    @classmethod
    def _holding(cls, runner: Runner, layout: Layout, handles: Iterable[Any]) -> Blocks[Any]:
        name = uuid.uuid4().hex
        return Blocks(runner, layout, Held(name), {name: [[handle] for handle in handles]})

    @property
    def spans(self) -> Blocks[range]:
        return self.of_spans(self.runner, self.layout)

    def view[R](self, function: Callable[..., R], *arguments: Any, label: str = "") -> Blocks[R]:
        """``function(block, *arguments)``, worked out by each task that uses it. It costs no task and no memory."""
        sources = [x for x in (self, *arguments) if isinstance(x, Blocks)]
        terms = tuple(x.term if isinstance(x, Blocks) else x for x in (self, *arguments))
        term = Applied(function, terms, label=label or getattr(function, "__name__", "map"))
        return Blocks(
            self.runner, self.layout, term, {name: x for blocks in sources for name, x in blocks.inputs.items()}
        )

    def field(self, name: str) -> Blocks[Any]:
        return self.view(getattr, name)

    def kept(self) -> Blocks[T]:
        """The same values, computed once."""
        return self if isinstance(self.term, Held) else self.holding(self.per_part(list))

    def map[R](self, function: Callable[..., R], *arguments: Any) -> Blocks[R]:
        """``function(block, *arguments)`` for each block, computed once."""
        return self.view(function, *arguments).kept()

    def sum[R](self, function: Callable[..., R], *arguments: Any, combine: Callable[[R, R], R] = add) -> R:
        """The total of ``function(block, *arguments)``."""
        handles = self.view(function, *arguments).per_part(partial(reduce, combine), partial(merged, combine))
        return self._total(handles, combine)

    def quick_sum[R](self, function: Callable[..., R], *arguments: Any) -> R:
        """As `sum`, for an inner loop. It passes the scheduler by, so the dashboard does not show it."""
        values = self.view(function, *arguments)
        requests = list(values._requests(partial(reduce, add), partial(merged, add)))
        answers = self.runner.ask(requests, values.term)
        return self.sum(function, *arguments) if answers is None else fold(reduce(operator.or_, answers), add)

    def map_sum[R](self, function: Callable[..., tuple[R, Any]], *arguments: Any) -> tuple[Blocks[R], Any]:
        """`map` and `sum` in one round, for a function that returns what to keep and what to add."""
        kept, sums = self.view(function, *arguments).split()
        sums = [
            self.at(part, _merged_sums, [x], label="share") for part, x in zip(self.layout.parts, sums, strict=True)
        ]
        return kept, self._total(sums, add)

    def appended(self, line: Any) -> Blocks[T]:
        """Of arrays: with one more line at the end."""
        return replace(self, layout=self.layout.with_one_more_line()).view(_filled_up, self.spans, line)

    def collect(self) -> list[T]:
        """Bring every value to the driver."""
        (handles,) = self.kept().inputs.values()
        parts = self.runner.fetch([handle for (handle,) in handles])
        return [value for part in parts for values in part.values() for value in values]

    def joined(self) -> T:
        """Bring blocks of rows to the driver, as one."""
        return join_rows(self.collect())

    def first(self) -> Callable[[], T]:
        """A call that brings the first block's value to the driver. Its task goes with the next round, if any."""
        return self._promise(0, self.layout.parts[0].first, 0)

    def __iter__(self) -> Iterator[T]:
        """Bring the values to the driver one at a time."""
        for k, part in enumerate(self.layout.parts):
            for slot in part.slots:
                yield from (self._promise(k, slot, index)() for index in range(len(part.spans(slot))))

    def rooted(self) -> Blocks[T]:
        """The same values with no lineage, by way of the driver. Otherwise the scheduler keeps every earlier task."""
        if not self.runner.is_cluster:
            return self
        values = iter(self)
        return self.read(self.runner, self.layout, lambda start, stop: partial(_given, [], next(values)))

    # The rest is for those who wire tasks together themselves, as `exchange` does.

    def split(self) -> tuple[Blocks[Any], list[Any]]:
        """Of pairs: the first halves; and for each part a handle from which `sums_in` takes the second ones' sums."""
        results = self.per_part(_keep_and_add)
        pairs = zip(self.layout.parts, results, strict=True)
        return self.holding(self.at(part, _kept_in, [result], label="keep") for part, result in pairs), results

    def holding(self, handles: Iterable[Any]) -> Blocks[Any]:
        """In this layout, from each part's result of `per_part` with `list`."""
        return self._holding(self.runner, self.layout, handles)

    def per_part(self, use: Callable[[Iterator[T]], Any], finish: Callable[[Branches], Any] = dict) -> list[Any]:
        """For each part, a handle on ``finish`` of the dictionary that has ``use(values)`` for each slot."""
        term = self.runner.share(self.term, len(self.layout.parts))
        return [self.runner.task(x._replace(inputs=[term, *x.inputs])) for x in self._requests(use, finish)]

    def at(self, part: Part, function: Callable[..., Any], inputs: list[Any], *constants: Any, label: str) -> Any:
        """A handle on ``function(inputs, *constants)``, computed at a part's home."""
        return self.runner.task(Request(function, inputs, constants, part.home.address, label))

    def thinned(self, handles: list[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
        """Handles on each part's `Branches`, added up level by level until few enough are left for one process."""
        branches = {part.first: (part, handle) for part, handle in zip(self.layout.parts, handles, strict=True)}
        while len(branches) > FAN_IN:
            groups = [[branches[first] for first in group] for group in neighbours(list(branches), FAN_IN)]
            branches = {}
            for group in groups:
                (part, _), inputs = group[0], [handle for _, handle in group]
                branches[part.first] = part, self.at(part, _merged_inputs, inputs, combine, label="reduce")
        return [handle for _, handle in branches.values()]

    def _promise(self, k: int, slot: int, index: int) -> Callable[[], T]:
        request = self._request(k, _one_block, slot, index)
        handle = self.runner.task(request._replace(inputs=[self.runner.share(self.term, 1), *request.inputs]))
        return lambda: self.runner.fetch([handle])[0]

    def _total[R](self, handles: list[Any], combine: Callable[[R, R], R]) -> R:
        return fold(reduce(operator.or_, self.runner.fetch(self.thinned(handles, combine))), combine)

    def _requests(self, use: Callable[..., Any], finish: Callable[..., Any]) -> Iterator[Request]:
        return (self._request(k, _all_slots, use, finish) for k in range(len(self.layout.parts)))

    def _request(self, k: int, function: Callable[..., Any], *constants: Any) -> Request:
        """For part k. The term has yet to be put before its inputs."""
        part, named = self.layout.parts[k], [(name, x) for name, handles in self.inputs.items() for x in handles[k]]
        names, inputs = [name for name, _ in named], [handle for _, handle in named]
        return Request(function, inputs, (part, names, *constants), part.home.address, self.term.label)


def zipped(first: Blocks[Any], *others: Any) -> Blocks[tuple[Any, ...]]:
    return first.view(_together, *others)


def merged(combine: Callable[[Any, Any], Any], branches: Branches) -> Branches:
    return {min(branches): fold(branches, combine)}


def sums_in(result: Branches) -> Branches:
    """Each slot's, from a result of `Blocks.split`."""
    return {slot: total for slot, (_, total) in result.items()}


def _all_slots(inputs: list[Any], part: Part, names: list[str], use: Callable[..., Any], finish: Any) -> Any:
    def run(slot: int) -> Any:
        return use(_one_block(inputs, part, names, slot, index) for index in range(len(part.spans(slot))))

    return finish(dict(zip(part.slots, in_threads(run, list(part.slots), part.home.threads), strict=True)))


def _one_block(inputs: list[Any], part: Part, names: list[str], slot: int, index: int) -> Any:
    term, *values = inputs
    return Cursor(list(zip(names, values, strict=True)), slot, index, part.spans(slot)[index]).read(term)


def _keep_and_add(pairs: Iterator[Any]) -> tuple[list[Any], Any]:
    kept, total = [], None
    for value, share in pairs:
        kept.append(value)
        total = share if total is None else add(total, share)
    return kept, total


def _kept_in(inputs: list[Branches]) -> Branches:
    return {slot: kept for slot, (kept, _) in inputs[0].items()}


def _merged_sums(inputs: list[Branches]) -> Branches:
    return merged(add, sums_in(inputs[0]))


def _merged_inputs(inputs: list[Branches], combine: Callable[[Any, Any], Any]) -> Branches:
    return merged(combine, reduce(operator.or_, inputs))


def _filled_up(array: Any, span: range, line: Any) -> Any:
    if len(array) == len(span):
        return array
    return np.concatenate([array, np.broadcast_to(np.asarray(line, array.dtype), (1, *array.shape[1:]))])


def _together(*values: Any) -> tuple[Any, ...]:
    return values


def _given[T](inputs: list[Any], value: T) -> T:
    return value
