"""From the user's observations to those that a solver is given, and from its factors back to the user's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from qmc_dask.data import magnitudes
from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.data.labels import Labels
from qmc_dask.data.levels import Levels
from qmc_dask.data.magnitudes import Magnitudes
from qmc_dask.data.observations import Observations
from qmc_dask.data.recoding import Recoding
from qmc_dask.data.survey import Survey
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.block import Block
from qmc_dask.kernels.links import GAUSSIAN
from qmc_dask.kernels.variational import COLUMN_BIAS, Posterior
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Likelihood
from qmc_dask.parallel import storing
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.runners import Runner

EXACT = 1000  # An inverse noise past which a prediction outside all the values is taken to be right.


class Treatment(NamedTuple):
    """What is assumed of the observations."""

    likelihood: Likelihood
    largest_weight: float = math.inf
    keeps_to_ends: bool = False  # Whether predictions stay within any ends of the scale, whatever the likelihood.


@dataclass(frozen=True)
class Prepared:
    data: Observations
    recoding: Recoding
    magnitudes: Magnitudes | None

    @classmethod
    def of(cls, data: Observations, treatment: Treatment, survey: Callable[[], Survey], runner: Runner) -> Prepared:
        likelihood, largest = treatment.likelihood, treatment.largest_weight
        recoding = likelihood.recoding(survey)._replace(largest_weight=largest)
        if treatment.keeps_to_ends:
            recoding = recoding._replace(lowest=survey().ends[0], highest=survey().ends[1])
        found = Magnitudes.of(data, recoding.origin, recoding.typical_size, runner) if recoding.typical_size else None
        if found or recoding.bins or recoding.margins or largest < math.inf:
            data = _recoded(data, recoding, found, runner)
            survey = cache(partial(Survey.of, data, runner))
        if largest < math.inf and likelihood.kind != GAUSSIAN:
            # The weights then add up to Kish's effective sample size, so that no level is counted many times over.
            unit = float(np.average(survey().weights, weights=survey().weights))
            data = replace(data, tally=data.tally._replace(mean_weight=unit))
        return cls(likelihood.standardised(data, survey), recoding, found)

    def restored(self, factors: Factors) -> Factors:
        """For factors as a solver gives them."""
        is_exact = factors.link.inverse_noise > EXACT
        recoding = self.recoding._replace(lowest=-math.inf, highest=math.inf) if is_exact else self.recoding
        if self.magnitudes is None:
            return factors._replace(recoding=recoding)
        link = factors.link
        return factors._replace(
            rows=_magnified(factors.rows, self.magnitudes.long),
            columns=_magnified(
                _shifted(factors.columns, link.centre / link.unit, factors.lanes), self.magnitudes.short
            ),
            link=link._replace(centre=recoding.origin),
            recoding=recoding,
        )


def _recoded(data: Observations, recoding: Recoding, found: Magnitudes | None, runner: Runner) -> Observations:
    def maker(chunk: Chunk) -> Callable[[], Block]:
        own = found and found._replace(long=found.long[chunk.first : chunk.first + chunk.height])
        return partial(_recoded_chunk, chunk, data.labels.levels, recoding, own)

    labels = data.labels
    if margins := recoding.margins:
        labels = Labels(labels.long_ids, np.arange(margins.facets.firsts[-1]), False, margins.levels, are_facets=True)
    elif recoding.bins or found:
        labels = labels._replace(levels=Levels(recoding.bins.means) if recoding.bins else Levels())
    return data.derive(map(maker, data.chunks), runner, labels)


def _recoded_chunk(chunk: Chunk, levels: Levels, recoding: Recoding, own: Magnitudes | None) -> Block:
    block = recoding.applied_to(load_chunk(chunk), levels)
    return magnitudes.divided(block, *own) if own else block


def _shifted(columns: Side, shift: float, lanes: int) -> Side:
    """With this added to every score, by way of the columns' biases."""
    assert columns.prior.mean
    lane, trend = range(lanes)[COLUMN_BIAS], columns.prior.mean.trend.copy()
    trend[0, lane] += shift
    prior = columns.prior._replace(mean=columns.prior.mean._replace(trend=trend))
    return columns._replace(means=columns.means.view(_plus_in_lane, lane, shift), prior=prior)


def _plus_in_lane(means: Array, lane: int, shift: float) -> Array:
    shifted = means.copy()
    shifted[:, lane] += shift
    return shifted


def _magnified(side: Side, whole: Array) -> Side:
    """The unknown id has the magnitude 1."""
    spread = storing.spread(side.means.runner, side.means.layout, np.append(whole, np.float32(1)))
    posteriors: Blocks[Posterior] = side.means.view(Posterior, side.variances, side.scales)
    posteriors = posteriors.view(Posterior.magnified, spread)
    return side._replace(
        means=posteriors.field("means"), variances=posteriors.field("variances"), scales=posteriors.field("scales")
    )
