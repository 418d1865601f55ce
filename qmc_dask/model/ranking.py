"""Each row's best columns, leaving out what the row has seen."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.chunks import load_chunk
from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.kernels import dense
from qmc_dask.kernels.block import Block, group, join
from qmc_dask.kernels.vectors import Array

from .axes import Axis


class Seen:
    """Observations by the user's row, whichever side they are blocked by. Chunks load as they are needed."""

    def __init__(self, data: Observations) -> None:
        self.data, self.index = data, ids.Index(data.row_ids)
        self._load = lru_cache(4)(lambda k: load_chunk(data.chunks[k]))
        self.places = lru_cache(1)(lambda columns: columns.find(ids.from_array(data.column_ids)))

    @cached_property
    def _by_row(self) -> Block:
        blocks = (load_chunk(chunk) for chunk in self.data.chunks)
        return join([Block.of(b.first, b.starts, b.columns, np.empty(0)) for b in blocks]).transposed(self.data.n_rows)

    @cached_property
    def _firsts(self) -> Array:
        return np.array([chunk.first for chunk in self.data.chunks])

    def blocks(self, rows: Array) -> list[Block]:
        """The blocks that hold these positions of the data's rows."""
        if self.data.labels.transposed:
            return [self._by_row]
        return [self._load(k) for k in set((self._firsts.searchsorted(rows[rows >= 0], "right") - 1).tolist())]

    def hide(self, hidden: Array, row_ids: ids.Ids, columns: Axis) -> None:
        rows = self.index.find(row_ids)
        for block in self.blocks(rows):
            dense.hide(hidden, rows - block.first, block.starts, block.columns, self.places(columns))


class Folded:
    """What was folded in counts as seen too. It is sorted only if someone asks for recommendations."""

    def __init__(self, triples: Triples) -> None:
        self.rows, self.columns = triples.rows, triples.columns

    @cached_property
    def _pattern(self) -> tuple[ids.Index, Array, Array]:
        rows, columns = self.rows, self.columns
        table = ids.union([rows.distinct])
        starts, order = group(ids.positions(rows.distinct, table)[rows.codes], len(table))
        return ids.Index(ids.to_array(table)), starts, columns.codes[order]

    def hide(self, hidden: Array, row_ids: ids.Ids, columns: Axis) -> None:
        index, starts, codes = self._pattern
        dense.hide(hidden, index.find(row_ids), starts, codes, columns.find(self.columns.distinct))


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


def hidden_entries(
    row_ids: ids.Ids, columns: Axis, seen: Sequence[Seen | Folded], barred: Array | None = None
) -> Array:
    """The bits for `best_columns`. `barred` marks the columns that no row may be given."""
    common = np.ones(len(columns) // 16 * 16 + 16, bool)  # The padding of the last panel is ruled out too.
    common[: len(columns)] = False if barred is None else barred
    hidden = np.tile(np.packbits(common, bitorder="little"), (len(row_ids), 1))
    for source in seen:
        source.hide(hidden, row_ids, columns)
    return hidden


def gains(columns: Array, relevant: Array, wanted: Array) -> Array:
    """Summed NDCG and recall of lists of columns, given as bits which ones each row wanted, and how many."""
    safe, discounts = np.maximum(columns, 0), 1 / np.log2(np.arange(columns.shape[1]) + 2)
    hits = np.where(columns < 0, 0, np.take_along_axis(relevant, safe >> 3, axis=1) >> (safe & 7) & 1)
    ideal = discounts.cumsum()[np.minimum(wanted, len(discounts)) - 1]
    return np.array([(hits @ discounts / ideal).sum(), (hits.sum(axis=1) / wanted).sum()])
