"""Turn any source into `Observations`, in three rounds of tasks and bounded memory.

1. Parse each piece, and report its distinct ids and values. The driver merges these into tables.
2. Translate each piece to indices, and deal its entries to the chunks of rows.
3. Sort each chunk, keep the last of any duplicates, and write it.

When a store is being written, all but the first few pieces wait between rounds in files inside its draft.
"""

import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.ids import Coded
from qmc_dask.data.observations import Labels, Observations, gather_chunks, publish
from qmc_dask.display import progress_bar, say
from qmc_dask.errors import InputError
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import ClusterRunner, Runner, choose_runner
from qmc_dask.store import groups, locations
from qmc_dask.store.locations import Location

from . import readers
from .checks import guesses
from .checks.strays import Strays
from .scan import Survey, read, settle
from .spill import HELD, Spill, fetch, shelve
from .values import NONE, Triples, weights_of

STORED_CHUNK = 2_000_000  # Entries; Zarr costs milliseconds per array, so stored chunks are large.
MEMORY_CHUNK = 500_000  # Small enough to be sorted within the processor's cache.
LARGE_FILES = 2**28  # Bytes of raw input past which it is sorted on disk, and not in memory.


def ingest(
    source: Any,
    path: Location | None = None,
    *,
    force: bool = False,
    threads: int | None = None,
    client: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Observations:
    """Read observations from files, frames or arrays.

    Parameters
    ----------
    source
        A file, folder, glob or URL, or a list of them; a ``(rows, columns, values[, weights])`` tuple; a
        pandas, Arrow or Dask frame; a sparse matrix; or a NumPy matrix with NaN or a mask.
    path
        Where to write a store. Without it the observations stay in memory.
    force
        Replace an older store at `path`.
    threads, client
        Where tasks run. By default a store is written by the active Dask client, if there is one.
    progress
        Show progress and what was recognised. By default, only in a terminal or a notebook.
    **options
        How to read the source: see `qmc_dask.Options`.
    """
    reading = readers.options_for(source, **options)
    runner = choose_runner(threads, client) if path or client is not None else Runner(threads)
    if path:
        locations.check_apart([path], readers.places(source))
    with groups.Draft(path, "store", force) if path else nullcontext() as draft:
        if draft and isinstance(runner, ClusterRunner):
            check_cluster(runner, f"{draft.folder}/zarr.json")
        spill = Spill(f"{draft.folder}/spill" if draft else None, held=0 if isinstance(runner, ClusterRunner) else HELD)
        survey = read(readers.sources(source, reading, runner.slots()), runner, reading, spill, progress)
        try:
            labels = settle(survey, reading)
        except Strays as strays:
            raise _first_of(strays, source, reading, runner) from None
        data = _assemble(survey, labels, runner, draft, spill, progress)
        if spill.folder:
            locations.remove(spill.folder)
        guesses.check_duplicates(survey.sources, survey.size, survey.size - len(data))
        notes = {
            "duplicates": survey.size - data.n_observations,
            "missing": survey.missing,
            "source": survey.describe(),
        }
        data = publish(data, draft, notes)
    say(
        f"{notes['source']}\n{data.n_observations:,} observations in {data.n_rows:,} × {data.n_columns:,}; "
        f"{survey.missing:,} missing, {data.duplicates:,} duplicates",
        progress,
    )
    return data


def as_observations(
    data: Any, runner: Runner | None = None, progress: bool | None = None, **options: Any
) -> Observations:
    """`data` itself if it is observations or a store, and otherwise what `ingest` reads, for use by `runner`.

    Large files go to a temporary store, if that is in view of the tasks.
    """
    if readers.is_stored(data) and not options:
        return data if isinstance(data, Observations) else Observations.open(data)
    runner = runner or Runner()
    if not runner.is_local() or readers.size_on_disk(data) < LARGE_FILES:
        return ingest(data, threads=runner.threads, progress=progress, **options)
    folder = tempfile.TemporaryDirectory(prefix="qmc-dask-", ignore_cleanup_errors=True)
    with ExitStack() as unless_done:
        unless_done.callback(folder.cleanup)
        stored = ingest(data, f"{folder.name}/data.zarr", threads=runner.threads, progress=progress, **options)
        weakref.finalize(stored, unless_done.pop_all().close)
    return stored


@contextmanager
def without_options() -> Iterator[None]:
    """For reading a second input, for which the user has no way to give the options that an error may advise."""
    try:
        yield
    except InputError as error:
        if " --" not in str(error):
            raise
        raise InputError(f"{error} Those are options of ingest: read this input into a store first.") from None


def _first_of(strays: Strays, source: Any, reading: readers.Options, runner: Runner) -> InputError:
    """The error with its file and line. Only the whole input shows which values stand apart, so it is read again."""
    try:
        deque(readers.stream(source, replace(reading, refused=(strays.values, strays.reason)), runner), maxlen=0)
    except InputError as located:
        return located
    return strays


def _assemble(
    survey: Survey, labels: Labels, runner: Runner, draft: groups.Draft | None, spill: Spill, progress: bool | None
) -> Observations:
    tables, side = [table[0] for table in survey.tables], int(labels.transposed)
    wanted = -(-survey.size // (STORED_CHUNK if draft else MEMORY_CHUNK))
    n_chunks = wanted if wanted < 2 else -(-wanted // runner.slots()) * runner.slots()
    sample = np.sort(ids.positions(ids.concatenate(survey.samples[side]), tables[side]))
    bounds = np.unique([0, *sample[np.arange(1, n_chunks) * len(sample) // n_chunks], len(labels.long_ids)])
    shelved = [shelve(table, spill.shared_url(f"ids{k}")) for k, table in enumerate(tables)]
    plan = Plan(shelved, labels.numbers, labels.transposed, bounds, survey.weighted)

    def jobs() -> Iterator[tuple[Any, ...]]:
        for number in range(len(survey.pieces)):  # Each piece is let go as soon as it is dealt.
            yield plan, *survey.pieces.pop(0), spill.url("dealt", number)
            bar.update()

    with progress_bar("Sorting", " steps", progress, total=len(survey.pieces) + len(bounds) - 1) as bar:
        dealt = list(runner.each(_deal, jobs()))

        def makers() -> Iterator[Any]:
            for k, (first, stop) in enumerate(pairwise(bounds.tolist())):
                slices = [(arrays, int(starts[k]), int(starts[k + 1])) for arrays, starts in dealt]
                yield partial(_merge, slices, first, stop - first, len(labels.short_ids))
                bar.update()

        return gather_chunks(labels, makers(), draft, runner)


class Plan(NamedTuple):
    """What the second round needs to know of the whole input."""

    tables: list[Any]
    levels: np.ndarray
    transposed: bool
    bounds: np.ndarray
    weighted: bool


def _deal(plan: Plan, arrays: list[Any], shift: int, url: str | None) -> tuple[list[Any], np.ndarray]:
    """A piece's rows (within their chunk), columns, values and weights, in order of chunk; and each chunk's start."""
    fetched = [fetch(array) for array in arrays]
    triples = Triples(
        Coded(*fetched[0:2]), Coded(*fetched[2:4]), Coded(*fetched[4:6]), fetched[6], unnamed=shift
    ).shifted(shift)
    sides = [
        Coded(side.codes, ids.positions(side.distinct, fetch(table)))
        for side, table in zip(triples[:2], plan.tables, strict=True)
    ]
    rows, columns = sides[::-1] if plan.transposed else sides
    chunk = (np.searchsorted(plan.bounds, rows.distinct, "right") - 1).astype(np.uint32)
    rows = Coded(rows.codes, (rows.distinct - plan.bounds[chunk]).astype(np.uint32))
    values = triples.values
    if len(plan.levels):
        values = Coded(values.codes, np.searchsorted(plan.levels, values.distinct).astype(np.uint8))
    starts, places = assembly.places(chunk, rows.codes, len(plan.bounds) - 1)
    dealt = [assembly.put(side.distinct, side.codes, places) for side in (rows, columns, values)]
    dealt.append(
        assembly.put(weights_of(triples), np.arange(triples.size, dtype=np.uint32), places) if plan.weighted else NONE
    )
    return [shelve(array, url and f"{url}.{k}") for k, array in enumerate(dealt)], starts


def _merge(slices: list[tuple[list[Any], int, int]], first: int, height: int, width: int) -> Block:
    rows, columns, observed, weights = (
        np.concatenate([fetch(arrays[k], start, stop) for arrays, start, stop in slices]) for k in range(4)
    )
    starts, columns, order = assembly.arrange(rows, columns, height, width)
    return Block.of(
        first, starts, columns, assembly.take(observed, order), assembly.take(weights, order) if len(weights) else NONE
    )
