"""Real schedulers and workers on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import psutil
import pytest
from conftest import SOLVERS, dense, identical, triples

import qmc_dask
from benchmarks.processes import Processes, wait_until
from qmc_dask import FitError, InputError, fit, status, submit
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.clusters import connect, local_cluster
from qmc_dask.parallel.layouts import Layout
from qmc_dask.parallel.remote import ClusterRunner
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import groups

LONG = {"solver": "variational", "rank": 2, "max_iter": 40, "tol": 0.0}


@pytest.fixture(scope="module")
def store(tmp_path_factory, parts):
    return parts[0].save(tmp_path_factory.mktemp("data") / "data.zarr")


@pytest.fixture(scope="module")
def direct(store):
    return fit(store, threads=2, **LONG)


@pytest.fixture(scope="module")
def processes(tmp_path_factory, direct):
    with Processes(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def client(processes):
    """Of a cluster with exactly two workers, whatever the test before did to it."""
    processes.kill(*processes.workers[2:])
    while len(processes.workers) < 2:
        processes.add_worker()
    with connect(processes.address) as connected, connected.as_current():
        wait_until(
            lambda: set(connected.run(os.getpid, on_error="ignore").values()) == {w.pid for w in processes.workers}
        )
        yield connected


def test_a_cluster_gives_the_same_bits_as_threads(client, store, solver):
    options = {"rank": 2, "solver": solver, "max_iter": 3}
    assert identical(fit(store.stored.url, client=client, **options), fit(store, threads=2, **options))


def test_a_tree_of_many_tasks_adds_in_the_same_order(client):
    def total(runner):
        blocks = Blocks.read(
            runner,
            Layout.of([[k, k + 1] for k in range(70)], runner.homes(), runner.is_cluster),
            lambda k, _: np.random.default_rng(k).random,
        )
        return blocks.map_sum(divmod, 0.1)[1]

    found = [total(runner) for runner in (ClusterRunner(client), Runner(2))]
    assert found[0] == found[1]


def test_ingest_on_the_cluster(client, parts, tmp_path):
    frame = parts[1].to_frame()
    frame.to_csv(tmp_path / "a.csv", index=False)
    for k, source in enumerate([tmp_path / "a.csv", dd.from_pandas(frame, 3).persist()]):
        assert triples(qmc_dask.ingest(source, tmp_path / f"{k}.zarr", client=client)) == triples(parts[1])


def test_many_rounds_leave_nothing_behind(client, parts):
    tasks = {}

    def watch(line):
        if line["iteration"] % 25 == 20:
            tasks[line["iteration"]] = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    fit(parts[0], client=client, callback=watch, **LONG | {"max_iter": 120})
    assert tasks[120] <= tasks[45] + 10


def test_a_worker_killed_in_round_five_and_one_that_joins(client, processes, store, direct):
    def meddle(line):
        if line["iteration"] == 5:
            processes.kill(processes.workers[0])
            processes.add_worker()
        if line["iteration"] == 28:
            client.wait_for_workers(2, timeout=60)
            time.sleep(1.1)
        if line["iteration"] == 35:
            assert all(client.has_what().values()), "the newcomer holds blocks"

    assert identical(fit(store, client=client, callback=meddle, **LONG), direct)


def test_more_workers_bring_more_tasks(client, processes, store, direct, monkeypatch):
    monkeypatch.setattr("qmc_dask.solvers.planning.LEAST_SLOT", 1000)

    def meddle(line):
        if line["iteration"] == 12:
            processes.add_worker()
            client.wait_for_workers(3, timeout=60)
            time.sleep(1.1)
        if line["iteration"] == 20:
            assert sum(map(bool, client.has_what().values())) == 3

    np.testing.assert_allclose(dense(fit(store, client=client, callback=meddle, **LONG)), dense(direct), atol=0.01)


def test_a_worker_without_the_package_is_named(client, processes, store, tmp_path):
    (tmp_path / "qmc_dask.py").write_text("raise ModuleNotFoundError('No module named qmc_dask')")
    processes.add_worker(PYTHONPATH=str(tmp_path), PYTHONSAFEPATH="1")
    client.wait_for_workers(3, timeout=60)
    with pytest.raises(FitError, match=r"worker tcp://127\.0\.0\.1:\d+ cannot import qmc_dask.*Install"):
        fit(store, client=client)


def test_an_unseen_store_and_too_little_memory_are_named(client, parts):
    with pytest.raises(FitError, match=r"worker tcp://127\.0\.0\.1:\d+ cannot see memory://private"):
        fit(qmc_dask.ingest(parts[0], "memory://private.zarr", threads=1), client=client)
    wide = qmc_dask.synthetic.low_rank(3_000_000, 5, 1, p=1e-4).data
    with pytest.raises(FitError, match=r"needs about [\d,]+ MB .* the workers can use [\d,]+ MB"):
        fit(wide, rank=1000, solver="rtrmc", client=client)


def test_a_job_outlives_its_submitter(client, processes, parts, tmp_path, cli):
    parts[0].to_frame().to_csv(tmp_path / "raw.csv", index=False)
    flags = ["--solver=gibbs", "--draws=4", "--rank=2", "--likelihood=logit", "--sigma=0.5"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "qmc_dask",
            "submit",
            "raw.csv",
            "m.zarr",
            "--job=job",
            f"--scheduler={processes.address}",
            *flags,
        ],
        check=True,
    )
    assert json.loads(cli("status", "job", "--wait", "--json"))["state"] == "done"
    cli("fit", "raw.csv", "direct.zarr", "--threads=2", *flags)
    assert identical(qmc_dask.load("m.zarr"), qmc_dask.load("direct.zarr"))
    assert "iteration 5" in Path("job/attempts/0001/log.txt").read_text()
    assert "different options" in cli(
        "submit", "raw.csv", "m.zarr", "--job=job", f"--scheduler={processes.address}", fails=True
    )


def start_job(store, folder, client):
    submit(store, folder / "m.zarr", job=folder / "job", client=client, checkpoint_every=0.3, **LONG)
    return wait_until(lambda: list(folder.glob("job/attempts/*/checkpoint.zarr")) and status(folder / "job"))


@pytest.mark.parametrize("victim", ["other worker", "driver", "all workers", "scheduler"])
def test_a_job_survives_a_kill(client, processes, store, direct, tmp_path, victim, monkeypatch):
    driver = start_job(store, tmp_path, client)["pid"]
    if victim == "scheduler":
        client.close()
        processes.restart(2)
        monkeypatch.setattr("qmc_dask.jobs.folder.LEASE", 1.5)
        wait_until(lambda: status(tmp_path / "job")["state"] == "lost")
        monkeypatch.undo()
        submit(store, tmp_path / "m.zarr", job=tmp_path / "job", scheduler=processes.address, **LONG)
    else:
        processes.kill(
            *(w for w in processes.workers if victim == "all workers" or (w.pid == driver) == (victim == "driver"))
        )
        processes.add_worker()
    final = status(tmp_path / "job", wait=True, timeout=90)
    assert (final["state"], final["attempt"]) == ("done", 1 if victim == "other worker" else 2)
    assert identical(qmc_dask.load(tmp_path / "m.zarr"), direct)
    assert (victim == "other worker") == (
        "iteration 1," in (tmp_path / f"job/attempts/000{final['attempt']}/log.txt").read_text()
    )


def test_cancel_leaves_a_checkpoint_to_resume(client, store, direct, tmp_path):
    start_job(store, tmp_path, client)
    assert submit(store, tmp_path / "m.zarr", job=tmp_path / "job", **LONG)["attempt"] == 1
    qmc_dask.cancel(tmp_path / "job")
    stopped = status(tmp_path / "job", wait=True, timeout=30)
    saved = groups.Stored.open(tmp_path / "job/attempts/0001/checkpoint.zarr")
    assert (stopped["state"], stopped["iteration"]) == ("cancelled", len(saved.meta["history"]))
    assert not (tmp_path / "m.zarr").exists()
    submit(store, tmp_path / "m.zarr", job=tmp_path / "job", **LONG)
    assert status(tmp_path / "job", wait=True, timeout=60)["state"] == "done"
    assert identical(qmc_dask.load(tmp_path / "m.zarr"), direct)


def test_a_failed_job_says_why(client, store, tmp_path):
    submit(store, tmp_path / "m.zarr", job=tmp_path / "job", solver="rtrmc")
    final = status(tmp_path / "job", wait=True, timeout=30)
    assert final["state"] == "failed"
    assert "needs a rank" in final["error"]
    with pytest.raises(InputError, match="credentials"):
        submit("memory://key:secret@bucket/a.csv", tmp_path / "n.zarr", job=tmp_path / "other")


def test_no_workers_is_a_message_and_not_a_hang(client, processes, store):
    with dask.config.set({"qmc-dask.worker-timeout": 0.5}), pytest.raises(FitError, match="no workers"):
        fit(store, solver=SOLVERS["variational"], client=client, callback=lambda _: processes.kill(*processes.workers))


def listening(processes):
    return {link.laddr.ip for process in processes for link in process.net_connections() if link.status == "LISTEN"}


def test_our_local_cluster_listens_on_loopback_only():
    with local_cluster(1) as own:
        assert listening([psutil.Process(), *map(psutil.Process, own.run(os.getpid).values())]) == {"127.0.0.1"}


def test_the_demo(cli):
    ours, baseline = (
        float(line.split("RMSE ")[1][:6]) for line in cli("demo", "--n-observations", 200_000).splitlines()[1:]
    )
    assert ours < baseline
