"""Refuse input that parses but would give a wrong model, and name the option that settles it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import ids
from ..errors import MAX_LEVELS, InputError
from ..kernels import assembly
from .triples import Source, Triples

ENDS = 4  # Of real values, so many are kept at each end. All but one of them could be codes for no answer.


class Spectrum(NamedTuple):
    """Distinct values and their counts: all of them, or if they are not `complete` a few at each end."""

    values: np.ndarray
    counts: np.ndarray
    complete: bool

    @classmethod
    def of(cls, triples: Triples) -> "Spectrum":
        values, counts = (triples.values.distinct, assembly.count(triples.values.codes, len(triples.values.distinct)))
        values, counts = values[counts > 0], counts[counts > 0]
        if len(values) > 4096 and assembly.encode(values, MAX_LEVELS) is None:
            inner = values
            for _ in range(ENDS):
                inner = inner[(inner > inner.min()) & (inner < inner.max())]
            ends = (values < inner.min()) | (values > inner.max())
            return cls.merge([cls(values[ends], counts[ends], False)])
        return cls.merge([cls(values, counts, True)])

    @classmethod
    def merge(cls, parts: Sequence["Spectrum"]) -> "Spectrum":
        values, codes = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(codes, np.concatenate([part.counts for part in parts]), len(values))
        if all(part.complete for part in parts) and len(values) <= MAX_LEVELS:
            return cls(values, counts, True)
        ends = np.unique(np.r_[:ENDS, len(values) - ENDS : len(values)].clip(0, len(values) - 1))
        return cls(values[ends], counts[ends], False)


class Ranges(NamedTuple):
    """The least and greatest value in each column of a wide table, and how many values it has."""

    names: list[str]
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, triples: Triples) -> "Ranges":
        values, names = triples.values.distinct[triples.values.codes], ids.to_array(triples.columns.distinct)
        names = np.array([f"field {k + 1}" for k in triples.fields])[names] if triples.fields else names
        return cls._by(names.astype(str), triples.columns.codes, values, values, np.ones(len(values)))

    @classmethod
    def merge(cls, parts: Sequence["Ranges"]) -> "Ranges":
        names, low, high, counts = (np.concatenate(field) for field in zip(*parts, strict=True))
        return cls._by(names, np.arange(len(names)), low, high, counts)

    @classmethod
    def _by(
        cls, names: np.ndarray, codes: np.ndarray, low: np.ndarray, high: np.ndarray, counts: np.ndarray
    ) -> "Ranges":
        unique, merged = np.unique(names, return_inverse=True)
        codes, least, greatest = merged[codes], np.full(len(unique), np.inf), np.full(len(unique), -np.inf)
        np.minimum.at(least, codes, low)
        np.maximum.at(greatest, codes, high)
        return cls(unique.tolist(), least, greatest, np.bincount(codes, counts, len(unique)))


def check_missing_code(spectrum: Spectrum, size: int) -> None:
    """A frequent value, or a few, far from all the others is usually a code for "no answer"."""
    values, counts, complete = spectrum
    for k in range(1, len(values)):
        gap = values[k] - values[k - 1]
        for odd, rest in [(slice(k, None), slice(None, k)), (slice(None, k), slice(k, None))]:
            few = len(values[odd]) < ENDS and len(values[rest]) >= max(2, len(values[odd]))
            if not few or (values[odd] % 1).any():
                continue
            # With a code at each end, the other one must not count towards the span.
            inner = [values[rest]] + [values[rest][1:], values[rest][:-1]] * (len(values[rest]) > 3)
            apart = any(gap >= np.ptp(x) and (gap > 3 * np.diff(x).max() or not complete) for x in inner)
            if apart and counts[odd].max() >= 2 and counts[odd].sum() >= size / 1000:
                codes = ",".join(f"{x:g}" for x in values[odd])
                raise InputError(
                    f"The value {codes} occurs {counts[odd].sum():,.0f} times, far from the others "
                    f"({values[rest][0]:g} to {values[rest][-1]:g}). If it means no answer, give --missing={codes}; "
                    "if it is real, give --as-is."
                )


def check_scales(ranges: Ranges, spectrum: Spectrum) -> None:
    """A wide table's columns must share one scale."""
    seen = ranges.counts >= min(np.median(ranges.counts), 20)
    seen &= ranges.counts > 0
    low, high = (
        np.quantile(ranges.low[seen], 0.5, method="lower"),
        np.quantile(ranges.high[seen], 0.5, method="lower"),
    )
    span, spans = high - low, ranges.high - ranges.low
    whole = not (spectrum.values % 1).any() and span <= 100
    least = 3 if np.median(ranges.counts) >= 20 else 10  # A few answers may not span the scale.
    slack, narrow = (max(span, least), span / 4) if whole else (10 * span, span / 100)
    odd = (ranges.low < low - slack) | (ranges.high > high + slack)
    # Groups such as the sexes are coded from 0 or 1. An item that everyone rates 4 or 5 is narrow too, but is an item.
    telling = (ranges.counts >= 50) & np.isin(ranges.low, (0, 1)) if whole else ranges.counts >= 200
    odd |= telling & (spans > 0) & (spans <= narrow)
    if odd.any() and (whole or span > 0):
        if 2 * odd.sum() > len(odd) or len(set(zip(ranges.low[odd], ranges.high[odd], strict=True))) < odd.sum():
            check_missing_code(spectrum, int(ranges.counts.sum()))
        picked = np.flatnonzero(odd)[:10]
        listed = ", ".join(f"{ranges.names[k]!r} ({ranges.low[k]:g} to {ranges.high[k]:g})" for k in picked)
        raise InputError(
            f"Most columns run from {low:g} to {high:g}, but these are on another scale: {listed}. Leave out "
            "every column that is not an item with --drop, or pick the items with --items. Name a column of ids "
            "with --row, and a code for no answer with --missing. If all share one scale, give --as-is."
        )


