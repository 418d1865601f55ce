"""RTRMC: exact recovery against Pymanopt, at larger sizes, near the sampling limit, and with noise."""

import statistics
import tempfile

import click
import numpy as np
import pandas as pd

import qmc_dask
from qmc_dask import synthetic

from .harness import data_option, fresh, out_option, peers_at, peers_option, report, shuffled_arrays, timed


def poster(seed, **options):
    return synthetic.low_rank(10_000, 10_000, 10, p=0.005, seed=seed, **options)


def uneven(seed):
    """15 to 50 entries in each column, whose rows are weighted ⅕, 1 and 5."""
    rng = np.random.default_rng(seed)
    truth = synthetic.Truth(rng.standard_normal((1_000, 10)), rng.standard_normal((10_000, 10)))
    weights, counts = np.repeat([0.2, 1, 5], [100, 800, 100]), rng.integers(15, 51, 10_000)
    rows = np.concatenate([rng.choice(1_000, count, replace=False, p=weights / weights.sum()) for count in counts])
    columns = np.repeat(np.arange(10_000), counts)
    values = np.einsum("ij,ij->i", truth.left[rows], truth.right[columns])
    return synthetic.Generated(qmc_dask.ingest((rows, columns, values)), truth)


PROBLEMS = {
    "poster": poster,
    "rectangular": lambda seed: synthetic.low_rank(1_000, 30_000, 5, seed=seed),
    "ill-conditioned": lambda seed: synthetic.low_rank(1_000, 1_000, 10, condition=np.e**5, seed=seed),
    "non-uniform": uneven,
}


def solve(data, truth, **options):
    seconds, model = timed(qmc_dask.fit, data, rank=truth.left.shape[1], solver="rtrmc", **options)
    rounds = sum(line["products"] + 2 for line in model.history)
    return {"seconds": seconds, "error": truth.error(model.row_factors, model.column_factors), "rounds": rounds}


def _large(path, truth):
    return solve(path, truth)


@click.group(help=__doc__)
def main():
    solve(*synthetic.low_rank(500, 500, 3))


@main.command()
@peers_option
@out_option
@click.option("--seeds", default=3)
def race(peers, out, seeds):
    """From shuffled arrays in memory, with the start included."""
    lines = []
    with peers_at(peers) as peer:
        for name, make in PROBLEMS.items():
            ours, theirs = [], []
            for data, truth in map(make, range(seeds)):
                rows, columns, values = arrays = shuffled_arrays(data.to_frame())
                peer.share(rows=rows, columns=columns, values=values, shape=data.shape, **truth._asdict())
                theirs.append(peer("pymanopt", rank=truth.left.shape[1]))
                ours.append(solve(arrays, truth))
            ours, theirs = pd.DataFrame(ours), pd.DataFrame(theirs)
            times = {"ours_s": ours["seconds"].median(), "pymanopt_s": theirs["seconds"].median()}
            errors = {"our_worst_error": ours["error"].max(), "their_worst_error": theirs["error"].max()}
            lines.append({"problem": name, **times, "ratio": times["pymanopt_s"] / times["ours_s"], **errors})
    report(out, "exact-race", lines)


@main.command()
@out_option
def recovery(out):
    """The poster's problem, then two larger ones, each in a fresh process."""
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        stores = [poster(seed, path=f"{folder}/{seed}.zarr") for seed in range(10)]
        table = pd.DataFrame([solve(*generated) for generated in stores])
        lines.append({"problem": "poster, ten seeds", **table.median(), "error": table["error"].max()})
        for shape in [(10_000, 100_000, 20), (1_000_000, 100_000, 10)]:
            truth = synthetic.low_rank(*shape, path=f"{folder}/large.zarr", force=True).truth
            lines.append(
                {"problem": "{:,} × {:,}, rank {}".format(*shape)} | fresh(_large, f"{folder}/large.zarr", truth)
            )
    report(out, "exact-recovery", lines)


@main.command()
@out_option
def limit(out):
    """Lower the oversampling of 10,000² at rank 10 until fewer than nine in ten are recovered to 1e-8."""
    lines = []
    for oversampling in (1.6, 1.5, 1.4, 1.3):
        problems = (synthetic.low_rank(10_000, 10_000, 10, oversampling=oversampling, seed=seed) for seed in range(10))
        results = []
        for data, truth in problems:
            fewest = min(counts.min() for counts in data.tally[:2])
            results.append(solve(data, truth, max_iter=60) | {"determined": fewest >= 10})
        table = pd.DataFrame(results)
        recovered, determined = int((table["error"] < 1e-8).sum()), int(table["determined"].sum())
        lines.append({"oversampling": oversampling, "recovered": recovered, "with 10 in every line": determined})
        if recovered < 9:
            break
    report(out, "exact-limit", lines)


@main.command()
@data_option
@out_option
def noisy(data, out):
    """Against the oracle's error, the published figures on Jester, and MMGN's on one-bit matrices."""
    lines = []
    for noise in (0.01, 0.1, 1.0):
        generated = synthetic.low_rank(2_000, 2_000, 10, oversampling=10, noise=noise)
        size = np.linalg.norm(np.linalg.qr(generated.truth.left, "r") @ generated.truth.right.T) / 2_000
        lines.append((f"RMSE at noise {noise}", solve(*generated)["error"] * size, noise / np.sqrt(10), None))
    jokes = qmc_dask.ingest(data / "jester/jester-data-1.csv.gz", wide=True, drop=[1], missing=99).to_frame()
    for rank, published in {1: 0.1799, 3: 0.1624, 5: 0.1584, 7: 0.1578}.items():
        errors = []
        for rng in map(np.random.default_rng, range(20)):
            chosen = jokes[jokes["row"].isin(rng.choice(jokes["row"].max() + 1, 4_000, replace=False))]
            test = chosen.sample(frac=1, random_state=rng).groupby("row").head(2)
            model = qmc_dask.fit(chosen.drop(test.index), rank=rank, solver="rtrmc")
            errors.append(abs(model.predict(test["row"], test["column"]).clip(-10, 10) - test["value"]).mean() / 20)
        lines.append(
            (f"Jester MAE/20, rank {rank}", np.mean(errors), published, statistics.stdev(errors) / np.sqrt(20))
        )
    for p, published in {0.5: 0.048, 0.2: 0.133}.items():
        matrices = (synthetic.quantized(1_000, 1_000, 5, p=p, levels=2, seed=seed) for seed in range(10))
        errors = [solve(*generated, likelihood=synthetic.paper_likelihood(2))["error"] ** 2 for generated in matrices]
        lines.append(
            (f"one-bit relative MSE, p = {p}", np.mean(errors), published, statistics.stdev(errors) / np.sqrt(10))
        )
    report(out, "exact-noisy", pd.DataFrame(lines, columns=["measure", "ours", "reference", "standard error"]))


if __name__ == "__main__":
    main()
