"""The distinct values of the data, and the one rule for a value that stands apart from their scale."""

import math
import shlex
import warnings
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from qmc_dask.data import intervals
from qmc_dask.data.census import ENDS
from qmc_dask.data.levels import MOST_LEVELS_BY_DEFAULT
from qmc_dask.data.triples import Triples
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.ingestion.options import Options, spelled
from qmc_dask.kernels import assembly

MOST_STRAYS = 8  # At each end of a scale whose values are all known.
SKIP = 1.9  # A gap of more than so many steps skips a value.
EXPECTED = 5  # A gap that should hold so many observations is empty by chance less than once in a hundred.


class Histogram(NamedTuple):
    """Distinct values and their counts: all of them, or if they are not `complete` a few at each end."""

    values: np.ndarray
    counts: np.ndarray
    size: int
    complete: bool = True

    @classmethod
    def of(cls, triples: Triples) -> Histogram:
        values, counts = triples.values.distinct, assembly.count(triples.values.codes, len(triples.values.distinct))
        values, counts = values[counts > 0], counts[counts > 0]
        if intervals.are_intervals(values):
            return cls(np.zeros(1), np.zeros(1), triples.size, complete=False)
        if len(values) > 4096 and assembly.encode(values, MAX_LEVELS) is None:
            inner = values
            for _ in range(ENDS):
                inner = inner[(inner > inner.min()) & (inner < inner.max())]
            ends = (values < inner.min()) | (values > inner.max())
            return cls.merge([cls(values[ends], counts[ends], triples.size, complete=False)])
        return cls.merge([cls(values, counts, triples.size)])

    @classmethod
    def among(cls, values: np.ndarray) -> Histogram:
        return cls.merge([cls(values, np.ones(len(values)), len(values))])

    @classmethod
    def merge(cls, parts: Sequence[Histogram]) -> Histogram:
        values, codes = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(codes, np.concatenate([part.counts for part in parts]), len(values))
        size = sum(part.size for part in parts)
        if all(part.complete for part in parts) and len(values) <= MAX_LEVELS:
            return cls(values, counts, size)
        ends = np.unique(np.r_[:ENDS, len(values) - ENDS : len(values)].clip(0, len(values) - 1))
        return cls(values[ends], counts[ends], size, complete=False)

    def part(self, start: int, stop: int) -> Histogram:
        return self._replace(values=self.values[start:stop], counts=self.counts[start:stop])

    @property
    def next_count(self) -> float:
        """How often a further value at the top should occur, if the counts went on as they end."""
        return float(self.counts[-1] * min(1, self.counts[-1] / self.counts[-2]))

    def mirrored(self) -> Histogram:
        return self._replace(values=-self.values[::-1], counts=self.counts[::-1])


class Strays(InputError):
    """Values that stand apart. `ingest` reads again to find the line on which the first of them stands."""

    def __init__(self, values: list[float], reason: str, column: str | None = None) -> None:
        super().__init__(values, reason, column)
        self.values, self.reason, self.column = values, reason, column

    def __str__(self) -> str:
        return self.reason.replace("{}", spelled(self.values[0]), 1)


def check_strays(histogram: Histogram, options: Options, column: str | None = None) -> None:
    """Refuse values beyond the ends of the scale, which are codes for no answer or slips of the hand.

    The histogram is of all the data, or of the `column` with this heading.
    """
    if (span := _scale_within(histogram)) is None:
        return
    scale, strays = histogram.part(*span).values, np.delete(histogram.values, slice(*span)).tolist()
    others = f" (of {', '.join(map(spelled, strays))})" if len(strays) > 1 else ""
    advice = options.advise("missing", map(spelled, strays))
    if_real = "--as-is" if column is None else f"--types {shlex.quote(f'{column}=continuous')}"
    raise Strays(
        strays,
        f"the value {{}}{others} stands apart from the scale of {spelled(scale[0])} to {spelled(scale[-1])}. "
        f"If it is a slip, correct it; if it means no answer, give {advice}; and if it is real, give {if_real}",
        column,
    )


def warn_of_rare_end(histogram: Histogram, options: Options) -> None:
    """A code may also lie next to the scale, as 0 does to 1 to 4. Only its count hints at that: a warning must do."""
    if not (histogram.complete and 4 <= len(histogram.values) <= MOST_LEVELS_BY_DEFAULT):
        return
    for end, neighbour, next_one in ((0, 1, 2), (-1, -2, -3)):
        count, beside, beyond = histogram.counts[[end, neighbour, next_one]]
        thinning = min(beside / beyond, 1) ** 2  # A real tail falls faster and faster, but by degrees.
        if beside >= 20 and count < thinning * beside / 4:
            value = spelled(histogram.values[end])
            counts = ", ".join(
                f"{spelled(x)}: {n:.0f}" for x, n in zip(histogram.values, histogram.counts, strict=True)
            )
            warnings.warn(
                f"The level {value} is far rarer than the next (counts: {counts}). "
                f"If it means no answer, give {options.advise('missing', [value])}; if it is real, --levels says so.",
                stacklevel=2,
            )


