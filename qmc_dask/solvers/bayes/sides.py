"""Between a Bayesian solver's posterior and a side of a model, in both directions."""

import math

import numpy as np

from qmc_dask.factors import MeanFormula, Side, SidePrior, with_unknown
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array, aligned, blank
from qmc_dask.parallel.memory import make_room

from .priors import Prior

LEAST_VARIANCE = 0.01  # Added to a warm start's prior, so that a lane which the earlier model left unused can grow.


def as_side(pieces: list[Posterior], counts: Array, prior: Prior, formula: MeanFormula) -> Side:
    """Unknown and empty rows are like the rarely seen ones, with the prior's variance."""
    width, counts = pieces[0].means.shape[1], with_unknown(counts)
    make_room(8 * width * len(counts))
    means, variances = aligned(len(counts), width, np.float32), aligned(len(counts), width, np.float32)
    np.concatenate([piece.means for piece in pieces], out=means[:-1])
    np.concatenate([piece.variances for piece in pieces], out=variances[:-1])
    scales = np.concatenate([*(piece.scales for piece in pieces), np.ones(1, np.float32)])

    is_empty = counts == 0
    rarity = np.where(is_empty, 0, 1 / np.maximum(counts, 1).astype(np.float32) ** 2)
    typical = rarity @ means / rarity.sum()
    typical[: prior.lanes][prior.covariance.diagonal() == 0] = 1
    means[is_empty], variances[is_empty, : prior.lanes], scales[is_empty] = typical, prior.covariance.diagonal(), 1
    return Side(means, variances, scales, counts, SidePrior(prior.precision, prior.scale_shape, formula))


def at_prior_mean(prior: Prior, size: int) -> Posterior:
    means = aligned(size, prior.lanes, np.float32)
    means[:, : prior.lanes] = prior.coefficients[0]
    return Posterior(means, blank(means), np.ones(size, np.float32))


def inherit(
    prior: Prior, earlier: Side, rank: int, places: Array, scale: float, shift: float
) -> tuple[Posterior, Prior]:
    """The rows at `places` of an earlier side of this rank, for scores of scale · theirs + shift; and their prior."""
    new, shared, bias = at_prior_mean(prior, len(places)), min(prior.lanes - 2, rank), prior.free[-1]
    new.means[:, :shared] = earlier.means[places, :shared] * math.sqrt(scale)
    new.means[:, bias] = shift
    inherited = list(range(shared))
    if earlier.variances is not None:  # Only a Bayesian model has variances and biases.
        earlier_bias = np.flatnonzero(earlier.prior.precision.diagonal())[-1]
        new.variances[:, :shared] = earlier.variances[places, :shared] * scale
        new.means[:, bias] += earlier.means[places, earlier_bias] * scale
        new.variances[:, bias] = earlier.variances[places, earlier_bias] * scale**2
        inherited.append(bias)

    coefficients, covariance = prior.coefficients.copy(), prior.covariance.copy()
    coefficients[0, prior.free] = new.means[:, prior.free].mean(axis=0)
    variances = new.means[:, inherited].var(axis=0) + new.variances[:, inherited].mean(axis=0)
    covariance[inherited, inherited] = variances + LEAST_VARIANCE
    return new, prior._replace(coefficients=coefficients, covariance=covariance)
