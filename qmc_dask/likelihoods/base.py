"""What every likelihood provides.

A `Likelihood` holds what the user fixed, and never changes. What is learned of it lives in a `Link`, which is on the
solver's own scale and is all that kernels see. The defaults here are for what a likelihood has nothing to say about.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.errors import InputError
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array


class Misses(NamedTuple):
    """How a forecast fared on each entry."""

    residuals: Array  # From the expected value.
    log_losses: Array
    hits: Array | None  # Whether the likeliest level was the observed one. Real values have none.


@dataclass(frozen=True)
class Forecast:
    """The distributions of some entries."""

    link: Link
    levels: Levels
    scores: Array
    inverse_noise: Array  # Of each entry, with the variance of its score included.
    recoding: Recoding = field(default_factory=Recoding)

    def mean(self) -> Array:
        """The expected numbers. Words count from zero."""
        raise NotImplementedError

    def quantile(self, share: float) -> Array:
        """Values that the entries can take."""
        raise NotImplementedError

    def sample(self, rng: np.random.Generator) -> Array:
        """A value for each entry, drawn independently."""
        raise NotImplementedError

    def median(self) -> Array:
        return self.quantile(0.5)

    def typical(self) -> Array:
        """The mean, or for words the median."""
        return self.median() if self.levels.are_words else self.mean()

    def probabilities(self) -> Array:
        """(n, K), for K levels."""
        return np.empty((len(self.scores), 0))

    def misses(self, observed: Array) -> Misses:
        """`observed` is as a block holds it."""
        raise NotImplementedError

    def deviations(self, observed: Array) -> Array:
        """How far above or below its score each observation lies, in deviations of the usual noise."""
        raise NotImplementedError


@dataclass(frozen=True)
class Likelihood:
    """The distribution of an observation, given its score."""

    name: ClassVar[str]
    kind: ClassVar[int]  # As the kernels know it.
    forecast: ClassVar[type[Forecast]]
    criterion: ClassVar[str]  # The error by which validation compares iterations.
    has_constant_curvature: ClassVar[bool] = False  # If so, −log f is a square in the score.
    is_only_bayesian: ClassVar[bool] = False  # If so, the solvers that give point estimates refuse it.

    @classmethod
    def fitted(cls, link: Link, recoding: Recoding) -> Self:
        """With everything filled in from a link."""
        raise NotImplementedError

    @property
    def given(self) -> dict[str, Any]:
        """Its parameters by name, with None for those that are learned."""
        raise NotImplementedError

    def describe(self) -> str:
        """Models and checkpoints store this text, so it never changes."""
        parameters = ", ".join(f"{name}={value!r}" for name, value in self.given.items())
        return f"{self.name.capitalize()}({parameters})"

    @property
    def fixes_noise(self) -> bool:
        return self.given["sigma"] is not None

    @property
    def shuns_spare_dimensions(self) -> bool:
        """Whether the sampler is to keep them from passing for noise. See `solvers.bayes.hyperpriors`."""
        return self.fixes_noise

    @property
    def fixes_origin(self) -> bool:
        """Whether what was given leaves no room for an offset common to all scores."""
        return False

    @property
    def learns_edges(self) -> bool:
        """Whether it has edges that `refined` moves."""
        return False

    @property
    def learns_noise(self) -> bool:
        """Whether `with_noise` learns from the residuals."""
        return False

    def levels(self, of_data: Levels) -> Levels:
        """Those that a model has."""
        raise NotImplementedError

    def recoding(self, survey: Callable[[], Survey]) -> Recoding:
        """What must be done to the values before they are fitted."""
        return Recoding()

    def standardised(self, data: Observations, survey: Callable[[], Survey]) -> Observations:
        """The recoded data, with the mean and deviation in its tally that `start` should go by."""
        return data

    def start(self, data: Observations) -> tuple[Link, float]:
        """A first link, and the typical score on its scale."""
        raise NotImplementedError

    def start_within(self, data: Observations, alpha: float | None) -> tuple[Link, float]:
        """A first link and a bound ±α on the user's scores that suit each other, keeping whatever was given."""
        raise NotImplementedError

    def start_from(self, earlier: Link, link: Link) -> tuple[Link, float, float]:
        """A first link with what an earlier one had learned; and the scale and shift from its scores to ours."""
        return link, 1.0, 0.0  # Every scale has a spread of about 1, which serves for a start.

    def score_spread(self, data: Observations) -> float:
        """How many times the usual spread the scores must have on the first link's scale, for what was given."""
        return 1.0

    def log_normaliser(self, inverse_noise: Any) -> Any:
        """The part of −log f that does not depend on the score, and that kernels leave out."""
        return np.zeros_like(inverse_noise)

    def terms(
        self, block: Block, link: Link, scores: Array, inverse_noise: Array, multiples: Array | None = None
    ) -> Any:
        """A record with the `loss` of these entries, and what `refined` and `drawn` need. It adds up over blocks.

        Each entry may stand for a multiple of itself.
        """
        if multiples is not None:
            block = block._replace(weights=multiples if block.given_weights is None else multiples * block.weights)
        return self._terms(block, link, scores, inverse_noise)

    def _terms(self, block: Block, link: Link, scores: Array, inverse_noise: Array) -> Any:
        return links.threshold_terms(block, link, scores, inverse_noise)

    def refined(self, link: Link, terms: Any) -> Link:
        """With edges, or tails, that suit the terms better."""
        return link

    def with_noise(self, link: Link, mean_square: float) -> Link:
        """With the noise that was given, or else the one for residuals of this mean square in units of the link's."""
        return link

    def drawn(self, link: Link, terms: Any, n: int, rng: np.random.Generator) -> Link:
        """A draw of whatever is learned, given the terms of all n observations."""
        raise NotImplementedError

    def anchored(self, link: Link, mean_square_score: float) -> Link:
        """With what keeps the scores' scale from drifting, where the observations barely fix it."""
        return link

    def recentred(self, link: Link, shift: float) -> Link | None:
        """The link under which scores that are lower by `shift` mean the same, or None if what was given forbids it."""
        return None


def check_sigma(sigma: float | None) -> None:
    if sigma is not None and not 0 < sigma < math.inf:
        raise InputError(f"sigma must be a positive number, not {sigma}.")
