"""Kill workers, drivers and schedulers at random moments, and check that jobs lose nothing."""

import collections
import random
import tempfile
import time
from pathlib import Path

import click
import numpy as np

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.parallel.clusters import connect
from qmc_dask.store import groups

from .harness import out_option, report
from .processes import Processes, wait_until

OPTIONS = {"solver": "variational", "rank": 6, "max_iter": 20, "tol": 0.0}
MOMENTS = {
    "ingest": "job/attempts/*/data.zarr.*.partial",
    "checkpoint write": "job/attempts/*/checkpoint.zarr*/g*",
    "model write": "model.zarr.*.partial",
}


def is_moment(folder, moment):
    found = list(folder.glob(MOMENTS[moment]))
    # A checkpoint that is being replaced has two generations.
    return (
        any(a.parent == b.parent for a in found for b in found if a != b)
        if moment == "checkpoint write"
        else bool(found)
    )


def check_artefacts(folder):
    """Whatever opens must be whole. Returns how many did."""
    opened = 0
    for path in [*folder.glob("job/attempts/*/*.zarr"), *folder.glob("model.zarr")]:
        try:
            stored = groups.Stored.open(path)
            opened += bool([stored.read(name) for name in stored.entries])
        except qmc_dask.StorageError as error:
            if "damaged" in str(error) and path.exists() and "checkpoint" not in path.name:
                raise
            # A live driver may replace or remove a checkpoint under our eyes. Damage would stay.
            time.sleep(0.5)
            if "damaged" in str(error) and (path / "zarr.json").exists() and groups.Stored.open(path) == stored:
                raise
    return opened


@click.command(help=__doc__)
@out_option
@click.option("--kills", default=50)
@click.option("--seed", default=0)
def main(out, kills, seed):
    rng, counts = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as root, Processes(root) as cluster:
        source = Path(root, "ratings.csv")
        synthetic.ratings(2_000, 500, 100_000).data.to_frame().to_csv(source, index=False)
        expected = qmc_dask.fit(source, threads=2, **OPTIONS)
        while counts["kills"] < kills:
            folder = Path(root, str(counts["jobs"]))
            job, model = folder / "job", folder / "model.zarr"
            while not job.exists() or qmc_dask.status(job)["state"] != "done":
                with connect(cluster.address) as client:
                    client.wait_for_workers(2, timeout=60)
                    qmc_dask.submit(source, model, job=job, client=client, checkpoint_every=0, **OPTIONS)
                started, moment = time.time(), rng.choice(["random", "random", *MOMENTS])
                wait_until(
                    lambda job=job, t=started: (
                        (s := qmc_dask.status(job))["state"] in ("done", "failed")
                        or (s["state"] == "running" and s["updated"] > t - 1)
                    )
                )
                deadline = time.monotonic() + (rng.uniform(0, 4) if moment == "random" else 6)
                while (
                    time.monotonic() < deadline
                    and not (moment in MOMENTS and is_moment(folder, moment))
                    and not model.exists()
                ):
                    time.sleep(0.002)
                if (state := qmc_dask.status(job))["state"] == "failed":
                    raise click.ClickException(state["error"])
                if model.exists() or counts["kills"] == kills:
                    qmc_dask.status(job, wait=True, timeout=60)
                    continue
                counts[
                    f"during {moment}" if moment in MOMENTS and is_moment(folder, moment) else "at other moments"
                ] += 1
                victim = rng.choice(["driver", "driver", "other worker", "all workers", "scheduler"])
                drivers = [worker for worker in cluster.workers if worker.pid == state.get("pid")]
                others = [worker for worker in cluster.workers if worker not in drivers]
                if victim == "scheduler":
                    cluster.restart(2)
                else:
                    cluster.kill(
                        *{"driver": drivers or others[:1], "other worker": others[:1]}.get(victim, cluster.workers)
                    )
                while len(cluster.workers) < 2:
                    cluster.add_worker()
                counts.update(["kills", victim])
                counts["artefacts that opened, all whole"] += check_artefacts(folder)
            found = qmc_dask.load(model)
            same = np.array_equal(found.row_factors, expected.row_factors) and np.array_equal(
                found.column_factors, expected.column_factors
            )
            counts.update(["jobs", "models identical to a direct fit" if same else "MODELS THAT DIFFER"])
    report(out, "soak", [{"count": name, "n": n} for name, n in sorted(counts.items())])


if __name__ == "__main__":
    main()
