"""Large inputs in bounded memory: ingest of 100M ratings, and a fit of a billion."""

import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.kernels.block import join
from qmc_dask.store import groups

from .harness import SHAPES, fresh, netflix_shaped, out_option, report, timed

PLAIN = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")


def write_csv(block, path, text=False):
    """Shuffled, and with gaps between the users' ids."""
    rows, order = block.rows, np.arange(block.size, dtype=np.uint32)
    np.random.default_rng(0).shuffle(order)
    with open(path, "wb") as file:
        file.write(b"user,item,rating\n")
        for some in np.array_split(order, block.size // 5_000_000 + 1):
            ids = pa.array(rows[some] * 5 + 6), pa.array(block.columns[some])
            if text:
                ids = [pc.binary_join_element_wise(x, y.cast(pa.string()), "") for x, y in zip("ui", ids, strict=True)]
            pyarrow.csv.write_csv(pa.table([*ids, block.levels[some] + 1], list("abc")), file, PLAIN)


def write_netflix(block, path, in_folder=False):
    films = block.transposed(int(block.columns.max()) + 1)
    if in_folder:
        Path(path).mkdir()
    for film in range(films.height):
        with open(f"{path}/mv_{film + 1:07}.txt" if in_folder else path, "ab") as file:
            one = films.cut(film, film + 1)
            file.write(b"%d:\n" % (film + 1))
            pyarrow.csv.write_csv(
                pa.table([one.columns * 5 + 6, one.levels + 1, pa.repeat("2005-03-02", one.size)], list("abc")),
                file,
                PLAIN,
            )


def write_json_lines(block, path):
    write_csv(block, plain := f"{path}.csv")
    with open(path, "w") as file, pd.read_csv(plain, chunksize=5_000_000) as parts:
        for part in parts:
            part.to_json(file, orient="records", lines=True)


WRITERS = {
    "shuffled CSV": write_csv,
    "text ids": partial(write_csv, text=True),
    "Netflix layout": write_netflix,
    "a file for each film": partial(write_netflix, in_folder=True),
    "JSON Lines": write_json_lines,
}


def _write(size, name, path):
    WRITERS[name](join(list(netflix_shaped(size).data.chunks)), path)
    return {}


def _ingest(source):
    qmc_dask.ingest(synthetic.ratings(300, 200, 5000).data.to_frame(), f"{source}.zarr", force=True)
    seconds, data = timed(qmc_dask.ingest, source, f"{source}.zarr", force=True)
    stored = sum(path.stat().st_size for path in Path(f"{source}.zarr").rglob("*") if path.is_file())
    return {"seconds": seconds, "ns per rating": 1e9 * seconds / len(data), "bytes per rating": stored / len(data)}


def _pandas(source):
    return {"seconds": timed(pd.read_csv, source)[0]}


def _fit(path, *flags):
    """Through the command line, so that checkpoints and the saving of the model count too."""
    command = [
        sys.executable,
        "-m",
        "qmc_dask",
        "fit",
        path,
        f"{path}.model",
        "--force",
        "--solver=variational",
        *flags,
    ]
    seconds, _ = timed(subprocess.run, command, check=True, capture_output=True)
    history = groups.Stored.open(f"{path}.model").meta["history"]
    each = np.median(np.diff([line["seconds"] for line in history]))
    return {
        "seconds": seconds,
        "iterations": len(history),
        "ns per rating and pass": 1e9 * each / len(qmc_dask.Observations.open(path)),
        "loss": history[-1]["loss"],
        "peak_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6,
    }


@click.group(help=__doc__)
def main():
    pass


@main.command()
@out_option
@click.option("--size", "sizes", type=click.Choice(SHAPES), multiple=True, default=[10**7, 10**8], show_default=True)
def ingest(out, sizes):
    """A shuffled CSV of each size, and other layouts at 100M. A billion takes 35 GB of disk, and 18 GB to generate."""
    lines = []
    for size in sizes:
        for name in WRITERS if size == 10**8 else ["shuffled CSV"]:
            with tempfile.TemporaryDirectory() as folder:
                fresh(_write, size, name, source := f"{folder}/ratings.txt")
                lines.append({"ratings": size, "input": name} | fresh(_ingest, source))
                if name == "shuffled CSV" and size < 10**9:
                    lines[-1]["times pandas.read_csv"] = lines[-1]["seconds"] / fresh(_pandas, source)["seconds"]
    report(out, "volume-ingest", lines)


def _write_long_ids(size, path):
    """Two ratings for each id, shuffled."""
    rng = np.random.default_rng(0)
    users = pa.array(rng.permutation(2 * size) // 2 * 7919).cast(pa.string())
    users = pc.binary_join_element_wise("https://example.org/people/", pc.utf8_lpad(users, 33, "0"), "")
    table = pa.table([users, rng.integers(10_000, size=2 * size), rng.integers(1, 6, 2 * size)], list("abc"))
    with open(path, "wb") as file:
        file.write(b"user,item,rating\n")
        pyarrow.csv.write_csv(table, file, PLAIN)
    return {}


@main.command()
@out_option
def ids(out):
    """Many text ids of 60 bytes."""
    lines = []
    for size in (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as folder:
            fresh(_write_long_ids, size, source := f"{folder}/ratings.csv")
            lines.append({"ids": size} | fresh(_ingest, source))
    report(out, "volume-ids", lines)


@main.command()
@out_option
def billion(out):
    """Fitted to the end under a limit of 4 GB, beside a tenth of the rows in memory; and a wide matrix at rank 100."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/data.zarr"
        synthetic.ratings(200_000, 100_000, 5_000_000, path=path)
        lines = [{"ratings": "5M in 200,000 × 100,000, rank 100"} | fresh(_fit, path, "--rank=100", "--max-iter=12")]
        for size, name, flags in [(10**8, "100M in memory", []), (10**9, "1,000M streamed", ["--memory-limit=4GB"])]:
            netflix_shaped(size, path, force=True)
            lines.append({"ratings": name} | fresh(_fit, path, "--rank=30", *flags))
    report(out, "volume-billion", lines)


if __name__ == "__main__":
    main()
