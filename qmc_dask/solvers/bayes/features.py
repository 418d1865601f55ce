"""The features on which the Bayesian solvers regress each side's prior mean.

They are a constant, the log of the count, the leading singular vectors of the mask of observed entries, and any that
the user has given. In the mask, each entry is divided by the roots of its row's and its column's counts. Those counts
are padded, as in the regularised spectral clustering of Qin and Rohe, or a vector would single out a few rare ids that
share one rater. Each side's features are made orthogonal, with mean square 1 over its non-empty rows.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import FeatureEffects, MeanFormula, likeness_to_unknown
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers import patterns, spectral
from qmc_dask.solvers.patterns import Weighting
from qmc_dask.solvers.problem import Problem

from .priors import Prior

PASSES = 2  # Before the one that gives the features. With fewer, the error on large rating sets is a little higher.
FEWEST, MOST = 32, 256  # Singular vectors.
PADDING = 0.5  # Of each count, as a share of its side's mean.
COUNT_FEATURES = 2  # The constant and the log of the count, which come first.


class Features(NamedTuple):
    """What tasks rebuild their rows' features from, and the columns' own."""

    # (columns, k): a row's singular vectors are the sum over its columns, over √(n + padding). k may be 0.
    basis: Blocks[Array]
    row_map: Array  # From 1, log n, those and the given features, to the final ones.
    column_features: Blocks[Array]
    column_map: Array
    row_padding: float = 0.0
    column_padding: float = 0.0

    def for_columns_of(self, other: Problem) -> Features:
        """In the blocks of a problem that has the same columns."""
        basis, own = (other.spread(other.columns, x.joined()) for x in (self.basis, self.column_features))
        return self._replace(basis=basis, column_features=own)


def find(problem: Problem, with_pattern: bool) -> Features:
    """The pattern takes a few passes over the observations."""
    counts, (given_rows, given_columns) = problem.counts_of_columns, problem.given_features
    row_counts, column_counts = (x[x > 0] for x in problem.data.tally.counts)
    rows, columns = (Weighting(0.5, PADDING * float(x.mean())) for x in (row_counts, column_counts))
    if found := with_pattern and _singular_vectors(problem, rows, columns):
        basis, image, row_gram = found
    else:
        basis = image = counts.view(_no_vectors)
        row_gram = problem.counts_of_rows.view(_raw, problem.counts_of_rows.view(_no_vectors), given_rows).sum(_gram)
    raw, (in_rows, in_columns) = counts.view(_raw, image, given_columns), problem.n_given_features
    are_uneven = (
        patterns.are_uneven(row_counts, len(column_counts)),
        patterns.are_uneven(column_counts, len(row_counts)),
    )
    column_map = _orthogonalising_map(raw.sum(_gram), with_pattern and are_uneven[1], in_columns)
    return Features(
        basis=basis.map(columns.applied, counts),
        row_map=_orthogonalising_map(row_gram, with_pattern and are_uneven[0], in_rows),
        column_features=raw.map(np.matmul, column_map),
        column_map=column_map,
        row_padding=rows.padding,
        column_padding=columns.padding,
    )


def of_rows(problem: Problem, found: Features | None) -> Blocks[Array]:
    """Until they are found, the only feature is the constant."""
    return problem.counts_of_rows.view(_constant) if found is None else problem.derived(_row_features, found)


def of_columns(problem: Problem, found: Features | None) -> Blocks[Array]:
    return problem.counts_of_columns.view(_constant) if found is None else found.column_features


def as_formulas(problem: Problem, found: Features | None, row_prior: Prior, column_prior: Prior) -> list[MeanFormula]:
    """Each side's regression in terms of the other side's ids, as a model needs it for new rows and columns."""
    row_range, column_range = problem.derived(_count_ranges)
    if found is None:  # The count has no coefficient.
        sides = (row_prior, row_range), (column_prior, column_range)
        return [MeanFormula(np.pad(prior.coefficients, ((0, 1), (0, 0))), None, ends) for prior, ends in sides]
    rows, columns = found.row_map @ row_prior.coefficients, found.column_map @ column_prior.coefficients
    vectors, row_effects, column_effects = slice(COUNT_FEATURES, len(rows) - row_prior.n_given), None, None
    if len(rows[vectors]):
        blocks, exchange = problem.by_row
        row_effects = found.basis.view(np.matmul, rows[vectors])
        pulled = exchange.pull(found.basis.view(np.matmul, columns[vectors]))
        column_effects = blocks.view(Weighting(1, found.row_padding).sums, pulled).view(np.ascontiguousarray)
    of_given = _given_effects(found.row_map, row_prior), _given_effects(found.column_map, column_prior)
    return [
        MeanFormula(rows[:COUNT_FEATURES], row_effects, row_range, found.row_padding, of_given[0]),
        MeanFormula(columns[:COUNT_FEATURES], column_effects, column_range, found.column_padding, of_given[1]),
    ]


def _singular_vectors(problem: Problem, rows: Weighting, columns: Weighting) -> patterns.Subspace | None:
    """With the Gram matrix of the rows' raw features. A random pattern has none that are of use."""
    work = problem.size + 10 * (problem.height + problem.width)  # Every iteration also regresses each id on them.
    size = patterns.affordable_vectors(problem, work, FEWEST, MOST)
    if not (basis := patterns.leading_vectors(problem, rows, columns, size, PASSES)):
        return None
    found = patterns.Subspace.of(problem, rows, columns, basis, _row_gram, problem.given_features[0])
    return found if patterns.stands_out(found.eigenpairs()[0][-1], problem, rows, columns) else None


