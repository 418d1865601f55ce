"""Exact recovery, and the derivatives behind it."""

import numpy as np
import pytest

import qmc_dask
from qmc_dask import RTRMC, fit, synthetic
from qmc_dask.likelihoods import choice as likelihoods
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.problem import Plan, Problem
from qmc_dask.solvers.rtrmc import cost, grassmann
from qmc_dask.solvers.rtrmc.state import State
from qmc_dask.solvers.rtrmc.trust_region import truncated_cg


def error(generated, rank, solver="rtrmc"):
    model = fit(generated.data, rank=rank, solver=solver)
    assert model.converged
    return generated.truth.error(model.row_factors, model.column_factors)


def observed(left, right, share=0.2):
    mask = np.random.default_rng(0).random((len(left), len(right))) < share
    return synthetic.Generated(qmc_dask.ingest(np.where(mask, left @ right.T, np.nan)), synthetic.Truth(left, right))


@pytest.mark.parametrize("likelihood", ["gaussian", "probit", "logit"])
def test_taylor_slopes_of_gradient_and_exact_hessian(likelihood):
    rng, frame = np.random.default_rng(0), synthetic.quantized(40, 25, 3, p=0.5).data.to_frame()
    data = qmc_dask.ingest((frame["row"], frame["column"], frame["value"], rng.uniform(0.3, 3, len(frame))))
    problem = Problem(data, likelihoods.named(likelihood), 3, 0, 0.0, Runner(2), Plan(data.bounds(3)))
    basis, rows = np.linalg.qr(rng.normal(size=(25, 3)))[0], problem.spread(problem.rows, np.zeros((40, 3)))
    state = State(rows, basis, 0.2, problem.likelihood.start(data)[0], 3, penalty=0.09)
    model = cost.quadratic_model(problem, state, exact=True, dtype=float)
    direction = grassmann.tangent(basis, rng.normal(size=(25, 3)), offset=0.7)
    slope = model.gradient_norm * np.vdot(model.unit_gradient, direction)
    bend = np.vdot(direction, model.hessian(direction))

    def cost_at(t):
        _, totals = cost.evaluate(problem, model.state, *grassmann.retract(basis, 0.2, t * direction))
        return totals.cost

    steps = np.array([1e-3, 3e-4])
    first = np.array([cost_at(t) for t in steps]) - model.cost - steps * slope
    for remainder, order in [(first, 2), (first - steps**2 * bend / 2, 3)]:
        assert np.log(abs(remainder[0] / remainder[1])) / np.log(steps[0] / steps[1]) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("solver", [RTRMC(), RTRMC(hessian="exact"), RTRMC(lam=0)], ids=repr)
@pytest.mark.parametrize("condition", [1, 150])
def test_exact_recovery(solver, condition):
    assert error(synthetic.low_rank(400, 700, 5, condition=condition), 5, solver) < 1e-10


@pytest.mark.parametrize("rank", [4, 12])
def test_a_rank_set_too_high(rank):
    assert error(synthetic.low_rank(300, 200, 3, p=0.3), rank) < 1e-10
    noisy = synthetic.low_rank(300, 200, 3, p=0.3, noise=0.5)
    assert error(noisy, rank) < 1.05 * error(noisy, 3)


@pytest.mark.parametrize("mean", [0.5, 3, -1])
def test_factors_that_are_not_centred(mean):
    rng = np.random.default_rng(1)
    assert error(observed(rng.normal(mean, 0.3, (300, 3)), rng.normal(mean, 0.3, (200, 3))), 3) < 1e-10


def test_rows_with_fewer_entries_than_the_rank():
    data, truth = synthetic.low_rank(2000, 150, 6, p=0.07)
    model, enough = fit(data, rank=6, solver="rtrmc"), data.tally.long_counts >= 9
    residual = model.row_factors @ model.column_factors.T - truth.left @ truth.right.T
    assert (data.tally.long_counts < 6).any()
    assert abs(residual[enough]).max() < 1e-7
    assert np.sqrt(np.mean(residual[~enough] ** 2)) < np.sqrt(6)


def test_noise_is_near_the_oracles():
    generated = synthetic.low_rank(500, 500, 5, oversampling=10, noise=0.5)
    assert error(generated, 5) * np.sqrt(
        np.mean((generated.truth.left @ generated.truth.right.T) ** 2)
    ) < 1.1 * 0.5 / np.sqrt(10)


def test_going_on_at_the_optimum_does_no_harm():
    generated = synthetic.low_rank(60, 40, 2, p=0.6)
    model = fit(generated.data, rank=2, solver="rtrmc", tol=0.0)
    assert generated.truth.error(model.row_factors, model.column_factors) < 1e-10


def test_noisy_data_with_a_rank_far_too_high_converges():
    generated = synthetic.low_rank(500, 400, 4, oversampling=8, noise=0.3, seed=1)
    assert error(generated, 9) < 1.05 * error(generated, 4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("least_eigenvalue", "radius"), [(0.5, 1e3), (0.5, 0.3), (-2.0, 5.0)])
def test_truncated_cg(seed, least_eigenvalue, radius):
    rng = np.random.default_rng(seed)
    rotation, gradient, metric = np.linalg.qr(rng.normal(size=(12, 12))).Q, rng.normal(size=12), rng.uniform(1, 4, 12)
    hessian = rotation * np.linspace(least_eigenvalue, 6, 12) @ rotation.T
    step = truncated_cg(gradient, lambda x: hessian @ x, lambda x: x / metric, radius, forcing=1e-10)

    def decrease(x):
        return -gradient @ x - x @ hessian @ x / 2

    assert step.decrease == pytest.approx(decrease(step.vector))
    assert step.length == pytest.approx(np.sqrt(metric @ step.vector**2))
    if radius == 1e3:
        np.testing.assert_allclose(step.vector, -np.linalg.solve(hessian, gradient), atol=1e-8)
    else:  # On the boundary, and at least as good as any step along the preconditioned gradient.
        steepest = -gradient / metric / np.sqrt(gradient**2 @ (1 / metric))
        assert step.length == radius
        assert step.decrease >= max(decrease(t * steepest) for t in np.linspace(0, radius, 50)) - 1e-12


def test_a_loose_tolerance_still_finds_every_dimension():
    data, truth = synthetic.low_rank(500, 400, 6, oversampling=6, noise=0.01, condition=30)
    model = fit(data, rank=6, solver="rtrmc", tol=1e-3)
    assert model.effective_rank == 6
    assert truth.error(model.row_factors, model.column_factors) < 0.01


@pytest.mark.parametrize(("lam", "weights"), [(2.0, [1.0]), (0.5, [0.01, 1.0])])
def test_rows_are_optimal_where_the_penalty_outweighs_their_entries(lam, weights):
    frame = synthetic.low_rank(60, 30, 2, p=0.6, noise=0.1).data.to_frame()
    rows, columns, weight = frame["row"], frame["column"], np.array(weights)[frame["row"] % len(weights)]
    model = fit((rows, columns, frame["value"], weight), rank=2, solver=RTRMC(lam=lam))
    basis, offset = model.column_factors[:, :2], model.row_factors[0, 2]
    slopes = lam**2 * model.row_factors[:, :2] @ basis.T
    slopes[rows, columns] = weight / weight.mean() * (model.latent(rows, columns) - frame["value"])
    assert offset == pytest.approx(frame["value"].mean(), abs=0.2)
    np.testing.assert_allclose(slopes @ basis, 0, atol=1e-4)
