"""A cluster from our own script, with TLS, and stores on a real S3 server, all on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
import yaml
from conftest import identical

import qmc_dask
from benchmarks.processes import wait_until
from benchmarks.storage import SECRET, ObjectStore
from qmc_dask.jobs.folder import Folder
from qmc_dask.parallel.clusters import connect


@pytest.fixture(scope="module")
def server():
    with ObjectStore() as started:
        yield started


@pytest.fixture(scope="module")
def bucket(server):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"


@pytest.fixture(scope="module")
def flags(bucket, tmp_path_factory):
    """The "other host" is this one, reached by a shell in place of ssh."""
    folder, script = tmp_path_factory.mktemp("cluster"), Path(__file__).parents[1] / "cluster" / "cluster.sh"
    (folder / "remote").write_text('#!/bin/sh\nSSH_CLIENT="127.0.0.1 50000 22" exec bash -c "$2"\n')
    (folder / "remote").chmod(0o700)
    settings = {"PORT": "0", "WORKERS": "2", "REMOTE": str(folder / "remote")}
    environment = os.environ | settings | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.run(
        [script, "start", folder, "here"], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    try:
        given = printed.split()[2:]
        with connect(None, *given[1::2]) as client:
            client.wait_for_workers(2, timeout=90)
        yield given
    finally:
        subprocess.run([script, "stop", folder], env=environment, check=True)


def test_ingest_fit_submit_and_predict_on_s3_over_tls(bucket, flags, parts, cli, monkeypatch):
    monkeypatch.setattr("qmc_dask.ingestion.text.PIECE_BYTES", 30_000)  # So that workers read ranges of the file.
    quick = "--solver=variational", "--rank=2", "--max-iter=4"
    parts[0].to_frame().to_csv(f"{bucket}/ratings.csv", index=False)
    cli("ingest", f"{bucket}/ratings.csv", f"{bucket}/data.zarr", *flags)
    cli("fit", f"{bucket}/data.zarr", f"{bucket}/direct.zarr", *quick, *flags)
    cli(
        "submit",
        f"{bucket}/data.zarr",
        f"{bucket}/model.zarr",
        f"--job={bucket}/job",
        "--checkpoint-every=0.5",
        *quick,
        *flags,
    )
    assert json.loads(cli("status", f"{bucket}/job", "--wait", "--json"))["state"] == "done"
    local = qmc_dask.fit(parts[0], solver="variational", rank=2, max_iter=4, threads=2)
    assert all(identical(qmc_dask.load(f"{bucket}/{name}.zarr"), local) for name in ("direct", "model"))
    cli("predict", f"{bucket}/model.zarr", f"{bucket}/ratings.csv", "-o", f"{bucket}/out.csv")
    cli("predict", f"{bucket}/model.zarr", f"{bucket}/ratings.csv", "-o", f"{bucket}/out.parquet", *flags)
    s3 = fsspec.filesystem("s3")
    s3.invalidate_cache()
    assert s3.cat(f"{bucket}/out.csv").count(b"\n") == len(parts[0]) + 1
    assert len(pq.read_table("bucket/out.parquet", filesystem=s3)) == len(parts[0])
    assert not any(SECRET.encode() in content for content in s3.cat(s3.find(bucket)).values())


def test_each_attempt_on_s3_gets_its_own_folder(bucket, monkeypatch):
    monkeypatch.setattr(Folder, "attempts", lambda self: [])  # As if both drivers had looked at the same moment.
    assert [Folder(f"{bucket}/race").claim() for _ in range(2)] == ["attempts/0001", "attempts/0002"]


@pytest.mark.parametrize(("status", "code"), [(409, "ConditionalRequestConflict"), (412, "PreconditionFailed")])
def test_a_claim_that_the_server_turns_down_is_a_lost_race(bucket, monkeypatch, status, code):
    class Refusing(BaseHTTPRequestHandler):
        def do_PUT(self):
            body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Refusing) as refusing:
        threading.Thread(target=refusing.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{refusing.server_port}")
        monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
        assert Folder(f"{bucket}/race").create("claim.json", {}) is False
        refusing.shutdown()


def test_a_job_outlasts_an_outage(server, bucket, flags, parts, cli):
    options, job = {"solver": "variational", "rank": 2, "max_iter": 12, "tol": 0.0}, f"{bucket}/outage"
    data = parts[0].save(f"{bucket}/outage.zarr")
    with connect(None, *flags[1::2]) as client:
        qmc_dask.submit(data, f"{bucket}/outage.model", job=job, client=client, **options)
    wait_until(lambda: qmc_dask.status(job).get("stage") == "fitting")
    with server.outage():
        time.sleep(5)
    assert qmc_dask.status(job, wait=True, timeout=90)["state"] == "done"
    assert b"cannot be" in fsspec.filesystem("s3").cat(f"{job}/attempts/0001/log.txt")
    assert identical(qmc_dask.load(f"{bucket}/outage.model"), qmc_dask.fit(parts[0], threads=2, **options))


def test_the_recipes_give_their_tools_what_they_look_for():
    recipes = Path(__file__).parents[1] / "cluster"
    scheduler = yaml.safe_load((recipes / "kubernetes.yaml").read_text())["spec"]["scheduler"]
    (container,) = scheduler["spec"]["containers"]
    served = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert {port["name"]: served[port["targetPort"]] for port in scheduler["service"]["ports"]} == {
        "tcp-comm": 8786,
        "http-dashboard": 8787,
    }
    assert "--dashboard-address=:8787" in container["args"]
    assert f"docker push {container['image']}" in (recipes / "kubernetes.yaml").read_text()
    assert "--host=" not in (recipes / "slurm.py").read_text(), "that would give every node one address"


def test_a_client_with_no_certificate_is_refused(flags, parts, cli, monkeypatch):
    monkeypatch.setattr("qmc_dask.parallel.clusters.CONNECT_SECONDS", 1)
    parts[0].save("data.zarr")
    for given in (flags[:2], flags[:4]):
        assert "Cannot connect" in cli("fit", "data.zarr", "m.zarr", *given, fails=True)


@pytest.mark.parametrize(
    "command",
    ["recommend m.zarr ratings.csv -o {}/top.csv", "fit ratings.csv {}/m.zarr", "ingest ratings.csv {}/d.zarr"],
)
def test_a_mistyped_bucket_is_not_made(bucket, cli, small_model, command):
    (line,) = cli(*command.format("s3://mistyped").split(), fails=True).splitlines()
    assert line.startswith("Error: s3://mistyped/")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


def test_an_input_on_s3_is_not_replaced(bucket, cli, small_model, ratings):
    ratings.to_csv(f"{bucket}/pairs/part-1.csv", index=False)
    for pairs in ("pairs", "pairs/part-?.csv"):
        out = "s3a://bucket/pairs/part-1.csv"
        assert "also an input" in cli("predict", "m.zarr", f"{bucket}/{pairs}", "-o", out, "--force", fails=True)


def test_missing_credentials_are_one_line_that_names_the_place(bucket, cli, small_model, monkeypatch):
    async def find_none(session):
        return None

    monkeypatch.setattr("aiobotocore.session.AioSession.get_credentials", find_none)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    for command in (
        "info {}/a.csv",
        "info {}/a.zarr",
        "fit ratings.csv {}/n.zarr",
        "similar m.zarr 201 -o {}/a.csv",
        "status {}/job",
    ):
        (line,) = cli(*command.format(bucket).split(), fails=True).splitlines()
        assert line.startswith(f"Error: {bucket}/")
        assert line.endswith("Unable to locate credentials")
