"""Excel and OpenDocument workbooks, which are read as the text that they would be saved as."""

import csv
import io
from dataclasses import replace
from typing import Any

lazy from python_calamine import CalamineError, CalamineWorkbook

from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.files import File
from qmc_dask.ingestion.options import TABLE, Options
from qmc_dask.ingestion.pieces import Source
from qmc_dask.store.suffixes import WORKBOOKS

from . import delimited


def recognises(candidate: Candidate) -> bool:
    return candidate.file.suffix in WORKBOOKS


def source(candidate: Candidate) -> Source:
    found = delimited.source(as_text(candidate))
    return found._replace(takes=TABLE | {"header", "sheet"})


def as_text(candidate: Candidate) -> Candidate:
    """The workbook's table as a file of delimited text."""
    options = replace(candidate.options, separator="\t", encoding="utf-8")
    return Candidate(_sheet_as_file(candidate.file, options), options, candidate.tasks)


def _sheet_as_file(file: File, options: Options) -> File:
    """One sheet as a file separated by tabs, in which a record is a row of the sheet."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.read_all()))
        if options.sheet not in (None, *book.sheet_names):
            raise InputError(f"It has no sheet {options.sheet!r}, only {', '.join(map(repr, book.sheet_names))}.")
        names = book.sheet_names if options.sheet is None else [options.sheet]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        raise InputError(f"{file.name} cannot be read as a workbook: {error}") from error
    filled = [name for name, sheet in sheets.items() if sheet.height]
    if len(filled) > 1:
        raise InputError(f"{file.name} has the sheets {', '.join(map(repr, filled))}. Choose one with --sheet.")
    text = io.StringIO()
    for name in filled:
        rows = sheets[name].to_python(skip_empty_area=False)
        csv.writer(text, delimiter="\t").writerows(
            [_cell(cell, options.decimal or ".") for cell in row] for row in rows
        )
    return file._replace(content=text.getvalue().encode())


def _cell(cell: Any, decimal: str) -> Any:
    """A number is spelled with the decimal mark that the sheet's text is said to have."""
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell % 1 == 0 and abs(cell) <= 2**53 else str(cell).replace(".", decimal)
