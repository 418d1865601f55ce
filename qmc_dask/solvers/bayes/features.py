"""Pattern features: what can be told of a row or a column from where its entries lie, whatever their values.

They are a constant, the log of the count, and the leading singular vectors of the mask of observed entries, with each
entry divided by the roots of its row's and its column's counts. Those counts are padded, as in the regularised spectral
clustering of Qin and Rohe, or a vector would single out a few rare ids that share one rater. Each side's features are
made orthogonal, with mean square 1 over its non-empty rows. The Bayesian solvers regress its prior mean on them.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import MeanFormula, likeness_to_unknown
from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import spectral
from qmc_dask.solvers.problem import Problem

PASSES = 3  # With two, the error on large rating sets is a little higher.
FEWEST, MOST = 32, 256  # Singular vectors. Many help small data most, and there they cost little.
BUDGET = 8_000_000  # Entries that may be visited for each sixteen of them, a row or column counting as ten.
ABOVE_RANDOM = 1.1  # Below this multiple of a random pattern's top eigenvalue, the vectors would only add noise.
UNEVEN = 2.0  # Counts tell nothing unless their variance is this many times what chance would give.
PADDING = 0.5  # Of each count, as a share of its side's mean.
COUNT_FEATURES = 2  # The constant and the log of the count, which come first.


class Features(NamedTuple):
    """What tasks rebuild their rows' features from, and the columns' own."""

    # (columns, k): a row's raw features are the sum over its columns, over √(n + padding). k may be 0.
    basis: Blocks[Array]
    row_map: Array  # From 1, log n and the raw features to the final ones.
    column_features: Blocks[Array]
    column_map: Array
    row_padding: float = 0.0
    column_padding: float = 0.0

    @property
    def size(self) -> int:
        return len(self.row_map)


def find(problem: Problem) -> Features:
    """Takes `PASSES` passes over the observations."""
    (blocks, exchange), counts = problem.by_row, problem.counts_of_columns
    row_counts, column_counts = (x[x > 0] for x in problem.data.tally.counts)
    row_padding, column_padding = (PADDING * float(x.mean()) for x in (row_counts, column_counts))
    padded = counts.view(np.add, column_padding)
    first_vector = counts.view(_first_vector, padded)

    def deflated(vectors: Blocks[Array]) -> Blocks[Array]:
        """The first singular vector only restates the counts."""
        vectors, (along, square) = vectors.map_sum(_with_component, first_vector)
        return vectors.view(_without_component, first_vector, along / square)

    def multiply(basis: Blocks[Array]) -> tuple[Blocks[Array], tuple[Blocks[Array], Array]]:
        pulled = exchange.pull(basis.view(_normalised, padded))
        _, sums, row_grams = exchange.push(blocks.view(_multiply, pulled, row_padding))
        row_gram, image = row_grams.first(), sums.view(_normalised, padded)
        return deflated(image), (image, row_gram())

    start = problem.columns.view(_random_vectors, counts, derive(problem.seed, 1), _vector_count(problem))
    basis, _, (image, row_gram) = spectral.subspace_iteration(multiply, deflated(start), PASSES)
    strongest = np.linalg.eigvalsh(row_gram[COUNT_FEATURES:, COUNT_FEATURES:])[-1]
    if strongest <= ABOVE_RANDOM * _random_edge(row_counts, column_counts):
        basis = image = counts.view(_no_vectors)
        row_gram = row_gram[:COUNT_FEATURES, :COUNT_FEATURES]
    raw = counts.view(_raw, image)
    column_map = _orthogonalising_map(raw.sum(_gram), _are_uneven(column_counts, len(row_counts)))
    return Features(
        basis=basis.map(_normalised, padded),
        row_map=_orthogonalising_map(row_gram, _are_uneven(row_counts, len(column_counts))),
        column_features=raw.map(np.matmul, column_map),
        column_map=column_map,
        row_padding=row_padding,
        column_padding=column_padding,
    )


def of_rows(problem: Problem, found: Features | None) -> Blocks[Array]:
    """Until they are found, the only feature is the constant."""
    return problem.counts_of_rows.view(_constant) if found is None else problem.derived(_row_features, found)


def of_columns(problem: Problem, found: Features | None) -> Blocks[Array]:
    return problem.counts_of_columns.view(_constant) if found is None else found.column_features


def as_formulas(
    problem: Problem, found: Features | None, row_coefficients: Array, column_coefficients: Array
) -> tuple[MeanFormula, MeanFormula]:
    """Each side's regression in terms of the other side's ids, as a model needs it for new rows and columns."""
    row_effects = column_effects = None
    if found is None:  # The count has no coefficient.
        rows, columns = (
            np.pad(coefficients, ((0, 1), (0, 0))) for coefficients in (row_coefficients, column_coefficients)
        )
    else:
        rows, columns = found.row_map @ row_coefficients, found.column_map @ column_coefficients
        if found.size > COUNT_FEATURES:
            blocks, exchange = problem.by_row
            row_effects = found.basis.view(np.matmul, rows[COUNT_FEATURES:])
            pulled = exchange.pull(found.basis.view(np.matmul, columns[COUNT_FEATURES:]))
            column_effects = blocks.view(_effects_on_columns, pulled, found.row_padding)
    row_padding, column_padding = (0.0, 0.0) if found is None else (found.row_padding, found.column_padding)
    row_range, column_range = problem.derived(_count_ranges)
    return (
        MeanFormula(rows[:COUNT_FEATURES], row_effects, row_range, row_padding),
        MeanFormula(columns[:COUNT_FEATURES], column_effects, column_range, column_padding),
    )


def _vector_count(problem: Problem) -> int:
    affordable = 16 * (BUDGET // (problem.size + 10 * (problem.height + problem.width)))
    return min(int(np.clip(affordable, FEWEST, MOST)), problem.width // 2 + 1)


def _random_edge(row_counts: Array, column_counts: Array) -> float:
    """About the largest squared singular value that entries placed at random, with these counts, would give."""
    rows, columns = (x / (x + PADDING * x.mean()) for x in (row_counts, column_counts))  # What padding leaves of each.
    roots = (np.sqrt(own.sum() * np.average(other, weights=other)) for own, other in [(rows, columns), (columns, rows)])
    return float(sum(roots) ** 2 * (1 / row_counts.sum() - 1 / (len(rows) * len(columns))) + 1e-6)


def _are_uneven(counts: Array, most: int) -> bool:
    return bool(counts.var() > UNEVEN * counts.mean() * (1 - counts.mean() / most))


def _count_ranges(problem: Problem) -> list[Array]:
    """A new id's few entries show only that it is new, so it counts as having at least those of an unknown one."""
    return [
        np.array([np.exp(np.average(np.log(np.maximum(counts, 1)), weights=likeness_to_unknown(counts))), counts.max()])
        for counts in problem.data.tally.counts
    ]


