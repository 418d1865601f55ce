"""A completed matrix in which each column has its own scale. Its factors have a line for each facet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.index import Index
from qmc_dask.data.levels import Levels
from qmc_dask.data.margins import Margins
from qmc_dask.data.scales import Scales
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Tall
from qmc_dask.ingestion.options import Options
from qmc_dask.kernels.block import group
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Misses
from qmc_dask.likelihoods.copula import ColumnForecast

from .axes import Axis
from .clicks import Clicks
from .matrix import CompletedMatrix, Entries


def completed(row_ids: Tall, column_ids: Tall, factors: Factors, levels: Levels) -> CompletedMatrix:
    """Of whichever kind the factors are."""
    if levels.are_clicks:
        return Clicks.of(row_ids, column_ids, factors, levels)
    if not (margins := factors.recoding.margins):
        return CompletedMatrix.of(row_ids, column_ids, factors, levels)
    columns = Axis(Index.of(column_ids), factors.columns).pick(margins.facets.firsts[:-1])
    return CompletedTable(Axis(Index.of(row_ids), factors.rows), Axis(Index.of(column_ids), columns), factors, levels)


@dataclass(frozen=True, eq=False)
class CompletedTable(CompletedMatrix):
    """In `columns`, each has the factor of its first facet."""

    @property
    def factors(self) -> Factors:
        return self.base._replace(rows=self.rows.whole)

    @property
    def scales(self) -> Scales:
        return _margins(self.base).scales

    def entries(self, rows: Array, columns: Array) -> Entries:
        return TableEntries(self.factors, self.levels, rows, columns)

    def locate(self, rows: Coded, columns: Coded) -> tuple[Entries, Array]:
        row_places, column_places = self.rows.find(rows.distinct), self.columns.find(columns.distinct)
        if (is_unknown := column_places[columns.codes] < 0).any():
            name = ids.to_array(columns.distinct)[columns.codes[is_unknown.argmax()]]
            raise InputError(f"The model has no column {name!r}, and so no scale on which to predict it.")
        side, places = self.rows.view(row_places)
        factors = self.base._replace(rows=side)
        entries = TableEntries(factors, self.levels, places[rows.codes], column_places[columns.codes])
        return entries, row_places[rows.codes] >= 0

    def check_shares_a_scale(self, wanted: str) -> None:
        raise InputError(f"{wanted} needs one scale for all columns, but this model has one for each.")

    def values_of(self, entries: Entries, observed: Array) -> Array:
        return self.scales.values_of(self.columns.ids, entries.columns, observed)

    def check_has_probabilities(self, columns: Any = None) -> None:
        wanted = self.columns.ids if columns is None else ids.to_array(ids.code_ids(columns).distinct)
        levels = {tuple(scale.levels.tolist()) for name in wanted if (scale := self.scales.by_name.get(str(name)))}
        if columns is None or len(levels) > 1 or () in levels:
            raise InputError(
                "Each column has its own scale. Ask predict_proba for one column at a time, of those that have levels."
            )

    @cached_property
    def _reading(self) -> Options:
        return Options(as_is=True, scales=self.scales, needs_values=True)


class TableEntries(Entries):
    """Its `columns` are the table's, and not facets. A latent score is that of a column's first facet."""

    def latent(self) -> Array:
        return self.factors.latent(self.rows, self._first_facets)

    def latent_deviations(self) -> Array:
        return self.factors.latent_deviations(self.rows, self._first_facets)

    def forecast(self) -> Any:
        return TableForecast(len(self.rows), list(self._by_column()))

    @property
    def _first_facets(self) -> Array:
        return _margins(self.factors).facets.firsts[self.columns]

    def _by_column(self) -> Iterator[tuple[Array, ColumnForecast]]:
        margins = _margins(self.factors)
        starts, order = group(self.columns.astype(np.uint32), len(margins.columns))
        for j in np.flatnonzero(np.diff(starts)):
            entries = order[starts[j] : starts[j + 1]]
            rows, facets = self.rows[entries], range(*margins.facets.firsts[j : j + 2])
            scores, inverse_noise = zip(
                *(self.factors.predictive(rows, np.full(len(rows), k)) for k in facets), strict=True
            )
            yield entries, ColumnForecast(margins.columns[j], np.array(scores), np.array(inverse_noise))


@dataclass(frozen=True)
class TableForecast:
    """A `Forecast` of entries in any columns. Its values are objects if some are words."""

    size: int
    parts: list[tuple[Array, ColumnForecast]]  # Each with which entries it has.

    def typical(self) -> Array:
        return self._values(ColumnForecast.typical)

    def median(self) -> Array:
        return self._values(ColumnForecast.best)

    def sample(self, rng: np.random.Generator) -> Array:
        return self._values(lambda column: column.sample(rng))

    def probabilities(self) -> Array:
        return self._in_order([column.probabilities() for _, column in self.parts])

    def misses(self, observed: Array) -> Misses:
        misses = zip(*(column.misses(observed[entries]) for entries, column in self.parts), strict=True)
        return Misses(*map(self._in_order, misses))

    def deviations(self, observed: Array) -> Array:
        return self._in_order([column.deviations(observed[entries]) for entries, column in self.parts])

    def _values(self, numbers: Callable[[ColumnForecast], Array]) -> Array:
        return self._in_order([column.margin.scale.values_of(numbers(column)) for _, column in self.parts])

    def _in_order(self, arrays: Sequence[Array]) -> Array:
        if len(arrays) < 2:
            return arrays[0] if arrays else np.empty(0)
        joined = np.concatenate(arrays)
        result = np.empty_like(joined)
        result[np.concatenate([entries for entries, _ in self.parts])] = joined
        return result


def _margins(factors: Factors) -> Margins:
    assert factors.recoding.margins
    return factors.recoding.margins
