"""Using a model: the same contract for every solver and likelihood."""

import copy
import itertools
import pickle
import re
import shutil
import uuid

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import SOLVERS, dense, python

import qmc_dask
from qmc_dask import InputError, fit

PAIRS = np.arange(100), np.arange(100)[::-1]
NEWCOMER = (["new"] * 5, [0, 1, 2, 3, "unknown"], [5, 4, 1, 2, 3])


@pytest.fixture(scope="module", params=itertools.product(SOLVERS, ["probit", "logit", "gaussian"]), ids="-".join)
def model(request, parts):
    return fit(parts[0], rank=2, solver=SOLVERS[request.param[0]], likelihood=request.param[1])


@pytest.fixture(scope="module")
def plain(parts):
    return fit(parts[0], rank=3, solver="variational")


def test_latent_is_the_product_of_the_factors(model):
    np.testing.assert_allclose(model.latent(*PAIRS), dense(model)[PAIRS], atol=1e-5)
    np.testing.assert_allclose(model.to_dask("latent", chunks=(100, 50)).compute(), dense(model), atol=1e-5)
    np.testing.assert_allclose(model.to_dask(chunks=70).compute()[PAIRS], model.predict(*PAIRS))


def test_predictions_and_metrics_agree(model, parts):
    test, errors = parts[1].to_frame(), model.evaluate(parts[1])
    predicted = model.predict(test["row"], test["column"])
    assert errors["rmse"] == pytest.approx(np.sqrt(np.mean((predicted - test["value"]) ** 2)), rel=1e-5)
    assert model.evaluate(test) == pytest.approx(errors)
    if model.levels is None:
        assert "accuracy" not in errors
        with pytest.raises(InputError, match="real values"):
            model.predict_proba(*PAIRS)
        return
    chances = model.predict_proba(test["row"], test["column"])
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    np.testing.assert_allclose(chances @ model.levels, predicted, atol=1e-5)
    assert errors["log_loss"] == pytest.approx(-np.log(chances[np.arange(len(test)), test["value"] - 1]).mean())


def test_ids_in_any_type(model):
    expected = model.predict([3, 4], [5, 6])
    for rows in (
        ["3", "4"],
        [3.0, 4.0],
        np.array([3, 4], np.uint8),
        pd.Series([3, 4], dtype="Int64"),
        pd.Categorical([3, 4]),
    ):
        np.testing.assert_array_equal(model.predict(rows, [5, 6]), expected)


def test_unknown_ids_get_the_prior_and_are_counted(model):
    rows, columns = [0, "new", 0, "new"], [0, 0, "new", "new"]
    with pytest.warns(UserWarning, match="3 of 4 pairs"):
        predicted = model.predict(rows, columns)
    assert predicted[0] == model.predict(0, 0)[0]
    assert predicted[1:] == pytest.approx(3, abs=0.6)
    assert model.known(rows, columns).tolist() == [True, False, False, False]
    assert model.evaluate(([0, 1, "new"], [0, 0, 0], [1, 2, 3]))["n_unknown"] == 1


def test_recommendations_equal_brute_force(model, parts):
    scores, seen = dense(model).astype(float), parts[0].to_frame()
    scores[seen["row"], seen["column"]] = -np.inf
    top = model.recommend(n=5, by="rating")
    assert top.columns.tolist() == ["row", "column", "score", "rank", "prediction"]
    np.testing.assert_allclose(top["prediction"], model.predict(top["row"], top["column"]), atol=1e-5)
    np.testing.assert_allclose(top["score"].to_numpy().reshape(-1, 5), -np.sort(-scores)[:, :5], atol=1e-5)
    np.testing.assert_allclose(top["score"], scores[top["row"], top["column"]], atol=1e-5)


