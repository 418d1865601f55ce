"""Kernels against dense NumPy and SciPy."""

import os
import platform
import sys

import numpy as np
import pytest
from conftest import python
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from qmc_dask.kernels import assembly, dense, gibbs, jacobi, links, newton
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.jit import kernel
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.random import normals
from qmc_dask.kernels.variational import Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import aligned, blank, pad

THRESHOLDS = np.array([-1.0, -0.9, 0.4, 2.0])
KINDS = [links.PROBIT, links.LOGIT]


def log_probability(kind, low, high):
    log_cdf = special.log_ndtr if kind == links.PROBIT else special.log_expit
    a, b = np.minimum(low, -high), np.minimum(high, -low)
    return log_cdf(b) + np.log1p(-np.exp(log_cdf(a) - log_cdf(b)))


def reference(kind, levels, scores, thresholds=THRESHOLDS, h=1e-3):
    """The loss, and the slope and curvature of the log-likelihood, by central differences."""
    edges = np.array([-np.inf, *thresholds, np.inf])
    below, at, above = (
        log_probability(kind, edges[levels] - x, edges[levels + 1] - x) for x in (scores - h, scores, scores + h)
    )
    return -at, (above - below) / (2 * h), (2 * at - above - below) / h**2


def one_row(levels):
    return Block.of(0, np.array([0, len(levels)]), np.zeros(len(levels), np.uint32), levels.astype(np.uint8))


def random_block(rng, height=9, width=70):
    mask = rng.random((height, width)) < np.linspace(0, 1, height)[:, None]
    levels, weights = rng.integers(5, size=mask.shape), rng.uniform(0.5, 2, mask.shape).astype(np.float32) * mask
    starts, columns = np.append(0, mask.sum(axis=1).cumsum()), np.nonzero(mask)[1].astype(np.uint32)
    return Block.of(0, starts, columns, levels[mask].astype(np.uint8), weights[mask]), levels, weights


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-3), (np.float64, 2e-6)])
def test_links_far_into_both_tails(kind, dtype, tolerance):
    scores, levels = (x.reshape(-1) for x in np.meshgrid(np.linspace(-40, 40, 321), np.arange(5)))
    loss, slope, curvature = reference(kind, levels, scores)
    link, block, scores = Link.ordinal(kind, THRESHOLDS), one_row(levels), scores.astype(dtype)
    found = links.slopes(block, link, scores)
    np.testing.assert_allclose(found[0], slope, rtol=tolerance / 10, atol=tolerance / 10)
    np.testing.assert_allclose(found[1], curvature, atol=tolerance)
    assert links.threshold_terms(block, link, scores).loss == pytest.approx(loss.sum(), rel=tolerance / 1e3)


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities(kind):
    scores, link = np.linspace(-9, 9, 37), Link.ordinal(kind, THRESHOLDS)
    expected = np.exp(-reference(kind, np.arange(5)[None], scores[:, None])[0])
    np.testing.assert_allclose(links.probabilities(link, scores, np.ones(37)), expected, rtol=1e-8, atol=1e-24)
    np.testing.assert_allclose(
        links.expectation(link, scores, np.ones(37), np.arange(5.0) ** 2), expected @ np.arange(5) ** 2, atol=1e-9
    )


@pytest.mark.parametrize("kind", KINDS)
def test_threshold_derivatives(kind):
    rng = np.random.default_rng(0)
    block, scores, step = one_row(rng.integers(5, size=700)), rng.normal(size=700), 1e-6 * rng.normal(size=4)
    below, at, above = (
        links.threshold_terms(block, Link.ordinal(kind, THRESHOLDS + k * step), scores) for k in (-1, 0, 1)
    )
    assert (above.loss - below.loss) / 2 == pytest.approx(at.gradient @ step, rel=1e-5)
    np.testing.assert_allclose((above.gradient - below.gradient) / 2, at.hessian @ step, rtol=1e-5)


