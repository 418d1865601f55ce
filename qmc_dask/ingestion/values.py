"""From columns of cells to numbers, and to triples."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids, intervals
from qmc_dask.data.cells import BadCell, Coded, as_column, code_text, matches, to_numpy
from qmc_dask.data.levels import Levels
from qmc_dask.data.triples import Triples
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import group

from .options import Options, folded
from .times import read_times

MAX_LISTED = 12  # Words that a message offers as levels.
DOUBTFUL = frozenset(["na", "n/a", "none"])  # These blanks may also be answers.
PADDED = "^0[0-9]{2,}$"
_INFINITY = "(?i:inf|infinity|∞)$"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def long_triples(rows: Any, columns: Any, values: Any, weights: Any, options: Options, times: Any = None) -> Triples:
    """Triples from equally long columns. `values` is None for pairs, and for intervals holds both ends."""
    row_ids, column_ids = ids.code_ids(rows), ids.code_ids(columns)
    if values is None:
        coded = no_values(len(row_ids.codes))
    elif options.has_intervals:
        coded = _code_intervals(values, options)
    else:
        coded = code_by_column(column_ids, values, options) if options.scales else code_values(values, options)
    triples = Triples(row_ids, column_ids, coded)
    if times is not None:
        triples = triples._replace(times=read_times(times, is_strict=options.time is not None))
    if weights is not None:
        amounts = code_values(weights, Options(decimal=options.decimal)).decoded()
        observed = ~np.isnan(triples.values.distinct)[triples.values.codes]
        if (faulty := observed & ~((amounts >= 0) & (amounts < 1e30))).any():
            raise BadCell(int(faulty.argmax()), "a weight must be a number from 0 to 1e30")
        triples = triples._replace(weights=amounts.astype(np.float32))
    kept = triples.without_missing()
    return kept.trimmed() if kept.missing else kept


def no_values(size: int) -> Coded:
    """What stands for the values of pairs and clicks."""
    return Coded(np.zeros(size, np.uint32), np.ones(1))


def code_values(values: Any, options: Options) -> Coded:
    """A column of values as floats, with NaN for those that are missing."""
    column = as_column(values)
    if isinstance(column, pa.DictionaryArray) and _holds_numbers(column.type.value_type):
        column = column.dictionary_decode()
    if isinstance(column, pa.Array) and _holds_numbers(column.type) and not options.declared.are_words:
        column = _as_floats(column)
    if isinstance(column, np.ndarray) and options.declared.are_words:
        column = pa.array(column, from_pandas=True)
    if isinstance(column, pa.Array):
        text = code_text(column)
        coded = Coded(text.codes, _parse(text, options))
    else:
        coded = _code_numbers(column)
        codes = np.array(options.missing_numbers, column.dtype if column.dtype.kind == "f" else float)
        coded.distinct[np.isin(coded.distinct, codes)] = np.nan
    return _checked(coded, options)


def _checked(coded: Coded, options: Options) -> Coded:
    coded.refuse(abs(coded.distinct) > 1e150, "the value {} is too large to be used")
    if options.refused:
        values, reason = options.refused
        coded.refuse(np.isin(coded.distinct, values), reason)
    return _on_levels(coded, options.declared) if options.declared and not options.declared.are_words else coded


def code_on_scale(values: Any, name: Any, options: Options) -> Coded:
    """As `code_values`, for the column of this id among `options.scales`."""
    if str(name) not in options.scales.by_name:
        raise BadCell(0, f"no scale is known for {str(name)!r}, as it was not among the columns that were fitted")
    scale = options.scales[name]
    is_closed = scale.levels.declared or not scale.has_mean  # Otherwise new data may have numbers between the old.
    return code_values(values, replace(options, types=None, levels=scale.levels if is_closed else None))


def code_by_column(column_ids: Coded, values: Any, options: Options) -> Coded:
    """The same, for entries in any columns."""
    cells, numbers = as_column(values), np.full(len(column_ids.codes), np.nan)
    starts, order = group(column_ids.codes, len(column_ids.distinct))
    for name, entries in zip(ids.to_array(column_ids.distinct), np.split(order, starts[1:-1]), strict=True):
        try:
            if len(entries) and str(name) not in options.scales.left_alone:
                numbers[entries] = code_on_scale(cells.take(entries), name, options).decoded()
        except BadCell as fault:
            raise BadCell(int(entries[fault.position]), fault.reason) from None
    return Coded(np.arange(len(numbers), dtype=np.uint32), numbers)


def _code_intervals(ends: tuple[Any, Any], options: Options) -> Coded:
    """One that is open at both ends is missing."""
    lower, upper = _ends(ends[0], -np.inf, options), _ends(ends[1], np.inf, options)
    if (is_empty := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        at = int(is_empty.argmax())
        raise BadCell(at, f"no value lies between the lower end {lower[at]:g} and the upper end {upper[at]:g}")
    lower[np.isinf(lower) & np.isinf(upper)] = np.nan
    return Coded(np.arange(len(lower), dtype=np.uint32), intervals.between(lower, upper))


def _ends(cells: Any, if_blank: float, options: Options) -> np.ndarray:
    """Ends may be infinite, as no value can."""
    column = as_column(cells)
    if isinstance(column, pa.Array) and not _holds_numbers(column.type):
        text = code_text(column)
        signs = matches(text.distinct, rf"^\+?{_INFINITY}") * 1 - matches(text.distinct, f"^[-−]{_INFINITY}")
        signs, column = signs[text.codes], pc.replace_substring_regex(text.decoded(), f"^[-−+]?{_INFINITY}", "")
    else:
        column = _as_floats(column) if isinstance(column, pa.Array) else column.astype(float)
        signs, column = np.sign(column) * np.isinf(column), np.where(np.isinf(column), np.nan, column)
    numbers = code_values(column, options).decoded()
    return np.select([signs > 0, signs < 0, np.isnan(numbers)], [np.inf, -np.inf, if_blank], numbers)


def numbers_and_text(column: Any, options: Options, are_labels: bool = False) -> tuple[Coded, Coded | None]:
    """As `code_values`, but a word is NaN too. If there are any, the column's text comes beside, with only them.

    Words include what may or may not be a blank, and digits that a number would not keep, as in a postal code.
    """
    if isinstance(column, np.ndarray) or _holds_numbers(getattr(column.type, "value_type", column.type)):
        return code_values(column, options), None
    text = code_text(column.view(pa.timestamp(column.type.unit)) if pa.types.is_duration(column.type) else column)
    numbers = _numbers_in(text, options, are_labels)
    named = set(map(folded, options.selection("missing")))
    is_word = (numbers == np.inf) | matches(text.distinct, f"(?i)^({'|'.join(DOUBTFUL - named) or '$.'})$")
    is_word |= ~np.isnan(numbers) & matches(text.distinct, PADDED)
    words = Coded(text.codes, pc.if_else(pa.array(is_word), text.distinct, "")) if is_word.any() else None
    return _checked(Coded(text.codes, np.where(is_word, np.nan, numbers)), options), words


def _as_floats(column: Any) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _on_levels(coded: Coded, levels: Levels) -> Coded:
    """Each number as the level that it equals but for rounding, as in float32."""
    nearest = levels.numbers[levels.nearest(coded.distinct)]
    outside = abs(coded.distinct - nearest) > 1e-6 * np.diff(levels.numbers).min() + 1e-7 * abs(nearest)
    coded.refuse(outside, f"the value {{}} is not one of the levels {levels}")
    return Coded(coded.codes, np.where(np.isnan(coded.distinct), np.nan, nearest))


def _holds_numbers(kind: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(test(kind) for test in tests)


def _code_numbers(column: np.ndarray) -> Coded:
    wide = column if column.dtype == np.int64 else column.astype(float, copy=False)
    codes, distinct = assembly.encode(wide, 2 * MAX_LEVELS) or (np.arange(len(wide), dtype=np.uint32), wide)
    return Coded(codes, distinct + 0.0)  # A copy in floats, in which −0 has become 0.


def _numbers_in(text: Coded, options: Options, are_labels: bool = False) -> np.ndarray:
    """The distinct strings as numbers, or infinity for none. Arrow takes the plain ones, which may be millions."""
    cells, are_words = text.distinct, options.declared.are_words
    cells = cells if are_words or are_labels else _with_points(text, options.decimal)
    is_plain = pc.match_substring_regex(cells, "^$." if are_words else _NUMBER)
    plain, values = to_numpy(is_plain), np.empty(len(cells))
    values[plain] = to_numpy(cells.filter(is_plain).cast(pa.float64()))
    others = text.distinct.filter(pc.invert(is_plain)).to_pylist()
    values[~plain] = [options.meaning(cell) for cell in others]
    if are_labels:  # As in 1,3 for two answers that were ticked.
        values[matches(cells, ",") & ~np.isnan(values)] = np.inf
    if not are_words:
        values[np.isin(values, options.missing_numbers)] = np.nan
    return values + 0.0


def _parse(text: Coded, options: Options) -> np.ndarray:
    values = _numbers_in(text, options)
    if options.declared.are_words:
        text.refuse(values == np.inf, f"{{}} is not one of the levels {options.declared}")
    if not np.isfinite(values).any() and not options.scales:
        words = sorted(text.distinct.filter(values == np.inf).to_pylist())[:MAX_LISTED]
        hint = f"put them in order, lowest first, in place of {options.advise('levels', words)}"
        text.refuse(values == np.inf, f"the values are text, such as {{}}; {hint}")
    text.refuse(values == np.inf, "the value {} is not a number; if it means no answer, name it with --missing")
    return values


def _with_points(text: Coded, decimal: str | None) -> Any:
    """The distinct strings with a point for decimals and no mark for thousands."""
    cells, (mark, group) = text.distinct, ",." if decimal == "," else ".,"
    if (marked := matches(cells, f"[{group}]")).any():
        grouped = matches(cells, rf"^[+-]?[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+([{mark}][0-9]*)?$")
        if decimal:
            stray = marked & ~grouped & matches(cells, "^[+-]?[.,]*[0-9][0-9.,]*$")
            text.refuse(stray, f"the value {{}} does not have the decimal mark {mark!r} that --decimal names")
            cells = pc.replace_substring(cells, group, "")
        elif (grouped == marked).all():
            text.refuse(grouped, "the comma in {} may mark decimals or thousands; say which with --decimal")
        elif matches(cells, "^[+-]?[0-9]+,[0-9]+$").any():
            pointed, by_thousands = (
                matches(cells, f"^[+-]?{x}$") for x in (r"[0-9.]*\.[0-9]+", r"[1-9][0-9]{0,2}\.[0-9]{3}")
            )
            if (pointed == by_thousands).all():
                text.refuse(pointed, "the point in {} may mark decimals or thousands; say which with --decimal")
    return pc.replace_substring(cells, ",", ".")


def check_lengths(columns: tuple[Any, ...]) -> int:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"Rows, columns and values must be equally long, but their lengths are {lengths}.")
    return lengths[0]
