"""Each column's own distribution, by which its values become intervals of standard normal scores.

A column's values are sorted into *bins*. If they are ordered, one score is cut at the normal quantiles of the bins'
shares. If they are not, there is a run of questions, commonest bin first: is it this one, given that it is none before?
Each question has a score, which is cut in two. The scores, or *facets*, are the columns that a solver sees.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block, group
from qmc_dask.kernels.links import FURTHEST_VALUE
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.records import join_rows
from qmc_dask.parallel.runners import Runner

from .chunks import Chunk, load_chunk
from .levels import Levels
from .scales import Scale, Scales

MOST_IN_COLUMN, MOST_SAMPLED = 200_000, 5_000_000  # Values from which the bins are found.
# ColumnBins end at the shares below these normal scores. Their width adds a five-thousandth to a score's variance.
MARKS = np.array([NormalDist().cdf(z) for z in np.arange(-3.5, 3.51, 0.05)])
UNSEEN = 0.25  # Observations, for which a level counts that has none.
_normal_quantiles = np.vectorize(NormalDist().inv_cdf, otypes=[float])


class ColumnBins(NamedTuple):
    """In rising order of the numbers that blocks hold."""

    tops: Array  # No value in a bin is greater. A column's last is infinite.
    values: Array  # One that was seen in it, or its level.
    means: Array
    counts: Array

    @classmethod
    def of(cls, scale: Scale, numbers: Array) -> ColumnBins:
        if scale.levels:
            levels = scale.levels.numbers
            counts = np.bincount(scale.levels.nearest(numbers), minlength=len(levels))
            return cls(_halfway(levels[:-1], levels[1:]), levels, levels, np.maximum(counts, UNSEEN))
        numbers = np.sort(numbers) if len(numbers) else np.zeros(1)
        marked = numbers[(MARKS * len(numbers)).astype(int)]
        tied = marked[1:][marked[1:] == marked[:-1]]  # Each of these has a bin to itself.
        bounds = np.unique([0, *numbers.searchsorted(marked), *numbers.searchsorted(tied, "right"), len(numbers)])
        starts, counts = bounds[:-1], np.diff(bounds)
        tops = _halfway(numbers[starts[1:] - 1], numbers[starts[1:]])
        return cls(tops, numbers[starts + counts // 2], np.add.reduceat(numbers, starts) / counts, counts.astype(float))


class Margin(NamedTuple):
    """One column's."""

    scale: Scale
    bins: ColumnBins

    @property
    def ranking(self) -> Array:
        """Of the bins, commonest first."""
        return np.argsort(-self.bins.counts, kind="stable")

    @property
    def thresholds(self) -> list[Array]:
        """Of each facet."""
        if self.scale.is_ordered:
            return [_normal_quantiles(self.bins.counts.cumsum()[:-1] / self.bins.counts.sum())]
        remaining = self.bins.counts[self.ranking][::-1].cumsum()[::-1]
        return list(_normal_quantiles(remaining[1:] / remaining[:-1])[:, None])

    @property
    def answers(self) -> list[list[int]]:
        """For each bin, its levels in the first so many facets. Those count on from one facet to the next."""
        size = len(self.bins.counts)
        if self.scale.is_ordered:
            return [[level] for level in range(size)]
        return [[2 * k + (k == rank) for k in range(min(rank + 1, size - 1))] for rank in self.ranking.argsort()]


