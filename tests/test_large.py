"""What is done only for large matrices gives what is done for small ones."""

import gc
import pickle
import shutil
import signal
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK, dense, identical
from fsspec.implementations.local import LocalFileSystem

import qmc_dask
from qmc_dask import StorageError, fit, load, synthetic
from qmc_dask.errors import StorageOutage
from qmc_dask.model import schema
from qmc_dask.model.diagnosis import diagnose
from qmc_dask.store import groups


def chosen_ratings():
    """Weighted, with a pattern that has features, and sparse enough that no block touches every column."""
    rng = np.random.default_rng(0)
    taste = rng.normal(size=(900, 2)) @ rng.normal(size=(2, 400)) / 2
    rows, columns = np.nonzero(rng.random(taste.shape) < 0.012 * np.exp(2 * taste.clip(max=1.5)) * rng.random(400) * 3)
    values = np.digitize(taste[rows, columns] + rng.normal(size=len(rows)), [-0.5, 0.5, 1.5])
    return qmc_dask.ingest((rows, columns, values, rng.uniform(0.5, 2, len(rows))))


def test_columns_in_blocks_give_the_same_model(request):
    train, test = chosen_ratings().split()
    options = {"rank": 3, "solver": "variational", "max_iter": 14, "validation": test, "threads": 2}
    expected = fit(train, **options)
    request.getfixturevalue("large")
    found = fit(train, **options)
    assert found.matrix.base.rows.prior.mean.effects is not None
    np.testing.assert_allclose(dense(found), dense(expected), atol=0.01)
    for name in ("loss", "validation_log_loss"):
        assert found.history[-1][name] == pytest.approx(expected.history[-1][name], abs=1e-4)


def test_tasks_save_and_restore_their_own_rows(large, parts, solver, tmp_path):
    options = {"rank": 2, "solver": solver, "tol": 0.0, "validation": parts[1]}
    store = parts[0].save(tmp_path / "data")
    fit(store, max_iter=10, checkpoint=tmp_path / "c", **options)
    resumed = fit(store, max_iter=12, checkpoint=tmp_path / "c", path=tmp_path / "m", **options)
    assert resumed.matrix.base.rows.is_lazy
    assert identical(load(tmp_path / "m", in_memory=True), fit(parts[0], max_iter=12, **options))
    assert identical(
        *(
            fit(store, rank=2, solver=solver, max_iter=2, init=x)
            for x in (resumed, load(tmp_path / "m", in_memory=True))
        )
    )


@pytest.fixture(params=["numbers", "text", "wide"])
def saved(request, large, parts, tmp_path):
    """The path of a large model, and its training and test frames."""
    frames = [part.to_frame() for part in parts]
    if request.param == "text":
        frames = [frame.assign(row="é" + frame["row"].astype(str)) for frame in frames]
    if request.param == "wide":
        frames = [frame.assign(row=frame["column"], column=frame["row"]) for frame in frames]
    fit(frames[0], rank=2, solver="variational", path=tmp_path / "m")
    return tmp_path / "m", *frames


def test_a_model_in_storage_answers_as_one_in_memory(saved, tmp_path, monkeypatch):
    path, train, test = saved
    new = train.head(40).assign(row="new")
    pairs = [*test["row"].sample(frac=1, random_state=0), "new"], [*test["column"], 3]

    def answers(model):
        folded = model.fold_in(new)
        folded.save(tmp_path / "folded", force=True)
        return [
            model.predict_proba(*pairs),
            model.latent_std(*pairs),
            next(model.predict_batches(test, proba=True))["p_2"],
            list(model.evaluate(test, top=3, seen=train).values()),
            model.recommend(seen=train)["score"],
            model.similar(3)["similarity"],
            model.spectrum,
            model.effective_rank,
            dense(model),
            diagnose(model.matrix, model.settings["mean"], test).by_count,
            model.to_dask(chunks=70).compute(),
            folded.predict(*pairs),
            folded.recommend("new")["score"],
            load(tmp_path / "folded").predict(*pairs),
            pickle.loads(pickle.dumps(model)).predict(*pairs),
        ]

    assert load(path).matrix.base.rows.is_lazy
    for lazy, held in zip(answers(load(path)), answers(load(path, in_memory=True)), strict=True):
        np.testing.assert_allclose(lazy, held, rtol=1e-5)


def test_a_missing_or_replaced_part_is_never_read_as_zeros(large, parts, tmp_path):
    model = fit(parts[0], rank=2, solver="variational", max_iter=2, path=tmp_path / "m")
    next(tmp_path.glob("m/g*/factors.rows.means/c/2/0")).unlink()
    model.predict(0, 0)
    with pytest.raises(StorageError, match=r"damaged.*missing"):
        model.predict(100, 0)
    fit(parts[0], rank=2, solver="variational", max_iter=2, path=tmp_path / "m", force=True)
    with pytest.raises(StorageError, match="replaced while it was in use"):
        model.predict(200, 0)


