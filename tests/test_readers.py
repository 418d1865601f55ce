"""Files as people really have them."""

import uuid
from random import Random
from unittest import mock

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import sparse
from conftest import triples
from hypothesis import given
from hypothesis import strategies as st

from qmc_dask import InputError, ingest
from qmc_dask.data import ids
from qmc_dask.ingestion import text
from qmc_dask.ingestion.layout.header_rules import RULES
from qmc_dask.ingestion.layout.heads import Head
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pipeline import read_for
from qmc_dask.parallel.runners import Runner

LINES = [(1, 31, 4), (1, 52, 3.5), (7, 31, 2), (7, 600, 5), (12, 52, 1), (12, 600, 4)]
CLEAN = {(str(row), str(column)): value for row, column, value in LINES}


def spell(pattern, header=""):
    return header + "".join(pattern.format(*line, comma=str(line[2]).replace(".", ",")) for line in LINES)


PLAIN = spell("{},{},{}\n", "user,item,rating\n")


@pytest.mark.parametrize(
    "content",
    [
        spell("{},{},{},964982703\n", "userId,movieId,rating,timestamp\n"),
        spell("{},{},{},964982703\n"),
        spell("{}\t{}\t{}\n"),
        spell("{} {} {}\n"),
        spell("  {}   {} \t{} \n"),
        spell("{}::{}::{}::978300760\n"),
        spell("{}|{}|{}\n"),
        spell("{}\t{}\t{}\n", "user_id:token\titem_id:token\trating:float\n"),
        spell("{1},{0},{2}\n", "movie,user,rating\n"),
        spell("{2};{0};{1}\n", "Rating;User-ID;ISBN\n"),
        spell("{};{};{comma}\n", "USER;ITEM;RATING\n"),
        spell('{},{},"{comma}"\n'),
        spell('"{}","{}","{}"\n'),
        spell("{}, {}, {}\n", "who, what, liking\n"),
        spell("{}.0,{}.0,{}\n"),
        spell("9,{},{},{}\n", ",user,item,rating\n"),
        '"user" "item" "rating"\n' + "".join(f'"{k}" {a} {b} {c}\n' for k, (a, b, c) in enumerate(LINES)),
        spell("{1},{0},{2}\n", "item,user,rating,\n"),
        spell("{},{},9,{}\n", "user_id,item_id,rating_id,rating\n"),
        spell("{:.18e} {:.18e} {:.18e}\n"),
        PLAIN + "# 2,11,5\n",
        spell("{},{},{},,\n", "user,item,rating,,\n"),
        spell('{},{},{},"a, b\nc"\n', "user,item,rating,review\n"),
        spell("{},{},{},\n", "user,item,rating\n"),
        spell('{}, "{}", {}, "a, ""b"""\n', "user, item, rating, review\n"),
        spell("{},{},{},a;b;c\n", "user,item,rating,tags\n"),
        spell("{1} {0} {2}\n", "# item user rating\n"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\n\n  \n,,\n"),
        "My film ratings\n\n" + PLAIN,
        "Ratings,,\nExported,2024,\n,,\n" + PLAIN,
        "# made by hand\n" + spell("{},{},{}\n"),
        "sep=,\n" + PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        spell("{},{},{},café\n", "user,item,rating,note\n").encode("latin-1"),
    ],
)
def test_every_spelling_gives_the_same_observations(read, content):
    data = read(content)
    assert triples(data) == CLEAN
    assert data.shape == (3, 3)


def test_what_was_recognised_is_reported(read, capsys):
    read(spell("{}\t{}\t{}\n"), progress=True)
    assert "separated by tabs, no header, row = field 1, column = field 2, value = field 3" in capsys.readouterr().err


@pytest.mark.parametrize("piece", [2**25, 37])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("5\t9\tgood", "'good' is not a number"),
        ("5\t9", "expected 3 fields"),
        ("\t9\t4", "id is empty"),
        ("5\t9\tinf", "not a number"),
    ],
)
def test_a_bad_line_is_named(read, monkeypatch, piece, line, cause):
    monkeypatch.setattr(text, "PIECE_BYTES", piece * 20)
    lines = [f"{k}\t{k % 50}\t{k % 5}" if k % 100 else "" for k in range(1000)]
    lines[733] = line
    with pytest.raises(InputError, match=rf"data\.csv, line 734: .*{cause}") as error:
        read("\n".join(lines))
    assert repr(line) in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (spell("{},{},{},978300760\n", "user,item,rating\n"), "3 names, but the lines have 4"),
        (spell("{},{},{}\n", "item,user,rating,timestamp\n"), "4 names, but the lines have 3"),
        ('user,item,rating,title\n1,2,3,Up\n1,3,4,"Weird Al\n2,3,5,Heat\n2,4,1,Jaws\n', "line 3: a quote opens"),
        ('user,item,rating,title\n1,2,3,"Up\n1,3,4,12" Mix\n2,3,5,Heat\n', "line 2: a quote opens"),
        ("%%MatrixMarket matrix coordinate real symmetric\n3 3 3\n1 1 2\n2 1 3\n", "promises 3"),
        ("user,item,rating\n", "only a header"),
        ("a,x,4\nb,y,4\n", "Every value is 4"),
        ("a,x,NA\nb,y,\n", "missing"),
        ("1,2,good\n1,3,4\n2,3,5\n", "line 1"),
        ("1,2\n1,3,4\n2,3,5\n2,4,5\n", "line 1"),
        ("ann,Up, the film,3\nbo,Up,4\ncy,Up,5\ndi,Up,5\n", "line 1"),
        ("user,item,rating\n1,9.78E+12,3\n2,9.78E+12,4\n", "line 2: a spreadsheet has rounded"),
        ("1,2,964982703,4\n1,3,964982755,5\n", "fourth field"),
        ("0,11,21,4\n1,11,22,5\n2,12,21,3\n3,12,22,3\n", "fourth field"),
        ("user,item,answer\na,x,agree\nb,y,disagree\n", "--levels agree,disagree"),
        ('a;x;"1,250"\nb;y;3\n', "--decimal"),
        ("s,d,age,dept,y\n1,2,3,4,5\n", "--row NAME"),
        ("user,item,rating,score\n1,2,3,4\n", "--value"),
        ("id,q1,q2\n" + "".join(f"{k},{k % 5 + 1},{k % 4 + 1}\n" for k in range(30)), "--wide"),
        ("".join(f"{k},{k % 9},{[1, 2, 3, 4, 5, 99][k % 6]}\n" for k in range(60)), "looks like answers.*--wide"),
        ("".join(f"{k},i{k % 9},{[1, 2, 3, 4, 5, 99][k % 6]}\n" for k in range(60)), "--missing=99"),
        ("".join(f"u{k},i{k % 9},{[1, 2, 3, 4, 5, -9][k % 6]}\n" for k in range(60)), "--missing=-9"),
        ("".join(f"u{k},i{k % 9},{99 if k % 6 else k / 5000}\n" for k in range(50000)), "--missing=99"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not text"),
        ("1,2," + "3" * 2**25, "longer than the limit"),
        ("%%MatrixMarket matrix coordinate real general\n1000000000000 5 1\n1 1 2\n", "limit"),
        ("%%MatrixMarket matrix array real general\n90000000 90000000\n1\n", "more than the file can hold"),
        ("%%MatrixMarket matrix coordinate real general\n5 5 3\n1 1 2\n2 2 3\n", "promises 3"),
        ("%%MatrixMarket matrix coordinate real general\n5 5 2\n1 1 2\n6 2 3\n", "line 4: .*from 1 to 5"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.fixture
def read_pairs(tmp_path):
    """As `read`, for a file of which only the ids matter."""

    def run(content):
        (tmp_path / "pairs.csv").write_text(content)
        return read_for(Runner(), tmp_path / "pairs.csv", Options(as_is=True, pairs=True), None)

    return run


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.judge.__name__)
def test_each_header_rule_is_the_first_to_decide_its_example(rule):
    grid = [line.split(",") for line in rule.example.split(" / ")]
    head, tables = Head.of(grid, len(grid[-1]), rule.options), "wide" if rule.options.wide else "long"

    def decides(candidate):
        try:
            return candidate.tables in ("all", tables) and candidate.judge(head) is not None
        except InputError:
            return True

    assert next(filter(decides, RULES)) is rule


def test_a_wide_header_with_too_many_names(read):
    with pytest.raises(InputError, match="4 names, but the lines have 3 fields"):
        read("My table\n,0,1,2\n1,2,NA\n2,3,2\n", wide=True)


def test_ids_may_start_like_a_comment(read):
    assert triples(read("# A note\n#1,a,3\n2,a,5\n")) == {("#1", "a"): 3, ("2", "a"): 5}


def test_utf8_may_first_show_after_the_head(read, monkeypatch):
    monkeypatch.setattr(text, "HEAD_BYTES", len(PLAIN))
    assert triples(read(PLAIN + "1,Amélie,2\n")) == CLEAN | {("1", "Amélie"): 2}


def test_a_given_decimal_mark_is_held_to(read):
    assert read("a;x;1.250,5\nb;x;3,5\n", decimal=",").levels.tolist() == [3.5, 1250.5]
    assert read("a;x;1,250.5\nb;x;3.5\n", decimal=".").levels.tolist() == [3.5, 1250.5]
    for value, mark in [("3.5", ","), ("3,5", ".")]:
        with pytest.raises(InputError, match=r"line 2: .*decimal mark"):
            read(f"a;x;4\nb;x;{value}\n", decimal=mark)


def test_missing_values_are_counted(read):
    data = read(PLAIN + "1,600,\n7,52,NA\n12,31,99\n", missing=99)
    assert (triples(data), data.summary()["missing"]) == (CLEAN, 3)


def test_the_last_duplicate_wins(tmp_path):
    for name, value in [("b.csv", 5), ("a.csv", 4)]:
        (tmp_path / name).write_text(f"a,x,3\na,x,{value}\n{name},y,1\n")
    (tmp_path / "README.md").write_text("About these files")
    for source, last in [(tmp_path, 5), (tmp_path / "*.csv", 5), ([tmp_path / "b.csv", tmp_path / "a.csv"], 4)]:
        data = ingest(source)
        assert (triples(data)["a", "x"], data.duplicates) == (last, 3)


def test_ids_stay_exact(read):
    names = [
        "1",
        "4294967297",
        "9007199254740992",
        "9007199254740993",
        "9999999999999999999",
        str(uuid.UUID(int=5)),
        "007",
        "7",
        "NA",
        "José",
    ]
    data = read("".join(f'"81";"{name}";"{k % 3}"\n' for k, name in enumerate(names)).encode("latin-1"))
    assert sorted(data.column_ids) == sorted(names)
    assert ingest(([196, 196.0, "196", 2**53 + 1], [1, 2, 3, 4], [1, 2, 3, 4])).row_ids.tolist() == [196, 2**53 + 1]
    for floats in (np.array([1.0, 2.0**54]), np.array([1, 2**25], np.float32)):
        with pytest.raises(InputError, match="float"):
            ingest((floats, [1, 2], [1, 2]))


def test_levels(read):
    assert read(PLAIN, levels="1,2,3,3.5,4,4.5,5").levels.tolist() == [1, 2, 3, 3.5, 4, 4.5, 5]
    data = read("a,x,Agree\nb,x,none\nb,y,\n", levels="none,neutral,agree")
    assert (triples(data), data.levels.tolist()) == (
        {("a", "x"): "agree", ("b", "x"): "none"},
        ["none", "neutral", "agree"],
    )
    with pytest.raises(InputError, match=r"line 3: the value 3\.5 is not one of the levels"):
        read(PLAIN, levels=[1, 2, 3, 4, 5])


def test_netflix_layouts(tmp_path, read, monkeypatch):
    films = {17: "40213,4,2005-03-02\n6,3,2005-01-01\n", 2: "6,5,2004-02-02\n"}
    expected = {("40213", "17"): 4, ("6", "17"): 3, ("6", "2"): 5}
    (tmp_path / "set").mkdir()
    for film, lines in films.items():
        (tmp_path / "set" / f"mv_{film:07}.txt").write_text(f"{film}:\n{lines}")
    assert triples(ingest(tmp_path / "set")) == expected
    monkeypatch.setattr(text, "PIECE_BYTES", 16)
    assert (
        triples(read("".join(f"{film}:\n{lines}" for film, lines in films.items()).replace("\n", "\r\n"))) == expected
    )
    with pytest.raises(InputError, match="line 3"):
        read("17:\n1,4,2005-03-02\n2,x,2005-03-02\n")
    with pytest.raises(InputError, match="pairs to predict"):
        read("17:\n40213,2005-03-02\n")


SURVEY = "id,q1,q2,q3,age,town\n" + "".join(
    f"{100 + k},{k % 5 + 1},{['', 2, 99, 5][k % 4]},{k % 3 + 2},{20 + k},Bath\n" for k in range(24)
)


def test_wide_tables(read):
    data = read("Staff survey\n" + SURVEY, wide=True, drop="age,town", missing=99)
    assert (data.shape, len(data), data.summary()["missing"]) == ((24, 3), 60, 12)
    assert triples(data)["101", "q2"] == 2
    assert triples(read(SURVEY, wide=True, items="q1:q3", missing=[99])) == triples(data)
    for options, cause in [
        ({}, "--wide"),
        ({"wide": True}, "line 4: in column 'q2', the value 99"),
        ({"wide": True, "items": "q1:q3"}, "--missing"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(SURVEY, **options)


SMALL = pd.DataFrame({"a": [1, 3], "b": [2, None]}, index=[7, 5])
SMALL_CLEAN = {("7", "a"): 1, ("7", "b"): 2, ("5", "a"): 3}


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\n7,1,2,\n5,3,,\n",
        "b,a,respondent\n2,1,7\n,3,5\n",
        "#,a,b\n7,1,2\n5,3,\n",
        "No.,a,b\n7,1,2\n5,3,\n",
        ",id,a,b\n0,7,1,2\n1,5,3,\n",
        ",id,a,b\n,7,1,2\n,5,3,\n",
        ",,a,b\n,7,1,2\n,5,3,\n",
        "Survey,2024,\nExported by,Ann,\nid,a,b\n7,1,2\n5,3,\n",
    ],
)
def test_every_spelling_of_a_wide_table(read, content):
    assert triples(read(content, wide=True)) == SMALL_CLEAN


@pytest.mark.parametrize(
    "frame", [SMALL, SMALL.rename_axis("shop"), SMALL.rename_axis("id").reset_index().set_axis([9, 2])]
)
def test_an_index_is_never_an_item(tmp_path, frame):
    frame.to_parquet(tmp_path / "a.parquet", index=True)
    frame.to_excel(tmp_path / "a.xlsx", startcol=1, index_label="id" if frame.index.name else None)
    for source in (frame, pa.Table.from_pandas(frame, preserve_index=True), *tmp_path.iterdir()):
        assert triples(ingest(source, wide=True)) == SMALL_CLEAN


def test_a_column_without_a_name_is_not_dropped_silently(read):
    with pytest.raises(InputError, match="--drop 3"):
        read("id,a,,b\n7,1,4,2\n5,3,4,\n", wide=True)


def test_a_line_of_totals_is_no_respondent(read):
    with pytest.raises(InputError, match="line 4: 'Average' looks like a summary"):
        read("id,a,b\n7,1,2\n5,3,\nAverage,2,2\n", wide=True)
    with pytest.raises(InputError, match="line 8: 'Total' looks like a summary"):
        read(PLAIN + "Total,1366,19.5\n")


def test_scales_tell_a_group_code_from_an_easy_item(read):
    def survey(low):
        return "".join(f"{k % 6 + 1},{k % 2 + low},{k * 5 % 6 + 1},{k // 2 % 6 + 1}\n" for k in range(240))

    few = "".join(survey(5).splitlines(keepends=True)[:30])
    assert read(few, wide=True).levels.tolist() == [1, 2, 3, 4, 5, 6]
    assert read(survey(1), wide=True).scales["1"].kind == "binary"


def test_frames_with_unusual_columns():
    frame = pd.DataFrame(LINES, columns=["user", "item", "rating"])
    assert triples(ingest(frame.set_index("user", drop=False).assign(extra=[np.ones(2), *"abcde"]))) == CLEAN
    with pytest.raises(InputError, match="neither numbers nor text"):
        ingest(frame.assign(item=[[1]] * 6))
    votes = pd.DataFrame({"a": [True, False], "b": [None, True]}, dtype="boolean")
    assert triples(ingest(votes, wide=True)) == {("0", "a"): 1, ("1", "a"): 0, ("1", "b"): 1}


def test_wide_tables_without_ids_are_numbered_across_pieces(read, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 200)
    monkeypatch.setattr("qmc_dask.ingestion.scan.PIECE", 10)
    matrix = np.random.default_rng(0).integers(1, 6, (90, 4))
    assert triples(read(pd.DataFrame(matrix).to_csv(header=False, index=False), wide=True)) == triples(ingest(matrix))


def test_matrices_keep_their_shape_and_stored_zeros(tmp_path):
    matrix = scipy.sparse.coo_array(([0.0, 2.0, 1.0], ([0, 1, 1], [2, 0, 3])), shape=(3, 7))
    full = np.full((3, 7), np.nan)
    full[matrix.coords] = matrix.data
    scipy.io.mmwrite(tmp_path / "m.mtx", matrix)
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix.tocsr())
    sparse.save_npz(tmp_path / "p.npz", sparse.COO.from_numpy(full, fill_value=np.nan))
    np.save(tmp_path / "m.npy", full)
    for source in [
        matrix,
        matrix.tocsc(),
        sparse.COO.from_numpy(full, fill_value=np.nan),
        full,
        np.ma.masked_invalid(full),
        *tmp_path.iterdir(),
    ]:
        data = ingest(source)
        assert (triples(data), data.shape) == ({("0", "2"): 0, ("1", "0"): 2, ("1", "3"): 1}, (3, 7))
    with pytest.raises(InputError, match="missing=0"):
        ingest(matrix.toarray())
    assert len(ingest(matrix.toarray(), missing=0)) == 2


