"""Real values that are known only to lie in intervals. On the solver's scale they have mean 0 and deviation 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
lazy from scipy.special import log_ndtr

from qmc_dask.data import intervals
from qmc_dask.data.observations import Observations
from qmc_dask.data.survey import Survey
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, NoiseTerms
from qmc_dask.kernels.vectors import Array

from .base import Forecast, Misses
from .gaussian import Gaussian, GaussianForecast

LONGEST_STEP = 0.3  # In the log of the noise.
MOST_VARIANCE = 1.1  # Of the scores and the noise together, before the noise is pulled down.
MOST_PULL, LEAST_PULLED_NOISE = 1.2, 0.1  # By a factor in one iteration, and in all.
SCORING_STEPS = 25
WIDEST = 30  # Times the least deviation that the intervals allow: the most that the values' is taken to be.


class IntervalForecast(GaussianForecast):
    """A residual is the distance to the nearest point of the interval."""

    def misses(self, observed: Array) -> Misses:
        ends, inverse_noise = self._ends(observed), self.inverse_noise.astype(float) / self.link.unit
        a, b = ((end - self.mean()) * inverse_noise for end in (ends.real, ends.imag))
        low, high, is_exact = np.minimum(a, -b), np.minimum(b, -a), b - a < 1e-8  # In the tail where nothing cancels.
        within = log_ndtr(high) + np.log(-np.expm1(np.minimum(log_ndtr(low) - log_ndtr(high), -1e-300)))
        as_points = super().misses(self._nearest(observed))
        return as_points._replace(log_losses=np.where(is_exact, as_points.log_losses, -within))

    def deviations(self, observed: Array) -> Array:
        return super().deviations(self._nearest(observed))

    def _ends(self, observed: Array) -> Array:
        if observed.dtype.kind == "u":
            return intervals.between(self.link.lower[observed], self.link.upper[observed])
        return intervals.as_intervals(observed)

    def _nearest(self, observed: Array) -> Array:
        ends = self._ends(observed)
        return self.mean().clip(ends.real, ends.imag)


@dataclass(frozen=True)
class Interval(Gaussian):
    """The score plus normal noise lies between two ends. Its deviation `sigma` is learned unless it is given."""

    name = "interval"
    kind = links.INTERVAL
    forecast: ClassVar[type[Forecast]] = IntervalForecast
    criterion = "log_loss"
    has_constant_curvature = False

    @property
    def shuns_spare_dimensions(self) -> bool:
        """Wide intervals say so little of the noise that those would take all of it."""
        return True

    def standardised(self, data: Observations, survey: Callable[[], Survey]) -> Observations:
        """With the normal distribution that makes the intervals likeliest."""
        mean, deviation = _likeliest_normal(survey().intervals)
        return replace(data, tally=data.tally._replace(mean=mean, deviation=deviation or 2 * (self.sigma or 0.5)))

    def log_normaliser(self, inverse_noise: Array) -> Array:
        return np.zeros_like(inverse_noise)

    def _terms(self, block: Block, link: Link, scores: Array, inverse_noise: Array) -> NoiseTerms:
        return links.noise_terms(block, link, scores, inverse_noise)

    def drawn(self, link: Link, terms: NoiseTerms, n: int, rng: np.random.Generator) -> Link:
        """From the Gaussian around a step of Fisher scoring. Given the values inside the intervals, it would crawl."""
        if not self.learns_noise:
            return link
        information = 1 + terms.information
        step = terms.slope / information + rng.standard_normal() / math.sqrt(information)
        return link._replace(inverse_noise=link.inverse_noise / math.exp(np.clip(step, -LONGEST_STEP, LONGEST_STEP)))

    def anchored(self, link: Link, mean_square_score: float) -> Link:
        """With one threshold for each sensor, scores and noise could grow together, and the biases make up for it.

        But their total variance is known to be 1. So the noise shrinks while they exceed that, and the scores follow.
        """
        excess = (mean_square_score + link.inverse_noise**-2) / MOST_VARIANCE
        wanted = min(link.inverse_noise * min(math.sqrt(excess), MOST_PULL), 1 / LEAST_PULLED_NOISE)
        return link._replace(inverse_noise=max(link.inverse_noise, wanted)) if self.learns_noise else link


def _likeliest_normal(sample: Array) -> tuple[float, float]:
    """Its mean and deviation, by Fisher scoring. A single threshold tells nothing of the latter, and gives 0."""
    ends, widths = np.append(sample.real, sample.imag), sample.imag - sample.real
    mean = float(np.median(ends[np.isfinite(ends)]))
    distances = np.clip(mean, sample.real, sample.imag) - mean  # An end that is far off then counts for nothing.
    if not distances.any():
        return mean, float(np.median(widths[widths < np.inf])) / 2 if (widths < np.inf).any() else 0.0
    deviation = least = math.sqrt(np.mean(distances**2))
    for _ in range(SCORING_STEPS):
        slopes, curvatures = _slopes(sample, mean, deviation)
        mean += deviation * float(np.clip(slopes.sum() / max(curvatures.sum(), 1e-30), -1, 1))
        growth = np.sum(slopes**2 - curvatures) / (1 + np.sum((slopes**2 - curvatures) ** 2))
        deviation = min(deviation * math.exp(np.clip(growth, -LONGEST_STEP, LONGEST_STEP)), WIDEST * least)
    return mean, deviation


def _slopes(observed: Array, mean: float, deviation: float) -> tuple[Array, Array]:
    """With the curvatures, where every score is the mean and the noise is the whole deviation."""
    block = Block.of(0, np.array([0, len(observed)]), np.zeros(len(observed), np.uint32), observed)
    return links.slopes(block, Link(links.INTERVAL, np.empty(0), np.empty(0), mean, deviation), np.zeros(len(observed)))