def check_long(row_ids: ids.Ids, column_ids: ids.Ids, spectrum: Spectrum, size: int) -> None:
    """In a wide table read by position, the second column holds answers, just as the third does."""

    def like_values(side: ids.Ids) -> bool:
        if not isinstance(side, np.ndarray) or not spectrum.complete or len(side) > 21:
            return False
        return bool(spectrum.values[0] - 1 <= side[0] and side[-1] <= spectrum.values[-1] + 1)

    one_each, crowded = (len(row_ids) == size, like_values(row_ids) and size > 2 * len(row_ids) * len(column_ids))
    if like_values(column_ids) and (one_each or crowded):
        raise InputError(
            "The second column looks like answers and not like ids. If the table has one line per row and one "
            "column per item, give --wide. If it is long, name its columns with --row, --column and --value."
        )


def check_order(sources: Sequence[Source]) -> None:
    """When a table was cut into files, only the first may have its header, and the others must not be guessed at."""
    layouts = [(source.layout, source.description) for source in sources if source.layout]
    named = {len(x.names): text for x, text in layouts if x.has_header and (x.row, x.column) != (0, 1)}
    for layout, text in layouts:
        if not layout.has_header and (layout.items or layout.guessed) and len(layout.names) in named:
            raise InputError(
                f"Two files disagree on their columns. {named[len(layout.names)]}; but {text}. Give each file a "
                "header, or for a long table give the positions with --row, --column and --value."
            )


def check_unnamed_ids(sources: Sequence[Source]) -> None:
    """For a wide table with duplicates. If its column of ids has no name, they are probably no ids."""
    for source in sources:
        if (layout := source.layout) and layout.row is not None and not layout.names[layout.row]:
            raise InputError(
                f"A column without a name was taken for the ids, but it repeats ({source.description}). If it only "
                f"numbers the lines, give --drop {layout.row + 1}; if it does hold ids, --row {layout.row + 1}; and if "
                "the first line is data, --no-header."
            )
