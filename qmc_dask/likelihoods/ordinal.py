"""Ordered levels, between thresholds. On the solver's scale the noise has σ = 1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import add

from .base import Forecast, Likelihood, Misses, check_sigma

WIDENING = 1.25  # The scores will add their variance to the noise, so the first thresholds lie this much further apart.
BOUND_IN_DEVIATIONS = 5.5  # Of the noise. This, and the next, are about the proportions of Bhaskar's experiments.
THRESHOLDS_IN_BOUND = 0.6


class OrdinalForecast(Forecast):
    def mean(self) -> Array:
        return links.expectation(self.link, self.scores, self.inverse_noise, self.levels.numbers)

    def quantile(self, share: float) -> Array:
        return self._at(self._family.quantile(share))

    def sample(self, rng: np.random.Generator) -> Array:
        return self._at(self._family.noise(rng, len(self.scores)))

    def probabilities(self) -> Array:
        return links.probabilities(self.link, self.scores, self.inverse_noise)

    def misses(self, observed: Array) -> Misses:
        chances, numbers = self.probabilities(), self.levels.numbers
        return Misses(
            residuals=numbers[observed] - chances @ numbers,
            log_losses=-np.log(chances[np.arange(len(observed)), observed]),
            hits=chances.argmax(axis=1) == observed,
        )

    def deviations(self, observed: Array) -> Array:
        """To the nearest edge of its level."""
        nearest = self.scores.clip(self.link.lower[observed], self.link.upper[observed])
        return (nearest - self.scores) * self.inverse_noise / math.sqrt(self.link.standard_variance)

    @property
    def _family(self) -> type[Ordinal]:
        return Logit if self.link.kind == links.LOGIT else Probit

    def _at(self, noise: Array | float) -> Array:
        return self.levels.values[np.searchsorted(self.link.thresholds, self.scores + noise / self.inverse_noise)]


@dataclass(frozen=True)
class Ordinal(Likelihood):
    """Level ℓ is observed when score + noise falls between thresholds ℓ − 1 and ℓ. What is not given is learned.

    Parameters
    ----------
    thresholds
        K − 1 rising numbers for K levels.
    sigma
        The scale of the noise. With neither given it is 1.
    """

    thresholds: Sequence[float] | None = None
    sigma: float | None = None

    forecast: ClassVar[type[Forecast]] = OrdinalForecast
    criterion = "log_loss"

    def __post_init__(self) -> None:
        check_sigma(self.sigma)
        if self.thresholds is not None:
            given = tuple(np.asarray(self.thresholds, float).reshape(-1).tolist())
            object.__setattr__(self, "thresholds", given)
            if not given or not all(map(math.isfinite, given)) or any(a >= b for a, b in pairwise(given)):
                raise InputError(f"Thresholds must be finite and strictly rising, not {list(given)}.")

    @staticmethod
    def quantile(p: float) -> float:
        """Of the noise, when σ is 1."""
        raise NotImplementedError

    @staticmethod
    def noise(rng: np.random.Generator, n: int) -> Array:
        """Draws of it."""
        raise NotImplementedError

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        return cls((link.thresholds * link.unit).tolist(), link.unit)

    @property
    def given(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds, "sigma": self.sigma}

    @property
    def fixes_origin(self) -> bool:
        return self.thresholds is not None

    @property
    def learns_edges(self) -> bool:
        """Learning σ beside given thresholds stretches the edges. One threshold alone says nothing of σ."""
        return self.thresholds is None or (self.sigma is None and len(self.thresholds) > 1)

    def levels(self, of_data: Levels) -> Levels:
        return of_data

    def observe(self, scores: Array, rng: np.random.Generator) -> Array:
        """Levels drawn for the user's scores. Both the thresholds and sigma must be given."""
        assert self.thresholds is not None
        assert self.sigma is not None
        noisy, levels = scores + self.sigma * self.noise(rng, len(scores)), np.zeros(len(scores), np.uint8)
        for threshold in self.thresholds:
            levels += noisy > threshold
        return levels

    def start(self, data: Observations) -> tuple[Link, float]:
        usual = self._usual_thresholds(data)
        if self.thresholds is None:
            return Link.ordinal(self.kind, usual, self.sigma or 1.0), 0.0
        given = np.array(self.thresholds)
        if len(given) != len(usual):
            raise InputError(
                f"{len(given)} thresholds make {len(given) + 1} levels, but the data has {len(usual) + 1}. "
                "If some level never occurs, declare them all with --levels."
            )
        sigma = self.sigma or (np.ptp(given) / np.ptp(usual) if self.learns_edges else 1.0)
        return Link.ordinal(self.kind, given / sigma, sigma), float(np.median(given / sigma - usual))

    def start_within(self, data: Observations, alpha: float | None) -> tuple[Link, float]:
        link, _ = self.start(data)
        if self.sigma is None and (self.thresholds is None or len(self.thresholds) == 1):  # Nothing sets the scale yet.
            bound = alpha or max(1.0, _outermost(link) / THRESHOLDS_IN_BOUND)
            link, _ = replace(self, sigma=bound / (BOUND_IN_DEVIATIONS * math.sqrt(link.standard_variance))).start(data)
        if alpha is not None and self.thresholds is not None and _outermost(link) >= alpha:
            raise InputError(
                f"The thresholds reach {_outermost(link):g}, outside ±alpha = ±{alpha:g}. Raise alpha, or leave it out."
            )
        return link, alpha or float(max(1.0, round(_outermost(link) / THRESHOLDS_IN_BOUND, 12), 3 * link.unit))

    def start_from(self, earlier: Link, link: Link) -> tuple[Link, float, float]:
        if earlier.kind not in (links.PROBIT, links.LOGIT):
            return super().start_from(earlier, link)
        scale = math.sqrt(link.standard_variance / earlier.standard_variance)
        if self.thresholds is None and len(earlier.thresholds) == len(link.thresholds):
            link = Link.ordinal(self.kind, scale * earlier.thresholds, link.unit)
        return link, scale, float(link.thresholds.mean() - scale * earlier.thresholds.mean())

    def score_spread(self, data: Observations) -> float:
        """A small σ puts given thresholds far apart."""
        thresholds = self.start(data)[0].thresholds
        if len(thresholds) < 2:
            return 1.0
        return max(1.0, float(np.ptp(thresholds) / np.ptp(self._usual_thresholds(data))))

    def refined(self, link: Link, terms: ThresholdTerms) -> Link:
        return self._newton_step(link, terms, jitter=np.zeros)

    def drawn(self, link: Link, terms: ThresholdTerms, n: int, rng: np.random.Generator) -> Link:
        """From the Gaussian around the Newton step."""
        return self._newton_step(link, terms, jitter=rng.standard_normal)

    def recentred(self, link: Link, shift: float) -> Link | None:
        return None if self.fixes_origin else Link.ordinal(self.kind, link.thresholds - shift, link.unit)

    def _usual_thresholds(self, data: Observations) -> Array:
        """Those that give each level its share of the data, if the scores vary less than the noise."""
        counts = data.tally.level_counts + 0.5
        if len(counts) < 2:
            found = f"more than {MAX_LEVELS}" if len(counts) == 0 else "only one"
            raise InputError(f"The {self.name} likelihood needs 2 to {MAX_LEVELS} levels, but the data has {found}.")
        return WIDENING * np.array([self.quantile(p) for p in counts.cumsum()[:-1] / counts.sum()])

    def _newton_step(self, link: Link, terms: ThresholdTerms, jitter: Callable[[int], Array]) -> Link:
        """`jitter` gives what is added to the step, in the coordinates in which the Hessian is the identity."""
        if not self.learns_edges:
            return link
        old = link.thresholds
        if self.thresholds is None:
            directions, terms = np.eye(len(old)), add(terms, _pseudo_observations(link))
        else:  # They can only stretch, which is a change of σ.
            directions = old[:, None]
        hessian = directions.T @ terms.hessian @ directions
        root = np.linalg.cholesky(hessian + 1e-9 * (1 + hessian.trace()) * np.eye(len(hessian)))
        whitened = np.linalg.solve(root, -directions.T @ terms.gradient) + jitter(len(root))
        new = old + _limited(directions @ np.linalg.solve(root.T, whitened), old)
        return Link.ordinal(
            self.kind, new, link.unit if self.thresholds is None else link.unit * (old @ old) / (old @ new)
        )


