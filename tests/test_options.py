"""Nothing that the user passes is silently ignored."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from conftest import QUICK, triples

import qmc_dask
from qmc_dask import InputError, fit, ingest

GIVEN = {"row": 1, "weight": 4, "separator": ";", "encoding": "cp1251", "header": True, "sheet": "a", "decimal": ","}
TAKEN = {
    "a.csv": {"row", "weight", "separator", "encoding", "header", "decimal"},
    "a.xlsx": {"row", "weight", "header", "sheet", "decimal"},
    "a.jsonl": {"row", "weight", "encoding", "decimal"},
    "a.parquet": {"row", "weight", "decimal"},
    "frame": {"row", "weight", "decimal"},
    "tuple": {"decimal"},
    "netflix.txt": {"encoding"},
    "a.mtx": {"encoding"},
    "sparse": set(),
    "a.zarr": set(),
}


@pytest.mark.parametrize("name", TAKEN)
def test_a_source_obeys_an_option_or_refuses_it(cli, ratings, name):
    table = ratings.assign(trust=2)
    table.to_csv("a.csv", index=False, sep=";")
    table.to_excel("a.xlsx", index=False, sheet_name="a")
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_parquet("a.parquet")
    ingest(table, "a.zarr")
    Path("netflix.txt").write_text("1:\n5,3,2005-01-01\n6,4,2005-01-01\n")
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 3\n2 1 4\n")
    objects = {"frame": table, "tuple": tuple(ratings.to_numpy().T), "sparse": scipy.sparse.csr_array(np.diag([1, 2]))}
    for option, value in GIVEN.items():
        if option in TAKEN[name]:
            assert len(ingest(objects.get(name, name), **{option: value})) in (2, 60)
        else:
            with pytest.raises(InputError, match=f"--{option} would have no effect"):
                ingest(objects.get(name, name), **{option: value})


def test_an_option_needs_only_one_input_that_takes_it(cli, ratings):
    ingest(ratings[::2], "old.zarr")
    ratings[1::2].to_csv("new.csv", index=False, sep=";")
    assert triples(ingest(["old.zarr", "new.csv"], separator=";")) == triples(ratings)
    quick = {"solver": "variational", "max_iter": 1}
    for data, validation in [("old.zarr", "new.csv"), ("new.csv", ratings[::2]), ("new.csv", "old.zarr")]:
        assert "validation_rmse" in fit(data, validation=validation, separator=";", **quick).history[0]
        with pytest.raises(InputError, match="--sheet would have no effect"):
            fit(data, validation=validation, sheet="a", **quick)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("info m.zarr --wide", "is a model"),
        ("report m.zarr --missing 9", "none is given"),
        ("evaluate m.zarr ratings.csv --seen ratings.csv", "--top"),
        ("evaluate m.zarr ratings.csv --relevant 4", "--top"),
        ("evaluate m.zarr ratings.csv --levels 1,2,3,4,5,6", "Leave --levels out"),
        ("evaluate m.zarr ratings.csv --by choice", "--top"),
        ("predict m.zarr ratings.csv -o out.xlsx", "not written as .xlsx"),
        ("generate low-rank g.zarr --p 0.1 --oversampling 2", "not both"),
        ("generate quantized g.zarr --levels 4 --thresholds 0,1", "do not make 4 levels"),
        ("fit ratings.csv n.zarr --scheduler tcp://127.0.0.1:1 --scheduler-file a.json", "not both"),
        ("fit ratings.csv n.zarr --forget", "--init"),
        ("similar m.zarr 201 -o new/", "is a folder"),
        ("status job --timeout 1", "--wait"),
    ],
)
def test_flags_that_could_have_no_effect_are_refused(cli, small_model, command, cause):
    assert cause in cli(*command.split(), fails=True)


def test_options_that_are_idle_but_harmless_get_a_warning(small_model, ratings):
    with pytest.warns(UserWarning, match="--missing can have no effect"):
        assert len(next(small_model.predict_batches(ratings, missing=3))["row"]) == 60
    with pytest.warns(UserWarning, match="tol has no effect on the gibbs"):
        fit(ratings, tol=1e-3, max_iter=1)
    with pytest.warns(UserWarning, match="2 of the 3 ids to exclude"):
        small_model.recommend(1, seen=False, exclude=[201, "Up", "Heat"])


def test_advice_for_a_second_input_says_where_it_can_be_given(cli, small_model):
    Path("wide.csv").write_text("id,a,b,c,d\n1,2,3,4,5\n")
    for arguments in (["wide.csv"], ["--include-seen", "--fold-in", "wide.csv"]):
        assert "into a store first" in cli("recommend", "m.zarr", *arguments, fails=True)


def test_a_range_of_items_may_run_backwards(read):
    content = "a,b,c,d\n1,2,3,1\n2,3,1,2\n"
    assert read(content, wide=True, items="c:b").column_ids.tolist() == ["b", "c"]
    with pytest.raises(InputError, match="names no column"):
        read(content, wide=True, items=[])


def test_a_word_given_as_missing_is_missing_even_if_it_is_a_level(read):
    assert triples(read("a,x,no\nb,x,unsure\nc,x,yes\n", levels="no,unsure,yes", missing="unsure")).keys() == {
        ("a", "x"),
        ("c", "x"),
    }


def test_a_warm_start_forgets_nothing_unasked(cli, small_model, ratings):
    ratings.query("user > 9").to_csv("today.csv", index=False)
    message = cli("fit", "today.csv", "n.zarr", "--init", "m.zarr", *QUICK, fails=True)
    assert "9 of its 12 rows (such as 1)" in message
    assert "Give all the data" in message
    cli("fit", "today.csv", "n.zarr", "--init", "m.zarr", "--forget", *QUICK)
    assert qmc_dask.load("n.zarr").row_ids.tolist() == [10, 11, 12]
    with pytest.raises(InputError, match="lacks most of its 60 observations"):
        fit(ingest(ratings).split(0.3)[1], init=small_model)
    assert fit(["ratings.csv", "today.csv"], init=small_model, validation=0.2, max_iter=1).shape == small_model.shape
