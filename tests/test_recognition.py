"""Which scale each column of a wide table is found to have."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qmc_dask
from benchmarks.tables import hidden, mixed_table
from qmc_dask import InputError
from qmc_dask.data.census import Census
from qmc_dask.ingestion.orders import known_order

RNG = np.random.default_rng(0)
N = 300
ITEMS = {f"q{k}": RNG.integers(1, 6, N) for k in range(3)}


def pick(*values):
    return np.resize(np.array(values, object), N)[RNG.permutation(N)]


def kinds(data):
    return {name: scale.kind for name, scale in data.scales.items()}


@pytest.mark.parametrize(
    ("cells", "kind", "levels"),
    [
        (RNG.integers(18, 90, N), "count", []),
        (RNG.normal(size=N), "continuous", []),
        (RNG.integers(0, 2, N), "binary", [0, 1]),
        (RNG.integers(1, 8, N), "ordinal", [1, 2, 3, 4, 5, 6, 7]),
        (pick("Yes", "Yes", "no", "no", " YES", "no.", "ｎｏ", None), "binary", ["no", "Yes"]),
        (pick("Agree", "Neutral", "Strongly disagree"), "ordinal", ["Strongly disagree", "Neutral", "Agree"]),
        (pick("Agree", "Disagree", "Don't know"), "unordered", ["Agree", "Disagree", "Don't know"]),
        (pick("NA", "EU", "APAC", None), "unordered", ["APAC", "EU", "NA"]),
        (pick("02134", "00501", "90210"), "unordered", ["00501", "02134", "90210"]),
        (pd.cut(RNG.integers(0, 9, N), [-1, 4, 9]), "binary", ["(-1, 4]", "(4, 9]"]),
        (pick("None", "Hindu", "Sikh", "NA"), "unordered", ["Hindu", "None", "Sikh"]),
        (pick("None", "mild", "severe"), "ordinal", ["None", "mild", "severe"]),
        (pick("None", "yes", "no"), "binary", ["no", "yes"]),
        (pd.Categorical(pick("S", "L"), ["S", "M", "L"], ordered=True), "ordinal", ["S", "M", "L"]),
    ],
)
def test_a_column_gets_its_own_scale(cells, kind, levels):
    scales = qmc_dask.ingest(pd.DataFrame(ITEMS | {"x": cells}), wide=True).scales
    assert (scales["x"].kind, scales["x"].levels.tolist()) == (kind, levels)
    assert scales["q0"].levels.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "cells", "held"),
    [
        ("comment", [f"said {k // 2 * 2 + k % 2}" for k in range(N)], "text"),
        ("household_id", RNG.integers(0, 80, N), "ids"),
        ("serial", 1000 + RNG.permutation(N), "ids"),
        ("visit", pd.to_datetime(pick("2020-01-01", "2021-03-04")), "dates"),
        ("phone", [f"0171{k // 3:05}" for k in range(N)], "codes"),
        ("waited", pd.to_timedelta(RNG.integers(0, 900, N), "s"), "dates"),
        ("ticked", pick("x", None), "one word"),
    ],
)
def test_what_is_no_answer_is_left_alone_and_named(name, cells, held):
    table = pd.DataFrame(ITEMS | {name: cells} | {"last": ITEMS["q0"]})
    data = qmc_dask.ingest(table, wide=True)
    assert data.summary()["left_alone"] == [f"{name} ({held})"]
    assert data.levels.tolist() == [1, 2, 3, 4, 5]
    assert not data.scales
    assert data.n_columns == 4


def test_columns_that_share_a_scale_keep_it():
    votes = pd.DataFrame({f"bill{k}": pick("Yea", "nay", None) for k in range(4)})
    assert qmc_dask.ingest(votes, wide=True).levels.tolist() == ["nay", "Yea"]
    real = pd.DataFrame(RNG.normal(size=(N, 3)) * [1, 2, 3], columns=list("abc"))
    assert not qmc_dask.ingest(real, wide=True).scales
    with_age = pd.DataFrame(ITEMS | {"age": RNG.integers(18, 90, N)})
    assert not qmc_dask.ingest(with_age, wide=True, as_is=True).scales
    assert kinds(qmc_dask.ingest(with_age.to_numpy(), types="auto"))["3"] == "count"


def test_what_r_writes_for_a_blank_is_one_in_every_column(read):
    table = pd.DataFrame(ITEMS | {"x": pick("a", "b", "c", None), "size": pick(1.5, 20, None), "note": None})
    assert read(table.to_csv(index=False, na_rep="NA") + ",,,,,\n1,,1,a,1.5,\n", wide=True).scales[
        "x"
    ].levels.tolist() == list("abc")


def test_a_point_beside_decimal_commas_needs_the_decimal_mark(read):
    content = "a;b;c\n1,5;950;1\n2,5;1.200;2\n0,5;800;3\n"
    with pytest.raises(InputError, match=r"line 3.*may mark decimals or thousands"):
        read(content, wide=True)
    assert read(content, wide=True, decimal=",").to_frame()["value"].max() == 1200


def test_types_overrule(cli):
    table = pd.DataFrame(ITEMS | {"mood": pick("low", "fair", "high")})
    types = {"Q0": "unordered", "q1": "continuous", "mood": ["low", "fair", "high", "elated"]}
    table.to_csv("t.csv", index=False)
    cli(
        "ingest",
        "t.csv",
        "t.zarr",
        "--types",
        "q0=Unordered",
        "--types=q1=continuous",
        "--types",
        "mood=low,fair,high,elated",
    )
    for data in (qmc_dask.ingest(table, types=types), qmc_dask.Observations.open("t.zarr")):
        assert kinds(data) == {"mood": "ordinal", "q0": "unordered", "q1": "continuous", "q2": "ordinal"}
        assert data.scales["mood"].levels.tolist() == types["mood"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"mood": "ordinal"}}, "order of 'mood' is unknown"),
        ({"types": {"mood": "binary"}}, "too many distinct values"),
        ({"types": {"mood": "continuous"}}, "in column 'mood'.* is not a number"),
        ({"types": {"mood": ["low", "high"]}}, "'fair' is not one of the levels"),
        ({"types": {"q0": "nominal"}}, "is neither"),
        ({"types": {"weight": "count"}}, "no column 'weight'"),
        ({"types": {"size": "count"}}, "cannot be a count"),
        ({"types": "auto", "levels": [1, 2]}, "Give only one"),
        ({"wide": True, "solver": "rtrmc", "rank": 2}, "scales of their own"),
        ({"wide": True, "likelihood": "probit"}, "scales of their own"),
    ],
)
def test_wrong_types_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        qmc_dask.fit(pd.DataFrame(ITEMS | {"mood": pick("low", "fair", "high"), "size": RNG.normal(size=N)}), **options)


@pytest.mark.parametrize(("column", "stray"), [("q1", 99), ("q1", 45), ("q1", -1), ("age", 999), ("q1", "refused")])
def test_a_code_in_a_mixed_table_is_refused_with_its_line(column, stray):
    table = pd.DataFrame(ITEMS | {"age": np.resize(np.arange(18, 100), N)}).astype(object)
    table.loc[[200, 250], column] = stray
    with pytest.raises(InputError, match=f"record 201: in column '{column}', the value '?{stray}"):
        qmc_dask.ingest(table, wide=True)
    assert len(qmc_dask.ingest(table, wide=True, missing=stray)) == table.size - (table == stray).sum(axis=None)


def test_every_container_gives_the_same_table(tmp_path, monkeypatch):
    import dask.dataframe as dd

    table = hidden(mixed_table(400, 10), "completely", RNG).round(3)
    table.to_csv(tmp_path / "t.csv", index=False, sep=";", decimal=",")
    table.to_parquet(tmp_path / "t.parquet", row_group_size=50)
    table.to_excel(tmp_path / "t.xlsx", index=False)
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    expected = qmc_dask.ingest(table, wide=True)
    assert expected.to_frame().pivot(index="row", columns="column", values="value")["region9"].dropna().tolist() == (
        table["region9"].dropna().tolist()
    )
    monkeypatch.setattr("qmc_dask.ingestion.formats.parquet.PIECE", 1000)
    for source in [
        *(tmp_path / f"t.{x}" for x in ("parquet", "xlsx", "jsonl")),
        pa.table(table),
        dd.from_pandas(table, 3),
    ]:
        assert qmc_dask.ingest(source, wide=True).to_frame().equals(expected.to_frame())
    assert qmc_dask.ingest(tmp_path / "t.csv", wide=True, decimal=",").to_frame().equals(expected.to_frame())
    stored = expected.save(tmp_path / "t.zarr")
    assert qmc_dask.ingest(stored).to_frame().equals(expected.to_frame())
    assert repr(qmc_dask.Observations.open(tmp_path / "t.zarr").scales) == repr(expected.scales)


@given(st.integers(0, 2**32), st.sampled_from([3, 40, 900]), st.sampled_from([1, 0.5]))
def test_a_census_does_not_depend_on_the_pieces(seed, distinct, step):
    rng, names = np.random.default_rng(seed), np.array(list("abc"), object)
    numbers = np.where(rng.random((3, 700)) < [[0.2], [0.9], [1]], np.nan, rng.integers(0, distinct, (3, 700)) * step)
    whole = Census.of(names, numbers, {}, {})
    merged = Census.merge([Census.of(names, part, {}, {}) for part in np.split(numbers, [20, 300], axis=1)])
    for field in ("sizes", "are_whole", "are_complete", "columns", "values", "counts"):
        np.testing.assert_array_equal(getattr(merged, field), getattr(whole, field))
    assert whole.numbers(1)[0][-1] == np.nanmax(numbers[1])


@pytest.mark.parametrize(
    "order",
    [
        ["Strongly Disagree", "Somewhat disagree", "Neither agree nor disagree", "agree", "Agree strongly"],
        ["1 - Never", "2 - Rarely", "3 - Sometimes", "4 - Often", "5 - Always"],
        ["not_at_all_likely", "very_likely"],
        ["Poor", "Fair", "Good", "Very good", "Excellent"],
    ],
)
def test_known_orders(order):
    assert known_order(sorted(order)) == order
    assert known_order([*order, "blue"]) is None
