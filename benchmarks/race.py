"""Race the peers: held-out error against time, in one run, with two threads each."""

import itertools
import statistics
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd

import qmc_dask
from qmc_dask import synthetic as generate
from qmc_dask.parallel.clusters import local_cluster

from .harness import (
    SHAPES,
    data_option,
    figure,
    fresh,
    netflix_shaped,
    out_option,
    peers_at,
    peers_option,
    read_split,
    report,
    shuffled_arrays,
    timed,
)


def ours(train, test, **options):
    """Indexing is timed, and compilation is not: `main` has warmed the kernels."""
    seconds, model = timed(qmc_dask.fit, train, **options)
    return {"seconds": seconds, "rmse": model.evaluate(test)["rmse"]}


def repeated(run, repeats):
    results = [run() for _ in range(repeats)]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def climb(name, run, settings, steps, target=0.0, repeats=1):
    """For each setting, raise the number of iterations until the target is reached."""
    for setting in settings:
        for step in steps:
            result = repeated(lambda: run(step, **setting), repeats)  # noqa: B023
            yield {
                "who": name,
                "settings": " ".join(f"{k}={v}" for k, v in setting.items()),
                "iterations": step,
            } | result
            if result["rmse"] <= target:
                break


def variational(train, test, **options):
    return lambda steps, rank: ours(train, test, solver="variational", rank=rank, max_iter=steps, **options)


def rival(peer, name):
    return lambda steps, **setting: peer(name, epochs=steps, **setting)


def duel(lines, who, target, task):
    """Each side's quickest run to the target."""
    table = pd.DataFrame(lines).query("rmse <= @target").sort_values("seconds")
    we, they = (table[table["who"] == name].iloc[0] for name in ("qmc_dask", who))
    return {
        "task": task,
        "peer": who,
        "rmse": target,
        "peer_s": they.seconds,
        "ours_s": we.seconds,
        "ratio": they.seconds / we.seconds,
        "peer's settings": f"{they.settings}, {they.iterations}",
        "our settings": f"{we.settings}, {we.iterations}",
    } | ({"peer_mb": they.peak_mb, "ours_mb": we.peak_mb} if pd.notna(we.get("peak_mb")) else {})


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def warm_up():
    """Compile or load every kernel that a race needs."""
    data = shuffled_arrays(generate.ratings(40_000, 200, 3_100_000).data.to_frame())
    for rank in (14, 30):
        qmc_dask.fit(data, rank=rank, max_iter=2).recommend(data[0][:1])


@click.group(help=__doc__)
def main():
    warm_up()


def sprint(data, peer):
    """MovieLens 1M, and every quick way that LIBMF or we have to RMSE 0.845."""
    train, test = map(shuffled_arrays, read_split(data, "ml-1m"))
    peer.share_split(train, test)
    lines = [*climb("LIBMF", rival(peer, "libmf"), grid(rank=[32, 48, 64], l2=[0.04, 0.045]), range(5, 11), 0.845, 3)]
    return (
        train,
        test,
        [*lines, *climb("qmc_dask", variational(train, test), grid(rank=[14, 30]), range(2, 7), 0.845, 7)],
    )


@main.command()
@data_option
@peers_option
@out_option
def libmf(data, peers, out):
    """MovieLens 1M against the fastest peer alone, which takes half a minute."""
    with peers_at(peers) as peer:
        *_, lines = sprint(data, peer)
    report(out, "race-libmf-runs", lines)
    report(out, "race-libmf", [duel(lines, "LIBMF", 0.845, "MovieLens 1M")])


@main.command()
@data_option
@peers_option
@out_option
def movielens(data, peers, out):
    """MovieLens 1M against LIBMF, cmfrec, Spark ALS and myFM, with the plot."""
    with peers_at(peers) as peer:
        train, test, lines = sprint(data, peer)
        lines += climb("qmc_dask", variational(train, test), grid(rank=[30]), [6, 8, 12], repeats=3)
        default = repeated(lambda: ours(train, test), 5)
        lines += [
            {"who": "qmc_dask", "settings": "default"} | default,
            {"who": "qmc_dask", "settings": "gibbs"} | ours(train, test, solver="gibbs"),
        ]
        lines += climb("LIBMF", rival(peer, "libmf"), grid(rank=[32], l2=[0.055], eta=[0.05]), [20, 40])
        lines += climb(
            "cmfrec", rival(peer, "cmfrec"), grid(rank=[32], l2=[0.06, 0.09, 0.12], implicit=[0, 1, 3]), [3, 6, 15]
        )
        lines += climb("Spark ALS", rival(peer, "spark"), grid(rank=[32], l2=[0.07]), [5, 15])
        curve = peer.restarting("myfm", rank=32, epochs=200, target=0.825)["curve"]
    lines += [
        {"who": "myFM", "settings": "rank=32, who rated what", "iterations": k + 1} | point
        for k, point in enumerate(curve)
    ]
    table = report(out, "race-movielens-runs", lines)
    duels = [
        duel(lines, who, 0.845, "MovieLens 1M")
        for who in table.query("rmse <= 0.845")["who"].unique()
        if who != "qmc_dask"
    ]
    against = [line for line in lines if line["who"] == "myFM" or line["settings"] == "default"]
    report(
        out, "race-movielens", [*duels, duel(against, "myFM", max(0.825, curve[-1]["rmse"]), "MovieLens 1M, default")]
    )
    with figure(out / "race.png", width=7) as (plot,):
        for who, runs in table.groupby("who"):
            style = {"color": "k", "linewidth": 2} if who == "qmc_dask" else {}
            plot.semilogx(*front(runs)[["seconds", "rmse"]].to_numpy().T, ".-", label=who, **style)
        plot.set(title="MovieLens 1M on two cores", xlabel="seconds", ylabel="held-out RMSE", ylim=(0.812, 0.875))
        plot.xaxis.set_major_formatter("{x:g}")
        plot.legend(frameon=False, loc="upper right")