def test_a_symmetric_matrix_is_mirrored(read):
    data = read("%%MatrixMarket matrix coordinate integer symmetric\n% note\n2 2 2\n1 1 3\n2 1 4\n")
    assert triples(data) == {("0", "0"): 3, ("1", "0"): 4, ("0", "1"): 4}


def test_urls():
    with fsspec.open("memory://ratings/a.csv", "w") as file:
        file.write(PLAIN)
    assert triples(ingest("memory://ratings/*.csv", "memory://ratings.zarr")) == CLEAN


def test_weights(read):
    data = read("user,item,rating,trust\na,x,1,2\nb,x,2,0.5\nc,x,3,0\n", weight="trust")
    assert data.to_frame()["weight"].tolist() == [2, 0.5]
    with pytest.raises(InputError, match="weight"):
        ingest(([1, 2], [1, 1], [1, 2], [1, -1]))


def write_excel(frame, path):
    frame.to_excel(path, index=False, startrow=2, startcol=1)


WRITERS = {
    ".csv": lambda frame, path: frame.to_csv(path, index=False),
    ".tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    ".txt": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16"),
    ".parquet": lambda frame, path: frame.to_parquet(path, row_group_size=3),
    ".xlsx": write_excel,
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("layout", [*WRITERS, "pandas", "arrow", "dask", "tuple"])
def test_any_table_in_any_layout_order_and_pieces(tmp_path, layout, seed):
    random, folder = Random(f"{layout} {seed}"), tmp_path
    wide, stored, pieces, numeric = seed % 2 == 1, random.random() < 0.4, random.randint(1, 4), random.random()

    def name():
        odd = "".join(random.choices('ab0 é,";-', k=random.randint(1, 4)))
        return str(random.randint(-5, 2**40)) if random.random() < 2 * numeric - 0.5 else f"x{odd}y"

    rows, columns = ([name() for _ in range(random.randint(1, 7))] for _ in range(2))
    table = {(random.choice(rows), random.choice(columns)): random.randint(-4, 4) / 2 for _ in range(25)}
    entries = list(table.items())
    frame = pd.DataFrame([(*pair, value) for pair, value in entries], columns=["user", "item", "rating"])
    wide = wide and layout != "tuple"
    frame = (
        frame.pivot(index="user", columns="item", values="rating").reset_index()
        if wide
        else frame.iloc[:, random.sample(range(3), 3)]
    )
    if layout in WRITERS:
        source = [folder / f"{k}{layout}" for k in range(min(pieces, len(frame)))]
        for k, path in enumerate(source):
            WRITERS[layout](frame.iloc[k::pieces], path)
    else:
        makers = {"pandas": frame.copy, "arrow": lambda: pa.table(frame), "dask": lambda: dd.from_pandas(frame, pieces)}
        source = makers.get(layout, lambda: (frame["user"], frame["item"], frame["rating"]))()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("scan.PIECE", "merge.STORED_CHUNK", "merge.MEMORY_CHUNK"):
            patch.setattr(f"qmc_dask.ingestion.{name}", 8)
        patch.setattr(text, "PIECE_BYTES", 160)
        patch.setattr("qmc_dask.ingestion.pipeline.HELD", seed % 3)
        assert triples(ingest(source, folder / "out.zarr" if stored else None, wide=wide, as_is=True)) == table


