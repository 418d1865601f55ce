"""Which cells of a wide table are blank, and what goes into them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.chunks import load_chunk
from qmc_dask.data.levels import Levels
from qmc_dask.errors import InputError
from qmc_dask.fitting import fit
from qmc_dask.ingestion import pipeline
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import Options
from qmc_dask.kernels.vectors import Array
from qmc_dask.model.matrix import Entries
from qmc_dask.parallel.runners import Runner


class Fills(NamedTuple):
    """For one column of the table."""

    column: int
    entries: Array  # Places among the lines that were asked about.
    values: Array


class Filler:
    """A table is fitted by its lines' numbers, so two lines that share an id are still two respondents."""

    def __init__(self, table: Any, reading: Options, fitting: dict[str, Any], expected: bool) -> None:
        if expected and reading.declared.are_words:
            raise InputError("Text levels have no expected value.")
        self.reading, self.fitting, self.expected = reading, fitting, expected
        self.data = pipeline.read(
            table, replace(reading, by_line=True), Runner(fitting.get("threads")), fitting.get("progress")
        )

    @property
    def levels(self) -> Levels:
        return self.data.labels.levels

    def blanks(self, layout: Layout, lines: Array) -> Iterator[Fills]:
        """Fit the table, and fill each item's blanks in the lines with these numbers."""
        matrix = fit(self.data, **self.fitting).matrix
        rows, observed = matrix.rows.find(lines), self._observed()
        for column, item in zip(layout.items, matrix.columns.find(layout.item_ids), strict=True):
            if len(blank := np.flatnonzero(~observed[item, rows])):
                yield Fills(
                    column,
                    blank,
                    matrix.entries(rows[blank], np.full(len(blank), item)).compute(
                        partial(Entries.fills, expected=self.expected)
                    ),
                )

    def _observed(self) -> Array:
        """(columns, rows + 1). The last row stands for a line with no answers, which may have no id in the data."""
        observed = np.zeros((self.data.n_columns, self.data.n_rows + 1), bool)
        for block in map(load_chunk, self.data.chunks):
            rows, columns = self.data.labels.orient(block.first + block.rows, block.columns)
            observed[columns, rows] = True
        return observed
