"""Whether a fit has learned anything: its leave-one-out error beside that of the mean plus a bias for each id.

Both are on the same sample, of the values as the solver was given them, times any magnitudes. Intervals have no values
to fit biases to, so theirs are the fit's own; and in a table the rival is each column's own distribution.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.magnitudes import Magnitudes
from qmc_dask.data.recoding import Recoding
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels import links, products
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.choice import family_of
from qmc_dask.likelihoods.interval import IntervalForecast
from qmc_dask.parallel.blocks import Blocks, zipped
from qmc_dask.parallel.exchange import Exchange

from .additive import Additive, SideSums
from .biases import Biases, are_alone, fit_biases, left_out_errors
from .problem import Pass, Problem
from .samples import Place, Sample, Scores

MOST_LEVERAGE = 0.9
MOST_SAMPLED_LEVERAGE = 0.6  # Variances from draws are noisy.
MOST_LEVERAGE_IN_TABLE = 0.5  # Diagonal variances are far too large where a few columns fix each other.
FURTHEST = 10  # Deviations of the values. In the verdict no error counts for more, or one outlier could decide it.
SIGNIFICANT = 2.0  # Standard errors of the gain.
LEAST_GAIN = 0.004  # Of the squared error. The estimates are not more exact than this.


class _Shared(NamedTuple):
    link: Link
    most_leverage: float
    levels: Levels
    mean: float
    deviation: float


class _Sums(NamedTuple):
    """Weighted."""

    weight: float
    squares: Array  # Of the errors of the fit, of the biases, and of the mean alone.
    limited: Array  # The same, with none past `FURTHEST`.
    squared_gains: Array  # Of each entry's term in the difference of those from the fit's.


class Assessment(NamedTuple):
    diagnostics: dict[str, Any]
    biases: tuple[Blocks[Array], Blocks[Array]] | None = None  # As `Side.biases`. They are deviations from the mean.

    def noted_in(self, factors: Factors) -> Factors:
        if self.biases is None:
            return factors
        rows, columns = factors.rows._replace(biases=self.biases[0]), factors.columns._replace(biases=self.biases[1])
        return factors._replace(rows=rows, columns=columns)


def against_biases(
    problem: Problem, factors: Factors, magnitudes: Magnitudes | None, moments: tuple[Array, Array] | None
) -> Assessment:
    """For factors and any `Solver.sample_moments` as a solver gives them. It takes a few quick passes."""
    if factors.is_bayesian:
        over, sample = problem.by_row, problem.sample
    else:
        over = Pass(problem.blocks, Exchange.with_all(problem.blocks, problem.columns.layout))
        sample = problem.sample_of(over)
    rows, columns = _posteriors(problem, factors, sample, over.exchange)
    met = over.exchange.pull(columns)
    scores = sample.view(_scores, rows, met, factors.offset)
    if moments:
        scores = scores.view(_with_moments, problem.sample_places, moments)
    most_leverage = MOST_SAMPLED_LEVERAGE if moments else MOST_LEVERAGE
    if problem.data.labels.is_table:
        return _of_intervals(
            sample, scores, 0.0, 1.0, factors.link, MOST_SAMPLED_LEVERAGE if moments else MOST_LEVERAGE_IN_TABLE
        )
    if problem.data.labels.are_intervals:
        additive = Additive.of(*sample.sum(_sampled_moments, rows, met))
        of_biases = sample.view(_additive_scores, rows, met, additive, factors.offset)
        inverse_noise = float(factors.link.predictive_inverse_noise(np.ones(()), np.array(additive.variance)))
        return _of_intervals(sample, scores, of_biases, inverse_noise, factors.link, most_leverage)
    sizes: Blocks[Array] | float = 1.0
    if magnitudes:
        pulled = over.exchange.pull(problem.spread(problem.columns, magnitudes.short))
        sizes = sample.view(_sizes, problem.spread(problem.rows, magnitudes.long), pulled)
    row_biases, column_biases = fit_biases(problem, over)
    tally = problem.data.tally
    shared = _Shared(factors.link, most_leverage, problem.data.labels.levels, tally.mean, tally.deviation)
    sums = sample.sum(_errors, scores, sizes, row_biases, over.exchange.pull(column_biases), shared)
    rival = 1 + int(sums.limited[1:].argmin())  # Gross outliers can make the biases worse than none.
    own, baseline = np.sqrt(sums.squares[[0, rival]] / sums.weight).tolist()
    gain = sums.limited[rival] - sums.limited[0]
    beats = gain > max(SIGNIFICANT * math.sqrt(sums.squared_gains[rival]), LEAST_GAIN * sums.limited[rival])
    diagnostics = {"leave_one_out_rmse": own, "biases_rmse": baseline, "beats_biases": bool(beats)}
    if magnitudes:  # The biases are then not of the user's values.
        return Assessment(diagnostics)
    return Assessment(diagnostics, (_for_model(row_biases), _for_model(column_biases)))


def _for_model(biases: Blocks[Biases]) -> Blocks[Array]:
    return biases.field("values").view(np.astype, np.float32).appended(0)


def _of_intervals(
    sample: Blocks[Sample], scores: Blocks[Scores], of_biases: Blocks[Array] | float, inverse_noise: float,
    link: Link, most_leverage: float,
) -> Assessment:  # fmt: skip
    """The biases' scores and inverse noise are given. Errors are distances to the intervals, and log-losses decide."""
    weight, squares, gain, squared_gain = sample.sum(
        _interval_errors, scores, of_biases, inverse_noise, link, most_leverage
    )
    own, baseline = np.sqrt(squares / weight).tolist()
    beats = gain > max(SIGNIFICANT * math.sqrt(squared_gain), LEAST_GAIN / 2 * weight)
    return Assessment({"leave_one_out_rmse": own, "biases_rmse": baseline, "beats_biases": bool(beats)})


