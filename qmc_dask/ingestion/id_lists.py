"""Files of ids, one to a line."""

import sys
from pathlib import Path

from qmc_dask.errors import InputError
from qmc_dask.store import locations

from . import files, listing
from .text import Text


def read_ids(location: str) -> list[str]:
    """From a file in any encoding or compression, or from a pipe; ``-`` is standard input."""
    if location == "-" or locations.is_pipe(location):
        content = sys.stdin.buffer.read() if location == "-" else Path(location).read_bytes()
        found = [files.File(None, location, location, len(content), content)]
    else:
        found = listing.expand(location)
    try:
        lines = [line for file in found for _, data in Text(file).spans(2**24) for line in data.decode().splitlines()]
    except UnicodeError as error:
        raise InputError(f"{found[0].name} is not UTF-8 throughout ({error}).") from None
    return [line.strip() for line in lines if line.strip()]
