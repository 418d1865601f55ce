"""How a fit's result leaves its tasks: into the driver's memory if it is small, and otherwise into storage."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.vectors import padded
from qmc_dask.parallel.blocks import Blocks, zipped
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.solvers import tastes
from qmc_dask.solvers.loop import Outcome
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.tastes import Tastes
from qmc_dask.store.arrays import FEW_LINES
from qmc_dask.store.locations import Location

from . import schema
from .features import Descriptions
from .matrix import CompletedMatrix
from .schema import Contents, Description
from .table import completed


class Draws(NamedTuple):
    """The sampler's draws in these iterations are wanted, each as a matrix with no uncertainty but the noise."""

    iterations: range
    take: Callable[[CompletedMatrix], None]


class Destination(NamedTuple):
    path: Location | None
    force: bool = False
    notes: dict[str, Any] | None = None  # More for the model's settings.
    draws: Draws | None = None
    recommends: bool = True  # Otherwise the model has no use for tastes.
    described: Descriptions = Descriptions()

    def deliver(
        self, labels: Labels, levels: Levels, settings: dict[str, Any], problem: Problem, outcome: Outcome
    ) -> Contents:
        factors = self.described.noted_in(outcome.factors.transposed() if labels.transposed else outcome.factors)
        settings = settings | {"mean_weight": problem.data.tally.mean_weight} | (self.notes or {})
        description = Description(
            outcome.history, outcome.converged, outcome.stop_reason, settings, outcome.diagnostics
        )
        dtype = np.float32 if factors.is_bayesian else np.float64
        has_room = not (self.path or problem.runner.is_cluster or problem.plan.streamed)
        is_large = schema.is_large((problem.height + 1, padded(factors.lanes, dtype)), dtype)
        if is_joined := has_room or not is_large:
            factors = factors._replace(rows=_joined(factors.rows), columns=_joined(factors.columns))
        get_tastes = self._tastes(labels, problem, settings.get("vectors"))

        def flattened() -> tuple[dict[str, Any], dict[str, Any]]:
            return schema.flatten(labels.row_ids, labels.column_ids, factors, levels, description, get_tastes())

        if self.path:
            problem.pulse("saving")
            schema.write(self.path, *flattened(), self.force)
        if is_joined:
            return Contents(completed(labels.row_ids, labels.column_ids, factors, levels), description, get_tastes)
        if not self.path:
            return _in_temporary_folder(*flattened())
        # An outage must not reach the loop now, as it would write the model again.
        return Setbacks().outlast(partial(schema.read, self.path, in_memory=False))

    def deliver_draw(self, labels: Labels, levels: Levels, iteration: int, get: Callable[[], Factors]) -> None:
        if self.draws and iteration in self.draws.iterations:
            factors = get().transposed() if labels.transposed else get()
            factors = factors._replace(rows=_joined(factors.rows), columns=_joined(factors.columns))
            self.draws.take(completed(labels.row_ids, labels.column_ids, factors, levels))

    def _tastes(self, labels: Labels, problem: Problem, size: int | None) -> Callable[[], Tastes | None]:
        """Observations in memory cannot change, so their tastes wait until the model recommends or is saved."""

        def learn(problem: Problem) -> Tastes:
            with serial_blas():
                return tastes.learn(problem, size)

        if labels.scales or not self.recommends:
            return lambda: None
        if problem.runner.is_cluster or problem.data.stored or self.path:
            learned = learn(problem)
            return lambda: learned
        fresh = replace(problem, init=None, pulse=lambda activity: None)  # It holds none of the fit's blocks.
        return cache(lambda: learn(replace(fresh)))


def _joined(side: Side) -> Side:
    """One array at a time needs the least memory. For a few lines that is no concern, and one round serves them all."""
    if side.means.layout.height > FEW_LINES:
        return side.converted(Blocks.joined, Blocks.joined)
    arrays = dict(zip(side.arrays, zipped(*side.arrays.values()).joined(), strict=True))
    return side.converted(lambda blocks: blocks, Blocks.joined).with_arrays(arrays.__getitem__)


def _in_temporary_folder(values: dict[str, Any], meta: dict[str, Any]) -> Contents:
    """It lasts for as long as the model, or any that is made from it."""
    folder = tempfile.mkdtemp(prefix="qmc-dask-")
    with ExitStack() as unless_done:
        unless_done.callback(shutil.rmtree, folder, ignore_errors=True)
        schema.write(f"{folder}/model.zarr", values, meta, force=False)
        contents = schema.read(f"{folder}/model.zarr", in_memory=False)
        longer = max(contents.matrix.base.rows.means, contents.matrix.base.columns.means, key=len)
        weakref.finalize(longer, unless_done.pop_all().close)
    return contents
