"""What the user knows of each row or column beside its entries, and how that becomes a line of numbers."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from qmc_dask.display import counted
from qmc_dask.errors import InputError

from .ids import Ids

MOST_FEATURES = 128  # The numbers, and then the commonest words.
TAIL = 0.005  # The share of the numbers at each end that are drawn in, or one stray would set their scale.


class Words(NamedTuple):
    """A column of categories or tags: which lines have which words."""

    lines: np.ndarray
    words: np.ndarray


class FeatureTable(NamedTuple):
    ids: Ids  # All different.
    key: str | None  # The column that held them, if it was not the index.
    columns: dict[str, np.ndarray | Words]  # Numbers are NaN where they are blank.


class Feature(NamedTuple):
    """A column's number, or whether it has a word; less the centre, and over the unit."""

    column: str
    word: str | None
    centre: float
    unit: float = 1.0
    ends: tuple[float, float] = (0.0, 1.0)

    def of(self, cells: np.ndarray | Words, height: int) -> np.ndarray:
        if not isinstance(cells, Words):
            return np.nan_to_num((np.clip(cells, *self.ends) - self.centre) / self.unit)
        if self.word is None:
            raise InputError(f"The feature {self.column!r} was a number, but here it holds words or categories.")
        return np.isin(np.arange(height), cells.lines[cells.words == self.word], kind="table") - self.centre


class Encoder(NamedTuple):
    """Features are zero for an id of which nothing is known."""

    features: tuple[Feature, ...]
    key: str | None

    @classmethod
    def learn(cls, table: FeatureTable, weights: np.ndarray) -> Encoder:
        """Each line has the weight with which an unknown id resembles it, which is 0 if it has no entries."""
        numbers, words = [], Counter[Feature]()
        for name, cells in table.columns.items():
            if isinstance(cells, Words):
                words.update(_words(name, cells, weights))
            elif feature := _number(name, cells, weights):
                numbers.append(feature)
        if len(numbers) > MOST_FEATURES:
            raise InputError(f"{len(numbers):,} features are numbers, and the limit is {MOST_FEATURES}.")
        return cls((*numbers, *(word for word, _ in words.most_common(MOST_FEATURES - len(numbers)))), table.key)

    def encode(self, table: FeatureTable) -> np.ndarray:
        if absent := [x.column for x in self.features if x.column not in table.columns]:
            raise InputError(f"The model was fitted with the feature {absent[0]!r}, which is not among these.")
        encoded = np.empty((len(table.ids), len(self.features)), np.float32)
        for k, feature in enumerate(self.features):
            encoded[:, k] = feature.of(table.columns[feature.column], len(table.ids))
        return encoded

    def summary(self) -> list[str]:
        words = Counter(x.column for x in self.features if x.word is not None)
        names = dict.fromkeys(x.column for x in self.features)
        return [f"{name} ({counted(words[name], 'word')})" if words[name] else name for name in names]

    def to_json(self) -> dict[str, Any]:
        return {"key": self.key, "features": [list(feature) for feature in self.features]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Encoder:
        return cls(tuple(map(Feature._make, stored["features"])), stored["key"])


def _number(name: str, cells: np.ndarray, weights: np.ndarray) -> Feature | None:
    usable = np.isfinite(cells) & (weights > 0)
    if not (usable.any() and np.ptp(cells[usable])):
        return None
    low, high = np.quantile(cells[usable], [TAIL, 1 - TAIL]).tolist()
    ends = (low, high) if low < high else (float(cells[usable].min()), float(cells[usable].max()))
    numbers = cells[usable].clip(*ends)
    return Feature(name, None, float(np.average(numbers, weights=weights[usable])), float(numbers.std()), ends)


def _words(name: str, cells: Words, weights: np.ndarray) -> dict[Feature, int]:
    """With how many have each. A word that only one has, as a title does, can teach nothing."""
    counts, totals = pd.Series(weights[cells.lines]).groupby(cells.words).agg([np.count_nonzero, "sum"]).to_numpy().T
    words, usable = np.unique(cells.words), (counts > 1) & (counts < np.count_nonzero(weights))
    shares = totals[usable] / weights.sum()
    return {Feature(name, w, float(x)): int(n) for w, x, n in zip(words[usable], shares, counts[usable], strict=True)}
