"""Paths, links and globs; outputs that must not replace inputs; and what is said when storage fails."""

import os
import resource
import stat
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from conftest import QUICK, triples

import qmc_dask
from qmc_dask import Observations, QMCError, StorageError, ingest
from qmc_dask.ingestion import spill
from qmc_dask.jobs import settings
from qmc_dask.store.credentials import redact


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def folder(cli, small_model, ratings):
    """A working folder in which the same things go by several names."""
    Path("p").mkdir()
    ratings.to_csv("p/a.csv", index=False)
    Path("stock.txt").write_text("201\n202\n")
    cli("ingest", "ratings.csv", "d.zarr")
    for link, target in [("cur.zarr", "d.zarr"), ("alias.csv", "ratings.csv"), ("q", "p"), ("dangling.zarr", "gone")]:
        os.symlink(target, link)
    os.link("ratings.csv", "twin.csv")
    subprocess.run([sys.executable, "-m", "zipfile", "-c", "both.zip", "ratings.csv", "stock.txt"], check=True)


@pytest.mark.parametrize(
    "command",
    [
        "split cur.zarr d.zarr t.zarr",
        "split d.zarr t.zarr cur.zarr",
        "split d.zarr d.zarr/inside.zarr t.zarr",
        "split ratings.csv cur.zarr d.zarr",
        "ingest cur.zarr d.zarr",
        "ingest ratings.csv d.zarr cur.zarr",
        "fit d.zarr cur.zarr/m.zarr",
        "fit d.zarr n.zarr --checkpoint n.zarr",
        "fit d.zarr n.zarr --checkpoint n.zarr/c",
        "fit d.zarr c/n.zarr --checkpoint c",
        "fit d.zarr n.zarr --checkpoint cur.zarr",
        "predict m.zarr p -o p/a.csv",
        "predict m.zarr q -o p/a.csv",
        "predict m.zarr p/*.csv -o q/a.csv",
        "predict m.zarr ratings.csv -o alias.csv",
        "predict m.zarr ratings.csv -o twin.csv",
        "predict m.zarr zip://ratings.csv::both.zip -o both.zip",
        "predict m.zarr ratings.csv -o m.zarr/zarr.json",
        "predict m.zarr cur.zarr -o d.zarr/zarr.json",
        "recommend m.zarr ratings.csv --allow stock.txt -o stock.txt",
        "recommend m.zarr ratings.csv --exclude stock.txt -o ./stock.txt",
        "recommend m.zarr ratings.csv --fold-in p -o p/a.csv",
        "similar m.zarr 201 -o m.zarr/zarr.json",
        "report m.zarr -o m.zarr/zarr.json",
        "report m.zarr p -o p/a.csv",
        "complete alias.csv -o ratings.csv",
    ],
)
def test_no_output_replaces_an_input_by_any_name(cli, folder, command):
    before = snapshot()
    assert "different paths" in cli(*command.split(), "--force", fails=True)
    assert snapshot() == before


def test_nor_does_it_from_python(folder):
    data = Observations.open("cur.zarr")
    for write in [
        partial(data.save, "d.zarr"),
        partial(data.split, paths=("d.zarr", "t.zarr")),
        partial(ingest, data, "d.zarr"),
        partial(qmc_dask.submit, "d.zarr", "cur.zarr/m.zarr", job="job"),
    ]:
        with pytest.raises(StorageError, match="an input"):
            write(force=True)


def test_a_model_may_replace_the_one_that_it_started_from(cli, small_model):
    cli("fit", "ratings.csv", "m.zarr", "--init", "m.zarr", "--max-iter", 3, "--force", *QUICK)
    assert len(qmc_dask.load("m.zarr").history) == 3


def test_a_link_to_nothing_is_refused_before_any_work(cli, folder):
    message = cli("fit", "ratings.csv", "dangling.zarr", fails=True)
    assert "link to nothing" in message
    assert "Fitting" not in message


def test_results_may_lie_in_the_folder_that_they_come_from(cli, folder, ratings):
    for _ in range(2):
        cli("ingest", "p", "p/data.zarr", "--force")
        cli("fit", "p/*", "p/model", "--force", "--checkpoint", "p/progress", *QUICK)
        assert triples(Observations.open("p/data.zarr")) == triples(ratings)


