"""The distinct values of the data, and the one rule for a value that stands apart from their scale."""

import math
import warnings
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ..errors import MAX_LEVELS, InputError
from ..kernels import assembly
from .options import Options, spelled
from .triples import Triples

STRAYS = 3  # At most so many values stand apart at each end, as the codes 7, 8 and 9 do.
ENDS = STRAYS + 1  # Of real values, so many are kept at each end.
FEW = 21  # With up to so many distinct values, each would be fitted as a level.


class Spectrum(NamedTuple):
    """Distinct values and their counts: all of them, or if they are not `complete` a few at each end."""

    values: np.ndarray
    counts: np.ndarray
    size: int
    complete: bool = True

    @classmethod
    def of(cls, triples: Triples) -> "Spectrum":
        values, counts = triples.values.distinct, assembly.count(triples.values.codes, len(triples.values.distinct))
        values, counts = values[counts > 0], counts[counts > 0]
        if len(values) > 4096 and assembly.encode(values, MAX_LEVELS) is None:
            inner = values
            for _ in range(ENDS):
                inner = inner[(inner > inner.min()) & (inner < inner.max())]
            ends = (values < inner.min()) | (values > inner.max())
            return cls.merge([cls(values[ends], counts[ends], triples.size, complete=False)])
        return cls.merge([cls(values, counts, triples.size)])

    @classmethod
    def among(cls, values: np.ndarray) -> "Spectrum":
        return cls.merge([cls(values, np.ones(len(values)), len(values))])

    @classmethod
    def merge(cls, parts: Sequence["Spectrum"]) -> "Spectrum":
        values, codes = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(codes, np.concatenate([part.counts for part in parts]), len(values))
        size = sum(part.size for part in parts)
        if all(part.complete for part in parts) and len(values) <= MAX_LEVELS:
            return cls(values, counts, size)
        ends = np.unique(np.r_[:ENDS, len(values) - ENDS : len(values)].clip(0, len(values) - 1))
        return cls(values[ends], counts[ends], size, complete=False)

    def part(self, start: int, stop: int) -> "Spectrum":
        return self._replace(values=self.values[start:stop], counts=self.counts[start:stop])

    def mirrored(self) -> "Spectrum":
        return self._replace(values=-self.values[::-1], counts=self.counts[::-1])


class Strays(InputError):
    """Values that stand apart. `ingest` reads again to find the line on which the first of them stands."""

    def __init__(self, values: list[float], reason: str) -> None:
        super().__init__(values, reason)
        self.values, self.reason = values, reason

    def __str__(self) -> str:
        return self.reason.format(spelled(self.values[0]))


def check_strays(spectrum: Spectrum, options: Options) -> None:
    """Refuse values beyond the ends of the scale, which are codes for no answer or slips of the hand."""
    if (span := _scale_within(spectrum)) is None:
        return
    scale, strays = spectrum.part(*span).values, np.delete(spectrum.values, slice(*span)).tolist()
    others = f", among {' and '.join(map(spelled, strays))}" if len(strays) > 1 else ""
    advice = options.advise("missing", map(spelled, strays)).replace("{", "{{").replace("}", "}}")
    raise Strays(
        strays,
        f"the value {{}}{others} stands apart from the scale of {spelled(scale[0])} to {spelled(scale[-1])}. "
        f"If it is a slip, correct it; if it means no answer, give {advice}; and if it is real, give --as-is",
    )


