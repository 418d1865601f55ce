"""`fit`: check the request, make the choices that were left open, and run the loop."""

import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import numpy as np
from dask.utils import parse_bytes

from qmc_dask.data import ids
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import COPYING, Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.display import counted, say
from qmc_dask.errors import MAX_RANK, FitError, InputError
from qmc_dask.factors import Factors
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.pipeline import as_observations
from qmc_dask.likelihoods import choice as likelihoods
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.model.delivery import Destination
from qmc_dask.model.matrix import CompletedMatrix
from qmc_dask.model.model import Model, load
from qmc_dask.model.ranking import Seen, SeenSoFar
from qmc_dask.model.selection import Trials
from qmc_dask.model.validation import Validation
from qmc_dask.parallel.choice import choose_runner
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers import choice
from qmc_dask.solvers.base import Solver
from qmc_dask.solvers.checkpoints import Checkpoint, Identity
from qmc_dask.solvers.loop import Loop
from qmc_dask.solvers.planning import Planner
from qmc_dask.solvers.preparation import Prepared, Treatment
from qmc_dask.solvers.problem import Problem, WarmStart
from qmc_dask.store import groups, locations
from qmc_dask.store.locations import Location, is_location
from qmc_dask.store.manifests import Entry

NOTHING_LEARNED = (
    "This fit has learned nothing beyond the averages of the rows and columns. Its leave-one-out RMSE is "
    "{leave_one_out_rmse:.4g} and theirs is {biases_rmse:.4g}, so any gain could be chance."
)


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
    init: Model | Location | None = None,
    forget: bool = False,
    path: Location | Destination | None = None,
    force: bool = False,
    checkpoint: Location | Checkpoint | None = None,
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
        `Probit`, `Logit`, `Gaussian`, `Student`, `Binned`, or one of their names. By default probit for declared
        levels or up to 21 distinct values. For other numbers the Bayesian solvers take whichever of the last three
        predicts best, and the rest Gaussian. So does "rtrmc" for levels.
    max_iter, tol
        When to stop. Each solver has its own defaults.
    validation
        Held-out data, or a share of `data` to hold out. The fit returns its best iteration on it.
    init
        An earlier model, or its path, to start from. Rows and columns are matched by id. It only shortens the fit:
        the new model is of `data` alone, which must therefore include the old data.
    forget
        Go on even though `data` lacks ids that `init` knows, or most of its observations.
    path, force
        Where to save the model, and whether to replace an older one. Workers write a large one there themselves.
    checkpoint
        A path at which to save progress, and from which to resume.
    threads, client
        Where tasks run. By default on all cores, or on the active Dask client if the fit is large enough to gain by it.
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
    choice.named(solver)
    if forget and init is None:
        raise InputError("--forget concerns the model given as --init. Give that too.")
    runner, limit, earlier = choose_runner(threads, client), _bytes(memory_limit), _earlier(init)
    destination = path if isinstance(path, Destination) else Destination(path, force)
    if checkpoint is not None:
        checkpoint = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        locations.check_apart([checkpoint.path], readers.places([data, validation, init]))
        groups.check_writable(checkpoint.path, "checkpoint", force=True)
    if destination.path:  # A model may replace the one that it started from, which is its own earlier version.
        locations.check_apart(
            [destination.path, checkpoint.path if checkpoint else None], readers.places([data, validation])
        )
        groups.check_writable(destination.path, "model", destination.force)
    for_data, for_validation = share_options(options, data, validation)
    whole = as_observations(data, runner, progress, **for_data)
    start = _warm_start(earlier, whole, forget)
    passes = choose_runner(threads, client, work=lambda: COPYING * len(whole))  # For what takes a single pass.
    check_cluster(passes, *readers.stores_in(whole))
    train, pulse = whole, pulse or (lambda activity: None)
    if isinstance(validation, numbers.Real):
        train, validation = whole.split_in_place(float(validation), seed, passes)
    if not len(train):
        raise InputError("There are no observations to fit.")

    solver = choice.choose(solver, train, rank)
    rank = int(rank or (earlier.base.rank if earlier else solver.choose_rank(train)))
    if tol and not solver.tol:
        warnings.warn(f"tol has no effect on the {solver.name} solver, which runs for its draws.", stacklevel=2)
    seed, tol = int(seed), solver.tol if tol is None else tol
    candidates = _candidates(likelihood, solver, train.labels.levels)
    levels = candidates[0].likelihood.levels(train.labels.levels)
    held_out = _held_out(validation, levels, for_validation, runner)
    runner_for, survey = partial(choose_runner, threads, client), cache(partial(Survey.of, train, passes))
    may_go_on = checkpoint is not None and checkpoint.final
    trials = Trials(train, survey, rank, seed, limit, None if may_go_on else max_iter, runner_for, passes, pulse)
    treatment = _resumed(checkpoint, candidates) or (trials.best(candidates) if solver.is_bayesian else candidates[0])
    likelihood, prepared = treatment.likelihood, Prepared.of(train, treatment, survey, passes)
    if start and not _is_fit_start(start.factors, likelihood, prepared.recoding, survey):
        say("The earlier model treated its values in another way, so this fit starts afresh.", progress)
        start = None

    planner = Planner(solver, prepared.data, rank, limit)
    runner = runner_for(planner.work)
    check_cluster(runner, *readers.stores_in([whole, held_out]))
    problem = Problem(prepared.data, likelihood, rank, seed, tol, runner, planner.plan(runner), start, pulse)
    solver.check(problem)
    say(f"Fitting rank {rank} by {solver.name} with the {likelihood.name} likelihood, {_where(problem)}", progress)

    settings = {
        "solver": solver.name,
        "options": asdict(solver),
        "rank": rank,
        "likelihood": likelihood.describe(),
        "seed": seed,
    }
    if treatment.largest_weight < math.inf:
        settings["largest_weight"] = treatment.largest_weight
    loop = Loop(
        solver,
        problem,
        planner,
        max_iter=max_iter or solver.max_iter(train),
        identity=Identity(settings | {"tol": tol, "init": _checksum(start)}, {"data": train, "validation": held_out}),
        prepared=prepared,
        validate=Validation(held_out, train.labels, levels) if held_out else None,
        checkpoint=checkpoint,
        callback=callback,
        show=progress,
    )
    try:
        with serial_blas():
            matrix, description = loop.run(partial(destination.deliver, levels, settings | {"mean": train.tally.mean}))
    except np.linalg.LinAlgError as error:
        raise FitError(f"The fit broke down ({error}). Check any sigma or thresholds given.") from error
    if description.converged and not description.diagnostics["beats_biases"]:
        warnings.warn(NOTHING_LEARNED.format(**description.diagnostics), stacklevel=2)
    return Model(matrix, description, SeenSoFar(Seen(whole)))


