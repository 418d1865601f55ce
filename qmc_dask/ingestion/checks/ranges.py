"""Whether a wide table's columns of numbers share one scale, and whether any has a code for no answer."""

import re

import numpy as np

from qmc_dask.data.census import Census
from qmc_dask.data.levels import MOST_LEVELS_BY_DEFAULT
from qmc_dask.ingestion.options import Options, spelled

from .strays import Histogram, Strays, check_strays

SHORT_SCALE = 11  # Values, as from 0 to 10.
FEW = 50  # Answers.
TALL = 10  # Answers in the usual column, for each column. Past that, even slight differences of scale are plain.
SURELY_SEEN = 15  # A level that a column should have had so often is not on its scale.
_CODE = re.compile(r"-\d+|77+|88+|9+|9+[6-8]")


def share_a_scale(census: Census, columns: np.ndarray) -> bool:
    columns = columns[census.sizes[columns] > 0]
    if len(columns) < 2:
        return True
    is_tall = np.median(census.sizes[columns]) >= TALL * len(columns)
    return not (_lie_apart(census, columns).any() or (is_tall and _end_apart(census, columns)))


def usual_levels(census: Census, columns: np.ndarray) -> list[float]:
    """Those of the usual columns, if they are few."""
    columns = columns[census.sizes[columns] > 0]
    values = _pooled(census, _usual(census, columns)).values if len(columns) else np.empty(0)
    return (
        values.tolist()
        if 2 * census.have_few_levels[columns].sum() > len(columns) and len(values) <= SHORT_SCALE
        else []
    )


def check_usual_codes(census: Census, columns: np.ndarray, options: Options) -> None:
    """Refuse a code at an end of most columns. It would hide the true ends, by which they are compared."""
    if len(filled := columns[census.sizes[columns] > 0]) > 2:
        _refuse_suspects(
            _pooled(census, _usual(census, filled)), np.array(_usual_ends(census, filled)[1:]), options, None
        )


def check_codes(census: Census, columns: np.ndarray, headings: dict[str, str], options: Options) -> None:
    """Refuse a value that stands apart from its column. One with few answers is judged beside the usual levels."""
    columns = columns[census.sizes[columns] > 0]
    levels = usual_levels(census, columns)
    usual = _pooled(census, _usual(census, columns)) if levels else None
    for j in columns:
        own = _pooled(census, np.array([j]))
        is_like_usual = own.size < FEW and 2 * own.counts[np.isin(own.values, levels)].sum() > own.size
        histogram = Histogram.merge([own, usual]) if usual and is_like_usual else own
        _refuse_suspects(histogram, own.values, options, headings.get(census.names[j]))


def _refuse_suspects(histogram: Histogram, own_values: np.ndarray, options: Options, column: str | None) -> None:
    try:
        check_strays(histogram, options, column)
    except Strays as strays:
        if np.isin(strays.values, own_values).any() and _are_suspect(strays.values, histogram):
            raise


def _are_suspect(strays: list[float], histogram: Histogram) -> bool:
    """A column may have a heavy tail. So they must look like codes, or be a slip or two beside a scale of answers."""
    scale = np.setdiff1d(histogram.values, strays)
    is_of_answers = histogram.complete and len(scale) <= SHORT_SCALE and scale[0] <= 1 and (np.diff(scale) == 1).all()
    is_near = 0 < max(strays) - scale[-1] < np.ptp(scale) / 5  # As 99 hours are to 94.
    are_codes = all(_CODE.fullmatch(spelled(value)) for value in strays) and not is_near
    return are_codes or (is_of_answers and len(strays) <= 2)


def _pooled(census: Census, columns: np.ndarray) -> Histogram:
    own = np.r_[tuple(slice(*census.starts[j : j + 2]) for j in columns)]
    size, is_complete = int(census.sizes[columns].sum()), bool(census.are_complete[columns].all())
    return Histogram.merge([Histogram(census.values[own], census.counts[own], size, is_complete)])


def _ends(census: Census, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return census.values[census.starts[columns]], census.values[census.starts[columns + 1] - 1]


def _usual_ends(census: Census, columns: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The columns with enough answers to tell, and the medians of their ends."""
    telling = columns[census.sizes[columns] >= np.clip(np.median(census.sizes[columns]), 1, 20)]
    low, high = (float(np.quantile(ends, 0.5, method="lower")) for ends in _ends(census, telling))
    return telling, low, high


def _usual(census: Census, columns: np.ndarray) -> np.ndarray:
    """The half whose ends lie nearest to those."""
    telling, low, high = _usual_ends(census, columns)
    lows, highs = _ends(census, telling)
    distances = abs(lows - low) + abs(highs - high)
    return telling[distances <= np.median(distances)]


def _lie_apart(census: Census, columns: np.ndarray) -> np.ndarray:
    """Whether each reaches far past the usual ends, or is far narrower."""
    (_, low, high), (lows, highs) = _usual_ends(census, columns), _ends(census, columns)
    span, spans, sizes, are_whole = high - low, highs - lows, census.sizes[columns], census.are_whole[columns]
    if are_whole.all() and span <= 100:
        slack: float | np.ndarray = max(span, 3 if np.median(sizes) >= 20 else 10)  # A few may not span the scale.
        # Groups such as the sexes are coded from 0 or 1. An item that all rate 4 or 5 is narrow too, but is an item.
        is_narrow = (sizes >= FEW) & np.isin(lows, (0, 1)) & (spans <= span / 4)
    elif span > 0:
        # Readings vary widely from column to column, but whole numbers among them are counts or ages.
        slack = np.where(are_whole & ~are_whole.all(), span, 10 * span)
        is_narrow = (sizes >= 200) & (spans <= span / 100)
    else:
        return np.zeros(len(columns), bool)
    return (lows < low - slack) | (highs > high + slack) | (is_narrow & (spans > 0))


def _end_apart(census: Census, columns: np.ndarray) -> bool:
    """Whether a column with few levels stops short of the next, as 1 to 5 does of 1 to 7, or is beside real values."""
    few = [j for j in columns if census.have_few_levels[j] and census.sizes[j] >= 10 * len(census.numbers(j)[0])]
    pooled = _pooled(census, columns)
    if not pooled.complete or len(pooled.values) > MOST_LEVELS_BY_DEFAULT:
        return bool(few)
    having = np.bincount(pooled.values.searchsorted(census.values[np.isin(census.columns, columns)]))
    each = np.pad(pooled.counts / having, 1)  # How often a column that has a level has it.
    for values, counts in map(census.numbers, few):
        ends = pooled.values.searchsorted(values[[0, -1]]) + 1
        if (counts[[0, -1]] * each[ends + np.array([-1, 1])] / each[ends] >= SURELY_SEEN).any():
            return True
    return False