def _scale_within(histogram: Histogram) -> tuple[int, int] | None:
    """Where the scale starts and stops among the values, if any stand apart from it."""
    values, n = histogram.values, len(histogram.values)
    if n < 3:
        return None

    def is_scale(start: int, stop: int) -> bool:
        scale, below, above = histogram.part(start, stop), histogram.part(0, start), histogram.part(stop, n)
        return (start == 0 or _is_apart_below(scale, below)) and (stop == n or _is_apart(scale, above))

    reach, steps = MOST_STRAYS if histogram.complete else ENDS - 1, np.diff(values)
    gaps = (np.flatnonzero(steps > SKIP * steps.min()) + 1).tolist()
    starts, stops = [0, *(k for k in gaps if k <= reach)], [*(k for k in gaps if k >= n - reach), n]
    found = [(start, stop) for start, stop in product(starts, stops) if 2 <= stop - start < n and is_scale(start, stop)]
    innermost = [(a, b) for a, b in found if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in found)]
    # Between 1, 2 and 7, 8, 9 the scale is the part nearer to zero.
    return min(innermost, key=lambda span: abs(values[span[0]] + values[span[1] - 1]), default=None)


def _is_apart_below(scale: Histogram, below: Histogram) -> bool:
    """Low ratings are often few, and no code lies between zero and a scale, so a gap above such values is let pass."""
    if below.values[-1] > 0:
        return False
    return _is_negative_code(scale, below) or _is_apart(scale.mirrored(), below.mirrored())


def _is_apart(scale: Histogram, above: Histogram) -> bool:
    """Whether the gap above a scale is too wide to be one of its steps, and too empty to be a thin tail."""
    gap = above.values[0] - scale.values[-1]
    if len(above.values) > len(scale.values) and np.ptp(above.values) >= gap:  # They are a scale themselves.
        return False
    return _is_far(scale, above, gap) or _breaks_even_steps(scale, above, gap)


def _is_far(scale: Histogram, above: Histogram, gap: float) -> bool:
    """As 99 is from 0 to 10. Heavy tails have such gaps too, so a rare value must lie much further off."""
    span = np.ptp(scale.values)
    if gap < span or (scale.complete and gap <= 3 * np.diff(scale.values).max()):
        return False
    if scale.next_count >= 2 and scale.size >= 20:  # A tail would have thinned out.
        return True
    is_frequent = above.counts.max() >= 2 and above.counts.sum() >= scale.size / 1000
    tail_spans = 10 if scale.complete and len(scale.values) <= MOST_LEVELS_BY_DEFAULT else 1000
    is_past_any_tail = gap >= tail_spans * span and above.counts.sum() < scale.counts.sum() / 2
    return bool(not (above.values % 1).any() and (is_frequent or is_past_any_tail))


def _breaks_even_steps(scale: Histogram, above: Histogram, gap: float) -> bool:
    """The more even steps there are, the less a longer one can follow: 0 to 3 and 5 is a scale; 1 to 5 and 7 is not."""
    steps = np.diff(scale.values)
    skips_zero = scale.values[-1] < 0 < above.values[0]  # `_is_negative_code` judges that.
    if skips_zero or not (scale.complete and np.allclose(steps, steps[0])):
        return False
    length = gap / steps[0]
    return length > SKIP and round(length * len(steps), 6) > 6 and _is_empty(length, scale.next_count, above)


def _is_negative_code(scale: Histogram, below: Histogram) -> bool:
    """As −1 is below 1 to 3. A scale that only skips zero, such as −2, −1, 1, 2, is the same on either side."""
    if not below.values[-1] < 0 <= scale.values[0] or (below.values % 1).any():
        return False
    is_other_half = np.isin(scale.values[scale.values > 0], -below.values).all()
    length = (scale.values[0] - below.values[-1]) / np.diff(scale.values).min()
    return not is_other_half and length > SKIP and _is_empty(length, scale.mirrored().next_count, below)


def _is_empty(length: float, edge_count: float, strays: Histogram) -> bool:
    """Whether the first values that a gap of so many steps skips should have occurred, by the counts on either side."""
    skipped = min(length - 1, 3)
    return bool(skipped * math.sqrt(edge_count * strays.counts.max()) >= EXPECTED)
