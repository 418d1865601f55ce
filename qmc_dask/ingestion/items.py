"""The cells of a wide table's items as numbers: on one scale, on each one's own, or while those are unknown."""

import shlex
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.data.cells import BadCell, Coded, as_column, matches
from qmc_dask.data.census import Census
from qmc_dask.data.triples import concatenate
from qmc_dask.errors import MAX_LEVELS

from .options import Options, folded
from .values import code_on_scale, code_values, numbers_and_text


class Item(NamedTuple):
    name: str  # Its id as text.
    heading: str  # By which the options know it.
    cells: Any


def read_items(items: list[Item], options: Options) -> tuple[Coded, Census | None]:
    """Their columns end to end, with a census if the options ask for one."""
    if options.takes_census:
        return _with_census(items, options)
    parts = []
    for run in ([item] for item in items) if options.scales else _runs(items):
        with _naming_the_column(run, options):
            cells = _joined(run)
            parts.append(code_on_scale(cells, run[0].name, options) if options.scales else code_values(cells, options))
    return concatenate(parts), None


def _with_census(items: list[Item], options: Options) -> tuple[Coded, Census]:
    """Words are blanks among the values, and are counted in the census."""
    parts, words, n_words = [], dict[str, Counter[str]](), 0
    labelled = {folded(str(name)) for name, scale in options.given_scales.items() if not scale.is_ordered}
    for run in _runs(items, labelled):
        with _naming_the_column(run, options):
            numbers, text = numbers_and_text(_joined(run), options, folded(run[0].heading) in labelled)
        parts.append(numbers)
        if text:
            is_word = matches(text.distinct, ".")
            words |= _words_of(run, text, is_word)
            n_words += int(np.count_nonzero(is_word[text.codes]))
    values, names = concatenate(parts), np.array([item.name for item in items], object)
    orders = {item.name: order for item in items if (order := _order_of(item.cells))}
    census = Census.of(names, values.decoded().reshape(len(items), -1), words, orders)
    return values, replace(census, has_empty_cells=census.sizes.sum() + n_words < len(values.codes))


def _runs(items: list[Item], labelled: Container[str] = ()) -> Iterator[list[Item]]:
    """Neighbours of one type are read together, as there may be thousands."""

    def kind(item: Item) -> Any:
        cell_type = item.cells.type if isinstance(item.cells, pa.Array) else item.cells.dtype.str
        return cell_type, folded(item.heading) in labelled

    return (list(run) for _, run in groupby(items, kind))


def _joined(run: list[Item]) -> Any:
    columns = [item.cells for item in run]
    if len(columns) == 1:
        return columns[0]
    return as_column(pa.chunked_array(columns)) if isinstance(columns[0], pa.Array) else np.concatenate(columns)


def _words_of(run: list[Item], text: Coded, is_word: np.ndarray) -> dict[str, Counter[str]]:
    found = {}
    for item, codes in zip(run, text.codes.reshape(len(run), -1), strict=True):
        distinct, counts = np.unique(codes[is_word[codes]], return_counts=True)
        words = Counter[str]()
        for word, count in zip(text.distinct.take(distinct[: MAX_LEVELS + 1]).to_pylist(), counts, strict=False):
            words[word] += int(count)
        if words:
            found[item.name] = words
    return found


def _order_of(cells: Any) -> list[str]:
    is_ordered = isinstance(cells, pa.DictionaryArray) and cells.type.ordered
    return [word.strip() for word in cells.dictionary.to_pylist() if isinstance(word, str)] if is_ordered else []


@contextmanager
def _naming_the_column(run: list[Item], options: Options) -> Iterator[None]:
    try:
        yield
    except BadCell as fault:
        column, line = divmod(fault.position, max(len(run[0].cells), 1))
        heading = run[column].heading
        advice = f". If that column is not an item, give {options.advise('drop', [heading])}"
        if options.scales and "not a number" in fault.reason:
            typed = shlex.quote(f"{heading}=unordered")
            advice = f". If it is an answer, give --types {typed}, or list the levels there{advice}"
        raise BadCell(line, f"in column {heading!r}, {fault.reason}" + ("" if options.refused else advice)) from None
