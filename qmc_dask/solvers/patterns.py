"""The leading singular vectors of A, the mask of observed entries with a weight on each row and each column.

The very first does little but restate the counts, and would swamp the others. So they are found apart from it.
"""

from collections.abc import Callable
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
        n = np.maximum(counts, 1)
        return ((n + self.padding) ** -self.power * n / (n + self.rarity)).astype(np.float32)

    def for_share(self, share: float) -> Weighting:
        """In the same proportions, for lines that have only this share of their entries."""
        return self._replace(padding=share * self.padding, rarity=max(share * self.rarity, min(self.rarity, 1)))

    def applied(self, vectors: Array, counts: Array) -> Array:
        return vectors * self.of(counts)[:, None]

    def sums(self, block: Block, vectors: Array) -> Array:
        """For each row, its weight times the sum of its columns' vectors."""
        return self.applied(products.multiply(block, None, pad(vectors, np.float32)), block.counts)[
            :, : vectors.shape[1]
        ]


class Subspace(NamedTuple):
    basis: Blocks[Array]  # (columns, size), orthonormal
    image: Blocks[Array]  # Aᵀ A basis
    measured: Any

    def eigenpairs(self) -> tuple[Array, Array]:
        """Of AᵀA within it, weakest first. The vectors are in terms of the basis."""
        return np.linalg.eigh(self.basis.sum(_products, self.image))


def leading_subspace(
    problem: Problem, rows: Weighting, columns: Weighting, size: int, passes: int,
    measure: Callable[..., Any] | None = None, *beside: Any,
) -> Subspace | None:  # fmt: skip
    """By subspace iteration. A random pattern has none that is of use.

    Any pilot makes the passes, and one more over all the rows refines its result. Any
    ``measure(block, its rows of A basis, *beside)`` is summed over the last pass.
    """
    counts, pilot = problem.counts_of_columns, problem.pilot
    if not pilot:
        start = problem.columns.view(_random_vectors, counts, derive(problem.seed, 1), size)
    elif rough := leading_subspace(pilot, rows, columns.for_share(pilot.size / problem.size), size, passes):
        start, passes = problem.spread(problem.columns, rough.image.joined()), 1
    else:
        return None
    first_vector = counts.view(_first_vector, columns)

    def deflated(vectors: Blocks[Array]) -> Blocks[Array]:
        vectors, (along, square) = vectors.map_sum(_with_component, first_vector)
        return vectors.view(_without_component, first_vector, along / square)

    def multiply(basis: Blocks[Array]) -> tuple[Blocks[Array], tuple[Blocks[Array], Any]]:
        image, get_total = _image(problem, rows, columns, basis, measure, *beside)
        return deflated(image), (image, get_total())

    basis, _, (image, measured) = spectral.subspace_iteration(multiply, deflated(start), passes)
    found = Subspace(basis, image, measured)
    return found if found.eigenpairs()[0][-1] > ABOVE_RANDOM * random_edge(problem, rows, columns) else None


def with_first_vector(problem: Problem, rows: Weighting, columns: Weighting, found: Subspace) -> Subspace:
    """With the weighted counts too, so that it spans the first singular vector. It takes one more quick pass."""
    first = spectral.orthonormal(problem.counts_of_columns.view(_first_vector, columns).view(np.reshape, (-1, 1)))
    image, _ = _image(problem, rows, columns, first, None)
    return found._replace(basis=first.view(_beside, found.basis), image=image.view(_beside, found.image))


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


def _image(
    problem: Problem, rows: Weighting, columns: Weighting, basis: Blocks[Array], *measure: Any
) -> tuple[Blocks[Array], Callable[[], Any]]:
    (blocks, exchange), counts = problem.by_row, problem.counts_of_columns
    pulled = exchange.pull(basis.view(columns.applied, counts))
    _, sums, totals = exchange.push(blocks.view(_multiply, pulled, rows, *measure))
    return sums.view(columns.applied, counts), totals.first()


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


def _multiply(block: Block, basis: Array, rows: Weighting, measure: Any, *beside: Any) -> tuple[None, Array, Any]:
    sums = rows.sums(block, basis)
    image = products.multiply_transposed(block, None, pad(rows.applied(sums, block.counts), np.float32), len(basis))
    return None, image[:, : basis.shape[1]], measure(block, sums, *beside) if measure else 0
