"""Tables with a scale for each column: fitting, filling, imputing and reading them."""

import pickle
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import identical

import qmc_dask
from benchmarks.tables import hidden, mixed_table, pooled, relative_error, slopes
from qmc_dask import Gibbs, InputError
from qmc_dask.sklearn import OrdinalImputer

WHOLE = mixed_table(900, 20)
GIVEN = hidden(WHOLE, "completely", np.random.default_rng(0), 0.2)
QUICK = {"solver": "variational", "max_iter": 12}


@pytest.fixture(scope="module")
def model():
    return qmc_dask.fit(GIVEN, wide=True)


def predicted(model, given, first=0):
    lines = first + np.arange(len(given))
    return pd.DataFrame({name: model.predict(lines, name) for name in given}, given.index)


@pytest.mark.parametrize("solver", ["auto", "variational"])
def test_complete_fills_each_column_from_its_own_values(solver):
    best = qmc_dask.complete(GIVEN, solver=solver)
    assert best.mask(GIVEN.isna()).equals(GIVEN)
    assert all(best[name].isin(GIVEN[name].dropna()).all() for name in GIVEN)
    assert relative_error(WHOLE, GIVEN, qmc_dask.complete(GIVEN, expected=True, solver=solver)) < 0.88


def test_a_model_speaks_in_each_columns_terms(model, tmp_path):
    assert model.shape == GIVEN.shape
    assert model.converged
    assert model.diagnostics["beats_biases"]
    assert model.summary()["unordered"] == ["region19", "region9"]
    model.save(tmp_path / "m.zarr")
    for again in (qmc_dask.load(tmp_path / "m.zarr"), pickle.loads(pickle.dumps(model))):
        assert predicted(again, GIVEN).equals(predicted(model, GIVEN))
    size, region = model.predict([3, 3], ["size5", "region9"])
    assert 20 < size < 80
    blank = np.flatnonzero(GIVEN["region9"].isna())
    chances, levels = model.predict_proba(blank, "region9"), model.scales["region9"].levels.values
    assert region in levels
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert chances.max(axis=1).mean() == pytest.approx(
        (levels[chances.argmax(axis=1)] == WHOLE["region9"][blank]).mean(), abs=0.1
    )


def test_what_needs_one_scale_says_so(model):
    for call in (model.recommend, model.to_dask, lambda: model.predict_proba([0, 0], ["item0", "region9"])):
        with pytest.raises(InputError, match="scale"):
            call()
    with pytest.raises(InputError, match="no column 'height'"):
        model.predict(0, "height")
    with pytest.raises(InputError, match="'mars' is not one of the levels"):
        model.fold_in((["zoe"], ["region9"], ["mars"]))


def test_new_rows_are_folded_in_wide_or_long(model):
    whole = mixed_table(500, 20, part=1).set_axis(range(1000, 1500))
    given = hidden(whole, "completely", np.random.default_rng(1), 0.2)
    wide = predicted(model.fold_in(given, wide=True), given, 1000)
    assert relative_error(whole, given, wide) < 0.88
    long = given.rename_axis("row").melt(ignore_index=False, var_name="column").dropna().reset_index()
    pd.testing.assert_frame_equal(predicted(model.fold_in(long), given, 1000), wide, atol=1e-3)


def test_commands(cli):
    GIVEN.to_csv("t.csv", index=False)
    cli("ingest", "t.csv", "t.zarr", "--wide")
    cli("split", "t.zarr", "train.zarr", "test.zarr")
    cli("fit", "train.zarr", "m.zarr", "--validation", "test.zarr", "--solver", "variational")
    cli("fit", "t.zarr", "warm.zarr", "--init", "m.zarr", "--solver", "variational", "--max-iter", 3)
    assert "region9" in cli("info", "t.zarr")
    assert 0.7 < qmc_dask.load("m.zarr").evaluate("test.zarr")["rmse"] < 0.92
    assert qmc_dask.load("warm.zarr").evaluate("test.zarr")["rmse"] < 0.85
    cli("predict", "m.zarr", "test.zarr", "-o", "p.parquet")
    found = pd.read_parquet("p.parquet")
    assert set(found["prediction"][found["column"] == "owner8"]) == {"no", "yes"}
    assert len(cli("outliers", "m.zarr", "test.zarr", "--threshold", 2).splitlines()) > 5
    assert "region9=" in cli("loadings", "m.zarr")
    page = cli("report", "m.zarr", "test.zarr")
    assert "<th>income6</th><td>continuous</td>" in page
    assert "Error by" not in page


