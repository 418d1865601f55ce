"""Gibbs sampling of the variational solver's model, started from that solver's answer.

A sweep is two rounds: the rows given the columns, then the columns given the rows, from a second copy of the
observations in column order. Factors travel, and Gram matrices never do. The model holds the mean and the variance of
every factor over the draws, like a variational one.
"""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels import products
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.gibbs import Draw, draw
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.variational import COLUMN_BIAS, ROW_BIAS, Posterior, RowPrior
from qmc_dask.kernels.vectors import Array, pad
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.fields import InBlocks, Record, Under
from qmc_dask.solvers.problem import Pass, Problem
from qmc_dask.solvers.schema import LINK

from . import averaging, features, schedule, sides
from .averaging import Chain
from .features import Features
from .priors import Moments, Prior
from .schema import FEATURES, POSTERIOR, PRIOR
from .variational import Variational

WARM_UP = 14  # Variational iterations, by which every part of the model has come in.
BURN_IN_SHARE = 0.2  # Of a draw in the short running average that, during the burn-in, only fixes the basis.
# The largest scale of the hyperpriors. Weak dimensions act like noise. If the noise is learned that does no harm,
# and keeping them pays. If it is given, they would inflate the scores, so they are allowed to vanish.
BROAD, SPARSE = 2.0, 0.02


class State(NamedTuple):
    rows: Chain
    columns: Chain
    link: Link
    average_link: Link
    features: Features | None


def _chain(side: str) -> Under:
    chain = Record(
        Chain,
        draw=Under("draw", InBlocks(Record(Draw, factors="means", scales="scales"), side)),
        prior=Under("prior", PRIOR),
        average=Under("average", InBlocks(POSTERIOR, side)),
        average_prior=Under("average_prior", PRIOR),
        unused=["draw.variances"],
    )
    return Under(side, chain)


