"""The leading singular vectors of A, the mask of observed entries with a weight on each row and each column.

The very first does little but restate the counts, and would swamp the others. So they are found apart from it.
"""

from typing import Any, NamedTuple

import numpy as np

from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.random import derive, normals
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks

from . import spectral
from .problem import Problem

BUDGET = 8_000_000  # Entries that may be visited for each sixteen vectors.
ABOVE_RANDOM = 1.1  # Below this multiple of a random pattern's top eigenvalue, the vectors would only add noise.
UNEVEN = 2.0  # Counts tell nothing unless their variance is this many times what chance would give.


class Weighting(NamedTuple):
    """A row or a column with n entries has the weight (n + padding) ^ −power · n / (n + rarity)."""

    power: float
    padding: float = 0.0
    rarity: float = 0.0

    def of(self, counts: Array) -> Array:
        n = np.maximum(counts, 1, dtype=np.float32)
        return (n + np.float32(self.padding)) ** -self.power * n / (n + np.float32(self.rarity))

    def for_share(self, share: float) -> Weighting:
        """In the same proportions, for lines that have only this share of their entries."""
        return self._replace(padding=share * self.padding, rarity=max(share * self.rarity, min(self.rarity, 1)))

    def applied(self, vectors: Array, counts: Array) -> Array:
        return vectors * self.of(counts)[:, None]

    def sums(self, block: Block, vectors: Array) -> Array:
        """For each row, its weight times the sum of its columns' vectors."""
        sums = products.multiply(block, None, pad(vectors, np.float32))
        return self.applied(sums[:, : vectors.shape[1]], block.counts)


class Subspace(NamedTuple):
    basis: Blocks[Array]  # (columns, size), orthonormal
    image: Blocks[Array]  # Aᵀ A basis
    measured: Any

    @classmethod
    def of(cls, problem: Problem, rows: Weighting, columns: Weighting, basis: Blocks[Array], *measure: Any) -> Subspace:
        """It takes a pass, over which any ``measure[0](block, its rows of A basis, *measure[1:])`` is summed."""
        (blocks, exchange), counts = problem.by_row, problem.counts_of_columns
        pulled = exchange.pull(basis.view(columns.applied, counts))
        _, sums, totals = exchange.push(blocks.view(_multiply, pulled, rows, *measure))
        return cls(basis, sums.view(columns.applied, counts), totals.first()() if measure else None)

    def eigenpairs(self) -> tuple[Array, Array]:
        """Of AᵀA within it, weakest first. The vectors are in terms of the basis."""
        return np.linalg.eigh(self.basis.sum(_products, self.image))


def leading_vectors(
    problem: Problem, rows: Weighting, columns: Weighting, size: int, passes: int
) -> Blocks[Array] | None:
    """An orthonormal basis near them, by subspace iteration.

    Any pilot makes the passes, and one more. If it shows the pattern to be random, there is no basis.
    """
    some = problem.pilot or problem
    in_some = columns.for_share(some.size / problem.size)
    vectors = some.columns.view(_random_vectors, some.counts_of_columns, derive(problem.seed, 1), size)
    for _ in range(passes + (some is not problem)):
        found = Subspace.of(some, rows, in_some, _apart_from_first(some, in_some, vectors))
        vectors = found.image
    if some is problem:
        return _apart_from_first(problem, columns, vectors)
    if not stands_out(found.eigenpairs()[0][-1], some, rows, in_some):
        return None
    return _apart_from_first(problem, columns, problem.spread(problem.columns, vectors.joined()))


def with_first_vector(problem: Problem, columns: Weighting, basis: Blocks[Array]) -> Blocks[Array]:
    """With the weighted counts too, so that it spans the first singular vector."""
    first = spectral.orthonormal(problem.counts_of_columns.view(_first_vector, columns).view(np.reshape, (-1, 1)))
    return first.map(_beside, basis)


def stands_out(eigenvalue: float, problem: Problem, *weightings: Weighting) -> bool:
    return eigenvalue > ABOVE_RANDOM * random_edge(problem, *weightings)


def affordable_vectors(problem: Problem, entries: int, fewest: int, most: int) -> int:
    """Many help small data most, and there they cost little."""
    return min(int(np.clip(16 * (BUDGET // entries), fewest, most)), problem.width // 2 + 1)


def random_edge(problem: Problem, *weightings: Weighting) -> float:
    """About the largest squared singular value that entries placed at random, with the same counts, would give."""
    rows, columns = _weighted_counts(problem, weightings)
    roots = (np.sqrt(own.sum() * np.average(other, weights=other)) for own, other in [(rows, columns), (columns, rows)])
    return float(sum(roots) ** 2 * (1 / problem.size - 1 / (len(rows) * len(columns))) + 1e-6)


def sum_of_squares(problem: Problem, *weightings: Weighting) -> float:
    """About that of A's entries."""
    rows, columns = _weighted_counts(problem, weightings)
    return float(rows.sum() * columns.sum() / problem.size)


def are_uneven(counts: Array, most: int) -> bool:
    """More so than if each id had the same chance to meet each of so many others."""
    return bool(counts.var() > UNEVEN * counts.mean() * max(1 - counts.mean() / most, 0))


def _weighted_counts(problem: Problem, weightings: tuple[Weighting, ...]) -> list[Array]:
    """Of each side's non-empty lines, times their squared weights."""
    counts = (x[x > 0] for x in problem.data.tally.counts)
    return [n * weighting.of(n).astype(float) ** 2 for n, weighting in zip(counts, weightings, strict=True)]


def _apart_from_first(problem: Problem, columns: Weighting, vectors: Blocks[Array]) -> Blocks[Array]:
    """And orthonormal."""
    first = problem.counts_of_columns.view(_first_vector, columns)
    vectors, (along, square) = vectors.map_sum(_with_component, first)
    return spectral.orthonormal(vectors.view(_without_component, first, along / square))


def _products(basis: Array, image: Array) -> Array:
    return (basis.T @ image).astype(float)


def _beside(*arrays: Array) -> Array:
    return np.hstack(arrays)


def _random_vectors(columns: range, counts: Array, seed: int, size: int) -> Array:
    return normals(seed, columns.start, len(columns), size) * (counts > 0)[:, None]


def _first_vector(counts: Array, weighting: Weighting) -> Array:
    return counts.astype(np.float32) * weighting.of(counts)


def _with_component(vectors: Array, direction: Array) -> tuple[Array, tuple[Array, float]]:
    return vectors, (direction @ vectors, float(direction @ direction))


def _without_component(vectors: Array, direction: Array, along: Array) -> Array:
    return vectors - np.outer(direction, along)


def _multiply(
    block: Block, basis: Array, rows: Weighting, measure: Any = None, *beside: Any
) -> tuple[None, Array, Any]:
    sums, weights = products.multiply(block, None, pad(basis, np.float32)), rows.of(block.counts)[:, None]
    measured = measure(block, sums[:, : basis.shape[1]] * weights, *beside) if measure else 0
    sums *= weights**2
    return None, products.multiply_transposed(block, None, sums, len(basis))[:, : basis.shape[1]], measured
