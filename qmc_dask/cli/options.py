"""Groups of flags. A flag that is not given is not passed on, so the defaults are Python's."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from qmc_dask.errors import InputError
from qmc_dask.solvers import SOLVERS


class Group:
    """Flags that several commands share. It decorates a command, and `take` picks its values out again."""

    def __init__(self, *options: click.Option) -> None:
        self.options = options

    def __call__(self, command: Any) -> Any:
        command.__click_params__ = [*getattr(command, "__click_params__", []), *reversed(self.options)]
        return command

    def take(self, given: dict[str, Any]) -> dict[str, Any]:
        return {option.name: value for option in self.options if (value := given.get(option.name or "")) is not None}


def flag(name: str, text: str, kind: Any = None, metavar: str | None = None) -> click.Option:
    return click.Option([name], help=text, type=kind, is_flag=kind is bool or None, default=None, metavar=metavar)


def numbers(text: str) -> list[float]:
    return [float(item) for item in text.split(",")]


def weight(text: str) -> Any:
    return text if text in ("cv", "path") else numbers(text) if "," in text else float(text)


force = click.option("--force", is_flag=True, help="Replace an earlier result at the same path.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output = click.option("-o", "--out", metavar="FILE", help="A .csv, .tsv or .parquet file; by default, standard output.")
results = click.option(
    "-o",
    "--out",
    metavar="FILE",
    help="A .csv, .tsv or .parquet file, or FOLDER/ for Parquet in parts, which is how a cluster writes it; "
    "by default, standard output.",
)
progress = click.option("--progress/--no-progress", default=True, help="Show progress and choices on standard error.")

reading = Group(
    flag("--row", "Column of row ids, by name or position from 1.", metavar="COL"),
    flag("--column", "Column of column ids.", metavar="COL"),
    flag("--value", "Column of values.", metavar="COL"),
    flag("--lower", "In place of values: column of the intervals' lower ends. A blank is open.", metavar="COL"),
    flag("--upper", "Column of their upper ends.", metavar="COL"),
    flag("--weight", "Column of confidence weights.", metavar="COL"),
    flag("--time", "Column of times, by which the later of two entries counts.", metavar="COL"),
    flag("--clicks", "Keep only that entries are there, and not their values.", bool),
    flag("--wide", "One line per row and one column per item.", bool),
    flag("--items", "Columns of a wide table to use, as in A1:O5 or q1,q2.", metavar="COLS"),
    flag("--drop", "Columns of a wide table to leave out.", metavar="COLS"),
    click.Option(
        ["--types"],
        help="A wide table's column and its scale, as in age=continuous or mood=low,high; may be repeated. "
        "With this or 'auto', every column has its own.",
        metavar="COL=KIND",
        multiple=True,
        callback=lambda context, option, given: list(given) or None,
    ),
    flag("--levels", "Every possible value, lowest first.", metavar="A,B,..."),
    flag("--missing", "Values that mean no answer.", metavar="A,B,..."),
    flag("--separator", "What separates fields."),
    flag("--decimal", "The decimal mark: '.' or ','."),
    flag("--encoding", "The text's encoding."),
    flag("--header/--no-header", "Whether the first line names the columns.", bool),
    flag("--sheet", "The sheet of a workbook."),
    flag("--as-is", "Accept values that stand apart from the scale, and take numbers to share one.", bool),
)
features = Group(
    flag("--row-features", "Numbers, categories and tags of the rows, with a column of ids.", metavar="FILE"),
    flag("--column-features", "The same of the columns.", metavar="FILE"),
)
fitting = Group(
    flag("--rank", "Dimensions beside the biases.", int),
    flag("--solver", f"One of auto, {', '.join(SOLVERS)}."),
    flag("--likelihood", "probit, logit, gaussian, student, binned or interval."),
    flag("--max-iter", "Stop after this many iterations.", int),
    flag("--tol", "The solver's tolerance.", float),
    flag("--seed", "Seed of the random numbers.", int),
    flag("--validation", "Held-out data, or a share to hold out, for early stopping.", metavar="DATA"),
    flag("--init", "An earlier model to start from. DATA must include what it was fitted to.", metavar="MODEL"),
    flag("--forget", "With --init: go on even though DATA lacks some of the earlier model's ids.", bool),
    flag("--memory-limit", "Stream a store that needs more than this, as in 4GB.", metavar="SIZE"),
)
likelihood = Group(
    flag("--thresholds", "Hold the thresholds at these.", numbers, "A,B,..."),
    flag("--sigma", "Hold the noise at this.", float),
    flag("--freedom", "student: hold the degrees of freedom at this.", float),
    flag("--relative", "student: noise in proportion to each row's and column's magnitude.", bool),
)
solver = Group(
    flag("--draws", "gibbs: sweeps to average.", int),
    flag("--scales/--no-scales", "variational, gibbs: a noise scale for each row and column.", bool),
    flag("--implicit/--no-implicit", "variational, gibbs: a prior mean from who rated what.", bool),
    flag("--lam", "rtrmc: the penalty. log-barrier: cv, path, or one or more numbers.", weight, "LAM"),
    flag("--hessian", "rtrmc: gauss-newton or exact."),
    flag("--alpha", "projected-gradient, log-barrier: the bound on entries.", float),
    flag("--accelerate/--no-accelerate", "log-barrier: Nesterov's method.", bool),
    flag("--max-hours", "log-barrier: refuse a fit estimated to take longer.", float),
)
remote = Group(
    flag("--scheduler", "Run on this Dask scheduler.", metavar="ADDRESS"),
    flag("--scheduler-file", "Run on the scheduler that wrote this file.", metavar="FILE"),
    flag("--tls-ca-file", "The cluster's certificate authority.", metavar="FILE"),
    flag("--tls-cert", "Our certificate.", metavar="FILE"),
    flag("--tls-key", "Our private key.", metavar="FILE"),
)
workers = flag("--workers", "Run on a local cluster of this many processes.", int)
local = Group(flag("--threads", "Run on this many threads; by default, one for each core.", int), workers)
cluster = Group(workers, *remote.options)


def model_options(command: Callable[..., Any]) -> Any:
    return fitting(likelihood(solver(reading(command))))


def fit_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `fit`, with solver and likelihood objects built from their flags."""
    from qmc_dask.ingestion.options import number
    from qmc_dask.likelihoods import choice as likelihoods
    from qmc_dask.solvers import choice

    arguments = fitting.take(given) | features.take(given) | reading.take(given)
    if options := solver.take(given):
        if (chosen := choice.named(arguments.get("solver", "auto"), **options)) is None:
            raise InputError(
                f"--{next(iter(options)).replace('_', '-')} is an option of one solver. Name it with --solver."
            )
        arguments["solver"] = chosen
    if fixed := likelihood.take(given):
        if "likelihood" not in arguments and "thresholds" not in fixed:
            raise InputError(f"--{next(iter(fixed))} needs --likelihood.")
        arguments["likelihood"] = likelihoods.named(arguments.get("likelihood", "probit"), **fixed)
    if (share := number(arguments.get("validation", ""))) is not None:
        arguments["validation"] = share
    return arguments


@contextmanager
def running(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Start or reach the cluster that the flags ask for, and give the arguments that say where tasks run."""
    from qmc_dask.parallel import clusters

    here, there = local.take(given), remote.take(given)
    if len(here) + bool(there) > 1:
        raise InputError("Give only one of --threads, --workers and --scheduler.")
    if there and not there.keys() & {"scheduler", "scheduler_file"}:
        raise InputError("The TLS options need --scheduler or --scheduler-file.")
    if there or "workers" in here:
        clusters.silence_logs()
        with clusters.connect(**there) if there else clusters.local_cluster(here["workers"]) as client:
            yield {"client": client}
    else:
        yield here


def show(facts: dict[str, Any], as_json: bool = False) -> None:
    from qmc_dask.display import brief

    width = max(map(len, facts))
    lines = (f"{name:<{width}}  {brief(value)}" for name, value in facts.items() if value is not None)
    click.echo(json.dumps(facts) if as_json else "\n".join(lines))
