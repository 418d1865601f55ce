"""The times of entries. Only their order matters, so numbers stay as they are, and dates become Unix seconds."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from qmc_dask.data import ids
from qmc_dask.data.cells import code_text, matches, to_numpy

from .options import BLANKS, folded

# A Unix time, or a date such as 20240131.
NUMERIC = re.compile(r"(1[0-9]|[5-9])[0-9]{8}([0-9]{3}){0,3}(\.[0-9]+)?|(19|20)[0-9]{2}[01][0-9][0-3][0-9]")
DATE = re.compile(r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}([ T][0-9][0-9:.]+ ?(Z|UTC|[+-][0-9:]+)?)?")


def look_like_times(cells: Iterable[str]) -> bool:
    """Whether most that are not blank are Unix times, or dates with the year first."""
    are_times = [bool(NUMERIC.fullmatch(x) or DATE.fullmatch(x)) for x in cells if folded(x) not in BLANKS]
    return 2 * sum(are_times) > len(are_times)


def read_times(column: Any, is_strict: bool) -> np.ndarray:
    """NaN for a blank; and unless strict, for anything else that is no time."""
    column = ids.as_numbers(column)
    if isinstance(column, np.ndarray):
        return column.astype(float)
    if pa.types.is_string(column.type):
        for zone in (None, "UTC"):  # Arrow is far quicker than pandas, but takes only a flawless column.
            with suppress(pa.ArrowInvalid):
                column = column.cast(pa.timestamp("us", zone))
                break
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return seconds(column.to_pandas(date_as_object=False))
    text = code_text(column)
    cells, times = text.distinct, np.full(len(text.distinct), np.nan)
    is_number, is_date = matches(cells, r"^-?[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?$"), matches(cells, f"^{DATE.pattern}$")
    times[is_number] = to_numpy(cells.filter(is_number).cast(pa.float64()))
    if is_date.any():
        times[is_date] = seconds(pc.replace_substring(cells.filter(is_date), "UTC", "Z").to_pandas())
    if is_strict:
        is_blank = to_numpy(pc.is_in(pc.utf8_lower(cells), pa.array(list(BLANKS))))
        text.refuse(np.isnan(times) & ~is_blank, "the time {} is no number, and no date such as 2024-01-31 13:45")
    return times[text.codes]


def seconds(dates: pd.Series) -> np.ndarray:
    """Since 1970, and NaN for a date that does not exist."""
    moments = pd.to_datetime(dates, errors="coerce", format="ISO8601", utc=True).dt.tz_localize(None).to_numpy()
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