def _random_vectors(columns: range, counts: Array, seed: int, size: int) -> Array:
    return normals(seed, columns.start, len(columns), size) * _constant(counts)


def _no_vectors(counts: Array) -> Array:
    return np.empty((len(counts), 0), np.float32)


def _first_vector(counts: Array, padded: Array) -> Array:
    return (counts / np.sqrt(padded)).astype(np.float32)


def _with_component(vectors: Array, direction: Array) -> tuple[Array, tuple[Array, float]]:
    return vectors, (direction @ vectors, float(direction @ direction))


def _without_component(vectors: Array, direction: Array, along: Array) -> Array:
    return vectors - np.outer(direction, along)


def _normalised(vectors: Array, counts: Array) -> Array:
    return vectors / np.sqrt(np.maximum(counts, 1), dtype=np.float32)[:, None]


def _gram(features: Array) -> Array:
    return (features.T @ features).astype(float)


def _orthogonalising_map(gram: Array, with_count: bool) -> Array:
    """Gram–Schmidt in three groups: the constant, the log of the count, and the singular vectors."""
    size = len(gram)
    result = np.zeros((size, size))
    for group in (slice(0, 1), slice(1, 1 + with_count), slice(COUNT_FEATURES, size)):
        fresh = np.eye(size)[:, group] - result @ (result.T @ gram[:, group])
        left = fresh.T @ gram @ fresh
        if left.trace() > 1e-4 * gram[group, group].trace():  # Otherwise the earlier groups span it, but for rounding.
            result[:, group] = fresh @ spectral.orthonormaliser(left)
    return (result * np.sqrt(gram[0, 0])).astype(np.float32)


def _constant(counts: Array) -> Array:
    return (counts > 0).astype(np.float32)[:, None]


def _raw(counts: Array, sums: Array) -> Array:
    return np.hstack([_constant(counts), np.log(np.maximum(counts, 1), dtype=np.float32)[:, None], sums])


def _mask_entries(block: Block, padding: float) -> Array:
    return np.repeat(1 / np.sqrt(np.maximum(block.counts, 1) + padding, dtype=np.float32), block.counts)


def _multiply(block: Block, basis: Array, padding: float) -> tuple[None, Array, Array]:
    """Mᵀ M basis for the block's part M of the mask, and the Gram matrix of its rows' raw features."""
    entries, size = _mask_entries(block, padding), basis.shape[1]
    sums = products.multiply(block, entries, pad(basis, np.float32))
    image = products.multiply_transposed(block, entries, sums, len(basis))[:, :size]
    return None, image, _gram(_raw(block.counts, sums[:, :size]))


def _row_features(problem: Problem, found: Features) -> Blocks[Array]:
    """Where memory is so short that the store is streamed, each pass works them out again."""
    blocks, exchange = problem.by_row
    features = blocks.view(_features_of, exchange.pull(found.basis), found.row_map, found.row_padding)
    return features if problem.plan.streamed else features.kept()


def _features_of(block: Block, basis: Array, row_map: Array, padding: float) -> Array:
    sums = products.multiply(block, _mask_entries(block, padding), pad(basis, np.float32))
    return _raw(block.counts, sums[:, : basis.shape[1]]) @ row_map


def _effects_on_columns(block: Block, coefficients: Array, padding: float) -> Array:
    effects = products.multiply(block, _mask_entries(block, padding) ** 2, pad(coefficients, np.float32))
    return np.ascontiguousarray(effects[:, : coefficients.shape[1]])
