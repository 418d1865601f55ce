"""Comments in a table. They start with #, but so may an id: ``#12,tea,4`` is an entry.

A line that starts with "# " is a comment wherever it stands. Without the space, it is one only if it cannot be an
entry: above the table, or with the wrong number of fields.
"""

import re

from qmc_dask.ingestion.options import number


def without_comments(data: bytes) -> bytes:
    """With blank lines for those of the first kind, so that the others keep their numbers."""
    return re.sub(rb'(?m)^# [^"\r\n]*(?=\r?$)', b"", data) if b"#" in data else data


def is_comment(cells: list[str]) -> bool:
    """Of a line that stands above the table, or has the wrong number of fields."""
    is_entry = re.fullmatch(r"#\w+", cells[0]) and any(number(cell) is not None for cell in cells[1:])
    return cells[0].startswith("#") and not is_entry
