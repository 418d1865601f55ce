"""A variational iteration's task: improve one block's rows, and sum what the columns and the driver need.

The equations are in `qmc_dask.kernels.variational`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import ColumnTerms, Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, blank, pad
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.solvers.samples import Sample

from .basis import padded_product
from .priors import Moments, Prior
from .schedule import Phase

HIGH_SIGNAL_STEPS = 5  # For each row. With one, rows of uneven size end with several times the error.
MOST_LEVERAGE = 0.5  # Early in a fit the variances are too rough for more.


class Broadcast(NamedTuple):
    """What every task is sent."""

    change_of_basis: Array  # The rows still await these two.
    scale_divisor: float
    prior: Prior
    likelihood: Likelihood
    link: Link
    phase: Phase
    is_high_signal: bool


class FromRows(NamedTuple):
    """What each column gets from its rows. It adds up over blocks."""

    terms: ColumnTerms
    row_squares: Array | None  # Σ E[u²]. Only where the signal is high.


class RowSums(NamedTuple):
    """What the driver gets."""

    moments: Moments
    left_out: Any  # The likelihood's terms for the leave-one-out sample.
    left_out_weight: float


def improve_rows(
    block: Block, rows: Posterior, features: Array, sample: Sample, columns: Posterior, sent: Broadcast
) -> tuple[Posterior, FromRows, RowSums]:
    phase, priors = sent.phase, sent.prior.at(features, block.counts)
    rows = Posterior(
        padded_product(rows.means, sent.change_of_basis), blank(rows.means), rows.scales / sent.scale_divisor
    )
    scale_shape = sent.prior.scale_shape if phase.learns_scales else math.inf
    terms = sweep(
        block,
        sent.link,
        rows,
        RowPrior(priors.means, pad(sent.prior.precision, np.float32), scale_shape),
        columns,
        steps=HIGH_SIGNAL_STEPS if sent.is_high_signal else 1,
        over_relaxation=phase.over_relaxation,
        with_scales=phase.has_scales,
        with_noise_slopes=phase.learns_scales or sent.likelihood.learns_noise,
    )
    row_squares = None
    if sent.is_high_signal:
        row_squares = products.multiply_transposed(block, None, rows.means**2 + rows.variances, len(columns.means))
    return (
        rows,
        FromRows(terms, row_squares),
        RowSums(
            moments=priors.moments(rows.means, rows.scales, rows.variances),
            left_out=_left_out_terms(sample, sent.likelihood, sent.link, rows, columns),
            left_out_weight=float(sample.weights.sum()),
        ),
    )


def _left_out_terms(sample: Sample, likelihood: Likelihood, link: Link, rows: Posterior, columns: Posterior) -> Any:
    """As if each observation had been left out. Thresholds that are fitted to these suit new entries."""
    scores = sample.scores(rows, columns)
    # While spare lanes fade, all variance counts as leverage. That errs on the side of caution.
    cautious = scores._replace(variances=scores.variances + scores.inert, inert=0 * scores.inert)
    means, inverse_noise = sample.left_out(link, cautious, MOST_LEVERAGE)
    found = likelihood.terms(sample.block, link, means, inverse_noise, sample.multiples)
    return found._replace(loss=found.loss + float(sample.weights @ likelihood.log_normaliser(inverse_noise)))
