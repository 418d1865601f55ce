"""The model that any completion should beat: the mean, plus a bias for each row and each column."""

from typing import NamedTuple

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.kernels import biases
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks

from .problem import Pass, Problem

FEWEST_PASSES, MOST_PASSES = 2, 6
BUDGET = 2_000_000  # Entries that may be visited in all.
FIRST_SHRINKAGE = 3.0


class Biases(NamedTuple):
    values: Array
    leverages: Array  # Of an observation of weight 1 on its own bias.
    weights: Array  # Each id's total.


class _Spread(NamedTuple):
    """Of one side's biases, had they not been shrunk."""

    squares: float  # Each counts with its id's total weight.
    n: int
    weight: float

    @classmethod
    def of(cls, sums: Array, weights: Array) -> _Spread:
        return cls(
            float(np.sum(sums[weights > 0] ** 2 / weights[weights > 0])),
            int(np.count_nonzero(weights)),
            float(weights.sum()),
        )


def fit_biases(problem: Problem, over: Pass) -> tuple[Blocks[Biases], Blocks[Biases]]:
    """By alternating means, each drawn towards zero as far as the method of moments says."""
    (blocks, exchange), tally, levels = over, problem.data.tally, problem.data.labels.levels
    columns, shrinkages = problem.columns.view(_zeros), [FIRST_SHRINKAGE] * 2
    for _ in range(np.clip(BUDGET // problem.size, FEWEST_PASSES, MOST_PASSES)):
        swept = blocks.view(_sweep, exchange.pull(columns.field("values")), levels, tally.mean, shrinkages[0])
        rows, sums, of_rows = exchange.push(swept)
        get_of_rows = of_rows.first()
        columns, of_columns = sums.map_sum(_column_biases, shrinkages[1])
        shrinkages = _shrinkages([get_of_rows(), of_columns], tally.deviation**2 or 1.0, problem.size)
    return rows, columns


def left_out_errors(block: Block, centred: Array, rows: Biases, columns: Biases) -> Array:
    """For entries whose values, less the mean, are `centred`."""
    i, j, weights = block.rows, block.columns, 1 if block.given_weights is None else block.weights
    residuals = centred - rows.values[i] - columns.values[j]
    return residuals / ((1 - weights * rows.leverages[i]) * (1 - weights * columns.leverages[j]))


def are_alone(block: Block, rows: Biases, columns: Biases) -> Array:
    """Whether each entry is all that its row, or its column, has."""
    weights = 1 if block.given_weights is None else block.weights
    return np.minimum(rows.weights[block.rows], columns.weights[block.columns]) < 1.001 * weights


def _shrinkages(spreads: list[_Spread], variance: float, size: int) -> list[float]:
    """The noise's variance over that of each side's biases."""
    weight = spreads[0].weight
    freedom = max(size - sum(x.n for x in spreads), 0.1 * size)
    noise = max((weight * variance - sum(x.squares for x in spreads)) / freedom, 0.01 * variance)
    return [noise / max((x.squares - x.n * noise) / weight, 1e-6 * variance) for x in spreads]


def _zeros(columns: range) -> Biases:
    return Biases(*np.zeros((3, len(columns))))


def _sweep(
    block: Block, columns: Array, levels: Levels, mean: float, shrinkage: float
) -> tuple[Biases, tuple[Array, Array], _Spread]:
    values, weights, sums = biases.sweep(block, levels.numbers, columns + mean, shrinkage)
    rows = Biases(values, 1 / (weights + shrinkage), weights)
    return rows, (sums[:, 0] - mean * sums[:, 1], sums[:, 1]), _Spread.of(values / rows.leverages, weights)


def _column_biases(totals: tuple[Array, Array], shrinkage: float) -> tuple[Biases, _Spread]:
    sums, weights = totals
    return Biases(sums / (weights + shrinkage), 1 / (weights + shrinkage), weights), _Spread.of(sums, weights)
