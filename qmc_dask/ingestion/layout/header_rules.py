"""Whether a table has a header: `RULES` are tried in order, and the first that gives a verdict decides.

Where the lines could mean two things, a rule refuses and names the option that settles it.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, folded, number

from .comments import is_comment
from .heads import Head
from .names import ends_in_id, is_name, names_ids, names_roles, plain_role

_UNCLEAR = "The first line could be a header or data. Say which with --header or --no-header."


class Verdict(NamedTuple):
    """The line that is the header, or else the first line of data."""

    line: int
    kind: Literal["header", "data", "field numbers"]


def mismatch(header: list[str], width: int) -> InputError:
    return InputError(
        f"The header has {len(header)} names, but the lines have {width} fields. "
        "Give it one name for each field, and put quotes around any value with a separator in it."
    )


def _header_if(condition: Any, head: Head) -> Verdict | None:
    return Verdict(head.top, "header") if condition else None


def numbers_the_fields(head: Head) -> Verdict | None:
    """pandas writes 0,1,2 above columns without names. As an entry, that line would be spelled like the others."""
    if head.options.header is not None or head.first != [str(k) for k in range(len(head.first))] or not head.body:
        return None
    for k in range(len(head.first)):
        cells = [line[k] for line in head.body if len(line) > k]
        like, unlike = (r"\d+", ".+") if k < 2 else (r"\d{1,3}", r"\d+\.0+|\d{4,}")
        if any(re.fullmatch(unlike, cell) for cell in cells) and not any(re.fullmatch(like, cell) for cell in cells):
            return Verdict(head.top, "field numbers")
    raise InputError(_UNCLEAR)


def has_too_many_names(head: Head) -> None:
    """Such a header would pass for a title, and the fields would be taken by position."""
    options, line = head.options, head.lines[0]
    above = head.grid[line - 1] if line and options.header is None else []
    is_overlong = len(above) > head.width and not is_comment(above) and (options.wide or all(map(plain_role, above)))
    if is_overlong and any(map(options.is_value, head.grid[line])):
        raise mismatch(above, head.width)


def is_said_to_have_none(head: Head) -> Verdict | None:
    return Verdict(head.lines[0], "data") if head.options.header is False else None


def holds_given_names(head: Head) -> Verdict | None:
    """Naming a column implies a header: the first line that holds the most of those names."""
    if not (wanted := head.options.column_names):
        return None
    held = [len(wanted & set(map(folded, head.grid[k]))) for k in head.lines[:20]]
    return Verdict(head.lines[held.index(max(held))], "header") if max(held) else None


def holds_known_names(head: Head) -> Verdict | None:
    """A title can fill a line, so they are sought down to the first entry; a name may happen to be a level too."""
    for k in head.lines:
        cells = head.grid[k]
        if all(number(cell) is None for cell in cells) and names_roles(cells, head.options):
            return Verdict(k, "header")
        if all(cells[:3]) and any(map(head.options.is_value, cells)):
            break
    return None


def is_said_to_have_one(head: Head) -> Verdict | None:
    return _header_if(head.options.header, head)


def numbers_the_fields_after_an_index(head: Head) -> Verdict | None:
    return _header_if(head.first == ["", *map(str, range(len(head.first) - 1))], head)


def has_names_above_numbers(head: Head) -> Verdict | None:
    """Two words, one of them a known name, stand above columns of numbers, whatever else the line holds."""
    words = [cell for k, cell in enumerate(head.first) if is_name(cell, head.options) and head.holds_values(k)]
    return _header_if(len(words) > 1 and any(plain_role(word) or ends_in_id(word) for word in words), head)


def starts_with_a_value(head: Head) -> Verdict | None:
    return Verdict(head.top, "data") if any(map(head.options.is_value, head.first)) else None


def starts_with_two_words(head: Head) -> Verdict | None:
    """Pairs have no values to go by. Words that do not recur head them if they are known names, or above numbers."""
    options = head.options
    if not (options.pairs or (options.may_lack_values and (options.clicks or len(head.first) == 2))):
        return None
    if any(cell in (line[k] for line in head.body if len(line) > k) for k, cell in enumerate(head.first[:2])):
        return Verdict(head.top, "data")
    if any(plain_role(cell) or names_ids(cell) for cell in head.first):
        return Verdict(head.top, "header")
    are_numbers = [head.holds_values(0), head.holds_values(1)]
    is_little_evidence = not all(are_numbers) and len(head.body) < 5
    if any(are_numbers) and (head.first[0] == head.first[-1] or is_little_evidence):
        raise InputError(_UNCLEAR)
    return Verdict(head.top, "header" if any(are_numbers) else "data")


def names_the_value(head: Head) -> Verdict | None:
    """A line without numbers may also be an entry with no value, or with a word that other lines have too."""
    if len(head.first) < 3 or folded(head.first[2]) in head.options.meanings:
        return None
    return _header_if(all(head.first[2:3] != cells[2:3] for cells in head.body), head)


def is_mostly_names(head: Head) -> Verdict | None:
    _, *items = head.first
    return _header_if(2 * sum(is_name(cell, head.options) for cell in items) >= len(items), head)


def names_the_ids(head: Head) -> Verdict | None:
    return _header_if(head.first[0] and names_ids(head.first[0]), head)


def numbers_the_items(head: Head) -> Verdict | None:
    """Distinct whole numbers are the ids of items if they lie off the scale below them, or follow an empty corner."""
    corner, *items = head.first
    numbers = [x for x in map(number, items) if x is not None and x % 1 == 0]
    if len(numbers) < len(items) or len(set(head.first)) < len(head.first):
        return None
    below = {x for cell in {cell for cells in head.body for cell in cells[1:]} if (x := number(cell)) is not None}
    low, high = min(below, default=0.0), max(below, default=0.0)
    outside = [x for x in numbers if not low <= x <= high]
    margin = max(5, high - low)  # A few lines may not span the scale.
    is_far = len(head.body) >= 8 or any(not low - margin <= x <= high + margin for x in outside)
    is_mostly_outside = 2 * len(outside) >= len(numbers)
    if not corner or (is_far and is_mostly_outside):
        return Verdict(head.top, "header")
    if is_mostly_outside or (len(numbers) > 1 and (np.diff(numbers) == 1).all()):
        raise InputError(_UNCLEAR)
    return None


def is_data(head: Head) -> Verdict:
    return Verdict(head.top, "data")


class Rule(NamedTuple):
    judge: Callable[[Head], Verdict | None]
    tables: Literal["long", "wide", "all"]
    example: str  # A table that it decides, with / between the lines. A test holds each rule to its example.
    options: Options = Options()


RULES = (
    Rule(numbers_the_fields, "long", "0,1,2 / ann,tea,4"),
    Rule(has_too_many_names, "all", "user,item,rating,time / 1,2,4 / 1,3,5"),
    Rule(is_said_to_have_none, "all", "user,item,rating", Options(header=False)),
    Rule(holds_given_names, "all", "a,b,c / wer,was,note / ann,tea,4", Options(value="note")),
    Rule(holds_known_names, "long", "Our,taste,test / user,item,rating / ann,tea,4"),
    Rule(is_said_to_have_one, "all", "1,2,3 / ann,tea,4", Options(header=True)),
    Rule(numbers_the_fields_after_an_index, "long", ",0,1,2 / 0,ann,tea,4"),
    Rule(has_names_above_numbers, "all", "user,film title,2024 / 1,2,4"),
    Rule(starts_with_a_value, "long", "ann,tea,4"),
    Rule(starts_with_two_words, "long", "wer,was / 1,2", Options(pairs=True)),
    Rule(names_the_value, "long", "wer,was,note / ann,tea,4"),
    Rule(is_mostly_names, "wide", "wer,q1,q2 / ann,4,5", Options(wide=True)),
    Rule(names_the_ids, "wide", "id,1,2 / ann,4,5", Options(wide=True)),
    Rule(numbers_the_items, "wide", "wer,101,205 / ann,4,5", Options(wide=True)),
    Rule(is_data, "all", "ann,tea,NA / bob,tea,4"),
)


def decide(head: Head) -> Verdict:
    applicable = "all", "wide" if head.options.wide else "long"
    verdicts = (rule.judge(head) for rule in RULES if rule.tables in applicable)
    return next(filter(None, verdicts))
