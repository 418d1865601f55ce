"""The columns' half of a variational iteration, on the driver: one preconditioned step for each.

A column has the mean v and the prior N(μ, P⁻¹). Its gradient is b = what the tasks summed + P (μ − v). Its Hessian,
P + Σ w E[u uᵀ] over its rows, is never formed. It is taken to be

    H = P + c M,    with c = Σ w, and M the mean of E[u uᵀ] over all observations.

The column's variance is 1 / diag H, and its step is H⁻¹ b, divided by a damping that makes up for errors in H.
Where the signal is high, H is first rescaled to the column's true diagonal. Early steps also have momentum.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import PINNED_IN_ROWS, Posterior
from qmc_dask.kernels.vectors import Array, blank, pad

from .basis import padded_product
from .priors import AppliedPrior, Prior
from .rows import RowSums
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
    def none(cls, columns: Posterior) -> "Steps":
        n = len(columns.means)
        return cls(blank(columns.means), np.zeros(n, np.float32), np.ones(n, np.float32))


class Preconditioner(NamedTuple):
    """H⁻¹ = A diag(1 / (1 + c m)) Aᵀ for every column, where Aᵀ P A = I and Aᵀ M A = diag(m) in the free lanes."""

    basis: Array  # A, (lanes, free lanes)
    eigenvalues: Array  # m
    curvatures: Array  # c, (columns,)

    @classmethod
    def of(cls, prior: Prior, moment: Array, curvatures: Array) -> "Preconditioner":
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


def improve_columns(
    columns: Posterior, priors: AppliedPrior, sums: RowSums, last: Steps, link: Link, phase: Phase
) -> tuple[Posterior, Steps]:
    prior, curvatures, moment = priors.prior, sums.columns.curvatures, _mean_moment(sums)
    gradients = sums.columns.gradients + padded_product(priors.means - columns.means, prior.precision)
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


def squared_residuals(columns: Posterior, weights: Array, sums: RowSums) -> Array | None:
    """Each column's expected sum of squared residuals in units of the noise, if the tasks gave noise slopes.

    An entry's is 1 + its noise slope. The tasks have allowed for the rows' variances, and this adds the columns'.
    """
    if sums.columns.noise_slopes is None:
        return None
    squares = _mean_moment(sums).diagonal().astype(np.float32)
    from_variances = sums.columns.curvatures * (columns.variances[:, : len(squares)] @ squares)
    return np.maximum(weights + sums.columns.noise_slopes + from_variances, 0)


def next_scales(scales: Array, shape: float, weights: Array, squared_residuals: Array) -> Array:
    """The root of each Gamma posterior's mean, as the kernel finds it for the rows."""
    return np.sqrt((2 * shape + weights) / (2 * shape + squared_residuals / scales**2)).astype(np.float32)


def _mean_moment(sums: RowSums) -> Array:
    """M. The rows' pinned lane has counted the observations."""
    return sums.moments.by_count / sums.moments.by_count[PINNED_IN_ROWS, PINNED_IN_ROWS]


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
