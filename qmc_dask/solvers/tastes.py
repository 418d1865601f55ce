"""What a row would choose, going by what it has chosen. Values play no part. docs/recommending.md has the method.

With V and s from `patterns`, c the columns' weights there, and g a filter that falls to zero at the weakest vector, a
row's entry in column j is expected to be about

    Σ V_j diag(g) V_lᵀ c_l / c_j    over the row's columns l.

A column with d entries has the *taste* V √g / (c d). That is the mean over its choosers of a vector of theirs, so it
stays as it is while the counts grow. Nothing is kept of any row: a long vector would give away what a short row chose.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Tall, likeness_to_unknown
from qmc_dask.kernels.vectors import Array

from . import patterns
from .patterns import Weighting
from .problem import Problem

COLUMNS = Weighting(0.3, rarity=5)  # A column with an entry or two shows little of what goes together.
ROW_PADDING = 0.5  # As a share of the mean count.
FEWEST, MOST = 64, 256  # Singular vectors.
MOST_NUMBERS = 2**26  # In all tastes. A very wide matrix gets fewer vectors, down to 16.
PASSES, PASSES_IF_FLAT = 2, 7  # The most vectors get one more, as their weakest lie close together.
FLAT = 0.15  # Vectors that catch less than this share of the pattern's squares are only a few among many alike.
NOISE = 0.3  # The share of a random pattern's top eigenvalue at which the filter ends. Real data has signal below it.
NEGLIGIBLE = 0.02  # In the filter.
SURE = 10  # Choosers with which a taste counts fully in the regression on features.
RIDGE = 5.0


class Tastes(NamedTuple):
    vectors: Tall  # (columns, k) float32. k is 0 where rows meet columns at random.
    strengths: Array  # (k,) s²
    usual: Array  # (k,) The taste of a column of which nothing is known.
    row_padding: float = 0.0
    from_features: Array | None = None  # (features, k) What a column's given features add to that.

    @classmethod
    def none(cls, n_columns: int) -> Tastes:
        return cls(np.empty((n_columns, 0), np.float32), np.empty(0), np.empty(0, np.float32))

    def expected(self, features: Array | None) -> Array:
        """Of columns that nobody has chosen yet."""
        if features is None or self.from_features is None:
            return self.usual
        return self.usual + features @ self.from_features

    def of_rows(self, histories: Array, counts: Array) -> Array:
        """Whose mean is a column's taste. A history is Σ c² d · taste over so many columns."""
        return histories / np.outer(counts + self.row_padding, self.strengths).astype(np.float32)


class _Spectrum(NamedTuple):
    """Of AᵀA within a subspace, weakest first."""

    subspace: patterns.Subspace
    strengths: Array
    turn: Array  # From the subspace's basis to the eigenvectors.

    @classmethod
    def of(cls, problem: Problem, weightings: tuple[Weighting, Weighting], size: int, passes: int) -> _Spectrum | None:
        """A random pattern has none that is of use."""
        if not (basis := patterns.leading_vectors(problem, *weightings, max(size - 1, 1), passes)):
            return None
        found = patterns.Subspace.of(problem, *weightings, patterns.with_first_vector(problem, weightings[1], basis))
        strengths, turn = found.eigenpairs()
        return cls(found, strengths, turn) if patterns.stands_out(strengths[-2], problem, *weightings) else None


def learn(problem: Problem, size: int | None = None) -> Tastes:
    """For the user's columns, with about so many vectors."""
    labels = problem.data.labels
    row_counts, column_counts = labels.orient(*problem.data.tally.counts)
    rows = Weighting(0.5, ROW_PADDING * float(row_counts[row_counts > 0].mean()))
    weightings = labels.orient(rows, COLUMNS)
    most = min(MOST, max(16, MOST_NUMBERS // len(column_counts) // 16 * 16))
    size = patterns.affordable_vectors(problem, problem.size, size or min(FEWEST, most), size or most)

    if not (spectrum := _Spectrum.of(problem, weightings, size, PASSES + (size >= MOST))):
        return Tastes.none(len(column_counts))
    is_flat = spectrum.strengths.sum() < FLAT * patterns.sum_of_squares(problem, *weightings)
    if is_flat and size > FEWEST:  # Otherwise the data is too large for that.
        spectrum = _Spectrum.of(problem, weightings, size, PASSES_IF_FLAT) or spectrum
    vectors, strengths = _filtered_vectors(problem, weightings, spectrum)
    vectors /= (np.maximum(column_counts, 1) * COLUMNS.of(column_counts))[:, None]
    if is_flat:
        _even_out(vectors, column_counts)
    likeness = likeness_to_unknown(column_counts)
    tastes = Tastes(vectors, strengths, likeness @ vectors / likeness.sum(), rows.padding)
    return _with_unchosen(tastes, column_counts, labels.orient(*problem.features)[1])


def _filtered_vectors(
    problem: Problem, weightings: tuple[Weighting, Weighting], spectrum: _Spectrum
) -> tuple[Array, Array]:
    """V √g for the user's columns, and s²."""
    (basis, image, _), strengths, turn = spectrum
    edge = patterns.random_edge(problem, *weightings)
    weakest, strengths = max(strengths[0], 0) if len(strengths) > 2 else 0, np.maximum(strengths, NOISE * edge)
    gains = (1 - weakest / strengths) * (1 - NOISE * edge / strengths)  # The first factor tapers the cut.
    kept = np.flatnonzero(gains > NEGLIGIBLE)[::-1]
    strengths, turn = strengths[kept], turn[:, kept] * np.sqrt(gains[kept])
    if not problem.data.labels.transposed:  # The image is one step nearer to the vectors than the basis.
        return image.view(np.matmul, (turn / strengths).astype(np.float32)).joined(), strengths
    (blocks, exchange), (long, short) = problem.by_row, weightings  # The basis spans U, and V = Aᵀ U / s.
    of_rows = basis.view(np.matmul, (turn / np.sqrt(strengths)).astype(np.float32))
    pulled = exchange.pull(of_rows.view(short.applied, problem.counts_of_columns))
    return blocks.view(long.sums, pulled).joined(), strengths


def _even_out(vectors: Array, counts: Array) -> None:
    """Halfway. In a flat spectrum, a taste's length mostly tells whether its own vector was among the few."""
    lengths = np.sqrt(np.einsum("jk,jk->j", vectors, vectors) * counts)
    usual = np.average(lengths, weights=counts)
    vectors *= np.sqrt(usual / np.maximum(lengths, 1e-3 * usual), dtype=np.float32)[:, None]


def _with_unchosen(tastes: Tastes, counts: Array, features: Array | None) -> Tastes:
    """With the regression on any features, and with what it gives for the columns that have no entries."""
    if features is not None:
        weighted = features * np.minimum(counts / SURE, 1).astype(np.float32)[:, None]
        gram = weighted.T @ features + RIDGE * np.eye(features.shape[1], dtype=np.float32)
        tastes = tastes._replace(from_features=np.linalg.solve(gram, weighted.T @ (tastes.vectors - tastes.usual)))
    tastes.vectors[counts == 0] = tastes.expected(None if features is None else features[counts == 0])
    return tastes
