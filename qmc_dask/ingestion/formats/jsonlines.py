"""JSON Lines: one object to a line, whose keys name the columns."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.json as arrow

from qmc_dask.data.cells import BadCell
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion import text
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.layout.names import role_of
from qmc_dask.ingestion.layout.roles import choose
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import TABLE, Options
from qmc_dask.ingestion.pieces import PIECE, Piece, Source, piece_size
from qmc_dask.ingestion.text import Span, Text

SAMPLE = 1000  # Records in which the keys of a long table are sought.
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def recognises(candidate: Candidate) -> bool:
    """Whether one of the first lines opens an object. Any above it are then faults, which get their own message."""
    return bool(re.match(rb"""([^"\n]*\n){0,3}\s*(\[\s*)?\{\s*["']|\[.*\]\r?\n\[.*\]\r?\n""", candidate.head))


def source(candidate: Candidate) -> Source:
    content, head, options = candidate.text, candidate.head, candidate.options
    is_by_column = len(head.strip().splitlines()) == 1 and re.match(rb'\s*\{"[^"]*": ?[{[]', head)
    if is_by_column or re.match(rb"\s*(\[\s*\{|\{\s*\n)", head):
        raise InputError("It is one JSON document, and not JSON Lines. Save it with one object to a line.")
    records = _all_records(content)
    sample = list(islice(records, SAMPLE))
    names = dict.fromkeys(key for record in sample for key in record)
    if options.wide:  # An item that nobody has answered so far may have no key yet.
        names |= dict.fromkeys(key for record in records for key in record)
    lines = sample[:100] if options.wide else sample
    grid = [["" if record.get(name) is None else str(record[name]) for name in names] for record in lines]
    layout = choose(list(names), grid, len(names), options)
    schema = pa.schema((layout.names[k], _usual_type(sample, layout, k)) for k in layout.used)
    step = piece_size(content.file.unpacked_size, candidate.tasks, text.PIECE_BYTES, 2**20)
    pieces = (
        Piece(_parse, (span, schema, layout, options), span.length * PIECE // step)
        for span, _ in content.spans(step, quoted=False)
    )
    return Source(f"JSON Lines, {layout.describe()}", pieces, layout=layout, takes=TABLE | {"encoding"})


def _all_records(content: Text) -> Iterator[dict[str, Any]]:
    for span, data in content.spans(text.HEAD_BYTES, quoted=False):
        yield from (record for _, record in _records(span, data))


def _records(span: Span, data: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line, counted from 1. This is the slow way, for heads, faults and keys of mixed type."""
    for line, content in enumerate(data.splitlines(), 1):
        if content.strip():
            try:
                record = json.loads(content)
            except (ValueError, RecursionError) as error:
                raise span.fault(data, line, f"this is not JSON ({getattr(error, 'msg', error)})") from None
            if not isinstance(record, dict):
                raise span.fault(data, line, "this is not a JSON object")
            yield line, record


def _usual_type(sample: list[dict[str, Any]], layout: Layout, column: int) -> Any:
    """Arrow is told each type, since it would read an id such as 2020-01-01 as a time, and a huge one as a float."""
    found = (type(record.get(layout.names[column])) for record in sample)
    kind = next((kind for kind in found if kind in _ARROW_TYPES), str)
    is_id = column in (layout.row, layout.column)
    return _ARROW_TYPES[(int if is_id else float) if kind in (int, float) else kind]


def _parse(span: Span, schema: Any, layout: Layout, options: Options) -> Triples:
    data = span.read()
    if (table := _by_arrow(data, schema)) is None:
        table = _as_text(span, data, schema.names)
    try:
        if layout.value is not None:
            _check_absent_values(data, table[layout.names[layout.value]], layout)
        return layout.triples(lambda k: table[layout.names[k]], options)
    except BadCell as fault:
        line, _ = next(islice(_records(span, data), fault.position, None))
        raise span.fault(data, line, fault.reason) from None


def _check_absent_values(data: bytes, values: Any, layout: Layout) -> None:
    """A record without its value is a missing one, unless it has a new key that seems to stand in its place."""
    if not values.null_count:
        return
    lines, absent = [line for line in data.splitlines() if line.strip()], np.flatnonzero(values.is_null())
    for position in absent[:: len(absent) // 100 + 1].tolist():
        with suppress(LookupError, json.JSONDecodeError):  # Arrow also takes objects that share or span lines.
            for key in json.loads(lines[position]) or ():
                if key not in layout.names and role_of(key) == "value":
                    raise BadCell(
                        position, f"its value seems to be under {key!r}, and not under the key of those above"
                    )


def _by_arrow(data: bytes, schema: Any) -> Any:
    """A table; or None at a fault, or at a key whose type changes, as a value's does from 4 to "NA"."""
    if not re.match(rb"\s*\{", data):  # Arrow 18 crashes if the first line is null.
        return None
    try:
        table = arrow.read_json(
            pa.BufferReader(data),
            arrow.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return table


def _as_text(span: Span, data: bytes, names: list[str]) -> Any:
    columns: dict[str, list[str | None]] = {name: [] for name in names}
    for line, record in _records(span, data):
        for name, cells in columns.items():
            cell = record.get(name)
            if isinstance(cell, list | dict):
                raise span.fault(data, line, f"{name!r} holds neither a number nor text")
            if isinstance(cell, str) and re.search("[\ud800-\udfff]", cell):
                raise span.fault(data, line, f"{name!r} holds half of a character")
            cells.append(None if cell is None else str(int(cell) if isinstance(cell, bool) else cell))
    return pa.table({name: pa.array(cells, pa.string()) for name, cells in columns.items()})
