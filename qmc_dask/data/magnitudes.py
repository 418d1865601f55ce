"""The typical size of each row's and each column's values: log |y| ≈ a_i + b_j + c.

Dividing by exp(a_i + b_j) leaves the rank as it is, and puts all rows and columns on one scale.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import biases
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, load_chunk
from .levels import Levels
from .observations import Observations

PASSES = 4  # Whatever is left uneven is one more factor on the rows or columns, which costs no rank.
SHRINKAGE = 0.5  # One value's logarithm scatters by about 1, and magnitudes are in use only if theirs scatter more.
FURTHEST = 15.0  # Of a logarithm from its side's mean, so that the product of two squares stays within float32.


class Magnitudes(NamedTuple):
    """Each side's have a geometric mean of about 1."""

    long: Array
    short: Array

    @classmethod
    def of(cls, data: Observations, origin: float, typical: float, runner: Runner) -> Magnitudes:
        """`typical` is about the distance of a value from the `origin`."""
        short, centre, runner = np.zeros(len(data.labels.short_ids)), float(np.log(typical)), data.for_one_pass(runner)
        for _ in range(PASSES):
            pieces, sums, counts = [], np.zeros_like(short), np.zeros_like(short)
            jobs = ((chunk,) for chunk in data.chunks)
            for rows, column_sums, column_counts in runner.each(
                _sweep, jobs, data.labels.levels, origin, centre, short
            ):
                pieces.append(rows)
                sums += column_sums
                counts += column_counts
            long, short = np.concatenate(pieces), sums / (counts + SHRINKAGE)
        return cls(_from_logs(long), _from_logs(short))


def of_new_rows(block: Block, column_magnitudes: Array, typical: float) -> Array:
    """For a block of real values. `typical` is about their size, once they are divided."""
    logs, _, _ = biases.sweep(_logs(block, np.log(typical)), np.empty(0), np.log(column_magnitudes), SHRINKAGE)
    return _from_logs(logs)


def divided(block: Block, rows: Array, columns: Array) -> Block:
    """By the magnitudes of its own rows, and of all the columns."""
    return block.with_observed(block.values / (np.repeat(rows, block.counts) * columns[block.columns]))


def _sweep(levels: Levels, origin: float, centre: float, short: Array, chunk: Chunk) -> tuple[Array, Array, Array]:
    block = load_chunk(chunk)
    logs = _logs(block.with_observed(levels.numbers_in(block) - origin), centre)
    rows, _, sums = biases.sweep(logs, np.empty(0), short, SHRINKAGE)
    return rows, sums[:, 0], sums[:, 1]


def _logs(block: Block, centre: float) -> Block:
    """Zeros have no size, and are left out."""
    block = block.without_weights().with_observed(abs(block.values))
    block = block.take(np.flatnonzero(block.values))
    return block.with_observed(np.log(block.values) - centre)


def _from_logs(logs: Array) -> Array:
    return np.exp(logs.clip(-FURTHEST, FURTHEST), dtype=np.float32)
