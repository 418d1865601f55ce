"""The factor of an unknown or empty row, and of such a column."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np

from qmc_dask.factors import likeness_to_unknown, weighted_mean
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks, zipped
from qmc_dask.parallel.records import map_leaves
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.samples import Sample

from .basis import definite
from .priors import Prior

type Pair[T] = tuple[T, T]  # For the rows, and for the columns.


class _Regression(NamedTuple):
    """Of the observed entries' scores on the other side's factors."""

    gram: Array
    uncertainty: Array  # What the variances of those factors add to its diagonal.
    products: Array

    @classmethod
    def of(cls, scores: Array, weights: Array, means: Array, variances: Array) -> _Regression:
        weighted = means * weights[:, None]
        return cls(*(x.astype(float) for x in (weighted.T @ means, weights @ variances, scores @ weighted)))


def stand_ins(problem: Problem, posteriors: Pair[Blocks[Posterior]], priors: Pair[Prior]) -> list[Posterior]:
    """Each is the one factor that would best give the scores of the ids that it is likely to resemble.

    Their mean factor would give less, since people choose what they like.
    """
    (rows, columns), (_, exchange) = posteriors, problem.by_row
    counts = problem.counts_of_rows, problem.counts_of_columns
    pulled = exchange.pull(zipped(columns, counts[1]))
    regressions = problem.sample.sum(_regressions, zipped(rows, counts[0]), pulled)
    return list(map(_stand_in, posteriors, counts, priors, regressions, strict=True))


def _stand_in(posteriors: Blocks[Posterior], counts: Blocks[Array], prior: Prior, sums: _Regression) -> Posterior:
    mean, squares = np.split(weighted_mean(posteriors.view(_first_two_moments), counts.view(likeness_to_unknown)), 2)
    free, variances = prior.free, np.zeros_like(mean)
    variances[free] = np.maximum((squares - mean**2)[free], 0)
    mean[np.flatnonzero(prior.covariance.diagonal() == 0)] = 1
    hessian = (sums.gram + np.diag(sums.uncertainty))[np.ix_(free, free)]
    mean[free] += np.linalg.solve(definite(hessian), (sums.products - sums.gram @ mean)[free])
    return Posterior(mean, variances, np.ones((), np.float32))


def _first_two_moments(posterior: Posterior) -> Array:
    return np.hstack([posterior.means, posterior.means**2 + posterior.variances])


def _regressions(sample: Sample, rows: tuple[Posterior, Array], columns: tuple[Posterior, Array]) -> Pair[_Regression]:
    (u, row_counts), (v, column_counts) = (
        map_leaves(itemgetter(places), side)
        for side, places in [(rows, sample.block.rows), (columns, sample.block.columns)]
    )
    scores = np.einsum("ed,ed->e", u.means, v.means)

    def on(other: Posterior, own_counts: Array) -> _Regression:
        weights = sample.multiples * likeness_to_unknown(own_counts) / own_counts.astype(np.float32)
        return _Regression.of(scores, weights, other.means, other.variances)

    return on(v, row_counts), on(u, column_counts)
