"""Real schedulers and workers on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from conftest import LONG, dense, identical, python, triples

import qmc_dask
from qmc_dask import FitError, InputError, fit, status, submit
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.parallel.layouts import Layout
from qmc_dask.parallel.remote import ClusterRunner
from qmc_dask.parallel.runners import Runner


def test_a_cluster_gives_the_same_bits_as_threads(client, store, solver):
    """Past the iteration at which the state is saved and read back, for the solver that is the most sensitive."""
    options = {"rank": 2, "solver": solver, "max_iter": 30 if solver.name == "log-barrier" else 3}
    assert identical(fit(store.stored.url, client=client, **options), fit(store, threads=2, **options))


def test_so_does_a_worker_with_several_threads(client, processes, store, monkeypatch, large):
    monkeypatch.setattr("qmc_dask.solvers.planning.LEAST_SLOT", 1000)
    processes.add_worker("--nthreads=3")
    client.wait_for_workers(3, timeout=60)
    options = LONG | {"max_iter": 10}
    assert identical(fit(store, client=client, **options), fit(store, threads=5, **options))


def through_the_scheduler(client):
    """Bytes that it has received since the first call."""

    def count(dask_scheduler):
        from distributed.comm import tcp

        if not hasattr(dask_scheduler, "received"):
            dask_scheduler.received, decode = [], tcp.from_frames

            def counting(frames, **options):
                dask_scheduler.received.extend(map(len, frames))
                return decode(frames, **options)

            tcp.from_frames = counting
        return sum(dask_scheduler.received)

    return client.run_on_scheduler(count)


@pytest.mark.parametrize("solver", ["variational", "gibbs", "rtrmc"])
def test_no_bulk_passes_through_the_scheduler(client, tmp_path, solver):
    data = qmc_dask.synthetic.ratings(200_000, 40_000, 400_000).data
    before, solver = through_the_scheduler(client), qmc_dask.Gibbs(implicit=False) if solver == "gibbs" else solver
    fit(data, rank=14, solver=solver, max_iter=1, client=client, checkpoint=tmp_path / "c", path=tmp_path / "m")
    changes_of_basis = 16 * 256**2 * 4  # For the tastes. They do not grow with the data.
    assert 0 < through_the_scheduler(client) - before < 0.5 * 200_000 * 64 + changes_of_basis


def test_a_driver_that_reaches_only_the_scheduler(processes, client, store, large):
    options = {"rank": 2, "solver": "rtrmc", "max_iter": 2}
    with distributed.Client(processes.address, direct_to_workers=False, set_as_default=False) as tunnelled:
        assert identical(fit(store, client=tunnelled, **options), fit(store, threads=2, **options))


def test_storage_that_only_the_driver_sees(client, store, large, monkeypatch):
    monkeypatch.setattr("qmc_dask.solvers.problem.MANY", 1000)
    options = LONG | {"client": client, "checkpoint": qmc_dask.Checkpoint("memory://own.checkpoint", final=False)}
    fit(store, **options | {"max_iter": 1})
    model = fit(store, path="memory://own.model", **options | {"max_iter": 2})
    assert identical(model, fit(store, threads=2, **LONG | {"max_iter": 2}))


def test_an_active_client_is_used_only_where_it_pays(client, store, monkeypatch, capsys):
    def is_on_the_cluster(**options):
        fit(store, progress=True, **LONG | {"max_iter": 1} | options)
        return "of the cluster" in capsys.readouterr().err

    assert not is_on_the_cluster()
    assert is_on_the_cluster(client=client)
    monkeypatch.setattr("qmc_dask.parallel.runners._cores", lambda: 1)
    monkeypatch.setattr(qmc_dask.Variational, "round_seconds", lambda *_: 1.0)
    assert is_on_the_cluster()


def test_fit_inside_a_task_on_every_worker(client, store):
    def inside(url, on_cluster):
        where = {"client": distributed.get_client()} if on_cluster else {}
        return qmc_dask.fit(url, solver="variational", rank=2, max_iter=2, **where).row_factors

    for on_cluster, threads in [(False, 1), (True, 2)]:
        tasks = [client.submit(inside, store.stored.url, on_cluster, workers=x, pure=False) for x in client.nthreads()]
        for task in tasks:
            expected = fit(store, threads=threads, **LONG | {"max_iter": 2}).row_factors
            np.testing.assert_array_equal(task.result(timeout=60), expected)


@pytest.mark.parametrize("size", ["small", "large"])
def test_a_model_is_used_on_the_cluster(client, processes, store, parts, cli, request, size):
    if size == "large":
        request.getfixturevalue("large")
    model, there = fit(store, path="m.zarr", **LONG), f"--scheduler={processes.address}"
    parts[1].to_frame().to_csv("test.csv", index=False)
    measure = "evaluate", "m.zarr", "test.csv", "--top=3", f"--seen={store.stored.url}", "--json"
    assert json.loads(cli(*measure, there)) == pytest.approx(json.loads(cli(*measure)))
    assert cli("predict", "m.zarr", "test.csv", "--proba", there) == cli("predict", "m.zarr", "test.csv", "--proba")
    cli("recommend", "m.zarr", store.stored.url, "-o", "top.parquet", there)
    assert len(list(Path("top.parquet").glob("part-*"))) == 2
    pd.testing.assert_frame_equal(pd.read_parquet("top.parquet"), model.recommend())
    folded = model.fold_in((["new", "new"], [1, 2], [5, 1]))
    pd.testing.assert_frame_equal(folded.recommend(["new", 7], client=client), folded.recommend(["new", 7]))


def test_each_part_runs_at_its_home(client):
    runner = ClusterRunner(client)
    layout = Layout.of([[k, k + 1] for k in range(6)], runner.homes())
    places = Blocks.of_spans(runner, layout).map(len).view(lambda _: distributed.get_worker().address).collect()
    assert places == [home.address for home in runner.homes() for _ in range(3)]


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


@pytest.mark.parametrize("prefix", ["", "u"])
def test_ingest_on_the_cluster(client, parts, tmp_path, large, prefix):
    frame = parts[1].to_frame()
    frame["row"] = prefix + frame["row"].astype(str)
    frame.to_csv(tmp_path / "a.csv", index=False)
    for k, source in enumerate([tmp_path / "a.csv", dd.from_pandas(frame, 3).persist()]):
        assert triples(qmc_dask.ingest(source, tmp_path / f"{k}.zarr", client=client)) == triples(frame)


def test_many_rounds_leave_nothing_behind(client, parts):
    tasks = {}

    def watch(line):
        if line["iteration"] % 25 == 20:
            tasks[line["iteration"]] = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    fit(parts[0], client=client, callback=watch, **LONG | {"max_iter": 70})
    assert tasks[70] <= tasks[45] + 10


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


def test_a_failed_job_says_why(client, store, tmp_path):
    submit(store, tmp_path / "m.zarr", job=tmp_path / "job", solver="rtrmc")
    final = status(tmp_path / "job", wait=True, timeout=30)
    assert final["state"] == "failed"
    assert "needs a rank" in final["error"]
    with pytest.raises(InputError, match="credentials"):
        submit("memory://key:secret@bucket/a.csv", tmp_path / "n.zarr", job=tmp_path / "other")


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


def test_a_local_cluster_leaves_dasks_settings_whole():
    """In a process that has not imported `distributed` before."""
    code = "import dask; from qmc_dask.parallel.clusters import local_cluster\n"
    code += "with local_cluster(1): print(dask.config.get('distributed.deploy.lost-worker-timeout'))"
    assert python(code).strip() == "15s"
