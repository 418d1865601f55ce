"""`fit`: check the request, make the choices that were left open, and run the loop."""

import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
from dask.utils import parse_bytes

from qmc_dask.data.labels import Labels
from qmc_dask.data.margins import Margins
from qmc_dask.data.observations import COPYING, Observations
from qmc_dask.data.survey import Survey
from qmc_dask.display import brief, counted, say
from qmc_dask.errors import MAX_RANK, FitError, InputError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pipeline import as_observations, read_for
from qmc_dask.likelihoods import choice as likelihoods
from qmc_dask.likelihoods.copula import Copula
from qmc_dask.likelihoods.gaussian import Gaussian
from qmc_dask.model import clicks, warm_starts
from qmc_dask.model.delivery import Destination
from qmc_dask.model.features import Descriptions
from qmc_dask.model.model import Model, extended
from qmc_dask.model.schema import Contents
from qmc_dask.model.seen import Seen
from qmc_dask.model.selection import Trials
from qmc_dask.model.validation import Validation
from qmc_dask.parallel.choice import choose_runner
from qmc_dask.parallel.parcels import serial_blas
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers import choice
from qmc_dask.solvers.base import Solver
from qmc_dask.solvers.bayes.variational import Variational
from qmc_dask.solvers.checkpoints import Checkpoint, Identity
from qmc_dask.solvers.loop import Loop, Outcome
from qmc_dask.solvers.planning import Planner
from qmc_dask.solvers.preparation import Prepared, Treatment
from qmc_dask.solvers.problem import Problem
from qmc_dask.store import groups, locations
from qmc_dask.store.locations import Location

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
    row_features: Any = None,
    column_features: Any = None,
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
        `Observations`, a store, or anything that `ingest` reads, with its `options`. Clicks, which have no values,
        give a model that only recommends, and take none of the options of a solver.
    rank
        Dimensions beside the biases. The Bayesian solvers choose it, and ignore any that are spare.
    solver
        "auto", "variational", "gibbs", "rtrmc", "projected-gradient" or "log-barrier", or an object
        with that solver's options. "auto" samples where that is quick, and is otherwise variational.
    likelihood
        `Probit`, `Logit`, `Gaussian`, `Student`, `Binned`, `Interval`, or one of their names. By default probit for
        declared levels or up to 21 distinct values. For other numbers the Bayesian solvers take whichever of Gaussian,
        Student and Binned predicts best, and the rest Gaussian. So does "rtrmc" for levels. A table whose columns have
        their own scales takes none.
    row_features, column_features
        Numbers, categories and tags such as "Action|Comedy": a frame indexed by id, or a file with a column of ids.
        The Bayesian solvers learn from them, and the model also knows the ids that have only features.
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
    runner, limit, earlier = choose_runner(threads, client), _bytes(memory_limit), warm_starts.earlier_matrix(init)
    destination = path if isinstance(path, Destination) else Destination(path, force)
    checkpoint = checkpoint if checkpoint is None or isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
    _check_outputs(destination, checkpoint, [data, validation, row_features, column_features], init)

    # 1. Read the data.
    for_data, for_validation = share_options(options, data, validation)
    whole = as_observations(data, runner, progress, **for_data)
    start = warm_starts.warm_start(earlier, whole, forget)
    passes = choose_runner(threads, client, work=lambda: COPYING * len(whole))  # For what takes a single pass.
    check_cluster(passes, *readers.stores_in(whole))
    train, pulse = whole, pulse or (lambda activity: None)
    described = Descriptions.learn(whole, row_features, column_features)
    # The ids that have only features join after the fit, so such a model is saved last.
    delivery = destination._replace(described=described, path=None) if any(described) else destination
    if whole.labels.levels.are_clicks:
        idle = {"likelihood": likelihood, "max_iter": max_iter, "tol": tol, "validation": validation, "init": init}
        _warn_of_idle(idle | {"solver": choice.named(solver), "row_features": row_features})
        contents = _fit_clicks(
            whole, rank, int(seed), limit, partial(choose_runner, threads, client), delivery, progress
        )
        return _finished(contents, whole, described, destination)
    if isinstance(validation, numbers.Real):
        train, validation = whole.split_in_place(float(validation), seed, passes)
    if not len(train):
        raise InputError("There are no observations to fit.")

    # 2. Make the choices that were left open.
    solver = choice.choose(solver, train, rank)
    if any(described) and (train.labels.scales or not solver.is_bayesian):
        raise InputError("Features need the variational or gibbs solver, and one scale. In a table, make them columns.")
    rank = int(rank or (earlier.base.rank if earlier else solver.choose_rank(train)))
    if tol and not solver.tol:
        warnings.warn(f"tol has no effect on the {solver.name} solver, which runs for its draws.", stacklevel=2)
    seed, tol = int(seed), solver.tol if tol is None else tol
    candidates = _candidates(likelihood, solver, train, passes)
    levels = candidates[0].likelihood.levels(train.labels.levels)
    held_out = _held_out(validation, train.labels._replace(levels=levels), for_validation, runner)
    runner_for, survey = partial(choose_runner, threads, client), cache(partial(Survey.of, train, passes))
    may_go_on = checkpoint is not None and checkpoint.final
    trials = Trials(train, survey, rank, seed, limit, None if may_go_on else max_iter, runner_for, passes, pulse)
    treatment = _resumed(checkpoint, candidates) or (trials.best(candidates) if solver.is_bayesian else candidates[0])
    likelihood, prepared = treatment.likelihood, Prepared.of(train, treatment, survey, passes)
    if start and not (start := warm_starts.for_recoding(start, likelihood, prepared.recoding, survey)):
        say("The earlier model treated its values in another way, so this fit starts afresh.", progress)

    # 3. Share out the work, and run.
    planner = Planner(solver, prepared.data, rank, limit)
    runner = runner_for(planner.work)
    check_cluster(runner, *readers.stores_in([whole, held_out]))
    problem = Problem(
        prepared.data, likelihood, rank, seed, tol, runner, planner.plan(runner), start, pulse, described.of(train)
    )
    solver.check(problem)
    say(f"Fitting rank {rank} by {solver.name} with the {likelihood.name} likelihood, {_where(problem)}", progress)
    settings = _settings(solver, problem, treatment)
    identity = settings | {"tol": tol, "init": warm_starts.checksum(start)} | described.checksums(train)
    loop = Loop(
        solver,
        problem,
        planner,
        max_iter=max_iter or solver.max_iter(train),
        identity=Identity(identity, {"data": train, "validation": held_out}),
        prepared=prepared,
        validate=Validation.of(held_out, train.labels, levels, prepared, passes) if held_out else None,
        checkpoint=checkpoint,
        callback=callback,
        on_draw=partial(destination.deliver_draw, train.labels, levels),
        show=progress,
    )
    delivery = delivery._replace(recommends=delivery.recommends and solver.reads_pattern)
    deliver = partial(delivery.deliver, train.labels, levels, settings | {"mean": train.tally.mean})
    try:
        with serial_blas():
            contents = loop.run(deliver)
    except np.linalg.LinAlgError as error:
        raise FitError(f"The fit broke down ({error}). Check any sigma or thresholds given.") from error
    if contents.description.converged and not (diagnostics := contents.description.diagnostics)["beats_biases"]:
        warnings.warn(NOTHING_LEARNED.format(**diagnostics), stacklevel=2)
    return _finished(contents, whole, described, destination)


