"""Put values into some cells of a text file or workbook, and keep every other character of it."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
lazy import openpyxl

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.files import File
from qmc_dask.ingestion.formats import workbooks
from qmc_dask.ingestion.formats.delimited import Table
from qmc_dask.ingestion.layout.comments import without_comments
from qmc_dask.ingestion.values import code_values
from qmc_dask.kernels.vectors import Array
from qmc_dask.model.results import guarded
from qmc_dask.store.suffixes import PARQUET, SPSS, STATA, WORKBOOKS, format_suffix

from .filler import Filling, Fills


class TextFile:
    """A wide table in a file. Its entries are the records that hold data, as opposed to titles and comments."""

    def __init__(self, candidate: Candidate) -> None:
        self.file = candidate.file
        if workbooks.recognises(candidate):
            candidate = workbooks.as_text(candidate)
        self.text, self.options, table = candidate.text, candidate.options, Table.of(candidate)
        self.dialect, self.layout = table.dialect, table.layout
        self.content = b"".join(data for _, data in self.text.spans(2**24))
        self.ends, self.grid = zip(*self.dialect.records(without_comments(self.content)), strict=True)
        # These are the records that the parser numbers.
        records = [k for k, end in enumerate(self.ends) if end > table.skip and len(self.grid[k]) == self.dialect.width]
        # Without ids, any cell shows that a line is a row.
        telling = range(self.dialect.width) if self.layout.row is None else self.layout.used
        self.lines = np.flatnonzero([any(self.grid[k][column] for column in telling) for k in records])
        self.entries = [records[line] for line in self.lines]
        if self.layout.row is None and (empty := self.lines[-1] + 1 - len(self.lines)):
            warnings.warn(
                f"{self.file.name} has {empty:,} lines of empty cells, which are left empty. If they are rows with no "
                "answers, add a column of ids.",
                stacklevel=1,
            )

    def check_output(self, name: str) -> None:
        suffix = format_suffix(name)
        check_same_kind(self.file, suffix not in PARQUET + SPSS + STATA)
        check_same_kind(self.file, suffix not in WORKBOOKS or self.file.suffix in WORKBOOKS)
        if suffix in WORKBOOKS and (self.file.suffix != ".xlsx" or not name.lower().endswith(".xlsx")):
            raise InputError(
                "Only .xlsx workbooks can be written. Save it as .xlsx, or name a .csv file as the output."
            )

    def write(self, filling: Filling, stream: Any, name: str) -> None:
        changes = filling.fills(self.layout, self.lines)
        stream.write(self._as_workbook(changes) if format_suffix(name) in WORKBOOKS else self._as_text(changes, name))

    def batches(self, data: Observations) -> Iterator[tuple[Any, Array]]:
        """Items that were read as numbers hold those, and the other columns hold their text."""
        cells = zip(*(self.grid[k] for k in self.entries), strict=True)
        columns = [pa.array([cell or None for cell in column], pa.string()) for column in cells]
        fitted, labels = set(map(str, data.column_ids)), data.labels
        for k, name in zip(self.layout.items, self.layout.item_names, strict=True):
            if name in fitted and not (labels.scales[name].levels if labels.scales else labels.levels).are_words:
                columns[k] = pa.array(code_values(columns[k], self.options).decoded(), from_pandas=True)
        yield pa.table(columns, (self.layout.names + [""] * len(columns))[: len(columns)]), self.lines

    def _as_text(self, changes: Iterable[Fills], name: str) -> bytes:
        """Text stays in its own format. A workbook's sheet becomes CSV, or TSV if the output's `name` says so."""
        separator, mark = self.dialect.separator, self._decimal_mark()
        new = np.full((len(self.entries), self.dialect.width), "", object)
        for column, entries, values, _ in changes:
            distinct, codes = np.unique(values, return_inverse=True)
            own = {self.grid[k][column] for k in self.entries} if values.dtype == object else set()
            new[entries, column] = np.array([_spelled(x, mark, separator, own) for x in distinct.tolist()], object)[
                codes
            ]
        lines = io.StringIO(self.content.decode(errors="surrogateescape"), newline="").readlines()
        records = ["".join(lines[start:stop]) for start, stop in zip((0, *self.ends), self.ends, strict=False)]
        for k, cells in zip(self.entries, new.tolist(), strict=True):
            records[k] = _rewritten(records[k], separator, cells) if any(cells) else records[k]
        if self.file.suffix in WORKBOOKS:
            return _sheet_as_csv("".join(records), "\t" if name.lower().endswith(".tsv") else ",")
        try:
            return "".join(records).encode("utf-8" if self.text.is_utf8 else self.text.encoding, "surrogateescape")
        except UnicodeEncodeError as error:
            raise InputError(f"A level cannot be written in {self.file.name}'s encoding ({error}).") from None

    def _as_workbook(self, changes: Iterable[Fills]) -> bytes:
        book, result = openpyxl.load_workbook(io.BytesIO(self.file.read_all())), io.BytesIO()
        # Formatting alone gives an empty sheet a size, so the table's sheet is told by its values.
        filled = (sheet for sheet in book.worksheets if any(cell is not None for row in sheet.values for cell in row))
        sheet = book[self.options.sheet] if self.options.sheet else next(filled)
        for column, entries, values, _ in changes:
            has_truths = any(
                cell.data_type == "b" for (cell,) in sheet.iter_rows(min_col=column + 1, max_col=column + 1)
            )
            for entry, value in zip(entries.tolist(), values.tolist(), strict=True):
                cell = sheet.cell(self.entries[entry] + 1, column + 1)
                if cell.data_type != "f" and not isinstance(cell, openpyxl.cell.MergedCell):  # Neither is a blank.
                    cell.value = value == "True" if has_truths and value in ("True", "False") else value
                    cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type  # And never a formula.
        book.save(result)
        return result.getvalue()

    def _decimal_mark(self) -> str:
        sample = {self.grid[k][item] for k in self.entries[:500] for item in self.layout.items}
        has_commas = self.dialect.separator != "," and any(re.fullmatch(r"-?\d+,\d+", cell) for cell in sample)
        return self.options.decimal or ("," if has_commas else ".")


def check_same_kind(file: File, is_same: bool) -> None:
    if not is_same:
        raise InputError(
            f"complete writes the kind of file that it reads: name the output like the input ({file.suffix})."
        )


def _spelled(value: str | int | float, mark: str, separator: str, own: set[str]) -> str:
    """A word that is among the column's `own` cells is spelled as it is there."""
    if isinstance(value, str):
        cell = value if value in own else str(guarded(pa.array([value]))[0].as_py())
    else:
        cell = f"{value:.10g}".replace(".", mark) if value % 1 else str(int(value))
    return '"' + cell.replace('"', '""') + '"' if any(x in cell for x in (separator, '"', "\n", "\r")) else cell


def _rewritten(record: str, separator: str, new: list[str]) -> str:
    """A record with the cells that are not empty in `new` replaced."""
    body = record.rstrip("\r\n")
    if '"' not in body and separator != " ":
        cells = [cell or old for cell, old in zip(new, body.split(separator), strict=True)]
        return separator.join(cells) + record[len(body) :]
    start, between = (len(body) - len(body.lstrip()), r"[ \t]+") if separator == " " else (0, re.escape(separator))
    found = re.findall(rf'( *"(?:[^"]|"")*".*?|.*?)({between}|\Z)', body[start:], re.DOTALL)
    cells = [(cell or old) + gap for cell, (old, gap) in zip(new, found, strict=False)]
    return body[:start] + "".join(cells) + record[len(body) :]


def _sheet_as_csv(text: str, delimiter: str) -> bytes:
    """What was text in the workbook must stay text in a CSV file."""
    rows, result = csv.reader(io.StringIO(text, newline=""), delimiter="\t"), io.StringIO()
    csv.writer(result, delimiter=delimiter).writerows(guarded(pa.array(row, pa.string())).to_pylist() for row in rows)
    return result.getvalue().encode()
