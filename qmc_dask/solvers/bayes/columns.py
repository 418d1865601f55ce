"""The columns' half of a variational iteration: one preconditioned step for each.

A column has the mean v and the prior N(μ, P⁻¹). Its gradient is b = what its rows summed + P (μ − v). Its Hessian,
P + Σ w E[u uᵀ] over its rows, is never formed. It is taken to be

    H = P + c M,    with c = Σ w, and M the mean of E[u uᵀ] over all observations.

The column's variance is 1 / diag H, and its step is H⁻¹ b, divided by a damping that makes up for errors in H.
Where the signal is high, H is first rescaled to the column's true diagonal. Early steps also have momentum.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.links import GAUSSIAN, Link
from qmc_dask.kernels.variational import PINNED_IN_ROWS, ColumnTerms, Posterior
from qmc_dask.kernels.vectors import Array, blank, pad

from .basis import padded_product
from .priors import AppliedPrior, Moments, Prior
from .rows import FromRows, RowSums
from .schedule import Phase

RECOVERY = 0.7  # The factor on a column's damping after a step that ended just where the slope vanishes.
MOST_GROWTH = 4.0  # Of the damping, in one iteration.
MOST_DAMPING = 1e4


class Steps(NamedTuple):
    """What each column remembers of its last step."""

    vectors: Array
    slopes: Array  # b · step, before the step.
    damping: Array

    @classmethod
    def none(cls, columns: Posterior) -> Steps:
        n = len(columns.means)
        return cls(blank(columns.means), np.zeros(n, np.float32), np.ones(n, np.float32))


class Preconditioner(NamedTuple):
    """H⁻¹ = A diag(1 / (1 + c m)) Aᵀ for every column, where Aᵀ P A = I and Aᵀ M A = diag(m) in the free lanes."""

    basis: Array  # A, (lanes, free lanes)
    eigenvalues: Array  # m
    curvatures: Array  # c, (columns,)

    @classmethod
    def of(cls, prior: Prior, moment: Array, curvatures: Array) -> Preconditioner:
        free = prior.free
        root = np.linalg.cholesky(prior.covariance[np.ix_(free, free)])
        eigenvalues, vectors = np.linalg.eigh(root.T @ moment[np.ix_(free, free)] @ root)
        basis = np.zeros((prior.lanes, len(free)), np.float32)
        basis[free] = root @ vectors
        return cls(basis, eigenvalues.clip(0).astype(np.float32), curvatures)

    def steps(self, gradients: Array, lengths: Array, longest: float | None) -> Array:
        """length · H⁻¹ b, cut short if it would move the column's scores by more than `longest`."""
        in_basis = gradients[:, : len(self.basis)] @ self.basis
        in_basis *= lengths[:, None] / (1 + np.outer(self.curvatures, self.eigenvalues))
        if longest is not None:
            in_basis /= np.maximum(1, np.sqrt(in_basis**2 @ self.eigenvalues) / longest)[:, None]
        return padded_product(in_basis, self.basis.T)


class ColumnSums(NamedTuple):
    """What the driver gets."""

    moments: Moments
    squared_residuals: float | None  # In units of the noise, if the rows gave noise slopes.


def improve_columns(
    columns: Posterior, last: Steps, sums: FromRows, features: Array, counts: Array, weights: Array,
    prior: Prior, row_sums: RowSums, link: Link, phase: Phase,
) -> tuple[tuple[Posterior, Steps], ColumnSums]:  # fmt: skip
    """A task's work on one block of columns: their step, and then their scales."""
    priors, row_moments = prior.at(features, counts), row_sums.moments.by_count
    moment = row_moments / row_moments[PINNED_IN_ROWS, PINNED_IN_ROWS]  # M. That lane has counted the observations.
    columns, steps = step(columns, priors, sums, moment, last, link, phase)
    residuals = _squared_residuals(columns, weights, sums.terms, moment)
    if phase.learns_scales and residuals is not None:
        evidence = counts if link.kind == GAUSSIAN else weights  # As in `kernels.links.evidence`.
        columns = columns._replace(scales=_next_scales(columns.scales, prior.scale_shape, evidence, residuals))
    moments = priors.moments(columns.means, columns.scales, columns.variances)
    return (columns, steps), ColumnSums(moments, None if residuals is None else float(residuals.sum()))


def step(
    columns: Posterior, priors: AppliedPrior, sums: FromRows, moment: Array, last: Steps, link: Link, phase: Phase
) -> tuple[Posterior, Steps]:
    prior, curvatures = priors.prior, sums.terms.curvatures
    gradients = sums.terms.gradients + padded_product(priors.means - columns.means, prior.precision)
    preconditioner = Preconditioner.of(prior, moment, curvatures)
    damping = _damping(last, gradients)
    lengths = phase.over_relaxation / damping

    variances = _inverse_diagonal(prior, np.outer(curvatures, pad(moment.diagonal()[None], np.float32)))
    if sums.row_squares is None:
        steps = preconditioner.steps(gradients, lengths, link.longest_step)
    else:
        # Where the signal is high, a few large rows can set a column's curvature. So H is rescaled to its own diagonal.
        mean_curvatures = curvatures / np.maximum(priors.counts, 1).astype(np.float32)
        shared, variances = variances, _inverse_diagonal(prior, mean_curvatures[:, None] * sums.row_squares)
        rescaling = np.sqrt(np.divide(variances, shared, out=np.zeros_like(shared), where=shared > 0))
        steps = rescaling * preconditioner.steps(rescaling * gradients, lengths, link.longest_step)
    if phase.momentum:
        rank = prior.lanes - 2  # The biases are near their optimum after one step.
        steps[:, :rank] += phase.momentum * last.vectors[:, :rank]
    return Posterior(columns.means + steps, variances, columns.scales), Steps(steps, _dots(gradients, steps), damping)


def _squared_residuals(columns: Posterior, weights: Array, terms: ColumnTerms, moment: Array) -> Array | None:
    """Each column's expected sum of squared residuals in units of the noise, if the rows gave noise slopes.

    An entry's is 1 + its noise slope. The rows have allowed for their own variances, and this adds the columns'.
    """
    if terms.noise_slopes is None:
        return None
    squares = moment.diagonal().astype(np.float32)
    from_variances = terms.curvatures * (columns.variances[:, : len(squares)] @ squares)
    return np.maximum(weights + terms.noise_slopes + from_variances, 0)


def _next_scales(scales: Array, shape: float, evidence: Array, squared_residuals: Array) -> Array:
    """The root of each Gamma posterior's mean, as the kernel finds it for the rows."""
    return np.sqrt((2 * shape + evidence) / (2 * shape + squared_residuals / scales**2)).astype(np.float32)


def _inverse_diagonal(prior: Prior, from_data: Array) -> Array:
    """1 / (diag P + from_data), and zero in the pinned lane and the padding."""
    from_prior = np.full(from_data.shape[1], np.inf, np.float32)
    from_prior[prior.free] = prior.precision.diagonal()[prior.free]
    return 1 / (from_prior + from_data)


def _damping(last: Steps, gradients: Array) -> Array:
    """If the slope along the last step has turned against it, that step was too long, by about their ratio."""
    overshoot = -_dots(gradients, last.vectors) / np.maximum(last.slopes, 1e-12)
    return np.clip(last.damping * np.clip(RECOVERY + overshoot, RECOVERY, MOST_GROWTH), 1, MOST_DAMPING)


def _dots(a: Array, b: Array) -> Array:
    return np.einsum("jd,jd->j", a, b)
