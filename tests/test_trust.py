"""The default on numbers that are not tame, and what every fit says of itself."""

import pickle

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import qmc_dask
from benchmarks.biases import bias_rmse
from benchmarks.families import generate
from qmc_dask import RTRMC, Binned, Gaussian, Gibbs, InputError, Probit, Student, Variational, fit, synthetic
from qmc_dask.cli import main
from qmc_dask.parallel.clusters import local_cluster
from qmc_dask.solvers.bayes.tracking import Track
from qmc_dask.solvers.bhaskar import nesterov, projected

SHAPE = (150, 100)
BAYESIAN = [Variational(), Gibbs(draws=60)]
# A family for each way of treating the values, with the likelihood that it should be given.
TREATED = {
    "outliers of 100": Student(),
    "magnitudes about an offset": Student(relative=True),
    "log normal": Binned(),
    "zipf weights": Probit(),
}


def observations(frame):
    return qmc_dask.ingest(tuple(frame[name] for name in frame), as_is=True)


def error(model, test):
    """Relative to that of the mean."""
    return model.evaluate(test, as_is=True)["rmse"] / test["value"].std()


@pytest.fixture(scope="module", params=TREATED)
def treated(request):
    train, test = generate(request.param, SHAPE, seed=0)
    return request.param, train, test, fit(observations(train), solver="variational")


@pytest.mark.parametrize("solver", BAYESIAN, ids=repr)
@pytest.mark.parametrize(
    ("family", "most"), [("magnitudes", 0.01), ("outliers of 10", 0.02), ("weights that are precisions", 0.4)]
)
def test_the_default_copes(solver, family, most):
    train, test = generate(family, SHAPE, seed=1)
    model = fit(observations(train), solver=solver)
    assert error(model, test) < most
    assert model.effective_rank == 3


def test_each_treatment_is_chosen_and_beats_the_biases(treated):
    family, train, test, model = treated
    assert model.settings["likelihood"] == TREATED[family].describe()
    assert model.evaluate(test, as_is=True)["rmse"] < 0.85 * bias_rmse(train, test)
    assert model.diagnostics["beats_biases"]


