"""Half a sweep of the sampler: one side's factors given the other's, and then its prior."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.gibbs import Draw, draw
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior, RowPrior
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Pass
from qmc_dask.solvers.samples import Place, Sample

from . import averaging
from .averaging import Chain
from .hyperpriors import Broad, SpikeAndSlab
from .priors import Moments, Prior

Measure = Callable[..., Any]


class Sweep(NamedTuple):
    """What both halves share."""

    likelihood: Likelihood
    link: Link
    overshoot: float


class Sums(NamedTuple):
    """Of a side's new draw."""

    moments: Moments
    cross: Array  # With its running mean.
    measured: Any


def drawn(
    over: Pass,
    own: Chain,
    features: Blocks[Array],
    other: Chain,
    sweep: Sweep,
    rng: np.random.Generator,
    measure: Measure,
    *for_measure: Any,
) -> tuple[Chain, Sums]:
    """One round, over blocks whose rows are the `own` side. Each also gives a `measure` of the new draw."""
    others, seed = over.exchange.pull(other.draw), int(rng.integers(2**62))
    precision = pad(own.prior.precision, np.float32)
    kept, sums = over.blocks.map_sum(
        _draw_block, own.draw, own.average, features, others, own.prior, precision, sweep, seed, measure, *for_measure
    )
    prior = _next_prior(own.prior, other.prior, sums.moments, sweep, rng)
    return own._replace(draw=kept.view(itemgetter(0)), average=kept.view(itemgetter(1)), prior=prior), sums


def _next_prior(own: Prior, other: Prior, moments: Moments, sweep: Sweep, rng: np.random.Generator) -> Prior:
    if not sweep.likelihood.shuns_spare_dimensions:
        precision = own.precision[np.ix_(own.free, own.free)]
        return own.draw(moments, Broad.drawn(precision, 1 / sweep.link.inverse_noise, rng), rng)
    variances, others = (prior.covariance.diagonal()[prior.free] for prior in (own, other))
    return own.about_zero().draw(moments, SpikeAndSlab.drawn(variances, others, sweep.link.noise_deviation, rng), rng)


def _draw_block(
    block: Block, last: Draw, average: Posterior, features: Array, other: Draw,
    prior: Prior, precision: Array, sweep: Sweep, seed: int, measure: Measure, *for_measure: Any,
) -> tuple[tuple[Draw, Posterior], Sums]:  # fmt: skip
    own, priors = Draw(pad(last.factors, np.float32), last.scales.copy()), prior.at(features, block.counts)
    row_prior = RowPrior(priors.means, precision, prior.scale_shape, floor=1 / prior.covariance.trace())
    scales = other.scales if prior.has_scales else None
    draw(block, sweep.link, own, row_prior, other.factors, scales, seed, sweep.overshoot)
    cross = averaging.cross_moment(own, average, priors.counts)
    return (own, average), Sums(
        priors.moments(own.factors, own.scales), cross, measure(block, own, other, *for_measure)
    )


def likelihood_terms(block: Block, own: Draw, other: Draw, sweep: Sweep) -> Any:
    scores = products.scores(own.factors, other.factors, block.rows, block.columns)
    row_inverse_noise = np.repeat(own.scales * np.float32(sweep.link.inverse_noise), block.counts)
    return sweep.likelihood.terms(block, sweep.link, scores, row_inverse_noise * other.scales.take(block.columns))


def sample_scores(block: Block, own: Draw, other: Draw, sample: Sample, place: Place) -> Array:
    """Of the whole sample, with zeros for the other blocks' parts."""
    scores = np.zeros(place.total, np.float32)
    scores[place.entries] = products.scores(own.factors, other.factors, sample.block.rows, sample.block.columns)
    return scores
