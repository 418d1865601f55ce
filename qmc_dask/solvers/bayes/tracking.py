"""The sampler's record of the scores of `Problem.sample`. It tells how well the chain mixes, and what was learned.

The averaged factors could tell neither, as they have lost the order of the draws and the correlations between ids.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.vectors import Array

PROBES = 64
BATCHES = 4
ENOUGH_DRAWS = 10  # Independent ones. The error of their mean then adds a tenth to the posterior's variance.


class Track(NamedTuple):
    means: Array  # Of each score, over the draws.
    variances: Array
    probes: Array  # (draws, PROBES) Some of the scores, in every draw.

    @classmethod
    def of(cls, scores: Array) -> Track:
        """After one draw."""
        return cls(scores, np.zeros_like(scores), scores[None, :: -(-len(scores) // PROBES)])

    def including(self, scores: Array) -> Track:
        share, deviations = 1 / (len(self.probes) + 1), scores - self.means
        return Track(
            means=self.means + share * deviations,
            variances=(1 - share) * (self.variances + share * deviations**2),
            probes=np.vstack([self.probes, Track.of(scores).probes]),
        )

    @property
    def effective_draws(self) -> float:
        """What the draws are worth in independent ones, by the method of batch means."""
        if len(self.probes) < 2 * BATCHES:
            return 1.0
        means = np.array([batch.mean(axis=0) for batch in np.array_split(self.probes, BATCHES)])
        between = np.mean(means.var(axis=0, ddof=1) / (self.probes.var(axis=0) + 1e-30))
        return float(BATCHES / max(between, BATCHES / len(self.probes)))
