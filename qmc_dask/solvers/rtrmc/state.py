"""RTRMC's state, and how a checkpoint holds it. The scores are rows @ basisᵀ + offset."""

from typing import NamedTuple

import numpy as np

from qmc_dask.kernels.links import Link
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.solvers.fields import Added, InBlocks, Record, Under, Value
from qmc_dask.solvers.schema import LINK


class State(NamedTuple):
    rows: Blocks[Array]  # W
    basis: Array  # V, orthonormal
    offset: float
    link: Link
    most_rank: int  # To which the basis may still grow.
    penalty: float = 0.0  # λ²
    radius: float = np.inf  # Of the trust region. Infinity stands for the largest allowed.
    loss: float = 0.0  # The cost without the penalty.
    freedom: float = 0.0  # The effective number of parameters.
    offset_is_checked: bool = False
    penalty_floor: float | None = None  # Once cross-validation has found it.

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])


SCHEMA = Record(
    State,
    rows=InBlocks(Value("rows")),
    basis="basis",
    offset="offset",
    link=Under("link", LINK),
    most_rank="ceiling",
    penalty="penalty",
    radius="radius",
    loss="loss",
    freedom="freedom",
    offset_is_checked="recentred",
    penalty_floor=Added(Value("penalty_floor")),
)
