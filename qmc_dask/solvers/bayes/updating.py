"""Learning from new observations without the old ones: each id's posterior so far becomes its prior.

The rows and the columns take turns, by the variational solver's own steps. The link and the scales stay as they are.
"""

import math
from typing import NamedTuple

import numpy as np

from qmc_dask.data import magnitudes
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.records import map_leaves
from qmc_dask.solvers.problem import Pass, Problem

from . import new_rows
from .new_rows import NewRowPrior

STEPS = 2
MANY_NEW = 0.05  # With this share of the entries in new ids, which have far to go, there are twice the turns and steps.


class Earlier(NamedTuple):
    """One side of the new observations, as a model knows it."""

    side: Side
    places: Array  # Of each id in it, or −1.
    features: Array | None

    @property
    def are_new(self) -> Array:
        """Whether the model knows nothing of each. One that has no entries may have a line from its features."""
        return self.places < 0 if self.side.prior.encoder else self.side.counts[self.places] == 0


def updated(problem: Problem, factors: Factors, rows: Earlier, columns: Earlier) -> tuple[Posterior, Posterior]:
    """Of the problem's rows and columns."""
    passes, link = (problem.by_row, problem.by_column), factors.link_without_origin
    sides = (problem.rows, rows), (problem.columns, columns)
    priors = [_priors(problem, passes[k], *sides[k], *sides[1 - k], factors.recoding.typical_size) for k in (0, 1)]
    in_new_ids = sum(
        counts[x.are_new].sum() for x, counts in zip((rows, columns), problem.data.tally.counts, strict=True)
    )
    turns = [[*new_rows.annealing(link), link] if in_new_ids else [link]]
    turns += [[link]] if in_new_ids > MANY_NEW * problem.size else []
    current = priors.copy()
    for links in turns:
        for own, (blocks, exchange) in enumerate(passes):
            others = exchange.pull(current[1 - own])
            current[own] = blocks.map(
                _improved, current[own], priors[own], others, links, STEPS * len(turns), factors.lanes
            )
    return current[0].joined(), current[1].joined()


def _priors(
    problem: Problem, over: Pass, lines: Blocks[range], own: Earlier, other_lines: Blocks[range], other: Earlier,
    typical_size: float | None,
) -> Blocks[Posterior]:  # fmt: skip
    def pulled(whole: Array | None) -> Blocks[Array] | None:
        return None if whole is None else over.exchange.pull(problem.spread(other_lines, whole))

    side = own.side
    assert side.prior.mean
    assert side.variances is not None
    so_far = problem.spread(lines, (Posterior(side.means, side.variances, side.scales), side.counts), own.places)
    effects, prior = pulled(new_rows.effects_of(side.prior.mean, other.places)), NewRowPrior.of(side)
    known = over.blocks.view(_with_pattern, so_far, effects, prior)
    theirs = pulled(other.side.means[other.places][:, other.side.prior.pinned] if typical_size else None)
    return over.blocks.map(
        _with_new, known, problem.spread(lines, (own.are_new, own.features)), effects, prior, theirs, typical_size
    )


def _with_pattern(
    block: Block, so_far: tuple[Posterior, Array], effects: Array | None, prior: NewRowPrior
) -> Posterior:
    """Where the new entries lie moves a row's prior mean, and its posterior by as much as that still rests on it.

    The mean has Σ effects / √(n + padding). The root grows too, which on average takes back half of the new terms.
    """
    posterior, counts = map_leaves(np.copy, so_far)
    if effects is not None:
        prior_variances = np.maximum(pad(prior.covariance.diagonal()[None], np.float32), 1e-30)
        sums = new_rows.summed_effects(block, effects)
        sums *= 0.5 / np.sqrt(counts + block.counts + prior.formula.padding + 1e-9, dtype=np.float32)[:, None]
        posterior.means[:] += sums * np.minimum(posterior.variances / prior_variances, 1)
    return posterior


def _with_new(
    block: Block, known: Posterior, new: tuple[Array, Array | None], effects: Array | None, prior: NewRowPrior,
    column_magnitudes: Array | None, typical_size: float | None,
) -> Posterior:  # fmt: skip
    """In place. `new` marks the new rows, and has any features of all."""
    is_new, features = new
    some = block.only_rows(is_new)
    fresh = prior.posterior(some, effects, None if features is None else features[is_new])
    if typical_size and column_magnitudes is not None:
        fresh = fresh.magnified(magnitudes.of_new_rows(some, column_magnitudes, typical_size))
    for array, lines in zip(known, fresh, strict=True):
        array[is_new] = lines
    return known


def _improved(
    block: Block, rows: Posterior, prior: Posterior, columns: Posterior, links: list[Link], steps: int, lanes: int
) -> Posterior:
    rows = map_leaves(np.copy, rows)
    diagonals = np.divide(1, prior.variances, out=np.zeros_like(prior.variances), where=prior.variances > 0)
    for link in links:
        precision = pad(np.diag(diagonals[:, :lanes].max(axis=0, initial=0)), np.float32)
        row_prior = RowPrior(prior.means, precision, math.inf, diagonals=diagonals)
        sweep(block, link, rows, row_prior, columns, steps, with_scales=True, with_terms=False)
    return rows
