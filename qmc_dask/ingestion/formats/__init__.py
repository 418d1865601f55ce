"""Each kind of input. Frames, arrays and stores are told by their type, and files by the list below.

A file format is a module with two functions of a `Candidate`: `recognises` says whether the file is in that format,
and `source` cuts it into pieces.
"""

from importlib import import_module

import pyarrow as pa

from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.pieces import Source

# The first that recognises a file reads it. Those that go by its name come before those that look at its text.
FILE_FORMATS = [
    ".parquet",
    ".numpy_files",
    ".workbooks",
    ".surveys",
    ".matrix_market",
    ".netflix",
    ".jsonlines",
    ".delimited",
]


def source(candidate: Candidate) -> Source:
    name = candidate.file.name
    formats = (import_module(module, __name__) for module in FILE_FORMATS)
    try:
        found = next(module for module in formats if module.recognises(candidate)).source(candidate)
    except (InputError, pa.ArrowException) as error:
        raise InputError(str(error) if name in str(error) else f"{name}: {error}") from None
    return found._replace(description=f"{name}: {found.description}")
