"""Moving lines between two layouts, from worker to worker. Each part is sent only those that it needs."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from .blocks import FAN_IN, Blocks, Branches, merged, sums_in
from .layouts import Layout, Part, fold, neighbours
from .lines import Indices, Lines, pick
from .records import add


@dataclass(frozen=True)
class Exchange:
    """Between some blocks and the other side of the matrix, of whose lines each block touches some."""

    touched: Blocks[Indices]
    other: Layout
    touches_all: bool

    @classmethod
    def with_all(cls, blocks: Blocks[Any], other: Layout) -> Exchange:
        return cls(blocks.spans.view(_whole, other.height), other, True)

    def pull[R](self, values: Blocks[R]) -> Blocks[R]:
        """For each block, the lines that it touches of the other side's values."""
        pieces = _pieces(values, _as_one if self.touches_all else _in_order)
        inboxes = self._relayed(values, pieces) if self.touches_all else self._picked(values, pieces)
        return Blocks.received(values.runner, self.touched.layout, inboxes).view(_pick, self.touched)

    def push[R](self, results: Blocks[tuple[R, Any, Any]]) -> tuple[Blocks[R], Blocks[Any], Blocks[Any]]:
        """Of blocks that each give what to keep, terms for the lines that they touch, and terms for all.

        Returns what is kept; and for each block of the other side, the sums for its lines, and the total for all.
        Nothing is waited for, so the round over the other side can follow at once.
        """
        kept, sums = results.view(_with_indices, self.touched, label=results.term.label).split()
        inboxes = [self._messages(results, sums, target) for target in self.other.parts]
        received = Blocks.received(results.runner, self.other, inboxes)
        return kept, received.view(_sum_over, received.spans), received.view(_total)

    def _relayed(self, values: Blocks[Any], pieces: list[Any]) -> list[list[Any]]:
        """All for every part. Many workers would queue at the source, so about √W fetch it and pass it on."""
        parts = {part.first: part for part in self.touched.layout.parts}
        if len(parts) <= FAN_IN:
            return [pieces] * len(parts)
        inboxes = []
        for group in neighbours(list(parts), math.isqrt(len(parts))):
            inboxes += [[values.at(parts[group[0]], _all_pieces, pieces, label="relay")]] * len(group)
        return inboxes

    def _picked(self, values: Blocks[Any], pieces: list[Any]) -> list[list[Any]]:
        """Each source picks for each part on another worker what that part touches."""
        sources = list(zip(values.layout.parts, pieces, strict=True))
        return [
            [
                held if source.home == part.home else values.at(source, _marked, [held, self._marks[k]], label="pick")
                for source, held in sources
            ]
            for k, part in enumerate(self.touched.layout.parts)
        ]

    def _messages(self, results: Blocks[Any], sums: list[Any], target: Part) -> list[Any]:
        """A lone part leaves its slots' terms for the other side's blocks to add, which they do side by side."""
        parts = results.layout.parts
        constants = target.span, len(parts) > 1
        dealt = [results.at(part, _deal, [x], *constants, label="deal") for part, x in zip(parts, sums, strict=True)]
        return results.thinned(dealt, add)

    @cached_property
    def _marks(self) -> list[Any]:
        """For each part, a handle on a bit for each line of the other side."""
        marks = self.touched.view(_bits, self.other.height)
        return marks.per_part(partial(reduce, operator.or_), partial(fold, combine=operator.or_))


def recut[R](values: Blocks[R], layout: Layout) -> Blocks[R]:
    """The same lines in other blocks."""
    sources, inboxes = list(zip(values.layout.parts, _pieces(values, _in_order), strict=True)), []
    for part in layout.parts:
        near = [(source, held) for source, held in sources if _overlap(source.span, part.span)] or sources[:1]
        inboxes.append(
            [
                held if source.home == part.home else values.at(source, _cut, [held], part.span, label="cut")
                for source, held in near
            ]
        )
    received = Blocks.received(values.runner, layout, inboxes)
    return received.view(_pick, received.spans)


def _pieces(values: Blocks[Any], finish: Callable[[Branches], list[Lines]]) -> list[Any]:
    """For each part, a handle on a list of its `Lines`."""
    return values.spans.view(Lines, values, label="offer").per_part(list, finish)


def _in_order(slots: Branches) -> list[Lines]:
    return [piece for pieces in slots.values() for piece in pieces]


def _as_one(slots: Branches) -> list[Lines]:
    """Then every block that wants them all can use them where they are."""
    pieces = _in_order(slots)
    span = _span_of(pieces)
    return [Lines(span, pick(pieces, span))]


def _whole(span: range, height: int) -> range:
    return range(height)


def _span_of(pieces: list[Any]) -> range:
    """Of a part's own."""
    return range(pieces[0].indices.start, pieces[-1].indices.stop)


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def _bits(touched: Indices, height: int) -> np.ndarray:
    is_touched = np.zeros(height, bool)
    is_touched[touched] = True
    return np.packbits(is_touched)


def _marked(inputs: list[Any]) -> list[Lines]:
    pieces, bits = inputs
    span = _span_of(pieces)
    wanted = (np.flatnonzero(np.unpackbits(bits)[span.start : span.stop]) + span.start).astype(np.uint32)
    return [Lines(wanted, pick(pieces, wanted))]


def _cut(inputs: list[list[Lines]], span: range) -> list[Lines]:
    return [piece.within(span) for piece in inputs[0]]


def _all_pieces(messages: list[list[Lines]]) -> list[Lines]:
    return [piece for message in messages for piece in message]


def _pick(messages: list[list[Lines]], wanted: Indices) -> Any:
    return pick(_all_pieces(messages), wanted)


def _with_indices(result: tuple[Any, Any, Any], touched: Indices) -> tuple[Any, tuple[Lines, Any]]:
    kept, for_lines, for_all = result
    return kept, (Lines(touched, for_lines), for_all)


def _deal(inputs: list[Branches], span: range, merge: bool) -> Branches:
    """The part's total for all lines rides with its first slot."""
    sums = sums_in(inputs[0])
    totals = merged(add, {slot: for_all for slot, (_, for_all) in sums.items()})
    lines = {slot: for_lines.within(span) for slot, (for_lines, _) in sums.items()}
    return {slot: (some, totals.get(slot)) for slot, some in (merged(add, lines) if merge else lines).items()}


def _total(messages: list[Branches]) -> Any:
    return fold({slot: total for message in messages for slot, (_, total) in message.items() if total is not None}, add)


def _sum_over(messages: list[Branches], span: range) -> Any:
    terms = {slot: lines.within(span) for message in messages for slot, (lines, _) in message.items()}
    return fold(terms, operator.add).over(span)
