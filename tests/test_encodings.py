"""Ids are the same whatever the file's encoding, and however their accents are composed."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import triples

import qmc_dask
from qmc_dask import InputError, ingest
from qmc_dask.ingestion import text

NAMES = [
    ("cp1252", ["José", "Zoë", "Müller"]),
    ("cp1252", ["Peña", "Ibáñez"]),
    ("cp1252", ["Søren", "Þór"]),
    ("cp1252", ["Hélène", "Anaïs"]),
    ("cp1252", ["4711º"]),
    ("cp1252", ["£5", "It’s", "€6"]),
    ("cp1250", ["Łukasz", "Wałęsa", "Dvořák"]),
    ("cp1251", ["Иван", "Мария", "Ольга"]),
    ("koi8-r", ["Иван", "Мария", "Ольга"]),
    ("cp1253", ["Γιώργος", "Μαρία"]),
    ("shift_jis", ["田中", "さくら", "鈴木"]),
    ("gbk", ["张伟", "王芳", "李娜"]),
    ("euc-kr", ["김민수", "이영희"]),
    ("utf-8", ["José", "Иван", "田中"]),
]


@pytest.mark.filterwarnings("ignore:.* is read as")
@pytest.mark.parametrize("plain_lines", [0, 40, 4000])
@pytest.mark.parametrize(("encoding", "names"), NAMES, ids=[name for name, _ in NAMES])
def test_the_encoding_is_detected_wherever_it_first_shows(read, monkeypatch, encoding, names, plain_lines):
    monkeypatch.setattr(text, "HEAD_BYTES", 2000)
    monkeypatch.setattr(text, "PIECE_BYTES", 9000)
    users = [f"u{k}" for k in range(plain_lines)] + names * 2
    lines = "".join(f"{user};{k};{k % 5 + 1}\n" for k, user in enumerate(users))
    assert set(read(f"user;item;rating\n{lines}".encode(encoding)).row_ids) == set(users)


def test_a_guess_at_the_encoding_is_shown(read):
    with pytest.warns(UserWarning, match="read as Windows-1251, giving 'Иван,x,1'"):
        read("Иван,x,1\nМария,y,2\n".encode("cp1251"))


def test_a_character_may_straddle_any_cut(read, monkeypatch):
    for size in range(60, 70):
        monkeypatch.setattr(text, "HEAD_BYTES", size)
        monkeypatch.setattr(text, "PIECE_BYTES", size)
        content = "user,item,rating\n" + "ann,x,1\n" * 6 + "é,y,2\n"
        for saved in (content, content.replace("ann,x,1\n", "ann,x,1\n" * 129, 1)):
            assert triples(read(saved)) == {("ann", "x"): 1, ("é", "y"): 2}


def test_text_that_does_not_decode_names_the_option(read):
    with pytest.raises(InputError, match=r"not shift_jis throughout.*--encoding"):
        read(b"a,x,1\nb,\xff\xff,2\n", encoding="shift_jis")


def test_a_list_of_ids_may_be_in_any_encoding(cli, small_model):
    Path("stock.txt").write_text("201\r\n203\r\n", encoding="utf-16")
    top = cli("recommend", "m.zarr", "--include-seen", "--row", 1, "--allow", "stock.txt").splitlines()[1:]
    assert sorted(line.split(",")[1] for line in top) == ["201", "203"]


def decomposed(names):
    return np.array([unicodedata.normalize("NFD", name) for name in names], object)


def test_accents_are_composed_in_ids_names_and_levels(read):
    content = unicodedata.normalize("NFD", "élève,thème,réponse\nJosé,한,très\nZoë,x,peu\n")
    data = read(content, row="élève", column="thème", value="réponse", levels="peu,très")
    assert triples(data) == {("José", "한"): "très", ("Zoë", "x"): "peu"}


def test_ids_that_were_stored_decomposed_are_still_known(ratings, tmp_path):
    """The release did that under PyArrow 18 to 25."""
    ratings["user"] = ratings["user"].map("é{}".format)
    data = ingest(ratings)
    old = replace(data, labels=data.labels._replace(long_ids=decomposed(data.row_ids))).save(tmp_path / "old.zarr")
    new_model, old_model = (qmc_dask.fit(source, solver="variational") for source in (data, old))
    for model in (new_model, old_model):
        assert model.evaluate(old) == pytest.approx(new_model.evaluate(ratings))
        assert model.evaluate(ratings) == pytest.approx(new_model.evaluate(ratings))
        assert model.recommend("é1", seen=old)["column"].tolist() == new_model.recommend("é1")["column"].tolist()
    assert triples(ingest([old, data])) == triples(ratings)
