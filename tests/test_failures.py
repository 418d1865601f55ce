"""Whatever happens to a cluster, a fit goes on to the same model or ends with a message. It never hangs."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import dask
import pytest
from conftest import LONG, QUICK, SOLVERS, identical

import qmc_dask
from benchmarks.processes import wait_until
from qmc_dask import FitError, InputError, fit, status, submit
from qmc_dask.jobs.driver import MOST_DEATHS
from qmc_dask.jobs.folder import Folder
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.parallel.remote import RETRIES, ClusterRunner
from qmc_dask.store import groups


def at_iteration(number, action):
    """A callback that also holds the fit to reporting each iteration once."""
    seen = []

    def callback(line):
        seen.append(line["iteration"])
        assert seen == list(range(1, len(seen) + 1))
        if line["iteration"] == number:
            action()

    return callback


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


def test_no_workers_is_a_message_and_not_a_hang(client, processes, store):
    with dask.config.set({"qmc-dask.worker-timeout": 0.5}), pytest.raises(FitError, match="no workers"):
        fit(store, solver=SOLVERS["variational"], client=client, callback=lambda _: processes.kill(*processes.workers))


@pytest.mark.parametrize("victims", [2, 1], ids=["all workers", "one with data that it was handed"])
def test_what_dask_cannot_replay_is_done_again(client, processes, parts, large, monkeypatch, capsys, victims):
    monkeypatch.setattr("qmc_dask.parallel.remote.BULK", 20_000 if victims == 1 else 10**6)

    def replace_workers():
        processes.kill(*processes.workers[:victims])
        for _ in range(victims):
            processes.add_worker()

    options = LONG | {"max_iter": 12, "validation": parts[1]}
    monkeypatch.setattr("qmc_dask.solvers.anchors.LINEAGE", 9)
    model = fit(parts[0], client=client, callback=at_iteration(10, replace_workers), **options)
    assert identical(model, fit(parts[0], threads=2, **options))
    assert "Doing the lost work again" in capsys.readouterr().err


def test_rtrmc_outlives_a_long_lived_task(client, processes, store):
    options = {"solver": "rtrmc", "rank": 2}
    kill = partial(processes.kill, processes.workers[0])
    assert identical(
        fit(store, client=client, callback=at_iteration(2, kill), **options), fit(store, threads=2, **options)
    )


def test_an_adaptive_cluster_grows_from_nothing_and_its_only_worker_is_restarted(store):
    with local_cluster(1) as own:
        own.cluster.scale(0)
        wait_until(lambda: not own.nthreads())
        adaptive = own.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=1000)

        def kill():
            adaptive.stop()
            os.kill(*own.run(os.getpid).values(), signal.SIGKILL)

        options = LONG | {"max_iter": 6}
        assert identical(
            fit(store, client=own, callback=at_iteration(3, kill), **options), fit(store, threads=1, **options)
        )


def test_a_task_that_times_out_is_tried_again_and_then_fails(client, tmp_path):
    def flaky(failures, log):
        with open(log, "a") as file:
            file.write("x")
        if len(log.read_text()) <= failures:
            raise TimeoutError("the share is slow")
        return "read"

    assert list(ClusterRunner(client).each(flaky, [(1, tmp_path / "once")])) == ["read"]
    with pytest.raises(TimeoutError, match="the share is slow"):
        list(ClusterRunner(client).each(flaky, [(100, tmp_path / "always")]))
    assert len((tmp_path / "always").read_text()) == RETRIES + 1


def test_a_stopped_worker_is_named_and_left_behind(client, processes, store, direct, capsys):
    victim = processes.workers[0]
    (address,) = (address for address, pid in client.run(os.getpid).items() if pid == victim.pid)
    try:
        with dask.config.set({"qmc-dask.worker-timeout": 3}):
            stop = partial(victim.send_signal, signal.SIGSTOP)
            assert identical(fit(store, client=client, callback=at_iteration(3, stop), **LONG), direct)
    finally:
        processes.kill(victim)
    assert f"The worker {address} does not answer" in capsys.readouterr().err


def test_a_worker_that_was_left_behind_steals_no_task(client, processes):
    """To the scheduler it looks idle, for minutes."""
    victim = processes.workers[0]
    victim.send_signal(signal.SIGSTOP)
    rescue = threading.Timer(20, victim.kill)
    rescue.start()
    try:
        with dask.config.set({"qmc-dask.worker-timeout": 2}):
            assert len(list(ClusterRunner(client).each(time.sleep, [(0.3,)] * 8))) == 8
        assert victim.poll() is None, "only its death freed the tasks"
    finally:
        rescue.cancel()
        processes.kill(victim)


def test_a_job_names_a_stopped_worker_and_can_be_cancelled(client, processes, store, tmp_path):
    driver = start_job(store, tmp_path, client)["pid"]
    (victim,) = (worker for worker in processes.workers if worker.pid != driver)
    victim.send_signal(signal.SIGSTOP)
    try:
        assert "does not answer" in wait_until(lambda: status(tmp_path / "job").get("waiting"), 30)
        qmc_dask.cancel(tmp_path / "job")
        assert status(tmp_path / "job", wait=True, timeout=5)["state"] == "cancelled"
    finally:
        processes.kill(victim)


def test_evictions_leave_a_job_running_and_are_not_held_against_it(client, processes, store, tmp_path):
    job, options = tmp_path / "job", LONG | {"max_iter": 10**6}

    def has_gained(attempt):
        report = status(job)
        assert report["state"] in ("queued", "running"), report
        return report.get("attempt") == attempt and "iteration" in report and report

    submit(store, tmp_path / "m.zarr", job=job, client=client, **options)
    for attempt, how in enumerate([signal.SIGTERM, signal.SIGKILL], 1):
        pid = wait_until(partial(has_gained, attempt))["pid"]
        (driver,) = (worker for worker in processes.workers if worker.pid == pid)
        driver.send_signal(how)
        processes.add_worker()
        wait_until(partial(has_gained, attempt + 1))
        processes.kill(driver)
    assert (job / "attempts/0001/log.txt").read_text().endswith("evicted\n")
    deaths = client.run_on_scheduler(
        lambda dask_scheduler: [x.suspicious for x in dask_scheduler.tasks.values() if "job" in x.key]
    )
    qmc_dask.cancel(job)
    assert (deaths, status(job, wait=True, timeout=30)["state"]) == ([0], "cancelled")


@pytest.mark.parametrize(("stage", "state"), [("fitting", "failed"), ("evicted", "done")])
def test_only_deaths_without_progress_end_a_job(client, store, tmp_path, monkeypatch, stage, state):
    write = Folder.write

    def after_earlier_attempts(folder, name, content):
        for number in range(1, MOST_DEATHS + 1):
            report = {"state": "running", "stage": stage, "key": content["key"], "updated": time.time()}
            write(folder, f"attempts/{number:04}/status.json", report)
        write(folder, name, content)

    monkeypatch.setattr(Folder, "write", after_earlier_attempts)
    submit(store, tmp_path / "m", job=tmp_path / "job", solver="variational", max_iter=1)
    final = status(tmp_path / "job", wait=True, timeout=30)
    assert final["state"] == state
    assert state == "done" or "died 6 times" in final["error"]


def test_a_job_of_a_replaced_store_is_refused(client, parts, tmp_path):
    again = partial(
        submit, tmp_path / "data", tmp_path / "m", job=tmp_path / "job", force=True, solver="variational", max_iter=1
    )
    parts[0].save(tmp_path / "data")
    again()
    assert status(tmp_path / "job", wait=True, timeout=60)["state"] == "done"
    parts[0].save(tmp_path / "data", force=True)
    assert again()["state"] == "done"
    parts[1].save(tmp_path / "data", force=True)
    with pytest.raises(InputError, match="different contents"):
        again()


@pytest.mark.parametrize("loss", ["scheduler", "workers, and then SIGTERM"])
def test_a_direct_fit_ends_with_one_message_and_a_checkpoint(client, processes, store, tmp_path, loss):
    flags = *QUICK, "--tol=0", "--max-iter=100000", f"--scheduler={processes.address}", "--no-progress"
    command = [sys.executable, "-m", "qmc_dask", "fit", store.stored.url, tmp_path / "m", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
        try:
            wait_until((tmp_path / "m.checkpoint").exists)
            if loss == "scheduler":
                client.close()
                processes.restart(2)
            else:
                processes.kill(*processes.workers)
                running.terminate()
            lines = running.communicate(timeout=20)[1].splitlines()
        finally:
            running.kill()
    assert running.returncode == (1 if loss == "scheduler" else 128 + signal.SIGTERM)
    if loss == "scheduler":
        (line,) = lines
        assert line.startswith("Error: The scheduler tcp://127.0.0.1:") and line.endswith("Run again to resume.")  # noqa: PT018
    assert groups.Stored.open(tmp_path / "m.checkpoint").meta["history"]
