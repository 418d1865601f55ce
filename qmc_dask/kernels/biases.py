"""A pass of the model that has only a bias for each row and each column."""

import numpy as np

from .block import Block
from .jit import inline, kernel
from .vectors import Array, read


def sweep(block: Block, numbers: Array, column_biases: Array, shrinkage: float) -> tuple[Array, Array, Array]:
    """Each row's bias given the columns', and its total weight; and the columns' sums.

    Those are pairs: the weighted sum of what the rows leave, and the weight.
    `numbers` are those of the levels. A row's bias is drawn towards zero as if by `shrinkage` more observations.
    """
    biases, weights, column_sums = np.empty(block.height), np.empty(block.height), np.zeros((len(column_biases), 2))
    _sweep(block, numbers, column_biases.copy(), shrinkage, biases, weights, column_sums)
    return biases, weights, column_sums


@inline
def _entry(block: Block, numbers: Array, e: int) -> tuple[float, float]:
    value = numbers[read(block.levels, e)] if len(block.levels) else read(block.values, e)
    return value, read(block.weights, e) if len(block.weights) else 1.0


@kernel
def _sweep(
    block: Block, numbers: Array, column_biases: Array, shrinkage: float, biases: Array, weights: Array, sums: Array
) -> None:
    for i in range(len(biases)):
        total = total_weight = 0.0
        for e in range(block.starts[i], block.starts[i + 1]):
            value, weight = _entry(block, numbers, e)
            total += weight * (value - column_biases[read(block.columns, e)])
            total_weight += weight
        bias = total / (total_weight + shrinkage)
        biases[i], weights[i] = bias, total_weight
        for e in range(block.starts[i], block.starts[i + 1]):
            value, weight = _entry(block, numbers, e)
            sums[read(block.columns, e), 0] += weight * (value - bias)
            sums[read(block.columns, e), 1] += weight