@dataclass(frozen=True)
class Probit(Ordinal):
    """Ordered levels with normal noise of standard deviation `sigma`. See `Ordinal`."""

    name = "probit"
    kind = links.PROBIT
    quantile = staticmethod(NormalDist().inv_cdf)

    @staticmethod
    def noise(rng: np.random.Generator, n: int) -> Array:
        return rng.standard_normal(n)


@dataclass(frozen=True)
class Logit(Ordinal):
    """Ordered levels with logistic noise of scale `sigma`. See `Ordinal`."""

    name = "logit"
    kind = links.LOGIT

    @staticmethod
    def quantile(p: float) -> float:
        return math.log(p / (1 - p))

    @staticmethod
    def noise(rng: np.random.Generator, n: int) -> Array:
        return rng.logistic(size=n)


def _outermost(link: Link) -> float:
    """The distance of the furthest threshold from zero, in the user's units."""
    return float(abs(link.thresholds).max() * link.unit)


def _limited(step: Array, thresholds: Array) -> Array:
    """A step in which no gap closes by more than half, and no threshold moves by over σ or a quarter of the largest."""
    closing = 2 * (-np.diff(step) / np.diff(thresholds)).max(initial=0)
    leaping = abs(step).max() / max(1, abs(thresholds).max() / 4)
    return step / max(1.0, closing, leaping)


def _pseudo_observations(link: Link) -> ThresholdTerms:
    """Half an observation of each level, which keeps the thresholds of unused levels finite and apart."""
    n, thresholds = len(link.lower), link.thresholds
    block = Block.of(0, np.array([0, n]), np.zeros(n, np.uint32), np.arange(n, dtype=np.uint8), np.full(n, 0.5))
    scores, noise = np.full(n, np.median(thresholds), np.float32), max(1.0, np.ptp(thresholds) / 4)
    return links.threshold_terms(block, link, scores, np.full(n, 1 / noise, np.float32))
