"""A table in which each column has its own scale: a Gaussian copula, whose facets `data.margins` describes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.margins import Margin, Margins
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array

from .base import Misses
from .interval import Interval
from .ordinal import OrdinalForecast


@dataclass(frozen=True)
class Copula(Interval):
    """Each column is a rising function of its own of the score plus normal noise. An unordered one has several."""

    margins: Margins | None = None

    name = "copula"
    is_only_bayesian = True

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        return cls(margins=recoding.margins)

    @property
    def shuns_spare_dimensions(self) -> bool:
        return False

    def recoding(self, survey: Callable[[], Survey]) -> Recoding:
        return Recoding(margins=self.margins)

    def standardised(self, data: Observations, survey: Callable[[], Survey]) -> Observations:
        return data

    def start(self, data: Observations) -> tuple[Link, float]:
        assert self.margins
        return Link(self.kind, self.margins.facets.lower, self.margins.facets.upper), 0.0

    def anchored(self, link: Link, mean_square_score: float) -> Link:
        return link


@dataclass(frozen=True)
class ColumnForecast:
    """The distributions of some entries of one column, over its bins. Numbers are as blocks hold them."""

    margin: Margin
    scores: Array  # (facets, n)
    inverse_noise: Array

    def mean(self) -> Array:
        """For ordered values. Words count from zero."""
        means = self.margin.bins.means
        if len(means) == 1:
            return np.full(self.scores.shape[1], means[0])
        return replace(self._facets[0], levels=Levels(means)).mean()

    def best(self) -> Array:
        """The median, or the likeliest of unordered values."""
        if self.margin.scale.is_ordered:
            return self.margin.bins.values[self._facets[0].median()]
        return self.margin.bins.values[self.probabilities().argmax(axis=1)]

    def typical(self) -> Array:
        return self.mean() if self.margin.scale.has_mean else self.best()

    def sample(self, rng: np.random.Generator) -> Array:
        answers = [facet.sample(rng) for facet in self._facets]
        if self.margin.scale.is_ordered:
            return self.margin.bins.values[answers[0]]
        first_yes = np.argmax([*answers, np.ones_like(answers[0])], axis=0)
        return self.margin.bins.values[self.margin.ranking[first_yes]]

    def probabilities(self) -> Array:
        """(n, bins)"""
        if self.margin.scale.is_ordered:
            return self._facets[0].probabilities()
        chances, left = np.empty((self.scores.shape[1], len(self.margin.ranking))), 1.0
        for place, facet in zip(self.margin.ranking, self._facets, strict=False):
            no, yes = facet.probabilities().T
            chances[:, place], left = left * yes, left * no
        chances[:, self.margin.ranking[-1]] = left
        return chances

    def misses(self, numbers: Array) -> Misses:
        """Residuals are in the column's own deviations. For unordered values, they compare Brier's scores."""
        bins, chances = self.margin.bins, self.probabilities()
        observed, shares = bins.tops.searchsorted(numbers), bins.counts / bins.counts.sum()
        own = np.maximum(chances[np.arange(len(numbers)), observed], links.TINY)
        if self.margin.scale.is_ordered:
            residuals, variance = numbers - chances @ bins.means, shares @ (bins.means - shares @ bins.means) ** 2
        else:
            residuals, variance = np.sqrt(np.abs(1 - 2 * own + np.square(chances).sum(axis=1))), 1 - shares @ shares
        return Misses(residuals / np.sqrt(variance or 1), -np.log(own), chances.argmax(axis=1) == observed)

    def deviations(self, numbers: Array) -> Array:
        """Unordered values lie neither above nor below anything."""
        if not self.margin.scale.is_ordered:
            return np.zeros(len(numbers))
        return self._facets[0].deviations(self.margin.bins.tops.searchsorted(numbers))

    @cached_property
    def _facets(self) -> list[OrdinalForecast]:
        parts = zip(self.margin.thresholds, self.scores, self.inverse_noise, strict=True)
        return [
            OrdinalForecast(Link.ordinal(links.PROBIT, cuts), Levels(np.arange(len(cuts) + 1)), scores, inverse_noise)
            for cuts, scores, inverse_noise in parts
        ]
