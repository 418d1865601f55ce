"""What is particular to the variational solver and the sampler."""

import numpy as np
import pytest
from conftest import dense
from scipy import special

import qmc_dask
from qmc_dask import Gibbs, Variational, fit, synthetic
from qmc_dask.kernels import gibbs, links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.variational import Posterior, RowPrior
from qmc_dask.kernels.vectors import pad
from qmc_dask.solvers.bayes.priors import canonical


@pytest.mark.parametrize(("kind", "cdf"), [(links.PROBIT, special.ndtr), (links.LOGIT, special.expit)])
def test_the_sampler_agrees_with_quadrature(kind, cdf):
    """Many copies of a matrix with two rows and one column, at rank 1, make many independent chains."""
    edges, levels, copies = np.array([-np.inf, -0.5, 0.8, np.inf]), np.array([2, 1]), 20_000
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 6, 111)] * 3, indexing="ij")).reshape(3, -1)
    scores = grid[:2] * grid[2]
    density = np.exp(-0.5 * ((grid - 0.5) ** 2).sum(axis=0))
    density *= (cdf(edges[levels + 1, None] - scores) - cdf(edges[levels, None] - scores)).prod(axis=0)
    mean = scores @ density / density.sum()
    variance = scores**2 @ density / density.sum() - mean**2

    owners = np.arange(copies, dtype=np.uint32).repeat(2)
    rows = Block.of(0, np.arange(2 * copies + 1), owners, np.tile(levels, copies).astype(np.uint8), np.empty(0))
    blocks, link = (rows, rows.transposed(copies)), links.Link.ordinal(kind, edges[1:-1])
    sides = [Posterior(*[pad(np.ones((b.height, 1)), np.float32)] * 2, np.ones(b.height, np.float32)) for b in blocks]
    for sweep in range(60):
        own, other = sides[sweep % 2], sides[1 - sweep % 2]
        prior = RowPrior(pad(np.full((len(own.means), 1), 0.5), np.float32), pad(np.eye(1), np.float32), np.inf)
        gibbs.draw(blocks[sweep % 2], link, own, prior, other.means, other.scales[:0], sweep)
    drawn = sides[0].means[:, 0].reshape(-1, 2) * sides[1].means[:, :1]
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.03)
    np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=0.06)


def test_the_canonical_basis_keeps_every_score():
    rng = np.random.default_rng(0)
    u, v = rng.normal(1, 1, (50, 5)), rng.normal(-1, 2, (40, 5))
    u[:, -1] = v[:, -2] = 1
    row_turn, column_turn = canonical(u.T @ u, v.T @ v)
    a, b = u @ row_turn, v @ column_turn
    np.testing.assert_allclose(a @ b.T, u @ v.T, atol=1e-9)
    np.testing.assert_allclose((a.T @ a / 50)[:3, :3], np.diag((b.T @ b / 40).diagonal()[:3]), atol=1e-4)


@pytest.mark.parametrize("solver", [Variational(), Gibbs(draws=150)], ids=repr)
def test_a_rank_set_too_high_does_no_harm(generated, solver):
    right, high = (
        fit(generated.data, rank=rank, solver=solver, likelihood=synthetic.paper_likelihood(5)) for rank in (2, 20)
    )
    assert generated.truth.error(high.row_factors, high.column_factors) < 1.05 * generated.truth.error(
        right.row_factors, right.column_factors
    )
    assert high.effective_rank == 2


def test_intervals_cover(generated):
    model = fit(generated.data, rank=6, solver=Gibbs(draws=200), likelihood=synthetic.paper_likelihood(5))
    pairs, truth = np.indices(model.shape).reshape(2, -1), (generated.truth.left @ generated.truth.right.T).reshape(-1)
    assert 0.87 < np.mean(abs(model.latent(*pairs) - truth) < 1.645 * model.latent_std(*pairs)) < 0.93


def test_scales_help_where_rows_differ_in_noise():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 80)) + rng.lognormal(0, 0.6, (400, 1)) * rng.normal(
        size=(400, 80)
    )
    train, test = qmc_dask.ingest(np.digitize(scores, [-2, -0.7, 0.7, 2]) + 1).split(0.3)
    for kind in (Variational, lambda **options: Gibbs(draws=40, **options)):
        on, off = (
            fit(train, rank=4, solver=kind(scales=scales)).evaluate(test)["log_loss"] for scales in (True, False)
        )
        assert on < off - 0.05


def test_who_rated_what_helps_where_people_choose_what_they_like():
    rng = np.random.default_rng(0)
    taste = rng.normal(size=(1500, 2)) @ rng.normal(size=(2, 150)) / 2
    chosen = rng.random(taste.shape) < 0.03 * np.exp(2 * taste.clip(max=1.5))
    train, test = qmc_dask.ingest(
        np.where(chosen, np.digitize(taste + rng.normal(size=taste.shape), [-0.5, 0.5, 1.5]), np.nan)
    ).split(0.2)
    on, off = (fit(train, solver=Variational(implicit=implicit)) for implicit in (True, False))
    assert on.evaluate(test)["rmse"] < 0.99 * off.evaluate(test)["rmse"]

    own = train.to_frame().query("row < 200")
    folded = on.fold_in(own.assign(row=own["row"] + 10**6))
    assert abs(folded.predict(own["row"] + 10**6, own["column"]) - on.predict(own["row"], own["column"])).mean() < 0.02


@pytest.mark.parametrize("solver", [Variational(), Gibbs(draws=100)], ids=repr)
@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_nearly_exact_data(solver, noise):
    generated = synthetic.low_rank(300, 200, 4, oversampling=5, noise=noise)
    model = fit(generated.data, solver=solver)
    assert generated.truth.error(model.row_factors, model.column_factors) < 0.005


@pytest.mark.parametrize("solver", [Variational(), Gibbs(draws=60)], ids=repr)
@pytest.mark.parametrize(("noise", "seed"), [(0.0, 0), (0.0, 3), (0.1, 3)])
def test_a_few_rows_far_larger_than_the_rest(solver, noise, seed):
    rng = np.random.default_rng(seed)
    matrix = np.outer(rng.lognormal(size=150), rng.lognormal(size=100))
    observed = np.where(rng.random(matrix.shape) < 0.3, matrix + noise * rng.normal(size=matrix.shape), np.nan)
    assert np.linalg.norm(dense(fit(observed, solver=solver)) - matrix) < 0.02 * np.linalg.norm(matrix)


@pytest.mark.parametrize("solver", [Variational(), Gibbs(draws=60)], ids=repr)
def test_a_tiny_given_sigma(solver):
    real, levels = synthetic.low_rank(150, 100, 3, p=0.3, noise=0.01), qmc_dask.Probit([-0.4, -0.15, 0.15, 0.4], 1e-4)
    cases = [(real, qmc_dask.Gaussian(0.01), 0.005), (synthetic.quantized(150, 100, likelihood=levels), levels, 0.2)]
    for (data, truth), likelihood, most in cases:
        model = fit(data, solver=solver, likelihood=likelihood)
        assert truth.error(model.row_factors, model.column_factors) < most
