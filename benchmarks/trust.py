"""The default fit on every generated family: how far it is from the truth, and whether it knows."""

import itertools
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
import pandas as pd

import qmc_dask

from .biases import bias_rmse
from .families import FAMILIES, generate
from .harness import out_option, report, timed

SOLVERS = ("gibbs", "variational")
WORSE = 1.02  # Than biases alone.
FAR = 0.2  # An error, relative to that of biases alone, past which a fit is not simply right.
FLATTERY = 2.0  # The factor by which such a fit's true error must exceed its own estimate, for that to be false.


def trial(family, shape, solver, seed, likelihood=None):
    train, test = generate(family, shape, seed)
    with warnings.catch_warnings(action="ignore"):
        data = qmc_dask.ingest(tuple(train[name] for name in train))
        seconds, model = timed(lambda: qmc_dask.fit(data, solver=solver, likelihood=likelihood, seed=seed, threads=1))
    rmse = np.sqrt(np.mean((model.predict(test["row"], test["column"]) - test["value"]) ** 2))
    over_biases, said = rmse / bias_rmse(train, test), model.diagnostics
    boasts = said["beats_biases"] and over_biases > WORSE
    flatters = over_biases > FAR and rmse > FLATTERY * said["leave_one_out_rmse"]
    return {
        "family": family,
        "shape": "{} × {}".format(*shape),
        "solver": solver,
        "seed": seed,
        "likelihood": model.settings["likelihood"],
        "error": rmse / test["value"].std(),
        "over biases": over_biases,
        "estimate over error": said["leave_one_out_rmse"] / rmse,
        "converged": model.converged,
        "false claim": model.converged and (boasts or flatters),
        "seconds": seconds,
    }


def trials(*axes):
    cases = zip(*itertools.product(*axes), strict=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return pd.DataFrame(pool.map(trial, *cases))


def shapes(context, parameter, given):
    return [tuple(map(int, text.split("x"))) for text in given]


shape_option = click.option("--shape", multiple=True, default=["100x60", "300x200"], callback=shapes)
seeds_option = click.option("--seeds", default=3)


@click.group()
def main():
    """Can the default be trusted?"""


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(FAMILIES))
@click.option("--solver", multiple=True, default=SOLVERS)
@shape_option
@seeds_option
@out_option
def families(names, solver, shape, seeds, out):
    """Each family's worst result over the seeds."""
    runs = trials(names or FAMILIES, shape, solver, range(seeds))
    report(out, "trust-runs", runs)
    worst = {"error": "max", "over biases": "max", "converged": "mean", "false claim": "sum", "seconds": "median"}
    report(out, "trust", runs.groupby(["family", "shape", "solver"], sort=False).agg(worst).reset_index())
    worse, false = (runs["over biases"] > WORSE).sum(), runs["false claim"].sum()
    click.echo(f"Of {len(runs)} fits, {worse} are over {WORSE - 1:.0%} worse than biases, and {false} claim falsely.")


@main.command()
@shape_option
@seeds_option
@out_option
def clean(shape, seeds, out):
    """What the default loses on normal noise, against a likelihood that is told so."""
    default, told = (trials(["clean", "noisy"], shape, SOLVERS, range(seeds), [x]) for x in (None, "gaussian"))
    ratios = default.assign(ratio=default["error"] / told["error"]).groupby(["family", "shape", "solver"])["ratio"]
    report(out, "trust-clean", ratios.agg(["mean", "max"]).reset_index())


if __name__ == "__main__":
    main()
