"""Solvers by name, and the automatic choice."""

from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError

from . import SOLVERS
from .base import Solver
lazy from .bayes.gibbs import Gibbs
lazy from .bayes.subsample import Subsample, share_of_rows
lazy from .bayes.variational import Variational

QUICK = 1e9  # The most work at which "auto" still samples. A fit then takes about five seconds.
TABLE_PATIENCE = 8  # Times that, since on a table the sampler is so much the more accurate.


def named(solver: Any, **options: Any) -> Solver | None:
    """The solver that a name stands for, or None for "auto"."""
    if isinstance(solver, Solver):
        return solver
    name = str(solver).lower().replace("_", "-")
    if name == "auto":
        return None
    if name not in SOLVERS:
        raise InputError(f"The solver must be one of auto, {', '.join(SOLVERS)}, not {solver!r}.")
    family = resolve_name(SOLVERS[name])
    if foreign := options.keys() - {option.name for option in fields(family)}:
        raise InputError(f"The {name} solver has no option {', '.join(sorted(foreign))}.")
    return family(**options)


def choose(solver: Any, data: Observations, rank: int | None) -> Solver:
    """By the size of the problem and never by the clock, so that every machine chooses alike."""
    if (chosen := named(solver)) is not None:
        return chosen
    lanes = (rank or Gibbs().choose_rank(data)) + 2
    sweeps = min(sum(Gibbs().sweeps(data)), 125)
    work = (data.n_observations + 10 * sum(data.shape)) * max(lanes, lanes**2 / 32) * sweeps
    if work <= QUICK:
        return Gibbs()
    if data.labels.is_table and (share := share_of_rows(data)) * work <= TABLE_PATIENCE * QUICK:
        return Subsample(share) if share < 0.5 else Gibbs()
    return Variational()
