"""How scores become observations. What the user gives is held fixed, and the rest is learned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms, threshold_terms
from qmc_dask.parallel.blocks import add

MOST_LEVELS_BY_DEFAULT = 21


def _check_sigma(sigma: float | None) -> None:
    if sigma is not None and not 0 < sigma < math.inf:
        raise InputError(f"sigma must be a positive number, not {sigma}.")


@dataclass(frozen=True)
class Gaussian:
    """Real values: the score plus normal noise with standard deviation `sigma`."""

    sigma: float | None = None
    name: ClassVar[str] = "gaussian"

    def __post_init__(self) -> None:
        _check_sigma(self.sigma)

    @classmethod
    def fitted(cls, link: Link) -> Self:
        return cls(link.unit / link.sharpness)

    def start(self, data: Observations) -> tuple[Link, float]:
        """A first link, on a scale where the values have mean 0 and deviation 1; and the typical score."""
        if data.labels.levels.dtype == object:
            raise InputError("Text levels are not numbers, so they need the probit or logit likelihood.")
        centre, unit = data.tally.mean, data.tally.deviation or 1.0
        places = (data.labels.numbers - centre) / unit
        return Link(links.GAUSSIAN, places, places, centre, unit, unit / (self.sigma or unit)), 0.0


@dataclass(frozen=True)
class Ordinal:
    """Level ℓ is observed when score + noise falls between thresholds ℓ − 1 and ℓ.

    Parameters
    ----------
    thresholds
        K − 1 rising numbers for K levels.
    sigma
        The scale of the noise. With neither given it is 1.
    """

    thresholds: Sequence[float] | None = None
    sigma: float | None = None
    name: ClassVar[str]
    kind: ClassVar[int]

    def __post_init__(self) -> None:
        _check_sigma(self.sigma)
        if self.thresholds is not None:
            given = tuple(np.asarray(self.thresholds, float).reshape(-1).tolist())
            object.__setattr__(self, "thresholds", given)
            if not given or not all(map(math.isfinite, given)) or any(a >= b for a, b in pairwise(given)):
                raise InputError(f"Thresholds must be finite and strictly rising, not {list(given)}.")

    @staticmethod
    def quantile(p: float) -> float:
        raise NotImplementedError

    @classmethod
    def fitted(cls, link: Link) -> Self:
        return cls((link.thresholds * link.unit).tolist(), link.unit)

    @property
    def learns(self) -> bool:
        """Whether anything is left to learn. One threshold alone says nothing of sigma."""
        return self.thresholds is None or (self.sigma is None and len(self.thresholds) > 1)

    def start(self, data: Observations) -> tuple[Link, float]:
        """A first link, on a scale where the noise is 1; and the typical score on that scale."""
        counts = data.tally.level_counts + 0.5
        if len(counts) < 2:
            found = f"more than {MAX_LEVELS}" if len(counts) == 0 else "only one"
            raise InputError(f"The {self.name} likelihood needs 2 to {MAX_LEVELS} levels, but the data has {found}.")
        # The scores will add variance to the noise, which spreads the thresholds.
        guess = 1.25 * np.array([self.quantile(p) for p in counts.cumsum()[:-1] / counts.sum()])
        if self.thresholds is None:
            return Link.ordinal(self.kind, guess, self.sigma or 1.0), 0.0
        given = np.array(self.thresholds)
        if len(given) != len(guess):
            raise InputError(
                f"{len(given)} thresholds make {len(given) + 1} levels, but the data has {len(counts)}. "
                "If some level never occurs, declare them all with --levels."
            )
        sigma = self.sigma or (np.ptp(given) / np.ptp(guess) if self.learns else 1.0)
        return Link.ordinal(self.kind, given / sigma, sigma), float(np.median(given / sigma - guess))

    def refit(self, link: Link, terms: ThresholdTerms, rng: np.random.Generator | None = None) -> Link:
        """One Newton step on what is not given; with `rng`, a draw from the Gaussian around that step."""
        if not self.learns:
            return link
        old = link.thresholds
        if self.thresholds is None:
            free, terms = np.eye(len(old)), add(terms, _pseudo_observations(link))
        else:
            free = old[:, None]
        hessian = free.T @ terms.hessian @ free
        root = np.linalg.cholesky(hessian + 1e-9 * (1 + hessian.trace()) * np.eye(len(hessian)))
        whitened = np.linalg.solve(root, -free.T @ terms.gradient) + (rng.standard_normal(len(root)) if rng else 0)
        step = free @ np.linalg.solve(root.T, whitened)
        # No gap may close by more than half, and no threshold may leap.
        step /= max(
            1.0, 2 * (-np.diff(step) / np.diff(old)).max(initial=0), abs(step).max() / max(1, abs(old).max() / 4)
        )
        unit = link.unit if self.thresholds is None else link.unit * (old @ old) / (old @ (old + step))
        return Link.ordinal(self.kind, old + step, unit)


@dataclass(frozen=True)
class Probit(Ordinal):
    """Ordered levels with normal noise of standard deviation `sigma`. See `Ordinal`."""

    name = "probit"
    kind = links.PROBIT
    quantile = staticmethod(NormalDist().inv_cdf)


@dataclass(frozen=True)
class Logit(Ordinal):
    """Ordered levels with logistic noise of scale `sigma`. See `Ordinal`."""

    name = "logit"
    kind = links.LOGIT

    @staticmethod
    def quantile(p: float) -> float:
        return math.log(p / (1 - p))


Likelihood = Gaussian | Ordinal
BY_KIND: dict[int, type[Probit | Logit | Gaussian]] = {
    links.PROBIT: Probit,
    links.LOGIT: Logit,
    links.GAUSSIAN: Gaussian,
}
BY_NAME = {kind.name: kind for kind in BY_KIND.values()}


def choose(likelihood: Any, data: Observations, prefers_levels: bool = True) -> Likelihood:
    """The likelihood that the user named, or else the one that suits the data."""
    if isinstance(likelihood, Gaussian | Probit | Logit):
        return likelihood
    if likelihood is None:
        few = data.labels.declared or 2 <= len(data.labels.levels) <= MOST_LEVELS_BY_DEFAULT
        return Probit() if few and (prefers_levels or data.labels.levels.dtype == object) else Gaussian()
    if str(likelihood).lower() not in BY_NAME:
        raise InputError(f"The likelihood must be one of {', '.join(BY_NAME)}, not {likelihood!r}.")
    return BY_NAME[str(likelihood).lower()]()


def _pseudo_observations(link: Link) -> ThresholdTerms:
    """Half an observation of each level, which keeps the thresholds of unused levels finite and apart."""
    n, thresholds = len(link.lower), link.thresholds
    block = Block.of(0, np.array([0, n]), np.zeros(n, np.uint32), np.arange(n, dtype=np.uint8), np.full(n, 0.5))
    scores, noise = np.full(n, np.median(thresholds), np.float32), max(1.0, np.ptp(thresholds) / 4)
    return threshold_terms(block, link, scores, np.full(n, 1 / noise, np.float32))