def test_a_large_model_opens_and_answers_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("qmc_dask.model.schema.LARGE", 10**6)
    monkeypatch.setattr("qmc_dask.store.arrays.CHUNK_LINES", 2000)
    fit(synthetic.ratings(100_000, 20, 200_000).data, solver="variational", max_iter=1, path=tmp_path / "m").predict(
        0, 0
    )
    tracemalloc.start()
    load(tmp_path / "m").recommend([5, 70_000], seen=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.15 * 100_000 * 128


def test_a_temporary_model_lasts_as_long_as_any_made_from_it(large, parts, tmp_path, monkeypatch):
    monkeypatch.setattr(qmc_dask.Variational, "copies", 10**9)
    model = fit(parts[0].save(tmp_path / "data"), rank=2, solver="variational", max_iter=2)
    (folder,), folded = map(Path, model.matrix.folders), model.fold_in((["new"], [1], [5]))
    del model
    gc.collect()
    assert np.isfinite(folded.predict(200, 1))
    del folded
    gc.collect()
    assert not folder.exists()


def test_results_go_into_a_folder_whole_and_in_order(cli, small_model, monkeypatch):
    monkeypatch.setattr("qmc_dask.ingestion.text.PIECE_BYTES", 200)
    monkeypatch.setattr("qmc_dask.ingestion.text.HEAD_BYTES", 200)
    pairs = pd.DataFrame({"user": [*np.arange(200) % 12 + 1, "stranger"], "item": 201})
    pairs.to_csv("pairs.csv", index=False)
    for out in ("one.parquet", "parts/"):
        cli("predict", "m.zarr", "pairs.csv", "-o", out)
    assert len(list(Path("parts").iterdir())) > 3
    pd.testing.assert_frame_equal(pd.read_parquet("parts"), pd.read_parquet("one.parquet"))

    assert "--force" in cli("recommend", "m.zarr", "ratings.csv", "-o", "parts/", fails=True)
    cli("recommend", "m.zarr", "ratings.csv", "-o", "parts/", "--force")
    pd.testing.assert_frame_equal(pd.read_parquet("parts"), small_model.recommend(seen="ratings.csv"))
    Path("parts/mine.txt").touch()
    assert "will not be replaced" in cli("recommend", "m.zarr", "ratings.csv", "-o", "parts/", "--force", fails=True)
    Path("pairs.csv").write_text("user,item\n")
    cli("predict", "m.zarr", "pairs.csv", "-o", "none/", fails=True)
    assert not [*Path().glob("none*"), *Path().glob("*.partial")]


def test_a_raw_file_resumes_on_other_threads(cli, parts, monkeypatch):
    monkeypatch.setattr("qmc_dask.ingestion.merge.MEMORY_CHUNK", 3500)
    frame = parts[0].to_frame()
    frame.to_csv("a.csv", index=False)
    assert qmc_dask.ingest("a.csv", threads=2).chunk_rows != qmc_dask.ingest("a.csv", threads=3).chunk_rows
    cli("fit", "a.csv", "m.zarr", *QUICK, "--checkpoint=c", "--threads=2", "--max-iter=2")
    cli("fit", "a.csv", "m.zarr", *QUICK, "--checkpoint=c", "--threads=3", "--max-iter=4", "--force")
    assert identical(load("m.zarr"), fit("a.csv", solver="variational", rank=2, threads=2, max_iter=4))
    frame.assign(value=frame["value"].to_numpy()[::-1]).to_csv("a.csv", index=False)
    assert "different data" in cli("fit", "a.csv", "n.zarr", *QUICK, "--checkpoint=c", "--threads=3", fails=True)


def test_a_large_model_can_be_saved_over_itself(saved):
    path, train, test = saved
    folded = load(path).fold_in(train.head(40).assign(row="new"))
    expected = folded.predict(test["row"], test["column"])
    folded.save(path, force=True)
    for model in (folded, load(path)):
        np.testing.assert_array_equal(model.predict(test["row"], test["column"]), expected)


def test_saving_gives_damage_no_sound_checksum(large, parts, tmp_path):
    fit(parts[0], rank=2, solver="variational", max_iter=2, path=tmp_path / "m")
    shutil.copy(*(next(tmp_path.glob(f"m/g*/factors.rows.means/c/{k}/0")) for k in (1, 2)))
    with pytest.raises(StorageError, match="checksum"):
        load(tmp_path / "m").save(tmp_path / "copy")


def failing_once(monkeypatch, owner, name, call=1, before=lambda: None):
    """An outage at that call of a function. Gives the list of its calls."""
    usual, calls = getattr(owner, name), []

    def function(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call:
            before()
            raise StorageOutage("no answer")
        return usual(*arguments, **options)

    monkeypatch.setattr("qmc_dask.parallel.patience.PAUSE", 0)
    monkeypatch.setattr(owner, name, function)
    return calls


@pytest.mark.parametrize(("owner", "name"), [(schema, "write"), (schema, "read"), (groups, "remove")])
def test_an_outage_at_the_end_costs_no_iteration(large, parts, tmp_path, monkeypatch, owner, name):
    steps, calls = (
        failing_once(monkeypatch, qmc_dask.Variational, "step", call=0),
        failing_once(monkeypatch, owner, name),
    )
    checkpoint = qmc_dask.Checkpoint(tmp_path / "c", every=0)
    model = fit(parts[0], rank=2, solver="variational", max_iter=3, path=tmp_path / "m", checkpoint=checkpoint)
    assert (len(steps), len(model.history), len(calls) > 1) == (3, 3, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c", "m"]


def test_a_setback_does_not_swallow_an_interrupt(parts, tmp_path, monkeypatch):
    failing_once(monkeypatch, qmc_dask.Variational, "step", call=2, before=partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(parts[0], rank=2, solver="variational", checkpoint=tmp_path / "c")


def test_a_folder_of_results_outlasts_an_outage_and_keeps_its_mode(small_model, monkeypatch):
    Path("top").mkdir(0o700)
    moves = failing_once(monkeypatch, LocalFileSystem, "mv", call=2)
    small_model.write_recommendations("top/", seen=False)
    assert len(moves) == 3
    assert sorted(path.name for path in Path("top").iterdir()) == ["_SUCCESS", "part-00000.parquet"]
    assert Path("top").stat().st_mode & 0o777 == 0o700
