"""A matrix of clicks, purchases or any other entries that have no value. Only its ids and counts mean anything."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side, SidePrior, with_unknown
from qmc_dask.ingestion.options import Options
from qmc_dask.kernels import links
from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array, aligned

from .matrix import CompletedMatrix


@dataclass(frozen=True, eq=False)
class Clicks(CompletedMatrix):
    has_values = False

    def check_has_values(self, wanted: str) -> None:
        raise InputError(f"{wanted} needs values, but this model was fitted to clicks. It can only recommend.")

    @cached_property
    def _reading(self) -> Options:
        return Options(clicks=True, as_is=True)


def blank_factors(row_counts: Array, column_counts: Array) -> Factors:
    """Zeros, so that clicks are stored and extended as any other model is."""
    rows, columns = (
        Side(
            aligned(len(x) + 1, 1, float),
            None,
            np.ones(len(x) + 1, np.float32),
            with_unknown(x),
            SidePrior(np.eye(1)),
        )
        for x in (row_counts, column_counts)
    )
    return Factors(rows, columns, Link(links.GAUSSIAN, np.empty(0), np.empty(0), centre=1.0))
