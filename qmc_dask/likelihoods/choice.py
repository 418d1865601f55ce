"""Likelihoods by name, and the automatic choice."""

import math
from typing import Any

from qmc_dask.data.labels import Labels
from qmc_dask.data.recoding import Recoding
from qmc_dask.errors import InputError
from qmc_dask.kernels.links import Link

from .base import Likelihood
from .binned import Binned
from .copula import Copula
from .gaussian import Gaussian
from .interval import Interval
from .ordinal import Logit, Probit
from .student import Student

LIKELIHOODS: dict[str, type[Likelihood]] = {
    family.name: family for family in (Probit, Logit, Gaussian, Student, Binned, Interval)
}


def named(name: Any, **fixed: Any) -> Likelihood:
    """The likelihood of this name, with these parameters held fixed."""
    if (family := LIKELIHOODS.get(str(name).lower())) is None:
        raise InputError(f"The likelihood must be one of {', '.join(LIKELIHOODS)}, not {name!r}.")
    if foreign := sorted(fixed.keys() - family().given.keys()):
        raise InputError(f"The {family.name} likelihood has no {foreign[0]}.")
    return family(**fixed)


def candidates(likelihood: Any, labels: Labels, prefers_levels: bool, is_bayesian: bool) -> list[Likelihood]:
    """The likelihood that the user gave or named, or else those that may suit data with these labels, safest first."""
    levels = labels.levels
    if likelihood is not None:
        return [_for_intervals_or_not(likelihood if isinstance(likelihood, Likelihood) else named(likelihood), labels)]
    if labels.are_intervals:
        return [Interval()]
    if levels.are_words or (levels.are_few and prefers_levels):
        return [Probit()]
    return [Student(), Gaussian(), Student(relative=True), Binned()] if is_bayesian else [Gaussian()]


def _for_intervals_or_not(likelihood: Likelihood, labels: Labels) -> Likelihood:
    if labels.are_intervals and type(likelihood) is Gaussian:
        return Interval(likelihood.sigma)
    if labels.are_intervals and not isinstance(likelihood, Interval):
        raise InputError(f"Intervals take the interval likelihood, which has normal noise, and not {likelihood.name}.")
    if isinstance(likelihood, Interval) and not labels.are_intervals:
        raise InputError("The interval likelihood needs data that was read with --lower and --upper.")
    return likelihood


def family_of(link: Link, recoding: Recoding) -> type[Likelihood]:
    """The plainest that describes a fitted model."""
    if recoding.margins:
        return Copula
    if recoding.bins:
        return Binned
    if link.freedom < math.inf or recoding.is_relative:
        return Student
    return next(family for family in LIKELIHOODS.values() if family.kind == link.kind)
