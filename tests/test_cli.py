"""The command line, from files to results."""

import io
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from conftest import QUICK, SOLVERS, identical, python
from hypothesis import given
from hypothesis import strategies as st

import qmc_dask


@pytest.fixture
def fitted(cli, parts):
    for name, part in zip(("train.csv", "test.csv"), parts, strict=True):
        part.to_frame().to_csv(name, index=False)
    cli("fit", "train.csv", "m.zarr", *QUICK)
    return qmc_dask.load("m.zarr")


def test_help_imports_nothing_heavy():
    code = (
        "import sys\nfrom qmc_dask.cli import main\nmain(['fit', '--help'], standalone_mode=False)\nprint(*sys.modules)"
    )
    assert not {"numpy", "numba", "dask", "pandas", "zarr", "pyarrow", "sklearn"} & set(python(code).split())


def test_from_generated_data_to_errors(cli):
    cli("generate", "quantized", "all.zarr", "--n-rows", 90, "--levels", 3, "--likelihood", "logit")
    cli("split", "all.zarr", "train.zarr", "test.zarr", "--test", 0.2)
    facts = json.loads(cli("info", "train.zarr", "--json"))
    assert (facts["n_rows"], facts["levels"], facts["components"]) == (90, [1, 2, 3], 1)
    cli(
        "fit",
        "train.zarr",
        "m.zarr",
        "--rank",
        3,
        "--solver",
        "log-barrier",
        "--lam",
        "1,0.5",
        "--likelihood",
        "logit",
        "--thresholds=-0.2,0.2",
        "--sigma",
        0.18,
    )
    assert json.loads(cli("info", "m.zarr", "--json"))["thresholds"] == pytest.approx([-0.2, 0.2])
    assert json.loads(cli("evaluate", "m.zarr", "test.zarr", "--json", "--top", 5, "--seen", "train.zarr"))[
        "log_loss"
    ] < np.log(3)
    assert sorted(path.name for path in Path().iterdir()) == ["all.zarr", "m.zarr", "test.zarr", "train.zarr"]


def test_predict(cli, fitted):
    pd.DataFrame({"item": [5, 5, 999], "user": [7, 3, 3]}).to_parquet("pairs.parquet")
    cli("predict", "m.zarr", "pairs.parquet", "-o", "out.csv", "--proba")
    out = pd.read_csv("out.csv")
    assert out.columns.tolist() == ["row", "column", "prediction", "known", "p_1", "p_2", "p_3", "p_4", "p_5"]
    assert (out["row"].tolist(), out["known"].tolist()) == ([7, 3, 3], [True, True, False])
    np.testing.assert_allclose(out["prediction"], fitted.predict([7, 3, 3], [5, 5, 999]))
    for content in ("5:\n7\n3\n999:\n3\n", "5:\n7,2005-01-01\n3,2005-01-01\n999:\n3,2005-01-01\n", "7 5\n3 5\n3 999\n"):
        Path("probe.txt").write_text(content)
        assert cli("predict", "m.zarr", "probe.txt", "--proba") == Path("out.csv").read_text()


