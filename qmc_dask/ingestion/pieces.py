"""What every format yields: a source, made of pieces that tasks parse to triples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError

from .layout.table import Layout

PIECE = 2_000_000  # Entries that one task parses.


class Piece(NamedTuple):
    """``parse(*arguments)`` gives triples. Only the first argument may be a lazy Dask value."""

    parse: Callable[..., Triples]
    arguments: tuple[Any, ...]
    size: int  # About how many entries.
    joins: bool = False  # Whether its first argument is a `Span` that may be parsed in one with those of the next.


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


def parsed(pieces: Iterable[Piece]) -> Iterator[Triples]:
    """A call costs as much as thousands of entries, so the small files of a folder are joined where they can be."""
    for _, alike in groupby(pieces, lambda piece: (piece.parse, piece.arguments[1:]) if piece.joins else object()):
        yield from _parsed_as_one(list(alike))


def _parsed_as_one(pieces: list[Piece]) -> list[Triples]:
    if len(pieces) > 1:
        first, *others = pieces[0].arguments
        data = b"\n".join(piece.arguments[0].read().rstrip(b"\r\n") for piece in pieces)
        with suppress(InputError):  # Each is then parsed alone, so that the error names its own file and line.
            return [pieces[0].parse(first._replace(data=data, prefix=b""), *others)]
    return [piece.parse(*piece.arguments) for piece in pieces]


def piece_size(size: int, tasks: int, most: int = PIECE, least: int = 2**16) -> int:
    """How much of an input goes into one piece, so that every task gets one."""
    return max(1, min(most, max(least, size // tasks + least // 16)))
