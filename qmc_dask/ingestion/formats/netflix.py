"""The Netflix Prize layouts, in which a line such as ``17:`` names the film that the lines below it rate."""

import io
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from qmc_dask.data.cells import BadCell, to_numpy
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import text
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.layout.dialects import Dialect
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.pieces import Piece, Source
from qmc_dask.ingestion.text import Span
from qmc_dask.ingestion.values import long_triples

from .delimited import located, split_fields


def recognises(candidate: Candidate) -> bool:
    return bool(re.match(rb"[0-9]+:\r?\n", candidate.head.lstrip() + b"\n"))


def source(candidate: Candidate) -> Source:
    content, head, options = candidate.text, candidate.head, candidate.options
    entries = [line for line in islice(io.BytesIO(head), 100) if line.strip() and not line.strip().endswith(b":")]
    dialect = Dialect(",", entries[0].count(b",") + 1 if entries else 3)
    if not options.pairs and entries and not re.match(rb"[^,]*,-?[^,-]*(,|\s*$)", entries[0]):
        raise InputError("It lists users and films but no ratings, so it can serve only as pairs to predict.")

    def pieces() -> Iterator[Piece]:
        film = b""  # The line that names the last film so far, with which the next piece starts.
        for span, data in content.spans(text.PIECE_BYTES):
            carried = span._replace(prefix=film, line=span.line - 1) if film else span
            yield Piece(_parse, (carried, dialect, options), span.length // 16, joins=True)
            if (colon := data.rfind(b":")) >= 0:
                film = data[data.rfind(b"\n", 0, colon) + 1 : colon] + b":\n"

    return Source("Netflix Prize layout, row = user, column = film", pieces(), takes=frozenset(["encoding"]))


def _parse(span: Span, dialect: Dialect, options: Options) -> Triples:
    data = re.sub(rb":(?=\r?\n|$)", b":" + b"," * (dialect.width - 1), span.read())
    used = [0] if options.pairs else [0, 1, 2][: max(2, dialect.width)]  # User, rating and date.
    fields, kept, _ = split_fields(span, data, dialect, used, (1, 2))
    is_film = pc.ends_with(fields[0], ":")
    films, entries = np.flatnonzero(to_numpy(is_film)), np.flatnonzero(~to_numpy(is_film))
    users, values, dates = (fields[k].filter(pc.invert(is_film)) if k in fields else None for k in range(3))
    names = [name[:-1].strip() for name in fields[0].filter(is_film).to_pylist()]
    if odd := [k for k, name in enumerate(names) if not re.fullmatch("[0-9]{1,18}", name)]:
        raise located(span, data, dialect, int(kept[films[odd[0]]]), "a film's id must be a whole number")
    columns = np.repeat(np.array(names, np.int64), np.diff(films, append=len(is_film)) - 1)
    try:
        return long_triples(users, columns, values, None, options, dates)
    except BadCell as fault:
        raise located(span, data, dialect, int(kept[entries[fault.position]]), fault.reason) from None
