"""Excel and OpenDocument workbooks, which are read as the text that they would be saved as."""

import csv
import io
from typing import Any

from ..errors import InputError
from .files import File
from .options import Options


def sheet_as_text(file: File, options: Options) -> File:
    """One sheet as a file separated by tabs, in which a record is a row of the sheet."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with file.open() as stream:
            book = CalamineWorkbook.from_filelike(io.BytesIO(stream.read()))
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
        csv.writer(text, delimiter="\t").writerows(map(_cells, sheets[name].to_python(skip_empty_area=False)))
    return file._replace(content=text.getvalue().encode())


def _cells(row: list[Any]) -> list[Any]:
    return [int(cell) if isinstance(cell, float) and cell % 1 == 0 and abs(cell) <= 2**53 else cell for cell in row]
