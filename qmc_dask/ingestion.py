"""Turn any source into `Observations`, in three rounds of tasks and bounded memory.

1. Parse each piece, and report its distinct ids and values. The driver merges these into tables.
2. Translate each piece to indices, and deal its entries to the chunks of rows.
3. Sort each chunk, keep the last of any duplicates, and write it.

Between rounds, arrays wait in memory or, when a store is being written, in files inside its draft.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from . import ids, readers, storage
from .blocks import ClusterRunner, Runner, choose_runner
from .display import progress_bar, say
from .errors import MAX_DIMENSION, InputError
from .ids import Coded, Ids
from .kernels import assembly
from .kernels.block import Block
from .observations import Labels, Observations, gather_chunks, publish
from .preflight import check_cluster
from .readers import Options, Piece, Source, Triples, checks
from .readers.triples import NONE, PIECE, join, weights_of

STORED_CHUNK = 2_000_000  # Entries; Zarr costs milliseconds per array, so stored chunks are large.
MEMORY_CHUNK = 500_000  # Small enough to be sorted within the processor's cache.
SAMPLE = 1024  # One entry in so many helps to place the chunks' bounds.


def ingest(
    source: Any,
    path: storage.Location | None = None,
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
        Where tasks run. A store is written by the active Dask client, if there is one.
    progress
        Show progress and what was recognised. By default, only in a terminal or a notebook.
    **options
        How to read the source: see `qmc_dask.Options`.
    """
    reading = Options(**options)
    runner = choose_runner(threads, client) if path else Runner(threads)
    with storage.Draft(path, "store", force) if path else nullcontext() as draft:
        if draft and isinstance(runner, ClusterRunner):
            check_cluster(runner, f"{draft.folder}/zarr.json")
        spill = f"{draft.folder}/spill" if draft else None
        survey = _read(readers.sources(source, reading, runner.slots()), runner, spill, progress)
        data = _assemble(survey, _labels(survey, reading), runner, draft, progress)
        if spill:
            storage.remove(spill)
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


def as_observations(data: Any, **options: Any) -> Observations:
    """`data` itself if it is observations or a store, and otherwise what `ingest` reads into memory."""
    reading = {name: value for name, value in options.items() if name not in ("threads", "progress")}
    if readers.is_stored(data) and not reading:
        return data if isinstance(data, Observations) else Observations.open(data)
    return ingest(data, **options)


class Shelved(NamedTuple):
    """An array that waits in a file, from which any task can read a slice."""

    url: str
    dtype: np.dtype

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        system, path = storage.filesystem(self.url)
        size = self.dtype.itemsize
        content = b"" if start == stop else system.cat_file(path, start * size, stop and stop * size)
        return np.frombuffer(bytearray(content), self.dtype)


def _shelve(array: Any, url: str | None) -> Any:
    if url is None or not len(array):
        return array
    if isinstance(array, pa.Array):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema([("id", array.type)])) as writer:
            writer.write_batch(pa.record_batch([array], ["id"]))
        return (_shelve(np.frombuffer(sink.getvalue(), np.uint8), url),)
    storage.write_bytes(url, array.tobytes())
    return Shelved(url, array.dtype)


def _fetch(shelved: Any, start: int = 0, stop: int | None = None) -> Any:
    if isinstance(shelved, Shelved):
        return shelved.read(start, stop)
    if isinstance(shelved, tuple):
        return pa.ipc.open_stream(pa.py_buffer(shelved[0].read())).read_next_batch()[0]
    return shelved[start:stop]


class Parsed(NamedTuple):
    """What the first round says of a piece."""

    arrays: list[Any]  # Shelved: codes and distinct values of rows, columns and values, then weights.
    distinct: tuple[Ids, Ids]
    samples: tuple[Ids, Ids]
    spectrum: checks.Spectrum
    ranges: checks.Ranges | None
    size: int
    missing: int
    unnamed: int
    weighted: bool