def test_folding_in_a_training_row_gives_its_predictions(model, parts):
    own = parts[0].to_frame().query("row < 20")
    folded = model.fold_in(own.assign(row=own["row"] + 1000))
    assert (
        abs(folded.predict(own["row"] + 1000, own["column"]) - model.predict(own["row"], own["column"])).mean() < 0.08
    )
    assert folded.shape == (280, 120)
    assert np.shares_memory(folded.matrix.columns.side.means, model.matrix.columns.side.means)
    own = parts[0].to_frame().query("column < 5")
    folded = model.fold_in(own.assign(column=own["column"] + 1000))
    assert (
        abs(folded.predict(own["row"], own["column"] + 1000) - model.predict(own["row"], own["column"])).mean() < 0.08
    )


def test_a_moved_model_gives_identical_answers(model, tmp_path):
    model.save(tmp_path / "a")
    loaded = qmc_dask.load(shutil.move(tmp_path / "a", tmp_path / "b"))
    np.testing.assert_array_equal(loaded.predict(*PAIRS), model.predict(*PAIRS))
    assert (loaded.summary(), loaded.history) == (model.summary(), model.history)
    advice = loaded.fold_in(NEWCOMER).recommend("new")
    pd.testing.assert_frame_equal(advice, model.fold_in(NEWCOMER).recommend("new"))
    assert len(advice) == 10
    assert not set(advice["column"]) & {0, 1, 2, 3}


def test_a_model_loads_in_a_new_process(plain, tmp_path):
    plain.fold_in(NEWCOMER).save(tmp_path / "m")
    printed = python(
        "import sys, qmc_dask; print(qmc_dask.load(sys.argv[1]).predict(['new', 5], [7, 7]).tolist())", tmp_path / "m"
    )
    assert printed.strip() == str(plain.fold_in(NEWCOMER).predict(["new", 5], [7, 7]).tolist())


def test_a_loaded_model_asks_what_was_seen(plain, parts, tmp_path):
    plain.save(tmp_path / "m")
    loaded = qmc_dask.load(tmp_path / "m")
    with pytest.raises(InputError, match="seen="):
        loaded.recommend(0)
    pd.testing.assert_frame_equal(loaded.recommend([5, 2], seen=parts[0].to_frame()), plain.recommend([5, 2]))
    assert len(loaded.recommend(0, n=1000, seen=False)) == 120


@pytest.mark.parametrize("extra", [[], [("d", "x", 1)]], ids=["square", "tall"])
def test_short_lists_are_not_padded(solver, extra):
    seen = [("a", "x", 1), ("a", "y", 2), ("a", "z", 1), ("b", "x", 2), ("b", "y", 1), ("c", "x", 2), *extra]
    top = fit(tuple(zip(*seen, strict=True)), rank=1, solver=solver, max_iter=3).recommend(["a", "b", "c"], n=5)
    assert sorted(zip(top["row"], top["column"], strict=True)) == [("b", "z"), ("c", "y"), ("c", "z")]


def test_what_was_seen_is_left_out_when_columns_are_the_longer_side(parts):
    frame = parts[0].to_frame().rename(columns={"row": "column", "column": "row"})
    top = fit(frame, rank=2, solver="variational").recommend(n=300)
    assert len(top) + len(frame) == 260 * 120
    assert top.merge(frame, on=["row", "column"]).empty


def test_allow_and_exclude(plain):
    assert set(plain.recommend(0, seen=False, allow={1, 2, 3, "absent"}, exclude=[2])["column"]) == {1, 3}


def test_similar(plain):
    units = plain.column_factors[:, :3] / np.linalg.norm(plain.column_factors[:, :3], axis=1, keepdims=True)
    assert plain.similar(7, n=4)["neighbour"].tolist() == np.argsort(-units @ units[7])[1:5].tolist()
    assert len(plain.similar([1, 2], n=3, axis="rows")) == 6


def test_ranking_metrics(plain):
    best = plain.recommend([0, 1], n=9)["column"].to_numpy().reshape(2, 9)
    held_out = ([0, 0, 1, 1], [best[0, 1], best[0, 8], best[1, 0], best[1, 1]], [5, 4, 5, 1])
    errors = plain.evaluate(held_out, top=3)
    assert errors["recall"] == pytest.approx((0.5 + 1) / 2)
    assert errors["ndcg"] == pytest.approx((1 / np.log2(3) / (1 + 1 / np.log2(3)) + 1) / 2)


