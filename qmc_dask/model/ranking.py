"""The orders in which a row's columns can be listed. Each holds all that a task needs of the columns.

`best` takes some rows' factors, and a bit for each of their entries that they have `seen` and that is `hidden`.
It gives each row's n highest scores and their columns, which are −1 past the last.
"""

from typing import NamedTuple

import numpy as np

from qmc_dask.factors import Factors
from qmc_dask.kernels import best
from qmc_dask.kernels.best import Panels
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array, aligned
from qmc_dask.likelihoods.choice import family_of
from qmc_dask.solvers.tastes import COLUMNS

from .matrix import CompletedMatrix

FEW = 5  # Entries, below which a column's predicted ratings are too unsure to lead a list.
FOR_THE_POPULAR = 0.05  # A power of the count. A few vectors fit a popular column's zeros too well, which lowers it.
FOR_ALL = 0.1  # The entries, drawn by popularity, that every history is given.
LIKE_AN_ENTRY = 0.3  # This evens out the two sides of that lane, for the search's bounds.
MARGIN, WIDTH = 0.2, 1.25  # Of the liking, in deviations of the noise.


class ByRating(NamedTuple):
    """By the latent score, but the columns that have almost no entries come after all the others."""

    panels: Panels
    thin: Array  # Their bits.
    others: Array
    link: Link
    offset: float

    @classmethod
    def of(cls, matrix: CompletedMatrix) -> ByRating:
        side, base = matrix.columns.whole, matrix.base
        counts = side.counts[:-1].astype(float)
        is_thin = counts < min(FEW, np.average(counts, weights=counts) / 4)  # In a tiny matrix, all have few.
        panels = Panels.of(side.means[:-1, : base.lanes])
        return cls(panels, best.packed(is_thin), best.packed(~is_thin), base.link, base.offset)

    def best(self, means: Array, seen: Array, hidden: Array, n: int) -> tuple[Array, Array]:
        scores, columns = self.panels.best(means, n, hidden | self.thin)
        if len(short := np.flatnonzero(columns[:, -1] < 0)):
            more_scores, more = self.panels.best(means[short], n, hidden[short] | self.others)
            row, place = np.nonzero(columns[short] < 0)
            taken = row, place - np.count_nonzero(columns[short] >= 0, axis=1)[row]
            scores[short[row], place], columns[short[row], place] = more_scores[taken], more[taken]
        return self.link.in_users_units(scores + self.offset), columns


class Liking(NamedTuple):
    """About the chance that a value is well above the average. It rises with (score − midpoint) / width."""

    midpoint: float
    width: float
    lanes: int

    @classmethod
    def of(cls, matrix: CompletedMatrix, mean: float) -> Liking:
        """Scores have a spread of about 1 or more. With far less width, all good ones would be liked alike."""
        base, scores = matrix.base, np.sinh(np.linspace(-8, 8, 1001))
        link, inverse_noise = base.link, np.full(len(scores), base.link.inverse_noise)
        forecast = family_of(link, base.recoding).forecast(link, matrix.levels, scores, inverse_noise, base.recoding)
        noise = max(link.noise_deviation, 0.5)
        return cls(np.interp(mean, forecast.mean(), scores) + MARGIN * noise - base.offset, WIDTH * noise, base.lanes)

    def of_columns(self, factors: Factors) -> Array:
        means = factors.columns.means[:-1, : self.lanes]
        return np.column_stack([means, np.ones(len(means), means.dtype)])

    def of_rows(self, means: Array) -> Array:
        likers = np.empty((len(means), self.lanes + 1), np.float32)
        likers[:, :-1], likers[:, -1] = means[:, : self.lanes], -self.midpoint
        return likers / np.float32(self.width)


class Choosing(NamedTuple):
    """How likely a row is to choose a column: about its history times the column's vector.

    The last lane adds a little popularity. That decides for a row that has seen nothing.
    """

    traces: Array  # (columns, padded) What each column adds to a history.
    factors: Array  # (columns,) From a trace to a vector.
    shares: Array  # (columns,) Of all entries.
    lanes: int

    @classmethod
    def of(cls, tastes: Array, popularity: Array) -> Choosing:
        weights, usual = popularity * COLUMNS.of(popularity) ** 2, np.average(popularity, weights=popularity)
        traces = aligned(len(tastes), tastes.shape[1] + 1, np.float32)
        np.multiply(tastes, weights.astype(np.float32)[:, None], out=traces[:, : tastes.shape[1]])
        factors = popularity / weights * (popularity / usual) ** FOR_THE_POPULAR
        return cls(traces, factors.astype(np.float32), popularity / popularity.sum(), tastes.shape[1] + 1)

    @property
    def vectors(self) -> Array:
        vectors = self.traces[:, : self.lanes] * self.factors[:, None]
        vectors[:, -1] = self.shares / LIKE_AN_ENTRY
        return vectors

    def histories(self, seen: Array) -> Array:
        sums = best.sum_marked(seen, self.traces)
        sums[:, self.lanes - 1] = LIKE_AN_ENTRY * FOR_ALL
        return sums


class ByChoice(NamedTuple):
    """By the chance of choosing, times any liking."""

    choosing: Choosing
    liking: Liking | None
    panels: Panels

    @classmethod
    def of(cls, choosing: Choosing, liking: Liking | None, factors: Factors) -> ByChoice:
        return cls(choosing, liking, Panels.of(choosing.vectors, liking.of_columns(factors) if liking else None))

    def best(self, means: Array, seen: Array, hidden: Array, n: int) -> tuple[Array, Array]:
        likers = self.liking.of_rows(means) if self.liking else None
        return self.panels.best(self.choosing.histories(seen), n, hidden, likers)


class ByPopularity(NamedTuple):
    """The baseline."""

    panels: Panels

    @classmethod
    def of(cls, matrix: CompletedMatrix) -> ByPopularity:
        return cls(Panels.of(matrix.columns.whole.counts[:-1][:, None].astype(np.float32)))

    def best(self, means: Array, seen: Array, hidden: Array, n: int) -> tuple[Array, Array]:
        return self.panels.best(np.ones((len(seen), 1), np.float32), n, hidden)


type Order = ByRating | ByChoice | ByPopularity
