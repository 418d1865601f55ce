"""Whatever a refusal advises gives the right table, when it is followed to the letter."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from conftest import triples

from qmc_dask import Observations
from qmc_dask.cli import main

ARGUMENT = r"(?:'[^']*'|[^\s';]+?)(?=[,;.)]*(?:\s|$))"


def follow(cli, path, *conditions, flags=()):
    """Ingest, and after each refusal add the flags that it advises under whichever of these conditions it names."""
    flags = list(flags)
    for _ in range(6):
        result = CliRunner().invoke(main, ["ingest", path, "out.zarr", "--force", *flags], catch_exceptions=False)
        if result.exit_code == 0:
            return Observations.open("out.zarr")
        flag = rf"--(?:wide|as-is|no-header|header)\b|--\w+[= ]{ARGUMENT}"
        offers = (
            re.search(rf"{condition},? (?:give )?\(?((?: ?(?:{flag}))+)", result.stderr) for condition in conditions
        )
        offer = next(filter(None, offers), None)
        assert offer, result.stderr
        flags += shlex.split(offer[1])
    pytest.fail(f"The advice goes round in circles: {flags}")


IS_WIDE = "one column per item"
IS_CODE = "means no answer"
SCALES = {
    "five": lambda rng, shape: rng.integers(1, 6, shape),
    "seven": lambda rng, shape: rng.integers(-3, 4, shape),
    "halves": lambda rng, shape: rng.integers(1, 11, shape) / 2,
    "slider": lambda rng, shape: rng.uniform(-10, 10, shape).round(2),
}
EXTRAS = {
    "age, in years": lambda rng, n: rng.integers(18, 80, n),
    "home town": lambda rng, n: rng.choice(["Bath", "York"], n),
    "group_id": lambda rng, n: rng.integers(1, 4, n),
    "year": lambda rng, n: np.full(n, 2024),
    "answered": lambda rng, n: rng.integers(36, 101, n),
}


@pytest.mark.parametrize("seed", range(40))
def test_a_wide_table_with_codes_and_columns_that_are_no_items(cli, seed):
    rng = np.random.default_rng(seed)
    n, width, has_header = rng.integers(60, 300), rng.integers(12, 30), seed % 4 > 0
    values = SCALES[rng.choice(list(SCALES))](rng, (n, width)).astype(float)
    blank, codes = rng.random(values.shape) < 0.3, [[np.nan], [99], [-99], [98, 99], [-99, 999]][rng.integers(5)]
    names = [f"q{k}" for k in range(width)]
    table = pd.DataFrame(np.where(blank, rng.choice(codes, values.shape), values), columns=names)
    for name in rng.choice(list(EXTRAS) if has_header else ["answered", "year"], rng.integers(3), replace=False):
        table.insert(
            int(rng.integers(not has_header, table.shape[1])) * (name != "answered") + has_header,
            name,
            EXTRAS[name](rng, n),
        )
    table.to_csv("table.csv", index=False, header=has_header, float_format="%g")
    rows, columns = np.nonzero(~blank)
    ids = np.array(names if has_header else table.columns.get_indexer(names))
    expected = pd.DataFrame({"row": rows, "column": ids[columns], "value": values[~blank]})
    data = follow(cli, "table.csv", IS_WIDE, IS_CODE)
    assert triples(data.to_frame()[data.to_frame()["column"].isin(ids)]) == triples(expected)
    assert bool(data.scales) == (data.n_columns > width)


@pytest.mark.parametrize("seed", range(12))
def test_a_long_table_with_codes(cli, ratings, seed):
    rng = np.random.default_rng(seed)
    known, unknown = rng.choice([-9, -1, 9, 99, 255], 2, replace=False)
    coded = ratings.assign(
        rating=np.where(ratings.index % 4, ratings["rating"], np.resize([known] * 4 + [unknown] * 4, 60))
    )
    coded.to_csv("table.csv", index=False, header=seed % 2 == 0, sep=rng.choice([",", ";", "\t"]))
    found = follow(cli, "table.csv", IS_CODE, flags=[f"--missing={known}"] * (seed % 3 == 0))
    assert triples(found) == triples(ratings[ratings.index % 4 > 0])


def test_items_with_numbers_for_names_beside_other_columns(cli):
    rng = np.random.default_rng(0)
    votes = pd.DataFrame(rng.integers(-1, 2, (30, 6)))
    others = pd.DataFrame(
        {"participant": range(30), "group-id": rng.integers(2, size=30), "n-votes": rng.integers(20, 50, 30)}
    )
    others.join(votes).to_csv("table.csv", index=False)
    assert "'participant', 'group-id'" in cli("info", "table.csv", fails=True)
    data = follow(cli, "table.csv", IS_WIDE)
    assert triples(data) == triples(votes.join(others["n-votes"]).stack().reset_index())
    assert data.summary()["left_alone"] == ["group-id (ids)"]


@pytest.mark.parametrize(
    ("change", "header", "condition"),
    [
        (lambda table: table.assign(rating=1_600_000_000 + 86_400 * table.index), False, "those are the values"),
        (lambda table: table.set_axis(["a", "b", "shop id"], axis=1), True, "those are the values"),
        (lambda table: pd.concat([table] * 3), False, "these are right"),
        (lambda table: table.assign(rating=table["rating"].where(table.index != 3, 55)), True, "is real"),
        (
            lambda table: (table % 5 + 1).drop_duplicates(["user", "item"]).set_axis(["a", "b c", "d"], axis=1),
            True,
            "is long",
        ),
    ],
)
def test_a_doubt_about_a_sound_long_table_can_be_settled(cli, ratings, change, header, condition):
    change(ratings).to_csv("table.csv", index=False, header=header)
    cli("info", "table.csv", fails=True)
    assert triples(follow(cli, "table.csv", condition)) == triples(change(ratings))


def test_an_array_of_entries(cli, ratings):
    np.save("table.npy", ratings.to_numpy())
    assert triples(follow(cli, "table.npy", "give row=1, column=2, value=3")) == triples(ratings)
    assert follow(cli, "table.npy", "wide=True", "is real").shape == (60, 3)


def test_a_mostly_zero_matrix(cli):
    np.save("table.npy", np.diag([1, 2, 3, 4, 5]))
    assert len(follow(cli, "table.npy", "give missing=0")) == 5


@pytest.mark.parametrize(
    ("content", "condition", "shape", "last_row"),
    [
        ("ann,,\nbo,2,2\ncy,2,3\ndi,3,1\n", "is a row", (4, 2), "di"),
        (",,\n1,2,2\n2,3,1\n3,1,1\n", "is a row", (3, 3), 3),
        ("id,a,,b\n7,1,4,2\n5,3,4,\n", "Name it, or", (2, 2), 7),
        (",a,b\n0,1,2\n1,2,3\n0,3,1\n", "numbers the lines", (3, 2), 2),
        (",a,b\n0,1,2\n1,2,3\n0,3,1\n", "hold ids", (2, 2), 1),
        ("id,a,b\n7,1,2\n5,3,1\nTotal,2,2\n", "delete it, or", (3, 2), "Total"),
    ],
)
def test_a_doubt_about_a_wide_table_can_be_settled(cli, content, condition, shape, last_row):
    Path("table.csv").write_text(content)
    cli("info", "table.csv", "--wide", fails=True)
    data = follow(cli, "table.csv", condition, flags=["--wide"])
    assert (data.shape, data.row_ids[-1]) == (shape, last_row)


def test_words_with_commas_as_levels(cli):
    Path("table.csv").write_text('user,item,answer\n1,2,"no, never"\n1,3,yes\n2,3,yes\n')
    assert follow(cli, "table.csv", "in place of").levels.tolist() == ["no, never", "yes"]
