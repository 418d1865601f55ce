"""What a release stored opens whole, and resumes. `released/write.py` made the archives, which never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released.write import FINISHED, FITS, JOB, PLACE, STOPPED, contents, fit, results

import qmc_dask
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.store.groups import Stored

BAYESIAN = ("variational", "gibbs")
NEW_IDS = 0.3  # They expect something else than the release did of an unknown id, and of one that has few entries yet.


@pytest.fixture(scope="module", params=["version-1"])
def folder(request, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp(request.param)
    shutil.unpack_archive(Path(__file__).parent / "released" / f"{request.param}.zip", unpacked)
    settings = unpacked / "job/job.json"
    settings.write_text(settings.read_text().replace(PLACE, str(unpacked)))
    return unpacked


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def assert_gives(model, expected, tolerance, for_unknown=None):
    found, for_new = results(model), max(tolerance, NEW_IDS if model.solver in BAYESIAN else 0)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if np.array(values).dtype.kind != "f":
            assert found[name] == values
            continue
        allowed = np.full(np.shape(values), for_new if name == "folded" else tolerance)
        if name in ("predict", "latent", "proba", "latent_std"):
            allowed[-1] = for_unknown or for_new
        np.testing.assert_array_less(abs(np.subtract(found[name], values)), allowed, err_msg=name)


def assert_goes_on(model, expected, stopped):
    """The Bayesian solvers' steps differ from the release's. They go on from the same state to much the same."""
    if model.solver not in BAYESIAN:
        return assert_gives(model, expected, 5e-3)
    found = results(model)
    np.testing.assert_array_equal(found["losses"][:stopped], expected["losses"][:stopped])
    assert found["losses"][stopped] == pytest.approx(expected["losses"][stopped], abs=0.03)
    assert found["losses"][-1] < expected["losses"][-1] + 0.1  # Lanes may still be held open.
    assert np.corrcoef(found["latent"], expected["latent"])[0, 1] > 0.9


def assert_holds_the_same(path, other):
    ours, theirs = Stored.open(path), Stored.open(other)
    assert {name: ours.meta[name] for name in theirs.meta} == theirs.meta
    assert ours.entries == theirs.entries


@pytest.mark.parametrize("name", ["ratings", "answers", "readings", "train", "test"])
def test_stores(folder, expected, name):
    assert contents(qmc_dask.Observations.open(folder / f"{name}.zarr")) == expected["stores"][name]


def test_a_seed_still_gives_the_same_split(folder, expected):
    parts = qmc_dask.Observations.open(folder / "ratings.zarr").split(0.25, seed=0)
    assert [contents(part) for part in parts] == [expected["stores"][name] for name in ("train", "test")]


@pytest.mark.parametrize("name", FITS)
def test_models(folder, expected, name):
    model = qmc_dask.load(folder / f"{name}.model")
    assert_gives(model, expected["models"][name], 1e-4, for_unknown=1e-4)
    assert model.recommend(n=3, seen=folder / f"{FITS[name][0]}.zarr")["row"].nunique() == model.shape[0]


@pytest.mark.parametrize("name", FITS)
def test_a_checkpoint_holds_the_model_of_its_iteration(folder, expected, name, tmp_path):
    checkpoint = qmc_dask.Checkpoint(tmp_path / "new", source=folder / f"{name}.checkpoint")
    assert_gives(fit(folder, name, max_iter=STOPPED, checkpoint=checkpoint), expected["models"][name], 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_a_checkpoint_is_written_back_as_it_was_read(folder, name, tmp_path):
    old, new = folder / f"{name}.checkpoint", tmp_path / "new"
    fit(folder, name, max_iter=STOPPED, checkpoint=qmc_dask.Checkpoint(new, source=old))
    assert_holds_the_same(new, old)


@pytest.mark.parametrize("name", FITS)
def test_a_model_is_written_back_as_it_was_read(folder, name, tmp_path):
    qmc_dask.load(folder / f"{name}.model").save(tmp_path / "new")
    assert_holds_the_same(tmp_path / "new", folder / f"{name}.model")


@pytest.mark.parametrize("name", FITS)
def test_checkpoints(folder, expected, name, tmp_path):
    checkpoint = qmc_dask.Checkpoint(tmp_path / "new", source=folder / f"{name}.checkpoint")
    lines = []
    model = fit(folder, name, max_iter=FINISHED, checkpoint=checkpoint, callback=lines.append)
    assert lines[0]["iteration"] == STOPPED + 1
    assert_goes_on(model, expected["resumed"][name], STOPPED)


def test_a_job(folder, expected):
    status = qmc_dask.status(folder / "job")
    assert (status["state"], status["iteration"]) == ("cancelled", expected["job"]["iteration"])
    with local_cluster(1) as client:
        qmc_dask.submit(folder / "ratings.zarr", folder / "job.model", job=folder / "job", client=client, **JOB)
        assert qmc_dask.status(folder / "job", wait=True, timeout=120)["state"] == "done"
    assert "iteration 1," not in (folder / "job/attempts/0002/log.txt").read_text()
    assert_goes_on(qmc_dask.load(folder / "job.model"), expected["job"]["finished"], expected["job"]["iteration"])
