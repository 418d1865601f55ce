"""Solvers by name, and the automatic choice."""

from importlib import import_module
from typing import Any

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError

from .problem import Solver

CLASSES = {
    "variational": "Variational",
    "gibbs": "Gibbs",
    "rtrmc": "RTRMC",
    "projected-gradient": "ProjectedGradient",
    "log-barrier": "LogBarrier",
}
QUICK = 8e6  # The most work in a sweep at which "auto" still samples.


def named(solver: Any, **options: Any) -> Solver | None:
    """The solver that a name stands for, or None for "auto"."""
    if isinstance(solver, Solver):
        return solver
    name = str(solver).lower().replace("_", "-")
    if name not in ("auto", *CLASSES):
        raise InputError(f"The solver must be one of auto, {', '.join(CLASSES)}, not {solver!r}.")
    if name == "auto":
        return None
    kind = getattr(import_module("qmc_dask"), CLASSES[name])
    if foreign := set(options) - set(kind.__dataclass_fields__):
        raise InputError(f"The {name} solver has no option {', '.join(sorted(foreign))}.")
    return kind(**options)


def choose(solver: Any, data: Observations, rank: int | None) -> Solver:
    """By the size of the problem and never by the clock, so that every machine chooses alike."""
    if (chosen := named(solver)) is not None:
        return chosen
    from .bayes.gibbs import Gibbs
    from .bayes.variational import Variational

    width = (rank or Gibbs().choose_rank(data)) + 2
    work = (data.n_observations + 10 * sum(data.shape)) * max(width, width**2 / 32)
    return Gibbs() if work <= QUICK else Variational()