def test_recommend_and_similar(cli, fitted):
    cli("recommend", "m.zarr", "train.csv", "-n", 3, "-o", "top.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("top.parquet"), fitted.recommend(n=3, seen="train.csv"))
    Path("new.csv").write_text("zoe,1,5\nzoe,2,1\n")
    Path("stock.txt").write_text("1\n8\n9\n")
    assert (
        len(cli("recommend", "m.zarr", "--fold-in", "new.csv", "--row", "zoe", "--allow", "stock.txt").splitlines())
        == 3
    )
    assert cli("similar", "m.zarr", 4, "-n", 2).startswith("id,neighbour,similarity,rank\n4,")


def test_ids_stay_text_in_csv_and_verbatim_in_parquet(cli):
    safe, risky = ["-5", "+a.b", "@me", "007", 'a"b,c'], ["=1+1", "'x", "-2+3", "@SUM(A1)", "+a b", "''=1"]
    pd.DataFrame({"user": safe + risky, "item": "x", "rating": np.arange(11) % 3}).to_parquet("in.parquet")
    cli("fit", "in.parquet", "m.zarr", *QUICK)
    for out in ("out.csv", "out.parquet"):
        cli("predict", "m.zarr", "in.parquet", "-o", out)
    assert pd.read_csv("out.csv", dtype=str)["row"].tolist() == safe + [f"'{name}" for name in risky]
    assert pd.read_parquet("out.parquet")["row"].tolist() == safe + risky
    assert cli("predict", "m.zarr", "out.csv") == Path("out.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit absent.csv n.zarr", "absent.csv does not exist"),
        ("fit train.csv m.zarr", "--force"),
        ("fit train.csv test.csv --force", "not be replaced"),
        ("fit train.csv test.csv/m.zarr", "cannot be written"),
        ("fit train.csv n.zarr --draws 5", "--solver"),
        ("fit train.csv n.zarr --solver rtrmc --draws 5", "no option draws"),
        ("fit train.csv n.zarr --threads 2 --workers 2", "only one"),
        ("fit m.zarr n.zarr", "is a model, not a store"),
        ("evaluate train.csv test.csv", "not a qmc_dask model"),
        ("predict m.zarr test.csv -o train.csv", "--force"),
        ("predict m.zarr test.csv -o test.csv --force", "also an input"),
        ("recommend m.zarr", "--include-seen"),
        ("split train.csv a.zarr a.zarr", "different paths"),
        ("status m.zarr", "not a job folder"),
    ],
)
def test_mistakes_give_one_message(cli, fitted, arguments, cause):
    assert cause in cli(*arguments.split(), fails=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_fit_resumes_when_rerun(cli, parts, number):
    parts[0].save("data.zarr")
    arguments = ["fit", "data.zarr", "m.zarr", "--solver", "gibbs", "--rank", "2", "--draws", "160"]
    with subprocess.Popen(
        [sys.executable, "-m", "qmc_dask", *arguments, "--checkpoint-every", "0.2"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as process:
        while not Path("m.zarr.checkpoint").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        assert "Saved a checkpoint" in process.stderr.read()
    assert process.returncode == 128 + number
    cli(*arguments)
    assert identical(qmc_dask.load("m.zarr"), qmc_dask.fit(parts[0], solver=qmc_dask.Gibbs(160), rank=2))
    assert not Path("m.zarr.checkpoint").exists()


def test_the_report_is_self_contained_and_escapes_text(cli, parts):
    levels = np.array(["<script>alert(1)</script>", "$\\bad$", "_c", "d", "e"])
    frame = parts[0].to_frame()
    frame.assign(value=levels[frame["value"] - 1]).to_csv("data.csv", index=False)
    cli("fit", "data.csv", "m.zarr", "--levels", ",".join(levels), *QUICK)
    page = cli("report", "m.zarr", "data.csv")
    assert page.count('src="data:image/png') == page.count("src=") == 5  # All rows have like counts.
    assert "<script" not in page
    assert "&lt;script&gt;" in page


@pytest.fixture
def survey():
    rng = np.random.default_rng(0)
    answers = (
        np.digitize(
            np.outer(rng.normal(size=60), rng.choice([-1, 1], 8)) + 0.2 * rng.normal(size=(60, 8)), [-1, -0.3, 0.3, 1]
        )
        + 1
    )
    table = pd.DataFrame(np.where(rng.random(answers.shape) < 0.15, np.nan, answers)).add_prefix("q").astype("Int64")
    table.iloc[7] = pd.NA
    table.insert(0, "id", [f"{k % 50:03}" for k in range(60)])
    return table.assign(note=['café; "fine"\nthanks', None] * 30), answers


def check_completed(table, answers, completed):
    blank = table.iloc[:, 1:9].isna().to_numpy()
    filled = completed.iloc[:, 1:9].to_numpy(int)
    assert completed.columns.tolist() == table.columns.tolist()
    assert (filled[~blank] == answers[~blank]).all()
    assert set(filled[blank]) <= {1, 2, 3, 4, 5}
    assert abs(filled - answers)[blank].mean() < 0.6
    assert completed["note"].isna().tolist() == table["note"].isna().tolist()


def test_complete_changes_only_the_blanks_of_a_text_file(cli, survey):
    text = "Survey 2024\r\n\r\n" + survey[0].to_csv(sep=";", index=False, na_rep="", lineterminator="\r\n")
    Path("in.csv").write_bytes(text.encode("latin-1"))
    cli("complete", "in.csv", "-o", "out.csv", "--drop", "note", *QUICK)
    out = Path("out.csv").read_bytes().decode("latin-1")
    check_completed(*survey, pd.read_csv("out.csv", sep=";", skiprows=2, encoding="latin-1"))
    assert len(out) == len(text) + survey[0].iloc[:, 1:9].isna().sum().sum()
    assert [char for char in out if not char.isdigit()] == [char for char in text if not char.isdigit()]


def test_complete_frames_parquet_and_workbooks(cli, survey):
    table, answers = survey
    check_completed(table, answers, qmc_dask.complete(table, drop="note", solver="variational"))
    expected = qmc_dask.complete(table.set_index("id"), drop="note", expected=True, solver="variational")
    assert (expected["q0"] % 1 != 0).sum() == table["q0"].isna().sum()
    table.to_parquet("in.parquet")
    table.to_excel("in.xlsx", index=False, startrow=1)
    for name in ("parquet", "xlsx"):
        cli("complete", f"in.{name}", "-o", f"out.{name}", "--items", "q0:q7", *QUICK)
    check_completed(table, answers, pd.read_parquet("out.parquet"))
    check_completed(table, answers, pd.read_excel("out.xlsx", header=1, engine="openpyxl"))
    assert openpyxl.load_workbook("out.xlsx").active["A3"].value == "000"


def test_complete_finds_the_table_beside_a_formatted_empty_sheet(cli, survey):
    survey[0].to_excel("in.xlsx", index=False)
    book = openpyxl.load_workbook("in.xlsx")
    book.create_sheet("Empty")["A9999"].number_format = "0.00"
    book.save("in.xlsx")
    cli("complete", "in.xlsx", "-o", "out.xlsx", "--items", "q0:q7", *QUICK)
    check_completed(*survey, pd.read_excel("out.xlsx", engine="openpyxl"))


@pytest.mark.parametrize(
    ("cells", "options", "kind"),
    [
        (pa.array([True, None, False, True]), {"expected": True}, pa.float64()),
        (pa.array([True, None, False, True]), {}, pa.bool_()),
        (pa.array([1.0, None, 2.0, 3.0]).cast(pa.decimal128(3, 1)), {}, pa.decimal128(3, 1)),
        (pa.array(["lo", None, "hi", "lo"], pa.string_view()), {"levels": "lo,hi"}, pa.string()),
        (pa.array(["1", "NA", "2", "1"]).dictionary_encode(), {}, pa.string()),
    ],
)
def test_complete_arrow_columns_of_any_type(cells, options, kind):
    table = pa.table({"a": cells, "b": cells, "empty": pa.nulls(4, pa.float64())})
    filled = qmc_dask.complete(table, solver="variational", **options)
    assert (filled["a"].type, filled["a"].null_count, filled["empty"].null_count) == (
        kind,
        0,
        0 if "levels" in options else 4,
    )
    assert [filled["a"][k].as_py() for k in (0, 2, 3)] == [cells[k].as_py() for k in (0, 2, 3)]


def test_complete_keeps_odd_cells_and_comments(cli):
    Path("in.csv").write_text('id,a,b\n"Al, Big" jr,,12345678901\n# note,,\ny,12345678901,12345678902\n')
    lines = cli("complete", "in.csv", *QUICK).splitlines()
    assert re.fullmatch(r'"Al, Big" jr,1234567890[12],12345678901', lines[1])
    assert lines[2] == "# note,,"


def test_complete_keeps_formulas_and_merged_cells(cli):
    book = openpyxl.Workbook()
    for row in [("id", "a", "b"), ("x", 1, None), ("y", "=B2", 2), ("z", None, 3)]:
        book.active.append(row)
    book.active.merge_cells("B2:C2")
    book.save("in.xlsx")
    cli("complete", "in.xlsx", "-o", "out.xlsx", *QUICK)
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert (sheet["B3"].value, sheet["C2"].value) == ("=B2", None)
    assert sheet["B4"].value in (1, 2, 3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("flags", [[], ["--weight", "trust"], ["--likelihood", "gaussian"]], ids=str)
def test_json_is_strict_and_says_what_the_text_does(cli, ratings, solver, flags):
    ratings.assign(trust=ratings["user"]).to_csv("a.csv", index=False)
    reading = flags if "--weight" in flags else []
    cli("ingest", "a.csv", "a.zarr", *reading)
    cli("fit", "a.zarr", "m.zarr", "--solver", solver, "--rank", 1, "--max-iter", 2, *([] if reading else flags))
    for command in (
        ["info", "a.csv", *reading],
        ["info", "a.zarr", "--no-graph"],
        ["info", "m.zarr"],
        ["evaluate", "m.zarr", "a.zarr", "--top", 2, "--include-seen"],
    ):
        facts = json.loads(cli(*command, "--json"), parse_constant=pytest.fail)
        shown = [line.split()[0] for line in cli(*command).splitlines()]
        assert shown == [name for name, value in facts.items() if value is not None]


@pytest.mark.parametrize(
    "command", ["predict m.zarr ratings.csv --proba", "recommend m.zarr ratings.csv", "similar m.zarr 201"]
)
def test_every_form_of_a_table_of_results(cli, small_model, command):
    printed = pd.read_csv(io.StringIO(cli(*command.split())))
    for name, load in {
        "a.csv": pd.read_csv,
        "a.tsv.gz": pd.read_table,
        "a.parquet": pd.read_parquet,
        "new/A.PARQUET.GZIP": pd.read_parquet,
    }.items():
        cli(*command.split(), "-o", name)
        pd.testing.assert_frame_equal(load(name), printed, check_dtype=False)


def test_help_and_summaries_print_to_a_narrow_encoding(cli):
    qmc_dask.ingest(([1, 2], [1, 1], ["нет", "да"]), "a.zarr", levels="нет,да")
    code = (
        "from qmc_dask.cli import main\n"
        "for words in [[name, '--help'] for name in main.commands] + [['info', 'a.zarr', '--no-graph']]:\n"
        "    main(words, standalone_mode=False)"
    )
    printed = python(code, PYTHONIOENCODING="cp1252")
    assert "--lam" in printed
    assert "\\u0434\\u0430" in printed


def test_a_text_id_may_first_come_in_a_late_batch(cli, small_model, ratings):
    Path("pairs").mkdir()
    late = [ratings, ratings[:2].assign(user="zoe"), ratings, ratings[:2].assign(item="Up"), ratings]
    for k, part in enumerate(late):
        part.to_csv(f"pairs/{k}.csv", index=False)
    cli("predict", "m.zarr", "pairs", "-o", "out.parquet")
    out, pairs = pd.read_parquet("out.parquet"), pd.concat(late).astype(str)
    assert out[["row", "column"]].to_numpy().tolist() == pairs[["user", "item"]].to_numpy().tolist()
    np.testing.assert_allclose(out["prediction"], small_model.predict(pairs["user"], pairs["item"]))


def test_an_unknown_header_is_not_predicted_as_a_pair(cli, ratings):
    named = ratings.assign(user=ratings["user"].map("u{}".format), item=ratings["item"].map("i{}".format))
    qmc_dask.fit(named, solver="variational").save("m.zarr")
    pairs = named[["user", "item"]].to_csv(index=False, header=False)
    Path("a.csv").write_text("who,what\n" + pairs)
    assert "--header or --no-header" in cli("predict", "m.zarr", "a.csv", fails=True)
    assert [len(cli("predict", "m.zarr", "a.csv", flag).splitlines()) for flag in ("--header", "--no-header")] == [
        61,
        62,
    ]
    Path("a.csv").write_text("u99,i999\n" + pairs)
    assert len(cli("predict", "m.zarr", "a.csv").splitlines()) == 62


@pytest.mark.parametrize(
    "kind",
    ["boolean", "bool[pyarrow]", "Int8", "UInt8", "int64[pyarrow]", "float32", "Float32", "category", "string", object],
)
def test_complete_keeps_the_types_of_a_frame(kind):
    rng = np.random.default_rng(0)
    votes = pd.DataFrame(rng.random((20, 4)) < 0.5).add_prefix("q").astype("boolean").mask(rng.random((20, 4)) < 0.2)
    is_boolean = kind in ("boolean", "bool[pyarrow]", "category", object)
    table = (votes if is_boolean else votes.astype("Int8")).astype(kind)
    filled = qmc_dask.complete(table, solver="variational")
    assert filled.dtypes.tolist() == table.dtypes.tolist()
    assert not filled.isna().any(axis=None)
    assert {str(cell) for cell in filled.to_numpy(object).flat} == {
        str(cell) for cell in table.stack().dropna().to_numpy(object)
    }
    expected = qmc_dask.complete(table, solver="variational", expected=True).astype(float).to_numpy()
    assert ((expected % 1 != 0) == votes.isna()).all(axis=None)


def test_complete_fills_a_respondent_without_answers_and_names_an_empty_line(cli):
    Path("in.csv").write_text("a,b,age\n1,2,30\n,,41\n,,\n2,3,52\n3,1,28\n,,\n")
    with pytest.warns(UserWarning, match="lines of empty cells"):
        qmc_dask.complete("in.csv", "out.csv", drop="age", solver="variational")
    assert re.fullmatch(r"a,b,age\n1,2,30\n\d,\d,41\n,,\n2,3,52\n3,1,28\n,,\n", Path("out.csv").read_text())


@given(
    st.lists(st.sampled_from(["", "# a note", "# a,b,c,d,e,f,g", ",,,,,,"]), min_size=12, max_size=12), st.booleans()
)
def test_complete_fills_the_right_lines_among_comments_and_empty_ones(tmp_path_factory, others, ends_in_crlf):
    """Each respondent gives one answer throughout, so a fill that went to another line would show."""
    answers = [(k, 1 + k % 2 * 4) for k in range(36)]
    path, end = tmp_path_factory.mktemp("lines") / "in.csv", "\r\n" if ends_in_crlf else "\n"

    def text(blank):
        lines = ["id,a,b,c,d,e,f"]
        for k, answer in answers:
            lines.append(",".join([f"p{k}", *(blank or str(answer) if j == k % 7 else str(answer) for j in range(6))]))
            lines += [others[k // 3]] if k % 3 == 0 else []
        return end.join(lines) + end

    path.write_bytes(text("NA").encode())
    qmc_dask.complete(path, path.with_name("out.csv"), solver="variational", rank=1, max_iter=5, levels=[1, 5])
    assert path.with_name("out.csv").read_bytes().decode() == text(None)
