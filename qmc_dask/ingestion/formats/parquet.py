"""Parquet files, also as parts of a folder whose names hold some of the columns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow.parquet as pq

from qmc_dask.data.triples import Triples
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.files import File
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import TABLE, Options
from qmc_dask.ingestion.pieces import PIECE, Piece, Source
from qmc_dask.store.suffixes import PARQUET

from . import frames


class Reading(NamedTuple):
    """What each task needs to know of a file."""

    file: File
    implied: frames.Implied
    used: dict[int, str]
    layout: Layout
    options: Options


def recognises(candidate: Candidate) -> bool:
    return candidate.file.suffix in PARQUET


def source(candidate: Candidate) -> Source:
    file, options = candidate.file, candidate.options
    with reader(file) as opened:
        head, metadata = next(opened.iter_batches(100), None), opened.metadata
    if head is None:
        return Source("empty", [], takes=TABLE)
    implied = frames.implied_columns(head.schema, metadata.num_rows, file.partition)
    head = frames.extended(head, implied)
    layout = frames.arrow_layout(head, implied, options)
    reading = Reading(file, implied, {k: head.field(k).name for k in layout.used}, layout, options)
    sizes = [metadata.row_group(k).num_rows for k in range(metadata.num_row_groups)]
    return Source(f"Parquet, {layout.describe()}", _pieces(reading, sizes), layout=layout, takes=TABLE)


@contextmanager
def reader(file: File) -> Iterator[Any]:
    with file.open() as stream:
        yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def _pieces(reading: Reading, sizes: list[int]) -> Iterator[Piece]:
    """Tasks read their own runs of row groups. A run that is too large for one is cut here, and travels in parts."""
    start, across = 0, max(1, len(reading.layout.items))
    before = np.cumsum([0, *sizes]) * across
    for _, run in groupby(range(len(sizes)), lambda group: 2 * before[group] // PIECE):
        groups = list(run)
        size = sum(sizes[group] for group in groups)
        parts: Iterable[Any] = [groups] if size * across <= 2 * PIECE else _batches(reading, groups, PIECE // across)
        for part in parts:
            height = size if part is groups else part.num_rows
            yield Piece(_parse, (reading, part, start), height * across)
            start += height


def _batches(reading: Reading, groups: list[int], height: int) -> Iterator[Any]:
    with reader(reading.file) as opened:
        yield from opened.iter_batches(max(1, height), groups, list(reading.used.values()), use_threads=False)


def _parse(reading: Reading, part: Any, start: int) -> Triples:
    if isinstance(part, list):
        with reader(reading.file) as opened:
            part = opened.read_row_groups(part, list(reading.used.values()), use_threads=False)
    table = frames.extended(part, reading.implied, start)
    fields = {k: table[name] for k, name in reading.used.items()}
    return frames.parse(fields, reading.layout, reading.options, reading.file.name, start)
