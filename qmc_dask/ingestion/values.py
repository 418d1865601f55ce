"""From columns of cells to numbers, and to triples."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded, as_column, code_text, matches, to_numpy
from qmc_dask.data.levels import Levels
from qmc_dask.data.triples import Triples
from qmc_dask.errors import MAX_LEVELS, InputError
from qmc_dask.kernels import assembly

from .options import Options, folded, number

MAX_LISTED = 12  # Words that a message offers as levels.
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


def long_triples(rows: Any, columns: Any, values: Any, weights: Any, options: Options) -> Triples:
    """Triples from equally long columns. `values` is None for pairs."""
    row_ids, column_ids = ids.code_ids(rows), ids.code_ids(columns)
    if values is None:
        return Triples(row_ids, column_ids, no_values(len(row_ids.codes)))
    triples = Triples(row_ids, column_ids, code_values(values, options))
    if weights is not None:
        amounts = code_values(weights, Options(decimal=options.decimal)).decoded()
        observed = ~np.isnan(triples.values.distinct)[triples.values.codes]
        if (faulty := observed & ~((amounts >= 0) & (amounts < 1e30))).any():
            raise BadCell(int(faulty.argmax()), "a weight must be a number from 0 to 1e30")
        triples = triples._replace(weights=amounts.astype(np.float32))
    kept = triples.without_missing()
    return kept.trimmed() if kept.missing else kept


def no_values(size: int) -> Coded:
    """What stands for the values of pairs."""
    return Coded(np.zeros(size, np.uint32), np.zeros(1))


def code_values(values: Any, options: Options) -> Coded:
    """A column of values as floats, with NaN for those that are missing."""
    column = as_column(values)
    if isinstance(column, pa.DictionaryArray) and _holds_numbers(column.type.value_type):
        column = column.dictionary_decode()
    if isinstance(column, pa.Array) and _holds_numbers(column.type) and not options.declared.are_words:
        column = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if isinstance(column, np.ndarray) and options.declared.are_words:
        column = pa.array(column, from_pandas=True)
    if isinstance(column, pa.Array):
        text = code_text(column)
        coded = Coded(text.codes, _parse(text, options))
    else:
        coded = _code_numbers(column)
        codes = np.array(options.missing_numbers, column.dtype if column.dtype.kind == "f" else float)
        coded.distinct[np.isin(coded.distinct, codes)] = np.nan
    coded.refuse(abs(coded.distinct) > 1e150, "the value {} is too large to be used")
    if options.refused:
        values, reason = options.refused
        coded.refuse(np.isin(coded.distinct, values), reason)
    return _on_levels(coded, options.declared) if options.declared and not options.declared.are_words else coded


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


def _parse(text: Coded, options: Options) -> np.ndarray:
    """The distinct strings as numbers. Arrow takes the plain ones, which may be millions."""
    cells, are_words = text.distinct, options.declared.are_words
    cells = cells if are_words else _with_points(text, options.decimal)
    is_plain = pc.match_substring_regex(cells, "^$." if are_words else _NUMBER)
    plain, values = to_numpy(is_plain), np.empty(len(cells))
    values[plain] = to_numpy(cells.filter(is_plain).cast(pa.float64()))
    others = text.distinct.filter(pc.invert(is_plain)).to_pylist()
    values[~plain] = [_meaning(cell, options) for cell in others]
    if are_words:
        text.refuse(values == np.inf, f"{{}} is not one of the levels {options.declared}")
        return values
    values[np.isin(values, options.missing_numbers)] = np.nan
    if not np.isfinite(values).any():
        words = sorted(cell for cell in others if folded(cell) not in options.meanings)[:MAX_LISTED]
        hint = f"put them in order, lowest first, in place of {options.advise('levels', words)}"
        text.refuse(values == np.inf, f"the values are text, such as {{}}; {hint}")
    text.refuse(values == np.inf, "the value {} is not a number; if it means no answer, name it with --missing")
    return values + 0.0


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
    return pc.replace_substring(cells, ",", ".")


def _meaning(cell: str, options: Options) -> float:
    """A cell that is not a plain number. Infinity marks one that has no meaning."""
    if folded(cell) in options.meanings:
        return options.meanings[folded(cell)]
    value = None if options.declared.are_words else number(cell)
    return np.inf if value is None else value


def check_lengths(columns: tuple[Any, ...]) -> int:
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise InputError(f"Rows, columns and values must be equally long, but their lengths are {lengths}.")
    return lengths[0]
