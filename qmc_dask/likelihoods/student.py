"""Real values whose noise has heavy tails, so that an outlier has little say."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
lazy from scipy.special import stdtrit

from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.errors import InputError
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array

from .gaussian import Gaussian, GaussianForecast

FREEDOMS = np.array([1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 7, 10, 15, 25])  # Those among which one is learned.
FIRST_FREEDOM = 4.0  # Until the residuals can tell.
EVIDENCE = 5.0  # The gain in log-likelihood without which the noise is taken to be normal.
PER_OCTAVE, LOWEST_OCTAVE, OCTAVES = 4, -20, 72  # Of the histogram of the residuals' sizes.
_SIZES = 2 ** (LOWEST_OCTAVE + (np.arange(PER_OCTAVE * OCTAVES) + 0.5) / PER_OCTAVE)
SCALE_STEPS = 12


class TailTerms(NamedTuple):
    """Sums over entries whose residuals are a, in units of the noise."""

    loss: float
    squares: float  # Σ a², each discounted as an outlier.
    histogram: Array  # Of log |a|.
    size: int


class StudentForecast(GaussianForecast):
    def _noise_quantile(self, share: float) -> float:
        return float(stdtrit(self.link.freedom, share))

    def _noise(self, rng: np.random.Generator) -> Array:
        freedom = self.link.freedom
        return rng.standard_t(freedom, len(self.scores)) if freedom < math.inf else super()._noise(rng)

    def _loss(self, distances: Array) -> Array:
        return _loss(distances, self.link.freedom)


@dataclass(frozen=True)
class Student(Gaussian):
    """Real values: the score plus noise from Student's t distribution. What is not given is learned.

    Parameters
    ----------
    sigma
        The scale of the noise.
    freedom
        Its degrees of freedom, from 1 for the heaviest tails to infinity for normal noise.
    relative
        Divide each value by the magnitudes of its row and its column before it is fitted. The noise is then in
        proportion to those.
    """

    freedom: float | None = None
    relative: bool = False

    name = "student"
    forecast = StudentForecast
    criterion = "mae"
    has_constant_curvature = False
    is_only_bayesian = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.freedom is not None and not self.freedom >= 1:
            raise InputError(f"freedom must be at least 1, not {self.freedom}.")

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        return cls(link.unit / link.inverse_noise, link.freedom, recoding.is_relative)

    @property
    def given(self) -> dict[str, Any]:
        return {"sigma": self.sigma, "freedom": self.freedom, "relative": self.relative}

    def recoding(self, survey: Callable[[], Survey]) -> Recoding:
        if not self.relative:
            return Recoding(*survey().ends)
        return Recoding(*survey().ends, origin=survey().origin, typical_size=survey().typical_size)

    def standardised(self, data: Observations, survey: Callable[[], Survey]) -> Observations:
        """By the mean and the deviation, a few gross outliers would make all else look flat."""
        return replace(data, tally=data.tally._replace(mean=survey().median, deviation=survey().spread))

    def start(self, data: Observations) -> tuple[Link, float]:
        link, offset = super().start(data)
        return link._replace(freedom=float(self.freedom or FIRST_FREEDOM)), offset

    def terms(
        self, block: Block, link: Link, scores: Array, inverse_noise: Array, multiples: Array | None = None
    ) -> TailTerms:
        slopes, _ = links.slopes(block.without_weights(), link._replace(freedom=math.inf), scores, inverse_noise)
        narrowing = 1 if block.given_weights is None else np.sqrt(block.weights)
        sizes = np.maximum(abs(narrowing * slopes / inverse_noise), _SIZES[0], dtype=float)
        multiples = np.ones(block.size) if multiples is None else multiples
        places = np.minimum(PER_OCTAVE * (np.log2(sizes) - LOWEST_OCTAVE), len(_SIZES) - 1).astype(int)
        return TailTerms(
            loss=float(multiples @ _loss(sizes, link.freedom)),
            squares=float(multiples @ _discounted(sizes**2, link.freedom)),
            histogram=np.bincount(places, multiples, len(_SIZES)),
            size=block.size,
        )

    def refined(self, link: Link, terms: TailTerms) -> Link:
        return link if self.freedom else link._replace(freedom=_likeliest_freedom(terms))

    def drawn(self, link: Link, terms: TailTerms, n: int, rng: np.random.Generator) -> Link:
        return self.refined(super().drawn(link, terms._replace(loss=terms.squares / 2), n, rng), terms)


def _likeliest_freedom(terms: TailTerms) -> float:
    """Each candidate gets its own best scale, since the link's may lag behind the residuals."""
    used = np.flatnonzero(terms.histogram)
    if not len(used):
        return math.inf
    squares, shares = _SIZES[used] ** 2, terms.histogram[used] / terms.histogram.sum()
    freedoms, variances = FREEDOMS[:, None], np.full((len(FREEDOMS), 1), squares[shares.cumsum().searchsorted(0.5)])
    for _ in range(SCALE_STEPS):  # Kent, Tyler and Vardi's form of EM.
        precisions = shares / (freedoms + squares / variances)
        variances = (precisions @ squares / precisions.sum(axis=1))[:, None]
    losses = [
        shares @ _loss(np.sqrt(squares / variance), freedom) + math.log(variance) / 2
        for freedom, variance in zip(FREEDOMS, variances[:, 0], strict=True)
    ]
    gain = (1 + math.log(shares @ squares)) / 2 - min(losses)
    return float(FREEDOMS[np.argmin(losses)]) if terms.size * gain > EVIDENCE else math.inf


def _discounted(squares: Array, freedom: float) -> Array:
    return squares * (1 + 1 / freedom) / (1 + squares / freedom)


def _loss(distances: Array, freedom: float) -> Array:
    """−log f, less the constant that the normal density has."""
    if freedom == math.inf:
        return 0.5 * distances**2
    constant = math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2) + math.log(freedom / 2) / 2
    return (freedom + 1) / 2 * np.log1p(distances**2 / freedom) + constant
