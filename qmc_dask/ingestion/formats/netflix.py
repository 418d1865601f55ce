"""The Netflix Prize layouts, in which a line such as ``17:`` names the film that the lines below it rate."""

import io
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.ingestion import text
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.text import Span, Text
from qmc_dask.ingestion.values import Piece, Source, Triples, long_triples

from .delimited import Format, located, split_fields


def is_netflix(head: bytes) -> bool:
    return bool(re.match(rb"[0-9]+:\r?\n", head.lstrip() + b"\n"))


def source(content: Text, head: bytes, options: Options) -> Source:
    entries = [line for line in islice(io.BytesIO(head), 100) if line.strip() and not line.strip().endswith(b":")]
    form = Format(",", entries[0].count(b",") + 1 if entries else 3)
    if not options.pairs and entries and not re.match(rb"[^,]*,-?[^,-]*(,|\s*$)", entries[0]):
        raise InputError("It lists users and films but no ratings, so it can serve only as pairs to predict.")

    def pieces() -> Iterator[Piece]:
        film = b""  # The line that names the last film so far, with which the next piece starts.
        for span, data in content.spans(text.PIECE_BYTES):
            carried = span._replace(prefix=film, line=span.line - bool(film))
            yield Piece(_parse, (carried, form, options), span.length // 16)
            if (colon := data.rfind(b":")) >= 0:
                film = data[data.rfind(b"\n", 0, colon) + 1 : colon] + b":\n"

    return Source("Netflix Prize layout, row = user, column = film", pieces(), takes=frozenset(["encoding"]))


def _parse(span: Span, form: Format, options: Options) -> Triples:
    data = re.sub(rb":(?=\r?\n|$)", b":" + b"," * (form.width - 1), span.read())
    fields, kept, _ = split_fields(span, data, form, [0] if options.pairs else [0, 1], (1,))
    is_film = pc.ends_with(fields[0], ":")
    films, entries = np.flatnonzero(ids.to_numpy(is_film)), np.flatnonzero(~ids.to_numpy(is_film))
    users, *values = (column.filter(pc.invert(is_film)) for column in fields.values())
    names = [name[:-1].strip() for name in fields[0].filter(is_film).to_pylist()]
    if odd := [k for k, name in enumerate(names) if not re.fullmatch("[0-9]{1,18}", name)]:
        raise located(span, data, form, int(kept[films[odd[0]]]), "a film's id must be a whole number")
    columns = np.repeat(np.array(names, np.int64), np.diff(films, append=len(is_film)) - 1)
    try:
        return long_triples(users, columns, values[0] if values else None, None, options)
    except ids.BadCell as fault:
        raise located(span, data, form, int(kept[entries[fault.position]]), fault.reason) from None
