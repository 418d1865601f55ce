"""Bhaskar's experiments: the figures, the MovieLens protocols, and both algorithms at 10,000 × 10,000."""

import itertools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
import pandas as pd

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.kernels import dense, newton
from qmc_dask.kernels.vectors import pad
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.parallel.parcels import serial_blas

from . import baselines
from .harness import data_option, figure, median_time, out_option, peak_mb, read_split, report, timed

SHARES = (0.05, 0.1, 0.15, 0.2, 0.4, 0.6, 1.0)
SOLVERS = {"Algorithm 1": "projected-gradient", "Algorithm 2": "log-barrier"}
# Relative MSE at each share, as read from the plots in Bhaskar, "Probabilistic Low-Rank Matrix Completion
# from Quantized Measurements" (JMLR 17, 2016). The keys are (method, levels, rank).
PUBLISHED = {
    ("Algorithm 1", 2, 3): (2.305, 1.175, 0.672, 0.467, 0.197, 0.128, 0.074),
    ("Algorithm 1", 2, 5): (2.457, 2.080, 1.289, 0.781, 0.305, 0.192, 0.109),
    ("Algorithm 1", 2, 10): (2.120, 2.079, 1.818, 1.558, 0.581, 0.319, 0.177),
    ("Algorithm 1", 5, 3): (1.406, 0.399, 0.241, 0.162, 0.076, 0.051, 0.029),
    ("Algorithm 1", 5, 5): (1.706, 0.944, 0.458, 0.288, 0.129, 0.081, 0.047),
    ("Algorithm 1", 5, 10): (1.700, 1.531, 1.094, 0.757, 0.237, 0.150, 0.088),
    ("Algorithm 2", 2, 3): (1.020, 0.637, 0.436, 0.345, 0.191, 0.133, 0.081),
    ("Algorithm 2", 2, 5): (1.231, 1.038, 0.728, 0.539, 0.278, 0.186, 0.111),
    ("Algorithm 2", 2, 10): (1.013, 0.972, 0.882, 0.786, 0.463, 0.280, 0.168),
    ("Algorithm 2", 5, 3): (0.847, 0.395, 0.260, 0.185, 0.082, 0.051, 0.029),
    ("Algorithm 2", 5, 5): (1.129, 0.672, 0.414, 0.291, 0.132, 0.080, 0.046),
    ("Algorithm 2", 5, 10): (0.985, 0.889, 0.740, 0.562, 0.234, 0.147, 0.082),
    ("Trace norm", 2, 3): (1.621, 0.711, 0.446, 0.319, 0.157, 0.108, 0.070),
    ("Trace norm", 2, 5): (3.462, 1.615, 0.954, 0.675, 0.305, 0.197, 0.115),
    ("Trace norm", 2, 10): (np.nan, 4.389, 2.849, 2.012, 0.815, 0.503, 0.283),
}
KEYS = ["method", "levels", "rank", "n", "p", "q"]


def measure(case):
    """The relative MSE; and if there are 90% intervals, the share of the entries that they cover."""
    method, levels, rank, n, p, q, seed = case
    generated = synthetic.quantized(n, n, rank, p=p, q=q, levels=levels, seed=seed)
    likelihood, truth = synthetic.paper_likelihood(levels), generated.truth
    with serial_blas():
        if method == "Oracle":
            return truth.error(baselines.oracle(generated, likelihood), np.eye(n)) ** 2, np.nan
        if method == "Trace norm":
            return truth.error(baselines.trace_norm(generated, likelihood, rank), np.eye(n)) ** 2, np.nan
        options = {"solver": SOLVERS[method], "rank": rank} if method in SOLVERS else {}
        model = qmc_dask.fit(generated.data, likelihood=likelihood, seed=seed, threads=1, **options)
        coverage, pairs = np.nan, np.indices((n, n))
        if method == "Default":
            misses = model.latent(*pairs) - (truth.left @ truth.right.T).ravel()
            coverage = np.mean(abs(misses) < 1.645 * model.latent_std(*pairs))
        return truth.error(model.row_factors, model.column_factors) ** 2, coverage


