"""A model's columns as recommendations need them. All is worked out when it is first asked for, and then kept."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from qmc_dask.data.cells import Coded
from qmc_dask.errors import InputError
from qmc_dask.kernels import products
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.solvers import patterns
from qmc_dask.solvers.tastes import Tastes

from .axes import Axis
from .features import Described
from .matrix import CompletedMatrix
from .ranking import ByChoice, ByRating, Choosing, Liking, Order
from .seen import SeenSoFar, as_bits, by_row, row_batches

ORDERS = ("both", "rating", "choice")
FAR = 5  # Deviations by which the root of a count stands out among even ones.
PRIOR_CHOOSERS = 2  # What a new column's features, or the lack of any, count for in its taste.

type Choosers = Callable[[Axis, int], tuple[Coded, Array]]  # As `fold_in.choosers`, of some data.


class Catalogue:
    """Models that have the same columns share one."""

    def __init__(
        self,
        matrix: CompletedMatrix,
        mean: float,
        learn: Callable[[], Tastes | None],
        later: tuple[Callable[[Tastes], Tastes], ...] = (),
    ) -> None:
        self._matrix, self._mean, self._learn, self._later = matrix, mean, learn, later
        self._orders: dict[str, Order] = {}

    @cached_property
    def tastes(self) -> Tastes:
        """Without any, choices go by popularity alone."""
        if not (tastes := self._learn()):
            return Tastes.none(len(self._matrix.columns))
        tastes = tastes._replace(vectors=np.asarray(tastes.vectors))
        for extend in self._later:
            tastes = extend(tastes)
        return tastes

    @cached_property
    def choosing(self) -> Choosing:
        return Choosing.of(self.tastes.vectors, _popularity(self._matrix))

    def order(self, by: str) -> Order:
        if by not in ORDERS:
            raise InputError(f"by must be 'both', 'rating' or 'choice', not {by!r}.")
        if by not in self._orders:
            self._orders[by] = self._order(by)
        return self._orders[by]

    def after(
        self, matrix: CompletedMatrix, described: Described | None, seen: SeenSoFar, choosers: Choosers | None
    ) -> Catalogue:
        """For a matrix that was made from this one's."""
        if matrix.columns is self._matrix.columns:
            return self
        learn, later = self._learn, self._later
        if "tastes" in vars(self):
            learn, later = partial(Tastes._make, self.tastes), ()
        if len(matrix.columns) > len(self._matrix.columns):
            later = *later, partial(_with_new_columns, matrix, described, seen, choosers)
        return Catalogue(matrix, self._mean, learn, later)

    def _order(self, by: str) -> Order:
        matrix = self._matrix
        if by == "rating":
            matrix.check_has_values("Ranking by rating")
            return ByRating.of(matrix)
        liking = Liking.of(matrix, self._mean) if by == "both" and matrix.has_values else None
        return ByChoice.of(self.choosing, liking, matrix.base._replace(columns=matrix.columns.whole))


def _popularity(matrix: CompletedMatrix) -> Array:
    """The columns' counts, without differences that chance would explain. One that has only features is a usual one."""
    counts = matrix.columns.whole.counts[:-1].astype(float)
    met, n_rows = counts[counts > 0], len(matrix.rows)
    if not patterns.are_uneven(met, n_rows):
        is_usual = abs(np.sqrt(counts) - np.sqrt(met.mean())) <= FAR / 2  # As for Poisson's counts.
        counts[is_usual & (counts > 0)] = met.mean()
    return np.where(counts > 0, counts, met.mean() if matrix.base.columns.prior.encoder else 0.5)


def _with_new_columns(
    matrix: CompletedMatrix, described: Described | None, seen: SeenSoFar, choosers: Choosers | None, tastes: Tastes
) -> Tastes:
    """A new column's taste follows from its features, and from what else its choosers are known to have seen."""
    (before, size), columns = tastes.vectors.shape, matrix.columns
    vectors = np.pad(tastes.vectors, ((0, len(columns) - before), (0, 0)))
    vectors[before:] = tastes.expected(described.of(columns.ids[before:]) if described else None)
    tastes = tastes._replace(vectors=vectors)
    if size and choosers and len((entries := choosers(columns, before))[1]):
        sums, counts = _over_choosers(matrix, tastes, seen, *entries, before)
        vectors[before:] = (PRIOR_CHOOSERS * vectors[before:] + sums) / (PRIOR_CHOOSERS + counts[:, None])
    return tastes


def _over_choosers(
    matrix: CompletedMatrix, tastes: Tastes, seen: SeenSoFar, rows: Coded, columns: Array, first: int
) -> tuple[Array, Array]:
    """For the columns from `first` on: the sum of `Tastes.of_rows` over these entries, and their number."""
    choosing = Choosing.of(tastes.vectors, _popularity(matrix))
    width, size = len(matrix.columns), len(tastes.strengths)
    table, chosen = by_row(rows, (columns - first).astype(np.uint32))
    marks = [source.of(table, is_sent=False).marker(source.places(matrix.columns)) for source in seen.sources]
    sums = np.zeros((width - first, size))
    for some in row_batches(len(table), width):
        block = chosen.cut(some.start, some.stop)
        bits = as_bits(marks, some, block.height, width)
        of_rows = tastes.of_rows(choosing.histories(bits)[:, :size], np.bitwise_count(bits).sum(axis=1))
        sums += products.multiply_transposed(block, None, pad(of_rows, np.float32), len(sums))[:, :size]
    return sums, np.bincount(chosen.columns, minlength=len(sums))
