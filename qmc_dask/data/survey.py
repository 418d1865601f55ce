"""What a sample of the values and weights says about their distribution. Nothing here looks at rows or columns."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from qmc_dask.kernels.random import derive
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, load_chunk
from .levels import Levels
from .observations import Observations
from .recoding import Bins

SIZE = 100_000
NORMAL_QUARTILE = NormalDist().inv_cdf(0.75)
# The values have an end if their outermost hundredth lies within this share of their spread, which for normal values it
# exceeds several times over; or if they pile up on the outermost value.
EDGE, PILE = 0.25, 5
FAR = 4  # Spreads.
FENCE = 6  # Times the distance from the outermost tenth of the distinct values to their outermost hundredth.
MOST_BINS, LEAST_IN_BIN = 64, 10
# Normal values have a deviation equal to their spread, and a mean equal to their median.
MOST_DEVIATION, MOST_SKEW, MOST_TIED = 1.6, 0.1, 0.1


@dataclass(frozen=True)
class Survey:
    values: Array  # Sorted.
    weights: Array  # Empty if there are none.
    intervals: Array  # Likewise. If there are any, the values are their middles.

    @classmethod
    def of(cls, data: Observations, runner: Runner) -> Survey:
        """The sample does not depend on how the data is cut into chunks."""
        jobs = ((chunk,) for chunk in data.chunks)
        values, *others = join_rows(
            list(data.for_one_pass(runner).each(_sample, jobs, data.labels.levels, SIZE / len(data)))
        )
        return cls(np.sort(values), *others)

    @property
    def median(self) -> float:
        return float(self.values[len(self.values) // 2])

    @cached_property
    def spread(self) -> float:
        """The deviation that normal values with this median distance from the median would have.

        Values that equal the median are left out, as they may be most.
        """
        distances = abs(self.values - self.median)
        return float(np.median(distances[distances > 0])) / NORMAL_QUARTILE if distances.any() else 0.0

    @property
    def origin(self) -> float:
        """From which sizes are measured: zero, unless the values huddle far from it."""
        return self.median if abs(self.median) > FAR * self.spread else 0.0

    @property
    def typical_size(self) -> float:
        """The median distance from there, of the values that have any."""
        sizes = abs(self.values - self.origin)
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0

    @cached_property
    def ends(self) -> tuple[float, float]:
        """Of the scale. They are infinite where the values peter out."""
        lowest = float(self.values[0]) if self._is_end(self.values) else -math.inf
        highest = float(self.values[-1]) if self._is_end(-self.values[::-1]) else math.inf
        return lowest, highest

    @property
    def is_tame(self) -> bool:
        """Whether the values are about symmetric, with light tails, no end and no common value."""
        if not self.spread:
            return True
        standard = np.clip((self.values - self.median) / self.spread, -1e10, 1e10)
        is_skewed = abs(standard.mean()) > MOST_SKEW + 3 / math.sqrt(len(standard))
        is_tied = np.unique_counts(standard).counts.max() > MOST_TIED * len(standard) + 1
        return not (is_skewed or is_tied or standard.std() > MOST_DEVIATION or np.isfinite(self.ends).any())

    def bins(self) -> Bins:
        """At even steps of the normal score, so that the tails, where values lie far apart, get narrow shares."""
        values, normal = self.values.clip(*self._fences), NormalDist()
        furthest = -normal.inv_cdf(min(LEAST_IN_BIN / len(values), 0.2))
        shares = [normal.cdf(z) for z in np.linspace(-furthest, furthest, min(MOST_BINS, 3 + len(values) // 30) - 1)]
        marks = values[(np.array(shares) * len(values)).astype(int)]
        # Equal values share a bin, and any that two marks fall on has it to itself.
        tied = marks[1:][marks[1:] == marks[:-1]]
        starts = np.unique([0, *values.searchsorted(marks), *values.searchsorted(tied, "right")])
        starts = starts[starts < len(values)]
        cuts = values[starts[1:] - 1] / 2 + values[starts[1:]] / 2
        means = np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
        return Bins(np.concatenate([values[:1], cuts, values[-1:]]), means)

    @property
    def _fences(self) -> tuple[float, float]:
        """No ordinary tail passes them. One value that did would otherwise set the mean of its bin."""
        lowest, low, high, highest = np.quantile(np.unique(self.values), [0.01, 0.1, 0.9, 0.99], method="nearest")
        return lowest - FENCE * (low - lowest), highest + FENCE * (highest - high)

    def _is_end(self, rising: Array) -> bool:
        is_dense = rising[max(len(rising) // 100, min(PILE, len(rising) - 1))] - rising[0] < EDGE * self.spread
        outermost, neighbour = np.append(np.unique_counts(rising[: len(rising) // 10 + 1]).counts, 0)[:2]
        return bool(is_dense or outermost >= PILE + 2 * neighbour)


def _sample(levels: Levels, share: float, chunk: Chunk) -> tuple[Array, Array, Array]:
    block = load_chunk(chunk)
    sample = block.take(np.flatnonzero(block.chances(derive(0, 3)) < share))
    return levels.numbers_in(sample), sample.weights, sample.intervals
