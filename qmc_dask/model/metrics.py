"""The errors of predictions, as sums that add up over pieces of the data."""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.errors import MAX_LEVELS
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Misses
from qmc_dask.parallel.records import add

from .baseline import Baseline
from .matrix import Entries

CELLS = 2**20  # Probabilities that are held at a time.


class Errors(NamedTuple):
    n: int = 0
    n_unknown: int = 0
    n_foreign: int = 0  # Those of them with an id that the model does not even list.
    weight: float = 0.0  # The rest are weighted sums.
    squared: float = 0.0
    absolute: float = 0.0
    log_loss: float = 0.0
    hits: float = 0.0
    unknown_weight: float = 0.0
    unknown_squared: float = 0.0
    baseline_squared: float = 0.0
    spread: Array = np.zeros(3)  # Σ w² e⁴, Σ w² e² and Σ w², for the standard error.

    @classmethod
    def of(
        cls, entries: Entries, observed: Array, weights: Array | None, known: Array, baseline: Baseline | None = None
    ) -> Errors:
        """`observed` is as a block holds it."""
        step, total = CELLS // np.clip(len(entries.factors.link.upper), 4, MAX_LEVELS), cls()
        for some, batch in entries.batches(step) if len(observed) else ():
            forecast, own = (
                batch.forecast(),
                np.ones(len(batch.rows)) if weights is None else weights[some].astype(float),
            )
            sums = cls._summed(forecast.misses(observed[some]), own, ~known[some])
            if baseline:
                residuals = baseline.residuals(batch, observed[some], forecast)
                sums = sums._replace(baseline_squared=float(own @ residuals**2))
            total = add(total, sums)
        return total

    @classmethod
    def _summed(cls, misses: Misses, weights: Array, unknown: Array) -> Errors:
        squares = weights * misses.residuals**2
        with np.errstate(over="ignore"):
            spread = np.array([squares @ squares, squares @ weights, weights @ weights])
        return cls(
            n=len(weights),
            n_unknown=int(np.count_nonzero(unknown)),
            weight=float(weights.sum()),
            squared=float(squares.sum()),
            absolute=float(weights @ abs(misses.residuals)),
            log_loss=float(weights @ misses.log_losses),
            hits=0.0 if misses.hits is None else float(weights @ misses.hits),
            unknown_weight=float(weights[unknown].sum()),
            unknown_squared=float(squares[unknown].sum()),
            spread=spread,
        )

    def means(self, levels: Levels) -> dict[str, float]:
        means = {
            "rmse": math.sqrt(self.squared / self.weight),
            "mae": self.absolute / self.weight,
            "log_loss": self.log_loss / self.weight,
        }
        if levels:
            means["accuracy"] = self.hits / self.weight
        return means | {"n": self.n, "n_unknown": self.n_unknown}

    def comparisons(self) -> dict[str, float]:
        """What it takes to judge the RMSE. Its standard error is by the delta method, for independent entries."""
        mean_square = self.squared / self.weight
        variance = max(self.spread @ [1, -2 * mean_square, mean_square * mean_square], 0) / self.weight**2
        found = {
            "rmse_se": math.sqrt(variance / (4 * mean_square)) if mean_square else 0.0,
            "baseline_rmse": math.sqrt(self.baseline_squared / self.weight),
        }
        if self.n_unknown < self.n:
            found["rmse_known"] = math.sqrt((self.squared - self.unknown_squared) / (self.weight - self.unknown_weight))
        if self.n_unknown:
            found["rmse_unknown"] = math.sqrt(self.unknown_squared / self.unknown_weight)
        return found