def at_their_best(lines):
    """Within 0.0005 of the peer's lowest error, so that it is not charged for epochs that gain nothing."""
    best = min(line["rmse"] for line in lines)
    quickest = min((line for line in lines if line["rmse"] <= best + 0.0005), key=lambda line: line["seconds"])
    return best, [*lines, quickest | {"rmse": best}]


@main.command()
@peers_option
@out_option
def synthetic(peers, out):
    """10M Netflix-shaped ratings: LIBMF from arrays in memory, and Spark ALS against a two-worker cluster."""
    runs, duels = [], []
    for heavy in (True, False):
        task, parts = "10M ratings" + ", heavy tails" * heavy, netflix_shaped(10**7, heavy_tails=heavy).data.split(0.02)
        train, test = (shuffled_arrays(part.to_frame()) for part in parts)
        with peers_at(peers) as peer:
            peer.share_split(train, test)
            best, lines = at_their_best(
                list(climb("LIBMF", rival(peer, "libmf"), grid(rank=[32], l2=[0.03, 0.04, 0.05]), [8, 14, 24]))
            )
            lines += climb("qmc_dask", variational(train, test), grid(rank=[14, 30]), range(3, 30), best)
            duels.append(duel(lines, "LIBMF", best, task))
            runs += [line | {"task": task} for line in lines]
            if not heavy:
                best, lines = at_their_best(
                    list(climb("Spark ALS", rival(peer, "spark"), grid(rank=[32], l2=[0.02, 0.035, 0.05]), [10]))
                )
    with tempfile.TemporaryDirectory() as folder, local_cluster(2) as client:
        stored = parts[0].save(f"{folder}/train.zarr")
        qmc_dask.fit(stored, solver="variational", max_iter=2, client=client)
        lines += climb(
            "qmc_dask", variational(stored.stored.url, test, client=client), grid(rank=[14, 30]), range(3, 30), best, 3
        )
    report(out, "race-synthetic-runs", runs + [line | {"task": "cluster"} for line in lines])
    report(out, "race-synthetic", [*duels, duel(lines, "Spark ALS", best, "10M ratings, two workers")])


def _from_store(train, test, options):
    warm_up()
    return ours(train, test, **options)


def front(table):
    """The runs that no other is both quicker and better than."""
    runs = table.sort_values("seconds")
    return runs[runs["rmse"] <= runs["rmse"].cummin()]


LARGE = {  # Rows, columns and ratings; and LIBMF's penalties.
    "netflix": ((*SHAPES[10**8], 10**8), [0.015, 0.02, 0.03]),
    "tall": ((6_000_000, 20_000, 30_000_000), [0.05, 0.1, 0.2]),
    "wide": ((3_000_000, 1_500_000, 30_000_000), [0.05, 0.1, 0.2]),
}


@main.command()
@click.argument("shape", type=click.Choice(LARGE))
@click.option("--heavy-tails", is_flag=True)
@click.option("--to-best", is_flag=True, help="Also race to its best error in twenty epochs, with our settings tuned.")
@click.option("--keep", type=Path, help="A folder for the stores, which are otherwise removed.")
@peers_option
@out_option
def large(shape, heavy_tails, to_best, keep, peers, out):
    """A fit with no arguments from a store on disk, against ten tuned epochs of LIBMF from memory."""
    (size, penalties), task = LARGE[shape], shape + "-heavy" * heavy_tails
    with tempfile.TemporaryDirectory() as folder, peers_at(peers) as peer:
        paths = f"{keep or folder}/{task}-train.zarr", f"{keep or folder}/{task}-test.zarr"
        parts = generate.ratings(*size, heavy_tails=heavy_tails, seed=1).data.split(0.01, paths=paths, force=True)
        peer.share_split(*(shuffled_arrays(part.to_frame().astype(np.int32)) for part in parts))
        # Its wrapper never frees its copy of the data, so each run has a process of its own.
        libmf, lines = rival(peer.restarting, "libmf"), []
        for l2 in penalties:  # Turn by turn, so that a busy spell of the machine slows both.
            lines += climb("LIBMF", libmf, grid(rank=[30], l2=[l2]), [10])
            lines.append({"who": "qmc_dask", "settings": "default"} | fresh(_from_store, *paths, {}))
        table = pd.DataFrame(lines)
        they, we = (table[table["who"] == who] for who in ("LIBMF", "qmc_dask"))
        result = {"task": task, "peer_s": they["seconds"].median(), "ours_s": we["seconds"].median()}
        result |= {"ratio": result["peer_s"] / result["ours_s"], "peer's rmse": they["rmse"].min()}
        result |= {"rmse": we["rmse"].max(), "peer_mb": they["peak_mb"].max(), "ours_mb": we["peak_mb"].max()}
        results = [result]
        if to_best:
            lines += climb("LIBMF", libmf, grid(rank=[30], l2=penalties[1:]), [20])
            best, rivals = at_their_best([line for line in lines if line["who"] == "LIBMF"])

            def tuned(steps, rank):
                options = {"solver": qmc_dask.Variational(implicit=False), "rank": rank, "max_iter": steps}
                return fresh(_from_store, *paths, options)

            lines += climb("qmc_dask", tuned, grid(rank=[14, 30]), [1, 2, 3], best)
            own = [line for line in lines if line["who"] == "qmc_dask"]
            results.append(duel(rivals + own, "LIBMF", best, f"{task}, to its best"))
    report(out, f"race-{task}-runs", lines)
    report(out, f"race-{task}", results)


if __name__ == "__main__":
    main()
