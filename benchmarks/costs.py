"""A cost model of the variational solver on clusters: checked with a few workers, and extended to many.

With W single-threaded workers, an iteration is one round. Every worker receives the columns' means,
variances and scales, and sends their gradients and spreads, through a tree that adds eight at a time.
"""

import itertools
import math
import time

import click
import numpy as np
import psutil

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.kernels.vectors import padded
from qmc_dask.parallel.blocks import FAN_IN
from qmc_dask.parallel.clusters import local_cluster

from .harness import SHAPES, out_option, report

BANDWIDTH = 1.25e9  # Bytes a second of the network that is assumed: 10 Gbit/s.
COLUMNS, RANK = 4_000, 30


def message_bytes(columns, rank):
    """What a worker receives, and what it sends."""
    vector = 4 * padded(rank + 2, np.float32)
    return columns * (2 * vector + 4), columns * (vector + 4)


def tasks(workers):
    """Three for each worker, a broadcast if they are many, and the tree."""
    count, level = 3 * workers + (workers > 4), workers
    while level > FAN_IN:
        level = math.ceil(level / FAN_IN)
        count += level
    return count


def measure(data, workers):
    """Iterations on so little data that nearly all their cost is coordination.

    Workers that outnumber the cores inflate the wall time, but not the processor time of this process, which
    holds the scheduler and the driver. That is the part which more machines cannot share.
    """
    marks = []

    def mark(line):
        ran = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        marks.append((line["seconds"], time.process_time(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent, ran))

    with local_cluster(workers, memory_limit=0) as client:
        qmc_dask.fit(data, solver=qmc_dask.Variational(implicit=False), rank=RANK, max_iter=24, tol=0.0, callback=mark)
    seconds, central, sent, ran = np.median(np.diff(marks[6:], axis=0), axis=0)
    down, up = message_bytes(COLUMNS, RANK)
    # Messages between the driver and a worker pass through the scheduler, and so cross the network twice.
    to_driver = workers if workers <= FAN_IN else math.ceil(workers / FAN_IN)
    expected = (workers + 1) * down + (workers + to_driver) * up
    return {
        "workers": workers,
        "seconds": seconds,
        "scheduler and driver": central,
        "tasks": ran,
        "model's tasks": tasks(workers),
        "MB": sent / 1e6,
        "model's MB": expected / 1e6,
    }


def steadiness(data):
    """Memory, round time and the scheduler's tasks should not grow with the number of rounds."""
    lines, times = [], []

    def mark(line):
        times.append(line["seconds"])
        if line["iteration"] in (99, 499):
            memory = psutil.Process().memory_info().rss + sum(
                client.run(lambda: psutil.Process().memory_info().rss).values()
            )
            held = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            lines.append(
                {
                    "round": line["iteration"],
                    "seconds": np.median(np.diff(times[-50:])),
                    "MB in all": memory / 1e6,
                    "tasks": held,
                }
            )

    with local_cluster(2) as client:
        qmc_dask.fit(data, solver="variational", rank=6, max_iter=500, tol=0.0, callback=mark)
    return lines


@click.command(help=__doc__)
@out_option
def main(out):
    small = synthetic.ratings(4_000, COLUMNS, 100_000).data
    report(out, "costs-steadiness", steadiness(synthetic.ratings(600, 300, 20_000).data))
    table = report(out, "costs-measured", [measure(small, workers) for workers in (2, 4, 8, 16)])
    per_task = np.polyfit(table["tasks"], table["scheduler and driver"], 1)[0]
    fixed = table["seconds"][0] - per_task * table["tasks"][0]  # Latency, and the driver's own step.
    sample = synthetic.ratings(48_000, SHAPES[10**8][1], 10**7).data
    history = qmc_dask.fit(sample, solver="variational", rank=RANK, max_iter=6, threads=1).history
    per_rating, lines = np.median(np.diff([line["seconds"] for line in history])) / len(sample), []
    for size, workers in itertools.product((10**8, 10**9), (2, 16, 64, 512)):
        down, up = message_bytes(SHAPES[size][1], RANK)
        # The broadcast doubles its holders at each hop, and each level of the tree receives up to eight results.
        hops = down * (2 + math.log2(workers)) + up * min(workers, FAN_IN) * math.ceil(math.log(workers, FAN_IN))
        parts = {
            "kernels": per_rating * size / workers,
            "network": hops / BANDWIDTH,
            "coordination": fixed + per_task * tasks(workers),
        }
        lines.append({"ratings": size, "workers": workers} | parts | {"predicted seconds": sum(parts.values())})
    report(out, "costs-predicted", lines)


if __name__ == "__main__":
    main()
