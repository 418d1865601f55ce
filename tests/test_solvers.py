"""The contract that every solver meets."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from conftest import SOLVERS, dense, identical

import qmc_dask
from benchmarks.biases import bias_rmse
from qmc_dask import Checkpoint, FitError, Gaussian, InputError, Probit, StorageError, fit, synthetic
from qmc_dask.solvers import settling


@pytest.mark.parametrize("likelihood", ["probit", "logit", "gaussian"])
def test_beats_biases_alone(parts, solver, likelihood):
    model = fit(parts[0], rank=2, solver=solver, likelihood=likelihood)
    assert model.evaluate(parts[1])["rmse"] < 0.8 * bias_rmse(*(part.to_frame() for part in parts))
    assert model.converged


def test_recovers_the_matrix_under_the_true_likelihood(generated, solver):
    truth = synthetic.paper_likelihood(5)
    model = fit(generated.data, rank=2, solver=solver, likelihood=truth)
    assert generated.truth.error(model.row_factors, model.column_factors) < 0.27
    np.testing.assert_allclose(model.thresholds, truth.thresholds)
    assert model.likelihood.sigma == pytest.approx(0.18)


def test_sigma_is_learned_beside_given_thresholds(generated, solver):
    truth = synthetic.paper_likelihood(5)
    model = fit(generated.data, rank=2, solver=solver, likelihood=Probit(truth.thresholds))
    np.testing.assert_allclose(model.thresholds, truth.thresholds, rtol=0.01)
    assert model.likelihood.sigma == pytest.approx(0.18, rel=0.15)


def test_either_side_may_be_the_longer(parts, solver):
    frame = parts[0].to_frame()
    tall, wide = (
        fit((frame[a], frame[b], frame["value"]), rank=2, solver=solver)
        for a, b in [("row", "column"), ("column", "row")]
    )
    np.testing.assert_allclose(dense(tall), dense(wide).T, atol=1e-4)


def test_another_split_into_tasks_gives_the_same_model(parts, solver):
    one, two = (dense(fit(parts[0], rank=2, solver=solver, threads=threads)) for threads in (1, 2))
    assert np.linalg.norm(one - two) < (0.1 if solver.name == "gibbs" else 0.01) * np.linalg.norm(one)


def test_streaming_gives_the_same_model(parts, solver, tmp_path, monkeypatch):
    stored = parts[0].save(tmp_path / "data.zarr")
    resident = fit(stored, rank=2, solver=solver, max_iter=3)
    monkeypatch.setattr(type(solver), "copies", 10**9)
    assert identical(fit(stored, rank=2, solver=solver, max_iter=3), resident)


def test_too_little_memory_is_named_with_the_numbers(parts):
    with pytest.raises(FitError, match=r"needs about .* MB .* limit"):
        fit(parts[0], rank=500, memory_limit="1MB")


def test_max_iter(parts, solver):
    model = fit(parts[0], rank=2, solver=solver, max_iter=2)
    assert (model.converged, model.stop_reason) == (False, "reached max_iter=2")
    assert [line["iteration"] for line in model.history] == [1, 2]


def test_resuming_after_ctrl_c_gives_the_uninterrupted_result(parts, solver, tmp_path):
    options = {"rank": 2, "solver": solver, "max_iter": 14, "tol": 0.0, "likelihood": "logit"}
    seen = []

    def interrupt(line):
        if line["iteration"] == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(parts[0], checkpoint=tmp_path / "c", callback=interrupt, **options)
    resumed = fit(parts[0], checkpoint=tmp_path / "c", callback=seen.append, threads=1, **options)
    assert seen[0]["iteration"] == 8
    assert identical(resumed, fit(parts[0], **options))


def test_a_checkpoint_of_something_else_is_refused(parts, tmp_path):
    options = {"solver": "variational", "max_iter": 11, "checkpoint": Checkpoint(tmp_path / "c")}
    fit(parts[0], **options)
    for data, change, cause in [
        (parts[1], {}, "data"),
        (parts[0], {"seed": 1}, "seed"),
        (parts[0], {"rank": 3}, "rank"),
    ]:
        with pytest.raises(StorageError, match=f"different .*{cause}"):
            fit(data, **options, **change)
    assert identical(fit(parts[0], **options | {"max_iter": 13}), fit(parts[0], solver="variational", max_iter=13))


def test_validation_returns_the_best_iteration(parts, solver):
    lines = []
    model = fit(parts[0], rank=4, solver=solver, likelihood="probit", validation=parts[1], callback=lines.append)
    assert model.evaluate(parts[1])["log_loss"] == pytest.approx(model.history[-1]["validation_log_loss"])
    assert model.history[-1]["validation_log_loss"] == min(
        line["validation_log_loss"] for line in lines[len(model.history) - 1 :]
    )


@pytest.mark.parametrize("likelihood", ["probit", "gaussian"])
def test_validation_matches_ids_and_levels_of_its_own(parts, likelihood):
    """These are blocked by the other side, lack a level, and have a stranger."""
    frame = parts[1].to_frame().query("row < 60 and value > 1")
    held_out = qmc_dask.ingest(pd.concat([frame, pd.DataFrame({"row": ["new"], "column": [3], "value": [2]})]))
    model = fit(parts[0], rank=2, solver="variational", likelihood=likelihood, validation=held_out, max_iter=4)
    assert held_out.labels.transposed != parts[0].labels.transposed
    for name in ("rmse", "log_loss"):
        assert model.history[-1][f"validation_{name}"] == pytest.approx(model.evaluate(held_out)[name])


def test_a_checkpoint_outlives_a_new_option(parts, tmp_path):
    @dataclass(frozen=True)
    class Later(qmc_dask.Variational):
        novelty: int = 1

    options = {"rank": 2, "checkpoint": tmp_path / "c"}
    fit(parts[0], solver="variational", max_iter=2, **options)
    with pytest.raises(StorageError, match="different options"):
        fit(parts[0], solver=Later(novelty=2), max_iter=3, **options)
    lines = []
    fit(parts[0], solver=Later(), max_iter=3, callback=lines.append, **options)
    assert [line["iteration"] for line in lines] == [3]


@pytest.mark.parametrize(("fall", "settled"), [(2.0, False), (0.9, True), (0.0, True), (-5.0, True), (-20.0, False)])
@pytest.mark.parametrize("window", [6, 11])
def test_settling(fall, window, settled):
    losses = 100 - fall * np.arange(window)
    assert settling.has_settled(losses, window, tol=1.0, rise=10) == settled
    assert not settling.has_settled(losses[1:], window, tol=1.0)


def hard_cases():
    rng = np.random.default_rng(0)
    base = np.where(rng.random((40, 30)) < 0.5, rng.integers(1, 6, (40, 30)), np.nan)
    top, empty, apart = base.copy(), base.copy(), base.copy()
    top[0], empty[3], empty[:, 5] = 5, np.nan, np.nan
    apart[:20, 15:] = apart[20:, :15] = np.nan
    separable = np.where(np.isnan(base), np.nan, np.sign(np.outer(rng.normal(size=40), rng.normal(size=30))))
    return {"top": top, "empty": empty, "apart": apart, "separable": separable, "tiny": np.array([[1, 2], [2, np.nan]])}


@pytest.mark.parametrize("case", hard_cases())
@pytest.mark.parametrize("likelihood", ["probit", "logit", "gaussian"])
def test_awkward_data_gives_finite_sensible_results(solver, case, likelihood):
    matrix = hard_cases()[case]
    model = fit(matrix, rank=2, solver=solver, likelihood=likelihood, max_iter=60)
    predicted = model.predict(*np.indices(matrix.shape).reshape(2, -1)).reshape(matrix.shape)
    assert np.isfinite(dense(model)).all()
    if likelihood != "gaussian":
        assert np.nanmin(matrix) <= predicted.min() <= predicted.max() <= np.nanmax(matrix)
    else:  # Bhaskar's algorithms have only their bound to keep them from fitting noise.
        deviations = 8 if solver.name in ("projected-gradient", "log-barrier") else 3.5
        assert abs(predicted - np.nanmean(matrix)).max() <= deviations * np.nanstd(matrix)
    assert np.sqrt(np.nanmean((predicted - matrix) ** 2)) < 1.02 * np.nanstd(matrix)
    if case == "separable":
        assert np.mean((np.sign(predicted) == matrix)[~np.isnan(matrix)]) > 0.95


def test_labels_do_not_matter(parts, solver):
    frame, pairs = parts[0].to_frame(), (np.arange(50), np.arange(50))
    models = [
        fit(frame.assign(value=frame["value"] + shift), rank=2, solver=solver, likelihood="probit", max_iter=8)
        for shift in (0, -3)
    ]
    np.testing.assert_array_equal(models[0].predict_proba(*pairs), models[1].predict_proba(*pairs))
    assert models[1].levels.tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(solver, unit):
    frame = synthetic.low_rank(80, 60, 2, p=0.5, noise=0.3).data.to_frame()
    plain, scaled = (
        dense(fit(frame.assign(value=(frame["value"] + 3) * k), rank=2, solver=solver, max_iter=25)) for k in (1, unit)
    )
    np.testing.assert_allclose(scaled / unit, plain, atol=0.02)


def test_weights_discount_bad_observations(solver):
    generated = synthetic.low_rank(120, 80, 2, p=0.6, noise=0.2)
    frame, rng = generated.data.to_frame(), np.random.default_rng(0)
    bad = rng.random(len(frame)) < 0.3
    data = frame["row"], frame["column"], frame["value"] + 3 * bad * rng.normal(size=len(frame))
    both = data, (*data, np.where(bad, 5.0, 1000.0))
    models = [fit(given, rank=2, solver=solver, likelihood="gaussian") for given in both]
    plain, weighted = (generated.truth.error(model.row_factors, model.column_factors) for model in models)
    assert weighted < 0.7 * plain


@pytest.mark.parametrize("name", ["variational", "auto", "rtrmc", "log-barrier"])
def test_pure_noise_is_not_fitted(name):
    rng = np.random.default_rng(0)
    train, test = qmc_dask.ingest(rng.choice([1, 2, 3, 4, 5], (300, 150), p=[0.1, 0.1, 0.2, 0.4, 0.2])).split(0.6)
    model = fit(train, rank=None if name in ("variational", "auto") else 3, solver=name, likelihood="probit")
    frequencies = train.tally.level_counts / len(train)
    assert model.evaluate(test)["log_loss"] < -1.005 * test.tally.level_counts @ np.log(frequencies) / len(test)


def test_warm_start_matches_by_id(solver):
    train, test = (part.to_frame() for part in synthetic.quantized(400, 200, 4, p=0.25).data.split())
    old = fit(train[(train["row"] >= 20) & (train["column"] >= 5)], rank=4, solver=solver)
    lines = {"cold": [], "warm": []}
    cold, warm = (
        fit(train, rank=4, solver=solver, init=init, validation=test, callback=lines[name].append)
        for name, init in [("cold", None), ("warm", old)]
    )
    assert warm.evaluate(test)["rmse"] < 1.01 * cold.evaluate(test)["rmse"]
    if solver.name not in ("gibbs", "log-barrier"):  # Those two run another solver before their first iteration.
        assert lines["warm"][0]["validation_rmse"] < lines["cold"][0]["validation_rmse"]
    if solver.name in ("variational", "rtrmc"):  # Algorithm 1 has to grow its spare column again.
        assert len(fit(train, rank=4, solver=solver, init=old).history) < len(fit(train, rank=4, solver=solver).history)


@pytest.mark.parametrize("name", ["variational", "rtrmc", "projected-gradient"])
def test_a_huge_empty_matrix(name):
    rng = np.random.default_rng(0)
    entries = (rng.integers(1, 6, 5000), (rng.integers(200_000, size=5000), rng.integers(50_000, size=5000)))
    from scipy.sparse import coo_array

    model = fit(coo_array(entries, shape=(200_000, 50_000)), rank=2, solver=SOLVERS[name], max_iter=3)
    assert model.shape == (200_000, 50_000)
    assert model.predict([0, 199_999], [0, 49_999]) == pytest.approx(3, abs=1.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "rtrmc"}, "needs a rank"),
        ({"solver": "als"}, "must be one of"),
        ({"rank": 0}, "rank must be"),
        ({"rank": 10**6}, "rank must be"),
        ({"likelihood": "poisson"}, "must be one of"),
        ({"likelihood": Probit([0.0])}, "the data has 5"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"rnak": 3}, "rnak"),
    ],
)
def test_mistakes_are_named(parts, options, cause):
    with pytest.raises(InputError, match=cause):
        fit(parts[0], **options)


def test_defaults_follow_the_data(parts):
    assert fit(parts[0], max_iter=1).summary().items() >= {"solver": "gibbs", "likelihood": "probit"}.items()
    assert fit(synthetic.ratings().data, max_iter=1).solver == "variational"
    assert isinstance(fit(synthetic.low_rank(50, 50, 2).data, max_iter=1).likelihood, Gaussian)
    assert isinstance(fit(parts[0], rank=2, solver="rtrmc", max_iter=1).likelihood, Gaussian)
    unused = fit(
        pd.DataFrame({"user": [1, 2, 3], "item": [1, 1, 2], "rating": [1, 2, 4]}),
        levels=[1, 2, 3, 4, 5],
        solver="variational",
    )
    assert (np.diff(unused.thresholds) > 0).all()
