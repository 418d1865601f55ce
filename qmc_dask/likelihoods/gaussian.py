"""Real values. On the solver's scale they have mean 0 and deviation 1."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import NORMAL_QUARTILE
from qmc_dask.errors import InputError
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array

from .base import Forecast, Likelihood, Misses, check_sigma

DEFAULT_BOUND = 8  # Deviations from the mean, for a solver that needs a bound and is given none.


class GaussianForecast(Forecast):
    def mean(self) -> Array:
        return self.quantile(0.5)

    def quantile(self, share: float) -> Array:
        shifted = self.scores if share == 0.5 else self.scores + self._noise_quantile(share) / self.inverse_noise
        return self.link.in_users_units(shifted).clip(self.recoding.lowest, self.recoding.highest)

    def sample(self, rng: np.random.Generator) -> Array:
        return replace(self, scores=self.scores + self._noise(rng) / self.inverse_noise).mean()

    def misses(self, observed: Array) -> Misses:
        residuals, inverse_noise = observed - self.mean(), self.inverse_noise.astype(float) / self.link.unit
        return Misses(residuals, self._loss(residuals * inverse_noise) + _log_normaliser(inverse_noise), None)

    def deviations(self, observed: Array) -> Array:
        """Noise of any shape is matched to the normal by its quartiles."""
        widths = self._noise_quantile(0.75) / NORMAL_QUARTILE * self.link.unit / self.inverse_noise
        return (observed - self.mean()) / widths

    def _noise_quantile(self, share: float) -> float:
        return NormalDist().inv_cdf(share)

    def _noise(self, rng: np.random.Generator) -> Array:
        return rng.standard_normal(len(self.scores))

    def _loss(self, distances: Array) -> Array:
        return 0.5 * distances**2


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """Real values: the score plus normal noise with standard deviation `sigma`, which is learned unless it is given."""

    sigma: float | None = None

    name = "gaussian"
    kind = links.GAUSSIAN
    forecast: ClassVar[type[Forecast]] = GaussianForecast
    criterion = "rmse"
    has_constant_curvature = True

    def __post_init__(self) -> None:
        check_sigma(self.sigma)

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        return cls(link.unit / link.inverse_noise)

    @property
    def given(self) -> dict[str, Any]:
        return {"sigma": self.sigma}

    @property
    def learns_noise(self) -> bool:
        return self.sigma is None

    def levels(self, of_data: Levels) -> Levels:
        return Levels()

    def start(self, data: Observations) -> tuple[Link, float]:
        return self.with_noise(self._link(data, data.tally.mean), mean_square=1.0), 0.0

    def start_within(self, data: Observations, alpha: float | None) -> tuple[Link, float]:
        """A given bound is about zero, and ours about the mean."""
        link = self._link(data, data.tally.mean if alpha is None else 0.0)
        return link, alpha or DEFAULT_BOUND * link.unit

    def start_from(self, earlier: Link, link: Link) -> tuple[Link, float, float]:
        if earlier.kind != self.kind:
            return super().start_from(earlier, link)
        return link, earlier.unit / link.unit, (earlier.centre - link.centre) / link.unit

    def log_normaliser(self, inverse_noise: Any) -> Any:
        return _log_normaliser(inverse_noise)

    def with_noise(self, link: Link, mean_square: float) -> Link:
        if self.sigma is not None:
            return link._replace(inverse_noise=link.unit / self.sigma)
        return link._replace(inverse_noise=link.inverse_noise / math.sqrt(max(mean_square, 1e-32)))

    def drawn(self, link: Link, terms: Any, n: int, rng: np.random.Generator) -> Link:
        """Under Jeffreys' prior the noise's precision has a Gamma posterior."""
        return self.with_noise(link, terms.loss / rng.gamma(n / 2)) if self.learns_noise else link

    def _link(self, data: Observations, centre: float) -> Link:
        """Data with few distinct values is stored as levels. Both edges of each then lie at its value."""
        if data.labels.levels.are_words:
            raise InputError("Text levels are not numbers, so they need the probit or logit likelihood.")
        unit = data.tally.deviation or 1.0
        edges = (data.labels.levels.numbers - centre) / unit
        return Link(self.kind, edges, edges, centre, unit)


def _log_normaliser(inverse_noise: Any) -> Any:
    return np.log(math.sqrt(2 * math.pi) / inverse_noise)
