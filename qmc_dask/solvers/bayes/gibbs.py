"""Gibbs sampling of the variational solver's model, started from that solver's answer.

A sweep is two rounds: the rows given the columns, then the columns given the rows, from a second copy of the
observations in column order. Factors travel, and Gram matrices never do. The model holds the mean and the variance of
every factor over the draws, like a variational one.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors
from qmc_dask.kernels.gibbs import Draw
from qmc_dask.kernels.links import Link, NoiseTerms
from qmc_dask.kernels.variational import Posterior
from qmc_dask.kernels.vectors import Array, blank
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.base import Footprint, Report, Solver
from qmc_dask.solvers.fields import Added, InBlocks, Record, Under
from qmc_dask.solvers.problem import Problem
from qmc_dask.solvers.schema import LINK

from . import averaging, features, schedule, sides
from .averaging import Chain
from .basis import canonical, mean_square_score
from .drawing import Sweep, drawn, likelihood_terms, sample_scores
from .features import Features
from .hyperpriors import USUAL_SIGNAL
from .priors import Prior
from .schema import FEATURES, POSTERIOR, PRIOR
from .tracking import ENOUGH_DRAWS, Track
from .variational import Variational

WARM_UP = 14  # Variational iterations, by which every part of the model has come in.
TABLE_WARM_UP = schedule.SCALES_FROM  # A table has no pattern features to wait for.
# Each factor is drawn this far past its conditional mean, as in Adler's over-relaxation, so the chain travels further.
OVERSHOOT = 0.85
MILD_OVERSHOOT = 0.5  # With this one, draws that lie ten sweeps apart are all but independent, as imputations must be.
SPREADING = 10  # Sweeps without that, in which the factors spread out from their variational means.
DRAWS, FEW_OBSERVATIONS = 100, 50_000  # With so few, there are twice the draws.
TABLE_DRAWS = 40  # Every column of a table has many entries, so its chain forgets quickly.
LEAST_INFORMATION = 0.1  # Of an interval on average, as a share of an exact value's.
SHARPENING = 1.03  # The inverse noise's growth in an iteration.
BURN_IN_SHARE = 0.2  # Of a draw in the short running average that, during the burn-in, only fixes the basis.


class State(NamedTuple):
    rows: Chain
    columns: Chain
    link: Link
    average_link: Link
    features: Features | None
    track: Track | None = None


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
    track=Under("track", Added(Record(Track, means="means", variances="variances", probes="probes"))),
)


@dataclass(frozen=True)
class Gibbs(Solver):
    """Gibbs sampling: the most accurate solver, with nothing to tune.

    Parameters
    ----------
    draws
        Sweeps that are averaged: by default 100, or 200 on small data, and more while the chain has not mixed.
        Intervals or a given sigma have twice that, and a table with a scale for each column has 40. A quarter as many
        come first and are discarded.
    scales, implicit
        As for `Variational`.
    """

    draws: int | None = None
    scales: bool = True
    implicit: bool = True

    name = "gibbs"
    schema = SCHEMA
    tol = 0.0
    diagnostic = "effective_draws"
    is_bayesian = True
    patience = 50
    copies = 2
    reads_columns = True

    def __post_init__(self) -> None:
        if self.draws is not None and self.draws < 2:
            raise InputError(f"draws must be at least 2, not {self.draws}.")

    def sweeps(self, data: Observations) -> tuple[int, int]:
        """Those that are discarded, and those that are averaged."""
        usual = TABLE_DRAWS if data.labels.is_table else DRAWS * (2 if len(data) < FEW_OBSERVATIONS else 1)
        draws = self.draws or usual
        return draws // 4, draws

    def max_iter(self, data: Observations) -> int:
        return sum(self.sweeps(data)) * (2 if self._is_hurried(data) else 1)

    @property
    def reads_pattern(self) -> bool:
        return self.implicit

    def choose_rank(self, data: Observations) -> int:
        return self._variational.choose_rank(data)

    def footprint(self, data: Observations, rank: int) -> Footprint:
        footprint = self._variational.footprint(data, rank)
        # Beside the averages there is the draw, and a copy of it with the columns that touch the row.
        return footprint._replace(per_row=2 * footprint.per_row)

    def check(self, problem: Problem) -> None:
        self._variational.check(problem)

    def start(self, problem: Problem) -> State:
        warm, iteration, is_sharpening = self._variational.start(problem), 0, False
        least = TABLE_WARM_UP if problem.data.labels.is_table else WARM_UP
        while iteration < least or warm.is_annealing or is_sharpening:
            problem.pulse("warming up")
            iteration, before = iteration + 1, warm.link.inverse_noise
            warm, _ = self._variational.step(problem, warm, iteration)
            # Inside intervals the sampler moves by steps as small as the noise, so it must start near.
            is_sharpening = problem.data.labels.are_intervals and warm.link.inverse_noise > SHARPENING * before
        variance = _first_variance(problem, warm.link)
        rows = _first_chain(warm.rows, warm.row_prior, variance)
        columns = _first_chain(warm.columns, warm.column_prior, variance)
        return State(rows, columns, warm.link, warm.link, warm.features)

    def step(self, problem: Problem, state: State, iteration: int) -> tuple[State, Report]:
        likelihood, rng = problem.likelihood, np.random.default_rng([problem.seed, iteration])
        overshoot, burn_in, draws = self._pace(problem)
        sweep = Sweep(likelihood, state.link, overshoot if iteration > SPREADING else 0.0)

        # 1. Draw each side, and its prior, given the other.
        row_features = features.of_rows(problem, state.features)
        column_features = features.of_columns(problem, state.features)
        of_sample = sample_scores, problem.sample, problem.sample_places
        rows, of_rows = drawn(problem.by_row, state.rows, row_features, state.columns, sweep, rng, *of_sample)
        columns, of_columns = drawn(
            problem.by_column, state.columns, column_features, rows, sweep, rng, likelihood_terms, sweep
        )

        # 2. Draw the link.
        terms, column_moments = of_columns.measured, of_columns.moments.by_count
        loss = terms.loss / problem.size + float(likelihood.log_normaliser(state.link.inverse_noise))
        link = likelihood.drawn(state.link, terms, problem.size, rng)
        link = link._replace(inverse_noise=min(link.inverse_noise, _most_inverse_noise(problem, state.link, terms)))
        anchored = likelihood.anchored(state.link, mean_square_score(of_rows.moments.by_count, column_moments))
        link = anchored if anchored.inverse_noise > max(link.inverse_noise, state.link.inverse_noise) else link

        # 3. Put all into a common basis, and add it to the averages.
        share = 1 / (iteration - burn_in) if iteration > burn_in else BURN_IN_SHARE
        change = canonical(of_rows.moments.by_count, column_moments)
        if share < 1:  # The first draw that counts keeps the basis in which diagonal variances lose least.
            change = averaging.aligned(change, (of_rows.cross, of_columns.cross))
        centred_link, change, shift = averaging.centred(likelihood, link, change, column_moments)
        scores = of_rows.measured.astype(float) - shift
        track = state.track.including(scores) if state.track and iteration > burn_in + 1 else Track.of(scores)
        state = state._replace(
            rows=rows.including_draw(change.rows, share),
            columns=columns.including_draw(change.columns, share),
            link=link,
            average_link=averaging.blended_link(state.average_link, centred_link, share),
            track=track,
        )

        record = {"loss": loss, "effective_draws": track.effective_draws}
        has_mixed, averaged = record["effective_draws"] >= ENOUGH_DRAWS, iteration - burn_in
        if iteration >= self.max_iter(problem.data) and not has_mixed:
            return state, Report(record, f"{averaged} draws were averaged, which is too few here", falls_short=True)
        if averaged >= draws and has_mixed:
            return state, Report(record, f"{averaged} draws were averaged")
        return state, Report(record, usable=averaged > min(draws // 2, 30))

    def sample_moments(self, state: State) -> tuple[Array, Array] | None:
        track = state.track
        return (track.means, track.variances) if track and len(track.probes) >= ENOUGH_DRAWS else None

    def factors(self, problem: Problem, state: State) -> Factors:
        posteriors = state.rows.average, state.columns.average
        priors = state.rows.average_prior, state.columns.average_prior
        return Factors(*sides.as_sides(problem, posteriors, priors, state.features), state.average_link)

    def drawn_factors(self, problem: Problem, state: State) -> Factors:
        posteriors = state.rows.draw.view(_without_variances), state.columns.draw.view(_without_variances)
        priors = state.rows.prior, state.columns.prior
        return Factors(*sides.as_sides(problem, posteriors, priors, state.features), state.link)

    def _pace(self, problem: Problem) -> tuple[float, int, int]:
        """The overshoot, and `sweeps`. Spare dimensions fade slowly under a large one, so those that must get time."""
        burn_in, draws = self.sweeps(problem.data)
        if not self._is_hurried(problem.data):
            return MILD_OVERSHOOT, burn_in, draws
        if problem.likelihood.shuns_spare_dimensions:
            return MILD_OVERSHOOT, 2 * burn_in, 2 * draws
        return OVERSHOOT, burn_in, draws

    def _is_hurried(self, data: Observations) -> bool:
        """Whether it is free to choose its draws, of which only the average is wanted."""
        return self.draws is None and not data.labels.is_table

    @property
    def _variational(self) -> Variational:
        return Variational(self.scales, self.implicit)


def _most_inverse_noise(problem: Problem, link: Link, terms: Any) -> float:
    """A sweep moves a score by about the noise. If that were far below what wide intervals leave open, it would crawl.

    Their information, in units of the noise, grows with the noise. It need not exceed the number of parameters.
    """
    if not (isinstance(terms, NoiseTerms) and problem.likelihood.learns_noise):
        return schedule.MOST_INVERSE_NOISE
    wanted = min(LEAST_INFORMATION * problem.size, problem.rank * (problem.height + problem.width))
    return float(np.clip(link.inverse_noise * terms.curvature / wanted, 1.0, schedule.MOST_INVERSE_NOISE))


def _first_chain(posterior: Blocks[Posterior], prior: Prior, least_variance: float) -> Chain:
    """Variational Bayes switches weak dimensions off, and the sampler would be slow to revive them."""
    return Chain(posterior.view(_at_the_mean), prior.with_least_variance(least_variance), posterior, prior)


def _first_variance(problem: Problem, link: Link) -> float:
    """The fewer the rows, the faster a variance that is too large is forgotten, so the larger it can start."""
    variance = float(np.clip(500 / problem.height, 0.03, 0.5))
    if problem.likelihood.shuns_spare_dimensions:  # All in the slab.
        return min(variance, math.sqrt(USUAL_SIGNAL / problem.rank)) * link.noise_deviation
    return variance


def _without_variances(draw: Draw) -> Posterior:
    return Posterior(draw.factors, blank(draw.factors), draw.scales)


def _at_the_mean(posterior: Posterior) -> Draw:
    return Draw(posterior.means, posterior.scales)
