"""The plain record that every solver returns. It lives on the solver's own scale, which the link describes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.features import Encoder
from qmc_dask.data.recoding import Recoding
from qmc_dask.errors import FitError
from qmc_dask.kernels import products
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.store.lazy import LazyArray

# An array with a line for each id. A solver gives `Blocks` of it, and a large saved model has a `LazyArray`.
type Tall = Any
NEW_SHARE = 0.05  # Of the entries to come, those that are taken to be of new ids.


class FeatureEffects(NamedTuple):
    """What the features that the user gives add to a prior mean."""

    beside_pattern: Array  # (features, lanes)
    alone: Array  # The same for an id with no entries. They add to the unknown id's mean.
    explained: Array  # (lanes,) Of its variance.


class MeanFormula(NamedTuple):
    """A new row's prior mean, from its n columns j: trend[0] + trend[1] log n + Σ effects[j] / √(n + p)."""

    trend: Array  # (2, lanes)
    effects: Tall | None  # (columns, lanes)
    count_range: Array  # (2,) To which n is clipped in log n.
    padding: float = 0.0  # p
    of_features: FeatureEffects | None = None


class SidePrior(NamedTuple):
    """What is assumed of a new row before its observations."""

    precision: Array  # (lanes, lanes); zero in a lane that is pinned to 1
    scale_shape: float = np.inf  # Squared scales are Gamma(shape, shape), so infinity makes them all 1.
    mean: MeanFormula | None = None  # Zero without one.
    encoder: Encoder | None = None  # Of any features that the user has given.

    @property
    def pinned(self) -> int:
        """The lane, if the model is Bayesian."""
        return int(self.precision.diagonal().argmin())


class Side(NamedTuple):
    """The rows, or the columns. Each array has one more entry, the last, that stands for an unknown id."""

    means: Tall  # (n + 1, width), padded to whole vectors
    variances: Tall | None  # (n + 1, width). A point estimate has none.
    scales: Tall  # (n + 1,) each one's factor on the inverse noise
    counts: Tall  # (n + 1,) uint32: each one's observations
    prior: SidePrior
    biases: Tall | None = None  # (n + 1,) Of a model of biases alone, in the values' units. NaN for a later id.

    @property
    def arrays(self) -> dict[str, Tall]:
        """Those that have an entry for each id, by name."""
        arrays = {"means": self.means, "variances": self.variances, "scales": self.scales, "counts": self.counts}
        return {name: array for name, array in (arrays | {"biases": self.biases}).items() if array is not None}

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.means, LazyArray)

    def with_arrays(self, make: Callable[[str], Tall]) -> Side:
        """With each of those replaced, given its name."""
        return self._replace(**{name: make(name) for name in self.arrays})

    def converted(self, own: Callable[[Tall], Tall], others: Callable[[Tall], Tall]) -> Side:
        """With a function applied to each of those, and another to any effects of the other side's ids."""
        prior = self.prior
        if prior.mean is not None and prior.mean.effects is not None:
            prior = prior._replace(mean=prior.mean._replace(effects=others(prior.mean.effects)))
        return self.with_arrays(lambda name: own(getattr(self, name)))._replace(prior=prior)


class Factors(NamedTuple):
    """score = offset + rows.means @ columns.meansᵀ, and the user's score is link.centre + link.unit · score.

    Methods take pairs of indices, of which −1 is an unknown id.
    """

    rows: Side
    columns: Side
    link: Link
    offset: float = 0.0
    bound: float = np.inf  # No score lies further from zero than this.
    recoding: Recoding = Recoding()

    @property
    def is_bayesian(self) -> bool:
        return self.rows.variances is not None

    @property
    def lanes(self) -> int:
        """The coordinates in use: the rank, and for a Bayesian model two more for the biases."""
        return len(self.rows.prior.precision)

    @property
    def rank(self) -> int:
        return self.lanes - 2 if self.is_bayesian else self.lanes

    @property
    def link_without_origin(self) -> Link:
        """For values as `Recoding.applied_to` gives them."""
        return self.link._replace(centre=self.link.centre - self.recoding.origin)

    def converted(self, convert: Callable[[Tall], Tall]) -> Factors:
        """With a function applied to every tall array."""
        return self._replace(
            rows=self.rows.converted(convert, convert), columns=self.columns.converted(convert, convert)
        )

    def transposed(self) -> Factors:
        return self._replace(rows=self.columns, columns=self.rows)

    def scores(self, rows: Array, columns: Array) -> Array:
        return products.scores(self.rows.means, self.columns.means, rows, columns) + self.offset

    def latent(self, rows: Array, columns: Array) -> Array:
        """The scores in the user's units."""
        return self.link.in_users_units(self.scores(rows, columns))

    def latent_deviations(self, rows: Array, columns: Array) -> Array:
        """Their posterior standard deviations."""
        _, variances = products.score_moments(self.rows, self.columns, rows, columns)
        return self.link.unit * np.sqrt(variances, dtype=float)

    def predictive(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """Each entry's score, and the inverse of the noise about it, which includes any variance of the score."""
        if not self.is_bayesian:
            return self.scores(rows, columns), np.full(len(rows), self.link.inverse_noise)
        scores, variances = products.score_moments(self.rows, self.columns, rows, columns)
        scales = self.rows.scales[rows] * self.columns.scales[columns]
        return scores, self.link.predictive_inverse_noise(scales, variances)


def likeness_to_unknown(counts: Array) -> Array:
    """The weight of each known id in what is expected of an unknown one.

    That may be new, and then as popular as any. Or it may be too rare to have been seen: by Good and Turing's rule such
    ids have as many entries to come as those that were seen once.
    """
    return (NEW_SHARE * counts + (counts == 1)).astype(np.float32)


def with_unknown(counts: Array) -> Array:
    """Counts with the unknown id's at the end."""
    return np.append(counts, 0).astype(np.uint32)


def counts_with_unknown(counts: Blocks[Array]) -> Blocks[Array]:
    """The same, of blocks."""
    return counts.view(np.astype, np.uint32).appended(0)


def weighted_mean(factors: Blocks[Array], weights: Blocks[Array]) -> Array:
    """It takes one round. Every factor goes into it, so it also shows whether they are all finite."""
    total, weight = factors.sum(_weighted_sum, weights)
    if not np.isfinite(total).all():
        raise FitError("The fit broke down: its factors are not finite. Check any sigma or thresholds given.")
    return total / weight


def _weighted_sum(factors: Array, weights: Array) -> tuple[Array, float]:
    return weights @ factors, float(weights.sum())
