"""The times of entries. Only their order matters, so numbers stay as they are, and dates become Unix seconds."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, code_text, matches, to_numpy

from .options import BLANKS, folded

# A Unix time, or a date such as 20240131.
NUMERIC = re.compile(r"(1[0-9]|[5-9])[0-9]{8}([0-9]{3}){0,3}(\.[0-9]+)?|(19|20)[0-9]{2}[01][0-9][0-3][0-9]")
_DAY = "[12][0-9]{3}[-/](0[1-9]|1[0-2])[-/](0[1-9]|[12][0-9]|3[01])"
_CLOCK = r"[ T][0-2][0-9]:[0-5][0-9](:[0-5][0-9](\.[0-9]{1,9})?)?"
_ZONE = "(Z|[+-][01][0-9](:?[0-5][0-9])?)"
_DATE = re.compile(f"{_DAY}({_CLOCK}{_ZONE}?)?")


def look_like_times(cells: Iterable[str]) -> bool:
    """Whether most that are not blank are Unix times, or dates with the year first."""
    are_times = [bool(NUMERIC.fullmatch(x) or _DATE.fullmatch(x)) for x in cells if folded(x) not in BLANKS]
    return 2 * sum(are_times) > len(are_times)


def read_times(column: Any, is_strict: bool) -> np.ndarray:
    """NaN for a blank; and unless strict, for anything else that is no time."""
    column = ids.as_numbers(column)
    if isinstance(column, np.ndarray):
        return column.astype(float)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _seconds(column, getattr(column.type, "tz", None))
    text = code_text(column)
    cells, times = text.distinct, np.full(len(text.distinct), np.nan)
    is_number = matches(cells, r"^-?[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?$")
    times[is_number] = to_numpy(cells.filter(is_number).cast(pa.float64()))
    for pattern, zone in [(f"^{_DAY}({_CLOCK})?$", None), (f"^{_DAY}{_CLOCK}{_ZONE}$", "UTC")]:
        is_date = matches(cells, pattern)
        try:
            times[is_date] = _seconds(
                pc.replace_substring(cells.filter(is_date), "/", "-").cast(pa.timestamp("ns", zone)), zone
            )
        except pa.ArrowInvalid as error:  # As for the 30th of February.
            if is_strict:
                raise BadCell(0, f"a time from here on does not exist ({error})") from None
    if is_strict:
        is_blank = to_numpy(pc.is_in(pc.utf8_lower(cells), pa.array(list(BLANKS))))
        text.refuse(np.isnan(times) & ~is_blank, "the time {} is no number, and no date such as 2024-01-31 13:45")
    return times[text.codes]


def _seconds(moments: Any, zone: str | None) -> np.ndarray:
    microseconds = moments.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
    return to_numpy(microseconds.fill_null(np.nan)) / 1e6