class Facets(NamedTuple):
    """The levels of all facets, end to end."""

    firsts: Array  # (columns + 1,) Each column's first facet.
    of_level: Array  # Each level's facet.
    lower: Array
    upper: Array
    answer_starts: Array  # (bins + 1,) into the next.
    answers: Array

    @classmethod
    def of(cls, margins: list[Margin]) -> Facets:
        firsts, thresholds, answers, n_levels = [0], list[Array](), [], 0
        for margin in margins:
            answers += [[n_levels + level for level in levels] for levels in margin.answers]
            thresholds += margin.thresholds
            n_levels += sum(len(cuts) + 1 for cuts in thresholds[firsts[-1] :])
            firsts.append(len(thresholds))
        return cls(
            firsts=np.array(firsts),
            of_level=np.repeat(np.arange(len(thresholds), dtype=np.uint32), [len(cuts) + 1 for cuts in thresholds]),
            lower=np.concatenate([np.append(-FURTHEST_VALUE, cuts) for cuts in thresholds]),
            upper=np.concatenate([np.append(cuts, FURTHEST_VALUE) for cuts in thresholds]),
            answer_starts=np.cumsum([0, *map(len, answers)]),
            answers=np.concatenate(answers).astype(np.uint16 if n_levels <= 2**16 else np.uint32),
        )

    @property
    def middles(self) -> Array:
        """Of each level's interval."""
        return (self.lower.clip(-4, 4) + self.upper.clip(-4, 4)) / 2


@dataclass(frozen=True, eq=False)
class Margins:
    """Of all columns, in the order of their ids."""

    scales: Scales
    starts: Array  # Column j has the bins ``starts[j]:starts[j + 1]``.
    bins: ColumnBins

    @classmethod
    def of(cls, scales: Scales, chunks: tuple[Chunk, ...], counts: Array, runner: Runner) -> Margins:
        """For columns with these counts of observations. Large ones are sampled."""
        rates = min(MOST_IN_COLUMN, MOST_SAMPLED / len(counts)) / np.maximum(counts, 1)
        columns, numbers = join_rows(list(runner.each(_sample, zip(chunks), rates.astype(np.float32))))
        starts, order = group(columns, len(counts))
        parts = list(map(ColumnBins.of, scales.by_name.values(), np.split(numbers[order], starts[1:-1]), strict=True))
        return cls(scales, np.cumsum([0, *(len(part.tops) for part in parts)]), join_rows(parts))

    @cached_property
    def columns(self) -> list[Margin]:
        spans = zip(self.scales.by_name.values(), pairwise(self.starts), strict=True)
        return [Margin(scale, ColumnBins(*(x[start:stop] for x in self.bins))) for scale, (start, stop) in spans]

    @cached_property
    def facets(self) -> Facets:
        return Facets.of(self.columns)

    @cached_property
    def levels(self) -> Levels:
        """Those of `applied_to`, each of which stands for a score."""
        return Levels(self.facets.middles)

    @property
    def facet_names(self) -> list[str]:
        """A question about an unordered column is named like ``party=Labour``."""
        return [
            name if margin.scale.is_ordered else f"{name}={level}"
            for name, margin in zip(self.scales.by_name, self.columns, strict=True)
            for level in ([None] if margin.scale.is_ordered else margin.scale.levels.values[margin.ranking[:-1]])
        ]

    def applied_to(self, block: Block) -> Block:
        """The block's values as levels of the facets."""
        facets, bins = self.facets, assembly.bins(block.columns, block.values, self.starts, self.bins.tops)
        starts, places = block.starts, bins
        if len(facets.answers) > len(self.bins.tops):  # Some cells answer several questions.
            sizes = assembly.take(np.diff(facets.answer_starts), bins)
            before = np.append(0, sizes.cumsum())
            starts = before[block.starts]
            places = np.repeat(assembly.take(facets.answer_starts, bins) - before[:-1], sizes) + np.arange(before[-1])
        levels = assembly.take(facets.answers, places)
        return Block.of(block.first, starts, assembly.take(facets.of_level, levels), levels)


def _halfway(below: Array, above: Array) -> Array:
    """With infinity at the end."""
    return np.append(below / 2 + above / 2, np.inf)


def _sample(rates: Array, chunk: Chunk) -> tuple[Array, Array]:
    block = load_chunk(chunk)
    taken = np.flatnonzero(block.chances(derive(0, 4)) < assembly.take(rates, block.columns))
    return block.columns[taken], block.values[taken]
