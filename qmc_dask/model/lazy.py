"""The whole completed matrix, as a lazy Dask array."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.errors import InputError
from qmc_dask.factors import Factors, Side
from qmc_dask.kernels.vectors import Array

from .axes import Axis
from .matrix import CompletedMatrix, Entries

TILE_BYTES = 2**24


def lazy_matrix(matrix: CompletedMatrix, kind: str, chunks: Any) -> Any:
    if kind not in ("predict", "latent"):
        raise InputError(f"kind must be 'predict' or 'latent', not {kind!r}.")
    matrix.check_shares_a_scale("to_dask")
    heights, widths = da.core.normalize_chunks(
        chunks, (len(matrix.rows), len(matrix.columns)), limit=TILE_BYTES, dtype=float
    )
    compute = Entries.latent if kind == "latent" else Entries.predictions
    tile = partial(_tile, compute, matrix.base.converted(lambda _: None), matrix.levels)
    rows, columns = _sides(matrix.rows, heights), _sides(matrix.columns, widths)
    meta = np.empty((0, 0), object if kind == "predict" and matrix.levels.are_words else float)
    return da.blockwise(tile, "ij", rows, "i", columns, "j", adjust_chunks={"i": heights, "j": widths}, meta=meta)


def _sides(axis: Axis, sizes: tuple[int, ...]) -> Any:
    """A Dask array with one side per chunk, so that a task is sent, or reads, only the factors that it needs."""
    held, ends = np.empty(len(sizes), object), np.cumsum(sizes)
    for k, size in enumerate(sizes):
        pick = partial(_pick, axis, ends[k] - size, ends[k])
        held[k] = pick if axis.root.side.is_lazy else pick()
    return da.from_array(held, chunks=1, name=False)


def _pick(axis: Axis, start: int, stop: int) -> Side:
    side = axis.pick(np.arange(start, stop))
    return side._replace(prior=side.prior._replace(mean=None))


def _read(side: Side | Callable[[], Side]) -> Side:
    return side() if callable(side) else side


def _tile(compute: Callable[[Entries], Array], rest: Factors, levels: Levels, rows: Array, columns: Array) -> Array:
    factors = rest._replace(rows=_read(rows[0]), columns=_read(columns[0]))
    shape = len(factors.rows.means) - 1, len(factors.columns.means) - 1
    return compute(Entries(factors, levels, *np.indices(shape).reshape(2, -1))).reshape(shape)
