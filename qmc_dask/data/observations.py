"""Observed entries in row blocks, in memory or in a store.

Inside the package "row" means the longer side, which is the blocked one. `transposed` says whether
that is the user's columns. Public attributes always use the user's orientation.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qmc_dask.display import Summarised
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block, join
from qmc_dask.parallel.blocks import add
from qmc_dask.parallel.runners import Runner, choose_runner
from qmc_dask.store import groups, locations
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.locations import Location

from .chunks import (
    PARTS,
    Chunk,
    DerivedChunk,
    StoredChunk,
    entries_of,
    load_chunk,
    only_columns,
    read_columns,
    read_rows,
)
from .splitting import Split

if TYPE_CHECKING:
    import pandas as pd

BLOCK_SIZE = 4_000_000  # Observations in a block of a fit, unless the columns are too many for that.
ROW_WORK = 16  # A row costs as much as so many entries.


def even_cuts(counts: np.ndarray, parts: int) -> list[int]:
    """Where to cut rows with these numbers of entries, so that the parts take equal work."""
    work = np.append(0, (counts + ROW_WORK).cumsum(dtype=np.int64))
    return list(np.searchsorted(work, np.linspace(0, work[-1], parts + 1)).tolist())


def level_numbers(levels: np.ndarray) -> np.ndarray:
    """The levels as floats. Text levels count from zero."""
    return np.arange(len(levels), dtype=float) if levels.dtype == object else levels.astype(float)


class Labels(NamedTuple):
    """What indices and level codes stand for."""

    long_ids: np.ndarray  # int64, or objects that are str
    short_ids: np.ndarray
    transposed: bool
    levels: np.ndarray  # Numbers or text, in order; empty for real values.
    declared: bool = False  # Whether the user gave the levels.

    @property
    def numbers(self) -> np.ndarray:
        return level_numbers(self.levels)

    def orient(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Swap a pair between the user's order and ours."""
        return (b, a) if self.transposed else (a, b)


