"""The running mean and variance of the sampler's draws.

Draws drift in rotation and scale, so each is put into a common basis before it is averaged.
"""

from typing import Any, NamedTuple

import numpy as np

from qmc_dask.kernels.gibbs import Draw
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import COLUMN_BIAS, PINNED_IN_COLUMNS, Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel.blocks import Blocks

from .basis import ChangeOfBasis, padded_product
from .priors import Prior


class Chain(NamedTuple):
    """One side: its current draw and prior, and their averages in the common basis."""

    draw: Blocks[Draw]
    prior: Prior
    average: Blocks[Posterior]
    average_prior: Prior

    def including_draw(self, change: Array, share: float) -> Chain:
        """With the current draw, after this change of basis, given `share` of the averages."""
        average = self.average.view(_including, self.draw, change, share)  # The next draw's task works it out.
        old, new = self.average_prior, self.prior.in_basis(change)
        prior = new._replace(
            coefficients=_blend(old.coefficients, new.coefficients, share),
            covariance=_blend(old.covariance, new.covariance, share),
        )
        if new.has_scales:  # The variance of the squared scales is 1 / shape.
            prior = prior._replace(scale_shape=1 / _blend(1 / old.scale_shape, 1 / new.scale_shape, share))
        return self._replace(average=average, average_prior=prior)


def cross_moment(draw: Draw, average: Posterior, counts: Array) -> Array:
    """Σ count · draw ⊗ average."""
    return (draw.factors * counts.astype(np.float32)[:, None]).T @ average.means


def aligned(change: ChangeOfBasis, crosses: tuple[Array, Array]) -> ChangeOfBasis:
    """The change, followed by the rotation of the current draw onto the running mean, as in Procrustes' problem."""
    lanes, rank = len(change.rows), len(change.rows) - 2
    change = ChangeOfBasis(change.rows.copy(), change.columns.copy())
    overlap = sum(matrix[:, :rank].T @ cross[:lanes, :rank] for matrix, cross in zip(change, crosses, strict=True))
    left, _, right = np.linalg.svd(overlap)
    for matrix in change:
        matrix[:, :rank] = matrix[:, :rank] @ left @ right
    return change


def centred(
    likelihood: Likelihood, link: Link, change: ChangeOfBasis, column_moments: Array
) -> tuple[Link, ChangeOfBasis, float]:
    """Without the drift that learned thresholds and the mean score share, which is no uncertainty; and that drift."""
    mean_score = (
        column_moments[PINNED_IN_COLUMNS]
        @ change.columns[:, COLUMN_BIAS]
        / column_moments[PINNED_IN_COLUMNS, PINNED_IN_COLUMNS]
    )
    if (shifted := likelihood.recentred(link, mean_score)) is None:
        return link, change, 0.0
    columns = change.columns.copy()
    columns[PINNED_IN_COLUMNS, COLUMN_BIAS] -= mean_score
    return shifted, change._replace(columns=columns), mean_score


def blended_link(average: Link, drawn: Link, share: float) -> Link:
    """Given thresholds are the edges times the unit. They stay put, since the edges and 1 / unit are averaged alike."""
    return drawn._replace(
        lower=_blend(average.lower, drawn.lower, share),
        upper=_blend(average.upper, drawn.upper, share),
        unit=average.unit / _blend(1, average.unit / drawn.unit, share),
        inverse_noise=_blend(average.inverse_noise, drawn.inverse_noise, share),
    )


def _including(average: Posterior, draw: Draw, change: Array, share: float) -> Posterior:
    deviation = padded_product(draw.factors, change) - average.means
    return Posterior(
        means=average.means + share * deviation,
        variances=(1 - share) * (average.variances + share * deviation**2),
        scales=_blend(average.scales, draw.scales, share),
    )


def _blend(old: Any, new: Any, share: float) -> Any:
    return old + share * (new - old)