@pytest.mark.parametrize("rank", [1, 14, 15, 37, 200])
def test_variational_sweep(rank):
    rng, used = np.random.default_rng(rank), rank + 2
    block, levels, weights = random_block(rng, width=60)
    u, v, mean = (rng.normal(size=(n, used)) / used**0.5 for n in (9, 60, 9))
    t, root = rng.uniform(0, 0.02, (60, used)), rng.normal(size=(used, used))
    u[:, -1], mean[:, -1], v[:, -2], t[:, -2] = 1, 1, 1, 0
    precision = root @ root.T / used + 3 * np.eye(used)
    precision[-1] = precision[:, -1] = 0

    _, g, w = (weights * x for x in reference(links.PROBIT, levels, u @ v.T))
    gradient, s = g @ v - (w @ t) * u + (mean - u) @ precision, 1 / (precision.diagonal() + w @ (v**2 + t) + 1e-30)
    s[:, -1] = s[0] = 0
    step = s * gradient
    bend = (w * (step @ v.T) ** 2).sum(axis=1) + ((w @ t) * step**2 + step @ precision * step).sum(axis=1)
    step *= ((gradient * step).sum(axis=1) / (bend + 1e-30))[:, None]
    sums = (g - w * (step @ v.T)).T @ (u + step) - (w.T @ s) * v
    sums[:, -2] = 0

    u32, v32, t32, mean32, precision32 = (pad(x, np.float32) for x in (u, v, t, mean, precision))
    own, columns = Posterior(u32, blank(u32), np.ones(9, np.float32)), Posterior(v32, t32, np.ones(60, np.float32))
    link, prior = Link.ordinal(links.PROBIT, THRESHOLDS), RowPrior(mean32, precision32, np.inf)
    terms = sweep(block, link, own, prior, columns)
    np.testing.assert_allclose(terms.curvatures, w.sum(axis=0), rtol=2e-3)
    for found, expected in [(own.means, u + step), (own.variances, s), (terms.gradients, sums)]:
        np.testing.assert_allclose(found[:, :used], expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [1, 8, 21])
def test_newton_finds_each_rows_optimum(kind, rank):
    rng = np.random.default_rng(rank)
    (block, levels, weights), v, start = random_block(rng), rng.normal(size=(70, rank)), 30 * rng.normal(size=(9, rank))
    u, totals = newton.solve(
        block, Link.ordinal(kind, THRESHOLDS), 0.3, newton.Ridge(0.1 * np.eye(rank), 0.1), v, start
    )
    loss, slope, _ = reference(kind, levels, u @ v.T + 0.3)
    np.testing.assert_allclose((weights * slope) @ v, 0.1 * u, atol=1e-4)
    assert totals.loss == pytest.approx((weights * loss).sum())


def test_a_long_row_loses_little_by_sampling_its_columns_variances():
    rng, n = np.random.default_rng(0), 2_000
    block = Block.of(0, np.array([0, n]), np.arange(n, dtype=np.uint32), rng.normal(size=n))
    v, t = rng.normal(size=(n, 16)), rng.exponential(0.3, (n, 16))
    own = Posterior(*(aligned(1, 16, np.float32) for _ in range(2)), np.ones(1, np.float32))
    prior = RowPrior(blank(own.means), pad(np.eye(16), np.float32), np.inf)
    columns = Posterior(pad(v, np.float32), pad(t, np.float32), np.ones(n, np.float32))
    sweep(block, Link(links.GAUSSIAN, np.empty(0), np.empty(0)), own, prior, columns)
    np.testing.assert_allclose(own.variances[0], 1 / (1 + (v**2 + t).sum(axis=0)), rtol=0.04)


