"""Real values of which only the order is trusted. That serves for skew, ties, and scales that saturate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.recoding import Bins, Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.errors import InputError
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array

from .base import Forecast, Misses
from .ordinal import OrdinalForecast, Probit


class BinnedForecast(Forecast):
    """Each bin stands for its mean, and its probability is spread evenly over its width."""

    def mean(self) -> Array:
        return self._of_bins.mean()

    def quantile(self, share: float) -> Array:
        return self._of_bins.quantile(share)

    def sample(self, rng: np.random.Generator) -> Array:
        return self._of_bins.sample(rng)

    def misses(self, observed: Array) -> Misses:
        bins = self._bins.encode(observed)
        chances = self._of_bins.probabilities()[np.arange(len(bins)), bins]
        return Misses(observed - self.mean(), np.log(np.diff(self._bins.edges)[bins] / chances), None)

    def deviations(self, observed: Array) -> Array:
        """Beyond the outermost bins, the scores go on rising as they do on average across them."""
        edges = self._bins.edges
        beyond = (observed - observed.clip(edges[0], edges[-1])) * max(np.ptp(self.link.thresholds), 1) / np.ptp(edges)
        return self._of_bins.deviations(self._bins.encode(observed)) + beyond * self.inverse_noise

    @property
    def _bins(self) -> Bins:
        assert self.recoding.bins
        return self.recoding.bins

    @cached_property
    def _of_bins(self) -> OrdinalForecast:
        return OrdinalForecast(self.link, Levels(self._bins.means), self.scores, self.inverse_noise)


@dataclass(frozen=True)
class Binned(Probit):
    """Real values: any rising function of the score plus normal noise.

    The values are cut into bins at their quantiles, which are fitted as the levels of `Probit`. So `latent` is in
    units of the noise, and `predict` in the user's.
    """

    name = "binned"
    forecast = BinnedForecast
    is_only_bayesian = True

    def __post_init__(self) -> None:
        if self.thresholds is not None or self.sigma is not None:
            raise InputError("The binned likelihood learns its thresholds and its sigma. Leave them out.")

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        return cls()

    def levels(self, of_data: Levels) -> Levels:
        if of_data.are_words:
            raise InputError("Text levels are not numbers, so they need the probit or logit likelihood.")
        return Levels()

    def recoding(self, survey: Callable[[], Survey]) -> Recoding:
        return Recoding(bins=survey().bins())
