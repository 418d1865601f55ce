"""The first round of an ingest: parse every piece, and learn the ids and values of the whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.census import Census
from qmc_dask.data.ids import Ids
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.triples import Triples, join
from qmc_dask.display import counted, progress_bar
from qmc_dask.errors import MAX_LEVELS
from qmc_dask.parallel import memory
from qmc_dask.parallel.runners import Runner

from .checks.strays import Histogram
from .options import Options
from .pieces import PIECE, Piece, Source, parsed
from .spill import Spill, put_aside

SAMPLE = 1024  # One entry in so many helps to place the chunks' bounds.


class IdsSeen(NamedTuple):
    """The row ids, or the column ids, of one piece."""

    distinct: Ids
    sample: Ids  # As often as entries have them.

    def shifted(self, offset: int) -> IdsSeen:
        return IdsSeen(self.distinct + offset, self.sample + offset)


class Parsed(NamedTuple):
    """What a task says of a piece."""

    triples: Triples  # Put aside, so only its counts can be used.
    size: int
    rows: IdsSeen
    columns: IdsSeen
    histogram: Histogram


@dataclass
class IdTable:
    """The row ids, or the column ids, of all the pieces so far."""

    ids: Ids = field(default_factory=lambda: np.empty(0, np.int64))  # Sorted, and each once, as of the last `merge`.
    waiting: list[Ids] = field(default_factory=list)
    samples: list[Ids] = field(default_factory=list)

    def add(self, seen: IdsSeen) -> None:
        self.waiting.append(seen.distinct)
        self.samples.append(seen.sample)
        if sum(map(len, self.waiting)) > max(len(self.ids) // 8, 500_000):  # Seldom enough for the work to stay linear.
            self.merge()

    def merge(self, more: Iterable[Ids] = ()) -> None:
        self.waiting += more
        if self.waiting:
            memory.make_room(sum(part.nbytes for part in self.waiting))
            self.waiting, new = [], ids.union(self.waiting)
            runs, self.ids = ids.interleaved(self.ids, new), new[:0]  # Two copies are enough at once.
            memory.make_room(sum(run.nbytes for run in runs))
            self.ids = ids.concatenate(runs)


@dataclass
class Scan:
    """What the driver knows after the first round. Only the tables of ids grow with the input."""

    sources: list[Source] = field(default_factory=list)
    pieces: list[tuple[Triples, int]] = field(default_factory=list)  # Each with the number of its first line.
    rows: IdTable = field(default_factory=IdTable)
    columns: IdTable = field(default_factory=IdTable)
    histogram: Histogram = field(default_factory=lambda: Histogram.among(np.empty(0)))
    census: Census | None = None
    size: int = 0
    missing: int = 0
    numbered: int = 0
    mirrored: int = 0
    is_weighted: bool = False
    is_timed: bool = False

    def add(self, parsed: Parsed) -> None:
        triples = parsed.triples
        self.pieces.append((triples._replace(census=None), self.numbered))
        self.rows.add(parsed.rows.shifted(self.numbered) if triples.numbered else parsed.rows)
        self.columns.add(parsed.columns)
        self.histogram = Histogram.merge([self.histogram, parsed.histogram])
        self.census = Census.merge([census for census in (self.census, triples.census) if census])
        self.size += parsed.size
        self.missing += triples.missing
        self.numbered += triples.numbered
        self.mirrored += triples.mirrored
        self.is_weighted |= triples.weights is not None
        self.is_timed |= triples.times is not None

    def describe(self) -> str:
        first, *others = self.sources
        return f"{first.description} (and {counted(len(others), 'more file')})" if others else first.description

    def labels(self, options: Options) -> Labels:
        memory.make_room(self.rows.ids.nbytes + self.columns.ids.nbytes)
        rows, columns = ids.to_array(self.rows.ids), ids.to_array(self.columns.ids)
        if options.scales:
            return Labels(rows, columns, False, Levels(), options.scales.only(columns))
        levels = (options.declared or self._levels_found()).whole_if_possible()
        are_intervals = options.has_intervals or any(source.has_intervals for source in self.sources)
        is_wide = len(columns) > len(rows)
        long, short = (columns, rows) if is_wide else (rows, columns)
        return Labels(long, short, is_wide, levels, options.scales, are_intervals)

    def _levels_found(self) -> Levels:
        """The distinct values, with any that a store has kept unused; or none, if they are too many."""
        values = np.union1d(self.histogram.values, [level for source in self.sources for level in source.levels])
        return Levels(values) if self.histogram.complete and len(values) <= MAX_LEVELS else Levels()


def scan(sources: Iterable[Source], runner: Runner, spill: Spill, progress: bool | None) -> Scan:
    found = Scan()

    def pieces() -> Iterator[Piece]:
        for source in sources:
            found.sources.append(source._replace(pieces=()))
            yield from source.pieces

    # A batch's last piece is spelled out, since a lazy Dask value must be an argument of the task itself.
    jobs = (
        (spill.url("parsed", number), earlier, last._replace(arguments=()), *last.arguments)
        for number, (*earlier, last) in enumerate(_batches(pieces()))
    )
    with progress_bar("Reading", " entries", progress, unit_scale=True) as bar:
        for result in runner.each(_parse, jobs):
            found.add(result)
            bar.update(result.size)
    if found.size:
        shapes = [source.shape for source in found.sources if source.shape]  # A matrix may have empty rows.
        found.rows.merge(np.arange(height) for height, _ in shapes)
        found.columns.merge(np.arange(width) for _, width in shapes)
    return found


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Small pieces share a task, so that thousands of small files cost no more than one large file."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= PIECE // 2:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _parse(url: str | None, earlier: list[Piece], last: Piece, *arguments: Any) -> Parsed:
    triples = join(list(parsed([*earlier, last._replace(arguments=arguments)])))
    picks = _sample(triples.size)
    return Parsed(
        triples=put_aside(_narrowed(triples), url),
        size=triples.size,
        rows=IdsSeen(triples.rows.distinct, triples.rows.where(picks).decoded()),
        columns=IdsSeen(triples.columns.distinct, triples.columns.where(picks).decoded()),
        histogram=Histogram.of(triples),
    )


def _narrowed(triples: Triples) -> Triples:
    """Levels fit in a byte, which matters while every piece of a large input is waiting."""
    codes, distinct = triples.values
    return triples._replace(values=Coded(codes.astype(np.uint8), distinct)) if len(distinct) <= 256 else triples


def _sample(size: int) -> np.ndarray:
    """One entry from each stretch, at a place that varies: a plain stride could follow one column."""
    step = max(1, min(SAMPLE, size // 256))
    starts = np.arange(0, size, step)
    return np.minimum(starts + starts * 7919 // step % step, size - 1)
