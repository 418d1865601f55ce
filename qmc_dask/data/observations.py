"""Observed entries in row blocks, in memory or in a store."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
lazy import pandas as pd

from qmc_dask.display import Summarised
from qmc_dask.errors import InputError
from qmc_dask.kernels.block import Block, join
from qmc_dask.parallel.choice import choose_runner
from qmc_dask.parallel.layouts import Bounds
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import locations
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.locations import Location

from . import schema
from .chunks import (
    Chunk,
    StoredChunk,
    has_times,
    load_chunk,
    only_columns,
    read_columns,
    read_rows,
)
from .labels import Labels
from .scales import Scale
from .splitting import AtRandom, ByTime, Last, LastInColumns, Split, check_last, part_of
from .tally import Tally, make_chunks

BLOCK_SIZE = 4_000_000  # Observations in a block of a fit, unless the columns are too many for that.
COPYING = 5e-8  # About the seconds that it takes to make and store an observation.
ROW_WORK = 16  # A row costs as much as so many entries.


def even_cuts(counts: np.ndarray, parts: int) -> list[int]:
    """Where to cut rows with these numbers of entries, so that the parts take equal work."""
    return _even_cuts(_work_before(counts), parts)


def _even_cuts(work: np.ndarray, parts: int) -> list[int]:
    return list(np.searchsorted(work, np.ceil(np.linspace(0, work[-1], parts + 1)).astype(np.int64)).tolist())


def _work_before(counts: np.ndarray) -> np.ndarray:
    """For each row, and for the end. It is computed in place, as the rows may be very many."""
    work = np.zeros(len(counts) + 1, np.int64)
    np.add(counts, ROW_WORK, out=work[1:])
    return work.cumsum(out=work)


@dataclass(frozen=True, eq=False, repr=False)
class Observations(Summarised):
    """The observed entries of a matrix, with their ids and levels. `qmc_dask.ingest` makes them."""

    labels: Labels
    tally: Tally
    chunks: tuple[Chunk, ...]
    notes: dict[str, Any] = field(default_factory=dict)
    stored: Stored | None = None

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' ids, sorted: int64 if all are whole numbers, and otherwise text."""
        return self.labels.row_ids

    @property
    def column_ids(self) -> np.ndarray:
        """The columns' ids, likewise."""
        return self.labels.column_ids

    @property
    def shape(self) -> tuple[int, int]:
        """`n_rows` and `n_columns`."""
        return self.n_rows, self.n_columns

    @property
    def n_rows(self) -> int:
        """How many row ids there are, with any that have no observation."""
        return len(self.row_ids)

    @property
    def n_columns(self) -> int:
        """How many column ids there are."""
        return len(self.column_ids)

    @cached_property
    def n_observations(self) -> int:
        """How many entries are observed."""
        return int(self.tally.short_counts.sum())

    @property
    def levels(self) -> np.ndarray | None:
        """The distinct values in order, or None for real values."""
        return self.labels.levels.values_or_none

    @property
    def scales(self) -> dict[str, Scale]:
        """Each column's `kind` and `levels`, by its id as text. It is empty if all share one scale."""
        return dict(self.labels.scales.by_name)

    @property
    def duplicates(self) -> int:
        """How many input entries gave way to a later one for the same row and column."""
        return int(self.notes.get("duplicates", 0))

    def __len__(self) -> int:
        return self.n_observations

    def summary(self) -> dict[str, Any]:
        """The size, the levels with their counts, and what was recognised in the source."""
        return (
            {
                "n_rows": self.n_rows,
                "n_columns": self.n_columns,
                "n_observations": self.n_observations,
                "levels": None if self.levels is None else self.levels.tolist(),
                "level_counts": None if self.levels is None else self.tally.level_counts.tolist(),
                "duplicates": self.duplicates,
                "missing": int(self.notes.get("missing", 0)),
                "weighted": self.tally.mean_weight > 0,
            }
            | self.labels.scales.summary()
            | self.notes
        )

    @cached_property
    def fingerprint(self) -> str:
        """By which a checkpoint knows its data."""
        return schema.fingerprint(self.labels, self.tally, self.chunks)

    @property
    def chunk_rows(self) -> list[int]:
        return [*(chunk.first for chunk in self.chunks), len(self.labels.long_ids)]

    def fingerprint_in(self, chunk_rows: list[int]) -> str:
        """The one that it would have in other chunks, as when the same file is read by more threads."""
        if chunk_rows == self.chunk_rows or chunk_rows[-1] != self.chunk_rows[-1]:
            return self.fingerprint
        return schema.fingerprint(self.labels, self.tally, (self.reader(*ends)() for ends in pairwise(chunk_rows)))

    @property
    def counts_for_tasks(self) -> tuple[Any, Any]:
        """The counts of each side, which tasks read from the store if it has them and they are many."""
        is_whole = self.stored and isinstance(self.chunks[0], StoredChunk)
        return schema.lazy_counts(self.stored, self.tally) if self.stored and is_whole else self.tally.counts

    def reader(self, start: int, stop: int, with_times: bool = False) -> Callable[[], Block]:
        """A call that loads rows ``start:stop`` of the longer side, and carries no more than it needs."""
        chunks = [c for c in self.chunks if c.first < stop and start < c.first + c.height] or [self.chunks[0]]
        near = [load_chunk(c, with_times).cut(start, stop) if isinstance(c, Block) else c for c in chunks]
        return partial(read_rows, near, start, stop, with_times)

    def column_reader(self, start: int, stop: int, with_times: bool = False) -> Callable[[], Block]:
        """A call that loads columns ``start:stop`` as the rows of a block. From a store it reads every chunk."""
        near = [
            only_columns(load_chunk(c, with_times), start, stop) if isinstance(c, Block) else c for c in self.chunks
        ]
        return partial(read_columns, near, start, stop, with_times)

    def bounds(self, slots: int) -> Bounds:
        """For each slot, the row bounds of its blocks."""
        before = _work_before(self.tally.long_counts)
        # Within a slot, cut where chunks do, so that streaming reads each chunk once.
        seams = np.array([chunk.first for chunk in self.chunks])
        size = max(BLOCK_SIZE, 16 * len(self.labels.short_ids))
        parts = []
        for start, stop in pairwise(_even_cuts(before, slots)):
            inside = seams[(seams > start) & (seams < stop)]
            work = before[inside] - before[start]
            parts.append([start, *inside[np.flatnonzero(np.diff(work // size, prepend=0))].tolist(), stop])
        return parts

    def split(
        self,
        test: float = 0.1,
        seed: int = 0,
        *,
        by: str = "random",
        paths: tuple[Location, Location] | None = None,
        force: bool = False,
    ) -> tuple[Observations, Observations]:
        """Hold out the share `test` of the observations. Both parts keep all ids and levels.

        By "random" each has that probability. By "time" they are the latest of all. By "last" they are each row's
        latest, at least one and never all; `test` may then be a whole number of them.

        They are written to `paths` (train, test) if given, and otherwise stay in memory.
        """
        locations.check_apart(paths or (), self._places)
        runner = choose_runner(work=lambda: COPYING * len(self)) if paths else Runner()
        with ExitStack() as stack:  # Neither is published until both are whole.
            drafts = [stack.enter_context(Draft(path, "store", force)) for path in paths] if paths else [None, None]
            split = self._split(by, test, seed, runner)
            train = gather(self.labels, self._part(split, held_out=False), runner, drafts[0])
            held_out = gather(self.labels, self._part(split, held_out=True), runner, drafts[1])
            return publish(train, drafts[0], {}), publish(held_out, drafts[1], {})

    def split_in_place(self, test: float, seed: int, runner: Runner) -> tuple[Observations, Observations]:
        """As `split`, for a fit."""
        split = AtRandom.draw(self.chunks, len(self), test, seed, self.for_one_pass(runner))
        train, held_out = (self.derive(self._part(split, x, with_times=False), runner) for x in (False, True))
        return train, held_out

    def derive(
        self, makers: Iterable[Callable[[], Block]], runner: Runner, labels: Labels | None = None
    ) -> Observations:
        """With a call that remakes each chunk. What comes of a store is not held, but made whenever it is read."""
        labels = labels or self.labels
        tally, chunks = make_chunks(labels, makers, self.for_one_pass(runner), None, derived=self.stored is not None)
        return Observations(labels, tally, chunks, stored=self.stored)

    def for_one_pass(self, runner: Runner) -> Runner:
        """For one pass over the chunks. Those in memory are not worth sending to a cluster for that."""
        return Runner() if runner.is_cluster and self.stored is None else runner

    def in_memory(self) -> Observations:
        return replace(self, chunks=tuple(load_chunk(x, with_times=True) for x in self.chunks), stored=None)

    def save(self, path: Location, *, force: bool = False) -> Observations:
        """Write a store, and return the observations as read from it."""
        locations.check_apart([path], self._places)
        return build(
            self.labels,
            [partial(load_chunk, chunk, with_times=True) for chunk in self.chunks],
            len(self),
            path,
            force,
            self.notes,
        )

    @property
    def _places(self) -> list[str]:
        return [self.stored.url] if self.stored else []

    def _split(self, by: str, test: float, seed: int, runner: Runner) -> Split:
        if by == "random":
            return AtRandom.draw(self.chunks, len(self), test, seed, runner)
        if by not in ("time", "last"):
            raise InputError(f"by must be 'random', 'time' or 'last', not {by!r}.")
        if not any(map(has_times, self.chunks)):
            raise InputError("These observations have no times. Name their column with --time, as they are read.")
        if by == "time":
            return ByTime.find(self.chunks, len(self), test, runner)
        if not self.labels.transposed:
            return Last(check_last(test))
        ends = pairwise(even_cuts(self.tally.short_counts, -(-len(self) // (4 * BLOCK_SIZE))))
        return LastInColumns.find((self.column_reader(*x, with_times=True) for x in ends), check_last(test), runner)

    def _part(self, split: Split, held_out: bool, with_times: bool = True) -> list[Callable[[], Block]]:
        return [partial(part_of, chunk, split, held_out, with_times) for chunk in self.chunks]

    def to_frame(self, times: bool = False) -> pd.DataFrame:
        """Every observation in memory, as columns row, column, value or else lower and upper, and any weight.

        With `times` there is also any time, in which a date is Unix seconds.
        """
        block = join([load_chunk(chunk, times) for chunk in self.chunks])
        rows, columns = self.labels.orient(self.labels.long_ids[block.rows], self.labels.short_ids[block.columns])
        values = self.labels.scales.values_of(self.column_ids, block.columns, self.labels.levels.decode(block.observed))
        observed = {"lower": values.real, "upper": values.imag} if self.labels.are_intervals else {"value": values}
        frame = pd.DataFrame({"row": rows, "column": columns} | observed)
        return frame.assign(**{name: x for name, x in [("weight", block.weights), ("time", block.times)] if len(x)})

    @classmethod
    def open(cls, path: Location) -> Observations:
        """The observations in a store. Only ids and counts are read now."""
        stored = Stored.open(path, "store")
        labels, tally = schema.read_labels(stored), schema.read_tally(stored)
        return cls(labels, tally, schema.stored_chunks(stored, labels, tally), stored.meta["notes"], stored)


def build(
    labels: Labels,
    makers: Iterable[Callable[[], Block]],
    size: int,
    path: Location | None = None,
    force: bool = False,
    notes: dict[str, Any] | None = None,
) -> Observations:
    """Observations from calls that make consecutive blocks, of `size` entries in all, run as tasks."""
    runner = choose_runner(work=lambda: COPYING * size) if path else Runner()
    with Draft(path, "store", force) if path else nullcontext() as draft:
        return publish(gather(labels, makers, runner, draft), draft, notes or {})


def gather(labels: Labels, makers: Iterable[Callable[[], Block]], runner: Runner, draft: Draft | None) -> Observations:
    """The first half of `build`: make the chunks, in the draft if there is one."""
    tally, chunks = make_chunks(labels, makers, runner, draft.folder if draft else None)
    return Observations(labels, tally, chunks)


def publish(data: Observations, draft: Draft | None, notes: dict[str, Any]) -> Observations:
    """The second half: attach the notes, and publish any draft."""
    if draft is None:
        return replace(data, notes=notes)
    stored = schema.write(draft, data.labels, data.tally, data.chunks, notes)
    return Observations(data.labels, data.tally, schema.stored_chunks(stored, data.labels, data.tally), notes, stored)
