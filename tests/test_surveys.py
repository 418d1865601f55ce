"""Files from survey programs: SPSS, Stata and Qualtrics."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import qmc_dask
from benchmarks.tables import mixed_table

N = 200
LIKERT = {1: "gar nicht", 2: "kaum", 3: "teils", 4: "eher", 5: "völlig"}
PARTIES = {10: "Rot", 20: "Grün", 30: "Blau", 40: "Gelb"}


@pytest.fixture(params=["sav", "zsav", "dta"])
def labelled(request, cli):
    """A file's name, and the function that reads it. Every seventh q1 has a code that is declared missing."""
    table, is_stata = mixed_table(N, 10), request.param == "dta"
    refused = "r" if is_stata else 99
    frame = pd.DataFrame(
        {
            "id": np.arange(N) + 1.0,
            "q1": table["item0"].astype(object).mask(np.arange(N) % 7 == 0, refused).infer_objects(),
            "q2": table["item1"],
            "q3": table["item2"],
            "party": pd.Series(10.0 + 10 * table["region9"].factorize()[0]).mask(np.arange(N) % 5 == 0),
            "age": table["size5"].round().mask(np.arange(N) % 9 == 0),
            "note": [f"note {k}" for k in range(N)],
            "seen": pd.date_range("2020-01-01", periods=N).date,
        }
    )
    labels = dict.fromkeys(["q1", "q2", "q3"], LIKERT | {refused: "verweigert"}) | {"party": PARTIES}
    described, name = {"variable_value_labels": labels, "column_labels": {"q1": "Erste Frage"}}, f"in.{request.param}"
    if is_stata:
        pyreadstat.write_dta(frame, name, missing_user_values={x: ["r"] for x in ("q1", "q2", "q3")}, **described)
        return name, pyreadstat.read_dta
    missing = {x: [{"lo": 90, "hi": 99}] for x in ("q1", "q2", "q3")}
    pyreadstat.write_sav(frame, name, missing_ranges=missing, compress=request.param == "zsav", **described)
    return name, pyreadstat.read_sav


def test_labels_and_declared_codes_are_read(labelled):
    data = qmc_dask.ingest(labelled[0], wide=True)
    assert (data.scales["q1"].kind, data.scales["q1"].levels.tolist()) == ("ordinal", [*LIKERT.values()])
    assert (data.scales["party"].kind, data.scales["party"].levels.tolist()) == ("unordered", sorted(PARTIES.values()))
    assert data.summary()["missing"] == 29 + 40 + 23
    assert data.summary()["left_alone"] == ["note (text)", "seen (dates)"]
    by_code = qmc_dask.ingest(labelled[0], types={"party": "ordinal"})
    assert by_code.scales["party"].levels.tolist() == [*PARTIES]


def test_complete_writes_codes_and_keeps_the_labels(labelled, cli):
    name, read = labelled
    cli("complete", name, "-o", f"out{name[2:]}")
    (given, before), (filled, after) = read(name), read(f"out{name[2:]}", user_missing=True)
    assert filled.notna().all(axis=None)
    assert filled["q1"].isin(LIKERT).all()
    assert filled["party"].isin(PARTIES).all()
    pd.testing.assert_frame_equal(filled.mask(given.isna()), given, check_dtype=False)
    assert after.variable_value_labels == before.variable_value_labels
    assert after.column_names_to_labels == before.column_names_to_labels
    assert "name the output like the input" in cli("complete", name, "-o", "out.csv", fails=True)


def test_impute_writes_the_programs_own_layout_or_labels(labelled, cli):
    name, read = labelled
    cli("impute", name, "-n", 2, "-o", f"out{name[2:]}")
    long, _ = read(f"out{name[2:]}")
    assert long.columns[0] == ("_mj" if name.endswith("dta") else "Imputation_")
    assert long.groupby(long.columns[0])["q1"].count().tolist() == [N - 29, N, N]
    assert '"kaum"' in cli("impute", name, "-n", 1)


def test_a_damaged_file_is_named(cli):
    with open("bad.sav", "wb") as stream:
        stream.write(b"$FL2 not really")
    assert "bad.sav cannot be read" in cli("complete", "bad.sav", "-o", "out.sav", fails=True)


@pytest.mark.parametrize("n_lines", [2, 3])
@pytest.mark.parametrize("as_words", [False, True])
def test_an_export_with_several_header_lines(cli, n_lines, as_words):
    answers = mixed_table(60, 4).set_axis(["Q1", "Q2_1", "Q2_2", "Q3"], axis=1)
    words = dict(enumerate(["Never", "Rarely", "Sometimes", "Often", "Always"], 1))
    answers = (answers.replace(words) if as_words else answers).astype(object).mask(np.eye(60, 4, dtype=bool))
    about = {"StartDate": "2024-05-01 10:00:00", "Progress": 100, "ResponseId": [f"R_{k}x" for k in range(60)]}
    table = pd.DataFrame(about | {"LocationLatitude": np.resize([51.5, np.nan], 60)}).join(answers)
    further = [[f'How often,\nreally, "{name}"?' for name in table], [f'{{"ImportId":"{name}"}}' for name in table]]
    pd.concat([pd.DataFrame(further[: n_lines - 1], columns=table.columns), table]).to_csv("q.csv", index=False)
    data = qmc_dask.ingest("q.csv", wide=True)
    assert (data.shape, len(data), data.row_ids[0]) == ((60, 4), 236, "R_0x")
    cli("complete", "q.csv", "-o", "out.csv", "--solver", "variational")
    given, filled = pd.read_csv("q.csv"), pd.read_csv("out.csv")
    assert filled.mask(given.isna()).equals(given)
    assert filled.isna().sum().tolist() == [0, 0, 0, 30, 0, 0, 0, 0]
