"""What the columns of a table hold, when each has a scale of its own."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qmc_dask.display import brief
from qmc_dask.kernels.vectors import Array

from .levels import Levels

KINDS = ("binary", "ordinal", "count", "continuous", "unordered")


@dataclass(frozen=True, eq=False)
class Scale:
    """One of `KINDS`. Counts and continuous values have no levels."""

    kind: str
    levels: Levels = field(default_factory=Levels)

    def __repr__(self) -> str:
        return f"{self.kind} {brief(self.levels.tolist())}" if self.levels else self.kind

    @property
    def is_ordered(self) -> bool:
        return self.kind != "unordered"

    @property
    def has_mean(self) -> bool:
        return self.is_ordered and not self.levels.are_words

    def values_of(self, numbers: Array) -> Array:
        """The user's values, from numbers as blocks hold them. There a word is its place among the levels."""
        return self.levels.values[numbers.astype(np.intp)] if self.levels.are_words else numbers


@dataclass(frozen=True, eq=False)
class Scales:
    """By each column's id as text. A matrix on one scale has none, so this is then false."""

    by_name: dict[str, Scale] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)  # The columns that are not fitted, with what they hold.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scales:
        by_name = {name: Scale(kind, Levels.of(levels)) for name, kind, levels in stored.get("columns", [])}
        return cls(by_name, stored.get("left_alone", {}))

    def to_json(self) -> dict[str, Any]:
        columns = [[name, scale.kind, scale.levels.tolist()] for name, scale in self.by_name.items()]
        return {"columns": columns, "left_alone": self.left_alone}

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def __getitem__(self, column_id: Any) -> Scale:
        return self.by_name[str(column_id)]

    def only(self, column_ids: Array) -> Scales:
        """Those of these columns, in this order."""
        return Scales({str(name): self[name] for name in column_ids}, self.left_alone) if self else self

    def summary(self) -> dict[str, list[str]]:
        """The columns of each kind, and those that are left alone."""
        found = {kind: [name for name, x in self.by_name.items() if x.kind == kind] for kind in KINDS}
        found["left_alone"] = [f"{name} ({held})" for name, held in self.left_alone.items()]
        return {kind: names for kind, names in found.items() if names}

    def values_of(self, column_ids: Array, columns: Array, numbers: Array) -> Array:
        """As `Scale.values_of`, for entries in these places among `column_ids`."""
        worded = [j for j, name in enumerate(column_ids) if self and self[name].levels.are_words]
        values = numbers.astype(object) if worded else numbers
        for j in worded:
            values[columns == j] = self[column_ids[j]].values_of(numbers[columns == j])
        return values