class Tally(NamedTuple):
    """What a fit needs to know of the data before it reads any."""

    long_counts: np.ndarray
    short_counts: np.ndarray
    level_counts: np.ndarray
    mean: float
    deviation: float
    mean_weight: float  # Zero when there are no weights.

    @property
    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.long_counts, self.short_counts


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
        return self.labels.orient(*self.labels[:2])[0]

    @property
    def column_ids(self) -> np.ndarray:
        return self.labels.orient(*self.labels[:2])[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.n_columns

    @property
    def n_rows(self) -> int:
        return len(self.row_ids)

    @property
    def n_columns(self) -> int:
        return len(self.column_ids)

    @cached_property
    def n_observations(self) -> int:
        return int(self.tally.short_counts.sum())

    @property
    def levels(self) -> np.ndarray | None:
        """The distinct values in order, or None for real values."""
        return self.labels.levels if len(self.labels.levels) else None

    @property
    def duplicates(self) -> int:
        """How many input entries gave way to a later one for the same row and column."""
        return int(self.notes.get("duplicates", 0))

    def __len__(self) -> int:
        return self.n_observations

    def summary(self) -> dict[str, Any]:
        return {
            "n_rows": self.n_rows,
            "n_columns": self.n_columns,
            "n_observations": self.n_observations,
            "levels": None if self.levels is None else self.levels.tolist(),
            "level_counts": None if self.levels is None else self.tally.level_counts.tolist(),
            "duplicates": self.duplicates,
            "missing": int(self.notes.get("missing", 0)),
            "weighted": self.tally.mean_weight > 0,
        } | self.notes

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the ids and entries, by which a checkpoint knows its data."""
        entries = [groups.Entry.of(array) for array in (*self.labels[:2], self.labels.levels, self.tally.long_counts)]
        entries += [entry for chunk in self.chunks for entry in entries_of(chunk)]
        return hashlib.sha256(repr(entries).encode()).hexdigest()

    def reader(self, start: int, stop: int) -> Callable[[], Block]:
        """A call that loads rows ``start:stop`` of the longer side, and carries no more than it needs."""
        chunks = [c for c in self.chunks if c.first < stop and start < c.first + c.height] or [self.chunks[0]]
        return partial(read_rows, [c.cut(start, stop) if isinstance(c, Block) else c for c in chunks], start, stop)

    def column_reader(self, start: int, stop: int) -> Callable[[], Block]:
        """A call that loads columns ``start:stop`` as the rows of a block. From a store it reads every chunk."""
        chunks = [only_columns(chunk, start, stop) if isinstance(chunk, Block) else chunk for chunk in self.chunks]
        return partial(read_columns, chunks, start, stop)

    def bounds(self, tasks: int) -> list[list[int]]:
        """For each task, the row bounds of its blocks."""
        before = np.append(0, self.tally.long_counts.cumsum(dtype=np.int64))
        # Within a task, cut where chunks do, so that streaming reads each chunk once.
        seams = np.array([chunk.first for chunk in self.chunks])
        size = max(BLOCK_SIZE, 16 * len(self.labels.short_ids))
        parts = []
        for start, stop in pairwise(even_cuts(self.tally.long_counts, tasks)):
            inside = seams[(seams > start) & (seams < stop)]
            work = before[inside] - before[start] + ROW_WORK * (inside - start)
            parts.append([start, *inside[np.flatnonzero(np.diff(work // size, prepend=0))].tolist(), stop])
        return parts

    def split(
        self, test: float = 0.1, seed: int = 0, *, paths: tuple[Location, Location] | None = None, force: bool = False
    ) -> tuple["Observations", "Observations"]:
        """Hold out each observation with probability `test`. Both parts keep all ids and levels.

        They are written to `paths` (train, test) if given, and otherwise stay in memory.
        """
        locations.check_apart(paths or (), self._places)
        runner = choose_runner() if paths else Runner()
        with ExitStack() as stack:  # Neither is published until both are whole.
            drafts = [stack.enter_context(Draft(path, "store", force)) for path in paths] if paths else [None, None]
            split = Split.draw(self.chunks, len(self), test, seed, runner)
            train = gather_chunks(self.labels, self._part(split, held_out=False), drafts[0], runner)
            held_out = gather_chunks(self.labels, self._part(split, held_out=True), drafts[1], runner)
            return publish(train, drafts[0], {}), publish(held_out, drafts[1], {})

    def split_in_place(self, test: float, seed: int, runner: Runner) -> tuple["Observations", "Observations"]:
        """As `split`, for a fit. The parts of a store are not held, but picked from it whenever they are read."""
        if self.stored is None:
            return self.split(test, seed)
        split = Split.draw(self.chunks, len(self), test, seed, runner)
        train, held_out = (
            replace(gather_chunks(self.labels, self._part(split, side), None, runner, derived=True), stored=self.stored)
            for side in (False, True)
        )
        return train, held_out

    def in_memory(self) -> "Observations":
        return replace(self, chunks=tuple(map(load_chunk, self.chunks)), stored=None)

    def save(self, path: Location, *, force: bool = False) -> "Observations":
        """Write a store, and return the observations as read from it."""
        locations.check_apart([path], self._places)
        return build(self.labels, [partial(load_chunk, chunk) for chunk in self.chunks], path, force, self.notes)

    @property
    def _places(self) -> list[str]:
        return [self.stored.url] if self.stored else []

    def _part(self, split: Split, held_out: bool) -> list[Callable[[], Block]]:
        return [partial(split.part, chunk, held_out) for chunk in self.chunks]

    def to_frame(self) -> "pd.DataFrame":
        """Every observation in memory, as columns row, column and value (and weight)."""
        import pandas as pd

        block = join([load_chunk(chunk) for chunk in self.chunks])
        rows, columns = self.labels.orient(self.labels.long_ids[block.rows], self.labels.short_ids[block.columns])
        values = block.values if self.levels is None else self.levels[block.levels]
        weights = {"weight": block.weights} if len(block.weights) else {}
        return pd.DataFrame({"row": rows, "column": columns, "value": values} | weights)

    @classmethod
    def open(cls, path: Location) -> "Observations":
        """The observations in a store. Only ids and counts are read now."""
        stored = Stored.open(path, "store")
        meta, read = stored.meta, stored.read
        levels = np.array(meta["levels"], dtype=object if meta["text_levels"] else None)
        labels = Labels(read("long_ids"), read("short_ids"), meta["transposed"], levels, meta["declared"])
        counts = np.array(meta["level_counts"], np.int64)
        tally = Tally(read("long_counts"), read("short_counts"), counts, *(meta[name] for name in Tally._fields[3:]))
        return cls(labels, tally, _stored_chunks(stored, labels, tally), meta["notes"], stored)


def build(
    labels: Labels,
    makers: Iterable[Callable[[], Block]],
    path: Location | None = None,
    force: bool = False,
    notes: dict[str, Any] | None = None,
) -> Observations:
    """Observations from calls that make consecutive blocks, run as tasks."""
    runner = choose_runner() if path else Runner()
    with Draft(path, "store", force) if path else nullcontext() as draft:
        return publish(gather_chunks(labels, makers, draft, runner), draft, notes or {})


def gather_chunks(
    labels: Labels, makers: Iterable[Callable[[], Block]], draft: Draft | None, runner: Runner, derived: bool = False
) -> Observations:
    """Make and tally the blocks. They are written into the draft, or if `derived` let go, or else kept."""
    width, n_levels = len(labels.short_ids), len(labels.levels)
    jobs = ((make, draft and draft.folder, f"chunk{k}", width, n_levels, derived) for k, make in enumerate(makers))
    chunks, counts, moments, totals = [], [], [], None
    for chunk, sums, moment in runner.each(_make_chunk, jobs):
        chunks.append(chunk)
        counts.append(chunk.counts.astype(np.uint32))
        moments.append(moment)
        totals = sums if totals is None else add(totals, sums)
    assert totals is not None
    short_counts, level_counts, weight = totals
    if n_levels:
        moments = [(n, value, 0.0) for n, value in zip(level_counts, labels.numbers, strict=True)]
    n, mean, squares = reduce(_pool_moments, moments)
    tally = Tally(
        np.concatenate(counts),
        short_counts,
        level_counts,
        float(mean),
        math.sqrt(squares / max(n, 1)),
        float(weight / max(n, 1)),
    )
    return Observations(labels, tally, tuple(chunks))


def publish(data: Observations, draft: Draft | None, notes: dict[str, Any]) -> Observations:
    """Attach notes to freshly gathered observations, and publish their draft if there is one."""
    labels, tally = data.labels, data.tally
    if draft is None:
        return Observations(labels, tally, data.chunks, notes)
    names = "long_ids", "short_ids", "long_counts", "short_counts"
    jobs = ((draft.folder, name, getattr(labels if name.endswith("ids") else tally, name)) for name in names)
    draft.entries |= dict(zip(names, Runner().each(groups.write_array, jobs), strict=True))  # Each waits for the disk.
    for chunk in data.chunks:
        assert isinstance(chunk, StoredChunk)
        draft.entries |= {f"{chunk.name}.{part}": entry for part, entry in chunk.entries.items()}
    meta = {
        "transposed": labels.transposed,
        "levels": labels.levels.tolist(),
        "text_levels": labels.levels.dtype == object,
        "declared": labels.declared,
        "level_counts": tally.level_counts.tolist(),
        "chunk_rows": [*(chunk.first for chunk in data.chunks), len(labels.long_ids)],
        "notes": notes,
    }
    stored = draft.publish(meta | {name: float(getattr(tally, name)) for name in Tally._fields[3:]})
    return Observations(labels, tally, _stored_chunks(stored, labels, tally), notes, stored)


def _stored_chunks(stored: Stored, labels: Labels, tally: Tally) -> tuple[StoredChunk, ...]:
    def chunk(name: str, start: int, stop: int) -> StoredChunk:
        entries = {part: stored.entries[key] for part in PARTS if (key := f"{name}.{part}") in stored.entries}
        counts = tally.long_counts[start:stop]
        return StoredChunk(stored.folder, name, entries, start, counts, len(labels.short_ids), len(labels.levels))

    return tuple(chunk(f"chunk{k}", *span) for k, span in enumerate(pairwise(stored.meta["chunk_rows"])))


def _make_chunk(
    make: Callable[[], Block], folder: str | None, name: str, width: int, n_levels: int, derived: bool
) -> tuple[Chunk, Any, Any]:
    block = make()
    sums = (
        assembly.count(block.columns, width),
        assembly.count(block.levels, n_levels),
        float(block.weights.sum(dtype=float)),
    )
    real = block.values
    moments = (len(real), real.mean(), real.var() * len(real)) if len(real) else (0, 0.0, 0.0)
    if folder:
        return StoredChunk.write(block, folder, name, width, n_levels), sums, moments
    return DerivedChunk.of(make, block) if derived else block, sums, moments


def _pool_moments(a: tuple[int, float, float], b: tuple[int, float, float]) -> tuple[int, float, float]:
    """Count, mean and sum of squared deviations of two samples together, without cancellation."""
    n, gap = a[0] + b[0], b[1] - a[1]
    return (n, a[1] + gap * b[0] / n, a[2] + b[2] + gap * gap * a[0] * b[0] / n) if a[0] else b
