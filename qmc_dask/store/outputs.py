"""Results as CSV or Parquet, streamed, in files that appear only when they are whole."""

import csv
import io
import os
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.errors import InputError, StorageError
from qmc_dask.ingestion import readers
from qmc_dask.ingestion.files import PARQUET, WORKBOOKS, format_suffix
from qmc_dask.ingestion.listing import is_pipe
from qmc_dask.parallel.runners import Runner

from . import compression, locations
from .credentials import redact, without_query
from .locations import Location

_NOT_WRITTEN = (*WORKBOOKS, ".json", ".jsonl", ".ndjson", ".npy", ".npz", ".mtx", ".zarr", ".feather", ".arrow", ".lz4")
_INSIDE_PARQUET = (".gzip", ".zstd")  # In x.parquet.gzip, pandas names Parquet's own compression.


def check_file(path: Location | None, force: bool, inputs: Iterable[Any] = ()) -> None:
    """Refuse a folder, an input, a place that cannot be written, or without `force` any existing file."""
    if path is None:
        return
    locations.check_apart([path], readers.places(list(inputs)))
    url = locations.locate(path)
    kind, shown = locations.kind_of(url), redact(url)
    if _is_stream(url):
        return
    if kind == "directory" or os.fspath(path).endswith("/"):
        raise StorageError(f"{shown} is a folder, so it will not be replaced.")
    if kind == "file" and not force:
        raise StorageError(f"{shown} exists. To replace it, give --force (force=True in Python).")
    with suppress(_Rehearsal), open_file(path):
        raise _Rehearsal


def _is_stream(url: str) -> bool:
    """Whether it is a pipe, a device, or a descriptor that the shell has opened. Writing to it replaces nothing."""
    return is_pipe(url) or url.startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))


class _Rehearsal(BaseException):
    """Ends a write that was begun only to see that it can be."""


@contextmanager
def open_file(path: Location | None) -> Iterator[Any]:
    """A binary stream to a path, compressed if its name says so, or else to standard output."""
    if path is None:
        with locations.accessing("Standard output", "written"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    url = locations.locate(path)
    with locations.accessing(url, "written"), (_upload if locations.is_url(url) else _write_through)(url) as raw:
        if format_suffix(url) in PARQUET and url.lower().endswith(_INSIDE_PARQUET):
            yield raw
        else:
            with compression.packing(raw, without_query(url)) as stream:
                yield stream


@contextmanager
def _upload(url: str) -> Iterator[Any]:
    """No folder is made on the way, since on an object store that would make a mistyped bucket."""
    system, path = locations.filesystem(url)
    draft = f"{path}.{uuid.uuid4().hex}.partial"
    system.pipe_file(draft, b"")  # A stream would not meet any obstacle until it closed.
    try:
        with system.open(draft, "wb") as raw:
            yield raw
        system.mv(draft, path)
    finally:
        with suppress(FileNotFoundError):
            system.rm_file(draft)


@contextmanager
def _write_through(path: str) -> Iterator[Any]:
    """Write where a link leads or into a pipe, and keep the mode and the owner of an earlier file."""
    if _is_stream(path):
        with open(path, "ab") as pipe:
            yield pipe
        return
    real = os.path.realpath(path)
    earlier = os.stat(real) if os.path.exists(real) else None
    os.makedirs(os.path.dirname(real), exist_ok=True)
    with locations.draft_of(real, durable=True) as draft:
        Path(draft).touch(0o600 if earlier else 0o666)
        with open(draft, "wb") as raw:
            if earlier:
                with suppress(PermissionError, AttributeError):  # Not everyone may give a file away, nor Windows.
                    os.chown(draft, earlier.st_uid, earlier.st_gid)
                os.chmod(draft, stat.S_IMODE(earlier.st_mode))
            yield raw


def write_batches(batches: Iterable[dict[str, Any]], path: Location | None) -> None:
    """Write columns of equal length, as Parquet or TSV if the path says so and otherwise as CSV."""
    suffix = format_suffix(os.fspath(path or ""))
    if suffix in _NOT_WRITTEN:
        raise InputError(f"Results are not written as {suffix}. Name a .csv, .tsv or .parquet file.")
    tables = (pa.table({name: _column(column) for name, column in batch.items()}) for batch in batches)
    with open_file(path) as stream:
        if suffix in PARQUET:
            _write_parquet(tables, stream, _local_folder(path))
        else:
            _write_csv(tables, stream, "\t" if suffix == ".tsv" else ",")


def guarded(text: Any) -> Any:
    """An apostrophe before any string that a spreadsheet could run as a formula. Our readers take it off."""
    return pc.replace_substring_regex(text, f"^({ids.FORMULA})", r"'\1")


def _local_folder(path: Any) -> str | None:
    """Where an output lies, if it is a local file. There is likely more room there than in the temporary folder."""
    url = locations.locate(path)
    return None if locations.is_url(url) or _is_stream(url) else os.path.dirname(os.path.realpath(url))


def _column(column: Any) -> Any:
    return ids.from_array(column) if hasattr(column, "dtype") else column


def _write_parquet(tables: Iterator[Any], stream: Any, scratch_folder: str | None) -> None:
    """Ids are whole numbers until one is text. If that comes late, what is written so far is written again."""
    import pyarrow.parquet as pq

    first = next(tables)
    with tempfile.TemporaryFile(dir=scratch_folder) as scratch:
        with pq.ParquetWriter(scratch, first.schema, write_page_checksum=True) as writer:
            for table in chain([first], tables):
                if (schema := _with_text_of(table.schema, first.schema)) != first.schema:
                    break
                writer.write_table(table.cast(schema))
        if schema == first.schema:
            scratch.seek(0)
            shutil.copyfileobj(scratch, stream, 2**20)
        else:
            written = pq.ParquetFile(scratch)
            again = (written.read_row_group(k).cast(schema) for k in range(written.num_row_groups))
            _write_parquet(chain(again, [table], tables), stream, scratch_folder)


def _with_text_of(other: Any, schema: Any) -> Any:
    return pa.schema(theirs if theirs.type == pa.string() else own for own, theirs in zip(schema, other, strict=True))


def _write_csv(tables: Iterator[Any], stream: Any, delimiter: str) -> None:
    first, header = next(tables), io.StringIO()
    names = guarded(pa.array(first.column_names)).to_pylist()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
    stream.write(header.getvalue().encode())
    for text in Runner().each(_as_csv, ((table, delimiter) for table in chain([first], tables))):
        stream.write(text)


def _as_csv(table: Any, delimiter: str) -> Any:
    import pyarrow.csv as arrow

    columns = [guarded(column) if column.type == pa.string() else column for column in table.columns]
    sink = pa.BufferOutputStream()
    options = arrow.WriteOptions(include_header=False, delimiter=delimiter)
    arrow.write_csv(pa.table(columns, table.column_names), sink, options)
    return sink.getvalue()