@dataclass
class Survey:
    """What the driver knows after the first round. Only the id tables grow with the input."""

    sources: list[Source] = field(default_factory=list)
    pieces: list[tuple[list[Any], int]] = field(default_factory=list)  # Arrays, and the shift of row ids.
    tables: tuple[list[Ids], list[Ids]] = field(default_factory=lambda: ([], []))
    samples: tuple[list[Ids], list[Ids]] = field(default_factory=lambda: ([], []))
    spectra: list[checks.Spectrum] = field(default_factory=list)
    ranges: list[checks.Ranges] = field(default_factory=list)
    size: int = 0
    missing: int = 0
    unnamed: int = 0
    weighted: bool = False

    def add(self, parsed: Parsed) -> None:
        shift = self.unnamed if parsed.unnamed else 0
        self.pieces.append((parsed.arrays, shift))
        for side, table in enumerate(self.tables):
            moved = side == 0 and shift
            table.append(parsed.distinct[side] + shift if moved else parsed.distinct[side])
            self.samples[side].append(parsed.samples[side] + shift if moved else parsed.samples[side])
            if sum(map(len, table[1:])) > max(2 * len(table[0]), 10**6):
                table[:] = [ids.union(table)]
        self.spectra = [checks.Spectrum.merge([*self.spectra, parsed.spectrum])]
        self.ranges = [checks.Ranges.merge([*self.ranges, parsed.ranges])] if parsed.ranges else self.ranges
        self.size, self.missing = self.size + parsed.size, self.missing + parsed.missing
        self.unnamed, self.weighted = self.unnamed + parsed.unnamed, self.weighted or parsed.weighted

    def describe(self) -> str:
        others = len(self.sources) - 1
        return self.sources[0].description + f" (and {others:,} more file{'s' * (others > 1)})" * (others > 0)


def _read(sources: Iterable[Source], runner: Runner, spill: str | None, progress: bool | None) -> Survey:
    survey = Survey()

    def jobs() -> Iterator[tuple[Any, ...]]:
        """Small pieces share a task, so that thousands of small files cost no more than one large file."""
        batch: list[Piece] = []
        number = size = 0
        for source in sources:
            survey.sources.append(source._replace(pieces=()))
            for piece in source.pieces:
                batch.append(piece)
                size += piece.size
                if size >= PIECE // 2:
                    yield (spill and f"{spill}/parsed{number}", source.wide, batch[:-1], piece.parse, *piece.arguments)
                    batch, number, size = [], number + 1, 0
        if batch:
            yield spill and f"{spill}/parsed{number}", source.wide, batch[:-1], piece.parse, *piece.arguments

    with progress_bar("Reading", " entries", progress, unit_scale=True) as bar:
        for parsed in runner.each(_parse, jobs()):
            survey.add(parsed)
            bar.update(parsed.size)
    return survey


