"""Whether the columns of a wide table are items on one scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qmc_dask.data import ids
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion.layout.names import ends_in_id
from qmc_dask.ingestion.options import Options

from .strays import Histogram, check_strays

SAMPLE = 10_000  # Entries that are kept with their columns, to see which values the usual columns hold.


class Ranges(NamedTuple):
    """The least and greatest value in each column of a wide table, how many values it has, and a sample of them."""

    names: np.ndarray  # Sorted. Without a header, each is a position from 1.
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray
    sampled_names: np.ndarray
    sampled_values: np.ndarray

    @classmethod
    def of(cls, triples: Triples) -> "Ranges":
        values, names = triples.values.decoded(), ids.to_array(triples.columns.distinct)
        names = (np.array(triples.fields)[names] + 1 if triples.fields else names).astype(str)
        picks = np.linspace(0, triples.size, min(triples.size, SAMPLE), endpoint=False).astype(int)
        sample = names[triples.columns.codes[picks]], values[picks]
        return cls(*_by_name(names, triples.columns.codes, values, values, np.ones(len(values))), *sample)

    @classmethod
    def merge(cls, parts: Sequence["Ranges"]) -> "Ranges":
        names, low, high, counts, *sample = (np.concatenate(field) for field in zip(*parts, strict=True))
        return cls(*_by_name(names, np.arange(len(names)), low, high, counts), *(x[:SAMPLE] for x in sample))

    def histogram_of(self, columns: np.ndarray) -> Histogram:
        sampled = self.sampled_values[np.isin(self.sampled_names, self.names[columns])]
        ends = np.setdiff1d([self.low[columns], self.high[columns]], sampled)
        return Histogram.among(np.concatenate([sampled, ends]))


def check_scales(ranges: Ranges, histogram: Histogram, has_header: bool, options: Options) -> None:
    """A wide table's columns must share one scale. Codes for no answer come first, as they would hide its ends."""
    telling = np.flatnonzero(ranges.counts >= np.clip(np.median(ranges.counts), 1, 20))
    low, high = (np.quantile(ends[telling], 0.5, method="lower") for ends in (ranges.low, ranges.high))
    distances = abs(ranges.low[telling] - low) + abs(ranges.high[telling] - high)
    usual = telling[distances <= np.median(distances)]
    check_strays(ranges.histogram_of(usual), options)

    odd = np.flatnonzero(_on_another_scale(ranges, low, high, is_whole=not (histogram.values % 1).any()))
    for column in odd[(ranges.low[odd] <= high) & (ranges.high[odd] >= low)][:10]:
        check_strays(ranges.histogram_of(np.append(usual, column)), options)
    named = [k for k, name in enumerate(ranges.names) if ends_in_id(name) and ranges.counts[k]]
    if options.items is None and 2 * len(named) < len(ranges.names):
        odd = np.union1d(odd, named).astype(int)
    if len(odd):
        shown = ranges.names.tolist() if has_header else [f"field {position}" for position in ranges.names]
        listed = ", ".join(f"{shown[k]!r} ({ranges.low[k]:g} to {ranges.high[k]:g})" for k in odd[:10])
        raise InputError(
            f"Most columns run from {low:g} to {high:g}, but these are on another scale or are named as ids: {listed}. "
            f"If they are not items, give {options.advise('drop', ranges.names[odd[:50]])}, or pick the items with "
            "--items. Name a column of ids with --row. If all are items on one scale, give --as-is."
        )


def _on_another_scale(ranges: Ranges, low: float, high: float, is_whole: bool) -> np.ndarray:
    span, spans = high - low, ranges.high - ranges.low
    if is_whole and span <= 100:
        least = 3 if np.median(ranges.counts) >= 20 else 10  # A few answers may not span the scale.
        slack: float | np.ndarray = max(span, least)
        # Groups such as the sexes are coded from 0 or 1. An item that all rate 4 or 5 is narrow too, but is an item.
        is_narrow = (ranges.counts >= 50) & np.isin(ranges.low, (0, 1)) & (spans <= span / 4)
    elif span > 0:
        # Readings vary widely from column to column, but whole numbers among them are counts or ages.
        is_count = (
            (ranges.counts > 0) & (np.nan_to_num([ranges.low, ranges.high]) % 1 == 0).all(axis=0) & (not is_whole)
        )
        slack = np.where(is_count, span, 10 * span)
        is_narrow = (ranges.counts >= 200) & (spans <= span / 100)
    else:
        return np.zeros(len(spans), bool)
    return (ranges.low < low - slack) | (ranges.high > high + slack) | (is_narrow & (spans > 0))


def _by_name(
    names: np.ndarray, codes: np.ndarray, low: np.ndarray, high: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    unique, merged = np.unique(names, return_inverse=True)
    codes, least, greatest = merged[codes], np.full(len(unique), np.inf), np.full(len(unique), -np.inf)
    np.minimum.at(least, codes, low)
    np.maximum.at(greatest, codes, high)
    return unique, least, greatest, np.bincount(codes, counts, len(unique))