@pytest.mark.parametrize("rank", [3, 18])
def test_each_columns_hessian_is_inverted(rank):
    rng = np.random.default_rng(rank)
    (block, _, weights), rows, vectors = random_block(rng), rng.normal(size=(9, rank)), rng.normal(size=(70, rank))
    hessians = jacobi.hessians(block, pad(rows, np.float32), block.weights, 70, rank)
    found = jacobi.solve(jacobi.invert(hessians, np.eye(rank), np.full(70, 0.5), 1.0), pad(vectors, np.float32))
    exact = np.einsum("ij,ia,ib->jab", weights, rows, rows) + 0.5 * np.eye(rank)
    np.testing.assert_allclose(found[:, :rank], np.linalg.solve(exact, vectors[..., None])[..., 0], atol=1e-3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The targets are x86 processors.")
def test_kernels_compiled_for_a_generic_processor():
    code = "import sys, pytest; pytest.main(['-q', '-p', 'no:cacheprovider', sys.argv[1]])"
    one_test = f"{__file__}::test_variational_sweep[37]"
    assert "1 passed" in python(code, one_test, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The target is an x86 processor.")
def test_the_variational_pass_compiles_for_avx_512(tmp_path):
    """It is not run, as this processor may lack those instructions."""
    code = """
import numba, qmc_dask.kernels.variational as module
from test_kernels import test_variational_sweep
compiled = module._sweep
def only_compile(*arguments):
    compiled.compile(tuple(map(numba.typeof, arguments)))
    raise SystemExit(print("zmm" in compiled.inspect_asm(compiled.signatures[0])))
module._sweep = only_compile
test_variational_sweep(14)
"""
    target = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert python(code, PYTHONPATH=os.pathsep.join(sys.path), **target).strip() == "True"


@kernel
def augment(link, work, n):
    gibbs.augment(link, 7, work, n)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("low", "high"), [(-1e15, 0.3), (-0.5, 1.0), (2.0, 2.5), (-30.0, -29.0), (25.0, 1e15)])
def test_drawn_noise_has_the_truncated_distribution(kind, low, high):
    n = 20_000
    work = links.workspace(n, np.float32)
    work[[links.LOW, links.HIGH, links.INVERSE_NOISE, links.WEIGHT]] = np.array([low, high, 1, 1])[:, None]
    augment(links.Link.ordinal(kind, np.zeros(1), 1.0), work, n)
    precision = work[links.CURVATURE, :n].astype(float)
    z = (work[links.SLOPE, :n] / precision).clip(low + 1e-9, high)
    share = np.exp(log_probability(kind, np.full(n, low), z) - log_probability(kind, low, high))
    assert stats.kstest(share, "uniform").statistic < 0.015
    assert precision.mean() == pytest.approx(np.mean(np.tanh(z / 2) / z) if kind == links.LOGIT else 1, rel=0.02)


def test_normal_numbers_do_not_depend_on_the_split():
    whole = normals(3, 0, 2000, 20)
    assert stats.kstest(whole.reshape(-1), "norm").pvalue > 0.01
    np.testing.assert_array_equal(normals(3, 700, 10, 20), whole[700:710])


@given(
    st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 60), st.integers(1, 12), st.sampled_from([0.0, 1.0, 4.0])
)
def test_pruned_infinity_norm_equals_brute_force(seed, height, width, rank, skew):
    rng = np.random.default_rng(seed)
    u, v = (rng.normal(size=(n, rank)) * rng.lognormal(0, skew, (n, 1)) for n in (height, width))
    assert dense.largest_entry(pad(u, float), pad(v, float)) == pytest.approx(abs(u @ v.T).max(), rel=1e-12)


def test_barrier_across_tiles():
    rng = np.random.default_rng(0)
    u, v = rng.normal(size=(201, 3)), rng.normal(size=(1031, 3))
    u *= 0.999 / abs(u @ v.T).max()
    x = u @ v.T
    barrier = dense.barrier(u, v)
    assert barrier.value == pytest.approx(-np.log1p(-(x**2)).sum(), rel=1e-11)
    np.testing.assert_allclose(barrier.row_gradient, 2 * x / (1 - x**2) @ v, rtol=1e-8)
    np.testing.assert_allclose(barrier.column_gradient, (2 * x / (1 - x**2)).T @ u, rtol=1e-8)
    np.testing.assert_allclose(barrier.column_squares, ((2 * x / (1 - x**2)) ** 2).sum(axis=0), rtol=1e-8)
    assert dense.barrier(1.002 * u, v).value == np.inf


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9000) | st.integers(0, 3)), max_size=80))
def test_arranging_sorts_and_keeps_the_last(pairs):
    rows, columns = np.array(pairs, np.uint32).reshape(-1, 2).T.copy()
    starts, arranged, order = assembly.arrange(rows, columns, 6, 9001)
    assert order.tolist() == [position for _, position in sorted({pair: k for k, pair in enumerate(pairs)}.items())]
    np.testing.assert_array_equal(assembly.from_gaps(starts, assembly.to_gaps(starts, arranged))[0], columns[order])


def test_encoding_outgrows_its_table():
    numbers = np.random.default_rng(0).integers(-(2**62), 2**62, 40_000).repeat(2)
    codes, distinct = assembly.encode(numbers, len(numbers))
    np.testing.assert_array_equal(distinct[codes], numbers)
    assert len(distinct) == 40_000
    assert assembly.encode(numbers, 100) is None


def test_a_second_process_neither_compiles_nor_loads_numbas_library():
    assembly.count(np.zeros(1, np.uint32), 1)
    code = "import numpy as np; from qmc_dask.kernels import assembly as a; a.count(np.zeros(1, np.uint32), 1); "
    code += "import sys; print(len(a._count.stats.cache_misses), 'numba.np.linalg' in sys.modules)"
    assert python(code).strip() == "0 False"


@pytest.mark.skipif(sys.platform != "linux", reason="Needs a path that cannot be made.")
def test_kernels_run_with_no_writable_cache():
    code = "import numpy as np; from qmc_dask.kernels import assembly; print(assembly.count(np.zeros(3, np.uint32), 1))"
    assert python(code, NUMBA_CACHE_DIR="/proc/none").strip() == "[3]"
