"""What a cluster holds, and what it costs beside threads. Workers are `dask worker` processes, each with a nanny."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import click
import numpy as np
import pandas as pd
import psutil
import pyarrow.dataset

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.parallel import blocks
from qmc_dask.parallel.clusters import connect, local_cluster

from .harness import fresh, netflix_shaped, out_option, peak_mb, report, timed
from .processes import Processes, wait_until

FIT = {"solver": "variational", "rank": 30, "tol": 0.0}
TALL, WIDE, WIDER = (
    (6_000_000, 20_000, 30_000_000),
    (1_000_000, 500_000, 10_000_000),
    (3_000_000, 1_500_000, 30_000_000),
)


@contextmanager
def cluster(folder, workers, limit="4GB"):
    """Give its address, and a call that tells the peak memory of the scheduler and of the workers."""
    with Processes(folder, workers, [f"--memory-limit={limit}"]) as started, connect(started.address) as client:
        client.wait_for_workers(workers, timeout=200)
        processes = client.run(os.getpid)

        def peaks():
            assert client.run(os.getpid) == processes, "a worker was restarted"
            each = [peak_mb(process) for process in processes.values()]
            return {"scheduler_mb": peak_mb(started.scheduler.pid), "worker_mb": max(each), "workers_mb": sum(each)}

        yield started.address, peaks
        client.shutdown()
        wait_until(lambda: not any(map(psutil.pid_exists, processes.values())))


def generated(folder, shape):
    fresh(_generate, shape, path := f"{folder}/data.zarr")
    return path


def _generate(shape, path):
    synthetic.ratings(*shape, path=path, force=True)
    return {}


def iteration_seconds(model, skipped=2):
    return float(np.median(np.diff([line["seconds"] for line in model.history])[skipped - 1 :]))


def _resumed_and_saved(data, address, folder, solver):
    """Ten iterations, by which the pattern features have come in, and two more from the checkpoint."""
    with connect(address) as client:
        options = FIT | {"solver": solver, "client": client, "checkpoint": f"{folder}/checkpoint"}
        qmc_dask.fit(data, max_iter=10 if solver == "variational" else 1, **options)
        model = qmc_dask.fit(data, max_iter=12 if solver == "variational" else 2, **options)
    model.save(f"{folder}/model.zarr")
    return {"prediction": model.predict(0, 0)[0]}


def _iterations(data, address, max_iter):
    """On threads, the serial share is the time outside the calls that spread slots over them."""
    parallel, marks, in_threads = [0.0], [], blocks.in_threads

    def stopwatch(function, items, threads):
        seconds, results = timed(in_threads, function, items, threads)
        parallel[0] += seconds * (len(items) > 1)
        return results

    blocks.in_threads = stopwatch
    options = FIT | {"max_iter": max_iter, "callback": lambda line: marks.append((line["seconds"], parallel[0]))}
    if address:
        with connect(address) as client:
            return {"seconds": iteration_seconds(qmc_dask.fit(data, client=client, **options))}
    model = qmc_dask.fit(data, threads=2, **options)
    seconds, spread = np.diff(marks, axis=0).T
    return {"seconds": iteration_seconds(model), "serial": float(np.median(1 - spread / seconds))}


def _command(*arguments):
    process = subprocess.Popen([sys.executable, "-m", "qmc_dask", *arguments], stdout=subprocess.DEVNULL)
    start, peak = time.perf_counter(), 0.0
    while process.poll() is None:
        peak = max(peak, peak_mb(process.pid))
        time.sleep(0.05)
    assert not process.returncode
    return {"command": arguments[0], "seconds": time.perf_counter() - start, "command_mb": peak}


@click.group(help=__doc__)
def main():
    pass


@main.command()
@out_option
@click.option("--solver", default="variational", show_default=True)
def tall(out, solver):
    """6M × 20,000 through start, checkpoint, resume and save, on four workers and on eight."""
    lines = []
    with tempfile.TemporaryDirectory() as root:
        data = generated(root, TALL)
        for workers in (4, 8):
            with tempfile.TemporaryDirectory() as folder, cluster(folder, workers, "6GB") as (address, peaks):
                seconds, driver = timed(fresh, _resumed_and_saved, data, address, folder, solver)
                lines.append({"workers": workers, "seconds": seconds, "driver_mb": driver["peak_mb"]} | peaks())
    report(out, "capacity-tall", lines)


@main.command()
@out_option
def wide(out):
    """1M × 500,000 on two workers, and 3M × 1.5M on four; each in turn with two threads."""
    lines = []
    for shape, workers, repeats in [(WIDE, 2, 3), (WIDER, 4, 1)]:
        with tempfile.TemporaryDirectory() as folder, cluster(folder, workers, "5GB") as (address, peaks):
            data = generated(folder, shape)
            runs = [[fresh(_iterations, data, where, 15) for where in (None, address)] for _ in range(repeats)]
            threads, driver = (pd.DataFrame(side).median() for side in zip(*runs, strict=True))
            line = {"rows": shape[0], "columns": shape[1], "threads": threads["seconds"], "serial": threads["serial"]}
            line |= {"threads_mb": threads["peak_mb"], "workers": workers, "cluster": driver["seconds"]}
            line |= {"ratio": driver["seconds"] / threads["seconds"], "driver_mb": driver["peak_mb"]} | peaks()
        lines.append(line | {"all_mb": line["driver_mb"] + line["scheduler_mb"] + line["workers_mb"]})
    report(out, "capacity-wide", lines)


@main.command()
@out_option
@click.option("--workers", default=6, show_default=True)
@click.option("--limit", default=1000, show_default=True, help="Each worker's memory, in MB.")
def job(out, workers, limit):
    """A job whose factors are three times a worker's memory; then its errors, and a top 10 for every row."""
    rows = 3 * limit * 10**6 // 256  # A row has 32 means and 32 variances.
    with tempfile.TemporaryDirectory() as folder:
        data = generated(folder, (rows, 2_000, 4 * rows))
        train, test, model, top = (f"{folder}/{name}" for name in ("train.zarr", "test.zarr", "model.zarr", "top/"))
        _command("split", data, train, test)
        with cluster(folder, workers, f"{limit}MB") as (address, peaks):
            there, flags = f"--scheduler={address}", ["--solver=variational", "--rank=30", "--max-iter=12"]
            commands = [
                ["submit", train, model, f"--job={folder}/job", *flags, there],
                ["status", f"{folder}/job", "--wait"],
                ["evaluate", model, test, there],
                ["predict", model, test, "-o", f"{folder}/predicted/", there],
                ["recommend", model, train, "-o", top, there],
            ]
            lines = [_command(*command) | peaks() for command in commands]
        assert pyarrow.dataset.dataset(top).count_rows() == 10 * rows
    report(out, "capacity-job", lines)


@main.command()
@out_option
def rounds(out):
    """Whole fits on two workers and on two threads, in turn: RTRMC on the poster's problem, and 100M ratings."""
    lines = []
    with tempfile.TemporaryDirectory() as folder, local_cluster(2) as client:
        poster = synthetic.low_rank(10_000, 10_000, 10, p=0.005, path=f"{folder}/poster.zarr").data
        ratings = netflix_shaped(10**8, f"{folder}/ratings.zarr").data
        for name, data, options, repeats in [
            ("poster", poster, {"solver": "rtrmc", "rank": 10}, 9),
            ("100M ratings", ratings, {}, 3),
        ]:
            places = {"threads": 2}, {"client": client}
            for where in places:  # So that no process has anything left to load.
                qmc_dask.fit(data, max_iter=2, **options, **where)
            times = [[timed(qmc_dask.fit, data, **options, **where)[0] for where in places] for _ in range(repeats)]
            threads, workers = np.median(times, axis=0)
            lines.append({"problem": name, "threads": threads, "workers": workers, "ratio": workers / threads})
    report(out, "capacity-rounds", lines)


if __name__ == "__main__":
    main()
