"""What a file's name says of its format."""

import re

from . import compression
from .credentials import without_query

PARQUET = (".parquet", ".pq", ".parq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
SPSS, STATA = (".sav", ".zsav"), (".dta",)
_INNER_CODECS = re.compile(r"\.(snappy|lz4|brotli)$", re.IGNORECASE)  # Parquet's own, as in x.parquet.snappy.


def format_suffix(name: str) -> str:
    """The extension that is left when that of any compression is taken off."""
    name = without_query(name)
    inner = compression.split_name(_INNER_CODECS.sub("", name))[0]
    return inner if inner in PARQUET else compression.split_name(name)[0]
