"""Readings that are known only to lie between two ends."""

import numpy as np
import pandas as pd
import pytest
from conftest import dense, identical
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import qmc_dask
from benchmarks.tables import readings
from qmc_dask import Gibbs, InputError, Interval
from qmc_dask.data.intervals import between
from qmc_dask.kernels import links
from qmc_dask.kernels.block import Block

ENDS = {"lower": "lo", "upper": "hi"}
SOLVERS = {
    "gibbs": {"solver": Gibbs(draws=200)},
    "variational": {"solver": "variational"},
    "rtrmc": {"solver": "rtrmc", "rank": 2},
}


def small(kind):
    return readings(kind, 0, (120, 80), rank=2, share=0.6)


@given(st.floats(-6, 6), st.sampled_from([0, 1e-9, 0.01, 0.09, 0.11, 1, np.inf]), st.sampled_from([np.float32, float]))
def test_an_interval_of_any_width_has_the_slope_of_its_truncated_normal(lower, width, dtype):
    block = Block.of(0, np.array([0, 1]), np.zeros(1, np.uint32), between([lower], [lower + width]))
    slope, curvature = links.slopes(block, links.Link(links.INTERVAL, np.empty(0), np.empty(0)), np.zeros(1, dtype))
    mean, variance = stats.truncnorm.stats(lower, lower + width) if width > 1e-3 else (lower, 0)
    np.testing.assert_allclose([slope[0], curvature[0]], [mean, 1 - variance], atol=0.01)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kind", "most"), [("dithered", 0.32), ("censored", 0.05)])
def test_the_matrix_is_recovered_in_the_units_of_the_ends(kind, most, solver):
    matrix, frame = small(kind)
    frame[["lo", "hi"]] = 5000 + 40 * frame[["lo", "hi"]]
    model, pairs = qmc_dask.fit(frame, **ENDS, **SOLVERS[solver]), np.indices(matrix.shape).reshape(2, -1)
    errors = (model.latent(*pairs) - 5000) / 40 - matrix.ravel()
    assert np.linalg.norm(errors) < most * np.linalg.norm(matrix)
    assert model.diagnostics["beats_biases"]
    if kind == "censored":
        assert model.likelihood.sigma == pytest.approx(4, rel=0.1)
    if solver != "rtrmc":
        assert 0.83 < np.mean(40 * abs(errors) < 1.645 * model.latent_std(*pairs)) < 0.97


@pytest.mark.parametrize("solver", ["variational", "rtrmc"])
def test_a_model_is_saved_validated_and_folded_into(solver, tmp_path):
    matrix, frame = small("censored")
    old, new = frame[frame["row"] < 110], frame[frame["row"] >= 110]
    qmc_dask.fit(old, **ENDS, **SOLVERS[solver], likelihood=Interval(0.1), validation=0.1, path=tmp_path / "m")
    model = qmc_dask.load(tmp_path / "m").fold_in(new, **ENDS)
    assert model.likelihood.sigma == pytest.approx(0.1)
    assert np.std(model.latent(115, np.arange(80)) - matrix[115]) < 0.1
    assert model.evaluate(new, **ENDS)["rmse"] < 0.1
    assert model.evaluate(([115], [0], [matrix[115, 0]]))["rmse"] < 0.2
    wrong = new.assign(lo=new["lo"].mask(new.index == new.index[0], 9), hi=new["hi"].mask(new.index == new.index[0]))
    assert model.outliers(wrong, **ENDS)["lower"].tolist() == [9]


def relative_error(frame, matrix, **options):
    model = qmc_dask.fit(frame, **ENDS, **options)
    assert model.diagnostics["beats_biases"]
    return np.linalg.norm(dense(model) - matrix) / np.linalg.norm(matrix - matrix.mean(axis=0))


@pytest.mark.parametrize("solver", ["gibbs", "variational"])
def test_a_threshold_for_each_sensor_keeps_the_scale(solver):
    matrix, frame = small("dithered")
    limits = np.random.default_rng(0).standard_normal(80)[frame["column"]]
    is_above = matrix[frame["row"], frame["column"]] > limits
    frame = frame.assign(lo=np.where(is_above, limits, np.nan), hi=np.where(is_above, np.nan, limits))
    assert relative_error(frame, matrix, **SOLVERS[solver]) < 0.55


def test_offsets_far_ends_and_a_lone_threshold_do_no_harm():
    (matrix, frame), options = small("censored"), SOLVERS["variational"]
    assert relative_error(frame.replace(-np.inf, -1e9), matrix, **options) < 0.06
    offsets = 100 * np.random.default_rng(0).standard_normal(80)
    shifted = frame.assign(lo=frame["lo"] + offsets[frame["column"]], hi=frame["hi"] + offsets[frame["column"]])
    assert relative_error(shifted, matrix + offsets, **options) < 0.08
    is_above = np.isfinite(frame["lo"])
    bits = [frame.assign(lo=np.where(is_above, t, np.nan), hi=np.where(is_above, np.nan, t)) for t in (0, 0.3)]
    at_zero, moved = (dense(qmc_dask.fit(x, **ENDS, **options)) for x in bits)
    np.testing.assert_allclose(moved, at_zero + 0.3, atol=1e-4)


@pytest.mark.parametrize("solver", ["variational", "rtrmc"])
def test_uneven_weights_and_more_columns_than_rows(solver):
    matrix, frame = small("censored")
    frame = frame.rename(columns={"row": "column", "column": "row"})
    frame["w"] = np.random.default_rng(0).lognormal(0, 1.2, len(frame))
    assert relative_error(frame, matrix.T, weight="w", **SOLVERS[solver]) < 0.08


def test_stores_and_clusters(client, cli):
    _, frame = small("dithered")
    frame.replace([-np.inf, np.inf], np.nan).to_csv("bits.csv", index=False)
    cli("ingest", "bits.csv", "bits.zarr", "--lower", "lo", "--upper", "hi")
    np.testing.assert_allclose(qmc_dask.ingest("bits.zarr").to_frame(), frame)
    options = {"solver": "variational", "rank": 2, "max_iter": 5}
    assert identical(
        qmc_dask.fit("bits.zarr", client=client, **options), qmc_dask.fit("bits.zarr", threads=2, **options)
    )
    assert "5,7" in cli("info", "bits.zarr")


def test_ends_as_they_are_typed(read):
    data = read("sensor;hour;from;to\na;1;-Inf;2,5\na;2;3;+inf\nb;1;NA;\nb;2;4;4\nc;1;;−1\n", lower="from", upper="to")
    assert data.to_frame()[["lower", "upper"]].to_numpy().tolist() == [
        [-np.inf, 2.5],
        [3, np.inf],
        [4, 4],
        [-np.inf, -1],
    ]
    assert data.summary()["missing"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": "lo"}, "both --lower and --upper"),
        ({"lower": "hi", "upper": "lo"}, "record 1: no value lies between"),
        (ENDS | {"solver": "log-barrier", "rank": 1}, "log-barrier solver cannot take intervals"),
        (ENDS | {"solver": "projected-gradient", "rank": 1}, "cannot take intervals"),
        (ENDS | {"likelihood": "probit"}, "and not probit"),
        ({"value": "lo", "likelihood": "interval"}, "needs data that was read with --lower"),
    ],
)
def test_refusals(options, message):
    frame = pd.DataFrame({"row": [0, 0, 1], "column": [0, 1, 0], "lo": [0, 1, 2], "hi": [1, 2, 3]})
    with pytest.raises(InputError, match=message):
        qmc_dask.fit(frame, **options)
