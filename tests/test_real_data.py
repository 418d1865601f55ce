"""Published files, where they are at hand. None of them is part of this project."""

import pytest

import qmc_dask


@pytest.mark.parametrize(
    ("name", "options", "size", "shape"),
    [
        ("ml-100k/u.data", {}, 100_000, (943, 1_682)),
        ("ml-latest-small/ratings.csv", {}, 100_836, (610, 9_724)),
        ("insteval/InstEval.csv", {"row": "s", "column": "d", "value": "y"}, 73_421, (2_972, 1_128)),
        ("bfi/bfi.csv", {"wide": True, "items": "A1:O5"}, 69_492, (2_800, 25)),
        ("senate109/votes.csv", {"wide": True}, 62_857, (102, 645)),
        ("jester/jester-data-1.csv.gz", {"wide": True, "drop": [1], "missing": 99}, 1_810_455, (24_983, 100)),
    ],
)
def test_published_files_give_their_published_counts(real_data, name, options, size, shape):
    data = qmc_dask.ingest(real_data / name, **options)
    assert (len(data), data.shape, data.duplicates) == (size, shape, 0)


def test_movielens_1m(real_data):
    errors = qmc_dask.fit(real_data / "ml-1m/train.csv.gz").evaluate(real_data / "ml-1m/test.csv.gz")
    assert errors["rmse"] <= 0.825
    assert errors["log_loss"] <= 1.13
