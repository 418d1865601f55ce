"""Generated matrices, written block by block so that their size is limited only by the disk."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.observations import Observations, build
from qmc_dask.errors import MAX_DIMENSION, MAX_RANK, InputError
from qmc_dask.ingestion.merge import STORED_CHUNK
from qmc_dask.kernels import assembly, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.dense import largest_entry
from qmc_dask.kernels.random import choose
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.likelihoods.ordinal import Logit, Ordinal, Probit
from qmc_dask.store.locations import Location

RATING_THRESHOLDS = (-2.3, -1.43, -0.23, 1.0)
PAPER_THRESHOLDS = {2: (0.0,), 5: (-0.4, -0.15, 0.15, 0.4)}


class Truth(NamedTuple):
    """A generated matrix, ``left @ right.T``."""

    left: Array
    right: Array

    def error(self, row_factors: Array, column_factors: Array) -> float:
        """The relative Frobenius error of an estimate over all entries, exact to rounding."""
        difference = _norm(np.hstack([row_factors, -self.left]), np.hstack([column_factors, self.right]))
        return difference / _norm(*self)


class Generated(NamedTuple):
    data: Observations
    truth: Truth


def ratings(
    n_rows: int = 6_000,
    n_columns: int = 3_000,
    n_observations: int = 1_000_000,
    *,
    heavy_tails: bool = False,
    seed: int = 0,
    path: Location | None = None,
    force: bool = False,
) -> Generated:
    """Netflix-shaped ratings from 1 to 5: a few rows and columns hold most of them.

    Scores have rank 24, with biases. With `heavy_tails` the factors follow Student's t with 4 degrees
    of freedom and the noise is logistic, which is not the model that the solvers assume.
    """
    _check(n_rows, n_columns, 1, n_observations / max(n_rows * n_columns, 1))
    rng, deviations = np.random.default_rng(seed), np.arange(1, 25) ** -0.55
    deviations *= 0.62 / np.linalg.norm(deviations)

    def factors(size: int, pinned: int) -> Array:
        drawn = (
            rng.standard_t(4, (size, 26)).astype(np.float32) / 2**0.5
            if heavy_tails
            else rng.standard_normal((size, 26), np.float32)
        )
        drawn *= np.append(np.sqrt(deviations), [0.5, 0.5])
        drawn[:, pinned] = 1
        return drawn

    truth = Truth(factors(n_rows, pinned=25), factors(n_columns, pinned=24))
    activity, popularity = rng.lognormal(0, 1.2, n_rows), np.minimum(rng.lognormal(0, 1.9, n_columns), 250)
    long, short = (activity, popularity) if n_rows >= n_columns else (popularity, activity)
    counts = np.zeros(len(long))
    for _ in range(50):  # What the busiest of the longer side cannot hold goes to the others.
        room = np.where(counts < len(short), long, 0)
        counts = np.minimum(counts + room * (n_observations - counts.sum()) / max(room.sum(), 1e-9), len(short))
    counts = np.diff(np.round(counts.cumsum()), prepend=0).clip(0, len(short)).astype(np.int64)
    likelihood = Logit(RATING_THRESHOLDS, math.sqrt(3) / math.pi) if heavy_tails else Probit(RATING_THRESHOLDS, 1.0)
    return _generate(truth, [(counts, short)], likelihood.observe, _from_one(5), seed, path, force)


def quantized(
    n_rows: int = 200,
    n_columns: int = 200,
    rank: int = 3,
    *,
    p: float = 0.4,
    q: float | None = None,
    levels: int | None = None,
    likelihood: Ordinal | None = None,
    alpha: float = 1.0,
    seed: int = 0,
    path: Location | None = None,
    force: bool = False,
) -> Generated:
    """Bhaskar's benchmark: uniform factors, scaled so that the largest entry is `alpha`, quantized to 1…K.

    Rows and columns each form two equal clusters. An entry is observed with probability `p` within a
    cluster and `q` across; by default q = p, which is uniform sampling. The likelihood defaults to
    `paper_likelihood(levels)`, and the levels to five.
    """
    _check(n_rows, n_columns, rank, p, p if q is None else q)
    likelihood = likelihood or paper_likelihood(5 if levels is None else levels)
    if likelihood.thresholds is None or likelihood.sigma is None:
        raise InputError("To generate data, the likelihood needs its thresholds and its sigma.")
    if levels not in (None, len(likelihood.thresholds) + 1):
        raise InputError(f"{len(likelihood.thresholds)} thresholds do not make {levels} levels.")
    rng = np.random.default_rng(seed)
    left, right = (rng.uniform(-0.5, 0.5, (size, rank)) for size in (n_rows, n_columns))
    truth = Truth(left * alpha / largest_entry(pad(left, float), pad(right, float)), right)
    long, short = (np.arange(size) < size // 2 for size in sorted((n_rows, n_columns), reverse=True))
    patterns = [
        (rng.binomial((short == half).sum(), np.where(long == half, p, p if q is None else q)), short == half)
        for half in (True, False)
    ]
    return _generate(truth, patterns, likelihood.observe, _from_one(len(likelihood.thresholds) + 1), seed, path, force)


def paper_likelihood(levels: int) -> Probit:
    """Normal noise of 0.18 with the paper's thresholds; for other numbers of levels, evenly spaced ones."""
    if levels < 2:
        raise InputError(f"There must be at least 2 levels, not {levels}.")
    return Probit(PAPER_THRESHOLDS.get(levels) or np.linspace(-0.6, 0.6, levels + 1)[1:-1].tolist(), 0.18)


