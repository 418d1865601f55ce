"""A matrix that has also learned from new observations, by rounds of tasks as in a fit."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.cells import Coded
from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.errors import InputError
from qmc_dask.factors import Side
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.pipeline import as_observations, read_for
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.gaussian import Gaussian
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.bayes import updating
from qmc_dask.solvers.bayes.gibbs import Gibbs
from qmc_dask.solvers.planning import Planner
from qmc_dask.solvers.problem import Problem

from .axes import Axis
from .features import Descriptions
from .matrix import CompletedMatrix, on_levels


def check_can_update(matrix: CompletedMatrix) -> None:
    if matrix.scales or (matrix.has_values and not matrix.base.is_bayesian):
        raise InputError(
            "update needs a model of the variational or gibbs solver, with one scale for all columns. Add new ids with "
            "fold_in, or fit the old and the new data together with init=."
        )


def read(matrix: CompletedMatrix, data: Any, options: dict[str, Any], runner: Runner) -> Observations:
    """A store of values on one scale is used as it is."""
    if readers.is_stored(data) and not options:
        data = as_observations(data)
        if not (data.labels.scales or data.labels.levels.are_clicks):
            return data
    return read_for(runner, data, matrix.reading(options), None)


def update(
    matrix: CompletedMatrix, data: Observations, described: Descriptions, mean_weight: float, runner: Runner
) -> CompletedMatrix:
    labels, base = data.labels, matrix.base
    if not len(data):
        raise InputError("There are no observations to learn from.")
    axes, names = labels.orient(matrix.rows, matrix.columns), (labels.long_ids, labels.short_ids)
    places = [axis.find(ids.from_array(own)) for axis, own in zip(axes, names, strict=True)]
    posteriors: tuple[Posterior | None, ...] = None, None
    if matrix.has_values:
        matrix.check_takes(labels.are_intervals)
        earlier = map(updating.Earlier, (axis.whole for axis in axes), places, described.of(data), strict=True)
        posteriors = updating.updated(_problem(matrix, data, mean_weight, runner), base, *earlier)
    long, short = map(_with_posteriors, axes, names, places, data.tally.counts, posteriors, strict=True)
    return matrix.with_axes(*labels.orient(long, short))


def choosers(data: Observations, columns: Axis, first_new: int) -> tuple[Coded, Array]:
    """The entries in the model's columns from `first_new` on: their rows' ids, and their columns' positions."""
    places, found = columns.find(ids.from_array(data.column_ids)), []
    for block in map(load_chunk, data.chunks):
        i, j = data.labels.orient(block.first + block.rows, block.columns)
        is_new = (places >= first_new)[j]
        found.append((i[is_new], places[j[is_new]]))
    rows, positions = map(np.concatenate, zip(*found, strict=True))
    return Coded(rows, ids.from_array(data.row_ids)).trimmed(), positions


def _problem(matrix: CompletedMatrix, data: Observations, mean_weight: float, runner: Runner) -> Problem:
    recoding, own_levels = matrix.base.recoding, data.labels.levels
    is_recoded = recoding.bins or recoding.is_relative or recoding.largest_weight < np.inf
    if is_recoded or not np.array_equal(own_levels.values, matrix.levels.values):
        makers = (partial(_recoded, chunk, own_levels, matrix.levels, recoding) for chunk in data.chunks)
        levels = Levels(recoding.bins.means) if recoding.bins else matrix.levels
        data = data.derive(makers, runner, data.labels._replace(levels=levels))
    if data.tally.mean_weight:  # Weights are on the scale of the training data's.
        data = replace(data, tally=data.tally._replace(mean_weight=mean_weight or 1.0))
    plan = Planner(Gibbs(), data, matrix.base.rank, None).plan(runner)  # That solver also reads by row and by column.
    return Problem(data, Gaussian(), matrix.base.rank, seed=0, tol=0.0, runner=runner, plan=plan)


def _recoded(chunk: Chunk, own_levels: Levels, levels: Levels, recoding: Recoding) -> Block:
    block = load_chunk(chunk)
    return recoding.applied_to(block.with_observed(on_levels(block, own_levels, levels)), levels)


def _with_posteriors(axis: Axis, names: Array, places: Array, counts: Array, posterior: Posterior | None) -> Axis:
    met = np.flatnonzero(counts)
    side: Side = axis.pick(places[met])
    side.counts[:-1] += counts[met].astype(np.uint32)
    for name, lines in posterior._asdict().items() if posterior else ():
        side.arrays[name][:-1] = lines[met]
    return axis.with_lines(names[met], places[met], side)
