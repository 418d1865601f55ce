"""Gibbs sampling of the variational solver's model, started from that solver's answer.

A sweep is two rounds: the rows given the columns, then the columns given the rows, from a second copy
of the observations in column order. Factors travel, and Gram matrices never do.

Draws drift in rotation and scale, so each is put into a common basis before it is averaged. The model
holds the mean and variance of every factor, like a variational one.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import NOTHING, Factors
from qmc_dask.kernels import links, products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.gibbs import draw
from qmc_dask.kernels.links import Link, ThresholdTerms
from qmc_dask.kernels.variational import Posterior, RowPrior
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.likelihoods.ordinal import Gaussian
from qmc_dask.parallel.blocks import join_rows
from qmc_dask.solvers.problem import Problem, Report, Solver

from . import features as habits
from .features import Habits
from .priors import COLUMNS, ROWS, Moments, Prior, as_side, canonical, turn
from .variational import SHARPEST, Variational

WARM_UP = 14  # Variational iterations.
# The largest scale of the hyperpriors. Weak dimensions act like noise. If the noise is learned that does no harm,
# and keeping them pays. If it is given, they would inflate the scores, so they are allowed to vanish.
BROAD, SPARSE = 2.0, 0.02


class Chain(NamedTuple):
    """One side: its current draw and prior, and their averages in the common basis."""

    draw: Posterior
    prior: Prior
    average: Posterior
    average_prior: Prior


class State(NamedTuple):
    rows: Chain
    columns: Chain
    link: Link
    average_link: Link
    habits: Habits


@dataclass(frozen=True)
class Gibbs(Solver):
    """Gibbs sampling: the most accurate solver, with nothing to tune.

    Parameters
    ----------
    draws
        Sweeps that are averaged: by default 200, or 400 on small data. A quarter as many come first and are discarded.
    scales, implicit
        As for `Variational`.
    """

    draws: int | None = None
    scales: bool = True
    implicit: bool = True

    name = "gibbs"
    state_type = State
    tol = 0.0
    patience = 50
    copies = 2

    def __post_init__(self) -> None:
        if self.draws is not None and self.draws < 2:
            raise InputError(f"draws must be at least 2, not {self.draws}.")

    def schedule(self, data: Observations) -> tuple[int, int]:
        """The sweeps that are discarded, and those that are averaged."""
        draws = self.draws or (400 if data.n_observations < 50_000 else 200)
        return draws // 4, draws

    def max_iter(self, data: Observations) -> int:
        return sum(self.schedule(data))

    def choose_rank(self, data: Observations) -> int:
        return Variational().choose_rank(data)

    def footprint(self, data: Observations, rank: int) -> tuple[float, float, float]:
        per_row, per_column, per_entry = Variational().footprint(data, rank)
        return 2 * per_row, per_column, per_entry

    def check(self, problem: Problem) -> None:
        Variational().check(problem)

    def start(self, problem: Problem) -> State:
        warm = Variational(self.scales, self.implicit)
        state = warm.start(problem)
        for iteration in itertools.count(1):
            if iteration > WARM_UP and state.link.sharpness >= state.target:
                break
            problem.pulse("warming up")
            state, _ = warm.step(problem, state, iteration)
        rows = _chain(state.rows.joined(), state.row_prior, problem.height)
        columns = _chain(state.columns, state.column_prior, problem.height)
        return State(rows, columns, state.link, state.link, state.habits)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        rng, link = np.random.default_rng([problem.seed, iteration]), state.link
        features = problem.derived(_row_features, state.habits), habits.column_features(problem, state.habits)
        rows, row_moments, _ = _sweep(problem, 0, state.rows, state.columns, features[0], link, rng)
        columns, column_moments, terms = _sweep(problem, 1, state.columns, rows, features[1], link, rng)
        loss = terms.loss / problem.size
        if not isinstance(problem.likelihood, Gaussian):
            link = problem.likelihood.refit(link, terms, rng)
        else:
            loss += math.log(math.sqrt(2 * math.pi) / link.sharpness)
            if problem.likelihood.sigma is None:
                change = rng.gamma(problem.size / 2) / max(terms.loss, 1e-30)
                link = link._replace(sharpness=min(link.sharpness * math.sqrt(change), SHARPEST))
        # During the burn-in a short running average serves as the reference for the basis.
        burn_in, draws = self.schedule(problem.data)
        share = 1 / (iteration - burn_in) if iteration > burn_in else 0.2
        state = _average(
            problem, state._replace(rows=rows, columns=columns, link=link), row_moments, column_moments, share
        )
        done = f"{draws} draws were averaged" if iteration >= burn_in + draws else ""
        return state, Report({"loss": loss}, done, iteration > burn_in + min(draws // 2, 30))

    def factors(self, problem: Problem, state: State) -> Factors:
        chains = state.rows, state.columns
        formulas = habits.as_formulas(problem, state.habits, *(chain.average_prior.weights for chain in chains))
        parts = zip(chains, problem.data.tally.counts, formulas, strict=True)
        rows, columns = (
            as_side([chain.average], counts, chain.average_prior, formula) for chain, counts, formula in parts
        )
        return Factors(rows, columns, state.average_link)


def _chain(posterior: Posterior, prior: Prior, height: int) -> Chain:
    """Variational Bayes switches weak dimensions off, and the sampler would be slow to revive them.

    The fewer the rows, the faster a variance that is too large is forgotten, so the larger it can start.
    """
    shortfall = np.maximum(np.clip(100 / height, 0.03, 0.5) - prior.covariance.diagonal(), 0)
    shortfall[-2:] = 0
    revived = prior._replace(covariance=prior.covariance + np.diag(shortfall))
    return Chain(posterior._replace(variances=NOTHING), revived, posterior, prior)


def _row_features(problem: Problem, found: Habits) -> Array:
    return habits.row_features(problem, found).joined()


def _sweep(
    problem: Problem, axis: int, own: Chain, other: Chain, features: Array, link: Link, rng: np.random.Generator
) -> tuple[Chain, Array, ThresholdTerms]:
    """Draw one side and then its prior. The columns' pass also measures the loss."""
    prior, blocks = own.prior, problem.column_blocks if axis else problem.blocks
    expected = turn(features, prior.weights)
    row_prior = RowPrior(expected, prior.precision, prior.shape, 1 / prior.covariance.trace())
    pieces, terms = blocks.sum(_draw_block, link, own.draw, row_prior, other.draw, int(rng.integers(2**62)), bool(axis))
    drawn = join_rows(pieces)
    moments = Moments.of(drawn, problem.data.tally.counts[axis], features, expected, prior)
    most = BROAD if problem.likelihood.sigma is None else SPARSE
    return own._replace(draw=drawn, prior=prior.learn(moments, rng, most / link.sharpness)), moments.weighted, terms


