"""The variational solver's state, and how a checkpoint holds it."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import PINNED_IN_ROWS, Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.fields import Added, InBlocks, Record, Under, Value
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import LINK

from .columns import Steps
from .features import Features
from .priors import Prior
from .schema import FEATURES, POSTERIOR, PRIOR

HIGH_SIGNAL = 4  # The ratio of the scores' variance to the noise's past which the cheap steps are too crude.


class State(NamedTuple):
    rows: Blocks[Posterior]
    columns: Blocks[Posterior]
    row_prior: Prior
    column_prior: Prior
    row_moments: Array  # As `Moments.by_count`.
    column_moments: Array
    link: Link
    steps: Blocks[Steps]
    age: int  # Iterations so far, counting those that a warm start is worth.
    target: float | None  # The inverse noise that a given sigma stands for, which is reached by degrees.
    features: Features | None = None
    row_scale_divisor: float = 1.0  # The rows' scales have yet to be divided by this.
    losses: Array = np.empty(0)  # Of the last few iterations.
    is_piloted: bool = False  # Whether it began where a fit of some of the rows ended.

    @property
    def is_annealing(self) -> bool:
        return self.target is not None and self.link.inverse_noise < self.target

    @property
    def is_high_signal(self) -> bool:
        """By the scores' variance over the noise's. It needs the moments of a pass.

        The biases and what is not yet fitted count for 1. Without that, rows of very uneven size fail twice as often.
        """
        rank, count = self.row_prior.lanes - 2, self.row_moments[PINNED_IN_ROWS, PINNED_IN_ROWS]
        signal = np.vdot(self.row_moments[:rank, :rank], self.column_moments[:rank, :rank]) / count**2
        return bool((1 + signal) * self.link.inverse_noise**2 / self.link.standard_variance > HIGH_SIGNAL)

    def with_features(self, problem: Problem, found: Features) -> State:
        in_rows, in_columns = problem.n_given_features
        return self._replace(
            features=found,
            row_prior=self.row_prior.with_features(len(found.row_map), in_rows),
            column_prior=self.column_prior.with_features(len(found.column_map), in_columns),
        )


SCHEMA = Record(
    State,
    rows=Under("rows", InBlocks(POSTERIOR)),
    columns=Under("columns", InBlocks(POSTERIOR, "columns")),
    row_prior=Under("row_prior", PRIOR),
    column_prior=Under("column_prior", PRIOR),
    row_moments="row_moments",
    column_moments="column_moments",
    link=Under("link", LINK),
    steps=Under("steps", InBlocks(Record(Steps, vectors="vectors", slopes="gains", damping="damping"), "columns")),
    age="age",
    target=Value("target", codes={None: 0.0}),
    features=Under("habits", FEATURES),
    row_scale_divisor="row_gauge",
    losses="losses",
    is_piloted=Added(Value("piloted"), False),
)
