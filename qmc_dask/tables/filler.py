"""Which cells of a wide table are blank, and what goes into them."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.chunks import load_chunk
from qmc_dask.data.index import Index
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.display import brief
from qmc_dask.errors import InputError
from qmc_dask.factors import Side
from qmc_dask.fitting import fit
from qmc_dask.ingestion import pipeline, readers
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import KEYWORDS
from qmc_dask.kernels.vectors import Array
from qmc_dask.model.delivery import Destination, Draws
from qmc_dask.model.matrix import CompletedMatrix, Entries
from qmc_dask.parallel import memory
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers import choice
from qmc_dask.solvers.bayes.gibbs import Gibbs

SPACING = 10  # Sweeps from one imputation to the next, at least.


class Fills(NamedTuple):
    """For one column of the table."""

    column: int
    entries: Array  # Places among the lines that were asked about.
    values: Array
    possible: Array  # Of the kinds that the column can be given in any line.


class Filler:
    """A table is fitted by its lines' numbers, so two lines that share an id are still two respondents."""

    def __init__(self, table: Any, options: dict[str, Any]) -> None:
        """`options` are those of `ingest` and of `fit`."""
        given = {"wide": True} | {name: value for name, value in options.items() if name in KEYWORDS}
        if not given["wide"]:
            raise InputError("Only a wide table can be filled in. For a long one, use fit and predict.")
        self.table, self.reading = table, readers.options_for(table, **given)
        self.fitting = {name: value for name, value in options.items() if name not in KEYWORDS}

    @cached_property
    def data(self) -> Observations:
        runner, progress = Runner(self.fitting.get("threads")), self.fitting.get("progress")
        data = pipeline.read_for(runner, self.table, replace(self.reading, by_line=True), progress)
        empty = dict.fromkeys(map(str, data.column_ids[self._are_left_empty(data)]), "nothing")
        left = data.labels.scales.left_alone | empty
        if named := [f"{name} ({held})" for name, held in left.items() if held != "ids"]:
            warnings.warn(f"These columns are left as they are, with any blanks: {brief(named)[1:-1]}.", stacklevel=1)
        return data

    def best(self, expected: bool) -> Filling:
        """Fit the table, for each blank's best single value or else its mean."""
        if expected and self.reading.declared.are_words:
            raise InputError("Text levels have no expected value.")
        matrix = fit(self.data, **self.fitting).matrix
        memory.release()
        return Filling(self, matrix, expected)

    def draw(self, n: int, take: Callable[[Filling], None]) -> None:
        """Fit the table, and pass on n joint draws of its blanks as they come."""
        solver = choice.named(self.fitting.get("solver", "auto")) or Gibbs()
        if not isinstance(solver, Gibbs):
            raise InputError(f"Imputations are draws of the gibbs solver, which {solver.name} cannot make.")
        if idle := self.fitting.keys() & {"max_iter", "validation", "checkpoint", "callback", "path"}:
            raise InputError(f"impute runs the sampler to its end, and takes no --{min(idle).replace('_', '-')}.")
        # Blanks are taken to be missing at random, so their pattern is to tell nothing.
        solver = replace(solver, draws=max(solver.sweeps(self.data)[1], SPACING * n), implicit=False)
        last, step = solver.max_iter(self.data), solver.sweeps(self.data)[1] // n
        rng = np.random.default_rng([self.fitting.get("seed", 0), 1])
        draws = Draws(range(last, last - n * step, -step), lambda matrix: take(Filling(self, matrix, rng=rng)))
        others = {name: value for name, value in self.fitting.items() if name != "solver"}
        fit(self.data, solver=solver, path=Destination(None, draws=draws, recommends=False), **others)

    @property
    def n_blanks(self) -> int:
        return int(self._lacking[~self._are_left_empty(self.data)].sum())

    @cached_property
    def are_blank(self) -> Array:
        """(columns, rows + 1). The last row stands for a line with no answers, which may have no id in the data."""
        are_blank = np.ones((self.data.n_columns, self.data.n_rows + 1), bool)
        for block in map(load_chunk, self.data.chunks):
            rows, columns = self.data.labels.orient(block.first + block.rows, block.columns)
            are_blank[columns, rows] = False
        return are_blank

    def blanks(self, layout: Layout, lines: Array) -> Iterator[tuple[int, int, Array]]:
        """For each item that has blanks anywhere: its place in the layout and in the data, and those in these lines."""
        rows, items = self._rows.find(lines), Index(self.data.column_ids).find(layout.item_ids)
        are_left = self._are_left_empty(self.data)
        for column, item in zip(layout.items, items, strict=True):
            if item >= 0 and not are_left[item]:
                blank = np.flatnonzero(self.are_blank[item, rows])
                if len(blank) or self._lacking[item]:
                    yield column, item, blank

    def _are_left_empty(self, data: Observations) -> Array:
        """A column with no answers may be no item at all, unless the options say that it is."""
        are_items = self.reading.declared or self.reading.items is not None
        return (data.labels.orient(*data.tally.counts)[1] == 0) & (not are_items)

    @cached_property
    def _rows(self) -> Index:
        return Index(self.data.row_ids)

    @cached_property
    def _lacking(self) -> Array:
        return self.data.n_rows - self.data.labels.orient(*self.data.tally.counts)[1]


