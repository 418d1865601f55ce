"""Likelihoods by name, and the automatic choice."""

import math
from typing import Any

from qmc_dask.data.levels import Levels
from qmc_dask.data.recoding import Recoding
from qmc_dask.errors import InputError
from qmc_dask.kernels.links import Link

from .base import Likelihood
from .binned import Binned
from .gaussian import Gaussian
from .ordinal import Logit, Probit
from .student import Student

LIKELIHOODS: dict[str, type[Likelihood]] = {
    family.name: family for family in (Probit, Logit, Gaussian, Student, Binned)
}


def named(name: Any, **fixed: Any) -> Likelihood:
    """The likelihood of this name, with these parameters held fixed."""
    if (family := LIKELIHOODS.get(str(name).lower())) is None:
        raise InputError(f"The likelihood must be one of {', '.join(LIKELIHOODS)}, not {name!r}.")
    if foreign := sorted(fixed.keys() - family().given.keys()):
        raise InputError(f"The {family.name} likelihood has no {foreign[0]}.")
    return family(**fixed)


def candidates(likelihood: Any, levels: Levels, prefers_levels: bool, is_bayesian: bool) -> list[Likelihood]:
    """The likelihood that the user gave or named, or else those that may suit data with these levels, safest first."""
    if likelihood is not None:
        return [likelihood if isinstance(likelihood, Likelihood) else named(likelihood)]
    if levels.are_words or (levels.are_few and prefers_levels):
        return [Probit()]
    return [Student(), Gaussian(), Student(relative=True), Binned()] if is_bayesian else [Gaussian()]


def family_of(link: Link, recoding: Recoding) -> type[Likelihood]:
    """The plainest that describes a fitted model."""
    if recoding.bins:
        return Binned
    if link.freedom < math.inf or recoding.is_relative:
        return Student
    return next(family for family in LIKELIHOODS.values() if family.kind == link.kind)
