"""Where the observations could be treated in several ways, short fits try each on entries that are held out.

Two things are chosen so: the likelihood of real values that are not tame, and a cap on weights of wide spread.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.data.chunks import Chunk, load_chunk
from qmc_dask.data.observations import Observations
from qmc_dask.data.survey import Survey
from qmc_dask.kernels.block import Block, join
from qmc_dask.kernels.random import derive
from qmc_dask.kernels.vectors import Array
from qmc_dask.likelihoods.base import Forecast
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.bayes.variational import Variational
from qmc_dask.solvers.checkpoints import Identity
from qmc_dask.solvers.loop import Loop
from qmc_dask.solvers.planning import Planner
from qmc_dask.solvers.preparation import Prepared, Treatment
from qmc_dask.solvers.problem import Problem

from .delivery import Destination
from .matrix import CompletedMatrix

# Trials take only some of the rows, if that leaves this many observations in all, and for each column.
ENOUGH, ENOUGH_IN_COLUMN = 200_000, 200
HELD_OUT, MOST_HELD_OUT = 0.15, 20_000
ENOUGH_HELD_OUT, MOST_FOLDS = 1000, 4  # Small data is split again, until the first or the second is reached.
ITERATIONS, TOL = 60, 1e-3
TIE = 0.01  # Of a typical entry's loss. A mean loss that is so near the least is as good.
SHARES = np.arange(0.05, 1, 0.1)  # The quantiles by which a forecast is scored.
MILD_WEIGHTS = 2.0  # The mean square of weights over their squared mean, up to which they are taken as they are.
CAPS = (1.0, 0.99, 0.9, 0.5)  # The quantiles of the weights that are tried as the largest.


class _Errors(NamedTuple):
    """Of each held-out entry."""

    ranked: Array  # The ranked probability score. Large entries matter most in it, yet no outlier can sway it.
    squared: Array

    @classmethod
    def of(cls, forecast: Forecast, observed: Array) -> _Errors:
        residuals = forecast.misses(observed).residuals
        values = forecast.mean() + residuals  # Of an interval, the nearest point.
        misses, shares = values - np.array([forecast.quantile(share) for share in SHARES]), SHARES[:, None]
        return cls(np.maximum(shares * misses, (shares - 1) * misses).mean(axis=0), residuals**2)


class _Fold(NamedTuple):
    train: Observations
    survey: Callable[[], Survey]  # Of that.
    held_out: Block


@dataclass
class Trials:
    data: Observations
    survey: Callable[[], Survey]
    rank: int
    seed: int
    limit: int | None
    max_iter: int | None  # Of the fit itself, which no trial exceeds.
    runner_for: Callable[[Callable[[], float]], Runner]  # Given the work in a round.
    runner: Runner  # For single passes.
    pulse: Callable[[str], None]

    def best(self, candidates: list[Treatment]) -> Treatment:
        """The first is taken unless the data gives cause for doubt."""
        caps = self._caps()
        candidates = [candidate._replace(largest_weight=caps[-1]) for candidate in candidates]
        chosen, errors = candidates[0], cache(self._errors)
        if len(candidates) > 1 and not self.survey().is_tame and self._folds:
            # A forecast may match the shape of the tails, and yet have a poor mean.
            sound = [x for x in candidates if not _is_clearly_worse(errors(x).squared, errors(chosen).squared)]
            chosen = _first_good({x: errors(x).ranked for x in sound})
        if len(caps) > 1 and self._folds:
            # Tails that seem heavy may only be the noise of entries with small weights.
            normal = [x for x in candidates if x.likelihood.has_constant_curvature]
            capped = [x._replace(largest_weight=cap) for x in (chosen, *normal) for cap in caps]
            chosen = _first_good({x: errors(x).squared for x in capped})
        return chosen

    def _errors(self, treatment: Treatment) -> _Errors:
        """A treatment under which the fit breaks down has lost."""
        found, labels = [], self.data.labels
        for train, survey, held_out in self._folds:
            errors = np.full((2, held_out.size), math.inf)
            with suppress(np.linalg.LinAlgError):
                matrix = self._fit(Prepared.of(train, treatment, survey, self.runner), treatment)
                for some, batch in matrix.entries(*labels.orient(held_out.rows, held_out.columns)).batches():
                    errors[:, some] = _Errors.of(batch.forecast(), held_out.observed[some])
            found.append(self._weights(held_out) * errors)
        return _Errors(*np.hstack(found))

    def _caps(self) -> list[float]:
        """The largest first. The survey's weights stand for all, but the mean shows if it has missed a vast one."""
        if not (mean := self.data.tally.mean_weight):
            return [math.inf]
        weights = self.survey().weights.astype(float)
        if max(np.mean(weights**2) / weights.mean() ** 2, mean / weights.mean()) <= MILD_WEIGHTS:
            return [math.inf]
        return list(np.unique(np.quantile(weights, CAPS, method="lower"))[::-1].tolist())

    def _weights(self, held_out: Block) -> Array:
        """No handful of entries may decide alone."""
        if held_out.given_weights is None:
            return np.ones(held_out.size)
        return np.minimum(held_out.weights, np.quantile(self.survey().weights, CAPS[1]))

    def _fit(self, prepared: Prepared, treatment: Treatment) -> CompletedMatrix:
        solver, likelihood = Variational(implicit=False), treatment.likelihood
        planner = Planner(solver, prepared.data, self.rank, self.limit)
        runner = self.runner_for(planner.work)
        problem = Problem(prepared.data, likelihood, self.rank, self.seed, TOL, runner, planner.plan(runner))
        iterations = min(ITERATIONS, self.max_iter or ITERATIONS)
        loop = Loop(
            solver,
            problem,
            planner,
            iterations,
            Identity({}, {}),
            prepared,
            assesses=False,
            callback=self._beat,
            show=False,
        )
        labels = self.data.labels
        deliver = Destination(None, recommends=False).deliver
        return loop.run(partial(deliver, labels, likelihood.levels(labels.levels), {})).matrix

    def _beat(self, line: dict[str, Any]) -> None:
        self.pulse("choosing how to treat the values")

    @cached_property
    def _folds(self) -> list[_Fold]:
        data = self.data
        folds: list[_Fold] = []
        size = min(len(data), max(ENOUGH, ENOUGH_IN_COLUMN * min(data.shape)))
        share, seed = min(HELD_OUT, MOST_HELD_OUT / size), derive(self.seed, 4)
        for fold in range(min(math.ceil(ENOUGH_HELD_OUT / (share * size)), MOST_FOLDS)):
            part = partial(_part, size / len(data), seed, fold * share, (fold + 1) * share)
            train = data.derive((partial(part, False, chunk) for chunk in data.chunks), self.runner)
            held_out = join(list(data.for_one_pass(self.runner).each(part, ((True, chunk) for chunk in data.chunks))))
            if len(train) and held_out.size:
                folds.append(_Fold(train, cache(partial(Survey.of, train, self.runner)), held_out))
        return folds


def _part(share_of_rows: float, seed: int, low: float, high: float, held_out: bool, chunk: Chunk) -> Block:
    """Of evenly spaced rows: the entries whose chances lie between `low` and `high`, or else the others."""
    block = load_chunk(chunk)
    is_taken = np.diff(np.floor(share_of_rows * np.arange(block.first, block.first + block.height + 1))) > 0
    block = block.take(np.flatnonzero(np.repeat(is_taken, block.counts)))
    chances = block.chances(seed)
    return block.take(np.flatnonzero(((low <= chances) & (chances < high)) == held_out))


def _first_good(losses: dict[Treatment, Array]) -> Treatment:
    each = list(losses.values())
    means = np.nan_to_num(np.mean(each, axis=1), nan=math.inf, posinf=math.inf)
    return list(losses)[np.argmax(means <= means.min() + TIE * np.median(each[means.argmin()]))]


def _is_clearly_worse(losses: Array, others: Array) -> bool:
    """By two standard errors."""
    with np.errstate(invalid="ignore"):
        excess = losses - others
        return bool(excess.mean() > 2 * excess.std() / math.sqrt(len(excess)))
