"""How a solver scales on this machine: over threads and processes, and with observations and rank."""

import inspect
import os
import tempfile
import time
from contextlib import nullcontext

import click
import distributed
import numpy as np
import pandas as pd

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.parallel import blocks
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.parallel.remote import ClusterRunner

from .harness import figure, fresh, out_option, peak_mb, report

WARM = 2  # Iterations that are not timed.


class Stopwatch:
    """Splits the time of the timed iterations between tasks, transfer, scheduler and driver."""

    def __init__(self, client):
        self.marks, self.waits, self.tasks, self.passes = [], [], [], []
        blocks.Blocks._requests = self._counting(blocks.Blocks._requests)
        if client:
            for name in ("fetch", "ask"):
                setattr(ClusterRunner, name, self._timing(getattr(ClusterRunner, name), self.waits))
        else:
            blocks.in_threads = self._timing(blocks.in_threads, self.waits)
            blocks._one_block = self._timing(blocks._one_block, self.tasks)

    def __call__(self, line):
        self.marks.append(time.time())

    def shares(self, cores, stream):
        """Seconds per iteration. Tasks are averaged over the cores, so waiting for the slowest counts as scheduler.

        On a cluster so do RTRMC's quick rounds, which Dask does not time.
        """
        spans = {"compute": self.tasks, "transfer": [], "waits": self.waits}
        for step in (step for task in stream for step in task["startstops"]):
            spans.setdefault(step["action"], []).append((step["start"], step["stop"]))
        first, last, n = self.marks[WARM - 1], self.marks[-1], len(self.marks) - WARM
        total = {name: sum(b - a for a, b in found if first <= a < last) / n for name, found in spans.items()}
        kernels, transfer, seconds = total["compute"] / cores, total["transfer"] / cores, (last - first) / n
        return {
            "seconds": seconds,
            "per_pass": (last - first) / sum(first <= moment < last for moment in self.passes),
            "kernels": kernels,
            "transfer": transfer,
            "scheduler": total["waits"] - kernels - transfer,
            "driver": seconds - total["waits"],
        }

    def _counting(self, make_requests):
        """A pass is a round whose function takes a block of observations, and not only factors."""

        def takes_a_block(term):
            function = getattr(term, "function", None)
            if inspect.isfunction(function) and "block" in inspect.signature(function).parameters:
                return True
            return any(map(takes_a_block, getattr(term, "arguments", ())[:1]))

        def counting(of, *arguments):
            if takes_a_block(of.term):
                self.passes.append(time.time())
            return make_requests(of, *arguments)

        return counting

    @staticmethod
    def _timing(function, spans):
        def timing(*arguments):
            start, result = time.time(), function(*arguments)
            spans.append((start, time.time()))
            return result

        return timing


def measure(path, solver, rank, mode, cores, iterations):
    """One point, in the fresh process that calls this."""
    solver = qmc_dask.LogBarrier(lam=0.1) if solver == "log-barrier" else solver
    with local_cluster(cores) if mode == "processes" else nullcontext() as client:
        watch, where = Stopwatch(client), {"client": client} if client else {"threads": cores}
        with distributed.get_task_stream(client) if client else nullcontext() as stream:
            qmc_dask.fit(path, solver=solver, rank=rank, max_iter=WARM + iterations, tol=0.0, callback=watch, **where)
        workers_mb = sum(client.run(peak_mb).values()) if client else 0
        return watch.shares(cores, stream.data if client else []) | {"workers_mb": workers_mb}


@click.command(help=__doc__)
@click.option("--solver", "solvers", multiple=True, default=["variational"], show_default=True, help="May be repeated.")
@click.option("--observations", default=10_000_000, show_default=True)
@click.option("--rows", default=70_000, show_default=True)
@click.option("--columns", default=10_000, show_default=True)
@click.option("--rank", default=30, show_default=True)
@click.option("--iterations", default=4, show_default=True, help="That are timed at each point.")
@click.option("--repeats", default=3, show_default=True)
@click.option(
    "--study",
    "studies",
    multiple=True,
    type=click.Choice(["strong", "weak", "observations", "rank"]),
    help="By default, all.",
)
@click.option("--name", default="scaling", show_default=True, help="Of the files written.")
@out_option
def main(solvers, observations, rows, columns, rank, iterations, repeats, studies, name, out):
    most = os.cpu_count()
    places = [
        (mode, cores)
        for mode in ("threads", "processes")
        for cores in sorted({most, *(2**k for k in range(most.bit_length()))})
    ]
    plans = {  # Each point is (observations, rows, rank, mode, cores).
        "strong": [(observations, rows, rank, *place) for place in places],
        "weak": [(observations * cores // most, rows * cores // most, rank, mode, cores) for mode, cores in places],
        "observations": [(observations // share, rows, rank, "threads", most) for share in (10, 1)],
        "rank": [(observations, rows, r, "threads", most) for r in sorted({14, rank, 2 * rank + 2})],
    }
    plans = {study: points for study, points in plans.items() if study in (studies or plans)}
    lines, results = [], {}
    with tempfile.TemporaryDirectory() as folder:
        for solver, study, point in (
            (s, study, point) for s in solvers for study, points in plans.items() for point in points
        ):
            size, height, r, mode, cores = point
            if not os.path.exists(path := f"{folder}/{size}-{height}.zarr"):
                synthetic.ratings(height, columns, size, path=path)
            if (solver, point) not in results:
                results[solver, point] = pd.DataFrame(
                    [fresh(measure, path, solver, r, mode, cores, iterations) for _ in range(repeats)]
                )
            runs = results[solver, point]
            settings = {"solver": solver, "study": study, "observations": size, "rank": r, "mode": mode, "cores": cores}
            lines.append(settings | runs.median().to_dict() | {"spread": np.ptp(runs["seconds"])})
    table = report(out, name, lines)
    with figure(out / f"{name}.png", len(plans), 3.6) as axes:
        for plot, study in zip(axes, plans, strict=True):
            x = study if study in table else "cores"
            for (solver, mode), line in table[table["study"] == study].groupby(["solver", "mode"]):
                plot.errorbar(line[x], line["seconds"], line["spread"] / 2, marker="o", label=f"{solver}, {mode}")
            plot.set(title=study, xlabel=x, ylabel="seconds per iteration", ylim=(0, None), xticks=line[x])
            plot.legend(frameon=False)


if __name__ == "__main__":
    main()
