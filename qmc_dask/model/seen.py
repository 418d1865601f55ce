"""What each row has seen. That is left out of its list, and tells what it would choose."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.chunks import load_chunk
from qmc_dask.data.index import Index
from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.data.triples import join as join_triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pipeline import read_for
from qmc_dask.kernels import assembly, best
from qmc_dask.kernels.block import Block, group, join
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.runners import Runner

from .axes import Axis

BITS = 2**26  # Entries in one batch of rows.

type Marker = Callable[[Array, slice], None]  # Sets the bits of some rows.
type Source = Seen | Folded


class SeenRows(NamedTuple):
    """What some rows have seen. It carries no more than it must, so it can go to a worker."""

    rows: Array  # Their positions in the blocks, or −1.
    readers: list[Callable[[], Block]]

    def marker(self, places: Array) -> Marker:
        """Given the model's place for each column of the blocks."""
        blocks = [read() for read in self.readers]

        def mark(bits: Array, some: slice) -> None:
            for block in blocks:
                best.mark(bits, self.rows[some] - block.first, block.starts, block.columns, places)

        return mark


class Seen:
    """Observations by the user's row, whichever side they are blocked by. Chunks load as they are needed."""

    def __init__(self, data: Observations) -> None:
        self.data, self.index = data, Index(data.row_ids)
        self._load = lru_cache(4)(lambda k: load_chunk(data.chunks[k]))
        self.places = lru_cache(1)(lambda columns: columns.find(ids.from_array(data.column_ids)))

    def has_any(self, row_ids: ids.Ids) -> bool:
        return bool((self.index.find(row_ids) >= 0).any())

    @cached_property
    def _by_row(self) -> Block:
        blocks = (load_chunk(chunk) for chunk in self.data.chunks)
        return join([Block.of(b.first, b.starts, b.columns, np.empty(0)) for b in blocks]).transposed(self.data.n_rows)

    @cached_property
    def _bounds(self) -> Array:
        return np.array(self.data.chunk_rows)

    def of(self, row_ids: ids.Ids, is_sent: bool) -> SeenRows:
        rows = self.index.find(row_ids)
        if self.data.labels.transposed:
            return _within(self._by_row, rows)
        known = rows[rows >= 0]
        chunks = np.unique(self._bounds.searchsorted(known, "right") - 1).tolist()
        if not is_sent:
            return SeenRows(rows, [partial(self._load, k) for k in chunks])
        ends = self._bounds.clip(known.min(initial=len(self.index.table)), known.max(initial=0) + 1).tolist()
        return SeenRows(rows, [self.data.reader(ends[k], ends[k + 1]) for k in chunks])


_KEPT = WeakKeyDictionary[Observations, Seen]()


class Folded:
    """Entries in memory, such as those that were folded in. They are sorted when they are first needed."""

    def __init__(self, triples: Triples) -> None:
        self.rows, self.columns = triples.rows, triples.columns

    @cached_property
    def _pattern(self) -> tuple[Index, Block]:
        table, block = by_row(self.rows, self.columns.codes)
        return Index(ids.to_array(table)), block

    @property
    def rows_and_counts(self) -> tuple[ids.Ids, Array]:
        """Each row's id, and in how many different columns it has entries."""
        (index, block), table = self._pattern, ids.union([self.columns.distinct])
        columns = ids.positions(self.columns.distinct, table)[block.columns]
        starts, _, _ = assembly.arrange(block.rows, columns, block.height, len(table))
        return ids.from_array(index.table), np.diff(starts)

    def has_any(self, row_ids: ids.Ids) -> bool:
        return bool((self._pattern[0].find(row_ids) >= 0).any())

    def places(self, columns: Axis) -> Array:
        return columns.find(self.columns.distinct)

    def of(self, row_ids: ids.Ids, is_sent: bool) -> SeenRows:
        index, block = self._pattern
        return _within(block, index.find(row_ids))


def by_row(rows: Coded, columns: Array) -> tuple[ids.Ids, Block]:
    """The rows' ids in order, and these entries as a block of those rows."""
    table = ids.union([rows.distinct])
    starts, order = group(ids.positions(rows.distinct, table)[rows.codes], len(table))
    return table, Block.of(0, starts, columns[order], np.empty(0))


def sources_in(seen: Any, as_clicks: bool, runner: Runner) -> tuple[Source, ...]:
    """Those who serve one row after another give a few arrays each time, or else the same observations again."""
    if isinstance(seen, list | set) and not readers.lists_inputs(seen):
        raise InputError("seen takes entries, as in seen=(rows, columns), and not only columns. exclude takes those.")
    if isinstance(seen, Observations):
        if seen not in _KEPT:
            _KEPT[seen] = Seen(replace(seen))  # A copy, or the value would keep its own key alive.
        return (_KEPT[seen],)
    if readers.is_stored(seen):
        return (Seen(Observations.open(seen)),)
    # In a matrix with no blanks, as in clicks, what is 0 has not been seen.
    is_full = type(seen) is np.ndarray and seen.dtype.kind in "biuf" and not np.isnan(seen).any()
    options = Options(as_is=True, clicks=as_clicks or is_full, pairs=not (as_clicks or is_full))
    if (isinstance(seen, tuple) and not readers.lists_inputs(seen)) or getattr(seen, "empty", False):
        pieces = list(readers.stream(seen, options, Runner()))
        return (Folded(join_triples(pieces)),) if pieces else ()
    return (Seen(read_for(runner, seen, options, None)),)


def _within(block: Block, rows: Array) -> SeenRows:
    known = rows[rows >= 0]
    return SeenRows(rows, [partial(load_chunk, block.cut(known.min(), known.max() + 1))] if len(known) else [])


class SeenSoFar(NamedTuple):
    """What a model knows that its rows have seen. It is never saved."""

    fitted: Seen | None = None
    later: tuple[Source, ...] = ()

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.fitted, *self.later) if self.fitted else self.later

    def including(self, more: Source) -> SeenSoFar:
        return self._replace(later=(*self.later, more))


def as_bits(marks: list[Marker], some: slice, height: int, width: int) -> Array:
    """A bit for each entry of some rows, set if any source has it."""
    bits = best.no_bits(height, width)
    for mark in marks:
        mark(bits, some)
    return bits


def row_batches(height: int, width: int) -> Iterator[slice]:
    """Rows whose bits are held at a time."""
    return slices(height, BITS // width)


def slices(size: int, step: int) -> Iterator[slice]:
    """At least one, of at least one."""
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, max(size, 1), step))
