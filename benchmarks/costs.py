"""A cost model of the variational solver on clusters: checked with a few workers, and extended to many.

With W workers of T threads, each worker has one task over the observations. It receives the columns' means, variances
and scales, and sends their gradients and curvatures, through a tree that adds eight at a time. Netflix-shaped ratings
have so few columns that one task updates them all.
"""

import itertools
import math
import os
import time

import click
import distributed
import numpy as np
import psutil

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.kernels.vectors import padded
from qmc_dask.parallel.blocks import FAN_IN
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.parallel.layouts import neighbours
from qmc_dask.parallel.lines import Lines
from qmc_dask.solvers.problem import COLUMN_BLOCK

from .harness import SHAPES, median_time, out_option, report

BANDWIDTH = 1.25e9  # Bytes a second of the network that is assumed: 10 Gbit/s.
COLUMNS, RANK = SHAPES[10**8][1], 30
VECTOR = 4 * padded(RANK + 2, np.float32)
DOWN, UP = COLUMNS * (2 * VECTOR + 4), COLUMNS * (VECTOR + 4)  # Bytes that a worker receives, and sends.
CHECKED = [(2, 1), (2, 4), (4, 1), (4, 4), (8, 1), (8, 4), (16, 1), (16, 2)]
SOLVER = {"solver": qmc_dask.Variational(implicit=False, scales=False), "rank": RANK, "tol": 0.0}


def tree(workers):
    """How many results each level adds up, from the workers' own to the few that the columns' task gets."""
    return [workers] if workers <= FAN_IN else [workers, *tree(math.ceil(workers / FAN_IN))]


def relays(workers):
    """The workers that pass the columns on to their neighbours."""
    return 0 if workers <= FAN_IN else len(neighbours(range(workers), math.isqrt(workers)))


def tasks(workers):
    """Three for each worker, both trees, and five for the columns."""
    return 2 * workers + sum(tree(workers)) + relays(workers) + 5


def measure(data, workers, threads):
    """Iterations on so little data that nearly all their cost is coordination.

    Workers that outnumber the cores inflate the wall time, but not the processor time of this process, which
    holds the scheduler and the driver. That is the part which more machines cannot share. What it spends on idle
    workers' heartbeats meanwhile is taken off.
    """
    marks = []

    def mark(line):
        ran = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        marks.append((line["seconds"], time.process_time(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent, ran))

    with local_cluster(workers, threads, memory_limit=0) as client:
        qmc_dask.fit(data, max_iter=20, client=client, callback=mark, **SOLVER)
        before = time.process_time()
        time.sleep(2)
        idle = (time.process_time() - before) / 2
    seconds, central, sent, ran = np.median(np.diff(marks[6:], axis=0), axis=0)
    return {
        "workers": workers,
        "threads": threads,
        "seconds": seconds,
        "scheduler and driver": central - idle * seconds,
        "tasks": ran,
        "model's tasks": tasks(workers),
        "MB": sent / 1e6,
        "model's MB": (workers - 1) * (DOWN + UP) / 1e6,
    }


def steadiness(data):
    """Memory, round time and the scheduler's tasks should not grow with the number of rounds."""
    lines, times = [], []

    def mark(line):
        times.append(line["seconds"])
        if line["iteration"] in (99, 499):
            processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
            lines.append(
                {
                    "round": line["iteration"],
                    "seconds": np.median(np.diff(times[-50:])),
                    "MB in all": sum(process.memory_info().rss for process in processes) / 1e6,
                    "tasks": client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)),
                }
            )

    with local_cluster(2) as client:
        qmc_dask.fit(data, solver="variational", rank=6, max_iter=500, tol=0.0, client=client, callback=mark)
    return lines


def critical_path(data):
    """Seconds of a nearly empty iteration on two workers: the columns' update, and all that is no task or transfer."""
    marks = []
    with local_cluster(2) as client, distributed.get_task_stream(client):
        qmc_dask.fit(data, max_iter=24, client=client, callback=lambda line: marks.append(time.time()), **SOLVER)
        steps = [(task["key"], step) for task in client.get_task_stream() for step in task["startstops"]]

    def typical(name, action):
        return np.median([x["stop"] - x["start"] for key, x in steps if key.startswith(name) and x["action"] == action])

    columns = typical("improve_columns", "compute")
    modelled = typical("improve_rows", "compute") + columns + typical("improve", "transfer") * 2
    return columns, np.median(np.diff(marks)) - modelled


def iteration(data):
    """Seconds on one thread."""
    history = qmc_dask.fit(data, max_iter=8, threads=1, **SOLVER).history
    return np.median(np.diff([line["seconds"] for line in history]))


@click.command(help=__doc__)
@out_option
def main(out):
    report(out, "costs-steadiness", steadiness(synthetic.ratings(600, 300, 20_000).data))
    small = synthetic.ratings(COLUMNS + 1, COLUMNS, 170_000).data
    table = report(out, "costs-measured", [measure(small, *shape) for shape in CHECKED])
    per_task, _ = np.polyfit(table["tasks"], table["scheduler and driver"], 1)
    per_rating = iteration(sample := synthetic.ratings(96_000, COLUMNS, 2 * 10**7).data) / len(sample)
    columns, waiting = critical_path(small)
    terms = Lines(range(COLUMNS), np.ones((COLUMNS, UP // COLUMNS // 4), np.float32))
    adding, lines = median_time(lambda: terms + terms), []
    for size, (workers, threads) in itertools.product(
        (10**8, 10**9, 10**10), [(2, 1), (4, 16), (16, 32), (32, 16), (128, 4)]
    ):
        # Copies of the columns leave one worker in turn. Each level of the tree fetches up to seven results.
        sent = relays(workers) + workers / relays(workers) - 2 if relays(workers) else workers - 1
        fetched = sum(min(level, FAN_IN) - 1 for level in tree(workers))
        parts = {
            "kernels": per_rating * size / (workers * threads),
            "network": (sent * DOWN + fetched * UP) / BANDWIDTH,
            "adding": adding * (threads - 1 + fetched),
            "scheduler": per_task * tasks(workers),
            "columns": columns / min(threads, math.ceil(2 * COLUMNS / COLUMN_BLOCK)),
            "latency": waiting - per_task * tasks(2),
        }
        seconds = sum(parts.values())
        shape = {"ratings": size, "workers": workers, "threads": threads}
        lines.append(shape | parts | {"predicted seconds": seconds, "efficiency": parts["kernels"] / seconds})
    report(out, "costs-predicted", lines)


if __name__ == "__main__":
    main()
