"""Accuracy with nothing tuned: real data sets, calibration, intervals, and imputation."""

import warnings

import click
import numpy as np
from sklearn.impute import IterativeImputer, KNNImputer

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.model.diagnosis import diagnose
from qmc_dask.sklearn import OrdinalImputer

from .biases import bias_rmse
from .harness import SPLITS, data_option, out_option, read_split, report, timed


def splits(data):
    for name in SPLITS:
        train, test = read_split(data, name)
        seconds, model = timed(qmc_dask.fit, train)
        errors, variational = model.evaluate(test), qmc_dask.fit(train, solver="variational").evaluate(test)
        yield {
            "data": name,
            "solver": model.solver,
            "rank": model.rank,
            "seconds": seconds,
            "rmse": errors["rmse"],
            "log_loss": errors["log_loss"],
            "variational rmse": variational["rmse"],
            "variational log_loss": variational["log_loss"],
            "biases rmse": bias_rmse(train, test),
        }


def uncertainty(data):
    train, test = read_split(data, "ml-1m")
    model = qmc_dask.fit(train)
    chances = model.predict_proba(test["row"], test["column"])
    for level, predicted in zip(model.levels, chances.T, strict=True):
        gaps = predicted - (test["value"] == level).to_numpy()
        yield {
            "measure": f"calibration gap of level {level}, ten equal bins",
            "value": np.mean([abs(x.mean()) for x in np.array_split(gaps[predicted.argsort()], 10)]),
        }
    n, predicted, observed = diagnose(model.matrix, model.settings["mean"], test).calibration
    yield {
        "measure": "calibration gap, bins 0.1 wide weighted by size",
        "value": abs(predicted - observed).sum() / n.sum(),
    }
    for size, rank, p, levels in [
        (200, 3, 0.4, 5),
        (500, 5, 0.3, 5),
        (1000, 10, 0.2, 5),
        (500, 5, 0.4, 2),
        (200, 10, 0.1, 2),
    ]:
        generated = synthetic.quantized(size, size, rank, p=p, levels=levels)
        model = qmc_dask.fit(generated.data, solver="gibbs", likelihood=synthetic.paper_likelihood(levels))
        pairs, truth = (
            np.indices(model.shape).reshape(2, -1),
            (generated.truth.left @ generated.truth.right.T).reshape(-1),
        )
        covered = abs(model.latent(*pairs) - truth) < 1.645 * model.latent_std(*pairs)
        yield {
            "measure": f"coverage of 90% intervals, n = {size}, rank {rank}, p = {p}, K = {levels}",
            "value": covered.mean(),
        }


def imputers(data):
    table = (
        qmc_dask.ingest(data / "bfi/bfi.csv", wide=True, items="A1:O5")
        .to_frame()
        .pivot(index="row", columns="column", values="value")
        .to_numpy()
    )
    hidden = (np.random.default_rng(0).random(table.shape) < 0.1) & ~np.isnan(table)
    for imputer in (
        OrdinalImputer(),
        OrdinalImputer(solver="variational"),
        IterativeImputer(),
        KNNImputer(),
        KNNImputer(n_neighbors=20),
    ):
        with warnings.catch_warnings(action="ignore"):
            seconds, filled = timed(imputer.fit_transform, np.where(hidden, np.nan, table))
        errors = (filled - table)[hidden]
        yield {
            "imputer": repr(imputer),
            "rmse": np.sqrt(np.mean(errors**2)),
            "mae": abs(errors).mean(),
            "seconds": seconds,
        }


@click.command(help=__doc__)
@data_option
@out_option
def main(data, out):
    OrdinalImputer(max_iter=2).fit_transform([[1, 2], [2, np.nan]])
    for part in (splits, uncertainty, imputers):
        report(out, f"accuracy-{part.__name__}", list(part(data)))


if __name__ == "__main__":
    main()