def test_many_fold_ins_in_a_row(plain):
    model = plain
    for k in range(40):
        model = model.fold_in(([f"u{k}"] * 2, [k, k + 1], [5, 1]))
    alone = plain.fold_in((["u17"] * 2, [17, 18], [5, 1]))
    np.testing.assert_array_equal(model.predict("u17", np.arange(120)), alone.predict("u17", np.arange(120)))
    assert model.row_ids[-40:].tolist() == [f"u{k}" for k in range(40)]
    assert model.export_factors()[0].loc["u17"].tolist() == alone.row_factors[-1].tolist()


def test_text_levels(parts):
    frame, words = parts[0].to_frame(), np.array(["never", "rarely", "sometimes", "often", "always"])
    frame["value"] = words[frame["value"] - 1]
    model = fit(frame, levels=words, rank=2, solver="variational")
    medians = (model.predict_proba(*PAIRS).cumsum(axis=1) < 0.5).sum(axis=1)
    assert model.predict(*PAIRS).tolist() == words[medians].tolist()
    assert model.evaluate(frame) == model.evaluate(qmc_dask.ingest(frame, levels=words[::-1]))


def test_a_value_outside_the_levels_is_named(plain):
    with pytest.raises(InputError, match=r"2\.5 is not one of the levels"):
        plain.evaluate(([0], [0], [2.5]))


def test_a_model_is_immutable_and_shows_itself(plain, parts):
    with pytest.raises(ValueError, match="read-only"):
        plain.row_factors[0, 0] = 1
    assert "variational" in plain._repr_html_()
    assert "n_rows=260" in repr(parts[0])
    assert "&lt;b&gt;" in qmc_dask.ingest(([1, 2], [1, 1], ["<b>", "x"]), levels=["<b>", "x"])._repr_html_()


def test_fold_in_adds_only_ids_with_evidence_and_ignores_the_rest_of_the_batch(plain):
    alone = plain.fold_in((["a", "a", "b"], [0, 1, "unknown"], [5, 1, 5], [1, 1, 1]))
    crowded = plain.fold_in((["a", "a", "c"], [0, 1, 2], [5, 1, 5], [1, 1, 100]))
    np.testing.assert_array_equal(alone.predict("a", np.arange(9)), crowded.predict("a", np.arange(9)))
    assert alone.shape == (261, 120)


def test_what_was_held_out_for_validation_still_counts_as_seen(parts):
    top = fit(parts[0], rank=2, solver="variational", validation=0.2).recommend(n=120)
    assert top.merge(parts[0].to_frame(), on=["row", "column"]).empty


def test_dates_and_uuids_are_ids_as_they_are_written():
    days, codes = (
        pd.to_datetime(["2020-01-01", "2020-01-02 10:30"], format="ISO8601"),
        [uuid.UUID(int=k) for k in (1, 2)],
    )
    data = qmc_dask.ingest((days, codes, [1, 2]))
    assert (data.row_ids.tolist(), data.column_ids.tolist()) == (
        ["2020-01-01", "2020-01-02 10:30:00"],
        list(map(str, codes)),
    )