@pytest.mark.parametrize("pattern", ["u{},{},{}\n", "{},{},{:.1f}\n", "{},{},{},964982703\n"])
def test_pandas_numbered_header_is_no_observation(read, pattern):
    header = ",".join(map(str, range(pattern.count(",") + 1))) + "\n"
    assert triples(read(spell(pattern, header))) == triples(read(spell(pattern)))
    assert triples(read(pd.DataFrame(LINES).to_csv())) == CLEAN


def test_a_numbered_header_that_could_be_an_observation(read):
    content = spell("{},{},{}\n", "0,1,2\n")
    with pytest.raises(InputError, match="--header or --no-header"):
        read(content)
    assert triples(read(content, header=True)) == CLEAN
    assert triples(read(content, header=False)) == CLEAN | {("0", "1"): 2}


@pytest.mark.parametrize(
    ("content", "n"),
    [("user,title\nann,Up\n", 1), ("Name,Show\nann,Up\n", 1), ("ann,Up\nbo,Heat\n", 2), ("who,what\n7,8\n", 1)],
)
def test_headers_of_pairs(read_pairs, content, n):
    assert len(read_pairs(content)) == n


@pytest.mark.parametrize("content", ["ann,Up\nbo,1917\n", "new,new\n1,2\n3,4\n"])
def test_a_first_pair_is_never_dropped_on_a_guess(read_pairs, content):
    with pytest.raises(InputError, match="--header or --no-header"):
        read_pairs(content)