def _candidates(likelihood: Any, solver: Solver, levels: Levels) -> list[Treatment]:
    """A likelihood that the user names is taken at its word, even if its predictions pass the ends of the scale."""
    found = likelihoods.candidates(likelihood, levels, solver.prefers_levels, solver.is_bayesian)
    if found[0].is_only_bayesian and not solver.is_bayesian:
        raise InputError(f"The {found[0].name} likelihood needs the variational or gibbs solver, not {solver.name}.")
    return [Treatment(x, keeps_to_ends=likelihood is None and not x.levels(levels)) for x in found]


def _resumed(checkpoint: Checkpoint | None, candidates: list[Treatment]) -> Treatment | None:
    """The one that any checkpoint was fitted with. If it is not among them, the loop will refuse the checkpoint."""
    if not (stored := checkpoint and checkpoint.open()):
        return None
    settings = stored.meta["settings"]
    chosen = next((x for x in candidates if x.likelihood.describe() == settings["likelihood"]), candidates[0])
    return chosen._replace(largest_weight=settings.get("largest_weight", math.inf))


def _where(problem: Problem) -> str:
    where = f"on {counted(min(len(problem.plan.bounds), problem.runner.slots()), 'thread')}"
    if problem.runner.is_cluster:
        where += " of the cluster"
    if problem.plan.streamed:
        where += ", streamed from the store"
    if problem.plan.spills:
        where += ", spilling to the workers' disks"
    return where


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


