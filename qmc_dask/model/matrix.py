"""The completed matrix: factors with their ids and levels. That is all that predictions need of a model."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qmc_dask.data import intervals
from qmc_dask.data.cells import Coded
from qmc_dask.data.index import Index
from qmc_dask.data.levels import Levels
from qmc_dask.data.scales import Scales
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side, Tall
from qmc_dask.ingestion.formats import stores
from qmc_dask.ingestion.options import Options, folded
from qmc_dask.kernels import assembly, links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Forecast
from qmc_dask.likelihoods.choice import family_of
from qmc_dask.parallel.records import join_rows, leaves, map_leaves
from qmc_dask.store.arrays import StoredArray
from qmc_dask.store.lazy import Patched

from .axes import Axis

BATCH = 2**18  # Entries at a time, so that intermediate arrays stay small.


class Entries(NamedTuple):
    """Some entries of a matrix, by their indices in its factors. Index −1 is an unknown id."""

    factors: Factors
    levels: Levels
    rows: Array
    columns: Array

    def batches(self, size: int = BATCH) -> Iterator[tuple[Any, Entries]]:
        """Some at a time, with their factors in memory; each with which ones they are."""
        sides = [(self.factors.rows, self.rows), (self.factors.columns, self.columns)]
        stored = [(len(side.means), indices) for side, indices in sides if side.is_lazy]
        # In the order of the longest side that is in storage, each of its chunks is read once.
        order = max(stored, key=itemgetter(0))[1].argsort(kind="stable") if stored else None
        for start in range(0, max(len(self.rows), 1), size):
            some = slice(start, start + size) if order is None else order[start : start + size]
            (row_side, rows), (column_side, columns) = (_held(side, indices[some]) for side, indices in sides)
            factors = self.factors._replace(rows=row_side, columns=column_side)
            yield some, self._replace(factors=factors, rows=rows, columns=columns)

    def compute[R](self, function: Callable[[Entries], R]) -> R:
        """An array with a line for each entry, or a tuple of such. The methods below take only batches."""
        places, results = zip(*((some, function(batch)) for some, batch in self.batches()), strict=True)
        joined = join_rows(results) if len(results) > 1 else results[0]
        if isinstance(places[0], slice):
            return joined
        back = np.concatenate(places).argsort()
        return map_leaves(lambda array: array[back], joined)

    def latent(self) -> Array:
        return self.factors.latent(self.rows, self.columns)

    def latent_deviations(self) -> Array:
        return self.factors.latent_deviations(self.rows, self.columns)

    def forecast(self) -> Forecast:
        link, recoding = self.factors.link, self.factors.recoding
        scores, inverse_noise = self.factors.predictive(self.rows, self.columns)
        return family_of(link, recoding).forecast(link, self.levels, scores, inverse_noise, recoding)

    def predictions(self) -> Array:
        return self.forecast().typical()

    def probabilities(self) -> Array:
        return self.forecast().probabilities()

    def fills(self, expected: bool) -> Array:
        """What goes into a table's blanks: the predictions, or else values that an entry can take."""
        return self.predictions() if expected else self.forecast().median()

    def sample(self, rng: np.random.Generator) -> Array:
        return self.forecast().sample(rng)