@pytest.mark.parametrize("size", [600, 20_000])
@pytest.mark.parametrize("codes", [(98, 99), (-99, 99), (-9, -8, -7)])
def test_several_missing_codes_among_real_values(size, codes):
    values = np.random.default_rng(0).uniform(0, 5, size)
    values[::10] = np.resize(codes, size // 10)
    source = np.arange(size) // 30, np.arange(size) % 30, values
    with pytest.raises(InputError, match="--missing"):
        ingest(source)
    assert len(ingest(source, missing=codes)) == size - size // 10


@pytest.mark.parametrize("content", ["id,q1,q2\n1,5,2\n2,1,3\n", "respondent,calm,glad\n11,3,4\n12,5,1\n13,1,5\n"])
def test_a_short_wide_table_does_not_pass_as_long(read, content):
    with pytest.raises(InputError, match="--wide"):
        read(content)


def test_an_accent_is_one_id_however_it_is_encoded(read):
    assert triples(read("Jos\u00e9,x,1\nJose\u0301,y,2\n")) == {("José", "x"): 1, ("José", "y"): 2}


def test_a_part_without_the_header_is_not_read_in_another_order(tmp_path):
    (tmp_path / "a.csv").write_text("movie,user,rating\n31,1,4\n")
    (tmp_path / "b.csv").write_text("52,7,3\n")
    with pytest.raises(InputError, match="disagree on their columns"):
        ingest(tmp_path)
    assert triples(ingest(tmp_path, row=2, column=1, value=3)) == {("1", "31"): 4, ("7", "52"): 3}


@pytest.mark.parametrize("keys", [["item"], ["rating", "user"], ["year"]])
def test_partitioned_parquet(tmp_path, keys):
    frame = pd.DataFrame(LINES, columns=["user", "item", "rating"]).assign(year=[2020, 2021] * 3)
    frame.to_parquet(tmp_path / "set", partition_cols=keys)
    assert triples(ingest(tmp_path / "set")) == triples(ingest(tmp_path / "set/**/*.parquet")) == CLEAN


def test_partitioned_text_is_refused(tmp_path):
    (tmp_path / "item=3").mkdir()
    (tmp_path / "item=3" / "part.csv").write_text("user,rating,votes\n1,4,7\n2,5,8\n")
    with pytest.raises(InputError, match="folder's name"):
        ingest(tmp_path)


def test_a_large_row_group_is_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("qmc_dask.ingestion.formats.parquet.PIECE", 2)
    frame = pd.DataFrame(LINES, columns=["user", "item", "rating"])
    frame.to_parquet(tmp_path / "good.parquet")
    frame.assign(user=[*"abcd", "", "f"]).to_parquet(tmp_path / "bad.parquet")
    assert triples(ingest(tmp_path / "good.parquet")) == CLEAN
    with pytest.raises(InputError, match="record 5"):
        ingest(tmp_path / "bad.parquet")


def test_the_first_column_of_a_turned_table(read):
    lines = "".join(f"{k},{k % 5 + 1},{k % 3 + 2}\n" for k in range(10))
    assert read("movie,ann,bo\n" + lines, wide=True).column_ids.tolist() == ["ann", "bo"]
    assert read("user1,user2\n1,2\n2,4\n4,1\n", wide=True).column_ids.tolist() == ["user1", "user2"]


def test_line_numbers_that_repeat_are_no_ids(tmp_path):
    twice = pd.concat([SMALL.reset_index(drop=True)] * 2)
    assert ingest(twice, wide=True).shape == (4, 2)
    twice.to_csv(tmp_path / "a.csv")
    twice.to_parquet(tmp_path / "a.parquet")
    for name, position in [("a.csv", 1), ("a.parquet", 3)]:
        with pytest.raises(InputError, match=f"--drop {position}"):
            ingest(tmp_path / name, wide=True)
        assert ingest(tmp_path / name, wide=True, drop=position).shape == (4, 2)


@pytest.mark.parametrize("index", [pd.RangeIndex(7, 3, -2), pd.RangeIndex(7, 3, -2, name="shop")])
def test_an_evenly_spaced_index_keeps_its_ids(tmp_path, index):
    frame = SMALL.set_axis(index)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=1)
    for source in (tmp_path / "a.parquet", pa.Table.from_pandas(frame)):
        assert triples(ingest(source, wide=True)) == SMALL_CLEAN