def _given_effects(to_final: Array, prior: Prior) -> FeatureEffects | None:
    if not prior.n_given:
        return None
    given = slice(-prior.n_given, None)
    return FeatureEffects(
        beside_pattern=to_final[given] @ prior.coefficients,
        alone=to_final[given, given] @ prior.coefficients[given],
        explained=np.square(prior.coefficients[given]).sum(axis=0),
    )


def _count_ranges(problem: Problem) -> list[Array]:
    """A new id's few entries show only that it is new, so it counts as having at least those of an unknown one."""
    return [
        np.array([np.exp(np.average(np.log(np.maximum(counts, 1)), weights=likeness_to_unknown(counts))), counts.max()])
        for counts in problem.data.tally.counts
    ]


def _no_vectors(counts: Array) -> Array:
    return np.empty((len(counts), 0), np.float32)


def _gram(features: Array) -> Array:
    return (features.T @ features).astype(float)


def _row_gram(block: Block, vectors: Array, given: Array) -> Array:
    return _gram(_raw(block.counts, vectors, given))


def _orthogonalising_map(gram: Array, with_count: bool, n_given: int) -> Array:
    """Gram–Schmidt by groups. Given features follow the constant at once, so they also serve an id with no entries."""
    size = len(gram)
    result, first_given = np.zeros((size, size)), size - n_given
    for group in (slice(0, 1), slice(first_given, size), slice(1, 1 + with_count), slice(COUNT_FEATURES, first_given)):
        fresh = np.eye(size)[:, group] - result @ (result.T @ gram[:, group])
        left = fresh.T @ gram @ fresh
        if left.trace() > 1e-4 * gram[group, group].trace():  # Otherwise the earlier groups span it, but for rounding.
            result[:, group] = fresh @ spectral.orthonormaliser(left)
    return (result * np.sqrt(gram[0, 0])).astype(np.float32)


def _constant(counts: Array) -> Array:
    return (counts > 0).astype(np.float32)[:, None]


def _raw(counts: Array, vectors: Array, given: Array) -> Array:
    constant = _constant(counts)
    return np.hstack([constant, np.log(np.maximum(counts, 1), dtype=np.float32)[:, None], vectors, given * constant])


def _row_features(problem: Problem, found: Features) -> Blocks[Array]:
    """Where memory is so short that the store is streamed, each pass works them out again."""
    blocks, exchange = problem.by_row
    vectors = blocks.view(Weighting(0.5, found.row_padding).sums, exchange.pull(found.basis))
    features = blocks.field("counts").view(_raw, vectors, problem.given_features[0]).view(np.matmul, found.row_map)
    return features if problem.plan.streamed else features.kept()