SCHEMA = Record(
    State,
    rows=_chain("rows"),
    columns=_chain("columns"),
    link=Under("link", LINK),
    average_link=Under("average_link", LINK),
    features=Under("habits", FEATURES),
)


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
    schema = SCHEMA
    tol = 0.0
    is_bayesian = True
    patience = 50
    copies = 2
    reads_columns = True

    def __post_init__(self) -> None:
        if self.draws is not None and self.draws < 2:
            raise InputError(f"draws must be at least 2, not {self.draws}.")

    def sweeps(self, data: Observations) -> tuple[int, int]:
        """Those that are discarded, and those that are averaged."""
        draws = self.draws or (400 if data.n_observations < 50_000 else 200)
        return draws // 4, draws

    def max_iter(self, data: Observations) -> int:
        return sum(self.sweeps(data))

    def choose_rank(self, data: Observations) -> int:
        return self._variational.choose_rank(data)

    def footprint(self, data: Observations, rank: int) -> Footprint:
        footprint = self._variational.footprint(data, rank)
        # Beside the averages there is the draw, and a copy of it with the columns that touch the row.
        return footprint._replace(per_row=2 * footprint.per_row)

    def check(self, problem: Problem) -> None:
        self._variational.check(problem)

    def start(self, problem: Problem) -> State:
        warm, iteration = self._variational.start(problem), 0
        while iteration < WARM_UP or warm.is_annealing:
            problem.pulse("warming up")
            iteration += 1
            warm, _ = self._variational.step(problem, warm, iteration)
        rows = _first_chain(warm.rows, warm.row_prior, problem.height)
        columns = _first_chain(warm.columns, warm.column_prior, problem.height)
        return State(rows, columns, warm.link, warm.link, warm.features)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        likelihood, link, rng = problem.likelihood, state.link, np.random.default_rng([problem.seed, iteration])
        largest_scale = (SPARSE if likelihood.fixes_noise else BROAD) / link.inverse_noise

        row_features = features.of_rows(problem, state.features)
        column_features = features.of_columns(problem, state.features)
        rows, of_rows = _drawn(problem.by_row, state.rows, row_features, state.columns, link, rng)
        rows = rows._replace(prior=rows.prior.draw(of_rows.moments, largest_scale, rng))
        columns, of_columns = _drawn(problem.by_column, state.columns, column_features, rows, link, rng, likelihood)
        columns = columns._replace(prior=columns.prior.draw(of_columns.moments, largest_scale, rng))

        terms, column_moments = of_columns.terms, of_columns.moments.by_count
        loss = terms.loss / problem.size + float(likelihood.log_normaliser(link.inverse_noise))
        link = likelihood.drawn(link, terms, problem.size, rng)
        link = link._replace(inverse_noise=min(link.inverse_noise, schedule.MOST_INVERSE_NOISE))

        burn_in, draws = self.sweeps(problem.data)
        share = 1 / (iteration - burn_in) if iteration > burn_in else BURN_IN_SHARE
        change = averaging.common_basis(of_rows.moments.by_count, column_moments, (of_rows.cross, of_columns.cross))
        centred_link, change = averaging.centred(likelihood, link, change, column_moments)
        state = state._replace(
            rows=rows.including_draw(change.rows, share),
            columns=columns.including_draw(change.columns, share),
            link=link,
            average_link=averaging.blended_link(state.average_link, centred_link, share),
        )
        done = f"{draws} draws were averaged" if iteration >= burn_in + draws else ""
        return state, Report({"loss": loss}, done, usable=iteration > burn_in + min(draws // 2, 30))

    def factors(self, problem: Problem, state: State) -> Factors:
        row_prior, column_prior = state.rows.average_prior, state.columns.average_prior
        row_formula, column_formula = features.as_formulas(
            problem, state.features, row_prior.coefficients, column_prior.coefficients
        )
        rows = sides.as_side(state.rows.average, problem.counts_of_rows, row_prior, row_formula)
        columns = sides.as_side(state.columns.average, problem.counts_of_columns, column_prior, column_formula)
        return Factors(rows, columns, state.average_link)

    @property
    def _variational(self) -> Variational:
        return Variational(self.scales, self.implicit)


def _first_chain(posterior: Blocks[Posterior], prior: Prior, height: int) -> Chain:
    """Variational Bayes switches weak dimensions off, and the sampler would be slow to revive them.

    The fewer the rows, the faster a variance that is too large is forgotten, so the larger it can start.
    """
    shortfall = np.maximum(np.clip(100 / height, 0.03, 0.5) - prior.covariance.diagonal(), 0)
    shortfall[[ROW_BIAS, COLUMN_BIAS]] = 0
    revived = prior._replace(covariance=prior.covariance + np.diag(shortfall))
    return Chain(posterior.view(_at_the_mean), revived, posterior, prior)


def _at_the_mean(posterior: Posterior) -> Draw:
    return Draw(posterior.means, posterior.scales)


class _Sums(NamedTuple):
    """Of a side's new draw."""

    moments: Moments
    cross: Array  # With its running mean.
    terms: Any  # The likelihood's, if it was measured.


def _drawn(
    over: Pass,
    own: Chain,
    features: Blocks[Array],
    other: Chain,
    link: Link,
    rng: np.random.Generator,
    measure: Likelihood | None = None,
) -> tuple[Chain, _Sums]:
    """One round, over blocks whose rows are the `own` side. Any likelihood that is given measures the new draw."""
    others, seed = over.exchange.pull(other.draw), int(rng.integers(2**62))
    precision, floor = pad(own.prior.precision, np.float32), 1 / own.prior.covariance.trace()
    kept, sums = over.blocks.map_sum(
        _draw_block, own.draw, own.average, features, others, own.prior, precision, floor, link, seed, measure
    )
    return own._replace(draw=kept.view(itemgetter(0)), average=kept.view(itemgetter(1))), sums


def _draw_block(
    block: Block, last: Draw, average: Posterior, features: Array, other: Draw,
    prior: Prior, precision: Array, floor: float, link: Link, seed: int, measure: Likelihood | None,
) -> tuple[tuple[Draw, Posterior], _Sums]:  # fmt: skip
    own, priors, terms = Draw(pad(last.factors, np.float32), last.scales.copy()), prior.at(features, block.counts), None
    row_prior = RowPrior(priors.means, precision, prior.scale_shape, floor)
    draw(block, link, own, row_prior, other.factors, other.scales if prior.has_scales else None, seed)
    if measure:
        scores = products.scores(own.factors, other.factors, block.rows, block.columns)
        row_inverse_noise = np.repeat(own.scales * np.float32(link.inverse_noise), block.counts)
        terms = measure.terms(block, link, scores, row_inverse_noise * other.scales.take(block.columns))
    cross = averaging.cross_moment(own, average, priors.counts)
    return (own, average), _Sums(priors.moments(own.factors, own.scales), cross, terms)
