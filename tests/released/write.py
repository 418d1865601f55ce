"""Write what a release stores, from generated data, with the results that the release itself gives.

Run it once for each format version, with that release installed, and never again:

    python tests/released/write.py tests/released/version-1.zip
"""

import json
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

import distributed
import numpy as np

import qmc_dask
from qmc_dask import synthetic

WORDS = ["never", "rarely", "sometimes", "often", "always", "unused"]
PLACE = "{folder}"  # Stands for wherever the archive is unpacked, in a job's settings.
STOPPED, FINISHED = 11, 15  # The iteration of each checkpoint, and the one that it is resumed to.

# For each name: the store, and the arguments of `fit`.
FITS = {
    "variational": ("ratings", {"solver": "variational"}),
    "gibbs": ("ratings", {"solver": qmc_dask.Gibbs(draws=24)}),
    "rtrmc": ("readings", {"solver": "rtrmc"}),
    "projected-gradient": ("ratings", {"solver": "projected-gradient", "likelihood": "logit"}),
    "log-barrier": ("ratings", {"solver": qmc_dask.LogBarrier(lam=0.5)}),
    "words": ("answers", {"solver": "variational"}),
    "gaussian": ("readings", {"solver": "variational"}),
    "validated": ("ratings", {"solver": "variational", "validation": 0.2}),
}
JOB = {"solver": "variational", "rank": 2, "tol": 0.0, "max_iter": 60}


def fit(folder, name, **more):
    store, options = FITS[name]
    return qmc_dask.fit(folder / f"{store}.zarr", rank=2, tol=0.0, threads=1, **options, **more)


def contents(data):
    frame = data.to_frame()
    levels = None if data.levels is None else data.levels.tolist()
    return {"shape": list(data.shape), "levels": levels, "entries": frame.to_dict("list")}


def results(model):
    """What a user can get from a model, for its first ids and an unknown one."""
    rows, columns = [*model.row_ids[:6].tolist(), "stranger"], model.column_ids[:7].tolist()
    values = [0.5, -1.0, 1.5] if model.levels is None else model.levels[[0, 3, 2]].tolist()
    folded = model.fold_in((["newcomer"] * 3, columns[:3], values))
    found = {
        "predict": model.predict(rows, columns),
        "latent": model.latent(rows, columns),
        "folded": folded.latent("newcomer", columns),
        "row_ids": model.row_ids,
        "column_ids": model.column_ids,
        "losses": np.array([line["loss"] for line in model.history]),
    }
    if model.levels is not None:
        found |= {"levels": model.levels, "thresholds": model.thresholds, "proba": model.predict_proba(rows, columns)}
    if model.solver in ("variational", "gibbs"):
        found["latent_std"] = model.latent_std(rows, columns)
    return {name: array.tolist() for name, array in found.items()}


def write_stores(folder):
    ratings = synthetic.quantized(40, 24, 2, p=0.6, seed=1).data.to_frame()
    answers = ratings["column"].map("person {}".format), ratings["row"].map("é{:03}".format)
    readings = synthetic.low_rank(36, 20, 2, p=0.7, noise=0.1, seed=2).data.to_frame()
    weights = np.random.default_rng(3).uniform(0.5, 2, len(readings))
    whole = qmc_dask.ingest(ratings, folder / "ratings.zarr")
    qmc_dask.ingest((*answers, np.array(WORDS)[ratings["value"] - 1]), folder / "answers.zarr", levels=WORDS)
    qmc_dask.ingest((*(readings[name] for name in readings), weights), folder / "readings.zarr")
    whole.split(0.25, seed=0, paths=(folder / "train.zarr", folder / "test.zarr"))
    return {path.stem: contents(qmc_dask.Observations.open(path)) for path in sorted(folder.glob("*.zarr"))}


def write_job(folder):
    """A job that was cancelled part of the way."""
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=1, threads_per_worker=1, **loopback):
        qmc_dask.submit(folder / "ratings.zarr", folder / "job.model", job=folder / "job", checkpoint_every=0, **JOB)
        while not (folder / "job/attempts/0001/checkpoint.zarr").exists():
            time.sleep(0.01)
        qmc_dask.cancel(folder / "job")
        status = qmc_dask.status(folder / "job", wait=True, timeout=60)
    assert status["state"] == "cancelled"
    settings = folder / "job/job.json"
    settings.write_text(settings.read_text().replace(str(folder), PLACE))
    finished = qmc_dask.fit(folder / "ratings.zarr", threads=1, **JOB)
    return {"iteration": status["iteration"], "finished": results(finished)}


def main(archive):
    platform.node = lambda: "example"  # Drafts and attempts record their machine.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = {"stores": write_stores(folder), "models": {}, "resumed": {}}
        for name in FITS:
            fit(folder, name, max_iter=STOPPED, checkpoint=folder / f"{name}.checkpoint").save(folder / f"{name}.model")
            expected["models"][name] = results(qmc_dask.load(folder / f"{name}.model"))
            expected["resumed"][name] = results(fit(folder, name, max_iter=FINISHED))
        expected["job"] = write_job(folder)
        (folder / "expected.json").write_text(json.dumps(expected, indent=1))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", folder)


if __name__ == "__main__":
    main(sys.argv[1])