HOLDERS = {
    "frame": lambda ids: pd.DataFrame({"id": ids}, index=[9, 4]),
    "series": lambda ids: pd.Series(ids, index=[9, 4]),
    "index": pd.Index,
    "column vector": lambda ids: np.array(ids)[:, None],
    "objects": lambda ids: np.array(ids, object)[:, None],
    "nested list": lambda ids: [[x] for x in ids],
    "arrow table": lambda ids: pa.table({"id": ids}),
    "chunks": lambda ids: pa.chunked_array([[x] for x in ids]),
    "generator": iter,
    "keys": lambda ids: dict.fromkeys(ids).keys(),
    "dask series": lambda ids: dd.from_pandas(pd.Series(ids), 2),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", [int, str])
def test_ids_in_any_container(plain, holder, kind):
    def held(*ids):
        return HOLDERS[holder](list(map(kind, ids)))

    np.testing.assert_array_equal(plain.predict(held(3, 4), held(5, 6)), plain.predict([3, 4], [5, 6]))
    pd.testing.assert_frame_equal(
        plain.recommend(held(3, 4), exclude=held(5, 6)), plain.recommend([3, 4], exclude=[5, 6])
    )
    assert plain.evaluate((held(3, 4), held(5, 6), held(1, 2))) == plain.evaluate(([3, 4], [5, 6], [1, 2]))


@pytest.mark.parametrize("ids", [pd.DataFrame([[1, 2], [3, 4]]), np.ones((2, 2)), [[1, 2], [3, 4]], {1: 2}, [1, pd.NA]])
def test_what_is_not_one_column_of_ids_is_refused(plain, ids):
    with pytest.raises(InputError, match=r"one column at a time|mapping|id is empty"):
        plain.predict(ids, 5)


def test_one_id_of_any_type_is_paired_with_all(plain):
    for one in (np.array(3), np.int8(3), pa.scalar(3), "3"):
        np.testing.assert_array_equal(plain.predict(one, [5, 6]), plain.predict([3, 3], [5, 6]))


def test_a_pickle_predicts_alike_and_carries_no_observations(model):
    folded = model.fold_in(NEWCOMER)
    folded.recommend(0)
    content = pickle.dumps(folded)
    again = pickle.loads(content)
    assert not re.search(rb"Observations|Block|Triples|Folded", content)
    assert (again.summary(), again.history) == (folded.summary(), folded.history)
    np.testing.assert_array_equal(again.predict(["new", 1], [7, 7]), folded.predict(["new", 1], [7, 7]))
    with pytest.raises(InputError, match="seen="):
        again.recommend(0)


def test_a_copy_still_knows_what_was_seen(plain):
    for copied in (copy.copy(plain), copy.deepcopy(plain)):
        pd.testing.assert_frame_equal(copied.recommend(3), plain.recommend(3))


def test_a_grid_of_pairs(plain):
    np.testing.assert_allclose(plain.latent(*np.indices((3, 4))), dense(plain)[:3, :4].ravel(), atol=1e-5)


def test_lists_are_not_judged_on_what_they_leave_out(plain, parts):
    with pytest.raises(InputError, match=r"were fitted .* held-out data"):
        plain.evaluate(parts[0], top=10)
    assert plain.evaluate(parts[0], top=10, seen=False)["ndcg"] > 0.2
    with pytest.warns(UserWarning, match="count as missed"):
        plain.evaluate(pd.concat([parts[1].to_frame(), parts[0].to_frame()[:50]]), top=10)


def test_levels_in_another_order_cannot_change_an_evaluation():
    entries = [1, 2, 3], [1, 1, 2], ["lo", "hi", "hi"]
    model = fit(entries, levels="lo,hi", solver="variational")
    assert model.evaluate(entries, levels="LO,HI") == model.evaluate(entries)
    with pytest.raises(InputError, match="has the levels lo, hi"):
        model.evaluate(entries, levels="hi,lo")


@pytest.mark.parametrize("shape", [(30, 100), (100, 30), (1, 600), (50, 50)])
def test_generated_ratings_have_any_shape(shape):
    data, truth = qmc_dask.synthetic.ratings(*shape, 500)
    assert (data.shape, len(data)) == ((len(truth.left), len(truth.right)), 500) == (shape, 500)


def test_a_gaussian_model_seeks_entries_above_its_mean_whatever_levels_read_them(parts):
    model = fit(parts[0], rank=2, solver="variational", likelihood="gaussian", max_iter=5)
    assert model.evaluate(parts[1], top=5, levels=[1, 2, 3, 4, 5, 9]) == model.evaluate(parts[1], top=5)


def test_folding_in_on_several_threads_changes_nothing(parts, monkeypatch):
    frame = parts[0].to_frame()
    model, new = qmc_dask.fit(frame[frame["row"] < 60], solver="variational", rank=2), frame[frame["row"] >= 60]
    alone = model.fold_in(new)
    monkeypatch.setattr("qmc_dask.model.fold_in.LEAST_PART", 100)
    np.testing.assert_allclose(model.fold_in(new).row_factors, alone.row_factors, atol=1e-6)