def _fit_clicks(
    data: Observations, rank: int | None, seed: int, limit: int | None, runner_for: Callable[..., Runner],
    destination: Destination, progress: bool | None,
) -> Contents:  # fmt: skip
    """There are only tastes to learn, which every delivery does."""
    planner = Planner(Variational(), data, rank or 1, limit)
    runner = runner_for(planner.work)
    check_cluster(runner, *readers.stores_in(data))

    def attempt() -> Contents:
        features = destination.described.of(data)
        problem = Problem(data, Gaussian(), planner.rank, seed, 0.0, runner, planner.plan(runner), features=features)
        say(f"These are clicks, with no values. Learning what goes together, {_where(problem)}", progress)
        outcome = Outcome(problem.spread_factors(clicks.blank_factors(*data.tally.counts)), [], True, "clicks", {})
        settings = {"solver": "spectral", "vectors": rank and int(rank), "seed": seed, "mean": 1.0}
        return destination.deliver(data.labels, data.labels.levels, settings, problem, outcome)

    return Setbacks(runner.on_trouble).outlast(attempt)


def _warn_of_idle(options: dict[str, Any]) -> None:
    if idle := [name for name, value in options.items() if value is not None]:
        warnings.warn(f"These are clicks, with no values, so {' and '.join(idle)} can have no effect.", stacklevel=3)


