"""What the indices and levels in blocks stand for.

Blocks are cut along the longer side, and inside a fit that side is called the rows. `transposed` says whether it is
the user's columns. Public names always use the user's orientation.
"""

from typing import NamedTuple

import numpy as np

from .levels import Levels
from .scales import Scales


class Labels(NamedTuple):
    long_ids: np.ndarray  # int64, or objects that are str
    short_ids: np.ndarray
    transposed: bool
    levels: Levels
    scales: Scales = Scales()  # Any in the order of the columns, which are then always the short side.
    are_intervals: bool = False
    are_facets: bool = False  # Whether the columns are those that `margins` has made of a table's.

    @property
    def is_table(self) -> bool:
        return self.are_facets or bool(self.scales)

    @property
    def row_ids(self) -> np.ndarray:
        return self.short_ids if self.transposed else self.long_ids

    @property
    def column_ids(self) -> np.ndarray:
        return self.long_ids if self.transposed else self.short_ids

    def orient[T](self, a: T, b: T) -> tuple[T, T]:
        """Swap a pair between the user's order and ours."""
        return (b, a) if self.transposed else (a, b)