def _draw_block(
    block: Block, link: Link, whole: Posterior, prior: RowPrior, other: Posterior, seed: int, measure: bool
) -> tuple[list[Posterior], Any]:
    rows, others = slice(block.first, block.first + block.height), pad(other.means, np.float32)
    own = Posterior(pad(whole.means[rows], np.float32), NOTHING, whole.scales[rows].copy())
    prior = prior._replace(means=pad(prior.means[rows], np.float32), precision=pad(prior.precision, np.float32))
    draw(block, link, own, prior, others, other.scales[: len(others) * (prior.shape < math.inf)].copy(), seed)
    if not measure:
        return [own], 0.0
    scores = products.scores(own.means, others, block.rows, block.columns)
    sharpness = np.repeat(own.scales * np.float32(link.sharpness), block.counts) * other.scales.take(block.columns)
    return [own], links.threshold_terms(block, link, scores, sharpness)


def _average(problem: Problem, state: State, row_moments: Array, column_moments: Array, share: float) -> State:
    """Centre and balance the draw, rotate it onto the running mean, and blend it in."""
    rank, link, chains = problem.rank, state.link, (state.rows, state.columns)
    turns, overlap = canonical(row_moments, column_moments), np.zeros((rank, rank))
    for chain, change, counts in zip(chains, turns, problem.data.tally.counts, strict=True):
        cross = (chain.draw.means * counts.astype(np.float32)[:, None]).T @ chain.average.means
        overlap += change[:, :rank].T @ cross[: rank + 2, :rank]
    left, _, right = np.linalg.svd(overlap)
    for change in turns:
        change[:, :rank] = change[:, :rank] @ left @ right
    if link.kind != links.GAUSSIAN and problem.likelihood.thresholds is None:  # type: ignore[union-attr]
        # Learned thresholds and the mean score drift together, which is no doubt about either.
        shift = column_moments[COLUMNS] @ turns[1][:, ROWS] / column_moments[COLUMNS, COLUMNS]
        turns[1][COLUMNS, ROWS] -= shift
        link = Link.ordinal(link.kind, link.thresholds - shift, link.unit)
    rows, columns = (_blend_chain(chain, change, share) for chain, change in zip(chains, turns, strict=True))
    mean_link = Link(link.kind, *(_blend(a, b, share) for a, b in zip(state.average_link[1:], link[1:], strict=True)))
    return state._replace(rows=rows, columns=columns, average_link=mean_link)


def _blend_chain(chain: Chain, change: Array, share: float) -> Chain:
    means, variances, scales = chain.average
    surprise = turn(chain.draw.means, change) - means
    variances = (1 - share) * (variances + share * surprise**2)
    average = Posterior(means + share * surprise, variances, _blend(scales, chain.draw.scales, share))
    old, new = chain.average_prior, chain.prior.turned(change)
    shape = 1 / _blend(1 / old.shape, 1 / new.shape, share) if new.shape < math.inf else math.inf
    prior = Prior(
        _blend(old.weights, new.weights, share), new.strengths, _blend(old.covariance, new.covariance, share), shape
    )
    return chain._replace(average=average, average_prior=prior)


def _blend(old: Any, new: Any, share: float) -> Any:
    return old + share * (new - old)
