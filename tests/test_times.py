"""Times decide between duplicates, and split the data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import identical
from hypothesis import given
from hypothesis import strategies as st

from qmc_dask import InputError, Observations, fit, ingest

LATER_FIRST = [
    ("1700000500", "1700000000"),
    ("1700000500000", "1700000000000"),
    ("20240201", "20240131"),
    ("2024-02-01", "2024-01-31"),
    ("2024/02/01 09:00", "2024/01/31 10:00"),
    ("2024-02-01T09:00:00.5", "2024-02-01T09:00:00.25"),
    ("2024-10-1", "2024-9-30"),
    ("2024/10/1", "2024/9/30"),
    ("2024-02-01 09:00:00 UTC", "2024-02-01 08:00:00 UTC"),
    ("2999-12-31", "2024-01-31"),
    ("2024-02-01T09:00:00Z", "2024-02-01T10:00:00+02:00"),
]


def log(size, n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    columns = {"row": n_rows, "column": n_columns, "value": 5, "time": size}
    frame = pd.DataFrame({name: rng.integers(most, size=size) for name, most in columns.items()})
    return frame.assign(time=frame["time"] + 1_700_000_000)


def latest_of_each_pair(frame):
    latest = frame.sort_values("time", kind="stable").drop_duplicates(["row", "column"], keep="last")
    return set(map(tuple, latest.to_numpy().tolist()))


def entries(data):
    return set(map(tuple, data.to_frame(times=True).to_numpy().tolist()))


@pytest.mark.parametrize("header", ["user,item,rating,Timestamp\n", "user,item,rating,date\n", ""])
@pytest.mark.parametrize(("later", "earlier"), LATER_FIRST)
def test_the_later_of_two_ratings_counts(read, header, later, earlier):
    data = read(f"{header}11,27,5,{later}\n12,28,4,{earlier}\n11,27,3,{earlier}\n")
    assert data.to_frame().to_numpy().tolist() == [[11, 27, 5], [12, 28, 4]]
    assert "time = " in data.summary()["source"]


@pytest.mark.parametrize("kind", ["datetime64[s]", "datetime64[ns]", "datetime64[us, Europe/Oslo]"])
def test_typed_times(kind, tmp_path):
    times = pd.Series(["2024-02-01", "2024-01-31", None]).astype(kind)
    frame = pd.DataFrame({"user": [1, 1, 2], "item": [7, 7, 8], "rating": [5, 3, 4], "date": times})
    frame.to_parquet(tmp_path / "r.parquet")
    for source in (frame, tmp_path / "r.parquet"):
        assert ingest(source).to_frame()["value"].tolist() == [5, 4]


def test_an_impossible_date_spoils_only_itself(read):
    text = "user,item,rating,date\n1,7,5,2024-05-01\n1,7,1,2024-01-01\n2,8,3,2024-02-30\n"
    assert read(text).to_frame()["value"].tolist() == [5, 3]
    with pytest.raises(InputError, match="line 4: the time '2024-02-30'"):
        read(text, time="date")


def test_ids_that_come_after_the_cut_count_as_unknown():
    frame = log(3000, 60, 40, seed=0)
    frame.loc[frame["row"] < 5, "time"] += 10**6
    train, test = ingest(frame, as_is=True).split(0.2, by="time")
    found = fit(train, solver="variational", rank=2, max_iter=3).evaluate(test)
    assert found["n_unknown"] == (test.to_frame()["row"] < 5).sum() > 0
    assert {"rmse_known", "rmse_unknown"} <= found.keys()


def test_the_netflix_layout_has_times(read):
    data = read("17:\n1,5,2005-03-02\n2,4,2004-01-01\n1,3,2003-03-02\n")
    assert data.to_frame()["value"].tolist() == [5, 4]


def test_what_is_no_time_is_ignored_unless_it_is_named(read):
    text = "user,item,rating,date\n1,7,5,02/01/2024\n2,8,4,\n1,7,3,01/01/2024\n"
    with pytest.warns(UserWarning, match="last line was kept, since 'date' holds no Unix times"):
        data = read(text)
    assert data.to_frame()["value"].tolist() == [3, 4]
    with pytest.raises(InputError, match=r"line 2: the time '02/01/2024' is no number, and no date"):
        read(text, time="date")
    with pytest.raises(InputError, match="no times"):
        data.split(by="time")
    assert read("user,item,rating,wave\n1,7,5,2\n2,8,4,\n1,7,3,1\n", time="wave").to_frame()["value"].tolist() == [5, 4]


@given(
    st.integers(20, 300), st.integers(2, 30), st.integers(2, 30), st.sampled_from([0.1, 0.5, 1, 3]), st.integers(0, 99)
)
def test_splits_by_time_equal_those_of_pandas(size, n_rows, n_columns, test, seed):
    frame = log(size, n_rows, n_columns, seed)
    data = ingest(frame, as_is=True)
    assert entries(data) == latest_of_each_pair(frame)
    frame = data.to_frame(times=True).sort_values(["time", "column"])
    counts, from_end = frame.groupby("row")["time"].transform("size"), frame.groupby("row").cumcount(ascending=False)
    wanted = np.minimum(np.maximum(np.round(test * counts) if test < 1 else test, 1), counts - 1)
    train, held_out = data.split(test, by="last")
    assert entries(held_out) == latest_of_each_pair(frame[from_end < wanted])
    assert entries(train) == latest_of_each_pair(frame[from_end >= wanted])
    if test < 1:
        before, after = (x.to_frame(times=True)["time"] for x in data.split(test, by="time"))
        assert before.max() < after.min()
        assert len(before) + len(after) == len(data)
        assert abs(len(after) - test * len(data)) <= frame["time"].value_counts().max()


@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_stores_keep_times_and_fits_ignore_them(cli, monkeypatch, shape):
    monkeypatch.setattr("qmc_dask.ingestion.merge.STORED_CHUNK", 300)
    monkeypatch.setattr("qmc_dask.ingestion.pipeline.HELD", 0)
    frame = log(2000, *shape, seed=0)
    frame.loc[::50, "time"] = np.nan
    frame = frame.drop_duplicates(["row", "column"])
    frame[:900].to_csv("old.csv", index=False)
    frame[900:].to_csv("new.csv", index=False)
    cli("ingest", "old.csv", "old.zarr")
    cli("ingest", "old.zarr", "new.csv", "all.zarr")
    for by in ("time", "last"):
        cli("split", "all.zarr", "train.zarr", "test.zarr", "--by", by, "--force")
        assert entries(Observations.open("test.zarr")) == entries(ingest(frame).split(by=by)[1])
    quick = {"solver": "variational", "rank": 2, "max_iter": 3}
    fit("all.zarr", checkpoint="c", **quick)
    assert Path("c").exists()
    assert identical(fit(frame.drop(columns="time"), checkpoint="c", **quick), fit(frame, **quick))
