"""Recognise whatever the user gives as data, and cut it into pieces for tasks to parse."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.data.observations import Observations
from qmc_dask.errors import InputError
from qmc_dask.store import groups
from qmc_dask.store.locations import is_location, is_url, locate

from . import files, listing, text
from .formats import delimited, frames, jsonlines, matrices, netflix, parquet, stores, workbooks
from .layout.headers import role_of
from .options import OF_SOME_SOURCES, TABLE, Options
from .values import Piece, Source, Triples

__all__ = ["Options", "Piece", "Source", "Triples", "is_stored", "places", "sources", "stream"]


def is_stored(data: Any) -> bool:
    """Whether data is ready as it is: observations, or the location of a store."""
    return isinstance(data, Observations) or (is_location(data) and groups.is_stored(data))


def places(data: Any) -> list[str]:
    """The files and stores that `data` is read from."""
    found = []
    for item in _items(data):
        if isinstance(item, Observations):
            found += [item.stored.url] if item.stored else []
        elif is_location(item):
            given = locate(item)
            in_archive = is_url(given) and "::" in given
            is_whole = in_archive or listing.is_pipe(item) or groups.is_stored(item)
            found += [given] if is_whole else [file.url for file in listing.expand(item)]
    return found


def size_on_disk(data: Any) -> int:
    """About how many bytes of raw files `data` names, once they are decompressed."""
    raw = [item for item in _items(data) if is_location(item) and not groups.is_stored(item)]
    return sum(file.unpacked_size for place in raw for file in listing.expand(place))


def options_for(data: Any, **given: Any) -> Options:
    """The options given, and the levels that a store or a pandas frame's own types declare."""
    options = Options(**given)
    if options.levels is not None or options.pairs:
        return options
    if hasattr(data, "isetitem"):
        return replace(options, levels=frames.ordered_levels(data, options))
    return replace(options, levels=stores.declared_levels([x for x in _items(data) if is_stored(x)], options))


def idle_options(data: Any, given: dict[str, Any]) -> set[str]:
    """The names of those options that no source in `data` takes."""
    options = options_for(data, **given)
    return _first_takers(_sources(data, options, 1), options.particular)[1]


def sources(data: Any, options: Options, tasks: int = 1) -> Iterator[Source]:
    """Each input in `data`, in the order in which later entries replace earlier ones.

    An option that none of them takes is refused before any is read.
    """
    found = _sources(data, options, tasks)
    first, idle = _first_takers(found, options.particular)
    if idle:
        flags = " and ".join(f"--{name}" for name in sorted(idle))
        raise InputError(f"{flags} would have no effect on this input ({first[0].description}). Leave that out.")
    yield from chain(first, found)


def _first_takers(found: Iterator[Source], names: set[str]) -> tuple[list[Source], set[str]]:
    """The sources up to the one by which each of these options is taken; and any options that none takes."""
    first = []
    while names and (source := next(found, None)):
        first.append(source)
        names = names - source.takes
    return first, names


def _items(data: Any) -> list[Any]:
    """The inputs in a list of them, however it is nested. A tuple of arrays is one input."""
    if isinstance(data, list) or (isinstance(data, tuple) and _lists_inputs(data)):
        return [item for part in data for item in _items(part)]
    return [data]


def _lists_inputs(data: Any) -> bool:
    return bool(data) and all(is_location(x) or isinstance(x, Observations) for x in data)


def _sources(data: Any, options: Options, tasks: int) -> Iterator[Source]:
    library = type(data).__module__.partition(".")[0]
    if isinstance(data, list | tuple) and _lists_inputs(data):
        for item in data:
            yield from _sources(item, options, -(-tasks // len(data)))
    elif is_stored(data):
        yield stores.source(data, options)
    elif is_location(data):
        found = listing.expand(data)
        yield from (_file(file, options, -(-tasks // len(found))) for file in found)
    elif isinstance(data, tuple):
        yield matrices.columns(data, options, tasks)
    elif isinstance(data, np.ndarray):
        yield matrices.array(data, options, tasks)
    elif library in ("scipy", "sparse"):
        yield matrices.sparse(data, options, tasks)
    elif library == "dask" and hasattr(data, "columns"):
        yield frames.dask_frame(data, options)
    elif hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__"):
        yield frames.frame(data if hasattr(data, "iloc") else pa.table(data), options, tasks)
    else:
        raise InputError(
            f"Cannot read data of type {type(data).__name__}. Give a path, a (rows, columns, values) tuple, "
            "a data frame, a NumPy array or a sparse matrix."
        )


def stream(data: Any, options: Options, runner: Any, then: Any = None) -> Iterator[Any]:
    """Every piece of `data` as triples, in order and in bounded memory, or `then(triples)` of each."""
    pieces = (piece for source in sources(data, options, runner.slots()) for piece in source.pieces)
    if options.wide:  # Lines without ids are numbered across pieces, so each waits for those before it.
        offset = 0
        for triples in runner.each(_parse, ((None, piece.parse, *piece.arguments) for piece in pieces)):
            yield then(triples.shifted(offset)) if then else triples.shifted(offset)
            offset += triples.unnamed
    else:
        yield from runner.each(_parse, ((then, piece.parse, *piece.arguments) for piece in pieces))


def as_text(file: files.File, options: Options) -> tuple[text.Text, Options]:
    """A text file, or a workbook's sheet as one, and the options that then apply."""
    if file.suffix in files.WORKBOOKS:
        return text.Text(workbooks.sheet_as_text(file, options), "utf-8"), replace(options, separator="\t")
    return text.Text(file, options.encoding), options


def _parse(then: Any, parse: Any, *arguments: Any) -> Any:
    return then(parse(*arguments)) if then else parse(*arguments)


def _file(file: files.File, options: Options, tasks: int) -> Source:
    try:
        source = _recognise(file, options, tasks)
    except (InputError, pa.ArrowException) as error:
        raise InputError(str(error) if file.name in str(error) else f"{file.name}: {error}") from None
    return source._replace(description=f"{file.name}: {source.description}")


def _recognise(file: files.File, options: Options, tasks: int) -> Source:
    if file.suffix in files.PARQUET:
        return parquet.source(file, options)
    if file.suffix in (".npy", ".npz"):
        return matrices.numpy_file(file, options, tasks)
    named = (options.row, options.column, options.value)
    if keys := [key for key, _ in file.partition if key in named or role_of(key) in ("row", "column", "value")]:
        raise InputError(f"Its column {keys[0]!r} is only in its folder's name, which is read for Parquet alone.")
    content, options = as_text(file, options)
    head = content.head()
    if not head.strip(b" \t\r\n,;"):
        return Source("empty", [], takes=OF_SOME_SOURCES)
    if matrices.is_matrix_market(head):
        return matrices.matrix_market(content, head, options, tasks)
    if netflix.is_netflix(head):
        return netflix.source(content, head, options)
    if jsonlines.is_json(head):
        return jsonlines.source(content, head, options, tasks)
    source = delimited.Table.of(content, head, options).source(options, tasks)
    return source._replace(takes=TABLE | {"header", "sheet"}) if file.suffix in files.WORKBOOKS else source