def test_output_is_written_through_links_and_keeps_its_mode(cli, small_model):
    expected = cli("predict", "m.zarr", "ratings.csv")
    for name in ("private.csv", "target.csv"):
        Path(name).touch(0o600)
    os.symlink("target.csv", "link.csv")
    for out, real in [("private.csv", "private.csv"), ("link.csv", "target.csv")]:
        cli("predict", "m.zarr", "ratings.csv", "-o", out, "--force")
        assert (Path(real).read_text(), stat.S_IMODE(os.stat(real).st_mode)) == (expected, 0o600)
    assert Path("link.csv").is_symlink()
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("name", ["pipe.csv", "pipe.parquet"])
def test_output_goes_into_a_pipe(cli, small_model, name):
    os.mkfifo(name)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(Path(name).read_bytes)
        cli("predict", "m.zarr", "ratings.csv", "-o", name, "--force")
    cli("predict", "m.zarr", "ratings.csv", "-o", f"plain-{name}")
    assert received.result() == Path(f"plain-{name}").read_bytes()
    assert Path(name).is_fifo()
    assert "pipe" in cli("info", name, fails=True)


def test_the_new_generation_is_on_disk_before_the_old_one_goes(tmp_path, ratings, monkeypatch):
    path = tmp_path / "d.zarr"
    old, flushed, fsync = Path(ingest(ratings, path).stored.folder), [], os.fsync

    def note(descriptor):
        assert old.exists()
        flushed.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    ingest(ratings[:30], path, force=True)
    assert not old.exists()
    assert {entry.stat().st_ino for entry in path.rglob("*")} <= set(flushed)
    assert flushed[-2:] == [(path / "zarr.json").stat().st_ino, path.stat().st_ino]


@pytest.mark.parametrize("name", ["a::b", "a[1]", "a*?", "a b#c%20", "é", "a:b@c"])
def test_any_character_may_be_in_a_path(cli, ratings, name, monkeypatch):
    Path(name).mkdir()
    monkeypatch.chdir(name)
    monkeypatch.setattr("qmc_dask.ingestion.pipeline.HELD", 0)
    Path(f"{name}.csv").write_text(ratings.to_csv(index=False))
    assert triples(ingest("*.csv", f"{name}.zarr")) == triples(Observations.open(f"{name}.zarr")) == triples(ratings)
    cli("fit", f"{name}.csv", f"{name}.model", *QUICK)
    cli("predict", f"{name}.model", f"{name}.zarr", "-o", f"{name}.tsv")
    assert sorted(os.listdir()) == [f"{name}.{suffix}" for suffix in ("csv", "model", "tsv", "zarr")]
    assert os.listdir("..") == [name]


def test_a_url_with_two_colons_is_refused(ratings):
    with pytest.raises(StorageError, match="'::'"):
        ingest(ratings, "memory://a::b.zarr")


@pytest.mark.parametrize("content", [b"", bytes(8), np.array([0, 1, 7], np.uint32).tobytes()])
def test_kernels_are_not_given_indices_that_changed_on_disk(tmp_path, content):
    waiting = spill.put_aside(np.arange(3, dtype=np.uint32), str(tmp_path / "codes"))
    Path(waiting.url).write_bytes(content)
    with pytest.raises(StorageError, match="changed or removed"):
        spill.fetch(waiting)


def test_globs_and_folders_follow_links(cli, ratings):
    names = ["in/a/1.csv", "elsewhere/2.csv", "in/c/3.csv"]
    for k, name in enumerate(names):
        Path(name).parent.mkdir(parents=True)
        ratings[k::3].to_csv(name, index=False)
    os.symlink("../elsewhere", "in/b")
    os.symlink("..", "in/a/loop")
    Path("in/c/_metadata").write_text("not data")
    for source in ("in/*/*.csv", "in", "in/*", "in/**/*.csv", "in/?/[!l]*"):
        data = ingest(source)
        assert (triples(data), data.duplicates) == (triples(ratings), 0)
    os.symlink("gone.csv", "in/c/4.csv")
    assert "4.csv is a link to nothing" in cli("info", "in/*/*.csv", fails=True)


def test_what_a_folder_leaves_out(cli, ratings):
    Path("in/2024").mkdir(parents=True)
    ratings[:20].to_csv("in/a.csv", index=False)
    ratings[20:40].to_csv("in/_old.csv", index=False)
    ratings[40:].to_csv("in/2024/b.csv", index=False)
    ingest(ratings, "in/all.zarr")
    assert (len(ingest("in")), len(ingest("in/**/*.csv"))) == (40, 60)
    with pytest.warns(UserWarning, match="also matches all.zarr"):
        assert len(ingest("in/[a2]*")) == 40


