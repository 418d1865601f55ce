"""Using a saved Netflix-shaped model, beside the NumPy that one would otherwise write."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.model.ranking import FEW
from qmc_dask.model.results import write_batches
from qmc_dask.parallel.parcels import serial_blas

from .harness import SHAPES, fresh, median_time, out_option, report, timed


def numpy_top(left, right):
    """In tiles, on two threads, and with nothing left out."""

    def tile(start):
        scores = left[start : start + 128] @ right.T
        best = np.argpartition(scores, -10, axis=1)[:, -10:]
        return -np.sort(-np.take_along_axis(scores, best, axis=1))

    with serial_blas(), ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(tile, range(0, len(left), 128))))


def _recommend_all(folder, by):
    model = qmc_dask.load(f"{folder}/model.zarr")
    model.recommend(0, seen=f"{folder}/data.zarr", by=by)
    batches = model.recommend_batches(seen=f"{folder}/data.zarr", by=by)
    return {"ours_s": timed(write_batches, batches, f"{folder}/top.parquet")[0]}


@click.command(help=__doc__)
@out_option
def main(out):
    with tempfile.TemporaryDirectory() as folder:
        data = synthetic.ratings(*SHAPES[10**8], 2 * 10**7, path=f"{folder}/data.zarr").data
        qmc_dask.fit(data, rank=30, solver="variational", max_iter=10, path=f"{folder}/model.zarr")
        everyone = {by: fresh(_recommend_all, folder, by) for by in ("both", "rating")}
        model, seen = qmc_dask.load(f"{folder}/model.zarr"), data.in_memory()
    left, right = np.ascontiguousarray(model.row_factors), np.ascontiguousarray(model.column_factors)
    seconds, expected = timed(numpy_top, left, right[seen.tally.short_counts >= FEW])
    some = model.recommend(np.arange(0, len(left), 100), seen=False, by="rating")
    np.testing.assert_allclose(some["score"], expected[::100].reshape(-1), atol=1e-5)
    lines = [{"task": f"top 10 by {by} for all rows, to Parquet", "numpy_s": seconds} | x for by, x in everyone.items()]

    rng = np.random.default_rng(0)
    rows, columns = rng.integers(len(left), size=10**7), rng.integers(len(right), size=10**7)
    floor = median_time(lambda: np.einsum("ij,ij->i", left[rows], right[columns]), 3)
    lines.append(
        {"task": "predict 10M pairs", "numpy_s": floor, "ours_s": median_time(lambda: model.predict(rows, columns), 3)}
    )
    floor, newcomer = (
        median_time(lambda: np.argsort(right @ left[7]), 200),
        (np.full(20, -1), columns[:20], rng.integers(1, 6, 20)),
    )
    for task, run in {
        "one row's top 10": lambda: model.recommend(7, seen=seen),
        "the same from its own 20 entries": lambda: model.recommend(7, seen=(np.full(20, 7), columns[:20])),
        "fold in one row of 20 ratings": lambda: model.fold_in(newcomer),
    }.items():
        lines.append({"task": task, "numpy_s": floor, "ours_s": median_time(run, 200)})
    report(out, "serving", [line | {"ours / numpy": line["ours_s"] / line["numpy_s"]} for line in lines])


if __name__ == "__main__":
    main()
