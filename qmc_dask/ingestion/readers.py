"""Recognise whatever the user gives as data, and cut it into pieces for tasks to parse."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from qmc_dask.data.observations import Observations
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.parallel.runners import Runner
from qmc_dask.store import groups, locations
from qmc_dask.store.locations import is_location, is_url, locate

from . import formats, listing
from .candidates import Candidate
from .formats import frames, matrices, stores
from .options import Options
from .pieces import Source


def is_stored(data: Any) -> bool:
    """Whether data is ready as it is: observations, or the location of a store."""
    return isinstance(data, Observations) or (is_location(data) and groups.is_stored(data))


def places(data: Any) -> Iterator[str]:
    """The files and stores that `data` is read from."""
    for item in _items(data):
        if isinstance(item, Observations) and item.stored:
            yield item.stored.url
        elif is_location(item):
            given = locate(item)
            in_archive = is_url(given) and "::" in given
            if in_archive or locations.is_pipe(item) or groups.is_stored(item):
                yield given
            else:
                yield from (file.url for file in listing.expand(item))


def stores_in(data: Any) -> list[str]:
    """The manifests of the stores that `data` is read from."""
    return [f"{url}/zarr.json" for item in _items(data) if is_stored(item) for url in places(item)]


def size_on_disk(data: Any) -> int:
    """About how many bytes of raw files `data` names, once they are decompressed."""
    raw = [item for item in _items(data) if is_location(item) and not groups.is_stored(item)]
    return sum(file.unpacked_size for place in raw for file in listing.expand(place))


def options_for(data: Any, **given: Any) -> Options:
    """The options given, and the levels that a store or a pandas frame's own types declare."""
    options = Options.from_keywords(given)
    if options.levels is not None or options.wide or options.clicks:  # A wide table's census shows its types.
        return options
    if hasattr(data, "isetitem"):
        return replace(options, levels=frames.ordered_levels(data, options))
    return stores.with_what_they_declare([x for x in _items(data) if is_stored(x)], options)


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
    for source in chain(first, found):
        yield _of_clicks(source) if options.clicks else source


def _of_clicks(source: Source) -> Source:
    pieces = (piece._replace(parse=partial(_parse, Triples.as_clicks, piece.parse)) for piece in source.pieces)
    return source._replace(pieces=pieces, levels=(), has_intervals=False)


def _first_takers(found: Iterator[Source], names: set[str]) -> tuple[list[Source], set[str]]:
    """The sources up to the one by which each of these options is taken; and any options that none takes."""
    first = []
    while names and (source := next(found, None)):
        first.append(source)
        names = names - source.takes
    return first, names


def _items(data: Any) -> list[Any]:
    """The inputs in a list of them, however it is nested. A tuple of arrays is one input."""
    if isinstance(data, list) or (isinstance(data, tuple) and lists_inputs(data)):
        return [item for part in data for item in _items(part)]
    return [data]


def lists_inputs(data: Any) -> bool:
    return bool(data) and all(is_location(x) or isinstance(x, Observations) for x in data)


def _sources(data: Any, options: Options, tasks: int) -> Iterator[Source]:
    library = type(data).__module__.partition(".")[0]
    if isinstance(data, list | tuple) and lists_inputs(data):
        for item in data:
            yield from _sources(item, options, -(-tasks // len(data)))
    elif is_stored(data):
        yield stores.source(data, options)
    elif is_location(data):
        found = listing.expand(data)
        yield from (formats.source(Candidate(file, options, -(-tasks // len(found)))) for file in found)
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


def _as_they_are(triples: Triples) -> Triples:
    return triples


def stream(data: Any, options: Options, runner: Runner, use: Callable[[Triples], Any] = _as_they_are) -> Iterator[Any]:
    """``use(triples)`` for every piece of `data`, in order and in bounded memory."""
    pieces = (piece for source in sources(data, options, runner.slots()) for piece in source.pieces)
    jobs = ((piece.parse, *piece.arguments) for piece in pieces)
    if options.wide:
        yield from runner.each(operator.call, _numbered(runner.each(_parse, jobs, _as_they_are)), use)
    else:
        yield from runner.each(_parse, jobs, use)


def _numbered(pieces: Iterator[Triples]) -> Iterator[tuple[Triples]]:
    """Lines without ids are numbered across pieces, so each waits for those before it."""
    first_line = 0
    for triples in pieces:
        yield (triples.shifted(first_line)._replace(numbered=0),)
        first_line += triples.numbered


def _parse(use: Callable[[Triples], Any], parse: Callable[..., Triples], *arguments: Any) -> Any:
    return use(parse(*arguments))