@pytest.mark.parametrize("solver", [qmc_dask.Variational(), Gibbs(draws=12)])
def test_streamed_resumed_and_on_a_cluster(solver, client, tmp_path, monkeypatch):
    monkeypatch.setattr("qmc_dask.solvers.planning.LEAST_SLOT_IN_TABLE", 5000)
    store, options = qmc_dask.ingest(GIVEN, tmp_path / "t.zarr", wide=True), {"solver": solver, "max_iter": 15}
    direct = qmc_dask.fit(store, threads=2, **options)
    assert identical(qmc_dask.fit(store, client=client, **options), direct)
    qmc_dask.fit(store, threads=2, checkpoint=tmp_path / "c", **options | {"max_iter": 8})
    assert identical(qmc_dask.fit(store, threads=2, checkpoint=tmp_path / "c", **options), direct)
    plan = qmc_dask.solvers.planning.Planner.plan
    monkeypatch.setattr("qmc_dask.solvers.planning.Planner.plan", lambda *given: plan(*given)._replace(streamed=True))
    assert identical(qmc_dask.fit(store, threads=2, **options), direct)


def test_a_checkpoint_knows_the_scales(tmp_path):
    qmc_dask.fit(GIVEN, wide=True, checkpoint=tmp_path / "c", **QUICK)
    with pytest.raises(qmc_dask.QMCError, match="different data"):
        qmc_dask.fit(GIVEN, types={"item0": "unordered"}, checkpoint=tmp_path / "c", **QUICK)


@pytest.mark.parametrize("seed", range(25))
def test_any_small_table_is_filled_from_its_own_values(seed):
    rng = np.random.default_rng(seed)
    whole = mixed_table(rng.integers(4, 40), 30, seed).iloc[:, [5, 7, *8 + rng.permutation(22)[: rng.integers(22)]]]
    given = hidden(whole, "completely", rng, rng.uniform(0, 0.4))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        copies = (
            qmc_dask.complete(given, types="auto", as_is=True),
            *qmc_dask.impute(given, 1, types="auto", as_is=True),
        )
    for filled in copies:
        assert filled.mask(given.isna()).equals(given)
        assert filled.select_dtypes("number").dropna(axis=1, how="all").notna().all(axis=None)
        assert all(
            filled[name].dropna().isin(given[name]).all() for name in given if name.startswith(("size", "region"))
        )


def test_a_tall_table_is_learned_from_some_of_its_rows(client, tmp_path, monkeypatch):
    for name, value in {
        "choice.QUICK": 1e7,
        "bayes.subsample.ROWS": 400,
        "bayes.subsample.LEAST_IN_COLUMN": 50,
    }.items():
        monkeypatch.setattr(f"qmc_dask.solvers.{name}", value)
    store = qmc_dask.ingest(GIVEN, tmp_path / "t.zarr", wide=True)
    model = qmc_dask.fit(store, threads=2, checkpoint=tmp_path / "c")
    assert model.solver == "gibbs-subsample"
    assert model.diagnostics["beats_biases"]
    assert relative_error(WHOLE, GIVEN, predicted(model, GIVEN)) < 0.89
    assert identical(qmc_dask.fit(store, threads=2, checkpoint=tmp_path / "c"), model)
    assert relative_error(WHOLE, GIVEN, predicted(qmc_dask.fit(store, client=client), GIVEN)) < 0.89


@pytest.mark.parametrize("solver", ["gibbs", "variational"])
def test_unrelated_columns_teach_nothing(solver):
    shuffled = GIVEN.apply(lambda column: np.random.default_rng(list(GIVEN).index(column.name)).permutation(column))
    assert not qmc_dask.fit(shuffled, wide=True, solver=solver).diagnostics["beats_biases"]


