"""Features of who rated what, on which the Bayesian solvers regress each side's prior mean.

They are a constant, the log of the count, and the leading singular vectors of the degree-normalised
mask of observed entries. Each side's are made orthogonal, with mean square 1 over its non-empty rows.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import NOTHING, Habit
from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.problem import Problem

POWER_PASSES = 3


class Habits(NamedTuple):
    """The small part of the features, from which tasks rebuild their rows' own. Empty until they are in use."""

    basis: Array = NOTHING  # (columns, k): a row's raw features are the sum over its columns, divided by √n.
    row_map: Array = NOTHING  # From 1, log n and the raw features to the final ones.
    column_features: Array = NOTHING
    column_map: Array = NOTHING

    @property
    def size(self) -> int:
        return max(1, len(self.row_map))


def find(problem: Problem) -> Habits:
    """Takes `POWER_PASSES` rounds. If the pattern looks like a random one, only the counts are used."""
    # Many features help small data most, and there they cost little.
    affordable = 8_000_000 // (problem.size + 10 * (problem.height + problem.width))
    size, counts = min(16 * int(np.clip(affordable, 2, 16)), problem.width // 2 + 1), problem.column_counts
    root = np.sqrt(np.maximum(counts, 1), dtype=np.float32)[:, None]
    popularity = np.sqrt(counts / problem.size, dtype=np.float32)
    vectors = normals(derive(problem.seed, 1), 0, problem.width, size) * (counts > 0)[:, None]
    for _ in range(POWER_PASSES):
        # The first singular vector only restates the counts. Without it, features have mean zero.
        vectors = vectors - np.outer(popularity, popularity @ vectors)
        basis = _orthonormal(vectors) / root
        back, gram = problem.blocks.sum(_power_pass, basis)
        vectors = back / root
    if np.linalg.eigvalsh(gram[2:, 2:])[-1] <= 1.1 * _random_edge(problem):
        basis, vectors, gram = basis[:, :0], vectors[:, :0], gram[:2, :2]
    raw = _raw(counts, vectors)
    column_map = _feature_map((raw.T @ raw).astype(float))
    return Habits(basis, _feature_map(gram), raw @ column_map, column_map)


def _random_edge(problem: Problem) -> float:
    """The largest squared singular value that entries placed at random, with these counts, would give."""
    height, width = (int(np.count_nonzero(counts)) for counts in problem.data.tally.counts)
    return (height**0.5 + width**0.5) ** 2 * (1 / problem.size - 1 / (height * width)) + 1e-6


def row_features(problem: Problem, habits: Habits) -> Blocks[Array]:
    return problem.derived(_row_features, habits) if len(habits.basis) else problem.derived(_constants)


def column_features(problem: Problem, habits: Habits) -> Array:
    return habits.column_features if len(habits.basis) else _constant(problem.column_counts)


def as_formulas(problem: Problem, habits: Habits, row_weights: Array, column_weights: Array) -> tuple[Habit, Habit]:
    """Each side's regression in terms of the other side's ids, as a model needs it for new rows."""
    ranges = [np.array([counts[counts > 0].min(), counts.max()], float) for counts in problem.data.tally.counts]
    if not len(habits.basis):
        row, column = (
            Habit(np.vstack([w[0], 0 * w[0]]), NOTHING, r)
            for w, r in zip((row_weights, column_weights), ranges, strict=True)
        )
        return row, column
    rows, columns = habits.row_map @ row_weights, habits.column_map @ column_weights
    if not habits.basis.size:
        return Habit(rows, NOTHING, ranges[0]), Habit(columns, NOTHING, ranges[1])
    row_hints = habits.basis @ rows[2:]
    column_hints = problem.blocks.map(_column_hints, habits.basis @ columns[2:]).joined()
    return Habit(rows[:2], row_hints, ranges[0]), Habit(columns[:2], column_hints, ranges[1])


def _normalised(block: Block) -> Array:
    return np.repeat(1 / np.sqrt(np.maximum(block.counts, 1), dtype=np.float32), block.counts)


def _raw(counts: Array, sums: Array) -> Array:
    return np.hstack([_constant(counts), np.log(np.maximum(counts, 1), dtype=np.float32)[:, None], sums])


def _constant(counts: Array) -> Array:
    return (counts > 0).astype(np.float32)[:, None]


def _power_pass(block: Block, basis: Array) -> tuple[Array, Array]:
    entries, size = _normalised(block), basis.shape[1]
    sums = products.multiply(block, entries, pad(basis, np.float32))
    raw = _raw(block.counts, sums[:, :size])
    return products.multiply_transposed(block, entries, sums, len(basis))[:, :size], (raw.T @ raw).astype(float)


def _orthonormal(vectors: Array) -> Array:
    """A basis of their span, by Cholesky's method. Directions lost in rounding stay short."""
    gram = (vectors.T @ vectors).astype(float)
    root = np.linalg.cholesky(gram + (1e-6 * gram.trace() + 1e-9) * np.eye(len(gram)))
    return np.asarray(vectors @ np.linalg.inv(root).T.astype(np.float32))


def _orthonormaliser(gram: Array) -> Array:
    """M with Mᵀ gram M = I, strongest direction first. Directions lost in rounding get zeros."""
    values, vectors = np.linalg.eigh(gram.astype(float))
    kept = values > 1e-5 * values.max(initial=0) + 1e-9
    return (vectors * kept / np.sqrt(np.where(kept, values, 1)))[:, ::-1]


def _feature_map(gram: Array) -> Array:
    """Gram–Schmidt in three groups: the constant, the log of the count, and the singular vectors."""
    size = len(gram)
    result = np.zeros((size, size))
    for group in (slice(0, 1), slice(1, 2), slice(2, size)):
        fresh = np.eye(size)[:, group] - result @ (result.T @ gram[:, group])
        left = fresh.T @ gram @ fresh
        if left.size and left.trace() > 1e-4 * gram[group, group].trace():
            result[:, group] = fresh @ _orthonormaliser(left)
    return (result * np.sqrt(gram[0, 0])).astype(np.float32)


def _row_features(problem: Problem, habits: Habits) -> Blocks[Array]:
    return problem.blocks.map(_features_of, habits.basis, habits.row_map)


def _features_of(block: Block, basis: Array, row_map: Array) -> Array:
    sums = products.multiply(block, _normalised(block), pad(basis, np.float32))
    return _raw(block.counts, sums[:, : basis.shape[1]]) @ row_map


def _constants(problem: Problem) -> Blocks[Array]:
    return problem.spread(_constant(problem.data.tally.long_counts))


def _column_hints(block: Block, weights: Array) -> Array:
    entries = _normalised(block)
    return products.multiply(block, entries * entries, pad(weights, np.float32))[:, : weights.shape[1]]
