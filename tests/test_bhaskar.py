"""The paper's two algorithms and its theory."""

import numpy as np
import pytest
import scipy.sparse
from conftest import dense
from scipy import special

import qmc_dask
from qmc_dask import FitError, InputError, LogBarrier, Logit, Probit, ProjectedGradient, fit, synthetic, theory
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.bhaskar import nesterov
from qmc_dask.solvers.problem import Plan, Problem

PAPER = synthetic.paper_likelihood(5)


@pytest.mark.parametrize(
    "solver",
    [
        ProjectedGradient(0.6),
        LogBarrier(0.6, lam=0.01),
        LogBarrier(0.6, "path"),
        LogBarrier(0.6, [1, 0.5], accelerate=False),
    ],
    ids=repr,
)
def test_both_constraints_hold(generated, solver):
    model = fit(generated.data, rank=2, solver=solver, likelihood=PAPER, max_iter=150)
    assert abs(dense(model)).max() <= 0.6
    assert np.linalg.matrix_rank(dense(model)) == 2
    folded = model.fold_in((["new"] * 9, np.arange(9), [5] * 9))
    assert abs(folded.latent("new", np.arange(120))).max() <= 0.6 + 1e-12


@pytest.mark.parametrize(
    "bounds", [[[0, 40]], [[0, 9], [9, 9], [9, 40]], [[k, k + 2] for k in range(0, 32, 2)] + [[32, 32, 40]]], ids=len
)
@pytest.mark.parametrize(("likelihood", "cdf"), [(PAPER, special.ndtr), (Logit(PAPER.thresholds, 0.18), special.expit)])
def test_objective_and_gradient_match_a_dense_reference(bounds, likelihood, cdf):
    rng, data = np.random.default_rng(0), synthetic.quantized(40, 25, 2, p=0.5).data
    frame, edges = data.to_frame(), np.array([-np.inf, *PAPER.thresholds, np.inf]) / 0.18

    def objective(u, v):
        x = u @ v.T
        scores = x[frame["row"], frame["column"]]
        chances = cdf(edges[frame["value"]] - scores) - cdf(edges[frame["value"] - 1] - scores)
        return -np.log(chances).sum() - 0.7 * np.log(1 - (0.18 * x) ** 2).sum()

    problem, link = Problem(data, likelihood, 2, 0, 0.0, Runner(2), Plan(bounds)), likelihood.start(data)[0]
    u, v, du, dv = (0.5 * rng.normal(size=(n, 3)) for n in (40, 25, 40, 25))
    state = nesterov.Descent(problem, problem.blocks).start(
        problem.spread(problem.rows, u), v, link, 1.0, np.array([0.7])
    )
    assert state.objective == pytest.approx(objective(u, v), rel=1e-9)
    descents = state.rows.joined().descent, state.columns.descent
    squares = (2 * 0.18 * u @ v.T / (1 - (0.18 * u @ v.T) ** 2)) ** 2
    sides = zip(data.tally.counts, (25, 40), (squares.sum(axis=1), squares.sum(axis=0)), strict=True)
    curvatures = (nesterov.row_curvatures(*side, link, 0.7, 1 / 0.18) for side in sides)
    slope = -sum(np.vdot(d * scale, step) for d, scale, step in zip(descents, curvatures, (du, dv), strict=True))
    remainders = [objective(u + t * du, v + t * dv) - state.objective - t * slope for t in (1e-2, 1e-3)]
    assert np.log10(remainders[0] / remainders[1]) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("rank", "certified"), [(1, False), (2, True)])
def test_the_spare_dimension_vanishes_only_if_the_rank_is_enough(rank, certified):
    data = synthetic.low_rank(60, 50, 2, p=1.0).data
    model = fit(data, rank=rank, solver=LogBarrier(alpha=30, lam=1e-3), likelihood="gaussian")
    assert model.history[-1]["rank_deficient"] is certified


def test_cross_validation_beats_a_tiny_weight():
    data, truth = synthetic.quantized(100, 100, 3, p=0.2)
    chosen, tiny = (
        fit(data, rank=3, solver=LogBarrier(lam=lam), likelihood=PAPER, max_iter=200) for lam in ("cv", 1e-3)
    )
    assert truth.error(chosen.row_factors, chosen.column_factors) < 0.9 * truth.error(
        tiny.row_factors, tiny.column_factors
    )


def test_refusals(generated):
    with pytest.raises(InputError, match="outside"):
        fit(generated.data, rank=2, solver=ProjectedGradient(0.3), likelihood=PAPER)
    huge = scipy.sparse.coo_array(([1, 2], ([0, 1], [0, 1])), shape=(1_000_000, 100_000))
    with pytest.raises(FitError, match=r"hours here\. Use solver='projected-gradient'"):
        fit(huge, rank=2, solver="log-barrier")


def test_constants_of_the_one_bit_logit():
    likelihood = Logit([0.0], 0.5)
    assert theory.lipschitz_alpha(likelihood, 1.0) == pytest.approx(special.expit(2) / 0.5)
    assert theory.gamma_alpha(likelihood, 1.0) == pytest.approx(special.expit(2) * special.expit(-2) / 0.25)


def test_the_bound_falls_as_the_root_of_n():
    graphs = [theory.SamplingGraph((n, n), n * n // 2, n / 2, n**0.5, 1, 0, 0) for n in (100, 400)]
    small, large = (theory.error_bound(Probit([0.0], 0.5), 1.0, 3, graph) for graph in graphs)
    assert small / large == pytest.approx(2)


@pytest.mark.parametrize(
    ("p", "q", "components", "verdict"),
    [(0.35, 0.35, 1, "Well"), (0.68, 0.02, 1, "weakly linked"), (0.7, 0, 2, "2 groups")],
)
def test_sampling_graph(p, q, components, verdict):
    data = synthetic.quantized(150, 220, p=p, q=q).data
    frame, mask = data.to_frame(), np.zeros(data.shape)
    mask[frame["row"], frame["column"]] = 1
    assert (mask[:75, :110].mean(), mask[:75, 110:].mean()) == pytest.approx((p, q), abs=0.02)
    graph = qmc_dask.theory.sampling_graph(data)
    assert (graph.sigma_1, graph.sigma_2) == pytest.approx(np.linalg.svd(mask)[1][:2], rel=0.01)
    assert graph.components == components
    assert verdict in graph.verdict
