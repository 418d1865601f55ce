"""Values that stand apart from their scale are refused, and the scales that people use are not."""

import warnings

import numpy as np
import pandas as pd
import pytest

from qmc_dask import InputError, fit, ingest


def table(values):
    rows, columns = np.divmod(np.arange(len(values)), 7)
    return pd.DataFrame({"user": rows + 100, "item": columns + 500, "rating": values})


def answers(scale, size):
    return np.random.default_rng(size).permutation(np.resize(np.array(scale, float), size))


@pytest.mark.parametrize("size", [40, 30_000])
@pytest.mark.parametrize("slip", [55, 1e9, -30, 45.5])
@pytest.mark.parametrize("scale", [range(1, 6), np.arange(1, 11) / 2])
def test_one_slip_is_refused_with_its_line(read, scale, slip, size):
    values = answers(scale, size)
    values[size - 9] = slip
    with pytest.raises(InputError, match=rf"data\.csv, line {size - 7}: the value {slip:.10g} stands apart"):
        read(table(values).to_csv(index=False))
    assert slip in ingest(table(values), as_is=True).levels


def test_a_slip_is_located_in_any_source(read):
    matrix = answers(range(1, 6), 240).reshape(40, 6)
    matrix[31, 4] = 55
    wide = pd.DataFrame(matrix).add_prefix("q")
    with pytest.raises(InputError, match="line 33: in column 'q4', the value 55"):
        read(wide.to_csv(index=False), wide=True)
    with pytest.raises(InputError, match=r"Entry \(31, 4\): the value 55"):
        ingest(matrix)
    with pytest.raises(InputError, match="record 191: the value 55"):
        ingest(table(matrix.ravel()))


@pytest.mark.parametrize("size", [70, 5000])
@pytest.mark.parametrize(
    ("scale", "codes"),
    [
        (range(1, 6), "-1"),
        (range(1, 11), "-1"),
        (range(1, 4), "-1"),
        (range(1, 7), "9"),
        (range(1, 8), "9"),
        (range(1, 6), "7,8,9"),
        (range(1, 6), "-1,9"),
        (range(1, 6), "9,99"),
        (range(1, 5), "-9,-8"),
        ([0, 1], "9"),
        ([1, 2], "7,8,9"),
        (range(11), "97,98,99"),
        (range(11), "66,77,88,99"),
        (range(1, 6), "-9,-8,-7,-1"),
        (range(1, 6), "22,33,44,55"),
        ([1, 2, 3, 5, 8], "99"),
        (range(1, 6), "9999999"),
    ],
    ids=str,
)
def test_codes_for_no_answer_are_refused_with_advice_that_works(scale, codes, size):
    data = table(answers([*scale, *map(int, codes.split(","))], size))
    with pytest.raises(InputError, match=f"give --missing={codes};"):
        ingest(data)
    assert ingest(data, missing=codes).levels.tolist() == list(scale)


@pytest.mark.parametrize(("real", "code"), [((0.5, 5), -1), ((-10, 10), 99), ((0, 100), 999)])
def test_codes_among_real_values(real, code):
    values = np.random.default_rng(0).uniform(*real, 3000)
    values[::50] = code
    with pytest.raises(InputError, match=f"give --missing={code};"):
        ingest(table(values))


@pytest.mark.parametrize("size", [40, 5000])
@pytest.mark.parametrize(
    "scale",
    [
        [1, 2, 3, 5, 8],
        [0, 1, 2, 3, 5, 8],
        [0, 0.5, 1, 2, 3, 5, 8, 13, 20, 40, 100],
        [1, 2, 4, 8, 16],
        [1, 2, 5, 10, 20, 50],
        [0, 1, 3, 9],
        [0, 1, 3],
        [-1, 1],
        [-2, -1, 1, 2],
        [-3, -2, -1, 1, 2, 3],
        [-3, -1, 0, 1, 3],
        [-5, -4, -3, -2, -1, 1, 2, 3, 4, 5],
        [-5, -3, -1, 0, 1, 3, 5],
        [1, 2, 4, 5],
        [1, 3, 4, 5],
        [0, 25, 50, 75, 100],
        [0, 33, 67, 100],
        [-3, 0, 2, 4, 7, 10, 12],
        [0, 1, 1.3, 1.7, 2, 2.3, 2.7, 3, 3.3, 3.7, 4],
        [0, 1, 2, 4, 6, 8, 10, 12, 15, 18, 25],
    ],
    ids=str,
)
def test_uneven_scales_in_common_use_pass(scale, size):
    with warnings.catch_warnings(action="error"):
        assert ingest(table(answers(scale, size))).levels.tolist() == scale


TAILS = {
    "half stars": lambda rng, n: rng.choice(
        np.arange(1, 11) / 2, n // 5, p=np.array([1, 3, 2, 7, 5, 20, 13, 27, 9, 13]) / 100
    ),
    "slider": lambda rng, n: 100 - 5 * rng.geometric(0.2, n).clip(1, 20),
    "poisson": lambda rng, n: rng.poisson(rng.uniform(1, 9), n),
    "geometric": lambda rng, n: rng.geometric(0.3, n),
    "rounded normal": lambda rng, n: rng.normal(8, 3, n).round(),
    "log-normal": lambda rng, n: rng.lognormal(0, 2, n),
    "rounded log-normal": lambda rng, n: rng.lognormal(3, 1.5, n).round(),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "zipf": lambda rng, n: rng.zipf(1.8, n),
}


@pytest.mark.filterwarnings("ignore:The level")
@pytest.mark.parametrize("name", TAILS)
def test_a_tail_is_seldom_taken_for_strays(name):
    rng, refused = np.random.default_rng(1), 0
    for size in [100, 1000, 10_000] * 20:
        try:
            ingest(table(TAILS[name](rng, size)))
        except InputError:
            refused += 1
    assert refused <= 3


def test_a_rare_level_at_an_end_is_pointed_out(cli):
    table(answers([1, 2, 3, 4] * 6 + [0], 250)).to_csv("a.csv", index=False)
    with pytest.warns(UserWarning, match=r"0: 10, 1: 60, .*--missing=0"):
        assert ingest("a.csv").summary()["level_counts"] == [10, 60, 60, 60, 60]
    with warnings.catch_warnings(action="error"):
        assert len(ingest("a.csv", missing=0)) == 240
        assert len(ingest("a.csv", levels=range(5))) == 250
        assert len(ingest(table(answers([1] + [2] * 4 + [3] * 12 + [4] * 4 + [5], 440)))) == 440
        assert len(ingest(table(np.repeat([1, 2, 3, 4, 5], [60, 250, 350, 250, 60])))) == 970


def test_a_gaussian_model_is_not_evaluated_on_codes():
    values = np.random.default_rng(0).uniform(1, 5, 700)
    model = fit(table(values), solver="variational")
    values[::20] = 99
    with pytest.raises(InputError, match="--missing=99"):
        model.evaluate(table(values))
    assert [model.evaluate(table(values), **x)["n"] for x in ({"missing": 99}, {"as_is": True})] == [665, 700]
