"""Entries as they were read: a row id, a column id and a value each, in the order of the input."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import assembly

from . import ids
from .cells import Coded
from .census import Census


class Triples(NamedTuple):
    rows: Coded
    columns: Coded
    values: Coded  # Floats, or else intervals. A word is its place among the levels.
    weights: np.ndarray | None = None  # float32
    missing: int = 0  # Entries that were left out for want of a value.
    numbered: int = 0  # Lines of a wide table that have numbers for ids. Those count from 0 in each piece.
    census: Census | None = None  # Of a wide table's columns, while their scales are unknown. Any words are only there.
    mirrored: int = 0  # Entries that a symmetric matrix implies, and does not list.
    times: np.ndarray | None = None  # float64, with NaN where there is none

    @property
    def size(self) -> int:
        return len(self.rows.codes)

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(self.size, np.float32) if self.weights is None else self.weights

    @property
    def times_or_nans(self) -> np.ndarray:
        return np.full(self.size, np.nan) if self.times is None else self.times

    def as_clicks(self) -> Triples:
        """Without values or weights. A value of 0 is no click."""
        clicks = Coded(self.values.codes, np.where(self.values.distinct == 0, np.nan, 1.0))
        return self._replace(values=clicks, weights=None).without_missing()

    def shifted(self, offset: int) -> Triples:
        """With numbered lines counting from `offset`."""
        if not self.numbered:
            return self
        return self._replace(rows=Coded(self.rows.codes, self.rows.distinct + offset))

    def where(self, keep: np.ndarray) -> Triples:
        """Only the marked entries. The others' ids remain among the distinct ones."""
        return self._replace(
            rows=self.rows.where(keep),
            columns=self.columns.where(keep),
            values=self.values.where(keep).trimmed(),
            weights=None if self.weights is None else self.weights[keep],
            times=None if self.times is None else self.times[keep],
        )

    def trimmed(self) -> Triples:
        """Without the ids that no entry has."""
        return self._replace(rows=self.rows.trimmed(), columns=self.columns.trimmed())

    def without_missing(self) -> Triples:
        """Drop and count the entries with no value or no weight."""
        blank = np.isnan(self.values.distinct)
        if not blank.any() and (self.weights is None or self.weights.all()):
            return self
        keep = ~assembly.take(blank, self.values.codes)
        if self.weights is not None:
            keep &= self.weights > 0
        kept = self.where(keep)
        return kept._replace(missing=self.missing + self.size - kept.size)


def join(parts: list[Triples]) -> Triples:
    """Consecutive triples as one."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(part.numbered for part in parts)]).tolist()
    is_weighted = any(part.weights is not None for part in parts)
    is_timed = any(part.times is not None for part in parts)
    return Triples(
        rows=concatenate([part.shifted(offset).rows for part, offset in zip(parts, offsets, strict=False)]),
        columns=concatenate([part.columns for part in parts]),
        values=concatenate([part.values for part in parts]),
        weights=np.concatenate([part.weights_or_ones for part in parts]) if is_weighted else None,
        missing=sum(part.missing for part in parts),
        numbered=offsets[-1],
        census=Census.merge([part.census for part in parts if part.census]),
        mirrored=sum(part.mirrored for part in parts),
        times=np.concatenate([part.times_or_nans for part in parts]) if is_timed else None,
    )


def concatenate(parts: list[Coded]) -> Coded:
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(len(part.distinct) for part in parts)]).astype(np.uint32)
    codes = np.concatenate([part.codes for part in parts])
    for own, offset in zip(np.split(codes, np.cumsum([len(part.codes) for part in parts])), offsets, strict=True):
        own += offset
    return Coded(codes, ids.concatenate([part.distinct for part in parts]))
