"""Predictions and lists as CSV or Parquet, streamed into one file or written by tasks into a folder."""

import csv
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.csv as arrow
lazy import pyarrow.parquet as pq

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.parallel.patience import Setbacks
from qmc_dask.parallel.preflight import check_cluster
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import locations, outputs
from qmc_dask.store.folders import FolderDraft, holds_results
from qmc_dask.store.locations import Location
from qmc_dask.store.suffixes import PARQUET, SPSS, STATA, WORKBOOKS, format_suffix

type Deliver = Callable[[dict[str, Any]], Any]  # What a task does with its batch.
_NOT_WRITTEN = (
    *WORKBOOKS,
    *SPSS,
    *STATA,
    ".json",
    ".jsonl",
    ".ndjson",
    ".npy",
    ".npz",
    ".mtx",
    ".zarr",
    ".feather",
    ".arrow",
    ".lz4",
)


def as_it_is(batch: dict[str, Any]) -> dict[str, Any]:
    return batch


def write(
    batches: Callable[[Deliver], Iterable[Any]], path: Location | None, runner: Runner, force: bool, inputs: list[str]
) -> None:
    if path is None or not _is_folder(os.fspath(path), runner):
        outputs.check_file(path, force, inputs)
        return write_batches(batches(as_it_is), path)
    with FolderDraft(path, force, inputs) as draft:
        check_cluster(runner, draft.marker)
        parts = list(batches(partial(_write_part, draft)))
        # Ids are whole numbers until one is text. Then the other parts are written again.
        schema = reduce(_with_text_of, (own for _, own in parts))
        recast = runner.each(_recast, ((url,) for url, own in parts if own != schema), draft, schema)
        files = [url if own == schema else next(recast) for url, own in parts]
        Setbacks().outlast(partial(draft.publish, files))


def _is_folder(name: str, runner: Runner) -> bool:
    """It is if it ends in a slash or was one before; and on a cluster, unless it names another format."""
    is_parquet = os.path.splitext(name)[1].lower() in (*PARQUET, "") and not outputs.is_stream(locations.locate(name))
    return name.endswith("/") or (runner.is_cluster and is_parquet) or holds_results(name)


def write_batches(batches: Iterable[dict[str, Any]], path: Location | None) -> None:
    """Write columns of equal length, as Parquet or TSV if the path says so and otherwise as CSV."""
    write_tables(map(_table, batches), path)


def check_name(path: Location | None) -> None:
    if (suffix := format_suffix(os.fspath(path or ""))) in _NOT_WRITTEN:
        raise InputError(f"Results are not written as {suffix}. Name a .csv, .tsv or .parquet file.")


def write_tables(tables: Iterator[Any], path: Location | None) -> None:
    check_name(path)
    suffix = format_suffix(os.fspath(path or ""))
    with outputs.open_file(path) as stream:
        if suffix in PARQUET:
            _write_parquet(tables, stream, outputs.local_folder(path))
        else:
            _write_csv(tables, stream, "\t" if suffix == ".tsv" else ",")


def guarded(text: Any) -> Any:
    """An apostrophe before any string that a spreadsheet could run as a formula. Our readers take it off."""
    return pc.replace_substring_regex(text, f"^({ids.FORMULA})", r"'\1")


def _table(batch: dict[str, Any]) -> Any:
    return pa.table({name: ids.from_array(x) if hasattr(x, "dtype") else x for name, x in batch.items()})


def _write_part(draft: FolderDraft, batch: dict[str, Any]) -> tuple[str, Any]:
    """The new file, and its schema."""
    return _write_table(draft, _table(batch))


def _write_table(draft: FolderDraft, table: Any) -> tuple[str, Any]:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, write_page_checksum=True)
    return draft.add(sink.getvalue()), table.schema


def _recast(draft: FolderDraft, schema: Any, url: str) -> str:
    table = pq.ParquetFile(pa.BufferReader(locations.read_bytes(url))).read()
    return _write_table(draft, table.cast(schema))[0]


def _write_parquet(tables: Iterator[Any], stream: Any, scratch_folder: str | None) -> None:
    """Ids are whole numbers until one is text. If that comes late, what is written so far is written again."""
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
    plain = (x.cast(x.type.value_type) if pa.types.is_dictionary(x.type) else x for x in table.columns)
    columns = [guarded(column) if column.type in (pa.string(), pa.large_string()) else column for column in plain]
    sink = pa.BufferOutputStream()
    options = arrow.WriteOptions(include_header=False, delimiter=delimiter)
    arrow.write_csv(pa.table(columns, table.column_names), sink, options)
    return sink.getvalue()
