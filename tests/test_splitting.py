"""Any chain of splits gives the shares asked for."""

import tracemalloc

import numpy as np
import pytest
from conftest import identical, triples
from hypothesis import given
from hypothesis import strategies as st

from qmc_dask import Observations, StorageError, fit, ingest, synthetic

STEPS = st.tuples(st.sampled_from([0.05, 0.1, 0.2, 0.5, 0.9]), st.integers(0, 1), st.booleans(), st.booleans())


@given(st.lists(STEPS, min_size=2, max_size=5))
def test_any_chain_of_splits(generated, steps):
    data = generated.data
    for share, seed, go_on_with_test, by_way_of_a_frame in steps:
        if len(data) < 40:
            break
        train, test = data.split(share, seed)
        assert len(train) + len(test) == len(data)
        assert min(len(train), len(test)) > 0
        assert abs(len(test) - share * len(data)) <= 3 * (share * (1 - share) * len(data)) ** 0.5
        data = test if go_on_with_test else train
        data = ingest(data.to_frame(), as_is=True) if by_way_of_a_frame else data


def test_a_stored_part_splits_as_one_in_memory_does(generated, tmp_path):
    in_memory = generated.data.split(0.1)[0].split(0.1)
    generated.data.split(0.1, paths=(tmp_path / "train", tmp_path / "test"))
    assert triples(Observations.open(tmp_path / "train").split(0.1)[1]) == triples(in_memory[1])


def test_validation_after_a_split_holds_out_its_share(generated):
    train = generated.data.split(0.1)[0]
    model = fit(train, validation=0.1, solver="variational", max_iter=2)
    assert model.matrix.factors.rows.counts.sum() / len(train) == pytest.approx(0.9, abs=0.01)


def test_a_split_that_fails_replaces_neither_part(generated, tmp_path):
    before = generated.data.split(0.5)[0].save(tmp_path / "train")
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot be written"):
        generated.data.split(paths=(tmp_path / "train", tmp_path / "file/test"), force=True)
    assert Observations.open(tmp_path / "train").fingerprint == before.fingerprint


@pytest.mark.parametrize("streamed", [False, True])
def test_validation_on_a_store_gives_the_model_that_it_gives_in_memory(
    generated, solver, streamed, tmp_path, monkeypatch
):
    options = {"rank": 2, "solver": solver, "max_iter": 3, "validation": 0.2}
    expected = fit(generated.data, **options)
    monkeypatch.setattr(type(solver), "copies", 10**9 if streamed else 1)
    model = fit(generated.data.save(tmp_path / "data.zarr"), **options)
    assert identical(model, expected)
    assert model.history[-1]["validation_rmse"] == expected.history[-1]["validation_rmse"]


def test_validation_on_a_store_still_streams(tmp_path, monkeypatch):
    for name in (
        "synthetic.STORED_CHUNK",
        "data.observations.BLOCK_SIZE",
        "solvers.planning.BLOCK_SIZE",
    ):
        monkeypatch.setattr(f"qmc_dask.{name}", 40_000)
    data = synthetic.low_rank(4000, 500, 2, p=0.9, noise=0.1, path=tmp_path / "data.zarr").data
    options = {"rank": 2, "solver": "variational", "max_iter": 1, "threads": 1, "memory_limit": "15MB"}
    fit(synthetic.low_rank(50, 50, 2).data, validation=0.1, **options)  # So that no import or kernel is counted.
    tracemalloc.start()
    model = fit(data, validation=0.1, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(model.history[0]["validation_rmse"])
    assert peak < 0.6 * 12 * len(data), "an observation takes 12 bytes in memory"
