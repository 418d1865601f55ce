"""The second and third rounds of an ingest: deal each piece's entries to the chunks, and sort each chunk."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids, intervals
from qmc_dask.data.ids import Ids
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations, gather
from qmc_dask.data.triples import Triples
from qmc_dask.display import progress_bar
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block
from qmc_dask.parallel.records import cut_rows, join_rows
from qmc_dask.parallel.runners import Runner
from qmc_dask.store.groups import Draft

from .scan import IdTable, Scan
from .spill import Spill, fetch, put_aside

STORED_CHUNK = 2_000_000  # Entries; Zarr costs milliseconds per array, so stored chunks are large.
ID_RUN = 2**20  # Ids of a table that a worker holds at a time.
MEMORY_CHUNK = 500_000  # Small enough to be sorted within the processor's cache.


class IdRun(NamedTuple):
    """A part of a sorted table of ids."""

    start: int
    ids: Ids  # Put aside.


class Plan(NamedTuple):
    """What the second round needs to know of the whole input."""

    long_ids: list[IdRun]
    short_ids: list[IdRun]
    transposed: bool
    levels: Levels
    bounds: np.ndarray  # Chunk k holds the rows from bounds[k] up to bounds[k + 1].
    is_weighted: bool
    is_timed: bool
    are_intervals: bool


class Entries(NamedTuple):
    rows: np.ndarray  # Counted from the first of their chunk.
    columns: np.ndarray
    observed: np.ndarray
    weights: np.ndarray | None
    times: np.ndarray | None


class Hand(NamedTuple):
    """What one piece deals to one chunk."""

    entries: Entries  # All of the piece's, put aside.
    start: int
    stop: int


def merge(
    scan: Scan, labels: Labels, runner: Runner, draft: Draft | None, spill: Spill, progress: bool | None
) -> Observations:
    long, short = labels.orient(scan.rows, scan.columns)
    bounds = _chunk_bounds(long, -(-scan.size // (STORED_CHUNK if draft else MEMORY_CHUNK)), runner.slots())
    long_ids, short_ids = _runs(long.ids, spill.shared_url("long")), _runs(short.ids, spill.shared_url("short"))
    plan = Plan(
        long_ids,
        short_ids,
        labels.transposed,
        labels.levels,
        bounds,
        scan.is_weighted,
        scan.is_timed,
        labels.are_intervals,
    )

    def jobs() -> Iterator[tuple[Any, ...]]:
        for number in range(len(scan.pieces)):  # Each piece is let go as soon as it is dealt.
            yield *scan.pieces.pop(0), spill.url("dealt", number)
            bar.update()

    def makers(dealt: list[tuple[Entries, np.ndarray]]) -> Iterator[Callable[[], Block]]:
        for k, (first, stop) in enumerate(pairwise(bounds.tolist())):
            hands = [Hand(entries, int(starts[k]), int(starts[k + 1])) for entries, starts in dealt]
            yield partial(_sort, hands, first, stop - first, len(labels.short_ids))
            bar.update()

    with progress_bar("Sorting", " steps", progress, total=len(scan.pieces) + len(bounds) - 1) as bar:
        return gather(labels, makers(list(runner.each(_deal, jobs(), plan))), runner, draft)


def _chunk_bounds(long: IdTable, wanted: int, slots: int) -> np.ndarray:
    """Bounds with about as many entries between each two, by the sample; and as many chunks for every slot."""
    n_chunks = wanted if wanted < 2 else -(-wanted // slots) * slots
    sample = np.sort(ids.positions(ids.concatenate(long.samples), long.ids))
    return np.unique([0, *sample[np.arange(1, n_chunks) * len(sample) // n_chunks], len(long.ids)])


def _runs(table: Ids, url: str | None) -> list[IdRun]:
    step = ID_RUN if url else len(table)
    return [IdRun(k, put_aside(table[k : k + step], url and f"{url}{k}")) for k in range(0, len(table), step)]


def _positions(wanted: Ids, runs: list[IdRun]) -> np.ndarray:
    """Where each id stands in the table that the runs make up."""
    if len(runs) == 1:
        return ids.positions(wanted, fetch(runs[0].ids))
    positions = np.empty(len(wanted), np.uint32)
    for run in runs:
        table = fetch(run.ids)
        here = ids.between(wanted, table[0], table[-1])
        positions[here] = ids.positions(wanted.take(here), table) + np.uint32(run.start)
    return positions


def _deal(plan: Plan, piece: Triples, first_line: int, url: str | None) -> tuple[Entries, np.ndarray]:
    """A piece's entries in order of chunk, and where each chunk's start. Only distinct values are translated."""
    triples = fetch(piece).shifted(first_line)
    long, short = (triples.columns, triples.rows) if plan.transposed else (triples.rows, triples.columns)
    rows = _positions(long.distinct, plan.long_ids)
    columns = _positions(short.distinct, plan.short_ids)
    chunks = (np.searchsorted(plan.bounds, rows, "right") - 1).astype(np.uint32)
    starts, places = assembly.places(chunks, long.codes, len(plan.bounds) - 1)

    def dealt(array: np.ndarray) -> np.ndarray:
        return assembly.put(array, np.arange(triples.size, dtype=np.uint32), places)

    values = triples.values.distinct
    observed = intervals.as_intervals(values) if plan.are_intervals else plan.levels.encode(values)
    entries = Entries(
        rows=assembly.put((rows - plan.bounds[chunks]).astype(np.uint32), long.codes, places),
        columns=assembly.put(columns, short.codes, places),
        observed=assembly.put(observed, triples.values.codes, places),
        weights=dealt(triples.weights_or_ones) if plan.is_weighted else None,
        times=dealt(triples.times_or_nans) if plan.is_timed else None,
    )
    return put_aside(entries, url), starts


def _sort(hands: list[Hand], first: int, height: int, width: int) -> Block:
    """One chunk, with the latest of any duplicates."""
    entries = join_rows([cut_rows(*hand) for hand in hands])
    starts, columns, order = assembly.arrange(entries.rows, entries.columns, height, width, entries.times)
    weights, times = (None if x is None else assembly.take(x, order) for x in (entries.weights, entries.times))
    return Block.of(first, starts, columns, assembly.take(entries.observed, order), weights, times)
