"""What every format yields: a source, made of pieces that tasks parse to triples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from qmc_dask.data.triples import Triples

from .layout.table import Layout

PIECE = 2_000_000  # Entries that one task parses.


class Piece(NamedTuple):
    """``parse(*arguments)`` gives triples. Only the first argument may be a lazy Dask value."""

    parse: Callable[..., Triples]
    arguments: tuple[Any, ...]
    size: int  # About how many entries.


class Source(NamedTuple):
    """One input, recognised but not yet read."""

    description: str
    pieces: Iterable[Piece]
    shape: tuple[int, int] | None = None  # For a matrix, whose ids are positions.
    layout: Layout | None = None  # For a table.
    expected: int | None = None  # Entries that a header promises.
    takes: frozenset[str] = frozenset()  # Which of the options `OF_SOME_SOURCES` it obeys.
    levels: Sequence[float] = ()  # For a store, which may have some that no entry uses.
    has_intervals: bool = False  # Likewise for a store.


def piece_size(size: int, tasks: int, most: int = PIECE, least: int = 2**16) -> int:
    """How much of an input goes into one piece, so that every task gets one."""
    return max(1, min(most, max(least, size // tasks + least // 16)))