def test_a_dask_frame_keeps_an_index_with_late_gaps():
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (300, 2)), columns=["a", "b"]).drop(index=250)
    assert triples(ingest(dd.from_pandas(frame, 2), wide=True)) == triples(ingest(frame, wide=True))


def test_an_index_or_partition_is_not_taken_by_position(tmp_path):
    frame = pd.DataFrame(LINES, columns=["a", "b", "c"])
    frame.set_index("a").to_parquet(tmp_path / "indexed.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["a"])
    for source in list(tmp_path.iterdir()):
        with pytest.raises(InputError, match="position says nothing"):
            ingest(source)
        assert triples(ingest(source, row="a", column="b", value="c")) == CLEAN
    dd.from_pandas(frame, 2).to_parquet(tmp_path / "dask")
    assert triples(ingest(tmp_path / "dask")) == CLEAN


def test_a_line_without_answers_keeps_its_number(read):
    assert read("q1,q2\n1,2\n,\n3,4\n,\n", wide=True).row_ids.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (",4,2\n" + "".join(f"{k % 5 + 1},{k % 3 + 1},{k % 4 + 2}\n" for k in range(30)), "--no-header"),
        ("ann,1,2\nbo,,3\ncy,4,4\n", "--no-header"),
        ("id,a,b,c\n7,1,2\n5,3,4\n6,3,1\n", "4 names"),
        ("id,1.0,1,2\n7,1,2,3\n", "same name .'1'"),
    ],
)
def test_refusals_of_wide_tables(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, wide=True)


