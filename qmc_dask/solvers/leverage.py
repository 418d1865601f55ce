"""What a fit would have predicted for an observation that it had not been given."""

import numpy as np

from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array


def left_out(
    sample: Block, link: Link, rows: Posterior, columns: Posterior, most_leverage: float
) -> tuple[Array, Array]:
    """Each entry's score and inverse noise.

    Without its own observation, a score of variance q would have q′ = q / (1 − w q), and be lower by g q′. That is of
    first order, and blows up as the leverage w q nears 1.
    """
    row_of = sample.rows
    scores, variances = products.score_moments(rows, columns, row_of, sample.columns)
    scales = rows.scales.take(row_of) * columns.scales.take(sample.columns)
    slopes, curvatures = links.slopes(sample, link, scores, scales * link.inverse_noise)
    variances = variances / (1 - np.minimum(curvatures * variances, most_leverage))
    return scores - slopes * variances, link.predictive_inverse_noise(scales, variances)