def warn_of_rare_end(spectrum: Spectrum, options: Options) -> None:
    """A code may also lie next to the scale, as 0 does to 1 to 4. Only its count hints at that: a warning must do."""
    if not (spectrum.complete and 4 <= len(spectrum.values) <= FEW):
        return
    for end, neighbour, next_one in ((0, 1, 2), (-1, -2, -3)):
        count, beside, beyond = spectrum.counts[[end, neighbour, next_one]]
        # The tail of a real scale thins out by degrees.
        if beside >= 20 and count < beside / 3 and beside > beyond * 2 / 3:
            value = spelled(spectrum.values[end])
            counts = ", ".join(f"{spelled(x)}: {n:.0f}" for x, n in zip(spectrum.values, spectrum.counts, strict=True))
            warnings.warn(
                f"The level {value} is far rarer than the next (counts: {counts}). "
                f"If it means no answer, give {options.advise('missing', [value])}; if it is real, --levels says so.",
                stacklevel=2,
            )


def _scale_within(spectrum: Spectrum) -> tuple[int, int] | None:
    """Where the scale starts and stops among the values, if any stand apart from it."""
    values, n = spectrum.values, len(spectrum.values)

    def holds(start: int, stop: int) -> bool:
        scale, below, above = spectrum.part(start, stop), spectrum.part(0, start), spectrum.part(stop, n)
        apart_below = not start or _is_negative_code(scale, below) or _is_apart(scale.mirrored(), below.mirrored())
        return apart_below and (stop == n or _is_apart(scale, above))

    trimmed = product(range(STRAYS + 1), range(n - STRAYS, n + 1))
    found = [(start, stop) for start, stop in trimmed if 2 <= stop - start < n and holds(start, stop)]
    innermost = [(a, b) for a, b in found if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in found)]
    # Between 1, 2 and 7, 8, 9 the scale is the part nearer to zero.
    return min(innermost, key=lambda span: abs(values[span[0]] + values[span[1] - 1]), default=None)


def _is_apart(scale: Spectrum, above: Spectrum) -> bool:
    """Whether the gap above a scale is too wide to be one of its steps, and too empty to be a thin tail."""
    gap, steps = above.values[0] - scale.values[-1], np.diff(scale.values)
    if len(above.values) > len(scale.values) and np.ptp(above.values) >= gap:  # They are a scale themselves.
        return False
    return _is_far(scale, above, gap) or (
        scale.complete and _breaks_even_steps(steps, gap) and _is_empty(gap / steps[-1], scale.counts[-1], above)
    )


def _is_far(scale: Spectrum, above: Spectrum, gap: float) -> bool:
    """As 99 is from 0 to 10. Heavy tails have such gaps too, so one rare value must lie much further off."""
    span, is_whole = np.ptp(scale.values), not (above.values % 1).any()
    if gap < span or (scale.complete and gap <= 3 * np.diff(scale.values).max()):
        return False
    scale_ends_here = scale.counts[-1] >= 3
    is_frequent = above.counts.max() >= 2 and above.counts.sum() >= scale.size / 1000
    beyond_any_tail = gap >= span * (10 if scale.complete and len(scale.values) <= FEW else 1000)
    return bool(scale_ends_here or (is_whole and (is_frequent or beyond_any_tail)))


def _breaks_even_steps(steps: np.ndarray, gap: float) -> bool:
    """The more even steps there are, the less a longer one can follow: 1, 2, 3, 5 is a scale; 1 to 5 and 7 is not."""
    length = gap / steps[-1]
    return bool(np.allclose(steps, steps[-1]) and length > 1.9 and length * len(steps) > 6.1)


def _is_negative_code(scale: Spectrum, below: Spectrum) -> bool:
    """As −1 is below 1 to 3. A scale that skips zero, such as −2, −1, 1, 2, has as many values on either side."""
    if not below.values[-1] < 0 <= scale.values[0] or (below.values % 1).any():
        return False
    length = (scale.values[0] - below.values[-1]) / np.diff(scale.values).min()
    return len(scale.values) > len(below.values) and length > 1.9 and _is_empty(length, scale.counts[0], below)


def _is_empty(length: float, edge_count: float, strays: Spectrum) -> bool:
    """Whether a gap of so many steps should hold five observations or more, by the counts on either side of it."""
    return min(length - 1, 3) * math.sqrt(edge_count * strays.counts.max()) >= 5