def test_a_second_level_of_an_index_is_no_item():
    with pytest.raises(InputError, match="'wave' is no item"):
        ingest(SMALL.assign(wave=[1, 2]).set_index("wave", append=True), wide=True)


def test_wide_parts_must_all_have_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    (tmp_path / "b.csv").write_text("2,2\n3,1\n")
    with pytest.raises(InputError, match="disagree"):
        ingest(tmp_path, wide=True)


def test_an_ordered_category_declares_its_levels():
    answers = pd.Categorical(["lo", "hi", "lo"], ["lo", "mid", "hi"], ordered=True)
    frame = pd.DataFrame({"user": [1, 2, 3], "item": [1, 1, 2], "rating": answers})
    assert ingest(frame).levels.tolist() == ["lo", "mid", "hi"]


def test_small_clean_tables_are_not_suspected(read):
    assert len(read("q0,q1,q2,q3,q4\n2,5,2,,0\n2,,9,3,0\n1,4,10,4,0\n", wide=True)) == 13
    assert len(read("user,item,rating\n0,1,3\n0,2,10\n2,0,8\n2,1,2\n")) == 4
    assert read("flu,COVID\n1,2\n2,3\n3,1\n", wide=True).shape == (3, 2)


def test_pairs_beside_other_columns(read_pairs):
    assert triples(read_pairs("rating,u,i\n5,1,10\n")).keys() == {("1", "10")}
    with pytest.raises(InputError, match="--row NAME"):
        read_pairs("Id,u,i\n0,1,10\n1,2,20\n")


