"""The two halves of a variational iteration: rows in the tasks, and then columns on the driver."""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.factors import NOTHING
from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.variational import LOGIT_STEP, Packed, Posterior, Pulls, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, blank, pad
from qmc_dask.solvers.problem import Problem

from . import leave_one_out
from .priors import COLUMNS, Moments, Prior, turn

MOMENTUM = 0.2  # The share of its last step that a column repeats while steps are stretched.
SHARP_PASSES = 5  # Steps that a row takes when the signal is far above the noise.


class Steps(NamedTuple):
    """Each column's last step, the slope along it at the time, and the factor by which its steps are shortened."""

    vectors: Array
    gains: Array
    damping: Array


class Orders(NamedTuple):
    """What every task is sent."""

    turn: Array
    gauge: float
    prior: Prior
    columns: Packed
    link: Link
    learns_scales: bool
    wants_spreads: bool
    stretch: float
    is_sharp: bool


class Shares(NamedTuple):
    """What a task returns."""

    pulls: Pulls
    moments: Moments
    squares: Array  # For each column, Σ E[u²] over its rows; empty unless the data is sharp.
    terms: ThresholdTerms
    weight: float  # Of the sample behind `terms`.


def improve_rows(
    block: Block, rows: Posterior, features: Array, sample: Block, orders: Orders
) -> tuple[Posterior, Shares]:
    prior, columns = orders.prior, orders.columns.apart
    own = Posterior(turn(rows.means, orders.turn), blank(rows.means), rows.scales / orders.gauge)
    others = orders.columns if prior.shape < math.inf else orders.columns._replace(scales=columns.scales[:0])
    pulls = Pulls(blank(columns.means), np.zeros(len(columns.means) * orders.wants_spreads, np.float32))
    shape = prior.shape if orders.learns_scales else math.inf
    row_prior = RowPrior(turn(features, prior.weights), pad(prior.precision, np.float32), shape)
    passes = SHARP_PASSES if orders.is_sharp else 1
    sweep(block, orders.link, own, row_prior, others, pulls, passes, orders.stretch)
    squares = NOTHING
    if orders.is_sharp:
        squares = products.multiply_transposed(
            block, np.ones(block.size, np.float32), own.means**2 + own.variances, len(columns.means)
        )
    moments = Moments.of(own, block.counts, features, row_prior.means, prior)
    return own, Shares(
        pulls, moments, squares, leave_one_out.terms(sample, orders.link, own, columns), float(sample.weights.sum())
    )


def improve_columns(
    problem: Problem, orders: Orders, columns: Posterior, prior: Prior, last: Steps, shares: Shares, expected: Array
) -> tuple[Posterior, Steps]:
    """One preconditioned step for every column.

    A column's curvature is close to its total weight times the rows' second moment. In the basis that
    makes both that and the prior diagonal, the step is a division.
    """
    used, (means, _, scales) = problem.rank + 2, columns
    free, precision, moment = prior.free, prior.precision, shares.moments.weighted / problem.size
    root = np.linalg.cholesky(prior.covariance[np.ix_(free, free)])
    stiffness, vectors = np.linalg.eigh(root.T @ moment[np.ix_(free, free)] @ root)
    basis, stiffness = np.zeros((used, len(free))), stiffness.clip(0).astype(np.float32)
    basis[free] = root @ vectors

    weight, gradient = shares.pulls.sums[:, used + COLUMNS], turn(expected - means, precision) + shares.pulls.sums
    stiff = np.full(means.shape[1], np.inf, np.float32)
    stiff[free] = precision.diagonal()[free]
    diagonal, easing = np.outer(weight, pad(moment.diagonal()[None], np.float32)) + stiff, np.float32(1)
    if len(shares.squares):
        own = shares.squares * (weight / np.maximum(problem.column_counts, 1).astype(np.float32))[:, None] + stiff
        diagonal, easing = own, np.sqrt(np.divide(diagonal, own, out=np.ones_like(own), where=own < np.inf))
    give = 1 / (1 + np.outer(weight, stiffness))
    # The fewer observations per dimension, the further a column's own curvature strays from the shared one.
    leverage = give @ stiffness * weight / np.maximum(problem.column_counts, 1).astype(np.float32)
    # If the slope along the last step has turned strongly against it, that step was too long.
    overshoot = -np.einsum("jd,jd->j", gradient, last.vectors) / np.maximum(last.gains, 1e-12)
    damping = np.clip(last.damping * np.clip(0.7 + overshoot, 0.7, 4), 1, 1e4)
    give *= (orders.stretch / (damping * (1 + leverage)))[:, None]
    whitened = (gradient * easing)[:, :used] @ basis.astype(np.float32) * give
    if orders.link.kind == links.LOGIT:
        whitened /= np.maximum(1, np.sqrt(whitened**2 @ stiffness) / LOGIT_STEP)[:, None]
    steps = turn(whitened, basis.T) * easing
    if orders.stretch > 1:
        steps[:, : problem.rank] += MOMENTUM * last.vectors[:, : problem.rank]
    return Posterior(means + steps, 1 / diagonal, scales), Steps(steps, np.einsum("jd,jd->j", gradient, steps), damping)


def rescale_columns(problem: Problem, columns: Posterior, shape: float, shares: Shares) -> tuple[Posterior, float]:
    """New scales if they are learned, and the expected sum of squared residuals in units of the noise."""
    if not len(shares.pulls.spreads):
        return columns, 0.0
    used, moments = problem.rank + 2, (shares.moments.weighted.diagonal() / problem.size).astype(np.float32)
    if len(shares.squares):
        moments = shares.squares[:, :used] / np.maximum(problem.column_counts, 1)[:, None]
    blur = (columns.variances[:, :used] * moments).sum(axis=1) * shares.pulls.sums[:, used + COLUMNS]
    misfits = np.maximum(problem.column_weights + shares.pulls.spreads + blur, 0)
    if shape < math.inf:
        squares = (2 * shape + problem.column_weights) / (2 * shape + misfits / columns.scales**2)
        columns = columns._replace(scales=np.sqrt(squares).astype(np.float32))
    return columns, float(misfits.sum())