def test_files_keep_all_but_their_blanks(cli, monkeypatch):
    table = GIVEN.iloc[:200, :10].round(2).assign(note=[f"=note {k}" if k % 2 else None for k in range(200)])
    table.loc[:99, "item0"] = 3  # So the first batches have no blank there.
    table = table.astype({"item0": "Int8", "region9": pd.CategoricalDtype(["west", "north", "south", "east"], True)})
    table.to_parquet("t.parquet")
    monkeypatch.setattr("qmc_dask.tables.originals.BATCH", 500)
    qmc_dask.complete("t.parquet", "out.parquet", **QUICK)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), qmc_dask.complete(table, **QUICK))
    qmc_dask.complete("t.parquet", "means.parquet", expected=True, **QUICK)
    assert pq.read_schema("means.parquet").field("item0").type == pa.float64()
    table.to_csv("t.csv", index=False)
    cli("complete", "t.csv", "-o", "out.csv")
    given, filled = pd.read_csv("t.csv"), pd.read_csv("out.csv")
    assert filled.mask(given.isna()).astype(given.dtypes).equals(given)
    assert filled.isna().sum().to_dict() == dict.fromkeys(given, 0) | {"note": 100}


@pytest.mark.parametrize(
    ("values", "dtype", "types"),
    [
        (["02134", "00501", "90210"], object, None),
        (["1", "1,2", "2,3"], object, {"x": "unordered"}),
        (["NA", "EU", "APAC"], object, None),
        ([Decimal("0.41"), Decimal("17.30"), Decimal("2.05")], object, None),
        ([pd.Interval(0, 1), pd.Interval(1, 2)], "category", None),
        ([" a", "b ", "c"], "category", None),
        ([0.5, 70.0, 3.0], "Sparse[float]", None),
    ],
)
def test_fills_are_spelled_and_typed_like_their_column(values, dtype, types):
    cells = pd.Series(np.resize(np.array([*values, np.nan], object), 120)).astype(dtype)
    filled = qmc_dask.complete(GIVEN.iloc[:120, :7].assign(x=cells), types=types, **QUICK)["x"]
    assert filled.dtype == cells.dtype
    assert set(filled) == set(values)
    assert filled[cells.notna()].tolist() == cells.dropna().tolist()


def test_a_workbook_keeps_its_truth_values(cli):
    GIVEN.iloc[:60, :7].assign(x=np.resize([True, False, None], 60)).to_excel("t.xlsx", index=False)
    qmc_dask.complete("t.xlsx", "out.xlsx", **QUICK)
    assert pd.read_excel("out.xlsx", engine="openpyxl")["x"].dtype == bool


def test_what_is_not_filled_is_named():
    with pytest.warns(UserWarning, match=r"left as they are, with any blanks: notes \(nothing\)"):
        assert qmc_dask.complete(GIVEN.iloc[:, :5].assign(notes=np.nan), **QUICK)["notes"].isna().all()


@pytest.mark.parametrize("width", [4, 10])
def test_a_short_scale_with_one_trait_is_filled_as_well_as_by_the_rows_means(width):
    """The columns' factors then differ by less than their moments' rounding."""
    rng = np.random.default_rng(1)
    whole = np.clip(np.round(3 + rng.normal(size=(300, 1)) + 0.6 * rng.normal(size=(300, width))), 1, 5)
    given = pd.DataFrame(whole).mask(rng.random(whole.shape) < 0.15)
    errors = qmc_dask.complete(given, expected=True) - whole, given.T.fillna(given.mean(axis=1)).T - whole
    assert np.nansum(errors[0] ** 2) < 1.02 * np.nansum(errors[1] ** 2)


def test_imputer_takes_any_table():
    imputer = OrdinalImputer(types={"item0": "unordered"}).set_output(transform="pandas").fit(GIVEN[:600])
    new = GIVEN[600:].copy()
    new.loc[600, "region9"] = "mars"
    filled = imputer.transform(new).infer_objects()
    assert filled.loc[600, "region9"] == "mars"
    assert filled["item0"].isin(range(1, 6)).all()
    assert relative_error(WHOLE[600:], new, filled) < 0.9
    numbers = GIVEN.select_dtypes("number").to_numpy()
    items = OrdinalImputer(solver="variational").fit_transform(numbers)[:, :5]
    assert 1 <= items.min() < items.max() <= 5