def _finished(contents: Contents, data: Observations, described: Descriptions, destination: Destination) -> Model:
    model = Model.of(contents, Seen(data))
    if any(described):
        model = extended(model, model.matrix, described, model.seen, None)
        if destination.path:
            Setbacks().outlast(partial(model.save, destination.path, force=destination.force))
    return model


def _check_outputs(destination: Destination, checkpoint: Checkpoint | None, data: list[Any], init: Any) -> None:
    if checkpoint:
        locations.check_apart([checkpoint.path], readers.places([*data, init]))
        groups.check_writable(checkpoint.path, "checkpoint", force=True)
    if destination.path:  # A model may replace the one that it started from, which is its own earlier version.
        locations.check_apart([destination.path, checkpoint.path if checkpoint else None], readers.places(data))
        groups.check_writable(destination.path, "model", destination.force)


def _candidates(likelihood: Any, solver: Solver, data: Observations, runner: Runner) -> list[Treatment]:
    """A likelihood that the user names is taken at its word, even if its predictions pass the ends of the scale."""
    labels = data.labels
    if labels.scales:
        if likelihood is not None or not solver.is_bayesian:
            kinds = brief({kind: names[:3] for kind, names in labels.scales.summary().items()})
            raise InputError(
                f"The columns have scales of their own ({kinds}), which takes the variational or gibbs solver and no "
                "--likelihood. If they do share one, give --levels or --as-is, and --drop any that do not."
            )
        margins = Margins.of(labels.scales, data.chunks, data.tally.short_counts, data.for_one_pass(runner))
        return [Treatment(Copula(margins=margins))]
    if labels.are_intervals and not solver.takes_intervals:
        raise InputError(
            f"The {solver.name} solver cannot take intervals. The variational, gibbs and rtrmc solvers can."
        )
    found = likelihoods.candidates(likelihood, labels, solver.prefers_levels, solver.is_bayesian)
    if found[0].is_only_bayesian and not solver.is_bayesian:
        raise InputError(f"The {found[0].name} likelihood needs the variational or gibbs solver, not {solver.name}.")
    are_real = not (found[0].levels(labels.levels) or labels.are_intervals)
    return [Treatment(x, keeps_to_ends=likelihood is None and are_real) for x in found]


def _settings(solver: Solver, problem: Problem, treatment: Treatment) -> dict[str, Any]:
    """As a model and a checkpoint record them."""
    settings = {
        "solver": solver.name,
        "options": asdict(solver),
        "rank": problem.rank,
        "likelihood": treatment.likelihood.describe(),
        "seed": problem.seed,
    }
    return settings | {"largest_weight": treatment.largest_weight} if treatment.largest_weight < math.inf else settings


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


def _held_out(validation: Any, labels: Labels, options: dict[str, Any], runner: Runner) -> Observations | None:
    """Validation data, read as the training data was."""
    if validation is None:
        return None
    if readers.is_stored(validation) and not labels.scales:
        held_out = as_observations(validation)
    else:
        given = Options.from_keywords({} if readers.is_stored(validation) else options)
        reading = replace(given, levels=labels.levels.values_or_none, as_is=True, types=None, scales=labels.scales)
        held_out = read_for(runner, validation, reading, None)
    if not len(held_out):
        raise InputError("There are no observations to validate on.")
    if held_out.labels.are_intervals and not labels.are_intervals:
        raise InputError("The validation data holds intervals, and the training data does not.")
    return held_out
