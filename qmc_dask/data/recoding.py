"""How the user's real values differ from those that a solver was given. A model needs that for every prediction."""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array

from .levels import Levels
from .margins import Margins


class Bins(NamedTuple):
    """Ranges of real values that are fitted as ordered levels."""

    edges: Array  # (K + 1,) The outermost are the least and the greatest ordinary value that was seen.
    means: Array  # (K,)

    def encode(self, values: Array) -> Array:
        return self.edges[1:-1].searchsorted(values).astype(np.uint8)


class Recoding(NamedTuple):
    lowest: float = -math.inf  # The ends of the scale, which no prediction passes.
    highest: float = math.inf
    bins: Bins | None = None
    # Only if each value was divided by its row's and its column's magnitude: about the size of what was left. In a
    # model, each id's factors have been multiplied by its magnitude again, so the pinned lane holds that in place of 1.
    typical_size: float | None = None
    origin: float = 0.0  # What was taken off the values before that.
    largest_weight: float = math.inf  # Greater weights count as this.
    margins: Margins | None = None  # If each column has its own scale.

    @property
    def is_relative(self) -> bool:
        return self.typical_size is not None

    def applied_to(self, block: Block, levels: Levels) -> Block:
        """All but the magnitudes, for a block with these levels."""
        block = block._replace(weights=np.minimum(block.weights, self.largest_weight))
        if self.margins:
            return self.margins.applied_to(block)
        if self.bins:
            return block.with_observed(self.bins.encode(levels.numbers_in(block)))
        return block.with_observed(levels.numbers_in(block) - self.origin) if self.is_relative else block
