"""JSON Lines, as reviews are published."""

import gzip
import json

import pandas as pd
import pytest
from conftest import triples

from qmc_dask import InputError
from qmc_dask.ingestion import text


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


REVIEW = 'It said "5\\",\nand {more}'
STYLES = {
    "stars": lambda k, user, item, value: {
        "review_id": f"r{k}",
        "user_id": user,
        "business_id": item,
        "stars": value,
        "text": REVIEW,
    },
    "overall": lambda k, user, item, value: (
        {"overall": float(value), "reviewerID": user, "asin": item, "reviewerName": "A"}
        | ({"vote": "3", "style": {"Size": [k]}} if k % 5 == 0 else {"style": "plain"})
    ),
    "shuffled": lambda k, user, item, value: dict(
        sorted({"user": user, "item": item, "rating": value}.items(), reverse=k % 2)
    ),
    "mixed": lambda k, user, item, value: {
        "user": str(user) if k % 7 else user,
        "item": item + 0.0,
        "rating": value if k < 50 else str(value),
    },
}


@pytest.mark.parametrize("piece", [2**25, 700])
@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_same_observations(read, ratings, monkeypatch, style, piece):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    content = lines(STYLES[style](k, *entry) for k, entry in enumerate(ratings.to_numpy().tolist()))
    for name, saved in [
        ("a.jsonl", content),
        ("a.json.gz", gzip.compress(content.encode())),
        ("a.ndjson", content.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    ]:
        assert triples(read(saved, name)) == triples(ratings)


@pytest.mark.parametrize("names", [["007", "7", "2020-01-01", "2020-01-01T00:00:00"], [1, 2**53 + 1, 2**64, 2**64 + 1]])
def test_ids_stay_exact(read, names):
    data = read(lines({"user": name, "item": 1, "rating": k} for k, name in enumerate(names)), "a.jsonl")
    assert sorted(map(str, data.row_ids)) == sorted(map(str, names))


def test_an_absent_or_null_value_is_missing(read):
    records = [{"rating": 4}, {"rating": None}, {}, {"rating": 2.5}]
    data = read(lines({"user": k, "item": "x"} | record for k, record in enumerate(records)), "a.jsonl")
    assert (triples(data), data.summary()["missing"]) == ({("0", "x"): 4, ("3", "x"): 2.5}, 2)


@pytest.mark.parametrize(
    ("change", "cause"), [(300, "could each be the value"), (1500, "line 1501: .* under 'Rating'")]
)
def test_a_key_that_changes_loses_nothing(read, change, cause):
    with pytest.raises(InputError, match=cause):
        read(lines({"user": k, "item": 1, "rating" if k < change else "Rating": k % 5} for k in range(1600)), "a.jsonl")


@pytest.mark.parametrize("start", ["[1, 2, 3]\n[4, 5, 1]\n", "// Exported today\n", "{}\n"])
def test_a_first_line_that_is_no_record_is_named(read, start):
    with pytest.raises(InputError, match=r"line 1: (this is not|the id is empty)"):
        read(start + lines({"user": k, "item": 1, "rating": k % 5} for k in range(9)), "a.jsonl")


def test_an_item_of_a_wide_table_may_first_come_late(read):
    records = [{"id": k, "q1": k % 5} for k in range(1500)] + [{"id": 1500, "q2": 3}]
    assert triples(read(lines(records), "a.jsonl", wide=True))["1500", "q2"] == 3


@pytest.mark.parametrize("place", [2, 3, 1800])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"user": 1, "item": 2, "rat', "not JSON"),
        ("[1, 2, 3]", "not a JSON object"),
        ("null", "not a JSON object"),
        ('{"user": "\\ud800", "item": 2, "rating": 3}', "half of a character"),
        ('{"item": 2, "rating": 3}', "id is empty"),
        ('{"user": 1, "item": 2, "rating": "good"}', "not a number"),
        ('{"user": 1, "item": [2], "rating": 3}', "neither a number nor text"),
        ('{"user": 1, "item": 2, "rating": 55}', "stands apart"),
    ],
)
def test_a_bad_line_is_named(read, line, cause, place):
    content = lines({"user": k, "item": k % 9, "rating": k % 5} for k in range(2000)).splitlines()
    content[place - 2 : place] = "", line
    with pytest.raises(InputError, match=rf"a\.jsonl, line {place}: .*{cause}"):
        read("\n".join(content), "a.jsonl")


@pytest.mark.parametrize("options", [{"orient": "records"}, {"orient": "records", "indent": 1}, {"indent": 1}, {}])
def test_one_document_is_refused_with_its_cause(read, ratings, options):
    with pytest.raises(InputError, match="one object to a line"):
        read(ratings.to_json(**options), "a.json")


def test_the_commands_read_it(cli, small_model, ratings):
    ratings.to_json("a.jsonl", orient="records", lines=True)
    for command in ("predict", "evaluate", "recommend"):
        assert cli(command, "m.zarr", "a.jsonl") == cli(command, "m.zarr", "ratings.csv")
    pd.DataFrame({"a": [1, 2], "b": [2, None]}).to_json("wide.jsonl", orient="records", lines=True)
    assert "complete writes back" in cli("complete", "wide.jsonl", fails=True)
