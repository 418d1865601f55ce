"""Some observations that stand for all, and what a fit would have predicted for each had it not been given it."""

from typing import NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.lines import Indices

LEAST_SIZE = 12_000  # Observations, shared evenly among the levels.
SHARE = 1 / 512  # Of a data set so large that this is more.
FURTHEST = 3  # Its own deviations, by which an observation is taken to have moved a score at most.


class Scores(NamedTuple):
    """The posterior of some entries."""

    means: Array
    variances: Array
    inert: Array  # More variance, from dimensions that have no mean for an observation to move.
    scales: Array


class Place(NamedTuple):
    """Where a block's part lies in a whole sample."""

    entries: slice
    total: int


class Sample(NamedTuple):
    block: Block
    multiples: Array  # The observations that each entry stands for.

    @classmethod
    def of(cls, block: Block, touched: Indices, seed: int, rates: Array) -> Sample:
        """Chances go by the matrix's own columns, so that they do not depend on the split into blocks."""
        original = block if isinstance(touched, range) else block._replace(columns=touched[block.columns])
        taken = block.take(original.sample(seed, rates))
        return cls(taken, 1 / (rates[taken.levels] if len(rates) > 1 else np.full(taken.size, rates[0])))

    @property
    def weights(self) -> Array:
        """Those that each entry stands for, together."""
        return self.multiples if self.block.given_weights is None else self.multiples * self.block.weights

    def scores(self, rows: Posterior, columns: Posterior) -> Scores:
        row_of, column_of = self.block.rows, self.block.columns
        scales = rows.scales.take(row_of) * columns.scales.take(column_of)
        means, variances, inert = products.score_parts(rows, columns, row_of, column_of)
        return Scores(means, variances, inert, scales)

    def left_out(self, link: Link, scores: Scores, most_leverage: float) -> tuple[Array, Array]:
        """Each entry's score and inverse noise.

        Without its own observation, a score of variance q would have q′ = q / (1 − w q), and be lower by g q′. That is
        of first order, and blows up as the leverage w q nears 1.
        """
        slopes, curvatures = links.slopes(self.block, link, scores.means, scores.scales * link.inverse_noise)
        variances = scores.variances / (1 - np.minimum(curvatures * scores.variances, most_leverage))
        furthest = FURTHEST * np.sqrt(variances)
        means = scores.means - (slopes * variances).clip(-furthest, furthest)
        return means, link.predictive_inverse_noise(scores.scales, variances + scores.inert)


def rates_for(data: Observations) -> Array:
    """The chance that an observation is taken, for each level or else for all."""
    counts = data.tally.level_counts if data.labels.levels else np.array([len(data)])
    if data.labels.is_table:  # No thresholds are learned, so rare levels need no more than their share.
        counts = np.full(len(counts), len(data) / len(counts))
    quota = max(LEAST_SIZE, SHARE * len(data)) / len(counts)
    return np.minimum(1, quota / np.maximum(counts, 1)).astype(np.float32)