def test_a_treated_model_is_saved_whole(treated, tmp_path):
    _, _, test, model = treated
    model.save(tmp_path / "model")
    for other in (qmc_dask.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert other.summary() == model.summary()
        assert other.evaluate(test, as_is=True) == model.evaluate(test, as_is=True)
    rows, columns = model.row_ids[:5], model.column_ids[:5]
    np.testing.assert_allclose(model.to_dask()[:5, :5].compute().diagonal(), model.predict(rows, columns), rtol=1e-5)
    products = np.einsum("ed,ed->e", model.row_factors[:5], model.column_factors[:5])
    np.testing.assert_allclose(products, model.latent(rows, columns), rtol=1e-3, atol=1e-4)


def test_a_treated_model_folds_rows_in(treated):
    _, train, test, model = treated
    again, wanted = (frame.assign(row=frame["row"] + 1000) for frame in (train, test))
    folded = model.fold_in(tuple(again[name] for name in again))
    assert error(folded, wanted) < 1.1 * error(model, test) + 0.02


def test_a_treated_fit_resumes_and_starts_another(treated, tmp_path):
    _, train, test, model = treated
    data = observations(train)
    fit(data, solver="variational", max_iter=5, checkpoint=tmp_path / "checkpoint")
    resumed = fit(data, solver="variational", checkpoint=tmp_path / "checkpoint")
    np.testing.assert_array_equal(resumed.row_factors, model.row_factors)
    assert error(fit(data, solver="variational", init=model), test) < 1.1 * error(model, test) + 0.02


def test_a_cluster_treats_a_store_as_threads_do(tmp_path):
    train, test = generate("magnitudes and outliers", SHAPE, seed=0)
    data, options = observations(train).save(tmp_path / "store"), {"likelihood": Student(relative=True)}
    here = fit(data, solver=Gibbs(draws=12), **options)
    with local_cluster(2) as client:
        there = fit(data, solver=Gibbs(draws=12), client=client, **options)
        assert len(there.outliers(client=client)) == pytest.approx(len(here.outliers()), rel=0.05)
    assert error(there, test) == pytest.approx(error(here, test), abs=0.01)
    assert there.diagnostics["biases_rmse"] == pytest.approx(here.diagnostics["biases_rmse"], rel=1e-3)


def test_clean_values_get_the_gaussian_answer():
    train, test = generate("clean", SHAPE, seed=0)
    default, named = (fit(train, solver="variational", likelihood=x) for x in (None, "gaussian"))
    assert isinstance(default.likelihood, Gaussian)
    assert error(default, test) < 1.03 * error(named, test)


def test_a_named_gaussian_believes_every_value():
    train, test = generate("outliers of 100", SHAPE, seed=0)
    model = fit(observations(train), solver="variational", likelihood="gaussian")
    assert type(model.likelihood) is Gaussian
    assert model.likelihood.sigma > 5
    assert error(model, test) > 0.5


@pytest.mark.parametrize("options", [{"solver": "variational"}, {"solver": "rtrmc", "rank": 4}], ids=str)
def test_predictions_stay_inside_a_scale_with_ends(options):
    train, test = generate("slider", SHAPE, seed=0)
    predictions = fit(train, **options).predict(test["row"], test["column"])
    assert 0 <= predictions.min() < 10
    assert 90 < predictions.max() <= 100


def test_one_vast_weight_does_no_harm():
    train, test = generate("a few vast weights", SHAPE, seed=0)
    weights = np.where(train.index == 7, 1e5, 1)
    plain, weighted = (
        fit(observations(x), solver="variational") for x in (train.drop(columns="weight"), train.assign(weight=weights))
    )
    assert error(weighted, test) < 1.01 * error(plain, test)


def test_outliers_are_listed(tmp_path):
    train, _ = generate("large offset", SHAPE, seed=0)
    train.loc[[3, 500], "value"] += [40, -60]
    model = fit(observations(train), solver="variational")
    found = model.outliers()
    pd.testing.assert_frame_equal(found[list(train)], train.loc[[500, 3]].reset_index(drop=True))
    np.testing.assert_allclose(found["value"] - found["prediction"], [-60, 40], atol=1.5)
    assert found["deviations"][0] < -100
    assert list(model.outliers(threshold=1e6)) == list(found)

    model.save(tmp_path / "model")
    train.to_csv(tmp_path / "train.csv", index=False)
    printed = CliRunner().invoke(main, ["outliers", str(tmp_path / "model"), str(tmp_path / "train.csv")]).output
    assert printed.splitlines()[0] == "row,column,value,prediction,deviations"
    assert len(printed.splitlines()) == 3
    with pytest.raises(InputError, match="holds no observations"):
        qmc_dask.load(tmp_path / "model").outliers()
    with pytest.raises(InputError, match="threshold"):
        model.outliers(threshold=-1)


@pytest.mark.parametrize("options", [{"solver": x} for x in BAYESIAN] + [{"solver": RTRMC(), "rank": 3}], ids=str)
def test_the_leave_one_out_errors_are_those_of_new_entries(options):
    train, test = generate("noisy", SHAPE, seed=0)
    model = fit(train, **options)
    assert model.summary()["leave_one_out_rmse"] == pytest.approx(model.evaluate(test)["rmse"], rel=0.07)
    assert model.summary()["biases_rmse"] == pytest.approx(bias_rmse(train, test), rel=0.04)
    assert model.summary()["beats_biases"]


@pytest.mark.parametrize("solver", BAYESIAN, ids=repr)
@pytest.mark.parametrize("family", ["no signal in stars", "biases alone"])
def test_a_fit_says_when_it_has_learned_nothing(solver, family):
    with pytest.warns(UserWarning, match="learned nothing"):
        model = fit(generate(family, SHAPE, seed=0).train, solver=solver)
    assert (model.diagnostics["beats_biases"], model.effective_rank) == (False, 0)


@pytest.mark.parametrize("seed", range(3))
def test_rtrmc_does_not_fit_a_small_table_of_noise(seed):
    train, test = generate("no signal and skew", (60, 40), seed)
    assert error(fit(observations(train), solver="rtrmc", rank=3), test) < 1.05


def test_the_sampler_converges_by_its_effective_draws():
    train, _ = generate("noisy", SHAPE, seed=0)
    few, enough = (fit(train, solver=Gibbs(draws=draws)) for draws in (2, 60))
    assert (few.converged, enough.converged) == (False, True)
    assert "too few" in few.stop_reason
    assert few.summary()["effective_draws"] < 10 < enough.summary()["effective_draws"]


@pytest.mark.parametrize("correlation", [0.0, 0.8, 0.95])
def test_effective_draws_of_an_autoregression(correlation):
    rng, scores = np.random.default_rng(0), np.zeros(64)
    track = Track.of(scores)
    for _ in range(999):
        scores = correlation * scores + rng.normal(size=64)
        track = track.including(scores)
    assert track.effective_draws == pytest.approx(1000 * (1 - correlation) / (1 + correlation), rel=0.3)
    np.testing.assert_allclose(track.variances, track.probes.var(axis=0))


def test_an_exhausted_line_search_is_not_convergence(monkeypatch):
    data, _ = synthetic.quantized(40, 30)
    monkeypatch.setattr(projected, "ARMIJO", 1e6)
    monkeypatch.setattr(nesterov, "_inverse", lambda gram: -np.eye(len(gram)))  # Every step leads uphill.
    for solver in ("projected-gradient", qmc_dask.LogBarrier(lam=0.5)):
        model = fit(data, rank=3, solver=solver, likelihood=synthetic.paper_likelihood(5))
        assert not model.converged
        assert "line search" in model.stop_reason


def test_the_sampler_holds_given_thresholds():
    data, _ = synthetic.quantized(80, 60, levels=4, likelihood=Probit([-0.2, 0, 0.2], 0.2))
    model = fit(data, solver=Gibbs(draws=30), likelihood=Probit([64, 128, 192]))
    np.testing.assert_allclose(model.thresholds, [64, 128, 192], rtol=1e-9)


@pytest.mark.parametrize(("rank", "p"), [(10, 0.05), (3, 0.15)])
def test_intervals_on_weak_data_are_honest(rank, p):
    (data, truth), pairs = synthetic.quantized(rank=rank, p=p, levels=2, seed=7), np.indices((200, 200))
    model = fit(data, likelihood=synthetic.paper_likelihood(2))
    misses = model.latent(*pairs) - (truth.left @ truth.right.T).ravel()
    assert 0.75 < np.mean(abs(misses) < 1.645 * model.latent_std(*pairs)) < 0.97


def test_a_new_column_is_not_taken_for_an_obscure_one():
    """Here the popular columns are the well liked."""
    rng = np.random.default_rng(0)
    quality, taste = rng.normal(size=400), rng.normal(size=(800, 2)) @ rng.normal(size=(2, 400)) / 2
    stars = np.digitize(0.7 * quality + taste + rng.normal(size=taste.shape), [-1, 0, 1, 2])
    rows, columns = np.nonzero(rng.random(stars.shape) < 0.02 * np.exp(1.5 * quality + taste))
    frame = pd.DataFrame({"row": rows, "column": columns, "value": stars[rows, columns]})
    old, new = frame[columns % 5 > 0], frame[columns % 5 == 0].sample(frac=1, random_state=0)
    model, is_early = fit(old, solver="variational"), new.groupby("column").cumcount() < 3
    with pytest.warns(UserWarning, match="does not know"):
        assert model.evaluate(new)["rmse"] < 1.02 * bias_rmse(old, new)
    folded = model.fold_in(new[is_early]).evaluate(new[~is_early])["rmse"]
    assert folded < 1.02 * bias_rmse(pd.concat([old, new[is_early]]), new[~is_early])


@pytest.mark.parametrize("solver", BAYESIAN, ids=repr)
def test_ids_with_one_entry_teach_nothing(solver):
    ids, values = np.arange(100), np.random.default_rng(0).normal(size=100)
    model = fit((ids, ids, values), solver=solver, likelihood="gaussian")
    assert not model.diagnostics["beats_biases"]
    assert model.likelihood.sigma < 2
    assert model.predict(ids[:-1], ids[1:]).std() < 0.7


@pytest.mark.parametrize("family", ["magnitudes", "outliers of 100"])
def test_a_start_from_a_misled_model_does_no_harm(family):
    train, test = generate(family, (100, 60), seed=0)
    data = observations(train)
    misled = fit(data, solver="variational", likelihood="gaussian", max_iter=30)
    assert error(fit(data, solver="variational", init=misled), test) < 0.02


def test_one_wild_value_is_listed_and_does_not_spoil_its_bin():
    train, test = generate("log normal", SHAPE, seed=0)
    spoiled = train.assign(value=train["value"].mask(train.index == 500, 1e6))
    clean, model = (fit(observations(x), solver="variational", likelihood="binned") for x in (train, spoiled))
    assert error(model, test) < 1.05 * error(clean, test)
    assert model.outliers()["value"].tolist() == [1e6]


def test_outliers_among_words():
    train, _ = generate("uneven counts", SHAPE, seed=0)
    words = np.array(["awful", "poor", "fair", "good", "great"])
    named = train.assign(row="u" + train["row"].astype(str), value=words[train["value"] - 1])
    found = fit(named, levels=words, solver="variational").outliers(threshold=1.5)
    assert len(found) == len(found.merge(named)) > 0
    assert (found["value"] != found["prediction"]).all()


def test_bins_that_only_match_the_tails_are_not_chosen():
    train, test = generate("a fifth are outliers", (100, 60), seed=1)
    assert error(fit(observations(train), solver="variational", seed=1), test) < 1.05
