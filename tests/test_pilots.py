"""Fits that begin on some of the rows."""

import numpy as np
import pytest
from conftest import identical

import qmc_dask
from qmc_dask import fit, synthetic
from qmc_dask.parallel.clusters import local_cluster

OPTIONS = {"solver": "variational", "rank": 6, "threads": 2}


@pytest.fixture(autouse=True)
def small_pilots(monkeypatch):
    monkeypatch.setattr("qmc_dask.solvers.problem.PILOT_SIZE", 0)
    monkeypatch.setattr("qmc_dask.solvers.problem.PILOT_ROWS", 0)


def without_pilot(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr("qmc_dask.solvers.problem.LARGEST_PILOT", 0)
        return fit(*arguments, **options)


@pytest.fixture(scope="module")
def tall():
    """Rows fall into two groups that favour different columns. A few columns have one entry each."""
    rng = np.random.default_rng(0)
    groups, chances = rng.integers(2, size=8_000), np.tile([[0.3, 0.06], [0.06, 0.3]], 100)
    mask = rng.random((8_000, 200)) < chances[groups]
    mask[:, -5:] = np.eye(8_000, 5)
    rows, columns = np.nonzero(mask)
    u, v = (0.65 * rng.normal(size=(n, 3)) for n in mask.shape)
    scores = np.einsum("ed,ed->e", u[rows], v[columns]) + 0.5 * groups[rows] + rng.normal(size=len(rows))
    return qmc_dask.ingest((rows, columns, np.searchsorted([-1.2, -0.3, 0.6, 1.5], scores))).split(0.1)


def test_a_pilot_saves_most_passes_and_loses_little(tall, monkeypatch):
    train, test = tall
    piloted, plain = fit(train, **OPTIONS), without_pilot(monkeypatch, train, **OPTIONS)
    assert piloted.converged
    assert len(piloted.history) <= len(plain.history) / 2
    found, wanted = (model.evaluate(test, top=10) for model in (piloted, plain))
    assert found["rmse"] < 1.002 * wanted["rmse"]
    assert found["ndcg"] > 0.97 * wanted["ndcg"]
    assert np.isfinite(piloted.latent_std([0] * 5, range(195, 200))).all()


def test_a_piloted_fit_resumes_and_streams_to_the_same_bits(tall, tmp_path, monkeypatch):
    store = tall[0].save(tmp_path / "data")
    whole = fit(store, **OPTIONS)
    fit(store, max_iter=1, checkpoint=tmp_path / "progress", **OPTIONS)
    assert identical(fit(store, checkpoint=tmp_path / "progress", **OPTIONS), whole)
    monkeypatch.setattr(qmc_dask.Variational, "copies", 10**9)
    assert identical(fit(store, **OPTIONS), whole)


def test_a_pilot_of_columns_in_blocks(tall, request):
    plain = fit(tall[0], **OPTIONS)
    request.getfixturevalue("large")
    in_blocks = fit(tall[0], **OPTIONS)
    assert len(in_blocks.history) == len(plain.history)
    assert in_blocks.evaluate(tall[1])["rmse"] == pytest.approx(plain.evaluate(tall[1])["rmse"], rel=1e-3)


def test_a_pilot_on_a_cluster(tall, tmp_path):
    store = tall[0].save(tmp_path / "data")
    with local_cluster(2) as client:
        assert identical(fit(store, **OPTIONS | {"threads": None, "client": client}), fit(store, **OPTIONS))


def test_relative_weights_count_alike_in_a_pilot(tall):
    frame = tall[0].to_frame()
    weights = np.random.default_rng(0).uniform(0.5, 1.5, len(frame))
    small, large = (fit((*frame.to_numpy().T, unit * weights), **OPTIONS) for unit in (1, 1024))
    assert len(small.history) < 10
    assert identical(small, large)


@pytest.mark.parametrize("kind", ["no signal", "little noise", "real values"])
def test_a_pilot_that_could_mislead_is_not_used(kind, tall, monkeypatch):
    data, options = tall[0], OPTIONS | {"solver": qmc_dask.Variational(implicit=False), "max_iter": 3}
    if kind == "no signal":
        frame = data.to_frame()
        data = frame.assign(value=np.random.default_rng(0).permutation(frame["value"]))
    elif kind == "little noise":
        data = synthetic.quantized(8_000, 200, 2, p=0.2, likelihood=qmc_dask.Probit([-0.2, 0, 0.2], 0.02)).data
    else:
        options |= {"likelihood": "gaussian"}
    assert identical(fit(data, **options), without_pilot(monkeypatch, data, **options))
