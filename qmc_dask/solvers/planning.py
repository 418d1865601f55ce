"""How a fit is split into tasks, and whether its observations stay in memory."""

from typing import NamedTuple

from qmc_dask.data.observations import BLOCK_SIZE, Observations
from qmc_dask.errors import FitError
from qmc_dask.parallel.runners import Runner

from .base import Solver

LEAST_TASK = 5_000  # Observations. With fewer, another task costs more than it saves.
HEADROOM = 0.8  # The share of the memory allowed past which a store is streamed.
BLOCKS_IN_FLIGHT = 3  # That a streaming task holds at once, as it unpacks and joins chunks.


class Plan(NamedTuple):
    bounds: list[list[int]]  # For each task, the rows at which its blocks begin and end.
    streamed: bool  # Whether each pass reads the store again.


def task_count(data: Observations, runner: Runner) -> int:
    return max(1, min(runner.slots(), data.n_observations // LEAST_TASK))


def plan(solver: Solver, data: Observations, rank: int, runner: Runner, limit: int | None) -> Plan:
    """Refuses a fit for which there is not enough memory."""
    tasks, footprint, allowed = task_count(data, runner), solver.footprint(data, rank), limit or runner.memory()
    state = (
        footprint.per_row * len(data.labels.long_ids)
        + footprint.per_column * len(data.labels.short_ids) * (tasks + 1)
        + footprint.per_observation * data.n_observations
    )
    observations = _entry_bytes(data) * data.n_observations * solver.copies
    streamed = data.stored is not None and state + observations > HEADROOM * allowed
    if streamed:
        observations = min(observations, _entry_bytes(data) * BLOCKS_IN_FLIGHT * BLOCK_SIZE * tasks)
    needed = state + observations
    if needed > allowed and (needed > runner.memory() or state > allowed):
        advice = "." if data.stored else ", or ingest into a store, which can be streamed."
        raise FitError(
            f"This fit needs about {needed / 1e6:,.0f} MB of memory, but {runner.describe_memory(limit)}. "
            f"Lower the rank, or add memory{advice}"
        )
    return Plan(data.bounds(tasks), streamed)


def _entry_bytes(data: Observations) -> int:
    """In a block: a column, a level or a value, and any weight."""
    return 4 + (1 if data.labels.levels else 8) + (4 if data.tally.mean_weight else 0)
