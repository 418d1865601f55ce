"""The sampler's priors on Σ, the covariance of one side's factors. All arrays are of the free lanes, the bias last.

Dimensions that are too weak to be seen act like noise. If the noise is learned that does no harm, and keeping them
pays: `Broad`. If it is given, they would inflate the scores where the data is strong, and yet where it is weak they are
all that keeps the intervals wide: `SpikeAndSlab`.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.vectors import Array

from .basis import definite

BROADEST = 2.0  # The largest scale of the inverse Wishart prior, at a noise of 1.
BIAS_SCALE = 0.02  # The same for the biases' variance.

# A dimension's strength is the variance that it adds to the scores, in units of the noise's.
USUAL_SIGNAL = 1.5  # What the slab's strengths add up to, until the data says otherwise.
SIGNAL_SHAPE = 40  # Of the beta prime prior on that sum. One bit of each entry says very little about it.
SLAB_SHAPE, SPIKE_SHAPE = 30, 8  # Of the inverse Gamma priors on a strength.
SLAB_RANGE = 2.75  # A dimension that is this many times weaker than the strongest belongs to the spike.
SPIKE = 2e-4  # The spike's typical strength, as a share of the slab's or of the noise, whichever is less.
_STEPS = np.exp(np.linspace(-2, 2, 201))  # By which the slab's typical strength may differ from that of its members.


class Broad(NamedTuple):
    """An inverse Wishart distribution, whose scale has been drawn too."""

    scale: float
    bias_scale: float

    @classmethod
    def drawn(cls, precision: Array, noise: float, rng: np.random.Generator) -> Broad:
        rank = len(precision) - 1
        scale = 2 * rng.gamma((rank + 3) * rank / 2) / precision[:rank, :rank].trace()
        return cls(min(BROADEST * noise, scale), min(BROADEST * noise, BIAS_SCALE))

    def covariance(self, scatter: Array, n: float, rng: np.random.Generator) -> Array:
        """A draw of Σ, given the scatter of n factors, by Bartlett's decomposition."""
        size = len(scatter)
        scatter = scatter + np.diag([self.scale] * (size - 1) + [self.bias_scale])
        bartlett = np.tril(rng.standard_normal((size, size)), -1)
        bartlett += np.diag(np.sqrt(rng.chisquare(n + size + 2 - np.arange(size))))
        half = np.linalg.solve(bartlett, np.linalg.cholesky(definite(scatter)).T)
        return half.T @ half


class SpikeAndSlab(NamedTuple):
    """Independent lanes, each with an inverse Gamma variance.

    All begin in the slab, where they are about equally strong. They leave it as the data shows a gap between them.
    """

    shapes: Array
    typical: Array  # Variances.

    @classmethod
    def drawn(cls, own: Array, others: Array, noise: float, rng: np.random.Generator) -> SpikeAndSlab:
        """Given both sides' variances."""
        per_variance = others[:-1] / noise**2
        strengths = own[:-1] * per_variance
        in_slab = strengths > strengths.max() / SLAB_RANGE
        slab = _typical_strength(strengths[in_slab], rng)
        return cls(
            shapes=np.append(np.where(in_slab, SLAB_SHAPE, SPIKE_SHAPE), 1),
            typical=np.append(np.where(in_slab, slab, SPIKE * min(slab, 1)) / per_variance, BIAS_SCALE * noise**2 / 20),
        )

    @property
    def scale(self) -> float:
        return float(self.typical.min())

    def covariance(self, scatter: Array, n: float, rng: np.random.Generator) -> Array:
        squares = scatter.diagonal().clip(0) + 2 * self.shapes * self.typical
        return np.diag(squares / rng.chisquare(n + 2 * self.shapes))


def _typical_strength(strengths: Array, rng: np.random.Generator) -> float:
    """Of the slab: a draw from a grid, by the Gumbel trick."""
    candidates = _STEPS / np.mean(1 / strengths)
    signal = len(strengths) * candidates / USUAL_SIGNAL
    log_density = len(strengths) * SLAB_SHAPE * (np.log(_STEPS) - _STEPS)
    log_density += SIGNAL_SHAPE * np.log(signal / (1 + signal) ** 2)
    return float(candidates[np.argmax(log_density + rng.gumbel(size=len(_STEPS)))])
