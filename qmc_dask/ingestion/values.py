"""What every reader yields: pieces that parse to (row, column, value) triples."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.data.ids import BadCell, Coded
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.kernels import assembly

from .options import Options, folded, number

if TYPE_CHECKING:
    from .layout.roles import Layout

PIECE = 2_000_000  # Entries that one task parses.
MAX_LISTED = 12  # Words that a message offers as levels.
NONE = np.empty(0, np.float32)
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


class Triples(NamedTuple):
    """Entries in input order. Values are floats; text levels are their positions."""

    rows: Coded
    columns: Coded
    values: Coded
    weights: np.ndarray = NONE
    missing: int = 0
    unnamed: int = 0  # Lines of a wide table without ids. They are numbered from 0 within the piece.
    fields: tuple[int, ...] = ()  # Where the items of a wide table without a header stand in its lines.
    mirrored: int = 0  # Entries that a symmetric matrix implies, and does not list.

    @property
    def size(self) -> int:
        return len(self.rows.codes)

    def shifted(self, offset: int) -> "Triples":
        """With unnamed lines numbered from `offset`."""
        return self._replace(rows=Coded(self.rows.codes, self.rows.distinct + offset)) if self.unnamed else self


class Piece(NamedTuple):
    """``parse(*arguments)`` gives triples. Only the first argument may be a lazy Dask value."""

    parse: Callable[..., Triples]
    arguments: tuple[Any, ...]
    size: int  # About how many entries.


class Source(NamedTuple):
    """One input, recognised but not yet read."""

    description: str
    pieces: Iterable[Piece]
    shape: tuple[int, int] | None = None  # For a matrix, whose ids are positions.
    layout: "Layout | None" = None  # For a table.
    expected: int | None = None  # Entries that a header promises.
    takes: frozenset[str] = frozenset()  # Which of the options `OF_SOME_SOURCES` it obeys.
    levels: Sequence[float] = ()  # For a store, which may have some that no entry uses.


def share(size: int, tasks: int, most: int = PIECE, least: int = 2**16) -> int:
    """How much of an input goes into one piece, so that every task gets one."""
    return max(1, min(most, max(least, size // tasks + least // 16)))


def long_triples(rows: Any, columns: Any, values: Any, weights: Any, options: Options) -> Triples:
    """Triples from equally long columns. `values` is None for pairs."""
    coded = ids.code_ids(rows), ids.code_ids(columns)
    if values is None:
        return Triples(*coded, Coded(np.zeros(len(coded[0].codes), np.uint32), np.zeros(1)))
    triples = Triples(*coded, code_values(values, options))
    if weights is not None:
        given = code_values(weights, Options(decimal=options.decimal))
        amounts = given.distinct[given.codes]
        observed = ~np.isnan(triples.values.distinct)[triples.values.codes]
        if (faulty := observed & ~((amounts >= 0) & (amounts < 1e30))).any():
            raise BadCell(int(faulty.argmax()), "a weight must be a number from 0 to 1e30")
        triples = triples._replace(weights=amounts.astype(np.float32))
    kept = without_missing(triples)
    return kept._replace(rows=kept.rows.trimmed(), columns=kept.columns.trimmed()) if kept.missing else kept


def without_missing(triples: Triples) -> Triples:
    """Drop and count the entries with no value or no weight."""
    blank = np.isnan(triples.values.distinct)
    if not blank.any() and triples.weights.all():
        return triples
    keep = ~assembly.take(blank, triples.values.codes) & (triples.weights > 0 if len(triples.weights) else True)
    rows, columns, values = (Coded(side.codes[keep], side.distinct) for side in triples[:3])
    weights = triples.weights[keep] if len(triples.weights) else NONE
    missing = triples.missing + triples.size - len(rows.codes)
    return triples._replace(rows=rows, columns=columns, values=values.trimmed(), weights=weights, missing=missing)


def concatenate(parts: list[Coded]) -> Coded:
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(len(part.distinct) for part in parts)]).astype(np.uint32)
    codes = np.concatenate([part.codes + offset for part, offset in zip(parts, offsets, strict=False)])
    return Coded(codes, ids.concatenate([part.distinct for part in parts]))


def join(parts: list[Triples]) -> Triples:
    """Consecutive triples as one."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(part.unnamed for part in parts)])
    parts = [part.shifted(int(offset)) for part, offset in zip(parts, offsets, strict=False)]
    rows, columns, values = (concatenate(list(side)) for side in zip(*(part[:3] for part in parts), strict=True))
    weighted = any(len(part.weights) for part in parts)
    weights = np.concatenate([weights_of(part) for part in parts]) if weighted else NONE
    fields = parts[0].fields if all(part.fields == parts[0].fields for part in parts) else ()
    missing, mirrored = sum(part.missing for part in parts), sum(part.mirrored for part in parts)
    return Triples(rows, columns, values, weights, missing, int(offsets[-1]), fields, mirrored)