def low_rank(
    n_rows: int = 1_000,
    n_columns: int = 1_000,
    rank: int = 10,
    *,
    p: float | None = None,
    oversampling: float | None = None,
    noise: float = 0.0,
    condition: float = 1.0,
    seed: int = 0,
    path: Location | None = None,
    force: bool = False,
) -> Generated:
    """Real entries of a product of standard normal factors, plus normal noise of deviation `noise`.

    A share `p` of the entries is observed, or else `oversampling` (by default 5) times the matrix's degrees of
    freedom. Singular values fall geometrically by the factor `condition`.
    """
    if p is None:
        freedom = rank * (n_rows + n_columns - rank)
        p = min(1, (5.0 if oversampling is None else oversampling) * freedom / max(n_rows * n_columns, 1))
    elif oversampling is not None:
        raise InputError("Give p or oversampling, not both.")
    _check(n_rows, n_columns, rank, p)
    rng = np.random.default_rng(seed)
    truth = Truth(
        rng.standard_normal((n_rows, rank)) * np.geomspace(1, 1 / condition, rank),
        rng.standard_normal((n_columns, rank)),
    )
    short, long = sorted((n_rows, n_columns))
    return _generate(
        truth,
        [(rng.binomial(short, p, long), np.ones(short))],
        partial(_perturb, noise),
        Levels(),
        seed,
        path,
        force,
    )


def _check(n_rows: int, n_columns: int, rank: int, *shares: float) -> None:
    if not (1 <= min(n_rows, n_columns) <= max(n_rows, n_columns) <= MAX_DIMENSION and 1 <= rank <= MAX_RANK):
        raise InputError(f"Dimensions run from 1 to {MAX_DIMENSION:,}, and the rank from 1 to {MAX_RANK}.")
    if not (min(shares) >= 0 and 0 < max(shares) <= 1):
        raise InputError("The share of observed entries must lie between 0 and 1.")


def _from_one(n_levels: int) -> Levels:
    return Levels(np.arange(n_levels) + 1, declared=True)


def _norm(left: Array, right: Array) -> float:
    return float(np.linalg.norm(np.linalg.qr(left).R @ np.linalg.qr(right).R.T))


def _generate(
    truth: Truth, patterns: list[tuple[Array, Array]], observe: Callable[..., Array], levels: Levels,
    seed: int, path: Location | None, force: bool,
) -> Generated:  # fmt: skip
    """Each pattern gives every long row a number of entries, and each short column its weight among them."""
    transposed = len(truth.left) < len(truth.right)
    long, short = truth[::-1] if transposed else truth
    ends = np.append(0, sum(counts for counts, _ in patterns).cumsum())  # type: ignore[union-attr]
    bounds = np.unique([0, *np.searchsorted(ends, np.arange(0, ends[-1], STORED_CHUNK)), len(long)]).tolist()
    makers = (
        partial(_block, a, long[a:b], short, [(counts[a:b], weights) for counts, weights in patterns], observe, seed)
        for a, b in pairwise(bounds)
    )
    labels = Labels(np.arange(len(long)), np.arange(len(short)), transposed, levels)
    return Generated(build(labels, makers, int(ends[-1]), path, force), truth)


def _block(
    first: int, long: Array, short: Array, patterns: list[tuple[Array, Array]], observe: Callable[..., Array], seed: int
) -> Block:
    rng = np.random.default_rng([seed, 1, first])
    rows = np.concatenate([np.repeat(np.arange(len(long), dtype=np.uint32), counts) for counts, _ in patterns])
    columns = np.concatenate([choose(counts, weights, int(rng.integers(2**62))) for counts, weights in patterns])
    starts, columns, order = assembly.arrange(rows, columns, len(long), len(short))
    scores = products.scores(pad(long, long.dtype), pad(short, long.dtype), rows[order], columns)
    return Block.of(first, starts, columns, observe(scores, rng))


def _perturb(noise: float, scores: Array, rng: np.random.Generator) -> Array:
    return scores + noise * rng.standard_normal(len(scores)) if noise else scores
