"""Results as CSV or Parquet, streamed, in files that appear only when they are whole."""

import csv
import io
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from fsspec.compression import compr
from fsspec.utils import infer_compression

from . import ids, locations
from .errors import StorageError
from .locations import Location
from .readers.files import PARQUET
from .runners import Runner


def check_file(path: Location | None, force: bool, inputs: Iterable[Any] = ()) -> None:
    """Refuse a folder, an input, or without `force` any existing file."""
    if path is None:
        return
    url = locations.locate(path)
    system, inner = locations.filesystem(url)
    if any(
        os.path.realpath(locations.locate(given)) == os.path.realpath(url)
        for given in inputs
        if isinstance(given, str | os.PathLike)
    ):
        raise StorageError(f"{locations.redact(url)} is also an input, so it will not be replaced.")
    if system.isdir(inner):
        raise StorageError(f"{locations.redact(url)} is a folder, so it will not be replaced.")
    if system.exists(inner) and not force:
        raise StorageError(f"{locations.redact(url)} exists. To replace it, give --force (force=True in Python).")


@contextmanager
def open_file(path: Location | None) -> Iterator[Any]:
    """A binary stream to a path, compressed if its name says so, or else to standard output."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    system, inner = locations.filesystem(locations.locate(path))
    draft = f"{inner}.{uuid.uuid4().hex}.partial"
    system.makedirs(os.path.dirname(inner), exist_ok=True)
    try:
        with system.open(draft, "wb") as raw, compr[infer_compression(inner)](raw, mode="wb") as stream:
            yield stream
        system.mv(draft, inner)
    finally:
        with suppress(FileNotFoundError):
            system.rm_file(draft)


def write_batches(batches: Iterable[dict[str, Any]], path: Location | None) -> None:
    """Write columns of equal length, as Parquet if the path says so and otherwise as CSV."""
    tables = (pa.table({name: _column(column) for name, column in batch.items()}) for batch in batches)
    first = next(tables)
    with open_file(path) as stream:
        if str(path).lower().endswith(PARQUET):
            import pyarrow.parquet as pq

            with pq.ParquetWriter(stream, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema))
            return
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(guarded(pa.array(first.column_names)).to_pylist())
        stream.write(header.getvalue().encode())
        for text in Runner().each(_as_csv, ((table,) for table in chain([first], tables))):
            stream.write(text)


def guarded(text: Any) -> Any:
    """An apostrophe before any string that a spreadsheet could run as a formula. Our readers take it off."""
    return pc.replace_substring_regex(text, f"^({ids.FORMULA})", r"'\1")


def _column(column: Any) -> Any:
    return ids.from_array(column) if hasattr(column, "dtype") else column


def _as_csv(table: Any) -> Any:
    import pyarrow.csv as arrow

    columns = [guarded(column) if column.type == pa.string() else column for column in table.columns]
    sink = pa.BufferOutputStream()
    arrow.write_csv(pa.table(columns, table.column_names), sink, arrow.WriteOptions(include_header=False))
    return sink.getvalue()
