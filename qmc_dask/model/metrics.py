"""The errors of predictions, as sums that add up over pieces of the data."""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.errors import MAX_LEVELS
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Misses
from qmc_dask.parallel.records import add

from .matrix import Entries

CELLS = 2**20  # Probabilities that are held at a time.


class Errors(NamedTuple):
    n: int = 0
    n_unknown: int = 0
    weight: float = 0.0  # The rest are weighted sums.
    squared: float = 0.0
    absolute: float = 0.0
    log_loss: float = 0.0
    hits: float = 0.0

    @classmethod
    def of(cls, entries: Entries, observed: Array, weights: Array | None, known: Array) -> "Errors":
        """`observed` is as a block holds it."""
        step, total = (
            CELLS // np.clip(len(entries.factors.link.upper), 4, MAX_LEVELS),
            cls(n_unknown=len(known) - int(np.count_nonzero(known))),
        )
        for some, batch in entries.batches(step) if len(observed) else ():
            misses = batch.forecast().misses(observed[some])
            total = add(
                total,
                cls._summed(misses, np.ones(len(misses.residuals)) if weights is None else weights[some].astype(float)),
            )
        return total

    @classmethod
    def _summed(cls, misses: Misses, weights: Array) -> "Errors":
        return cls(
            n=len(weights),
            weight=float(weights.sum()),
            squared=float(weights @ misses.residuals**2),
            absolute=float(weights @ abs(misses.residuals)),
            log_loss=float(weights @ misses.log_losses),
            hits=0.0 if misses.hits is None else float(weights @ misses.hits),
        )

    def means(self, levels: Levels) -> dict[str, float]:
        """As `Model.evaluate` gives them."""
        means = {
            "rmse": math.sqrt(self.squared / self.weight),
            "mae": self.absolute / self.weight,
            "log_loss": self.log_loss / self.weight,
        }
        if levels:
            means["accuracy"] = self.hits / self.weight
        return means | {"n": self.n, "n_unknown": self.n_unknown}
