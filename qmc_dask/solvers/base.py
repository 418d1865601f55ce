"""What a solver must provide."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qmc_dask.data.observations import ROW_WORK, Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.vectors import Array, padded

from .fields import Field
from .problem import Problem

LINEAGE = 25  # Iterations after which a state on a cluster is saved and read back, so that Dask replays no more.


class Report(NamedTuple):
    """What one iteration tells the loop."""

    record: dict[str, Any]  # A line of the history, with at least the loss per observation.
    stop: str = ""  # The reason, if there is no use in going on.
    falls_short: bool = False  # Whether it stops without having converged.
    usable: bool = True  # False while the state is only warming up, and should not be judged by validation.


class Footprint(NamedTuple):
    """Bytes of a solver's state."""

    per_row: float
    per_column: float = 0.0  # If the columns are shared out like the rows.
    per_touched_column: float = 0.0  # In each slot, if it is sent only the columns that it touches.
    per_column_in_slot: float = 0.0  # If the driver holds the columns, and each slot is sent them all.
    per_resident_row: float = 0.0  # What is worked out again in each pass if the store is streamed.
    per_observation: float = 0.0


@dataclass(frozen=True)
class Solver:
    """A solver's options, which never change. All that does is in its state, which `start` makes and `step` replaces.

    A state is a NamedTuple. Whatever in it has a line for each row is a `Blocks`, and stays with the tasks.
    """

    name: ClassVar[str]
    schema: ClassVar[Field]  # How a checkpoint holds the state.
    tol: ClassVar[float]
    diagnostic: ClassVar[str] = "loss"  # The figure in its history by which it is judged to have converged.
    is_bayesian: ClassVar[bool] = False
    takes_intervals: ClassVar[bool] = True
    prefers_levels: ClassVar[bool] = True  # Whether a few distinct numbers are taken for ordered levels by default.
    patience: ClassVar[int] = 10  # Iterations without a better validation loss before stopping.
    copies: ClassVar[int] = 1  # Of the observations, when they stay in memory.
    reads_columns: ClassVar[bool] = False  # Whether it uses `Problem.by_column`.

    @property
    def reads_pattern(self) -> bool:
        """Whether its model may learn from who rated what."""
        return True

    def max_iter(self, data: Observations) -> int:
        return 200

    def choose_rank(self, data: Observations) -> int:
        raise InputError(
            f"The {self.name} solver needs a rank. Give one, or use the default solver, which chooses its own."
        )

    def footprint(self, data: Observations, rank: int) -> Footprint:
        """By which a fit decides whether to stream. The default is four copies of the factors in float64."""
        return Footprint(per_row=32 * padded(rank, float), per_column_in_slot=32 * padded(rank, float))

    def round_seconds(self, data: Observations, rank: int) -> float:
        """Roughly, on one core. By this a fit judges whether a cluster that is merely active would pay."""
        return 1e-9 * (data.n_observations + ROW_WORK * max(data.shape)) * padded(rank + 2, np.float32)

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this solver cannot take, before any work is done."""

    def start(self, problem: Problem) -> Any:
        raise NotImplementedError

    def step(self, problem: Problem, state: Any, iteration: int) -> tuple[Any, Report]:
        """The state after one more iteration. They count from 1."""
        raise NotImplementedError

    def factors(self, problem: Problem, state: Any) -> Factors:
        """With its tall arrays in `Blocks`."""
        raise NotImplementedError

    def drawn_factors(self, problem: Problem, state: Any) -> Factors:
        """The state's one draw from the posterior, for a solver that samples."""
        raise NotImplementedError

    def sample_moments(self, state: Any) -> tuple[Array, Array] | None:
        """The mean and the variance of each score in `Problem.sample`, if it knows them better than its factors do."""
        return None
