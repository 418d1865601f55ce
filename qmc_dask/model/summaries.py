"""A model's factors as users see them, and what they say about the matrix as a whole."""

from typing import Any

import numpy as np

from qmc_dask.factors import Factors, Side, Tall
from qmc_dask.kernels.vectors import Array
from qmc_dask.solvers.additive import SideSums

RUN, SAMPLED_RUNS = 2**15, 8  # Lines that are read at a time.
SUPPORTED = 0.02  # The share of a dimension's variance that the data must have pinned down.
MATTERS = 0.1  # Of the stronger dimensions' mean variance.
NO_GAIN = 0.02  # Over the biases. If so little could also be chance, no dimension matters.
STRONG = 4  # Times the noise's variance: the most that any of them counts for.


def row_factors(rows: Side, factors: Factors) -> Array:
    """In the user's units. Any shift of all scores goes into the rows' biases, or else into one more lane."""
    means, shift = rows.means[:-1, : factors.lanes], _shift(factors)
    if factors.link.unit == 1 and not shift:
        return means
    scaled = means.astype(float) * factors.link.unit
    if _has_lane_of_ones(factors):
        scaled[:, factors.columns.prior.pinned] += shift
    elif shift:
        scaled = np.column_stack([scaled, np.full(len(means), shift)])
    return _frozen(scaled)


def column_factors(columns: Side, factors: Factors) -> Array:
    means = columns.means[:-1, : factors.lanes]
    if _has_lane_of_ones(factors) or not _shift(factors):
        return means
    return _frozen(np.column_stack([means, np.ones(len(means))]))


def lane_names(factors: Factors, width: int) -> list[str]:
    """For the columns of `row_factors` and `column_factors`. Where one has a bias, the other has a constant."""
    others = ["row_bias", "column_bias", "offset"] if factors.is_bayesian else ["offset"]
    return [*(f"factor_{k}" for k in range(factors.rank)), *others][:width]


def moments(side: Side, by_count: bool = True) -> SideSums:
    """Of the ids that have entries, each once or else once for each."""
    side = _sampled(side)
    counts, variances = side.counts[:-1], None if side.variances is None else side.variances[:-1]
    return SideSums.of(side.means[:-1], variances, counts if by_count else counts > 0)


def spectrum(factors: Factors) -> Array:
    rows, columns = (_second_moment(side.means, factors.rank) for side in (factors.rows, factors.columns))
    return np.sqrt(np.sort(np.linalg.eigvals(rows @ columns).real)[::-1].clip(0)) * factors.link.unit


def _second_moment(means: Tall, rank: int) -> Array:
    size = len(means) - 1
    runs = (means[start : min(start + RUN, size), :rank] for start in range(0, size, RUN))
    return np.sum([run.T @ run for run in runs], axis=0, dtype=float) / size


def effective_rank(factors: Factors, diagnostics: dict[str, Any]) -> int:
    """Of a side that is in storage only a sample is read, so that a summary is quick."""
    factors = factors._replace(rows=_sampled(factors.rows), columns=_sampled(factors.columns))
    if not factors.is_bayesian:
        values = spectrum(factors)
        return int(np.count_nonzero(values > 1e-6 * values[0]))
    if diagnostics and not diagnostics["beats_biases"]:
        gain = diagnostics["biases_rmse"] - diagnostics["leave_one_out_rmse"]
        if gain <= NO_GAIN * diagnostics["biases_rmse"]:
            return 0
    factors = factors._replace(rows=_on_one_scale(factors.rows), columns=_on_one_scale(factors.columns))
    reliability = _reliability(factors.rows, factors.rank) * _reliability(factors.columns, factors.rank)
    supported = np.count_nonzero(reliability > SUPPORTED)
    strengths = np.minimum(
        (spectrum(factors)[:supported] / (factors.link.unit * factors.link.noise_deviation)) ** 2, STRONG
    )
    means_so_far = strengths.cumsum() / np.arange(1, supported + 1)
    return int(np.logical_and.accumulate(strengths[1:] > MATTERS * means_so_far[:-1]).sum() + min(supported, 1))


def _on_one_scale(side: Side) -> Side:
    """Without any magnitudes, which the pinned lane holds."""
    magnitudes = side.means[:, [side.prior.pinned]]
    return side._replace(means=side.means / magnitudes, variances=side.variances / magnitudes**2)


def _sampled(side: Side) -> Side:
    """In memory: all of it, or if it is in storage some runs of lines that end with the unknown id's."""
    if not side.is_lazy:
        return side
    size = len(side.means)
    starts = np.linspace(0, max(size - RUN, 0), SAMPLED_RUNS).astype(int)
    sample = np.unique(np.add.outer(starts, np.arange(min(RUN, size))))
    return side.with_arrays(lambda name: side.arrays[name][sample])


def _reliability(side: Side, rank: int) -> Array:
    """The share of each dimension's variance that lies in the posterior means."""
    assert side.variances is not None
    explained = side.means[:-1, :rank].var(axis=0)
    return explained / (explained + side.variances[:-1, :rank].mean(axis=0))


def _has_lane_of_ones(factors: Factors) -> bool:
    return factors.is_bayesian and not factors.recoding.is_relative


def _shift(factors: Factors) -> float:
    return factors.link.centre + factors.link.unit * factors.offset


def _frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array
