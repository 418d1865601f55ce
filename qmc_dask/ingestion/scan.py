"""The first round of an ingest: parse every piece, and learn the ids and levels of the whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.ids import Coded, Ids
from qmc_dask.data.observations import Labels
from qmc_dask.display import progress_bar
from qmc_dask.errors import MAX_DIMENSION, MAX_LEVELS, InputError
from qmc_dask.parallel.runners import Runner

from .checks import guesses
from .checks.ranges import Ranges, check_scales
from .checks.strays import Spectrum, check_strays, warn_of_rare_end
from .options import Options
from .spill import Spill, shelve
from .values import PIECE, Piece, Source, join

SAMPLE = 1024  # One entry in so many helps to place the chunks' bounds.


class Parsed(NamedTuple):
    """What the first round says of a piece."""

    arrays: list[Any]  # Shelved: codes and distinct values of rows, columns and values, then weights.
    distinct: tuple[Ids, Ids]
    samples: tuple[Ids, Ids]
    spectrum: Spectrum
    ranges: Ranges | None
    size: int
    missing: int
    unnamed: int
    mirrored: int
    weighted: bool


@dataclass
class Survey:
    """What the driver knows after the first round. Only the id tables grow with the input."""

    sources: list[Source] = field(default_factory=list)
    pieces: list[tuple[list[Any], int]] = field(default_factory=list)  # Arrays, and the shift of row ids.
    tables: tuple[list[Ids], list[Ids]] = field(default_factory=lambda: ([], []))
    samples: tuple[list[Ids], list[Ids]] = field(default_factory=lambda: ([], []))
    spectra: list[Spectrum] = field(default_factory=list)
    ranges: list[Ranges] = field(default_factory=list)
    size: int = 0
    missing: int = 0
    unnamed: int = 0
    mirrored: int = 0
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
        self.spectra = [Spectrum.merge([*self.spectra, parsed.spectrum])]
        self.ranges = [Ranges.merge([*self.ranges, parsed.ranges])] if parsed.ranges else self.ranges
        self.size, self.missing = self.size + parsed.size, self.missing + parsed.missing
        self.unnamed, self.mirrored = self.unnamed + parsed.unnamed, self.mirrored + parsed.mirrored
        self.weighted = self.weighted or parsed.weighted

    def describe(self) -> str:
        others = len(self.sources) - 1
        return self.sources[0].description + f" (and {others:,} more file{'s' * (others > 1)})" * (others > 0)


def read(sources: Iterable[Source], runner: Runner, options: Options, spill: Spill, progress: bool | None) -> Survey:
    survey, with_ranges = Survey(), options.wide and options.checks_values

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
                    yield spill.url("parsed", number), with_ranges, batch[:-1], piece.parse, *piece.arguments
                    batch, number, size = [], number + 1, 0
        if batch:
            yield spill.url("parsed", number), with_ranges, batch[:-1], piece.parse, *piece.arguments

    with progress_bar("Reading", " entries", progress, unit_scale=True) as bar:
        for parsed in runner.each(_parse, jobs()):
            survey.add(parsed)
            bar.update(parsed.size)
    return survey


def _parse(url: str | None, with_ranges: bool, earlier: list[Piece], parse: Any, *arguments: Any) -> Parsed:
    triples = join([*(piece.parse(*piece.arguments) for piece in earlier), parse(*arguments)])
    rows, columns, values = triples[:3]
    # Levels fit in a byte, which matters while every piece of a large input is waiting.
    codes = values.codes.astype(np.uint8) if len(values.distinct) <= 256 else values.codes
    arrays = [*rows, *columns, codes, values.distinct, triples.weights]
    step = max(1, min(SAMPLE, triples.size // 256))
    picks = np.arange(0, triples.size, step)
    picks = np.minimum(picks + picks * 7919 // step % step, triples.size - 1)  # A plain stride could follow one column.
    return Parsed(
        [shelve(array, url and f"{url}.{k}") for k, array in enumerate(arrays)],
        (rows.distinct, columns.distinct),
        (_pick(rows, picks), _pick(columns, picks)),
        Spectrum.of(triples),
        Ranges.of(triples) if with_ranges else None,
        triples.size,
        triples.missing,
        triples.unnamed,
        triples.mirrored,
        len(triples.weights) > 0,
    )


def _pick(side: Coded, picks: np.ndarray) -> Ids:
    return side.distinct.take(side.codes[picks])


def settle(survey: Survey, options: Options) -> Labels:
    """The final ids and levels, once the input has passed every check."""
    if not survey.size:
        detail = f"all {survey.missing:,} values are missing" if survey.missing else "it is empty, or has only a header"
        raise InputError(f"There are no observations: {detail}. ({survey.describe()})")
    promised = [source.expected for source in survey.sources if source.expected is not None]
    lines = survey.size + survey.missing - survey.mirrored
    if len(promised) == len(survey.sources) and sum(promised) != lines:
        raise InputError(
            f"{survey.describe()}: the header promises {sum(promised):,} entries, but there are {lines:,}."
        )
    for side, table in enumerate(survey.tables):
        table[:] = [ids.union([*table, *(np.arange(s.shape[side]) for s in survey.sources if s.shape)])]
        if len(table[0]) > MAX_DIMENSION:
            raise InputError(f"{len(table[0]):,} ids are past the limit of {MAX_DIMENSION:,} rows or columns.")
    (rows,), (columns,), (spectrum,) = *survey.tables, survey.spectra
    declared = len(options.declared) > 0
    guesses.check_order(survey.sources)
    guessed = [source.layout for source in survey.sources if source.layout and "column" in source.layout.guessed]
    if not options.as_is:
        if guessed:
            guesses.check_long(guessed[0], rows, columns, spectrum)
        guesses.warn_of_lookalikes("row", rows)
        guesses.warn_of_lookalikes("column", columns)
    if options.checks_values:
        _check_values(survey, options)
    levels = options.declared if declared else _levels(spectrum, survey.sources)
    if levels.dtype != object and (levels % 1 == 0).all() and (abs(levels) < 2**53).all():
        levels = levels.astype(np.int64)
    transposed = len(columns) > len(rows)
    long, short = (columns, rows) if transposed else (rows, columns)
    return Labels(ids.to_array(long), ids.to_array(short), transposed, levels, declared)


def _check_values(survey: Survey, options: Options) -> None:
    (spectrum,) = survey.spectra
    if len(spectrum.values) == 1:
        raise InputError(
            f"Every value is {spectrum.values[0]:g}, so there is nothing to learn. "
            f"Are the right columns in use? ({survey.describe()})"
        )
    layouts = [source.layout for source in survey.sources if source.layout]
    if survey.ranges and layouts:  # A matrix has no columns to drop.
        check_scales(survey.ranges[0], spectrum, layouts[0].has_header, options)
    check_strays(spectrum, options)
    warn_of_rare_end(spectrum, options)


def _levels(spectrum: Spectrum, sources: list[Source]) -> np.ndarray:
    """The distinct values, with any that a store has kept unused; or none, if they are too many."""
    levels = np.union1d(spectrum.values, [level for source in sources for level in source.levels])
    return levels if spectrum.complete and len(levels) <= MAX_LEVELS else levels[:0]