def test_a_partition_of_a_wide_table_is_no_item(tmp_path):
    SMALL.assign(wave=[1, 2]).to_parquet(tmp_path, partition_cols=["wave"], index=True)
    with pytest.raises(InputError, match="partitioned by 'wave'"):
        ingest(tmp_path, wide=True)
    assert triples(ingest(tmp_path, wide=True, drop="wave")) == SMALL_CLEAN


@pytest.mark.parametrize("kind", [int, float, object, str])
def test_an_array_of_entries_is_not_taken_for_a_matrix(ratings, kind):
    array = ratings.to_numpy().astype(kind)
    with pytest.raises(InputError, match="row=1, column=2, value=3"):
        ingest(array)
    assert triples(ingest(array[:, ::-1], row=3, column=2, value=1)) == triples(ratings)
    assert triples(ingest(ratings.to_records(index=False))) == triples(ratings)


def test_nor_is_one_that_is_wider_turned_or_repeated(ratings):
    for array in (ratings.assign(time=1.6e9, weight=1).to_numpy(), ratings.to_numpy().T, np.tile(ratings, (3, 1))):
        with pytest.raises(InputError, match=r"or (be )?the matrix itself"):
            ingest(array)


def test_a_narrow_matrix_of_answers_is_a_matrix():
    answers = np.random.default_rng(0).integers(1, 6, (80, 3)).astype(float)
    assert ingest(answers).shape == (80, 3)
    answers[2, 1] = np.nan
    assert ingest(answers[:6]).shape == (6, 3)
    assert len(ingest(np.array([[4, 2, 0, 1], [5, 0, 0, 2], [1, 3, 0, 5], [0, 1, 4, 4]]), missing=0)) == 11
    assert len(ingest(np.array([[5, 3, np.nan, 1], [4, 2, np.nan, 1], [1, 1, 2, 5], [1, 4, 4, np.nan]]))) == 13


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "lil", "dok", "dia", "bsr"])
def test_no_sparse_format_invents_entries(form):
    matrix = scipy.sparse.coo_array(([3.0, 2.0, 1.0], ([0, 1, 3], [2, 0, 3])), shape=(4, 6))
    data = ingest(matrix.tobsr((2, 3)) if form == "bsr" else matrix.asformat(form))
    assert (triples(data), data.shape) == ({("0", "2"): 3, ("1", "0"): 2, ("3", "3"): 1}, (4, 6))


def test_repeats_in_a_sparse_matrix_are_terms_of_one_entry():
    matrix = scipy.sparse.coo_array(([1.0, 2.0, 0.0, 2.0], ([0, 0, 1, 1], [1, 1, 0, 1])))
    with pytest.warns(UserWarning, match=r"1 of .* added up"):
        assert (
            triples(ingest(matrix)) == triples(ingest(matrix.tocsr())) == {("0", "1"): 3, ("1", "0"): 0, ("1", "1"): 2}
        )
    assert matrix.nnz == 4


def test_a_sparse_file_with_bad_indices_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", format=b"csr", shape=[2, 2], data=[1.0, 2.0], indices=[0, 1], indptr=[0, 10**9, 2])
    with pytest.raises(InputError, match="cannot be read"):
        ingest(tmp_path / "a.npz")


def test_an_id_beside_an_item_and_a_response_is_the_row(read, ratings):
    content = ratings[["item", "rating", "user"]].to_csv(index=False, header=["item", "resp", "id"])
    assert triples(read(content)) == triples(ratings)


def test_a_guess_that_makes_most_lines_duplicates_is_refused(read, parts):
    content = parts[1].to_frame()[["value", "column", "row"]].to_csv(index=False, header=["x", "item", "y"])
    with pytest.raises(InputError, match=r"are duplicates .*row = 'x'"):
        read(content)


