"""What the user may say about how to read a source."""

import csv
import math
import re
import shlex
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from qmc_dask.data.levels import Levels
from qmc_dask.data.scales import KINDS, Scale, Scales
from qmc_dask.errors import MAX_LEVELS, InputError

BLANKS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "none", "?", "."])
_GROUPED = re.compile(r"[+-]?[0-9]{1,3}([.,][0-9]{3})+[.,][0-9]+")  # As in 1,250.5 or 1.250,5.

# The options that only some sources take. The others concern values, which every source has.
TABLE = frozenset(
    ["row", "column", "value", "lower", "upper", "weight", "time", "wide", "items", "drop", "types", "decimal"]
)
OF_SOME_SOURCES = TABLE | {"separator", "encoding", "header", "sheet"}
KEYWORDS = OF_SOME_SOURCES | {"levels", "missing", "as_is", "clicks"}


def folded(text: str) -> str:
    """Text as it is compared: in any letter case, and however its accents are encoded."""
    return unicodedata.normalize("NFC", text).casefold()


def loosely(word: str) -> str:
    """An answer as it is compared, if it is not found as `folded`: in any width too, and without a final stop."""
    return folded(unicodedata.normalize("NFKC", word)).rstrip(". ") or word


def spelled(value: float) -> str:
    """A number as the user can type it back."""
    return repr(float(value)).removesuffix(".0")


def number(text: str) -> float | None:
    """The finite number that a cell spells, with a decimal point or comma, if it spells one."""
    try:
        value = float(text.replace(",", ".").replace("−", "-").replace("_", " "))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _words(given: Any) -> list[str]:
    """A list, one item, or items separated by commas, as a list of strings."""
    if given is None:
        return []
    if isinstance(given, str):  # Quotes keep a comma inside an item.
        given = next(csv.reader([given], skipinitialspace=True)) or [""]
    items = [given] if np.isscalar(given) else given
    return [str(item).strip() for item in items]


