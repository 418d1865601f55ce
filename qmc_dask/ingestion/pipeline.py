"""Turn any source into `Observations`, in three rounds of tasks and bounded memory.

1. `scan` parses each piece, and reports its distinct ids and values. The driver goes through the `checklist`.
   A wide table is scanned again if `recognition` finds that it is not all numbers on one scale.
2. `merge` translates each piece to indices, and deals its entries to the chunks of rows.
3. It then sorts each chunk, keeps the last of any duplicates, and writes it.

When a store is being written, all but the first few pieces `spill` between rounds to files inside its draft.
"""

import math
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from qmc_dask.data.observations import Observations, publish
from qmc_dask.display import say
from qmc_dask.errors import InputError
from qmc_dask.parallel import memory
from qmc_dask.parallel.choice import choose_runner
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import locations
from qmc_dask.store.groups import Draft
from qmc_dask.store.locations import Location

from . import readers
from .checklist import CHECKS
from .checks import guesses
from .checks.strays import Strays
from .layout.table import Layout
from .merge import merge
from .options import Options
from .pieces import Source
from .recognition import recognised
from .scan import scan
from .spill import HELD, Spill

SECONDS_PER_BYTE = 1e-8  # Roughly, to read raw input on one core.
MOST_NAMED = 200  # Columns of each kind.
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
        A file, folder, glob or URL, or a list of them; a ``(rows, columns[, values[, weights]])`` tuple; a
        pandas, Arrow or Dask frame; a sparse matrix; or a NumPy matrix with NaN or a mask.
    path
        Where to write a store. Without it the observations stay in memory.
    force
        Replace an older store at `path`.
    threads, client
        Where tasks run. By default on all cores, but a large store is written by any active Dask client.
    progress
        Show progress and what was recognised. By default, only in a terminal or a notebook.
    **options
        How to read the source: see `qmc_dask.Options`.
    """
    reading = readers.options_for(source, **options)
    runner = choose_runner(threads, client, _work(source)) if path or client is not None else Runner(threads)
    if not path:
        return read(source, reading, runner, progress)
    locations.check_apart([path], readers.places(source))
    with Draft(path, "store", force) as draft:
        return read(source, reading, runner, progress, draft)


def _work(source: Any) -> Callable[[], float]:
    """A Dask frame may well lie on the cluster already."""
    is_lazy = type(source).__module__.startswith("dask")
    return lambda: math.inf if is_lazy else SECONDS_PER_BYTE * readers.size_on_disk(source)


def read(
    source: Any, options: Options, runner: Runner, progress: bool | None, draft: Draft | None = None
) -> Observations:
    """The three rounds, into a draft or else into memory."""
    if draft:
        check_cluster(runner, f"{draft.folder}/zarr.json")
    spill = Spill(f"{draft.folder}/spill" if draft else None, held=0 if runner.is_cluster else HELD)
    try:
        first = replace(options, takes_census=options.needs_census)
        found = scan(readers.sources(source, first, runner.slots()), runner, spill, progress)
        if found.census and (known := recognised(found.census, _layout(found.sources), options)) is not options:
            del found
            found = scan(readers.sources(source, options := known, runner.slots()), runner, spill, progress)
        for check in CHECKS:
            check(found, options)
    except Strays as strays:
        raise _first_of(strays, source, options, runner) from None
    data = merge(found, found.labels(options), runner, draft, spill, progress)
    if spill.folder:
        locations.remove(spill.folder)
    duplicates = found.size - len(data)
    guesses.check_duplicates(found.sources, found.size, duplicates)
    if not (options.pairs or data.labels.levels.are_clicks):
        guesses.warn_of_unread_times(found.sources, duplicates)
    notes = {"duplicates": duplicates, "missing": found.missing, "source": found.describe()}
    del found  # Its tables of ids can be large.
    data = publish(data, draft, notes)
    say(
        f"{notes['source']}\n{len(data):,} observations in {data.n_rows:,} × {data.n_columns:,}; "
        f"{notes['missing']:,} missing, {duplicates:,} duplicates",
        progress,
    )
    for kind, names in data.labels.scales.summary().items():
        say(f"  {kind.replace('_', ' ')}: {', '.join(names[:MOST_NAMED])}{', …' * (len(names) > MOST_NAMED)}", progress)
    return data


def _layout(sources: list[Source]) -> Layout:
    return next(source.layout for source in sources if source.layout)


def as_observations(
    data: Any, runner: Runner | None = None, progress: bool | None = None, **options: Any
) -> Observations:
    """`data` itself if it is observations or a store, and otherwise what `ingest` reads, for use by `runner`."""
    if readers.is_stored(data) and not options:
        return data if isinstance(data, Observations) else Observations.open(data)
    return read_for(runner or Runner(), data, readers.options_for(data, **options), progress)


def read_for(runner: Runner, source: Any, options: Options, progress: bool | None) -> Observations:
    """Large files go to a temporary store, if that is in view of the runner's tasks."""
    threads = Runner(runner.threads)
    if not runner.is_local() or readers.size_on_disk(source) < LARGE_FILES:
        return read(source, options, threads, progress)
    folder = tempfile.TemporaryDirectory(prefix="qmc-dask-", ignore_cleanup_errors=True)
    with ExitStack() as unless_done:
        unless_done.callback(folder.cleanup)
        with Draft(f"{folder.name}/data.zarr", "store") as draft:
            stored = read(source, options, threads, progress, draft)
        weakref.finalize(stored, unless_done.pop_all().close)
    memory.release()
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


def _first_of(strays: Strays, source: Any, reading: Options, runner: Runner) -> InputError:
    """The error with its file and line. Only the whole input shows which values stand apart, so it is read again."""
    reading = replace(reading, refused=(strays.values, strays.reason), takes_census=reading.needs_census)
    try:
        deque(readers.stream(source, replace(reading, items=[strays.column]) if strays.column else reading, runner), 0)
    except InputError as located:
        return located
    return strays
