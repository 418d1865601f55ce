"""Between a Bayesian solver's posterior and a side of a model, in both directions."""

import math
from typing import Any

import numpy as np

from qmc_dask.factors import MeanFormula, Side, SidePrior, counts_with_unknown
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array, aligned, blank
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem

from . import features
from .basis import padded_product
from .features import Features
from .priors import Prior
from .stand_ins import Pair, stand_ins

LEAST_VARIANCE = 0.01  # Added to a warm start's prior, so that a lane which the earlier model left unused can grow.


def as_sides(
    problem: Problem, posteriors: Pair[Blocks[Posterior]], priors: Pair[Prior], found: Features | None
) -> Pair[Side]:
    """The rows, and the columns."""
    formulas = features.as_formulas(problem, found, *priors)
    counts, unknown = (problem.counts_of_rows, problem.counts_of_columns), stand_ins(problem, posteriors, priors)
    rows, columns = map(_as_side, posteriors, counts, priors, formulas, unknown, strict=True)
    return rows, columns


def _as_side(
    posteriors: Blocks[Posterior], counts: Blocks[Array], prior: Prior, formula: MeanFormula, unknown: Posterior
) -> Side:
    def with_stand_in(name: str, line: Any) -> Blocks[Array]:
        return posteriors.field(name).view(_where_empty, counts, line).appended(line)

    return Side(
        means=with_stand_in("means", unknown.means),
        variances=with_stand_in("variances", unknown.variances),
        scales=with_stand_in("scales", unknown.scales),
        counts=counts_with_unknown(counts),
        prior=SidePrior(prior.precision, prior.scale_shape, formula),
    )


def at_prior_mean(lines: range, prior: Prior) -> Posterior:
    means = aligned(len(lines), prior.lanes, np.float32)
    means[:, : prior.lanes] = prior.coefficients[0]
    return Posterior(means, blank(means), np.ones(len(lines), np.float32))


def as_features_suggest(features: Array, prior: Prior) -> Posterior:
    means = padded_product(features, prior.coefficients)
    return Posterior(means, blank(means), np.ones(len(means), np.float32))


def with_divided_scales(posterior: Posterior, divisor: float) -> Posterior:
    return posterior._replace(scales=posterior.scales / divisor)


def inherit(
    problem: Problem, side: Blocks[range], prior: Prior, earlier: Side, places: Array, scale: float, shift: float
) -> tuple[Blocks[Posterior], Prior]:
    """The rows at `places` of an earlier side, for scores of scale · theirs + shift; and their prior."""
    assert problem.init
    shared = list(range(min(problem.rank, problem.init.factors.rank)))
    # Only a Bayesian model has variances and biases.
    earlier_bias = None if earlier.variances is None else np.flatnonzero(earlier.prior.precision.diagonal())[-1]
    picked = problem.spread(side, (earlier.means, earlier.variances), places)
    if problem.init.factors.recoding.is_relative:
        picked = picked.view(_without_magnitudes, earlier.prior.pinned)
    new, sums = picked.map_sum(_inherited, prior, len(shared), earlier_bias, scale, shift)

    inherited = shared if earlier_bias is None else [*shared, prior.free[-1]]
    means, squares = (total / len(places) for total in sums)
    coefficients, covariance = prior.coefficients.copy(), prior.covariance.copy()
    coefficients[0, prior.free] = means[prior.free]
    covariance[inherited, inherited] = (squares - means**2)[inherited] + LEAST_VARIANCE
    return new, prior._replace(coefficients=coefficients, covariance=covariance)


def _without_magnitudes(earlier: tuple[Array, Array], pinned: int) -> tuple[Array, Array]:
    means, variances = earlier
    return means / means[:, [pinned]], variances / means[:, [pinned]] ** 2


def _inherited(
    earlier: tuple[Array, Array], prior: Prior, shared: int, earlier_bias: int | None, scale: float, shift: float
) -> tuple[Posterior, tuple[Array, Array]]:
    """With Σ E[u] and Σ E[u²]."""
    means, variances = earlier
    new, bias = at_prior_mean(range(len(means)), prior), prior.free[-1]
    new.means[:, :shared] = means[:, :shared] * math.sqrt(scale)
    new.means[:, bias] = shift
    if earlier_bias is not None:
        new.variances[:, :shared] = variances[:, :shared] * scale
        new.means[:, bias] += means[:, earlier_bias] * scale
        new.variances[:, bias] = variances[:, earlier_bias] * scale**2
    return new, (new.means.sum(axis=0, dtype=float), (new.means**2 + new.variances).sum(axis=0, dtype=float))


def _where_empty(array: Array, counts: Array, line: Any) -> Array:
    if counts.all():
        return array
    filled = array.copy()
    filled[counts == 0] = line
    return filled