@dataclass(frozen=True, eq=False)
class CompletedMatrix:
    """In the user's orientation."""

    rows: Axis
    columns: Axis
    base: Factors  # Before any folding in.
    levels: Levels

    has_values: ClassVar[bool] = True

    @classmethod
    def of(cls, row_ids: Tall, column_ids: Tall, factors: Factors, levels: Levels) -> CompletedMatrix:
        return cls(Axis(Index.of(row_ids), factors.rows), Axis(Index.of(column_ids), factors.columns), factors, levels)

    @property
    def factors(self) -> Factors:
        return self.base._replace(rows=self.rows.whole, columns=self.columns.whole)

    @property
    def scales(self) -> Scales:
        return Scales()

    @property
    def stored_arrays(self) -> list[StoredArray]:
        """Those that are not in memory."""
        arrays = [self.rows.root.index.table, self.columns.root.index.table, *leaves(self.base)]
        sources = (array.source if isinstance(array, Patched) else array for array in arrays)
        return [array for array in sources if isinstance(array, StoredArray)]

    @property
    def folders(self) -> set[str]:
        return {array.folder for array in self.stored_arrays}

    def entries(self, rows: Array, columns: Array) -> Entries:
        """By position."""
        return Entries(self.factors, self.levels, rows, columns)

    def at(self, positions: Array, rows: Array, columns: Array) -> Entries:
        """Likewise, with `rows` that count among these positions."""
        (row_side, i), (column_side, j) = self.rows.view(positions), self.columns.view(columns)
        return Entries(self.base._replace(rows=row_side, columns=column_side), self.levels, i[rows], j)

    def with_axes(self, rows: Axis, columns: Axis) -> CompletedMatrix:
        base = self.base._replace(rows=rows.root.side, columns=columns.root.side)
        return replace(self, rows=rows, columns=columns, base=base)

    def locate(self, rows: Coded, columns: Coded) -> tuple[Entries, Array]:
        """The entries at these pairs of ids, and whether both ids of each are known."""
        row_places, column_places = self.rows.find(rows.distinct), self.columns.find(columns.distinct)
        known = assembly.take(row_places >= 0, rows.codes) & assembly.take(column_places >= 0, columns.codes)
        (row_side, i), (column_side, j) = self.rows.view(row_places), self.columns.view(column_places)
        factors = self.base._replace(rows=row_side, columns=column_side)
        return Entries(factors, self.levels, assembly.take(i, rows.codes), assembly.take(j, columns.codes)), known

    def observed(self, values: Coded) -> Array:
        """Values that were read with `reading`, as a block would hold them."""
        self.check_takes(intervals.are_intervals(values.distinct))
        return as_observed(values, self.levels)

    def check_takes(self, are_intervals: bool) -> None:
        if are_intervals and (self.base.link.kind != links.INTERVAL or self.scales):
            raise InputError("This model was fitted to values, so it cannot take intervals.")

    def check_has_values(self, wanted: str) -> None:
        """For what a model of clicks cannot give."""

    def check_shares_a_scale(self, wanted: str) -> None:
        """For what would compare the values of different columns."""

    def values_of(self, entries: Entries, observed: Array) -> Array:
        """The user's values, from what a block would hold for these entries."""
        return self.levels.decode(observed)

    def check_has_probabilities(self, columns: Any = None) -> None:
        """For entries in the columns with these ids; by default in all."""
        if not self.levels:
            raise InputError(
                "Probabilities need levels, but this model is of real values. Fit with likelihood='probit' for them."
            )

    def reading(self, given: dict[str, Any]) -> Options:
        """The user's options for reading data, which must use these levels."""
        if not given:
            return self._reading
        options, own = Options.from_keywords(given), self._reading
        self.check_takes(options.has_intervals)
        if options.clicks and self.has_values:
            raise InputError("This model was fitted to values, so it cannot take clicks.")
        if options.declared and (self.levels or options.declared.are_words) and _spelled(options) != _spelled(own):
            scale = f"the levels {self.levels}" if self.levels else "no levels"
            raise InputError(f"The model has {scale}, by which all its data is read. Leave --levels out.")
        levels = own.levels if self.levels else options.levels
        options = replace(options, levels=levels, as_is=given.get("as_is", True), types=None, scales=own.scales)
        return replace(options, clicks=own.clicks, needs_values=own.needs_values)

    @cached_property
    def _reading(self) -> Options:
        return reading_with(self.levels)


def _held(side: Side, indices: Array) -> tuple[Side, Array]:
    """A side in memory that has these indices, and where it has them."""
    if not side.is_lazy:
        return side, indices
    distinct, places = np.unique(indices, return_inverse=True)
    return side.with_arrays(lambda name: getattr(side, name)[distinct]), places


def reading_with(levels: Levels) -> Options:
    """Options for data on a model's scale, which leaves no value in doubt."""
    return Options(levels=levels if levels.are_words else levels.values_or_none, as_is=True, needs_values=True)


def as_observed(values: Coded, levels: Levels) -> Array:
    """Values that were read with these levels, as a block would hold them."""
    return levels.encode(values.distinct)[values.codes]


def on_levels(block: Block, own: Levels, levels: Levels) -> Array:
    """What a block with its own levels would hold if it had these."""
    if np.array_equal(own.values, levels.values):
        return block.observed
    return as_observed(stores.values_of(block, own, reading_with(levels)), levels)


def warn_if_mostly_unknown(unknown: int, total: int) -> None:
    if 2 * unknown > total:
        warnings.warn(
            f"{unknown:,} of {total:,} pairs have an id that the model does not know, and get only the prior's "
            "prediction. Are rows and columns swapped, or the ids written differently?",
            stacklevel=4,
        )


def _spelled(options: Options) -> list[str]:
    return [folded(str(level)) for level in options.declared.tolist()]
