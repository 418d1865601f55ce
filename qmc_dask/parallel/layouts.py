"""How the lines of a tall array are shared out, and the order in which their sums are added.

Lines are cut into blocks. Consecutive blocks make a *slot*, which is one thread's work, and consecutive slots a *part*,
which is one task's. Sums follow one binary tree over the slots, and every part is a whole branch of it. So a total
depends on the slots alone, and not on which workers have them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

type Bounds = list[list[int]]  # For each slot, the lines at which its blocks begin and end.


class Home(NamedTuple):
    """A process that runs tasks."""

    address: str | None  # None for this one.
    threads: int


class Part(NamedTuple):
    home: Home
    slots: dict[int, list[int]]  # Each one's bounds, by its number.

    @property
    def first(self) -> int:
        return min(self.slots)

    @property
    def span(self) -> range:
        return range(self.slots[self.first][0], self.slots[max(self.slots)][-1])

    def spans(self, slot: int) -> list[range]:
        return [range(*ends) for ends in pairwise(self.slots[slot])]


class Layout(NamedTuple):
    parts: list[Part]

    @classmethod
    def of(cls, bounds: Bounds, homes: Sequence[Home], one_slot_each: bool = False) -> Layout:
        """Each home gets slots in proportion to its threads: as one part if those are a power of two."""
        threads = [0, *accumulate(home.threads for home in homes)]
        edges = [-(-len(bounds) * so_far // threads[-1]) for so_far in threads]
        parts = []
        for home, (start, stop) in zip(homes, pairwise(edges), strict=True):
            branches = ([k] for k in range(start, stop)) if one_slot_each else _branches(start, stop, len(bounds))
            parts += [Part(home, {slot: bounds[slot] for slot in branch}) for branch in branches]
        return cls(parts)

    @property
    def height(self) -> int:
        return self.parts[-1].span.stop

    def moved(self, move: Callable[[int], int]) -> Layout:
        """The same parts, with each bound moved."""
        return Layout(
            [Part(home, {slot: [*map(move, ends)] for slot, ends in slots.items()}) for home, slots in self.parts]
        )

    def with_one_more_line(self) -> Layout:
        return self.moved(lambda bound: bound + (bound == self.height))


def fold[R](terms: dict[int, R], combine: Callable[[R, R], R]) -> R:
    """The total of consecutive branches, each given under its first slot."""
    first, *others = terms
    if not others:
        return terms[first]
    level = (first ^ others[-1]).bit_length() - 1
    left, right = ({slot: x for slot, x in terms.items() if (slot >> level) % 2 == side} for side in (0, 1))
    return combine(fold(left, combine), fold(right, combine))


def neighbours(firsts: Sequence[int], most: int) -> list[list[int]]:
    """Branches, given by their first slots, in the largest groups of at most so many that are branches too."""

    def at(level: int) -> list[list[int]]:
        return [list(group) for _, group in groupby(firsts, lambda slot: slot >> level)]

    return next(groups for groups in map(at, range(firsts[-1].bit_length(), -1, -1)) if max(map(len, groups)) <= most)


def _branches(start: int, stop: int, n_slots: int) -> Iterator[Sequence[int]]:
    """The fewest that cover these slots. A branch has 2ᵏ slots, or is cut by the end, and starts at a multiple."""
    while start < stop:
        size = 2 ** n_slots.bit_length()
        while start % size or min(start + size, n_slots) > stop:
            size //= 2
        yield range(start, min(start + size, n_slots))
        start += size
