"""`fit`: check the request, make the choices that were left open, and run the loop."""

import numbers
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
from dask.utils import parse_bytes

from . import ids, likelihoods, readers, storage
from .axes import Axis
from .blocks import ClusterRunner, Runner, choose_runner, serial_blas
from .display import say
from .errors import MAX_RANK, FitError, InputError
from .factors import Factors
from .ingestion import as_observations, ingest
from .kernels import links
from .model import Model, load
from .observations import Observations
from .preflight import check_cluster
from .ranking import Seen
from .solvers import choice
from .solvers.checkpoints import Checkpoint
from .solvers.loop import Loop, Outcome
from .solvers.problem import Problem, Solver, Start, plan

LARGE_FILES = 2**28  # Bytes of raw input past which it is sorted on disk, and not in memory.


def fit(
    data: Any,
    *,
    rank: int | None = None,
    solver: str | Solver = "auto",
    likelihood: Any = None,
    max_iter: int | None = None,
    tol: float | None = None,
    seed: int = 0,
    validation: Any = None,
    init: Model | storage.Location | None = None,
    checkpoint: storage.Location | Checkpoint | None = None,
    threads: int | None = None,
    client: Any = None,
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    pulse: Callable[[str], None] | None = None,
    **options: Any,
) -> Model:
    """Complete a matrix.

    Parameters
    ----------
    data
        `Observations`, a store, or anything that `ingest` reads, with its `options`.
    rank
        Dimensions beside the biases. The Bayesian solvers choose it, and ignore any that are spare.
    solver
        "auto", "variational", "gibbs", "rtrmc", "projected-gradient" or "log-barrier", or an object
        with that solver's options. "auto" samples where that is quick, and is otherwise variational.
    likelihood
        `Probit`, `Logit`, `Gaussian`, or one of their names. By default probit for declared levels or
        up to 21 distinct values, and otherwise Gaussian; for "rtrmc", Gaussian.
    max_iter, tol
        When to stop. Each solver has its own defaults.
    validation
        Held-out data, or a share of `data` to hold out. The fit returns its best iteration on it.
    init
        An earlier model, or its path, to start from. Rows and columns are matched by id.
    checkpoint
        A path at which to save progress, and from which to resume.
    threads, client
        Where tasks run. By default on the active Dask client if there is one, and else on all cores.
    memory_limit
        Bytes, or text such as "4GB". A store that does not fit is read again in each pass.
    progress
        Show progress and the choices made. By default, only in a terminal or a notebook.
    callback
        Called with each iteration's line of the history. If it returns True, the fit stops.
    pulse
        Called with a description of the work during long preparations, which it can end by raising.
    """
    _check_numbers(rank, max_iter, tol, seed)
    runner, limit = choose_runner(threads, client), _bytes(memory_limit)
    choice.named(solver)
    data = whole = _observations(data, runner, progress, options)
    if isinstance(validation, float | np.floating):
        data, validation = data.split(float(validation), seed)
        if not len(validation):
            raise InputError("There are too few observations to hold any out for validation.")
    if not data.n_observations:
        raise InputError("There are no observations to fit.")
    earlier = load(init) if isinstance(init, str | os.PathLike) else init
    chosen = choice.choose(solver, data, rank)
    likelihood = likelihoods.choose(likelihood, data, chosen.prefers_levels)
    rank = int(rank or (earlier.rank if isinstance(earlier, Model) else chosen.choose_rank(data)))
    settings = {
        "solver": chosen.name,
        "options": asdict(chosen),
        "rank": rank,
        "likelihood": repr(likelihood),
        "seed": int(seed),
    }
    if isinstance(runner, ClusterRunner):
        check_cluster(runner, *([f"{data.stored.folder}/zarr.json"] if data.stored else []))
    problem = Problem(
        data,
        likelihood,
        rank,
        int(seed),
        chosen.tol if tol is None else tol,
        runner,
        *plan(chosen, data, rank, runner, limit),
    )
    problem.init, problem.pulse = _start(earlier, data), pulse or problem.pulse
    chosen.check(problem)
    say(
        f"Fitting rank {rank} by {chosen.name} with the {likelihood.name} likelihood, in {len(problem.bounds)} task(s)"
        + ", streamed from the store" * problem.streamed,
        progress,
    )
    held_out = (
        None if validation is None else as_observations(validation, **_like(data, likelihood, validation, options))
    )

    @cache
    def identity() -> dict[str, Any]:
        start = problem.init and storage.Entry.of(problem.init.factors.columns.means).crc32
        others = {
            "data": data.fingerprint,
            "validation": held_out and held_out.fingerprint,
            "tol": problem.tol,
            "init": start,
        }
        return settings | others

    loop = Loop(
        chosen, problem, max_iter or chosen.max_iter(data), identity,
        None if held_out is None else partial(_validate, data, held_out, _axes(data)),
        checkpoint if checkpoint is None or isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint),
        callback, progress,
    )  # fmt: skip
    with serial_blas():
        try:
            outcome = loop.run()
        except np.linalg.LinAlgError as error:
            raise FitError(f"The fit broke down ({error}). Check any sigma or thresholds given.") from error
    model = _model(
        data, outcome, _axes(data), settings | {"mean": data.tally.mean, "mean_weight": data.tally.mean_weight}
    )
    return replace(model, seen=(Seen(whole),), knows_training=True)


