"""What the benchmarks share: options, timing, fresh processes, the peers' process, and reports."""

import json
import multiprocessing
import platform
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np
import pandas as pd
import psutil

from qmc_dask import synthetic

SHAPES = {10**6: (6_040, 3_706), 10**7: (69_878, 10_677), 10**8: (480_189, 17_770), 10**9: (4_800_000, 17_770)}
SPLITS = ["ml-100k", "ml-1m", "ml-latest-small", "epinions", "insteval", "bfi", "senate109"]

data_option = click.option(
    "--data", type=click.Path(exists=True, path_type=Path), required=True, help="Folder of real data sets."
)
peers_option = click.option(
    "--peers", default=".peers/bin/python", show_default=True, help="Python of the peers' environment."
)
out_option = click.option("--out", type=Path, default="results", show_default=True, help="Folder for tables and plots.")


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def median_time(function, repeats=5):
    """After one call that is not counted."""
    function()
    return statistics.median(timed(function)[0] for _ in range(repeats))


def peak_mb(process="self"):
    """Linux's high-water mark in millions of bytes, which unlike `getrusage` is not inherited from the parent."""
    status = Path(f"/proc/{process}/status")
    if not status.exists():
        return psutil.Process(None if process == "self" else process).memory_info().rss / 1e6
    return (
        sum(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM")) * 1024 / 1e6
    )


def _measured(function, arguments):
    results = function(*arguments)
    return results if "peak_mb" in results else results | {"peak_mb": peak_mb()}


def fresh(function, *arguments):
    """A function's dictionary of results, from a new process, with that process's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, arguments).result()


def netflix_shaped(size, path=None, **options):
    return synthetic.ratings(*SHAPES[size], size, path=path, **options)


def read_split(data, name):
    """A real data set's training and test frames."""
    return [
        pd.read_csv(data / name / f"{part}.csv.gz").set_axis(["row", "column", "value"], axis=1)
        for part in ("train", "test")
    ]


def shuffled_arrays(frame):
    """Rows, columns and values in random order, so that nobody is spared the sorting."""
    order = np.random.default_rng(0).permutation(len(frame))
    return tuple(frame[name].to_numpy()[order] for name in ("row", "column", "value"))


class Peers:
    """The peers' process. They are given indices ready made; our own indexing is always timed."""

    def __init__(self, python, folder):
        self.python, self.folder, self.shared, self.process = python, Path(folder), 0, None

    def stop(self):
        if self.process:
            self.process.communicate()
        self.process = None

    def restarting(self, peer, **options):
        """As a call, in a process that has run nothing else."""
        self.stop()
        return self(peer, **options)

    def share(self, **arrays):
        self.shared += 1
        self.path = self.folder / f"{self.shared}.npz"
        (self.folder / f"{self.shared - 1}.npz").unlink(missing_ok=True)
        np.savez(self.path, **arrays)

    def share_split(self, train, test):
        """Each is (rows, columns, values)."""
        triples, pairs, shape = (np.empty((len(train[0]), 3), np.float32), np.empty((len(test[0]), 2), np.int64), [])
        for side in range(2):
            ids = pd.Index(np.union1d(pd.unique(train[side]), test[side]))
            triples[:, side], pairs[:, side] = ids.get_indexer(train[side]), ids.get_indexer(test[side])
            shape.append(len(ids))
        triples[:, 2] = train[2]
        self.share(triples=triples, test_pairs=pairs, test_values=test[2], shape=shape, mean=train[2].mean())

    def __call__(self, peer, **options):
        if not self.process:
            with open(self.folder / "log", "w") as log:
                command, pipe = [self.python, Path(__file__).with_name("peers.py")], subprocess.PIPE
                self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        print(
            json.dumps({"peer": peer, "data": str(self.path), "options": options}), file=self.process.stdin, flush=True
        )
        if not (answer := self.process.stdout.readline()):
            raise click.ClickException(f"{peer} failed:\n{(self.folder / 'log').read_text()[-2000:]}")
        return json.loads(answer) | {"peak_mb": peak_mb(self.process.pid)}


@contextmanager
def peers_at(python):
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield (peers := Peers(python, folder))
        finally:
            peers.stop()


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    names = (
        [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")] if cpuinfo.exists() else []
    )
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    versions = ", ".join(f"{name} {version(name)}" for name in ("qmc-dask", "numpy", "numba", "dask", "zarr"))
    memory = psutil.virtual_memory().total / 2**30
    return f"{cpu}, {psutil.cpu_count()} cores, {memory:.0f} GiB; Python {platform.python_version()}, {versions}"


def report(out, name, lines):
    """Print a table, and save it with a note of the machine."""
    table = pd.DataFrame(lines)
    text = f"{name}\n{machine()}\n\n{table.to_string(index=False, float_format='{:.4g}'.format, na_rep='')}\n"
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.txt").write_text(text)
    table.to_csv(out / f"{name}.csv", index=False)
    print(text, flush=True)
    return table


@contextmanager
def figure(path, columns=1, width=5.5):
    from matplotlib.figure import Figure

    canvas = Figure((width * columns, 3.8), layout="constrained")
    axes = canvas.subplots(1, columns, squeeze=False)[0]
    yield axes
    for plot in axes:
        plot.grid(alpha=0.25)
        plot.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)
