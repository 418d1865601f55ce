"""A file that holds a wide table: written back with its blanks filled in, or read as Arrow tables."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
lazy import pyarrow.parquet as pq

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.ingestion import files, listing, readers
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.formats import frames, parquet, surveys
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import Options
from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel.runners import Runner
from qmc_dask.store.locations import Location
from qmc_dask.store.suffixes import PARQUET, SPSS, STATA, format_suffix

from .filler import Filling
from .frames import fill_lines, with_own_notes
from .text_files import TextFile, check_same_kind

BATCH = 2**22  # Cells of a Parquet file that are held at a time.


class Original(Protocol):
    layout: Layout

    def check_output(self, name: str) -> None:
        """Refuse a name that does not suit what `write` would give."""

    def write(self, filling: Filling, stream: Any, name: str) -> None: ...

    def batches(self, data: Observations) -> Iterator[tuple[Any, Array]]:
        """Arrow tables, each with the numbers of its lines."""


def open_original(location: Location, reading: Options) -> Original:
    file, *others = listing.expand(location)
    if others:
        raise InputError(f"A table is filled in one file at a time, but {location} has {len(others) + 1}.")
    if file.suffix in PARQUET:
        return ParquetFile(file, reading)
    if file.suffix in SPSS + STATA:
        return SurveyFile(file, reading)
    if "header" not in next(readers.sources(location, reading)).takes:
        raise InputError(
            f"complete writes back delimited text, Parquet, workbooks, SPSS and Stata, and {file.name} is none of them."
        )
    return TextFile(Candidate(file, reading))


class ParquetFile:
    def __init__(self, file: files.File, reading: Options) -> None:
        self.file = file
        with parquet.reader(file) as reader:
            self.schema, height = reader.schema_arrow, reader.metadata.num_rows
            head = next(reader.iter_batches(100), None)
        if head is None:
            raise InputError(f"There are no observations: {file.name} is empty.")
        self.implied = frames.implied_columns(self.schema, height)
        self.layout = frames.arrow_layout(frames.extended(head, self.implied), self.implied, reading)

    def check_output(self, name: str) -> None:
        check_same_kind(self.file, format_suffix(name) in PARQUET)

    def write(self, filling: Filling, stream: Any, name: str) -> None:
        def filled(table: Any, lines: Array) -> Any:
            return with_own_notes(fill_lines(table, self.layout, lines, filling), self.schema)

        tables = Runner(filling.filler.fitting.get("threads")).each(filled, self.batches(filling.filler.data))
        first = next(tables)
        with pq.ParquetWriter(stream, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def batches(self, data: Observations) -> Iterator[tuple[Any, Array]]:
        start = 0
        with parquet.reader(self.file) as reader:
            for batch in reader.iter_batches(max(1, BATCH // len(self.schema)), use_threads=False):
                yield frames.extended(pa.table(batch), self.implied, start), start + np.arange(len(batch))
                start += len(batch)


class SurveyFile:
    def __init__(self, file: files.File, reading: Options) -> None:
        self.file, self.survey = file, surveys.Labelled.read(file, reading)
        self.table = self.survey.as_table(reading)
        _, self.layout = frames.recognise(self.table, reading)

    def check_output(self, name: str) -> None:
        check_same_kind(self.file, self.is_like(name))

    def is_like(self, name: str) -> bool:
        return format_suffix(name) in (STATA if self.file.suffix in STATA else SPSS)

    def write(self, filling: Filling, stream: Any, name: str) -> None:
        stream.write(self.survey.content(self.filled(filling), format_suffix(name)))

    def batches(self, data: Observations) -> Iterator[tuple[Any, Array]]:
        yield self.table, np.arange(len(self.table))

    def filled(self, filling: Filling) -> Any:
        """The file's own frame, with codes."""
        frame = self.survey.frame.copy()
        for column, entries, values, _ in filling.fills(self.layout, np.arange(len(frame))):
            codes = self.survey.codes_of(frame.columns[column], values)
            cells = frame.iloc[:, column].to_numpy(object, copy=True)
            cells[entries] = codes
            frame.isetitem(column, cells)
        return frame.infer_objects()