@dataclass(frozen=True)
class Filling:
    """One way to fill the blanks: with the best values of a fit, its means, or a draw."""

    filler: Filler
    matrix: CompletedMatrix
    expected: bool = False
    rng: np.random.Generator | None = None

    def fills(self, layout: Layout, lines: Array) -> Iterator[Fills]:
        """For the lines with these numbers."""
        rows = self.matrix.rows.pick(self.matrix.rows.find(lines))
        rows = _with_empty_ones_drawn(rows, self.rng) if self.rng else rows
        everywhere = self.matrix.entries(lines[:0], lines[:0])._replace(factors=self.matrix.factors._replace(rows=rows))
        compute = partial(Entries.sample, rng=self.rng) if self.rng else partial(Entries.fills, expected=self.expected)
        for column, item, blank in self.filler.blanks(layout, lines):
            possible, entries = self._possible(item), everywhere._replace(rows=blank, columns=np.full(len(blank), item))
            values = self._rounded(entries.compute(compute)) if len(blank) else possible[:0]
            yield Fills(column, blank, values.astype(possible.dtype), possible)

    def _possible(self, item: int) -> Array:
        """Any fraction stands for all real numbers."""
        if margins := self.matrix.base.recoding.margins:
            scale, bins = margins.columns[item]
            levels = scale.levels or Levels(bins.values).whole_if_possible()
            return np.array([0.5]) if self.expected and scale.has_mean else levels.values
        levels = self.matrix.levels or self._whole_levels
        return levels.values if levels and (levels.are_words or not self.expected) else np.array([0.5])

    @property
    def _whole_levels(self) -> Levels:
        """Of a table of whole numbers that was fitted as real values."""
        levels = self.filler.data.labels.levels
        return levels if levels.values.dtype.kind == "i" and not (self.expected or self.matrix.levels) else Levels()

    def _rounded(self, values: Array) -> Array:
        levels = self._whole_levels
        return levels.decode(levels.encode(values))


def _with_empty_ones_drawn(rows: Side, rng: np.random.Generator) -> Side:
    """The sampler passes over a row with no answers, so it is drawn from the prior here."""
    assert rows.variances is not None
    empty, free = np.flatnonzero(rows.counts == 0), np.flatnonzero(rows.prior.precision.diagonal())
    root = np.linalg.cholesky(np.linalg.inv(rows.prior.precision[np.ix_(free, free)]))
    rows.means[np.ix_(empty, free)] += rng.standard_normal((len(empty), len(free))) @ root.T
    rows.variances[empty] = 0
    return rows