def average(points, runs, first_seed=0):
    """The mean error at each point, with one process to a core."""
    cases = [(*point, first_seed + run) for point in points for run in range(runs)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        mse, coverage = np.reshape(list(pool.map(measure, cases, chunksize=4)), (-1, runs, 2)).mean(axis=1).T
    return pd.DataFrame(points, columns=KEYS).assign(mse=mse, coverage=coverage).dropna(axis=1, how="all")


def grid(methods, levels=(2, 5)):
    return [(*point, 200, p, p) for point in itertools.product(methods, levels, (3, 5, 10)) for p in SHARES]


@click.group(help=__doc__)
def main():
    pass


@main.command()
@out_option
@click.option("--runs", default=20, help="Matrices for each point of the two algorithms in Figure 1.")
@click.option("--fewer-runs", default=3, help="The same for the trace norm, and for Figures 2 and 3.")
def figures(out, runs, fewer_runs):
    """Redraw Figures 1a, 1b, 2 and 3."""
    first = pd.concat([average(grid(SOLVERS), runs), average(grid(["Trace norm"], [2]), fewer_runs)])
    first["published"] = [PUBLISHED[x.method, x.levels, x.rank][SHARES.index(x.p)] for x in first.itertuples()]
    first = report(out, "paper-figure-1", first.assign(ratio=first["mse"] / first["published"]))
    ratios = first.groupby("method")["ratio"].agg(geometric_mean=lambda x: np.exp(np.log(x).mean()), worst="max")
    report(out, "paper-ratios", ratios.reset_index())
    for levels, name in [(2, "1a"), (5, "1b")]:
        with figure(out / f"figure-{name}.png", 3, 3.8) as axes:
            for plot, (rank, table) in zip(axes, first[first["levels"] == levels].groupby("rank"), strict=True):
                for colour, (method, line) in enumerate(table.groupby("method")):
                    plot.semilogy(line["p"], line["mse"], f"C{colour}o-", markersize=4, label=method)
                    plot.semilogy(line["p"], line["published"], f"C{colour}x:", label=f"{method}, published")
                plot.set(title=f"K = {levels}, rank {rank}", xlabel="share observed, p", ylabel="relative MSE")
            axes[0].legend(fontsize="small")

    sizes = [("Algorithm 2", 5, rank, n, p, p) for rank in (3, 5, 10) for p in (0.2, 0.4, 0.6) for n in (100, 200, 400)]
    second = average(sizes, fewer_runs)
    slopes = second.groupby(["rank", "p"]).apply(lambda x: np.polyfit(np.log(x["n"]), np.log(x["mse"]), 1)[0])
    report(out, "paper-figure-2", slopes.rename("slope in n").reset_index())
    with figure(out / "figure-2.png", 3, 3.8) as axes:
        for plot, (rank, table) in zip(axes, second.groupby("rank"), strict=True):
            for p, line in table.groupby("p"):
                plot.loglog(line["n"], line["mse"], "o-", label=f"p = {p}")
            plot.loglog([100, 400], line["mse"].iloc[0] * np.array([0.6, 0.15]), "k:", label="1/n")
            plot.set(title=f"K = 5, rank {rank}", xlabel="n", ylabel="relative MSE")
            plot.set_xticks([100, 200, 400], ["100", "200", "400"])
            plot.set_xticks([], minor=True)
        axes[0].legend(fontsize="small")

    clusters = [(method, 5, 5, 200, p, 0.7 - p) for method in SOLVERS for p in (0.35, 0.45, 0.55, 0.6, 0.65, 0.68)]
    third = report(out, "paper-figure-3", average(clusters, fewer_runs))
    with figure(out / "figure-3.png") as (plot,):
        for method, line in third.groupby("method"):
            plot.plot(line["p"], line["mse"], "o-", label=method)
        plot.set(title="K = 5, rank 5, p + q = 0.7", xlabel="p", ylabel="relative MSE")
        plot.legend()


@main.command()
@out_option
@click.option("--runs", default=3)
def oracle(out, runs):
    """The default solver, which is not told the rank, against a sampler that knows the rank and the variance."""
    default, told = (average(grid([method]), runs) for method in ("Default", "Oracle"))
    table = default[["levels", "rank", "p", "mse", "coverage"]]
    report(out, "paper-oracle", table.assign(oracle=told["mse"], ratio=default["mse"] / told["mse"]))


@main.command()
@data_option
@out_option
def movielens(data, out):
    """The journal's protocol on MovieLens 1M, and Davenport's on MovieLens 100K."""
    train, test = qmc_dask.ingest(pd.concat(read_split(data, "ml-1m"))).split(0.2)
    lines = []
    for solver in (qmc_dask.ProjectedGradient(1.0), qmc_dask.LogBarrier(1.0)):
        seconds, model = timed(qmc_dask.fit, train, rank=7, solver=solver, likelihood=qmc_dask.Logit(sigma=1 / 16))
        lines.append(
            {"measure": f"MovieLens 1M RMSE, {solver.name}", "ours": model.evaluate(test)["rmse"], "seconds": seconds}
        )
    ratings = pd.concat(read_split(data, "ml-100k"), ignore_index=True)
    ratings["value"] = (ratings["value"] > ratings["value"].mean()).astype(int)
    for solver in [*SOLVERS.values(), "variational"]:
        results = []
        for seed in range(20):
            test = ratings.sample(5_000, random_state=seed)
            seconds, model = timed(qmc_dask.fit, ratings.drop(test.index), rank=3, solver=solver, likelihood="logit")
            results.append({"ours": model.evaluate(test)["accuracy"], "seconds": seconds})
        lines.append({"measure": f"MovieLens 100K accuracy, {solver}", **pd.DataFrame(results).mean()})
    report(out, "paper-movielens", lines)


@main.command()
@out_option
@click.option(
    "--lam", default=0.05, show_default=True, help="Fixed, since cross-validation takes some ten times as long."
)
def large(out, lam):
    """10,000 × 10,000 from a store on two workers, and the cost of the barrier and of the infinity norm."""
    lines, likelihood = [], synthetic.paper_likelihood(5)
    with tempfile.TemporaryDirectory() as folder:
        data, truth = synthetic.quantized(10_000, 10_000, 10, p=0.05, path=f"{folder}/data.zarr")
        for solver in (qmc_dask.ProjectedGradient(), qmc_dask.LogBarrier(lam=lam)):
            with local_cluster(2) as client:
                seconds, model = timed(qmc_dask.fit, data, rank=10, solver=solver, likelihood=likelihood, client=client)
                peak = max(peak_mb(), *client.run(peak_mb).values())
            error = truth.error(model.row_factors, model.column_factors) ** 2
            lines.append({"measure": solver.name, "seconds": seconds, "relative MSE": error, "peak_mb": peak})
        block = data.reader(0, 10_000)()
    left, right = (np.pad(side, ((0, 0), (0, 1))) for side in (model.row_factors, model.column_factors))

    def bare_products():
        for i, j in itertools.product(range(0, 10_000, dense.TILE_HEIGHT), range(0, 10_000, dense.TILE_WIDTH)):
            u, v = left[i : i + dense.TILE_HEIGHT], right[j : j + dense.TILE_WIDTH]
            tile = u @ v.T
            tile @ v, tile.T @ u

    parts = {
        "bare tiled products": bare_products,
        "barrier and its gradient": lambda: dense.barrier(left, right),
        "gradient of the loss": lambda: newton.gradients(block, model.matrix.base.link, left / likelihood.sigma, right),
        "infinity norm": lambda: dense.largest_entry(pad(left, float), pad(right, float)),
    }
    with serial_blas():
        report(
            out,
            "paper-large",
            lines + [{"measure": name, "seconds": median_time(part, 3)} for name, part in parts.items()],
        )


if __name__ == "__main__":
    main()