@dataclass(frozen=True)
class Options:
    """How to read a source. Every function that reads data takes these as keywords.

    Columns are given by name, or by position counting from 1.

    Attributes
    ----------
    row, column, value, weight
        The columns of a long table. In a wide table, `row` is the column of ids.
    lower, upper
        In place of `value`: the ends of an interval that holds it. A blank or infinite end is open.
    time
        The column of times: numbers, or dates with the year first. One that is named and spelled as such is found
        without this. Of two entries for one pair the later counts, and `split` can go by them.
    clicks
        Keep only that entries are there, unless their value is 0. Two columns, or all ones, are clicks without this.
    wide
        One line per row and one column per item, as in a survey.
    items, drop
        The columns of a wide table to use, or to leave out. ``"A1:O5"`` is a range.
    types
        For a wide table: the scales of some columns, as in ``{"age": "continuous", "mood": ["low", "high"]}``. A kind
        is binary, ordinal, count, continuous or unordered. With this, or "auto", every column has its own scale.
    levels
        Every possible value, in order, if all columns share one scale. Text values in a long table need it.
    missing
        Values that mean "not observed", beside blanks and NA.
    separator, decimal, encoding, header, sheet
        Settle what is otherwise recognised.
    as_is
        Accept values that stand apart from the scale, and take columns of numbers to share one scale.
    """

    row: str | int | None = None
    column: str | int | None = None
    value: str | int | None = None
    weight: str | int | None = None
    wide: bool = False
    items: str | Sequence[str | int] | None = None
    drop: str | Sequence[str | int] | None = None
    levels: str | Sequence[Any] | np.ndarray | Levels | None = None
    missing: str | float | Sequence[Any] | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None
    as_is: bool = False
    lower: str | int | None = None
    upper: str | int | None = None
    types: Mapping[Any, str | Sequence[Any]] | str | Sequence[str] | None = None
    time: str | int | None = None
    clicks: bool = False

    # The package sets the rest, and users cannot.
    pairs: bool = False  # Only ids are wanted.
    needs_values: bool = False  # Two columns cannot be clicks.
    by_line: bool = False  # A wide table's rows are its lines, whatever ids they have.
    refused: tuple[Sequence[float], str] | None = None  # Values whose line is sought, and what is wrong with them.
    takes_census: bool = False  # A wide table's scales are unknown, so words are counted and not refused.
    scales: Scales = field(default_factory=Scales)  # Once they are known.

    def __post_init__(self) -> None:
        if self.wide and (idle := sorted(self.particular & {"column", "value", "lower", "upper", "weight", "time"})):
            raise InputError(f"A wide table takes --row, --items and --drop, and not --{idle[0]}.")
        if self.has_intervals and (None in (self.lower, self.upper) or self.particular & {"value"} or self.declared):
            raise InputError("Intervals need both --lower and --upper, and take neither --value nor --levels.")
        if self.types is not None and self.declared:
            raise InputError("--levels puts all columns on one scale, and --types each on its own. Give only one.")
        if self.clicks and (self.has_intervals or self.types is not None or self.declared):
            raise InputError("Clicks have no values, so they take no --levels, --types, --lower or --upper.")
        _ = self.given_scales
        if not self.wide and (self.items is not None or self.drop is not None):
            raise InputError("--items and --drop pick the columns of a wide table: add --wide.")
        if self.items is not None and not self.selection("items"):
            raise InputError("--items names no column.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark is '.' or ',', not {self.decimal!r}.")
        if self.levels is not None:
            _check_levels(self.declared)

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Options:
        """The options that a user gave to a function."""
        if unknown := [name for name in given if name not in KEYWORDS]:
            raise InputError(f"There is no option called {unknown[0]!r}. `help(qmc_dask.Options)` lists those of data.")
        return cls(**{**given, "wide": True} if given.get("types") is not None else given)

    @property
    def has_intervals(self) -> bool:
        return (self.lower, self.upper) != (None, None)

    @property
    def may_lack_values(self) -> bool:
        """Whether entries that have only ids will do."""
        wants_values = self.needs_values or self.wide or self.declared or self.has_intervals or self.value is not None
        return self.pairs or not wants_values

    @cached_property
    def given_scales(self) -> dict[str | int, Scale]:
        """`types`, which the command line spells ``age=continuous`` or ``mood=low,high``."""
        if isinstance(self.types, Mapping):
            return {name: _scale(name, kind) for name, kind in self.types.items()}
        listed = [self.types] if isinstance(self.types, str) else self.types or []
        pairs = (str(item).rpartition("=") for item in listed if item != "auto")
        return {name: _scale(name, kind) for name, _, kind in pairs}

    @cached_property
    def declared(self) -> Levels:
        """The levels given, as numbers if all are, and otherwise as words."""
        if isinstance(self.levels, Levels):  # A column's own, whose words may look like numbers.
            return replace(self.levels, declared=True)
        words = _words(self.levels)
        numbers = [number(word) for word in words]
        return Levels.of(words if None in numbers else numbers, declared=self.levels is not None)

    @cached_property
    def meanings(self) -> dict[str, float]:
        """What each word, in lower case, stands for: the position of a text level, or NaN for missing."""
        named = self.declared.tolist() if self.declared.are_words else []
        levels = {folded(word): float(level) for level, word in enumerate(named)}
        return dict.fromkeys(BLANKS, math.nan) | levels | dict.fromkeys(map(folded, _words(self.missing)), math.nan)

    @cached_property
    def _loose_levels(self) -> dict[str, float]:
        return {loosely(word): self.meanings[folded(word)] for word in self.declared.tolist() if isinstance(word, str)}

    def meaning(self, cell: str) -> float:
        """Of a cell that is not a plain number. Infinity marks one that has none."""
        if folded(cell) in self.meanings:
            return self.meanings[folded(cell)]
        if self.declared.are_words:
            return self._loose_levels.get(loosely(cell), math.inf)
        return math.inf if (value := number(cell)) is None else value

    @cached_property
    def missing_numbers(self) -> list[float]:
        return [value for value in map(number, _words(self.missing)) if value is not None]

    def is_value(self, cell: str) -> bool:
        """Whether a cell could be an observed value."""
        if number(cell) is not None or _GROUPED.fullmatch(cell):
            return True
        return not math.isnan(self.meanings.get(folded(cell), math.nan))

    def selection(self, name: str) -> list[str]:
        return _words(getattr(self, name))

    @property
    def checks_values(self) -> bool:
        """Whether the values are to be checked for strays, all together. Declared levels leave no doubt."""
        return not (self.as_is or self.clicks or self.declared or self.scales or self.has_intervals)

    @property
    def needs_census(self) -> bool:
        return self.wide and not (self.pairs or self.clicks or self.declared or self.scales or self.scales.left_alone)

    @property
    def particular(self) -> set[str]:
        """The names of the options given that only some sources take."""
        given = {name for name in OF_SOME_SOURCES if getattr(self, name) is not None}
        return given if self.wide else given - {"wide"}

    @cached_property
    def column_names(self) -> set[str]:
        """The columns that are given by name, folded. A table must have a header to have them."""
        listed = [end for item in self.selection("items") + self.selection("drop") for end in (item, *item.split(":"))]
        given = [self.row, self.column, self.value, self.lower, self.upper, self.weight, self.time, *listed]
        given += self.given_scales
        return {folded(name.strip()) for name in given if isinstance(name, str) and number(name) is None} - {""}

    def advise(self, name: str, more: Iterable[str]) -> str:
        """A flag that adds to a list, with what is in it already, ready to be pasted into a command."""
        items = ['"' + x.replace('"', '""') + '"' if "," in x else x for x in (*self.selection(name), *map(str, more))]
        joint = "=" if name == "missing" else " "  # A negative code would otherwise pass for a flag.
        return f"--{name}{joint}{shlex.quote(','.join(items))}"


def _scale(name: Any, given: str | Sequence[Any]) -> Scale:
    if name != "" and isinstance(given, str) and folded(given.strip()) in KINDS:
        return Scale(folded(given.strip()))
    if name == "" or len(_words(given)) < 2:
        raise InputError(
            f"--types takes NAME=KIND, where the kind is one of {', '.join(KINDS)}, or the column's levels in order. "
            f"{given!r} is neither."
        )
    levels = Options(levels=given).declared.whole_if_possible()
    return Scale("binary" if len(levels) == 2 else "ordinal", levels)


def _check_levels(levels: Levels) -> None:
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise InputError(f"There must be from 2 to {MAX_LEVELS} levels, not {len(levels)}.")
    if len({folded(str(level)) for level in levels.tolist()}) < len(levels):
        raise InputError("A level is given twice.")
    if (np.diff(levels.numbers) < 0).any():
        raise InputError("Levels that are numbers must be given in rising order.")
