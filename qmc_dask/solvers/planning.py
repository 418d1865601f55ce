"""How a fit is shared among threads and workers, and whether its observations stay in memory."""

import math
from dataclasses import dataclass

import numpy as np

from qmc_dask.data.observations import BLOCK_SIZE, Observations, even_cuts
from qmc_dask.errors import FitError
from qmc_dask.parallel.layouts import Bounds
from qmc_dask.parallel.runners import Runner

from .base import Solver
from .problem import Plan

LEAST_SLOT = 5_000  # Observations. With fewer, another thread costs more than it saves.
LEAST_SLOT_IN_TABLE = 40_000  # Its sweeps are short, and mostly hold Python's lock.
HEADROOM = 0.8  # The share of a limit that is planned for. The rest is for the libraries and for passing arrays.
BLOCKS_IN_FLIGHT = 3  # That a streaming thread holds at once, as it unpacks and joins chunks.
DRIVER_BYTES = 24  # For each id: itself, its count, and the work of cutting blocks.
AT_WORK = 0.3  # The share of the room that the slots at work may take, when the others are spilled to disk.


@dataclass(frozen=True)
class Planner:
    solver: Solver
    data: Observations
    rank: int
    limit: int | None

    def work(self) -> float:
        """By which an active cluster is judged. It always pays if this machine lacks the memory."""
        fits_here = self._state(Runner().slots()) + self._for_driver <= HEADROOM * Runner().room().free
        return self.solver.round_seconds(self.data, self.rank) if fits_here else math.inf

    def plan(self, runner: Runner, bounds: Bounds | None = None) -> Plan:
        """With these bounds, if they will do. Refuses a fit for which there is not enough memory."""
        data, slots = self.data, len(bounds) if bounds else self.slots(runner)
        state, resident = self._state(slots), float(self._entry_bytes * data.n_observations * self.solver.copies)
        in_flight = min(resident, self._entry_bytes * BLOCKS_IN_FLIGHT * BLOCK_SIZE * slots)
        resident += self.solver.footprint(data, self.rank).per_resident_row * max(data.shape)
        least = state + (in_flight if data.stored else resident)
        room = runner.room(least, self._for_driver)
        if self.limit and state > HEADROOM * self.limit:
            raise self._refusal(least / HEADROOM, f"the limit is {self.limit / 1e6:,.6g} MB")
        if least > max(room.free, room.with_spilling):
            raise self._refusal(least, room.description)
        if spills := least > room.free:
            slots = max(slots, runner.slots() * math.ceil(state / (AT_WORK * room.free)))
        streamed = data.stored is not None and state + resident > HEADROOM * min(self.limit or math.inf, room.free)
        bounds = bounds if bounds and len(bounds) == slots else data.bounds(slots)
        return Plan(bounds, self._column_bounds(slots, streamed), streamed, spills)

    def slots(self, runner: Runner) -> int:
        least = LEAST_SLOT_IN_TABLE if self.data.labels.is_table else LEAST_SLOT
        return max(1, min(runner.slots(), self.data.n_observations // least))

    def _state(self, slots: int) -> float:
        footprint, (width, height) = self.solver.footprint(self.data, self.rank), sorted(self.data.shape)
        return (
            footprint.per_row * height
            + footprint.per_column * width
            + footprint.per_column_in_slot * width * slots
            + footprint.per_touched_column * min(width * slots, self.data.n_observations)
            + footprint.per_observation * self.data.n_observations
        )

    @property
    def _for_driver(self) -> float:
        footprint = self.solver.footprint(self.data, self.rank)
        return DRIVER_BYTES * sum(self.data.shape) + footprint.per_column_in_slot * min(self.data.shape)

    @property
    def _entry_bytes(self) -> int:
        """In a block: a column, a level or a value, and any weight."""
        labels = self.data.labels
        observed = (
            np.min_scalar_type(len(labels.levels)).itemsize if labels.levels else 16 if labels.are_intervals else 8
        )
        return 4 + observed + (4 if self.data.tally.mean_weight else 0)

    def _column_bounds(self, slots: int, streamed: bool) -> Bounds | None:
        """A solver that reads the observations by column needs an even share of those in every slot."""
        if not self.solver.reads_columns:
            return None
        each = -(-self.data.n_observations // (8 * BLOCK_SIZE * slots)) if streamed else 1
        edges = even_cuts(self.data.tally.short_counts, slots * each)
        return [edges[k * each : (k + 1) * each + 1] for k in range(slots)]

    def _refusal(self, needed: float, but: str) -> FitError:
        advice = "." if self.data.stored else ", or ingest into a store, which can be streamed."
        return FitError(
            f"This fit needs about {needed / 1e6:,.0f} MB of memory, but {but}. Lower the rank, or add memory{advice}"
        )
