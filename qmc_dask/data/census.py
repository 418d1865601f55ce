"""What each column of a wide table holds, in bounded room. Its scale is recognised from that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qmc_dask.errors import MAX_LEVELS
from qmc_dask.kernels.vectors import Array

from .levels import MOST_LEVELS_BY_DEFAULT

ENDS = 4  # Of many distinct values, so many are kept at each end. All but one of them could stand apart.


@dataclass(frozen=True)
class Census:
    names: Array  # The columns' ids as text.
    sizes: Array  # Of each one's numbers.
    are_whole: Array
    are_complete: Array  # Whether all of a column's distinct numbers are listed below, and not only the ends.
    columns: Array  # For each distinct number, rising.
    values: Array
    counts: Array
    words: dict[str, Counter[str]]  # For a column that has any. Of more than `MAX_LEVELS`, only some.
    orders: dict[str, list[str]]  # The words of a column whose type gives their order.
    has_empty_cells: bool = False

    @classmethod
    def of(cls, names: Array, numbers: Array, words: dict[str, Counter[str]], orders: dict[str, list[str]]) -> Census:
        """`numbers` has a line for each column, with NaN for blanks and words."""
        rising = np.sort(numbers, axis=1)
        is_first = ~np.isnan(rising)
        sizes = is_first.sum(axis=1)
        is_first[:, 1:] &= rising[:, 1:] != rising[:, :-1]
        are_whole = np.count_nonzero(np.floor(rising) == rising, axis=1) == sizes
        firsts = np.flatnonzero(is_first)
        ends = np.arange(len(names)) * numbers.shape[1] + sizes
        kept, are_complete = _kept(is_first.sum(axis=1), are_whole, np.ones(len(names), bool))
        columns = firsts[kept] // numbers.shape[1]
        counts = np.minimum(np.append(firsts, numbers.size)[kept + 1], ends[columns]) - firsts[kept]
        return cls(names, sizes, are_whole, are_complete, columns, rising.ravel()[firsts[kept]], counts, words, orders)

    @classmethod
    def merge(cls, parts: Sequence[Census]) -> Census | None:
        if len(parts) < 2:
            return parts[0] if parts else None
        names = np.array(list(dict.fromkeys(name for part in parts for name in part.names)), object)
        place = {name: j for j, name in enumerate(names)}
        sizes, (are_whole, are_complete) = np.zeros(len(names), np.int64), np.ones((2, len(names)), bool)
        listed, words = [], dict[str, Counter[str]]()
        for part in parts:
            own = np.array([place[name] for name in part.names], np.intp)
            sizes[own] += part.sizes
            are_whole[own] &= part.are_whole
            are_complete[own] &= part.are_complete
            listed.append(own[part.columns] + 1j * part.values)  # Complex numbers sort as pairs do.
            for name, found in part.words.items():
                words[name] = Counter(dict((words.get(name, Counter()) + found).most_common(MAX_LEVELS + 1)))
        pairs, codes = np.unique(np.concatenate(listed), return_inverse=True)
        counts = np.bincount(codes, np.concatenate([part.counts for part in parts]), len(pairs))
        columns = pairs.real.astype(np.intp)
        kept, are_complete = _kept(np.bincount(columns, minlength=len(names)), are_whole, are_complete)
        orders = {name: order for part in parts for name, order in part.orders.items()}
        listing, has_empty_cells = (
            (columns[kept], pairs.imag[kept], counts[kept]),
            any(x.has_empty_cells for x in parts),
        )
        return cls(names, sizes, are_whole, are_complete, *listing, words, orders, has_empty_cells)

    @cached_property
    def starts(self) -> Array:
        """Column j has the distinct numbers ``starts[j]:starts[j + 1]``."""
        return self.columns.searchsorted(np.arange(len(self.names) + 1))

    @cached_property
    def have_few_levels(self) -> Array:
        return self.are_complete & (np.diff(self.starts) <= MOST_LEVELS_BY_DEFAULT)

    def numbers(self, column: int) -> tuple[Array, Array]:
        """The distinct ones, and their counts."""
        own = slice(*self.starts[column : column + 2])
        return self.values[own], self.counts[own]


def _kept(distinct: Array, are_whole: Array, were_complete: Array) -> tuple[Array, Array]:
    """Which to list, of the distinct numbers of all columns end to end; and whether that is all of each column's."""
    are_complete = were_complete & (distinct <= np.where(are_whole, MAX_LEVELS, MOST_LEVELS_BY_DEFAULT))
    sizes = np.where(are_complete, distinct, np.minimum(distinct, 2 * ENDS))
    ranks = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    skipped = np.repeat(distinct - sizes, sizes) * (ranks >= ENDS)
    return np.repeat(distinct.cumsum() - distinct, sizes) + ranks + skipped, are_complete
