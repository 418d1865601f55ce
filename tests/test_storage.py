"""Stores and models are whole and right, or they do not open."""

import gc
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import zarr
from conftest import triples

import qmc_dask
from qmc_dask import Observations, StorageError
from qmc_dask.store import groups


@pytest.fixture
def store(tmp_path, generated):
    generated.data.save(tmp_path / "data.zarr")
    return tmp_path / "data.zarr"


def test_a_flipped_bit_anywhere_never_gives_other_data(store, generated):
    rng, expected = np.random.default_rng(0), triples(generated.data)
    for path in sorted(path for path in store.rglob("*") if path.is_file()):
        sound = path.read_bytes()
        for position in rng.integers(len(sound), size=4):
            path.write_bytes(sound[:position] + bytes([sound[position] ^ 1 << rng.integers(8)]) + sound[position + 1 :])
            try:
                found = triples(Observations.open(store))
            except StorageError:
                continue
            assert path.name == "zarr.json", "only metadata that nothing depends on may change unnoticed"
            assert found == expected
        path.write_bytes(sound)


def test_a_missing_chunk_is_an_error(store):
    next(store.glob("g*/chunk0.observed/c/0")).unlink()
    with pytest.raises(StorageError, match="damaged"):
        qmc_dask.fit(store)


def test_a_damaged_model_does_not_load(tmp_path, generated):
    qmc_dask.fit(generated.data, solver="variational", max_iter=2).save(tmp_path / "m")
    shutil.rmtree(next((tmp_path / "m").glob("g*/factors.rows.means/c")))
    with pytest.raises(StorageError, match="damaged"):
        qmc_dask.load(tmp_path / "m")


def test_a_newer_format_is_refused(store):
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["qmc_dask"]["version"] += 1
    (store / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(StorageError, match="Upgrade"):
        Observations.open(store)


@pytest.mark.parametrize("fresh", [True, False])
def test_a_killed_ingest_leaves_no_store_and_spares_an_older_one(store, generated, fresh):
    target = store.with_name("new.zarr") if fresh else store
    code = "import os, sys, qmc_dask.store.groups as s; s.Draft.publish = lambda *_: os._exit(9); "
    code += "from qmc_dask import ingest; ingest(([1, 2], [1, 1], [1, 2]), sys.argv[1], force=True)"
    assert subprocess.run([sys.executable, "-c", code, target]).returncode == 9
    assert not target.exists() if fresh else triples(Observations.open(target)) == triples(generated.data)
    assert len(qmc_dask.ingest(([1, 2], [1, 1], [1, 2]), target, force=True)) == 2
    assert len(list(target.iterdir())) == 2
    assert not list(store.parent.glob("*.partial"))


def test_nothing_is_replaced_unasked_and_never_what_is_not_ours(store, generated, tmp_path):
    with pytest.raises(StorageError, match="--force"):
        generated.data.save(store)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "thesis.txt").write_text("precious")
    zarr.create_group(tmp_path / "other.zarr")
    model = qmc_dask.fit(generated.data, solver="variational", max_iter=1)
    for path in ("folder", "folder/thesis.txt", "other.zarr", "data.zarr"):
        with pytest.raises(StorageError, match="not be replaced"):
            model.save(tmp_path / path, force=True)
    assert (tmp_path / "folder" / "thesis.txt").read_text() == "precious"
    assert len(Observations.open(store)) == len(generated.data)


def test_a_mistyped_path_creates_nothing(tmp_path):
    with pytest.raises(StorageError, match="does not exist"):
        qmc_dask.fit(tmp_path / "typo.zarr")
    assert not list(tmp_path.iterdir())


def test_of_two_writers_one_wins_whole(tmp_path):
    for force, winner in [(False, 1), (True, 2)]:
        with (
            groups.Draft(tmp_path / "x", "model", force) as first,
            groups.Draft(tmp_path / "x", "model", force) as second,
        ):
            first.write("a", np.array([1]))
            second.write("a", np.array([2]))
            groups.check_writable(tmp_path / "x", "model", force)
            first.publish({})
            with nullcontext() if force else pytest.raises(StorageError, match="exists"):
                second.publish({})
        assert groups.Stored.open(tmp_path / "x").read("a") == winner
        assert (len(list(tmp_path.iterdir())), len(list((tmp_path / "x").iterdir()))) == (1, 2)


@pytest.mark.parametrize("memory_limit", [None, "450kB"])
def test_a_store_replaced_during_a_fit_is_an_error(store, parts, memory_limit):
    with pytest.raises(StorageError, match="replaced"):
        qmc_dask.fit(
            store,
            rank=2,
            solver="variational",
            max_iter=3,
            memory_limit=memory_limit,
            callback=lambda _: parts[0].save(store, force=True),
        )


def test_split_keeps_ids_and_levels_and_loses_nothing(store, generated, tmp_path):
    train, test = Observations.open(store).split(0.2, seed=3, paths=(tmp_path / "a", tmp_path / "b"))
    assert triples(train) | triples(test) == triples(generated.data)
    assert len(train) + len(test) == len(generated.data)
    assert len(test) / len(generated.data) == pytest.approx(0.2, abs=0.02)
    assert (test.shape, test.levels.tolist()) == (generated.data.shape, [1, 2, 3, 4, 5])
    assert triples(generated.data.split(0.2, seed=3)[1]) == triples(test)


def test_large_files_pass_through_a_store_that_is_then_removed(tmp_path, generated, monkeypatch):
    generated.data.to_frame().to_csv(tmp_path / "a.csv", index=False)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("qmc_dask.ingestion.pipeline.LARGE_FILES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    model = qmc_dask.fit(tmp_path / "a.csv", solver="variational", max_iter=2)
    assert len(list(scratch.iterdir())) == 1
    assert len(model.recommend(0, n=3)) == 3
    del model
    gc.collect()
    with pytest.raises(qmc_dask.InputError):
        qmc_dask.fit(tmp_path / "a.csv", levels=[1, 2])
    assert not list(scratch.iterdir())
