"""Matrix Market files. They count from 1, and our positions from 0, as in SciPy."""

import io
from functools import partial

import numpy as np
lazy from scipy.io import mmread

from qmc_dask.data.cells import Coded, matches
from qmc_dask.data.triples import Triples, join
from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.layout.dialects import Dialect
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pieces import Source
from qmc_dask.ingestion.text import Text
from qmc_dask.ingestion.values import code_values

from . import matrices
from .delimited import Table

TAKES = matrices.MATRIX | {"encoding"}


def recognises(candidate: Candidate) -> bool:
    return candidate.head.lstrip()[:14].lower() == b"%%matrixmarket"


def source(candidate: Candidate) -> Source:
    options, lines = candidate.options, candidate.head.decode(errors="replace").lower().splitlines()
    banner = next(line for line in lines if line.strip()).split()
    skip = next((k + 1 for k, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("%")), 0)
    sizes = lines[skip - 1].split()
    if len(banner) != 5 or len(sizes) != (3 if banner[2] == "coordinate" else 2) or not all(map(str.isdecimal, sizes)):
        raise InputError("Its Matrix Market banner or its line of sizes is malformed.")
    _, _, arrangement, field, symmetry = banner
    shape = matrices.checked_shape((int(sizes[0]), int(sizes[1])))
    if field == "complex" or (field == "pattern" and not options.may_lack_values):
        raise InputError(f"A {field} matrix has no real values to complete.")
    if arrangement == "array":
        return _array(candidate.text, shape, options)._replace(takes=TAKES)
    value = None if options.pairs or field == "pattern" else 2
    layout = Layout(["row", "column", "value"], has_header=False, row=0, column=1, value=value)
    table = Table(candidate.text, Dialect(" ", 2 if field == "pattern" else 3), layout, skip)
    pieces = table.source(options, candidate.tasks, amend=partial(_as_matrix, shape, symmetry, options)).pieces
    return Source(f"Matrix Market, {symmetry}, positions from 0", pieces, shape, expected=int(sizes[2]), takes=TAKES)


def _array(text: Text, shape: tuple[int, int], options: Options) -> Source:
    content = b"".join(data for _, data in text.spans(2**24))
    if shape[0] * (shape[1] - 1) > len(content):
        raise InputError(f"Its header claims {shape[0]:,} × {shape[1]:,} entries, more than the file can hold.")
    try:
        return matrices.dense(mmread(io.BytesIO(content)), options)
    except ValueError as error:
        raise InputError(str(error)) from error


def _as_matrix(shape: tuple[int, int], symmetry: str, options: Options, triples: Triples) -> Triples:
    """Indices as positions, and the entries that a symmetry implies."""
    height, width = shape
    given = triples._replace(rows=_from_zero(triples.rows, height), columns=_from_zero(triples.columns, width))
    if symmetry == "general":
        return given
    is_off_diagonal = given.rows.decoded() != given.columns.decoded()
    values = given.values.decoded()
    if symmetry == "skew-symmetric":
        values = np.where(is_off_diagonal, -values, values)
    image = Triples(given.columns, given.rows, code_values(values, Options(levels=options.levels)))
    image = image.where(is_off_diagonal)
    return join([given, image._replace(mirrored=image.size)])


def _from_zero(indices: Coded, size: int) -> Coded:
    if isinstance(indices.distinct, np.ndarray):
        faulty = (indices.distinct < 1) | (indices.distinct > size)
    else:
        faulty = ~matches(indices.distinct, "^[1-9][0-9]{0,17}$")
    indices.refuse(faulty, f"the index {{}} is not a whole number from 1 to {size}")
    return Coded(indices.codes, indices.distinct - 1)