def weights_of(triples: Triples) -> np.ndarray:
    return triples.weights if len(triples.weights) else np.ones(triples.size, np.float32)


def code_values(values: Any, options: Options) -> Coded:
    """A column of values as floats, with NaN for those that are missing."""
    column = ids.as_column(values)
    if isinstance(column, pa.DictionaryArray) and _holds_numbers(column.type.value_type):
        column = column.dictionary_decode()
    if isinstance(column, pa.Array) and _holds_numbers(column.type) and options.declared.dtype != object:
        column = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if isinstance(column, np.ndarray) and options.declared.dtype == object:
        column = pa.array(column, from_pandas=True)
    if isinstance(column, pa.Array):
        text = ids.code_text(column)
        coded = Coded(text.codes, _parse(text, options))
    else:
        coded = _code_numbers(column)
        codes = np.array(options.missing_numbers, column.dtype if column.dtype.kind == "f" else float)
        coded.distinct[np.isin(coded.distinct, codes)] = np.nan
    coded.refuse(abs(coded.distinct) > 1e150, "the value {} is too large to be used")
    if options.refused:
        values, reason = options.refused
        coded.refuse(np.isin(coded.distinct, values), reason)
    if len(levels := options.declared) and levels.dtype != object:
        nearest = levels[nearest_level(coded.distinct, levels)]
        outside = abs(coded.distinct - nearest) > 1e-6 * np.diff(levels).min() + 1e-7 * abs(nearest)
        coded.refuse(outside, f"the value {{}} is not one of the levels {', '.join(f'{x:g}' for x in levels)}")
        coded = Coded(coded.codes, np.where(np.isnan(coded.distinct), np.nan, nearest))
    return coded


def nearest_level(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)


def _holds_numbers(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def _code_numbers(column: np.ndarray) -> Coded:
    wide = column if column.dtype == np.int64 else column.astype(float, copy=False)
    codes, distinct = assembly.encode(wide, 2 * MAX_LEVELS) or (np.arange(len(wide), dtype=np.uint32), wide)
    return Coded(codes, distinct + 0.0)  # A copy in floats, in which −0 has become 0.


def _parse(text: Coded, options: Options) -> np.ndarray:
    """The distinct strings as numbers. Arrow takes the plain ones, which may be millions."""
    cells, named = text.distinct, options.declared.dtype == object
    cells = cells if named else _with_points(text, options.decimal)
    is_plain = pc.match_substring_regex(cells, "^$." if named else _NUMBER)
    plain, values = ids.to_numpy(is_plain), np.empty(len(cells))
    values[plain] = ids.to_numpy(cells.filter(is_plain).cast(pa.float64()))
    others = text.distinct.filter(pc.invert(is_plain)).to_pylist()
    values[~plain] = [_meaning(cell, options) for cell in others]
    if not named:
        values[np.isin(values, options.missing_numbers)] = np.nan
    if named:
        text.refuse(
            values == np.inf,
            "{} is not one of the levels " + ", ".join(options.declared),
        )
    elif not np.isfinite(values).any():
        words = sorted(cell for cell in others if folded(cell) not in options.meanings)[:MAX_LISTED]
        hint = f"put them in order, lowest first, in place of {options.advise('levels', words)}"
        text.refuse(values == np.inf, f"the values are text, such as {{}}; {hint}")
    text.refuse(values == np.inf, "the value {} is not a number; if it means no answer, name it with --missing")
    return values + 0.0


def _with_points(text: Coded, decimal: str | None) -> Any:
    """The distinct strings with a point for decimals and no mark for thousands."""
    cells, (mark, group) = text.distinct, ",." if decimal == "," else ".,"
    if (marked := ids.matches(cells, f"[{group}]")).any():
        grouped = ids.matches(cells, rf"^[+-]?[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+([{mark}][0-9]*)?$")
        if decimal:
            stray = marked & ~grouped & ids.matches(cells, "^[+-]?[.,]*[0-9][0-9.,]*$")
            text.refuse(stray, f"the value {{}} does not have the decimal mark {mark!r} that --decimal names")
            cells = pc.replace_substring(cells, group, "")
        elif (grouped == marked).all():
            text.refuse(grouped, "the comma in {} may mark decimals or thousands; say which with --decimal")
    return pc.replace_substring(cells, ",", ".")


def _meaning(cell: str, options: Options) -> float:
    """A cell that is not a plain number. Infinity marks one that has no meaning."""
    if folded(cell) in options.meanings:
        return options.meanings[folded(cell)]
    value = None if options.declared.dtype == object else number(cell)
    return np.inf if value is None else value


def check_lengths(columns: tuple[Any, ...]) -> int:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"Rows, columns and values must be equally long, but their lengths are {lengths}.")
    return lengths[0]