def _interval_errors(
    sample: Sample, scores: Scores, of_biases: Array | float, inverse_noise: float, link: Link, most_leverage: float
) -> tuple[float, Array, float, float]:
    ones, weights = np.ones(sample.block.size), sample.weights.astype(float)
    both = sample.left_out(link, scores, most_leverage), (of_biases * ones, inverse_noise * ones)
    own, baseline = (IntervalForecast(link, Levels(), *x).misses(sample.block.observed) for x in both)
    gains = weights * (baseline.log_losses - own.log_losses).clip(-(FURTHEST**2) / 2, FURTHEST**2 / 2)
    squares = np.square([own.residuals, baseline.residuals]) @ weights
    return float(weights.sum()), squares, float(gains.sum()), float(gains @ gains)


def _sampled_moments(sample: Sample, rows: Posterior, columns: Posterior) -> tuple[SideSums, SideSums]:
    i, j = sample.block.rows, sample.block.columns
    return (
        SideSums.of(rows.means[i], rows.variances[i], sample.weights),
        SideSums.of(columns.means[j], columns.variances[j], sample.weights),
    )


def _additive_scores(sample: Sample, rows: Posterior, columns: Posterior, additive: Additive, offset: float) -> Array:
    return additive.scores(rows.means, columns.means, sample.block.rows, sample.block.columns) + offset


def _scores(sample: Sample, rows: Posterior, columns: Posterior, offset: float) -> Scores:
    scores = sample.scores(rows, columns)
    return scores._replace(means=scores.means + offset)


def _with_moments(scores: Scores, place: Place, moments: tuple[Array, Array]) -> Scores:
    means, variances = (x[place.entries].astype(np.float32) for x in moments)
    return Scores(means, variances, np.zeros_like(means), scores.scales)


def _sizes(sample: Sample, rows: Array, columns: Array) -> Array:
    return rows[sample.block.rows].astype(float) * columns[sample.block.columns]


def _errors(
    sample: Sample, scores: Scores, sizes: Array | float, row_biases: Biases, column_biases: Biases, shared: _Shared
) -> _Sums:
    link, most_leverage, levels, mean, deviation = shared
    values, weights = levels.numbers_in(sample.block), sample.weights.astype(float)
    forecast = family_of(link, Recoding()).forecast(link, levels, *sample.left_out(link, scores, most_leverage))
    of_biases = left_out_errors(sample.block, values - mean, row_biases, column_biases)
    # Without its only entry an id is unknown, which no step from the fit can show. The biases' error has to do.
    own = np.where(are_alone(sample.block, row_biases, column_biases), of_biases, values - forecast.mean())
    squares = np.square([own, of_biases, values - mean])
    limited = np.minimum(squares, (FURTHEST * deviation) ** 2)
    gains = weights * (limited - limited[0])
    squares *= sizes**2
    return _Sums(float(weights.sum()), squares @ weights, limited @ weights, np.square(gains).sum(axis=1))


def _posteriors(
    problem: Problem, factors: Factors, sample: Blocks[Sample], exchange: Exchange
) -> list[Blocks[Posterior]]:
    """A point estimate gets the variances that it would have if each id's entries were typical ones."""
    sides = [(factors.rows, problem.rows), (factors.columns, problem.columns)]
    if factors.is_bayesian:
        return [lines.view(_known, zipped(side.means, side.variances, side.scales)) for side, lines in sides]
    columns = exchange.pull(problem.columns.view(_without_unknown, factors.columns.means))
    informations = sample.sum(_informations, factors.rows.means, columns, factors.link, factors.offset)
    return [
        lines.view(_with_variances, side.means, side.counts, _ridge(side, factors.link), information / problem.size)
        for (side, lines), information in zip(sides, informations, strict=True)
    ]


def _ridge(side: Side, link: Link) -> Array:
    return side.prior.precision.diagonal() * link.inverse_noise**2


def _without_unknown(lines: range, array: Array) -> Array:
    return array[: len(lines)]


def _known(lines: range, arrays: tuple[Array, ...]) -> Posterior:
    return Posterior(*(_without_unknown(lines, array) for array in arrays))


def _informations(sample: Sample, rows: Array, columns: Array, link: Link, offset: float) -> tuple[Array, Array]:
    """Σ w v², which is what all entries tell of each lane of the rows; and the same for the columns."""
    block = sample.block
    scores = products.scores(rows, columns, block.rows, block.columns) + offset
    _, curvatures = links.slopes(block, link, scores, np.full(block.size, link.inverse_noise))
    weights = sample.multiples * curvatures
    return weights @ columns[block.columns] ** 2, weights @ rows[block.rows] ** 2


def _with_variances(lines: range, means: Array, counts: Array, ridge: Array, information: Array) -> Posterior:
    means, counts = _without_unknown(lines, means), _without_unknown(lines, counts)
    variances = np.zeros_like(means)
    variances[:, : len(ridge)] = 1 / (ridge + np.outer(counts, information[: len(ridge)]) + 1e-30)
    return Posterior(means, variances, np.ones(len(means)))