def _parse(url: str | None, wide: bool, earlier: list[Piece], parse: Any, *arguments: Any) -> Parsed:
    triples = join([*(piece.parse(*piece.arguments) for piece in earlier), parse(*arguments)])
    rows, columns, values = triples[:3]
    # Levels fit in a byte, which matters while every piece of a large input is waiting.
    codes = values.codes.astype(np.uint8) if len(values.distinct) <= 256 else values.codes
    arrays = [*rows, *columns, codes, values.distinct, triples.weights]
    step = max(1, min(SAMPLE, triples.size // 256))
    picks = np.arange(0, triples.size, step)
    picks = np.minimum(picks + picks * 7919 // step % step, triples.size - 1)  # A plain stride could follow one column.
    return Parsed(
        [_shelve(array, url and f"{url}.{k}") for k, array in enumerate(arrays)],
        (rows.distinct, columns.distinct),
        (_pick(rows, picks), _pick(columns, picks)),
        checks.Spectrum.of(triples),
        checks.Ranges.of(triples) if wide else None,
        triples.size,
        triples.missing,
        triples.unnamed,
        len(triples.weights) > 0,
    )


def _pick(side: Coded, picks: np.ndarray) -> Ids:
    return side.distinct.take(side.codes[picks])


def _labels(survey: Survey, options: Options) -> Labels:
    """The final ids and levels, once the input has passed every check."""
    if not survey.size:
        detail = f"all {survey.missing:,} values are missing" if survey.missing else "it is empty, or has only a header"
        raise InputError(f"There are no observations: {detail}. ({survey.describe()})")
    promised = [source.expected for source in survey.sources if source.expected is not None]
    if len(promised) == len(survey.sources) and sum(promised) != survey.size + survey.missing:
        raise InputError(
            f"{survey.describe()}: the header promises {sum(promised):,} entries, "
            f"but there are {survey.size + survey.missing:,}."
        )
    for side, table in enumerate(survey.tables):
        table[:] = [ids.union([*table, *(np.arange(s.shape[side]) for s in survey.sources if s.shape)])]
        if len(table[0]) > MAX_DIMENSION:
            raise InputError(f"{len(table[0]):,} ids are past the limit of {MAX_DIMENSION:,} rows or columns.")
    (rows,), (columns,), (spectrum,) = *survey.tables, survey.spectra
    declared = len(options.declared) > 0
    if not options.as_is and any(source.positional for source in survey.sources):
        checks.check_long(rows, columns, spectrum, survey.size)
    if not options.as_is and not declared:
        if len(spectrum.values) == 1:
            raise InputError(
                f"Every value is {spectrum.values[0]:g}, so there is nothing to learn. "
                f"Are the right columns in use? ({survey.describe()})"
            )
        if survey.ranges:
            checks.check_scales(survey.ranges[0], spectrum)
        checks.check_missing_code(spectrum, survey.size)
    levels = options.declared if declared else spectrum.values[: len(spectrum.values) * spectrum.complete]
    if levels.dtype != object and (levels % 1 == 0).all() and (abs(levels) < 2**53).all():
        levels = levels.astype(np.int64)
    transposed = len(columns) > len(rows)
    long, short = (columns, rows) if transposed else (rows, columns)
    return Labels(ids.to_array(long), ids.to_array(short), transposed, levels, declared)


def _assemble(
    survey: Survey, labels: Labels, runner: Runner, draft: storage.Draft | None, progress: bool | None
) -> Observations:
    spill = f"{draft.folder}/spill" if draft else None
    tables, side = [table[0] for table in survey.tables], int(labels.transposed)
    wanted = -(-survey.size // (STORED_CHUNK if draft else MEMORY_CHUNK))
    n_chunks = wanted if wanted < 2 else -(-wanted // runner.slots()) * runner.slots()
    sample = np.sort(ids.positions(ids.concatenate(survey.samples[side]), tables[side]))
    bounds = np.unique([0, *sample[np.arange(1, n_chunks) * len(sample) // n_chunks], len(labels.long_ids)])
    shelved = [_shelve(table, spill and f"{spill}/ids{k}") for k, table in enumerate(tables)]
    plan = Plan(shelved, labels.numbers, labels.transposed, bounds, survey.weighted)

    def jobs() -> Iterator[tuple[Any, ...]]:
        for number in range(len(survey.pieces)):  # Each piece is let go as soon as it is dealt.
            yield plan, *survey.pieces.pop(0), spill and f"{spill}/dealt{number}"

    with progress_bar("Sorting", " steps", progress, total=len(survey.pieces) + len(bounds) - 1) as bar:
        dealt = [hand for hand in runner.each(_deal, jobs()) if bar.update() or True]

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
    fetched = [_fetch(array) for array in arrays]
    triples = Triples(
        Coded(*fetched[0:2]), Coded(*fetched[2:4]), Coded(*fetched[4:6]), fetched[6], unnamed=shift
    ).shifted(shift)
    sides = [
        Coded(side.codes, ids.positions(side.distinct, _fetch(table)))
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
    return [_shelve(array, url and f"{url}.{k}") for k, array in enumerate(dealt)], starts


def _merge(slices: list[tuple[list[Any], int, int]], first: int, height: int, width: int) -> Block:
    rows, columns, observed, weights = (
        np.concatenate([_fetch(arrays[k], start, stop) for arrays, start, stop in slices]) for k in range(4)
    )
    starts, columns, order = assembly.arrange(rows, columns, height, width)
    return Block.of(
        first, starts, columns, assembly.take(observed, order), assembly.take(weights, order) if len(weights) else NONE
    )