def test_partitions_may_share_a_file(cli, ratings):
    ratings.query("item == 201").to_parquet("set", partition_cols=["item"])
    os.symlink("item=201", "set/item=202")
    assert len(ingest("set", as_is=True)) == 2 * (ratings["item"] == 201).sum()


def test_a_job_takes_a_glob_with_a_question_mark(ratings):
    ratings.to_csv("memory://parts/part-1.csv", index=False)
    assert settings.describe("memory://parts/part-?.csv", "m.zarr", {})["data"] == ["memory://parts/part-?.csv"]


def run(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "qmc_dask", *arguments], stderr=subprocess.PIPE, text=True, **options)


def test_standard_output_by_name_is_added_to(cli, small_model):
    Path("log").write_text("kept\n")
    with open("log", "a") as log:
        run("similar", "m.zarr", "201", "-o", "/dev/stdout", stdout=log, check=True)
    assert Path("log").read_text() == "kept\n" + cli("similar", "m.zarr", 201)


def test_a_full_disk_is_one_line_that_names_the_output(cli, small_model):
    assert cli("predict", "m.zarr", "ratings.csv", "-o", "/dev/full", fails=True) == (
        "Error: /dev/full cannot be written: No space left on device\n"
    )
    before = snapshot()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (400, 400))
    for command in (["ingest", "ratings.csv", "d.zarr"], ["fit", "ratings.csv", "m.zarr", "--force", *QUICK]):
        (line,) = run(*command, "--no-progress", preexec_fn=limit).stderr.splitlines()
        assert line.startswith(f"Error: {Path(command[2]).absolute()}")
        assert line.endswith("cannot be written: File too large")
    assert snapshot() == before


@pytest.mark.parametrize("flag", ["--tls-ca-file", "--tls-cert", "--tls-key"])
def test_a_missing_tls_file_is_named(cli, small_model, flag):
    message = cli("fit", "ratings.csv", "n.zarr", "--scheduler", "tls://127.0.0.1:1", flag, "absent.pem", fails=True)
    assert message == "Error: absent.pem cannot be read: No such file or directory\n"


def test_an_unknown_scheme_is_named(cli):
    assert "s4://bucket/a.csv cannot be reached" in cli("info", "s4://bucket/a.csv", fails=True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:secret@bucket/a?token=t", "s3://bucket/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("ftp://ann@example.org:p@s/s?w#rd@host/a.csv", "ftp://host/a.csv"),
        ("http://127.0.0.1:80/a.csv?user=me@corp.example&token=t", "http://127.0.0.1:80/a.csv"),
        ("https://ann:pass?word@host/a.csv?token=t", "https://…"),
        ("https://host.example:8443/repo@v1/a.csv", "https://host.example:8443/repo@v1/a.csv"),
        ("https://ann:pass word@host/a.csv", "https://host/a.csv"),
        ("abfs://container/a.csv?signature", "abfs://container/a.csv"),
        ("https://token@host/a.csv?signature", "https://host/a.csv"),
        ("zip://a.csv::https://ann:a/b@host/a.zip", "zip://a.csv::https://host/a.zip"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv"),
        ("s3://bucket/day=1/a@2.csv", "s3://bucket/day=1/a@2.csv"),
    ],
)
def test_credentials_are_redacted(url, shown):
    assert redact(f"at {url} now") == f"at {shown} now"


def test_credentials_are_never_printed_or_stored(cli, ratings, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    ratings.to_csv("a.csv.gz", index=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        place = f"ann:hunter%2F2@127.0.0.1:{server.server_port}"
        said = cli("ingest", f"http://{place}/a.csv.gz?key=hunter3", "d.zarr")
        said += cli("info", f"http://{place}/absent.csv?key=hunter3", fails=True)
        server.shutdown()
    assert triples(Observations.open("d.zarr")) == triples(ratings)
    for url in ("memory://ann:hunter/2@b/absent.csv", "memory://ann:hunter/2@b/*.csv", "s4://ann:hunter/2@b/a.zarr"):
        with pytest.raises(QMCError) as error:
            ingest(url)
        said += "".join(traceback.format_exception(error.value))
    assert "hunter" not in said
    assert not any(b"hunter" in content for content in snapshot().values())