def _check_numbers(rank: Any, max_iter: Any, tol: Any, seed: Any) -> None:
    for name, value, least, most in [
        ("rank", rank, 1, MAX_RANK),
        ("max_iter", max_iter, 1, 10**9),
        ("seed", seed, 0, 2**63),
    ]:
        if value is not None and not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
            raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    if tol is not None and not tol >= 0:
        raise InputError(f"tol must not be negative, but it is {tol}.")


def _bytes(limit: int | str | None) -> int | None:
    try:
        return None if limit is None else max(1, parse_bytes(limit))
    except ValueError:
        raise InputError(f"memory_limit must be a size such as '4GB', not {limit!r}.") from None


def _observations(data: Any, runner: Runner, progress: bool | None, options: dict[str, Any]) -> Observations:
    if isinstance(runner, ClusterRunner):
        return as_observations(data, progress=progress, **options)
    if readers.size_on_disk(data) < LARGE_FILES:
        return as_observations(data, threads=runner.threads, progress=progress, **options)
    folder = tempfile.mkdtemp(prefix="qmc-dask-")
    try:
        stored = ingest(data, f"{folder}/data.zarr", threads=runner.threads, progress=progress, **options)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(stored, shutil.rmtree, folder, ignore_errors=True)
    return stored


def _like(
    data: Observations, likelihood: likelihoods.Likelihood, validation: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """Options to read validation data as the training data was read."""
    if readers.is_stored(validation):
        return {}
    return options | {"as_is": True} | ({} if isinstance(likelihood, likelihoods.Gaussian) else {"levels": data.levels})


def _start(earlier: Any, data: Observations) -> Start | None:
    if earlier is None:
        return None
    if not isinstance(earlier, Model):
        raise InputError(f"init must be a model or its path, not {type(earlier).__name__}.")
    found = (earlier.rows.find(ids.from_array(data.row_ids)), earlier.columns.find(ids.from_array(data.column_ids)))
    if max(found[0].max(), found[1].max()) < 0:
        raise InputError("The model given as init shares no id with the data.")
    return Start(
        earlier.factors.transposed() if data.labels.transposed else earlier.factors, *data.labels.orient(*found)
    )


def _axes(data: Observations) -> tuple[ids.Index, ids.Index]:
    return ids.Index(data.row_ids), ids.Index(data.column_ids)


def _model(
    data: Observations, outcome: Outcome, indexes: tuple[ids.Index, ids.Index], settings: dict[str, Any]
) -> Model:
    factors = outcome.factors.transposed() if data.labels.transposed else outcome.factors
    levels = None if factors.link.kind == links.GAUSSIAN else data.levels
    axes = Axis(indexes[0], factors.rows), Axis(indexes[1], factors.columns)
    return Model(*axes, factors, levels, outcome.history, outcome.converged, outcome.stop_reason, settings)


def _validate(
    data: Observations, held_out: Observations, indexes: tuple[ids.Index, ids.Index], factors: Factors
) -> dict[str, float]:
    return _model(data, Outcome(factors, [], False, ""), indexes, {}).evaluate(held_out)
