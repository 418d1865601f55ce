"""Arrays: tuples of columns, and dense and sparse matrices. A matrix's ids are positions."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pandas as pd

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded, as_column
from qmc_dask.data.triples import Triples
from qmc_dask.errors import MAX_DIMENSION, InputError
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pieces import PIECE, Piece, Source, piece_size
from qmc_dask.ingestion.values import check_lengths, code_values, long_triples

from . import frames

MOST_FIELDS = 8  # An array with more columns is never suspected of being a long table.
MATRIX = frozenset(["wide"])  # A matrix is wide whether or not that is said.


def columns(arrays: tuple[Any, ...], options: Options, tasks: int) -> Source:
    """``(rows, columns, values)``, perhaps with weights; or ``(rows, columns)``."""
    if not (2 if options.may_lack_values else 3) <= len(arrays) <= 4:
        raise InputError(f"A tuple of data is (rows, columns, values) with optional weights, not {len(arrays)} arrays.")
    given = tuple(as_column(array) for array in arrays[: 2 if options.pairs else 4])
    size = check_lengths(given)
    step = piece_size(size, tasks)
    pieces = [
        Piece(_parse_columns, ([a[k : k + step] for a in given], options, k), PIECE) for k in range(0, size, step)
    ]
    return Source("arrays", pieces, takes=frozenset(["decimal"]))


def sparse(matrix: Any, options: Options, tasks: int) -> Source:
    """Stored entries are observations, zeros too, with the values that the matrix itself gives them."""
    shape = checked_shape(matrix.shape)
    entries = _scipy_entries(matrix) if hasattr(matrix, "todia") else matrix.asformat("coo")
    source = columns((*entries.coords, entries.data), options, tasks)
    return source._replace(description="sparse matrix", shape=shape, takes=MATRIX)


def _scipy_entries(matrix: Any) -> Any:
    """BSR and DIA pad with zeros, which are no observations. Any format may hold an entry as several terms."""
    is_padded = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    if not is_padded and getattr(matrix, "has_canonical_format", False):
        return matrix.tocoo()
    terms = matrix.tocoo()
    entries = terms.tocsr()
    entries.sum_duplicates()
    if repeats := terms.nnz - entries.nnz:
        warnings.warn(
            f"{repeats:,} of the sparse matrix's entries repeat a place, and are added up as SciPy does. "
            "To keep the last of each, give (rows, columns, values).",
            stacklevel=2,
        )
    if is_padded:
        entries.eliminate_zeros()
    return entries.tocoo()


def array(given: np.ndarray, options: Options, tasks: int) -> Source:
    """A table if its columns are named or typed, and otherwise a matrix on one scale, unless it could be either."""
    is_long = not options.wide and options.particular & {"row", "column", "value", "lower"}
    if given.dtype.names or (given.ndim == 2 and (is_long or options.types is not None or options.scales)):
        options = options if is_long or given.dtype.names else replace(options, wide=True)
        return frames.frame(pd.DataFrame(given), options, tasks)
    if not options.wide and _could_be_long(given, options):
        named = "row=1, column=2" + ("" if options.pairs else ", value=3")
        raise InputError(
            f"An array of shape {given.shape} could list entries or be the matrix itself. If each line is an entry, "
            f"give {named} (--{named.replace(', ', ' --').replace('=', ' ')}); if it is the matrix, wide=True (--wide)."
        )
    is_flat = given.ndim == 2 and len(given) <= 4 and given.shape[1] > MOST_FIELDS
    if not options.wide and is_flat and _could_be_long(given.T, options):
        raise InputError(
            f"An array of shape {given.shape} could be (rows, columns, values) or the matrix itself. "
            "Give tuple(array) for the former, and wide=True (--wide) for the latter."
        )
    return dense(given, options)


def _could_be_long(given: np.ndarray, options: Options) -> bool:
    """Whether it is narrow, and its first two columns could be ids: whole numbers or text, and never blank."""
    if (
        given.ndim != 2
        or not (2 if options.pairs or options.clicks else 3) <= given.shape[1] <= MOST_FIELDS
        or not len(given)
    ):
        return False
    head = given[:10_000]
    if np.ma.is_masked(head[:, :2]) or (head.dtype.kind == "f" and (head[:, :2] % 1).any()):
        return False
    if head.dtype.kind in "iuf" and len(others := np.ma.masked_invalid(head[:, 2:]).compressed().astype(float)):
        if head[:, :2].min() < others.min() - 5 or head[:, :2].max() > others.max() + max(5, np.ptp(others)):
            return True  # They are not on the scale of the others.
        has_blanks = options.missing is not None or len(others) < head[:, 2:].size
        if has_blanks or 2 * np.count_nonzero(head) < head.size:
            return False  # They are, and there is something to complete.
    try:
        rows, cols = (ids.code_ids(np.asarray(head[:, k])) for k in (0, 1))
    except BadCell:
        return False
    pairs = set(zip(*(ids.to_array(side.distinct)[side.codes].tolist() for side in (rows, cols)), strict=True))
    return 2 * len(pairs) > len(head)


def dense(matrix: np.ndarray, options: Options) -> Source:
    """NaN and masked entries are missing."""
    shape = checked_shape(matrix.shape)
    if matrix.dtype.kind == "c":
        raise InputError("Complex values are not supported.")
    step = max(1, PIECE // max(1, shape[1]))
    slabs = [matrix[k : k + step] for k in range(0, shape[0], step)]
    if (
        options.missing is None
        and not (options.as_is or options.clicks)
        and matrix.dtype.kind in "biuf"
        and not np.ma.isMaskedArray(matrix)
    ):
        zeros = sum(slab.size - np.count_nonzero(slab) for slab in slabs)
        if 2 * zeros > matrix.size and not any(np.isnan(slab).any() for slab in slabs):
            raise InputError(
                "The matrix is mostly zeros and has no NaN, so a zero may mean unobserved. If it does, give "
                "missing=0 (--missing 0); if the zeros are observations, give missing=np.nan (--missing nan). "
                "For clicks, give clicks=True (--clicks)."
            )
    pieces = [Piece(_parse_slab, (slab, options, k * step), PIECE) for k, slab in enumerate(slabs)]
    return Source("dense matrix", pieces, shape, takes=MATRIX)


def checked_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2:
        raise InputError(f"A matrix has two dimensions, not {len(shape)}.")
    if max(shape) > MAX_DIMENSION:
        raise InputError(f"{shape[0]:,} × {shape[1]:,} is past the limit of {MAX_DIMENSION:,} rows or columns.")
    return int(shape[0]), int(shape[1])


def _parse_columns(arrays: list[Any], options: Options, start: int) -> Triples:
    rows, cols, values, weights = [*arrays, None, None][:4]
    try:
        return long_triples(rows, cols, values, weights, options)
    except BadCell as fault:
        raise BadCell(start + fault.position, f"{fault.reason}.") from None


def _parse_slab(slab: np.ndarray, options: Options, start: int) -> Triples:
    height, width = slab.shape
    cells = np.asarray(np.ma.getdata(slab)).reshape(-1)
    present = ~np.ma.getmaskarray(slab).reshape(-1) & (cells == cells)
    rows, cols = np.divmod(np.flatnonzero(present).astype(np.uint32), np.uint32(width))
    try:
        values = code_values(cells[present], options)
    except BadCell as fault:
        raise InputError(f"Entry ({start + rows[fault.position]}, {cols[fault.position]}): {fault.reason}.") from None
    sides = Coded(rows, np.arange(start, start + height)), Coded(cols, np.arange(width))
    return Triples(*sides, values, missing=slab.size - len(rows)).without_missing()