@pytest.mark.parametrize("time", ["1600000000", "1600000000123", "1600000000.25", "20200913"])
def test_times_are_not_taken_for_values(read, time):
    with pytest.raises(InputError, match="holds times"):
        read(f"1,31,{time}\n2,52,{time.replace('3', '4')}\n")


@pytest.mark.parametrize("names", [{}, {"row": "judgeId", "column": "postId"}])
def test_a_name_in_the_header_may_be_a_level_too(read, names):
    content = "postId\tjudgeId\tuseful\tusefulness\n7\ta\t\tUSEFUL\n8\ta\t\tUSELESS\n8\tb\t\tUSEFUL\n"
    if names:
        data = read(content, levels="USELESS,USEFUL", value="usefulness", **names)
        assert triples(data) == {("a", "7"): "USEFUL", ("a", "8"): "USELESS", ("b", "8"): "USEFUL"}
    else:
        with pytest.raises(InputError, match="Cannot tell which columns to use among 'postId'"):
            read(content, levels="USELESS,USEFUL")
    assert triples(read("user,item,liked\na,x,liked\nb,x,not\n", levels="not,liked")).keys() == {("a", "x"), ("b", "x")}


@pytest.mark.parametrize("kind", [pa.string_view(), pa.large_string(), pa.string()])
@pytest.mark.parametrize("as_dictionary", [False, True])
def test_text_in_any_arrow_type(kind, as_dictionary):
    def column(words):
        return pa.DictionaryArray.from_arrays([0, 1], pa.array(words, kind)) if as_dictionary else pa.array(words, kind)

    table = pa.table({"user": column(["a", "b"]), "item": column(["7", "x"]), "rating": column(["lo", "hi"])})
    assert triples(ingest(pa.concat_tables([table] * 2), levels="lo,hi")) == {("a", "7"): "lo", ("b", "x"): "hi"}


@pytest.mark.parametrize("levels", [["never", "seldom", "often", "always"], [1, 2, 3, 4]])
def test_a_store_keeps_its_levels_when_it_is_read_again(tmp_path, levels):
    entries = [1, 2, 3], [1, 1, 2], [levels[0], levels[2], levels[1]]
    first = ingest(entries, tmp_path / "a.zarr", levels=levels)
    for again in (ingest(tmp_path / "a.zarr", tmp_path / "b.zarr"), ingest([first, tmp_path / "b.zarr"])):
        assert (again.levels.tolist(), again.labels.levels.declared, triples(again)) == (levels, True, triples(first))
    assert ingest(first, missing=levels[1]).levels.tolist() == [levels[0], *levels[2:]]


def test_a_part_keeps_the_levels_of_the_whole_when_it_is_read_again(ratings):
    part = ingest(ratings).split(0.05)[1]
    assert not part.tally.level_counts.all()
    assert ingest(part, as_is=True).levels.tolist() == [1, 2, 3, 4, 5]


def test_a_tiny_frame_of_answers_does_not_pass_as_long():
    with pytest.raises(InputError, match="--wide"):
        ingest(pd.DataFrame({"calm": [1, 2, 2, 5], "glad": [2, 2, 3, 4], "sad": [5, 4, 4, 1]}))


def test_a_decimal_comma_does_not_change_a_workbooks_numbers(tmp_path):
    pd.DataFrame({"user": [1, 2], "item": [1, 1], "rating": [1.125, "2,5"]}).to_excel(tmp_path / "a.xlsx", index=False)
    assert ingest(tmp_path / "a.xlsx", decimal=",").levels.tolist() == [1.125, 2.5]


@pytest.mark.parametrize("slip", ["ANN", "ann.", "ａｎｎ"])
def test_ids_that_look_alike_are_kept_apart_and_pointed_out(read, slip):
    with pytest.warns(UserWarning, match="1 of the row ids differ from another only in letter case"):
        assert read(f"ann,x,1\nbo,x,2\n{slip},y,3\n").n_rows == 3


def test_a_folder_of_films_is_read_as_their_combined_file_and_faults_keep_their_place(tmp_path):
    films = {"a.txt": "1:\n7,3,2005-01-02\n8,4,2005-01-03", "b.txt": "2:\r\n7,5,2004-01-02\r\n", "c.txt": "3:\n"}
    for name, content in films.items():
        (tmp_path / name).write_bytes(content.encode())
    assert triples(ingest(tmp_path)) == {("7", "1"): 3, ("8", "1"): 4, ("7", "2"): 5}
    (tmp_path / "c.txt").write_text("3:\n7,1,2005-01-02\n8,good,2005-01-02\n")
    with pytest.raises(InputError, match=r"c\.txt, line 3"):
        ingest(tmp_path)


@given(*[st.sets(st.text("ab", min_size=1, max_size=4))] * 2)
def test_text_ids_are_interleaved_in_order(table, more):
    with mock.patch.object(ids, "RUN", 3):
        runs = ids.interleaved(*(pa.array(sorted(x), pa.string()) for x in (table, more)))
    assert ids.concatenate(runs).to_pylist() == sorted(table | more)
