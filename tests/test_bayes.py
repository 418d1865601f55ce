"""What is particular to the variational solver and the sampler."""

import numpy as np
import pytest
from conftest import dense
from scipy import special

import qmc_dask
from qmc_dask import Gibbs, Variational, fit, synthetic
from qmc_dask.kernels import gibbs, links
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.variational import COLUMN_BIAS, PINNED_IN_ROWS, ROW_BIAS, ColumnTerms, RowPrior
from qmc_dask.kernels.vectors import pad
from qmc_dask.solvers.bayes import sides
from qmc_dask.solvers.bayes.basis import canonical
from qmc_dask.solvers.bayes.columns import Steps, step
from qmc_dask.solvers.bayes.hyperpriors import Broad
from qmc_dask.solvers.bayes.priors import Prior
from qmc_dask.solvers.bayes.rows import FromRows
from qmc_dask.solvers.bayes.schedule import phase_at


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
    rows = Block.of(0, np.arange(2 * copies + 1), owners, np.tile(levels, copies).astype(np.uint8))
    blocks, link = (rows, rows.transposed(copies)), links.Link.ordinal(kind, edges[1:-1])
    sides = [gibbs.Draw(pad(np.ones((b.height, 1)), np.float32), np.ones(b.height, np.float32)) for b in blocks]
    for sweep in range(60):
        own, other = sides[sweep % 2], sides[1 - sweep % 2]
        prior = RowPrior(pad(np.full((len(own.factors), 1), 0.5), np.float32), pad(np.eye(1), np.float32), np.inf)
        gibbs.draw(blocks[sweep % 2], link, own, prior, other.factors, None, sweep, overshoot=0.0)
    drawn = sides[0].factors[:, 0].reshape(-1, 2) * sides[1].factors[:, :1]
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.03)
    np.testing.assert_allclose(drawn.var(axis=0), variance, rtol=0.06)


def test_the_canonical_basis_keeps_every_score():
    rng = np.random.default_rng(0)
    u, v = rng.normal(1, 1, (50, 5)), rng.normal(-1, 2, (40, 5))
    u[:, -1] = v[:, -2] = 1
    row_change, column_change = canonical(u.T @ u, v.T @ v)
    a, b = u @ row_change, v @ column_change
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

    own = train.to_frame().groupby("row").filter(lambda entries: len(entries) >= 15)  # Fewer would pass for new.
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


def side_from_known_prior(n=20_000):
    """Rows of rank 2 whose mean follows one of three features, and whose squared scales are Gamma(30, 30)."""
    rng = np.random.default_rng(0)
    features = np.linalg.qr(np.column_stack([np.ones(n), rng.normal(size=(n, 2))])).Q * np.sqrt(n)
    features = (features * np.sign(features[0, 0])).astype(np.float32)
    weights, root = np.array([[0.2, -0.1, 0.5, 1], [0.6, 0.3, -0.4, 0], [0, 0, 0, 0]]), np.zeros((4, 4))
    root[:3, :3] = np.tril(rng.uniform(0.2, 0.7, (3, 3)))
    factors = pad(features @ weights + rng.normal(size=(n, 4)) @ root.T, np.float32)
    scales = np.sqrt(rng.gamma(30, 1 / 30, n)).astype(np.float32)
    return features, factors, scales, Prior(weights, None, root @ root.T, 30.0)


@pytest.mark.parametrize("sampling", [False, True], ids=["learn", "draw"])
def test_a_prior_is_recovered_from_its_rows(sampling):
    (features, factors, scales, truth), rng = side_from_known_prior(), np.random.default_rng(1)
    prior = Prior.initial(np.full(4, 0.1), pinned=PINNED_IN_ROWS, bias=0.0).with_features(3).with_scales()
    for _ in range(8):
        moments = prior.at(features, np.full(len(factors), 10**6)).moments(factors, scales)
        prior = (
            prior.draw(moments, Broad.drawn(prior.precision[:3, :3], 1.0, rng), rng)
            if sampling
            else prior.learn(moments, 1.0)
        )
    np.testing.assert_allclose(prior.coefficients, truth.coefficients, atol=0.03)
    np.testing.assert_allclose(prior.covariance, truth.covariance, atol=0.03)
    assert prior.scale_shape == pytest.approx(truth.scale_shape, rel=0.06)
    assert (prior.coefficient_variances[2, :3] < 0.01 * prior.coefficient_variances[1, :3]).all()


def test_a_learned_covariance_includes_the_rows_variances():
    features, factors, scales, _ = side_from_known_prior()
    priors = Prior.initial(np.full(4, 0.1), COLUMN_BIAS, 0.0).at(features[:, :1], np.ones(len(factors)))
    variances = pad(np.tile([0.3, 0.2, 0.1, 0], (len(factors), 1)), np.float32)
    certain, uncertain = (priors.prior.learn(priors.moments(factors, scales, x), 1.0) for x in (None, variances))
    np.testing.assert_allclose(uncertain.covariance - certain.covariance, np.diag([0.3, 0.2, 0.1, 0]), atol=1e-4)


@pytest.mark.parametrize("is_high_signal", [False, True])
def test_columns_that_see_every_row_reach_their_optimum_in_one_step(is_high_signal):
    """Then each one's Hessian is exactly the shared one. A step that overshoots is damped the next time."""
    rng, free = np.random.default_rng(0), [0, 1, 3]
    rows, values = rng.normal(0.3, 1, (50, 4)), rng.normal(size=(50, 6))
    rows[:, COLUMN_BIAS] = 1
    priors = Prior.initial(np.array([0.5, 0.2, 0.1, 0.3]), ROW_BIAS, 0.4).at(
        np.ones((6, 1), np.float32), np.full(6, 50)
    )
    start, link = sides.at_prior_mean(range(6), priors.prior), links.Link(links.GAUSSIAN, np.empty(0), np.empty(0))

    def stepped(columns, last):
        gradients = (values - rows @ columns.means[:, :4].T).T @ rows
        gradients[:, ROW_BIAS] = 0
        sums = FromRows(
            terms=ColumnTerms(pad(gradients, np.float32), np.full(6, 50, np.float32), None),
            row_squares=pad(np.tile((rows**2).sum(axis=0), (6, 1)), np.float32) if is_high_signal else None,
        )
        return step(columns, priors, sums, rows.T @ rows / 50, last, link, phase_at(20, False, False, False, False))

    precision, design = np.diag(1 / np.array([0.5, 0.2, 0.3])), rows[:, free]
    hessian = precision + design.T @ design
    optimum = np.linalg.solve(hessian, design.T @ (values - rows[:, [ROW_BIAS]]) + (precision @ [0, 0, 0.4])[:, None]).T
    columns, steps = stepped(start, Steps.none(start))
    np.testing.assert_allclose(columns.means[:, free], optimum, atol=1e-5)
    np.testing.assert_allclose(columns.variances[:, free], np.tile(1 / hessian.diagonal(), (6, 1)), rtol=1e-5)
    assert (columns.means[:, 2] == 1).all()
    assert not columns.variances[:, 2].any()

    twice_too_far = steps._replace(vectors=2 * steps.vectors, slopes=2 * steps.slopes)
    _, after = stepped(start._replace(means=start.means + twice_too_far.vectors), twice_too_far)
    np.testing.assert_allclose(after.damping, 1.7, rtol=1e-3)
    np.testing.assert_allclose(after.vectors, -steps.vectors / 1.7, atol=1e-4)