def share_options(options: dict[str, Any], data: Any, validation: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reading options for the data, and for held-out data. Any that neither takes go to the data, to be refused."""
    if validation is None or isinstance(validation, numbers.Real) or readers.is_stored(validation):
        return options, {}
    idle_for_validation = readers.idle_options(validation, options)
    only_for_validation = readers.idle_options(data, options) - idle_for_validation
    return _without(options, only_for_validation), _without(options, idle_for_validation)


def _without(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _held_out(validation: Any, levels: Levels, options: dict[str, Any], runner: Runner) -> Observations | None:
    """Validation data, read as the training data was."""
    if validation is None:
        return None
    on_scale = {"as_is": True, "levels": levels.values} if levels else {"as_is": True}
    reading: dict[str, Any] = {} if readers.is_stored(validation) else options | on_scale
    held_out = as_observations(validation, runner, **reading)
    if not len(held_out):
        raise InputError("There are no observations to validate on.")
    return held_out


def _earlier(init: Any) -> CompletedMatrix | None:
    if init is None:
        return None
    if isinstance(init, Model):
        return init.matrix
    if not is_location(init):
        raise InputError(f"init must be a model or its path, not {type(init).__name__}.")
    return load(init).matrix


def _check_nothing_is_forgotten(earlier: CompletedMatrix, data: Observations, found: tuple[Any, Any]) -> None:
    """`found` holds the place in `earlier` of each of the data's rows, and of each of its columns."""
    losses = []
    for name, axis, present in (("rows", earlier.rows, found[0]), ("columns", earlier.columns, found[1])):
        observed = np.flatnonzero(axis.whole.counts[:-1])
        if len(absent := np.setdiff1d(observed, present)):
            losses.append(f"{len(absent):,} of its {len(observed):,} {name} (such as {axis.tall_ids[absent[0]]})")
    if 2 * len(data) < (fitted := int(np.sum(earlier.rows.whole.counts))):
        losses.append(f"most of its {fitted:,} observations")
    if losses:
        raise InputError(
            f"The model given as init is only a starting point, and this data lacks {' and '.join(losses)}. Give all "
            "the data, old and new. For a model of this data alone, give --forget (forget=True in Python)."
        )


def _warm_start(earlier: CompletedMatrix | None, data: Observations, forget: bool) -> WarmStart | None:
    if earlier is None:
        return None
    found = earlier.rows.find(ids.from_array(data.row_ids)), earlier.columns.find(ids.from_array(data.column_ids))
    if not forget:
        _check_nothing_is_forgotten(earlier, data, found)
    if max(found[0].max(), found[1].max()) < 0:
        raise InputError("The model given as init shares no id with the data.")
    factors = earlier.factors.transposed() if data.labels.transposed else earlier.factors
    return WarmStart(factors, *data.labels.orient(*found))


def _is_fit_start(earlier: Factors, likelihood: Likelihood, recoding: Recoding, survey: Callable[[], Survey]) -> bool:
    """Scores on another scale would mislead the fit, and so would those of a model that believed outliers."""
    if not likelihood.is_only_bayesian:
        return True
    if (earlier.recoding.is_relative, earlier.recoding.bins is None) != (recoding.is_relative, recoding.bins is None):
        return False
    return recoding.is_relative or recoding.bins is not None or earlier.link.freedom < math.inf or survey().is_tame


def _checksum(start: WarmStart | None) -> int | None:
    """By which a checkpoint knows the model that its fit started from."""
    return None if start is None else Entry.of(np.asarray(start.factors.columns.means)).crc32
