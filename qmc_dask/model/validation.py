"""Held-out errors after each iteration of a fit. The entries lie in blocks beside the rows' factors."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.data.index import Index
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.margins import Margins
from qmc_dask.data.observations import Observations
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block, group
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks, zipped
from qmc_dask.parallel.lines import Indices
from qmc_dask.parallel.records import join_rows, map_leaves
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.preparation import Prepared
from qmc_dask.solvers.problem import Pass, Problem

from .matrix import Entries, on_levels, warn_if_mostly_unknown
from .metrics import Errors


class _Matched(NamedTuple):
    """A held-out chunk, with the training data's index for each of its ids. The one past the last is an unknown id."""

    chunk: Chunk
    long_places: Array
    short_places: Array
    is_crossed: bool  # Whether its rows are the training data's columns.

    @property
    def row_places(self) -> Array:
        return self.short_places if self.is_crossed else self.long_places


class Validation:
    """Ids are matched to the training data's once. If that is streamed, so are these entries."""

    def __init__(self, held_out: Observations, training: Labels, levels: Levels) -> None:
        self.own_levels, self.levels = held_out.labels.levels, levels
        long, short = held_out.labels.orient(
            _places(held_out.row_ids, training.row_ids), _places(held_out.column_ids, training.column_ids)
        )
        is_crossed = held_out.labels.transposed != training.transposed
        self.chunks = [_Matched(x, long[x.first : x.first + x.height], short, is_crossed) for x in held_out.chunks]

    @classmethod
    def of(
        cls, held_out: Observations, training: Labels, levels: Levels, prepared: Prepared, runner: Runner
    ) -> Validation:
        """A table is judged by its facets, whose log-losses add up to those of its cells."""
        if not (margins := prepared.recoding.margins):
            return cls(held_out, training, levels)
        places = _places(held_out.column_ids, training.column_ids)
        makers = (partial(_as_facets, chunk, places, margins) for chunk in held_out.chunks)
        labels = prepared.data.labels._replace(long_ids=held_out.row_ids)
        return cls(held_out.derive(makers, runner, labels), prepared.data.labels, labels.levels)

    def __call__(self, problem: Problem, factors: Factors) -> dict[str, float]:
        """The errors of factors as a solver gives them."""
        blocks, exchange = problem.derived(self._read)
        shape, rest = (problem.height, problem.width), factors.converted(lambda _: None)
        columns = exchange.pull(_lines(factors.columns))
        errors = blocks.sum(_errors, _lines(factors.rows), columns, exchange.touched, shape, rest, self.levels)
        warn_if_mostly_unknown(errors.n_unknown, errors.n)
        return errors.means(self.levels)

    def _read(self, problem: Problem) -> Pass:
        def reader(start: int, stop: int) -> Callable[[], Block]:
            near = [x for x in self.chunks if ((x.row_places >= start) & (x.row_places < stop)).any()]
            return partial(_block, near, start, stop, self.own_levels, self.levels)

        rows, columns = (side.layout.with_one_more_line() for side in (problem.rows, problem.columns))
        return Pass.read(problem.runner, rows, columns, reader, keep=not problem.plan.streamed)


def _places(held_out: Array, training: Array) -> Array:
    found = Index(training).find(ids.from_array(held_out))
    return np.where(found < 0, len(training), found).astype(np.uint32)


def _as_facets(chunk: Chunk, places: Array, margins: Margins) -> Block:
    block = load_chunk(chunk)
    return margins.applied_to(block._replace(columns=assembly.take(places, block.columns)))


def _block(chunks: list[_Matched], start: int, stop: int, own_levels: Levels, levels: Levels) -> Block:
    """The held-out entries of these training rows."""
    pieces = []
    for chunk, long_places, short_places, is_crossed in chunks:
        block = load_chunk(chunk)
        long, short = np.repeat(long_places, block.counts), assembly.take(short_places, block.columns)
        rows, columns = (short, long) if is_crossed else (long, short)
        here = np.flatnonzero((rows >= start) & (rows < stop))
        observed = on_levels(block, own_levels, levels)
        pieces.append(map_leaves(itemgetter(here), (rows, columns, observed, block.given_weights)))
    none = np.empty(0, np.uint32)
    rows, columns, observed, weights = join_rows(pieces) if pieces else (none, none, np.empty(0), None)
    starts, order = group(rows - np.uint32(start), stop - start)
    return Block.of(start, starts, columns[order], observed[order], None if weights is None else weights[order])


def _lines(side: Side) -> Blocks[tuple[Array, ...]]:
    return zipped(side.means, side.variances, side.scales)


def _errors(
    block: Block, rows: tuple[Array, ...], columns: tuple[Array, ...], touched: Indices,
    shape: tuple[int, int], rest: Factors, levels: Levels,
) -> Errors:  # fmt: skip
    row_side, column_side = (
        side._replace(means=means, variances=variances, scales=scales)
        for side, (means, variances, scales) in [(rest.rows, rows), (rest.columns, columns)]
    )
    entries = Entries(rest._replace(rows=row_side, columns=column_side), levels, block.rows, block.columns)
    # The unknown ids' lines come last: the rows' in the last block, and the columns' among those that are touched.
    known = (entries.rows < shape[0] - block.first) & (block.columns < bisect_left(touched, shape[1]))
    return Errors.of(entries, block.observed, block.given_weights, known)
