"""Arrays: tuples of columns, dense and sparse matrices, and their files. A matrix's ids are positions."""

import io
import zipfile
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import ids
from ..errors import MAX_DIMENSION, InputError
from ..ids import BadCell, Coded, as_column
from .delimited import Format, Table
from .files import File
from .layout import Layout
from .options import Options
from .text import Text
from .triples import (
    PIECE,
    Piece,
    Source,
    Triples,
    check_lengths,
    code_values,
    join,
    long_triples,
    share,
    without_missing,
)


def columns(arrays: tuple[Any, ...], options: Options, tasks: int) -> Source:
    """``(rows, columns, values)``, perhaps with weights."""
    if not (2 if options.pairs else 3) <= len(arrays) <= 4:
        raise InputError(f"A tuple of data is (rows, columns, values) with optional weights, not {len(arrays)} arrays.")
    given = tuple(as_column(array) for array in arrays[: 2 if options.pairs else 4])
    size = check_lengths(given)
    step = share(size, tasks)
    pieces = [
        Piece(_parse_columns, ([a[k : k + step] for a in given], options, k), PIECE) for k in range(0, size, step)
    ]
    return Source("arrays", pieces)


def sparse(matrix: Any, options: Options, tasks: int) -> Source:
    """Stored entries are observations, zeros too."""
    shape = _checked(matrix.shape)
    if hasattr(matrix, "tocoo"):
        matrix = matrix.tocoo()
    elif hasattr(matrix, "asformat"):
        matrix = matrix.asformat("coo")
    rows, cols = matrix.coords
    return columns((rows, cols, matrix.data), options, tasks)._replace(description="sparse matrix", shape=shape)


def dense(matrix: np.ndarray, options: Options) -> Source:
    """NaN and masked entries are missing."""
    shape = _checked(matrix.shape)
    if matrix.dtype.kind == "c":
        raise InputError("Complex values are not supported.")
    step = max(1, PIECE // max(1, shape[1]))
    slabs = [matrix[k : k + step] for k in range(0, shape[0], step)]
    if (
        options.missing is None
        and not options.as_is
        and matrix.dtype.kind in "biuf"
        and not np.ma.isMaskedArray(matrix)
    ):
        zeros = sum(slab.size - np.count_nonzero(slab) for slab in slabs)
        if 2 * zeros > matrix.size and not any(np.isnan(slab).any() for slab in slabs):
            raise InputError(
                "The matrix is mostly zeros and has no NaN, so a zero may mean unobserved. If it does, give "
                "missing=0 (--missing 0); if the zeros are observations, give missing=np.nan (--missing nan)."
            )
    pieces = [Piece(_parse_slab, (slab, options, k * step), PIECE) for k, slab in enumerate(slabs)]
    return Source("dense matrix", pieces, shape)


def numpy_file(file: File, options: Options, tasks: int) -> Source:
    """A dense .npy; or an .npz with SciPy's or pydata's sparse arrays, or with one dense matrix."""
    try:
        if file.suffix == ".npy" and file.seekable and "file" in file.system.protocol:
            return dense(np.load(file.path, mmap_mode="r"), options)
        with file.open() as stream:
            content = io.BytesIO(stream.read())
        loaded = np.load(content)
        if isinstance(loaded, np.ndarray) or len(loaded.files) == 1:
            return dense(loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]], options)
        if "shape" not in loaded:
            raise InputError(f"It holds the arrays {', '.join(loaded.files)}, and not one matrix.")
        _checked(tuple(loaded["shape"]))
        library = __import__("scipy.sparse" if "format" in loaded else "sparse", fromlist=["load_npz"])
        content.seek(0)
        return sparse(library.load_npz(content), options, tasks)
    except InputError:
        raise
    except (ValueError, EOFError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
        raise InputError(f"It cannot be read as a NumPy file: {error}") from error


def is_matrix_market(head: bytes) -> bool:
    return head.lstrip()[:14].lower() == b"%%matrixmarket"


def matrix_market(text: Text, head: bytes, options: Options, tasks: int) -> Source:
    """The file counts from 1, and positions from 0, as in SciPy."""
    lines = head.decode(errors="replace").lower().splitlines()
    banner = next(line for line in lines if line.strip()).split()
    skip = next((k + 1 for k, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("%")), 0)
    sizes = lines[skip - 1].split()
    if len(banner) != 5 or len(sizes) != (3 if banner[2] == "coordinate" else 2) or not all(map(str.isdecimal, sizes)):
        raise InputError("Its Matrix Market banner or its line of sizes is malformed.")
    shape, (_, _, arrangement, field, symmetry) = _checked((int(sizes[0]), int(sizes[1]))), banner
    if field == "complex" or (field == "pattern" and not options.pairs):
        raise InputError(f"A {field} matrix has no real values to complete.")
    if arrangement == "array":
        return _matrix_market_array(text, shape, options)
    layout = Layout(["row", "column", "value"], False, 0, 1, None if options.pairs else 2)
    mirror = {"general": 0, "skew-symmetric": -1}.get(symmetry, 1)
    table = Table(text, Format(" ", 2 if field == "pattern" else 3), layout, skip)
    pieces = table.source(options, tasks, partial(_from_one, shape, mirror, options)).pieces
    return Source(f"Matrix Market, {symmetry}, positions from 0", pieces, shape, expected=int(sizes[2]))


def _matrix_market_array(text: Text, shape: tuple[int, int], options: Options) -> Source:
    from scipy.io import mmread

    content = b"".join(data for _, data in text.spans(2**24))
    if shape[0] * (shape[1] - 1) > len(content):
        raise InputError(f"Its header claims {shape[0]:,} × {shape[1]:,} entries, more than the file can hold.")
    try:
        return dense(mmread(io.BytesIO(content)), options)
    except ValueError as error:
        raise InputError(str(error)) from error


def _checked(shape: tuple[int, ...]) -> tuple[int, int]:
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
        values = code_values(cells[present], replace(options, pairs=False))
    except BadCell as fault:
        raise InputError(f"Entry ({start + rows[fault.position]}, {cols[fault.position]}): {fault.reason}.") from None
    sides = Coded(rows, np.arange(start, start + height)), Coded(cols, np.arange(width))
    return without_missing(Triples(*sides, values, missing=slab.size - len(rows)))


def _from_one(shape: tuple[int, int], mirror: int, options: Options, triples: Triples) -> Triples:
    """Indices as positions, and the entries that a symmetry implies."""
    for side, size in zip(triples[:2], shape, strict=True):
        if isinstance(side.distinct, np.ndarray):
            faulty = (side.distinct < 1) | (side.distinct > size)
        else:
            faulty = ~ids.matches(side.distinct, "^[1-9][0-9]{0,17}$")
        side.refuse(faulty, f"the index {{}} is not a whole number from 1 to {size}")
    rows, cols = (Coded(side.codes, side.distinct - 1) for side in triples[:2])
    given = triples._replace(rows=rows, columns=cols)
    if not mirror:
        return given
    off = rows.distinct[rows.codes] != cols.distinct[cols.codes]
    values = triples.values.distinct[triples.values.codes]
    image = cols, rows, code_values(np.where(off, mirror * values, values), Options(levels=options.levels))
    parts = [Coded(side.codes[off], side.distinct) for side in image]
    return join([given, Triples(parts[0], parts[1], parts[2], mirrored=int(off.sum()))])
