"""What a model's predictions should beat: the mean, plus a bias for each row and each column."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Side
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Forecast
from qmc_dask.solvers.additive import Additive

from . import summaries
from .matrix import CompletedMatrix, Entries


class Baseline(NamedTuple):
    """The biases were fitted beside the model. Where there are none, the model without its interactions stands in.

    In a table, rows have no biases that mean anything, so there it is each column's own distribution.
    """

    additive: Additive | None
    mean: float
    unknown_row: Side

    @classmethod
    def of(cls, matrix: CompletedMatrix, mean: float) -> Baseline:
        sides = matrix.base.rows, matrix.base.columns
        return cls(
            None if matrix.scales else Additive.of(*map(summaries.moments, sides)),
            mean,
            matrix.rows.pick(np.empty(0, int)),
        )

    def residuals(self, batch: Entries, observed: Array, own: Forecast) -> Array:
        """Given the model's own forecast of these entries."""
        (rows, columns), levels = (batch.factors.rows, batch.factors.columns), batch.levels
        if rows.biases is None or columns.biases is None:
            return self._stand_in(batch, own).misses(observed).residuals
        ends = levels.numbers[[0, -1]] if levels else (batch.factors.recoding.lowest, batch.factors.recoding.highest)
        predictions = self.mean + (rows.biases[batch.rows] + columns.biases[batch.columns]).astype(float)
        residuals = (levels.numbers[observed] if levels else observed) - predictions.clip(*ends)
        if (lacks := np.isnan(residuals)).any():
            residuals[lacks] = self._stand_in(batch, own).misses(observed).residuals[lacks]
        return residuals

    def _stand_in(self, batch: Entries, own: Forecast) -> Forecast:
        factors, additive, ones = batch.factors, self.additive, np.ones(len(batch.rows))
        if additive is None:
            return batch._replace(
                factors=factors._replace(rows=self.unknown_row), rows=np.full(len(ones), -1)
            ).forecast()
        scores = additive.scores(factors.rows.means, factors.columns.means, batch.rows, batch.columns) + factors.offset
        inverse_noise = factors.link.predictive_inverse_noise(ones, additive.variance * ones)
        return replace(own, scores=scores, inverse_noise=inverse_noise)
