"""Likelihoods by name, and the automatic choice."""

from typing import Any

from qmc_dask.data.levels import Levels
from qmc_dask.errors import InputError
from qmc_dask.kernels.links import Link

from .base import Likelihood
from .gaussian import Gaussian
from .ordinal import Logit, Probit

LIKELIHOODS: dict[str, type[Likelihood]] = {family.name: family for family in (Probit, Logit, Gaussian)}


def named(name: Any, **fixed: Any) -> Likelihood:
    """The likelihood of this name, with these parameters held fixed."""
    if (family := LIKELIHOODS.get(str(name).lower())) is None:
        raise InputError(f"The likelihood must be one of {', '.join(LIKELIHOODS)}, not {name!r}.")
    if foreign := sorted(fixed.keys() - family().given.keys()):
        raise InputError(f"The {family.name} likelihood has no {foreign[0]}.")
    return family(**fixed)


def choose(likelihood: Any, levels: Levels, prefers_levels: bool = True) -> Likelihood:
    """The likelihood that the user gave or named, or else the one that suits data with these levels."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if likelihood is not None:
        return named(likelihood)
    return Probit() if levels.are_words or (levels.are_few and prefers_levels) else Gaussian()


def family_of(link: Link) -> type[Likelihood]:
    return next(family for family in LIKELIHOODS.values() if family.kind == link.kind)