@pytest.mark.parametrize("columns", [slice(None), slice(0, 5)], ids=["mixed", "one scale"])
def test_imputations_keep_relations_and_their_uncertainty(columns):
    whole = WHOLE.select_dtypes("number").iloc[:, columns]
    given, pairs = (
        hidden(whole, "completely", np.random.default_rng(2)),
        np.argwhere(np.tril(abs(whole.corr()) > 0.15, -1)),
    )
    copies = qmc_dask.impute(given, 10)
    assert all(copy.mask(given.isna()).equals(given) and copy.notna().all(axis=None) for copy in copies)
    assert not copies[0].equals(copies[1])
    truth, variances = slopes(whole.to_numpy(float), pairs)
    each = [slopes(copy.to_numpy(float), pairs) for copy in copies]
    estimates, margins = pooled(*map(np.array, zip(*each, strict=True)), freedom=len(whole))
    assert np.mean(estimates / truth) == pytest.approx(1, abs=0.12)
    assert np.mean(margins / (1.96 * variances**0.5)) > 1.15


def test_rows_without_answers_are_drawn_jointly():
    given = pd.concat([WHOLE[:600], WHOLE[:600].iloc[:, :0]], ignore_index=True)
    (copy,) = qmc_dask.impute(given, 1)
    drawn, true = (table.select_dtypes("number").corr().to_numpy().ravel() for table in (copy[600:], WHOLE))
    assert np.polyfit(true[true < 1 - 1e-9], drawn[true < 1 - 1e-9], 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("source", "out"), [("t.csv", "long.csv"), ("t.parquet", "long.parquet")])
def test_impute_writes_one_long_table(cli, source, out):
    table = GIVEN.iloc[:150, :10].round(2).assign(note=[f"=said {k}" for k in range(150)])
    coded = table.fillna({"item0": 99})
    coded.to_csv(source, index=False) if source.endswith("csv") else coded.to_parquet(source)
    cli("impute", source, "-n", 3, "-o", out, "--missing", 99)
    long = pd.read_csv(out) if out.endswith("csv") else pd.read_parquet(out)
    assert long.columns.tolist() == [".imp", ".id", *table]
    assert long[[".imp", ".id"]].to_numpy().tolist() == [[k, line] for k in range(4) for line in range(1, 151)]
    assert long["note"][0] == ("'=said 0" if out.endswith("csv") else "=said 0")
    pd.testing.assert_frame_equal(long.iloc[:150, 2:-1], table.iloc[:, :-1], check_dtype=False)
    third = long.iloc[450:, 2:-1].reset_index(drop=True)
    pd.testing.assert_frame_equal(qmc_dask.impute(source, 3, missing=99)[2].iloc[:, :-1], third, check_dtype=False)


@pytest.mark.parametrize(
    ("options", "message"), [({"n": 0}, "n must"), ({"solver": "variational"}, "gibbs"), ({"max_iter": 3}, "max-iter")]
)
def test_impute_refuses_what_gives_no_draws(options, message):
    with pytest.raises(InputError, match=message):
        qmc_dask.impute(GIVEN, **options)


def test_loadings_find_the_traits_and_scores_the_rows():
    rng = np.random.default_rng(3)
    traits, names = rng.standard_normal((600, 2)), [f"{trait}{k}" for trait in "ab" for k in range(5)]
    scores = 0.8 * np.repeat(traits, 5, axis=1) * np.resize([1, 1, 1, 1, -1], 10) + 0.6 * rng.standard_normal((600, 10))
    table = pd.DataFrame(1 + np.searchsorted([-1, 0, 1], scores + np.linspace(-0.5, 0.5, 10)), columns=names)
    for model in (qmc_dask.fit(table, wide=True, solver=Gibbs(draws=60)), qmc_dask.fit(table, types="auto")):
        loadings = model.loadings(biases=False)
        own = loadings.loc[["a0", "b0"]].abs().to_numpy().argmax(axis=1)
        expected = 0.8 * np.kron(np.eye(2), [[1], [1], [1], [1], [-1]])
        np.testing.assert_allclose(loadings.iloc[:, own], expected, atol=0.13)
        assert np.corrcoef(model.scores().iloc[:, own[0]], traits[:, 0])[0, 1] > 0.88
        assert model.loadings(1).columns.tolist() == ["factor_1", "bias"]
    assert model.export_factors()[0].columns[-2:].tolist() == ["row_bias", "column_bias"]
    assert model.export_factors(biases=False)[1].shape == (10, model.rank)
