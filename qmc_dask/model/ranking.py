"""Each row's best columns, leaving out what the row has seen."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.chunks import load_chunk
from qmc_dask.data.index import Index
from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.kernels import dense
from qmc_dask.kernels.block import Block, group, join
from qmc_dask.kernels.vectors import Array

from .axes import Axis


class SeenRows(NamedTuple):
    """What some rows have seen. It carries no more than it must, so it can go to a worker."""

    rows: Array  # Their positions in the blocks, or −1.
    readers: list[Callable[[], Block]]

    def hider(self, places: Array) -> Callable[[Array, slice], None]:
        """A call that sets the bits of some of these rows, given the model's place for each column of the blocks."""
        blocks = [read() for read in self.readers]

        def hide(hidden: Array, some: slice) -> None:
            for block in blocks:
                dense.hide(hidden, self.rows[some] - block.first, block.starts, block.columns, places)

        return hide


class Seen:
    """Observations by the user's row, whichever side they are blocked by. Chunks load as they are needed."""

    def __init__(self, data: Observations) -> None:
        self.data, self.index = data, Index(data.row_ids)
        self._load = lru_cache(4)(lambda k: load_chunk(data.chunks[k]))
        self.places = lru_cache(1)(lambda columns: columns.find(ids.from_array(data.column_ids)))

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


class Folded:
    """What was folded in counts as seen too. It is sorted only if someone asks for recommendations."""

    def __init__(self, triples: Triples) -> None:
        self.rows, self.columns = triples.rows, triples.columns

    @cached_property
    def _pattern(self) -> tuple[Index, Block]:
        rows, columns = self.rows, self.columns
        table = ids.union([rows.distinct])
        starts, order = group(ids.positions(rows.distinct, table)[rows.codes], len(table))
        return Index(ids.to_array(table)), Block.of(0, starts, columns.codes[order], np.empty(0))

    def places(self, columns: Axis) -> Array:
        return columns.find(self.columns.distinct)

    def of(self, row_ids: ids.Ids, is_sent: bool) -> SeenRows:
        index, block = self._pattern
        return _within(block, index.find(row_ids))


def _within(block: Block, rows: Array) -> SeenRows:
    known = rows[rows >= 0]
    return SeenRows(rows, [partial(load_chunk, block.cut(known.min(), known.max() + 1))] if len(known) else [])


class SeenSoFar(NamedTuple):
    """What a model knows that its rows have seen. It is never saved."""

    fitted: Seen | None = None
    folded: tuple[Folded, ...] = ()


def best_columns(left: Array, panels: Array, n: int, hidden: Array) -> tuple[Array, Array]:
    """The n highest scores of each row against `dense.panels`, and their columns, which are −1 past the last.

    `hidden` has a bit for each entry, set for those that are ruled out.
    """
    scores, columns = np.full((len(left), n), -np.inf, left.dtype), np.full((len(left), n), -1)
    dense.keep_best(left, panels, hidden, scores, columns, np.empty((4, panels.shape[2]), left.dtype))
    dense.sort_heaps(scores, columns)
    return scores, columns


def hidden_entries(n_rows: int, n_columns: int, barred: Array | None = None) -> Array:
    """The bits for `best_columns`, before any row's own. `barred` marks the columns that no row may be given."""
    common = np.ones(n_columns // 16 * 16 + 16, bool)  # The padding of the last panel is ruled out too.
    common[:n_columns] = False if barred is None else barred
    return np.tile(np.packbits(common, bitorder="little"), (n_rows, 1))


def gains(columns: Array, relevant: Array, wanted: Array) -> Array:
    """Summed NDCG and recall of lists of columns, given as bits which ones each row wanted, and how many."""
    safe, discounts = np.maximum(columns, 0), 1 / np.log2(np.arange(columns.shape[1]) + 2)
    hits = np.where(columns < 0, 0, np.take_along_axis(relevant, safe >> 3, axis=1) >> (safe & 7) & 1)
    ideal = discounts.cumsum()[np.minimum(wanted, len(discounts)) - 1]
    return np.array([(hits @ discounts / ideal).sum(), (hits.sum(axis=1) / wanted).sum()])
