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
from qmc_dask.kernels.variational import Packed, Posterior, RowPrior, sweep
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.records import map_leaves
from qmc_dask.solvers.problem import Pass, Problem

from . import new_rows
from .new_rows import NewRowPrior

TURNS, STEPS = 2, 2
STEPS_IF_NEW = 4  # Where many of a block's entries are of new ids, which have far to go.


class Earlier(NamedTuple):
    """One side of the new observations, as a model knows it."""

    side: Side
    places: Array  # Of each id in it, or −1.
    features: Array | None

    @property
    def are_new(self) -> Array:
        """Whether the model knows nothing of each. One that has no entries may have a line from its features."""
        return self.places < 0 if self.side.prior.encoder else self.side.counts[self.places] == 0


class _Prior(NamedTuple):
    posterior: Posterior
    steps: int


def updated(problem: Problem, factors: Factors, rows: Earlier, columns: Earlier) -> tuple[Posterior, Posterior]:
    """Of the problem's rows and columns."""
    passes, link = (problem.by_row, problem.by_column), factors.link_without_origin
    sides = (problem.rows, rows), (problem.columns, columns)
    priors = [_priors(problem, passes[k], *sides[k], *sides[1 - k], factors.recoding.typical_size) for k in (0, 1)]
    current = [prior.field("posterior") for prior in priors]
    for links in [[*new_rows.annealing(link), link]] + [[link]] * (TURNS - 1):
        for own, (blocks, exchange) in enumerate(passes):
            others = exchange.pull(current[1 - own].view(Packed.of))
            current[own] = blocks.map(_improved, current[own], priors[own], others, links, factors.lanes)
    return current[0].joined(), current[1].joined()


def _priors(
    problem: Problem, over: Pass, lines: Blocks[range], own: Earlier, other_lines: Blocks[range], other: Earlier,
    typical_size: float | None,
) -> Blocks[_Prior]:  # fmt: skip
    def pulled(whole: Array | None) -> Blocks[Array] | None:
        return None if whole is None else over.exchange.pull(problem.spread(other_lines, whole))

    side = own.side
    assert side.prior.mean
    assert side.variances is not None
    so_far, is_new = problem.spread(lines, Posterior(side.means, side.variances, side.scales), own.places), own.are_new
    if not is_new.any():
        return so_far.view(_Prior, STEPS)
    effects = pulled(new_rows.effects_of(side.prior.mean, other.places))
    features = None if own.features is None else problem.spread(lines, own.features)
    fresh = over.blocks.view(NewRowPrior.of(side).posterior, effects, features)
    if typical_size:
        theirs = pulled(other.side.means[other.places][:, other.side.prior.pinned])
        fresh = fresh.view(Posterior.magnified, over.blocks.view(magnitudes.of_new_rows, theirs, typical_size))
    return over.blocks.map(_either, problem.spread(lines, is_new), fresh, so_far)


def _either(block: Block, is_new: Array, fresh: Posterior, so_far: Posterior) -> _Prior:
    posterior = map_leaves(np.copy, so_far)
    for array, new in zip(posterior, fresh, strict=True):
        array[is_new] = new[is_new]
    return _Prior(posterior, STEPS_IF_NEW if 10 * block.counts[is_new].sum() > block.size else STEPS)


def _improved(
    block: Block, rows: Posterior, prior: _Prior, columns: Packed, links: list[Link], lanes: int
) -> Posterior:
    rows, (means, variances, _) = map_leaves(np.copy, rows), prior.posterior
    diagonals = np.divide(1, variances, out=np.zeros_like(variances), where=variances > 0)
    for link in links:
        precision = pad(np.diag(diagonals[:, :lanes].max(axis=0, initial=0)), np.float32)
        row_prior = RowPrior(means, precision, math.inf, diagonals=diagonals)
        sweep(block, link, rows, row_prior, columns, prior.steps, with_scales=True)
    return rows
