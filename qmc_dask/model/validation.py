"""Held-out errors after each iteration of a fit."""

from functools import reduce

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.data.ids import Index
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.factors import Factors
from qmc_dask.ingestion.formats import stores
from qmc_dask.kernels import assembly
from qmc_dask.parallel.records import add
from qmc_dask.parallel.runners import Runner

from .matrix import Entries, as_observed, reading_with, warn_if_mostly_unknown
from .metrics import Errors


class Validation:
    """Ids are matched to the training data's once. The entries are read again each time, so they may be streamed."""

    def __init__(self, held_out: Observations, training: Labels, levels: Levels) -> None:
        self.held_out, self.training, self.levels, self.reading = held_out, training, levels, reading_with(levels)
        rows = Index(training.row_ids).find(ids.from_array(held_out.row_ids))
        columns = Index(training.column_ids).find(ids.from_array(held_out.column_ids))
        self.long_places, self.short_places = held_out.labels.orient(rows, columns)

    def __call__(self, factors: Factors) -> dict[str, float]:
        """The errors of factors as a solver gives them."""
        oriented = factors.transposed() if self.training.transposed else factors
        errors = reduce(add, Runner().each(self._errors, ((oriented, chunk) for chunk in self.held_out.chunks)))
        warn_if_mostly_unknown(errors.n_unknown, errors.n)
        return errors.means(self.levels)

    def _errors(self, factors: Factors, chunk: Chunk) -> Errors:
        block, labels = load_chunk(chunk), self.held_out.labels
        long = np.repeat(self.long_places[block.first : block.first + block.height], block.counts)
        rows, columns = labels.orient(long, assembly.take(self.short_places, block.columns))
        observed = as_observed(stores.values_of(block, labels.levels, self.reading), self.levels)
        entries = Entries(factors, self.levels, rows, columns)
        return Errors.of(entries, observed, block.given_weights, known=(rows >= 0) & (columns >= 0))
