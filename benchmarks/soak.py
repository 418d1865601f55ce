"""Kill and evict workers, kill schedulers and stop the storage at random moments. Jobs must lose nothing."""

import collections
import itertools
import math
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import fsspec
import numpy as np

import qmc_dask
from qmc_dask import synthetic
from qmc_dask.parallel.clusters import connect
from qmc_dask.store import groups, locations

from .harness import out_option, report
from .processes import Processes, wait_until
from .storage import ObjectStore

LARGE, SMALL = (40_000, 35_000, 300_000), (1_000, 300, 40_000)  # Of the first, workers save and exchange both sides.
FITS = {
    "variational": (LARGE, {"solver": "variational", "max_iter": 12}),
    "gibbs": (LARGE, {"solver": qmc_dask.Gibbs(draws=8)}),
    "rtrmc": (LARGE, {"solver": "rtrmc", "max_iter": 10}),
    "projected-gradient": (LARGE, {"solver": "projected-gradient", "max_iter": 15}),
    "log-barrier": (SMALL, {"solver": qmc_dask.LogBarrier(lam=0.5), "max_iter": 30}),
}
MOMENTS = {
    "ingest": "job/attempts/*/data.zarr.*.partial",
    "checkpoint write": "job/attempts/*/checkpoint.zarr*/g*",
    "model write": "model.zarr.*.partial",
}
BLOWS = ["driver killed", "other killed", "driver evicted", "other evicted", "all workers killed", "scheduler killed"]
OUTAGE = 10  # Seconds.
HANG = 120  # Seconds without progress after which a job that has been left in peace counts as hung.


def is_moment(folder, moment):
    found = list(Path(folder).glob(MOMENTS[moment])) if moment in MOMENTS else []
    # A checkpoint that is being replaced has two generations.
    return any(a.parent == b.parent for a in found for b in found if a != b) if "checkpoint" in moment else bool(found)


def check_artefacts(folder):
    """Whatever opens must be whole. Returns how many did."""
    opened = 0
    for path in [*Path(folder).glob("job/attempts/*/*.zarr"), *Path(folder).glob("model.zarr")]:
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


def strike(blow, cluster, storage, driver_pid):
    if blow == "storage stopped":
        with storage.outage():
            time.sleep(OUTAGE)
    elif blow == "scheduler killed":
        cluster.restart(2)
    else:
        driver, other = sorted(cluster.workers, key=lambda worker: worker.pid != driver_pid)
        victims = {"driver": [driver], "other": [other], "all": [driver, other]}[blow.split()[0]]
        for victim in victims if "evicted" in blow else ():
            victim.terminate()
            wait_until(lambda victim=victim: victim.poll() is not None, HANG)
        cluster.kill(*victims)
    while len(cluster.workers) < 2:
        cluster.add_worker()


def run_job(source, folder, options, blows, cluster, storage, rng):
    """It is submitted again only after the scheduler has been killed. Gives what happened to it."""
    job, model, events = f"{folder}/job", f"{folder}/model.zarr", []

    def submit():
        with connect(cluster.address) as client:
            client.wait_for_workers(2, timeout=60)
            qmc_dask.submit(source, model, job=job, client=client, checkpoint_every=0, **options)

    def is_at_work(since):
        report = qmc_dask.status(job)
        if report["state"] == "failed":
            raise click.ClickException(f"After {events}: {report['error']}")
        return report["state"] == "done" or (report["state"] == "running" and report["updated"] > since)

    def progress():
        report = qmc_dask.status(job)
        return [report.get(name) for name in ("attempt", "stage", "iteration")]

    def expect(condition):
        try:
            while not condition():
                before = progress()
                wait_until(lambda before=before: condition() or progress() != before, HANG)
        except TimeoutError:
            report = qmc_dask.status(job)
            log = locations.read_bytes(f"{job}/attempts/{report.get('attempt', 1):04}/log.txt") or b""
            text = f"{(cluster.folder / 'cluster.log').read_text()[-8000:]}\n{log.decode()}"
            raise click.ClickException(f"{text}\nIt hung after {events}: {report}") from None

    submit()
    for blow in blows:
        expect(partial(is_at_work, time.time()))
        moment = "random" if locations.is_url(folder) else rng.choice(["random", "random", *MOMENTS])
        deadline = time.monotonic() + (rng.uniform(0, 4) if moment == "random" else 5)
        wait_until(lambda moment=moment, deadline=deadline: time.monotonic() > deadline or is_moment(folder, moment))
        if (state := qmc_dask.status(job))["state"] == "done":
            break
        events += [blow, f"during {moment}" if is_moment(folder, moment) else "at other moments"]
        strike(blow, cluster, storage, state.get("pid"))
        if blow == "scheduler killed":
            submit()
        events += ["artefacts that opened, all whole"] * check_artefacts(folder)
    expect(lambda: is_at_work(since=math.inf))
    return events


@click.command(help=__doc__)
@out_option
@click.option("--rounds", default=2, show_default=True, help="Jobs for each solver. Every other one is on S3.")
@click.option("--seed", default=0)
def main(out, rounds, seed):
    rng, counts = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as root, ObjectStore() as storage:
        os.environ.update(storage.environment)
        fsspec.filesystem("s3").mkdir("soak")
        for shape in (LARGE, SMALL):
            synthetic.ratings(*shape).data.to_frame().to_csv(f"{root}/{shape[0]}.csv", index=False)
        with Processes(root) as cluster:
            for turn, (name, (shape, options)) in itertools.product(range(rounds), FITS.items()):
                source, options = f"{root}/{shape[0]}.csv", options | {"rank": 6, "tol": 0.0}
                folder = f"{root if turn % 2 else 's3://soak'}/{name}-{turn}"
                blows = rng.sample(BLOWS, len(BLOWS))
                if locations.is_url(folder):
                    blows.insert(0, "storage stopped")
                events = run_job(source, folder, options, blows, cluster, storage, rng)
                found, expected = qmc_dask.load(f"{folder}/model.zarr"), qmc_dask.fit(source, threads=2, **options)
                same = all(
                    np.array_equal(getattr(found, x), getattr(expected, x)) for x in ("row_factors", "column_factors")
                )
                counts.update([*events, "jobs", "models identical to a direct fit" if same else f"{name} DIFFERS"])
                click.echo(f"{name}: {', '.join(x for x in events if x in blows)}; same model: {same}", err=True)
    report(out, "soak", [{"count": name, "n": n} for name, n in sorted(counts.items())])


if __name__ == "__main__":
    main()
