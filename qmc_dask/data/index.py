"""Finding ids in a table of them."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.store.arrays import StoredArray

from .ids import WHOLE, Ids, from_array, is_text, nfc, to_array


class Index:
    """Finds the positions of ids in a table, in any order."""

    def __init__(self, table: Any) -> None:
        self.table = table

    @staticmethod
    def of(table: np.ndarray | StoredArray) -> Index:
        return StoredIndex(table) if isinstance(table, StoredArray) else Index(table)

    def find(self, ids: Ids) -> np.ndarray:
        """Positions of canonical ids, and −1 for those that are not in the table."""
        if is_text(self.table):
            return self._find_text([nfc(str(x)) for x in to_array(ids).tolist()])
        if isinstance(ids, pa.Array):
            numbers = [int(x) if re.match(WHOLE, x) and abs(int(x)) < 2**63 else None for x in ids.to_pylist()]
            found = self._find_numbers(np.array([x or 0 for x in numbers], np.int64))
            return np.where([x is not None for x in numbers], found, -1)
        return self._find_numbers(ids)

    def _find_text(self, ids: list[str]) -> np.ndarray:
        find = self._by_text.get
        return np.array([find(text, -1) for text in ids], np.int64)

    def _find_numbers(self, ids: np.ndarray) -> np.ndarray:
        order, table = self._sorted
        at = np.minimum(table.searchsorted(ids), len(table) - 1)
        return np.where(table[at] == ids, at if order is None else order[at], -1)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """A model that was saved under an older Arrow holds its ids in the form NFD."""
        return {nfc(text): position for position, text in enumerate(self.table.tolist())}

    @cached_property
    def _sorted(self) -> tuple[np.ndarray | None, np.ndarray]:
        """Only ids that were folded in are out of order."""
        if (self.table[1:] > self.table[:-1]).all():
            return None, self.table
        order = self.table.argsort(kind="stable")
        return order, self.table[order]


class StoredIndex(Index):
    """For a table that stays in storage. It keeps only each chunk's least and greatest id."""

    def _find_text(self, ids: list[str]) -> np.ndarray:
        return self._search(np.array(ids, object))

    def _find_numbers(self, ids: np.ndarray) -> np.ndarray:
        return self._search(ids)

    def _search(self, ids: np.ndarray) -> np.ndarray:
        order, found = ids.argsort(), np.full(len(ids), -1)
        rising = ids[order]
        for chunk, least, greatest in self._fences:
            if len(some := order[rising.searchsorted(least) : rising.searchsorted(greatest, "right")]):
                inside = Index(self.table[chunk]).find(from_array(ids[some]))
                found[some] = np.where(inside < 0, found[some], inside + chunk.start)
        return found

    @cached_property
    def _fences(self) -> list[tuple[slice, Any, Any]]:
        step, fences = self.table.chunk_lines, []
        for start in range(0, len(self.table), step):
            ids = self.table[start : start + step]
            ids = np.array([*map(nfc, ids)], object) if is_text(ids) else ids
            fences.append((slice(start, start + step), ids.min(), ids.max()))
        return fences
