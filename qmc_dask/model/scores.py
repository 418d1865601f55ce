"""From factors and index pairs to predictions, and from predictions to errors. Index −1 is an unknown id."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Factors
from qmc_dask.kernels import links, products
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import add


def scores(factors: Factors, rows: Array, columns: Array) -> Array:
    """The scores on the solver's scale."""
    return products.scores(factors.rows.means, factors.columns.means, rows, columns) + factors.offset


def latent(factors: Factors, rows: Array, columns: Array) -> Array:
    """The scores on the user's scale."""
    return factors.link.centre + factors.link.unit * scores(factors, rows, columns).astype(float)


def deviations(factors: Factors, rows: Array, columns: Array) -> Array:
    """Their posterior standard deviations."""
    return factors.link.unit * np.sqrt(
        products.score_moments(*factors.rows[:2], *factors.columns[:2], rows, columns)[1], dtype=float
    )


def warn_if_mostly_unknown(unknown: int, total: int) -> None:
    if 2 * unknown > total:
        warnings.warn(
            f"{unknown:,} of {total:,} pairs have an id that the model does not know, and get only the prior's "
            "prediction. Are rows and columns swapped, or the ids written differently?",
            stacklevel=4,
        )


class Forecast(NamedTuple):
    """The distribution of score + noise, for some entries."""

    link: links.Link
    scores: Array
    sharpness: Array

    @classmethod
    def of(cls, factors: Factors, rows: Array, columns: Array) -> "Forecast":
        if not factors.is_bayesian:
            return cls(factors.link, scores(factors, rows, columns), np.full(len(rows), factors.link.sharpness))
        link = factors.link
        means, doubts = products.score_moments(*factors.rows[:2], *factors.columns[:2], rows, columns)
        return cls(link, means, link.blurred(factors.rows.scales[rows] * factors.columns.scales[columns], doubts))

    def probabilities(self) -> Array:
        """(n, K)."""
        return links.probabilities(self.link, self.scores, self.sharpness)

    def median(self) -> Array:
        """The code of the level that holds each score, since the noise is symmetric."""
        return np.searchsorted(self.link.thresholds, self.scores)

    def typical(self, levels: Array | None) -> Array:
        """The expected value, or for text levels the median."""
        if levels is not None and levels.dtype == object:
            return levels[self.median()]
        return self.expected(np.empty(0) if levels is None else levels.astype(float))

    def expected(self, numbers: Array) -> Array:
        """The expected value in the user's units, given the number that each level stands for."""
        if self.link.kind == links.GAUSSIAN:
            return self.link.centre + self.link.unit * self.scores.astype(float)
        return links.expectation(self.link, self.scores, self.sharpness, numbers)


class Errors(NamedTuple):
    """Sums over observations, which add up over pieces."""

    n: int = 0
    n_unknown: int = 0
    weight: float = 0.0
    squared: float = 0.0
    absolute: float = 0.0
    loss: float = 0.0
    correct: float = 0.0

    @classmethod
    def between(
        cls, factors: Factors, rows: Array, columns: Array, numbers: Array, observed: Array, weights: Array
    ) -> "Errors":
        """`observed` holds level codes under an ordinal likelihood, and otherwise values."""
        step, total = 2**20 // max(len(numbers), 4), cls()
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            total = add(
                total, cls._of(Forecast.of(factors, rows[some], columns[some]), numbers, observed[some], weights[some])
            )
        return total

    @classmethod
    def _of(cls, forecast: Forecast, numbers: Array, observed: Array, weights: Array) -> "Errors":
        link, correct = forecast.link, np.zeros(len(observed))
        if link.kind == links.GAUSSIAN:
            residual, noise = observed - forecast.expected(numbers), link.unit / forecast.sharpness.astype(float)
            loss = 0.5 * (residual / noise) ** 2 + np.log(noise * math.sqrt(2 * math.pi))
        else:
            chances = forecast.probabilities()
            residual, correct = numbers[observed] - chances @ numbers, chances.argmax(axis=1) == observed
            loss = -np.log(np.maximum(chances[np.arange(len(observed)), observed], 1e-300))
        weights = weights.astype(float) if len(weights) else np.ones(len(observed))
        sums = (float(weights @ x) for x in (residual**2, abs(residual), loss, correct))
        return cls(len(observed), 0, float(weights.sum()), *sums)

    def report(self, ordinal: bool) -> dict[str, float]:
        means = {
            "rmse": math.sqrt(self.squared / self.weight),
            "mae": self.absolute / self.weight,
            "log_loss": self.loss / self.weight,
        }
        return (
            means
            | ({"accuracy": self.correct / self.weight} if ordinal else {})
            | {"n": self.n, "n_unknown": self.n_unknown}
        )
