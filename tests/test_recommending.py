"""Lists by choice and liking, clicks, features, updates, and the baselines of `evaluate`."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK
from hypothesis import given
from hypothesis import strategies as st

import qmc_dask
from benchmarks.biases import bias_rmse
from benchmarks.recommending import with_features
from qmc_dask import InputError, fit, ingest, load
from qmc_dask.kernels import best
from qmc_dask.kernels.vectors import pad

FAST = {"solver": "variational", "rank": 4}
GROUPS = 6


def in_groups(n_rows=600, n_columns=180, seed=0):
    """Rows mostly choose the columns of their own group, and like them or not for other reasons."""
    rng = np.random.default_rng(seed)
    is_own = np.arange(n_rows)[:, None] % GROUPS == np.arange(n_columns) % GROUPS
    i, j = np.nonzero(rng.random(is_own.shape) < np.where(is_own, 0.4, 0.02))
    scores = np.einsum("ek,ek->e", rng.standard_normal((n_rows, 2))[i], rng.standard_normal((n_columns, 2))[j])
    values = 1 + np.searchsorted([-1.5, -0.5, 0.5, 1.5], scores + 0.5 * rng.standard_normal(len(i)))
    frame = pd.DataFrame({"row": i, "column": j, "value": values})
    is_test = rng.random(len(frame)) < 0.2
    return frame[~is_test], frame[is_test]


def in_own_group(top):
    return np.mean(top["row"] % GROUPS == top["column"] % GROUPS)


@pytest.fixture(scope="module", params=[(600, 180), (180, 600)], ids=["tall", "wide"])
def grouped(request):
    train, test = in_groups(*request.param)
    return fit(train, **FAST), train, test


@pytest.fixture(scope="module")
def featured():
    """Columns from 160 on are withheld."""
    frame, features = with_features(0, (700, 200), share=0.2, rank=3, explained=0.9)
    train = frame[frame["column"] < 160]
    return fit(train, column_features=features, **FAST), train, frame[frame["column"] >= 160], features


@given(
    st.integers(1, 9), st.integers(1, 700), st.integers(1, 20), st.integers(1, 12), st.booleans(), st.integers(0, 99)
)
def test_the_search_equals_brute_force(height, width, lanes, n, has_liking, seed):
    rng = np.random.default_rng(seed)
    rows, likers, liked = (rng.standard_normal(x, np.float32) for x in [(height, lanes), (height, 3), (width, 3)])
    columns = (rng.standard_normal((width, lanes)) * rng.lognormal(0, 2, (width, 1))).astype(np.float32)
    is_hidden, scores = rng.random((height, width)) < 0.3, rows @ columns.T
    if has_liking:
        x = likers @ liked.T
        scores = np.maximum(scores, best.LEAST) * (0.5 + 0.5 * x / np.sqrt(1 + x * x))
    scores[is_hidden], n = -np.inf, min(n, width)
    hidden, panels = np.array(list(map(best.packed, is_hidden))), best.Panels.of(columns, liked if has_liking else None)
    found, places = panels.best(pad(rows, np.float32), n, hidden, likers if has_liking else None)
    np.testing.assert_allclose(found, -np.sort(-scores)[:, :n], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(found[places >= 0], np.take_along_axis(scores, places, 1)[places >= 0], 1e-3, 1e-4)


def test_lists_hold_what_a_row_would_choose_and_like(grouped):
    model, _, test = grouped
    tops = {by: model.recommend(n=5, by=by) for by in ("both", "choice", "rating")}
    assert in_own_group(tops["both"]) > 0.9 > 0.5 > in_own_group(tops["rating"])
    assert tops["both"]["prediction"].mean() > tops["choice"]["prediction"].mean() + 0.4
    found = {by: model.evaluate(test, top=10, by=by) for by in tops}
    assert found["both"]["ndcg"] > 1.2 * max(found["choice"]["ndcg"], found["rating"]["ndcg"])
    assert found["both"]["ndcg"] > 4 * found["both"]["baseline_ndcg"] > 0


def test_a_saved_model_gives_the_same_lists_and_holds_nothing_more_of_its_rows(grouped, tmp_path):
    model, train, _ = grouped
    model.save(tmp_path / "m")
    for other in (load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(other.recommend(seen=train), model.recommend())
        pd.testing.assert_frame_equal(other.recommend(7, seen=train[train["row"] == 7]), model.recommend(7))
        pd.testing.assert_frame_equal(other.recommend(seen=False), model.recommend(seen=False))
    arrays = json.loads((tmp_path / "m/zarr.json").read_text())["attributes"]["qmc_dask"]["arrays"]
    assert {name for name in arrays if name.startswith("tastes")} == {
        "tastes.vectors",
        "tastes.strengths",
        "tastes.usual",
    }
    assert len(model.catalogue.tastes.vectors) == model.shape[1]


def test_what_was_seen_can_be_listed_too(grouped):
    model, train, _ = grouped
    top = model.recommend(n=5, include_seen=True)
    assert in_own_group(top) > 0.9
    assert len(top.merge(train)) > 0.2 * len(top)
    assert model.recommend(n=5).merge(train).empty


def test_vectors_give_the_score_by_choice(grouped):
    rows, columns = grouped[0].choice_vectors([3, 4])
    top = grouped[0].recommend([3, 4], by="choice")
    products = (rows.loc[top["row"]].to_numpy() * columns.loc[top["column"]].to_numpy()).sum(axis=1)
    np.testing.assert_allclose(products, top["score"], rtol=1e-4)


def test_a_random_pattern_leaves_the_order_of_the_ratings(parts):
    model = fit(parts[0], **FAST)
    both, by_rating = model.recommend(), model.recommend(by="rating")
    assert np.mean(both["column"] == by_rating["column"]) > 0.99


@pytest.mark.parametrize("by", ["both", "rating"])
def test_a_column_with_one_rating_comes_late(parts, by):
    once = pd.DataFrame({"row": range(30), "column": range(1000, 1030), "value": 5})
    model = fit(pd.concat([parts[0].to_frame(), once]), solver="rtrmc", rank=2)
    assert (model.recommend(by=by)["column"] < 1000).all()
    whole = model.recommend(50, n=1000, by=by, seen=False)
    assert sorted(whole["column"]) == model.column_ids.tolist()
    assert whole["rank"].tolist() == list(range(1, 151))


def test_an_order_must_be_known(grouped):
    with pytest.raises(InputError, match="'both', 'rating' or 'choice'"):
        grouped[0].recommend(by="best")


def test_errors_stand_beside_the_biases_with_a_standard_error(grouped):
    model, train, test = grouped
    found = model.evaluate(test)
    assert found["baseline_rmse"] == pytest.approx(bias_rmse(train, test), rel=0.01)
    squares = (model.predict(test["row"], test["column"]) - test["value"]).to_numpy() ** 2
    resampled = np.sqrt(np.random.default_rng(0).choice(squares, (500, len(squares))).mean(axis=1))
    assert found["rmse_se"] == pytest.approx(resampled.std(), rel=0.12)
    assert "rmse_unknown" not in found
    strangers = test.head(50).assign(row=-1)
    mixed = model.evaluate(pd.concat([test, strangers]), top=10)
    assert mixed["rmse_known"] == pytest.approx(found["rmse"])
    with pytest.warns(UserWarning, match="does not know"):
        assert mixed["rmse_unknown"] == pytest.approx(model.evaluate(strangers)["rmse"])
    assert mixed["ndcg_known"] == pytest.approx(model.evaluate(test, top=10)["ndcg"])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("user,item\n1,7\n1,8\n2,7\n1,7\n", {}),
        ("1,7\n1,8\n2,7\n1,7\n1,7\n1,7\n1,7\n1,7\n1,7\n1,7\n1,7\n", {}),
        ("Purchases\n\nProduct;Customer\n7;1\n8;1\n7;2\n", {}),
        ("user,item,timestamp\n1,7,1700000000\n1,8,1700000001\n2,7,1700000002\n", {}),
        ("user,item,rating\n1,7,1\n1,8,1\n2,7,1.0\n", {}),
        ("user,item,plays\n1,7,300\n1,8,2\n2,7,1\n2,8,0\n", {"clicks": True}),
        ("user,item,event\n1,7,view\n1,8,buy\n2,7,view\n", {"clicks": True}),
        ("1 7 1700000000\n1 8 1700000001\n2 7 1700000002\n", {"clicks": True}),
        ("id,7,8\n1,1,3\n2,1,0\n", {"clicks": True, "wide": True}),
        ('{"user": 1, "item": 7}\n{"user": 1, "item": 8}\n{"user": 2, "item": 7}\n', {}),
    ],
)
def test_clicks_as_they_are_saved(read, text, options):
    assert read(text, **options).to_frame().to_numpy().tolist() == [[1, 7, 1], [1, 8, 1], [2, 7, 1]]


def test_pairs_never_pass_for_ratings(read, small_model, ratings):
    ratings[["user", "item"]].to_csv("pairs.csv", index=False)
    with pytest.raises(InputError, match="has no values, unlike the rest"):
        ingest(["ratings.csv", "pairs.csv"])
    with pytest.raises(InputError, match="Too few columns"):
        read("user,rating\n1,5\n2,3\n")
    for use in (small_model.evaluate, small_model.fold_in, small_model.update):
        with pytest.raises(InputError, match="Too few columns"):
            use("pairs.csv")
        with pytest.raises(InputError, match="clicks"):
            use(ingest("pairs.csv"))


def test_clicks_recommend(grouped, tmp_path):
    _, train, test = grouped
    model = fit((train["row"], train["column"]))
    top = model.recommend(n=5)
    assert top.columns.tolist() == ["row", "column", "score", "rank"]
    assert in_own_group(top) > 0.95
    assert (model.similar(0, 5)["neighbour"] % GROUPS == 0).all()
    found = model.evaluate(test)
    assert found["ndcg"] > 3 * found["baseline_ndcg"]
    model.save(tmp_path / "m")
    pd.testing.assert_frame_equal(load(tmp_path / "m").recommend(n=5, seen=train), top)
    history = (["zoe"] * 4, [2, 8, 14, 20])
    for lists in (
        model.recommend("zoe", seen=history),
        model.fold_in(history).recommend("zoe"),
        model.update(history).recommend("zoe"),
    ):
        assert (lists["column"] % GROUPS == 2).all()
    for refused in (lambda: model.predict(0, 0), lambda: model.recommend(by="rating"), model.export_factors):
        with pytest.raises(InputError, match="fitted to clicks"):
            refused()


@pytest.mark.parametrize("method", ["update", "fold_in"])
@pytest.mark.parametrize("clicks", [False, True])
def test_a_new_column_goes_to_rows_like_those_that_chose_it(method, clicks):
    train, _ = in_groups()
    model = fit(train, clicks=True) if clicks else fit(train, **FAST)
    new = pd.DataFrame({"row": np.arange(0, 300, GROUPS), "column": 999, "value": 5})
    top = getattr(model, method)(new).recommend(np.arange(300, 600), n=10)
    given_it = top["row"][top["column"] == 999]
    assert len(given_it) > 25
    assert np.mean(given_it % GROUPS == 0) > 0.9


def test_features_predict_and_recommend_columns_with_no_entries(featured, tmp_path):
    model, train, withheld, features = featured
    assert model.known(withheld["row"], withheld["column"]).all()
    with pytest.warns(UserWarning, match="does not know"):
        without = fit(train, **FAST).evaluate(withheld)["rmse"]
    assert model.evaluate(withheld)["rmse"] < 0.88 * without
    assert (model.recommend()["column"] >= 160).mean() > 0.05

    fit(train, column_features=features[:160], path=tmp_path / "m", **FAST)
    later = load(tmp_path / "m").fold_in(column_features=features[160:])
    pairs = withheld["row"], withheld["column"]
    np.testing.assert_allclose(later.predict(*pairs), model.predict(*pairs), atol=1e-4)


@pytest.mark.parametrize("solver", ["variational", qmc_dask.Variational(implicit=False), qmc_dask.Gibbs(draws=40)])
def test_features_of_rows(featured, solver):
    _, train, withheld, features = featured
    train, withheld = (x.rename(columns={"row": "column", "column": "row"}) for x in (train, withheld))
    found = fit(train, row_features=features, solver=solver, rank=4).evaluate(withheld)
    assert found["rmse"] < 0.9 * bias_rmse(train, withheld)


@pytest.mark.parametrize("method", ["update", "fold_in"])
def test_features_and_a_few_entries_add_up(featured, method):
    model, train, withheld, features = featured
    few = withheld.groupby("column").head(4)
    rest, earlier = withheld.drop(few.index), fit(train, column_features=features[:160], **FAST)
    with_both = getattr(earlier, method)(few, column_features=features).evaluate(rest)["rmse"]
    assert with_both < min(model.evaluate(rest)["rmse"], 0.95 * getattr(earlier, method)(few).evaluate(rest)["rmse"])
    assert model.update(few).evaluate(rest)["rmse"] == pytest.approx(with_both, rel=0.01)


def test_features_tell_who_would_click():
    train, _ = in_groups()
    genres = pd.Series([f"genre {j % GROUPS}" for j in range(186)], name="genre")
    top = fit(train, clicks=True, column_features=genres).recommend(n=1, allow=range(180, 186))
    assert in_own_group(top) > 0.95


@pytest.mark.parametrize(
    "save",
    [
        lambda x: x.rename_axis("movieId").to_csv("f.csv") or "f.csv",
        lambda x: x.to_csv("f.csv", sep=";", decimal=",") or "f.csv",
        lambda x: x.to_csv("f.tsv.gz", sep="\t", header=False) or "f.tsv.gz",
        lambda x: Path("f.csv").write_text(f"Films\n\n{x.rename_axis('Item').to_csv().upper()}\n,,,,\n") and "f.csv",
        lambda x: x.assign(item_id=x.index)[::-1].to_parquet("f.parquet", index=False) or "f.parquet",
        lambda x: x.to_excel("f.xlsx") or "f.xlsx",
        lambda x: x.assign(genres=x["genres"].str.split("|"), title=[f"Film{k}" for k in x.index]),
        lambda x: x.set_axis(x.index.astype(str)),
        lambda x: x.rename_axis("sku")[::-1].reset_index(),
        lambda x: x.rename_axis("sku")[::-1].reset_index().to_csv("f.csv") or "f.csv",
        lambda x: x[::-1].to_parquet("f.parquet") or "f.parquet",
        lambda x: x.assign(genres=x["genres"].str.split("|")).to_csv("f.csv") or "f.csv",
        lambda x: x.assign(year=pd.to_datetime(x["year"] * 1e8, unit="s").dt.round("s")).to_csv("f.csv") or "f.csv",
        lambda x: x.assign(budget=(1000 * x["budget"] + 5000).map("${:,.2f}".format)),
        lambda x: x.assign(
            budget=(1000 * x["budget"] + 1500).map("{:_.2f}".format).str.replace(".", ",").str.replace("_", ".")
        ),
    ],
)
def test_features_as_they_are_saved(featured, cli, save):
    model, train, withheld, features = featured
    other = fit(train, column_features=save(features), **FAST)
    pairs = withheld["row"], withheld["column"]
    np.testing.assert_allclose(other.predict(*pairs), model.predict(*pairs), atol=5e-3)


def test_later_features_are_read_as_the_first_were(featured):
    _, train, withheld, features = featured
    codes = pd.DataFrame({"sku": features.index, "zone": np.where(features["year"] > 0, "01", "02")})[::-1]
    model = fit(train, column_features=codes.astype({"zone": "category"}), **FAST)
    later = model.fold_in(column_features=codes.assign(sku=codes["sku"] + 1000))
    np.testing.assert_allclose(later.predict(0, withheld["column"] + 1000), model.predict(0, withheld["column"]))
    assert np.ptp(model.predict(0, withheld["column"])) > 0.01


def test_what_was_seen_is_read_as_the_fit_read_it():
    train, _ = in_groups()
    matrix = train.pivot(index="row", columns="column", values="value").fillna(0).to_numpy()
    for model in (fit(matrix, clicks=True), fit(matrix, missing=0, **FAST)):
        pd.testing.assert_frame_equal(model.recommend(1, seen=matrix), model.recommend(1))
    with pytest.warns(UserWarning, match="hardly any known column"):
        model.recommend(1, seen=train.assign(column=train["column"] + 1000))
    with pytest.warns(UserWarning, match="none of these rows"):
        model.recommend(1, seen=train[train["row"] > 1])
    with pytest.raises(InputError, match=r"seen=\(rows, columns\)"):
        model.recommend(1, seen=[3, 7])


def test_a_first_click_that_sounds_like_a_header_is_kept(read):
    assert len(read("alice,book\nbob,film\nalice,film\n")) == 3


def test_faulty_features_are_refused(featured):
    model, train, _, features = featured
    for faulty, message in [
        (features.set_axis(features.index + 5000), "No id in the column features"),
        (pd.concat([features, features[:1]]), "0 has several lines"),
        (features.assign(year=1, length=2, budget=3, genres="all"), "no number that varies"),
        (features.rename(index={199: "Total"}), "summary of the other lines"),
        (features.assign(item=features.index[::-1])[::-1], "could be the index or the column"),
        (features.to_numpy(), "Give a pandas frame"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(train, column_features=faulty, **FAST)
    with pytest.raises(InputError, match="Features need the variational"):
        fit(train, column_features=features, solver="rtrmc", rank=2)
    with pytest.raises(InputError, match="feature 'year', which is not among"):
        model.fold_in(column_features=features.drop(columns="year"))
    with pytest.raises(InputError, match="without row features"):
        model.fold_in(row_features=features)


def test_a_checkpoint_knows_its_features(featured, tmp_path):
    model, train, _, features = featured
    options = FAST | {"checkpoint": tmp_path / "c"}
    fit(train, column_features=features, max_iter=5, **options)
    with pytest.raises(qmc_dask.StorageError, match="different features"):
        fit(train, **options)
    assert np.array_equal(fit(train, column_features=features, **options).column_factors, model.column_factors)


@pytest.mark.parametrize(
    "likelihood", ["probit", "logit", "gaussian", "student", "binned", qmc_dask.Student(relative=True)], ids=str
)
def test_update_wins_most_of_what_a_new_fit_would(parts, likelihood):
    frame, test = parts[0].to_frame(), parts[1]
    is_new = (np.random.default_rng(0).random(len(frame)) < 0.4) | (frame["row"] < 15) | (frame["column"] < 5)
    model = fit(frame[~is_new], likelihood=likelihood, **FAST)
    before, updated = model.evaluate(test)["rmse"], model.update(frame[is_new])
    refitted = fit(frame, likelihood=likelihood, **FAST).evaluate(test)["rmse"]
    assert before - updated.evaluate(test)["rmse"] > 0.8 * (before - refitted) > 0
    assert model.evaluate(test)["rmse"] == before
    assert updated.shape == (260, 120)
    assert updated.recommend().merge(frame).empty


def test_update_changes_only_the_ids_that_it_meets(grouped):
    model = grouped[0]
    updated = model.update(([0, 0, 0], [1, 2, 3], [1, 1, 1]))
    assert updated.predict(0, [1, 2, 3]).mean() < model.predict(0, [1, 2, 3]).mean() - 0.1
    assert np.flatnonzero((updated.row_factors != model.row_factors).any(axis=1)).tolist() == [0]
    assert np.flatnonzero((updated.column_factors != model.column_factors).any(axis=1)).tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="variational or gibbs"):
        fit(grouped[1], solver="rtrmc", rank=2, max_iter=2).update(grouped[2])


def test_a_large_model_is_updated_in_storage(cli, request):
    train, test = in_groups()
    model, halves = fit(train, path="m", **FAST), (test[::2], test[1::2])
    wanted = model.update(halves[0]).update(halves[1])
    request.getfixturevalue("large")
    model.save("large")
    updated = load("large").update(halves[0]).update(halves[1])
    assert updated.matrix.rows.side.is_lazy
    updated.save("large", force=True)
    for other in (updated, load("large")):
        np.testing.assert_allclose(
            other.predict(test["row"], test["column"]), wanted.predict(test["row"], test["column"]), atol=1e-4
        )


def test_fold_in_counts_the_entries_that_it_cannot_use(grouped):
    with pytest.warns(UserWarning, match="3 of the 4 entries: 2 have two known ids, and 1 two new"):
        grouped[0].fold_in(([0, 1, -1, -1], [1, 1, 1, -1], [5, 4, 3, 2]))


@pytest.mark.parametrize("method", ["update", "fold_in"])
def test_ids_keep_their_type(grouped, method, tmp_path):
    model = getattr(grouped[0], method)((["zoe", 0], [1, "new"], [5, 5]))
    model.save(tmp_path / "m")
    for other in (model, load(tmp_path / "m")):
        assert other.row_ids[[0, -1]].tolist() == [0, "zoe"]
        assert set(other.recommend([0, "zoe"], n=999, seen=False)["row"]) == {0, "zoe"}
        assert set(other.recommend(0, n=999, seen=False)["column"]) == {*grouped[0].column_ids, "new"}


def test_a_day_on_the_command_line(cli, featured):
    _, train, withheld, features = featured
    for name, frame in [("old", train), ("new", withheld[::2]), ("test", withheld[1::2])]:
        frame.to_csv(f"{name}.csv", index=False)
    features.to_csv("films.csv")
    assert "genres (15 words)" in cli("fit", "old.csv", "m", "--column-features", "films.csv", *QUICK)
    before = json.loads(cli("evaluate", "m", "test.csv", "--json"))
    assert "--force" in cli("update", "m", "new.csv", "m", fails=True)
    cli("update", "m", "new.csv", "m", "--force")
    assert json.loads(cli("evaluate", "m", "test.csv", "--json"))["rmse"] < before["rmse"]
    assert cli("recommend", "m", "old.csv", "--row", 1, "--by", "choice").startswith("row,column,score,rank,prediction")
    assert "spectral" in cli("fit", "old.csv", "c", "--clicks")
    assert "baseline_ndcg" in cli("evaluate", "c", "test.csv", "--seen", "old.csv")
    assert "clicks" in cli("predict", "c", "test.csv", fails=True)


@pytest.mark.parametrize("shape", [(600, 180), (180, 600)])
def test_a_cluster_gives_what_threads_do(client, large, tmp_path, shape):
    train, test = (ingest(x, tmp_path / name) for x, name in zip(in_groups(*shape), "ab", strict=True))
    features = pd.DataFrame({"group": [f"g{j % GROUPS}" for j in range(shape[1] + 3)]})
    for options in (FAST | {"max_iter": 10}, {"clicks": True}):
        here, there = (
            fit(train, column_features=features, **options, **where).update(test, **where).recommend(n=3)
            for where in [{"threads": 2}, {"client": client}]
        )
        pd.testing.assert_frame_equal(here, there, rtol=1e-3)
