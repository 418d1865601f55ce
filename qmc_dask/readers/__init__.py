"""Recognise whatever the user gives as data, and cut it into pieces for tasks to parse."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .. import ids, storage
from ..errors import InputError
from ..ids import BadCell, Coded
from ..locations import is_location
from ..observations import Labels, Observations
from . import delimited, files, matrices, netflix, parquet, tables, text, workbooks
from .headers import role_of
from .options import Options
from .triples import PIECE, Piece, Source, Triples, code_values, without_missing

__all__ = ["Options", "Piece", "Source", "Triples", "is_stored", "sources", "stream"]


def is_stored(data: Any) -> bool:
    """Whether data is ready as it is: observations, or the location of a store."""
    return isinstance(data, Observations) or (is_location(data) and storage.is_stored(data))


def size_on_disk(data: Any) -> int:
    """About how many bytes of raw files `data` names, once they are decompressed."""
    places = [x for x in (data if isinstance(data, list) else [data]) if is_location(x) and not storage.is_stored(x)]
    return sum(file.unpacked_size for place in places for file in files.expand(place))


def options_for(data: Any, **given: Any) -> Options:
    """The options given, and the levels that a pandas frame's own types declare."""
    options = Options(**given)
    if options.levels is None and not options.pairs and hasattr(data, "isetitem"):
        return replace(options, levels=tables.ordered_levels(data, options))
    return options


def sources(data: Any, options: Options, tasks: int = 1) -> Iterator[Source]:
    """Each input in `data`, in the order in which later entries replace earlier ones."""
    library = type(data).__module__.partition(".")[0]
    if isinstance(data, list | tuple) and data and all(is_location(x) or isinstance(x, Observations) for x in data):
        for item in data:
            yield from sources(item, options, -(-tasks // len(data)))
    elif is_location(data) and storage.is_stored(data):
        yield _observations(Observations.open(data), options)
    elif is_location(data):
        found = files.expand(data)
        yield from (_file(file, options, -(-tasks // len(found))) for file in found)
    elif isinstance(data, Observations):
        yield _observations(data, options)
    elif isinstance(data, tuple):
        yield matrices.columns(data, options, tasks)
    elif isinstance(data, np.ndarray):
        yield matrices.dense(data, options)
    elif library in ("scipy", "sparse"):
        yield matrices.sparse(data, options, tasks)
    elif library == "dask" and hasattr(data, "columns"):
        yield tables.dask_frame(data, options)
    elif hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__"):
        yield tables.frame(data if hasattr(data, "iloc") else pa.table(data), options, tasks)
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
    return text.Text.of(file, options), options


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
        return Source("empty", [])
    if matrices.is_matrix_market(head):
        return matrices.matrix_market(content, head, options, tasks)
    if netflix.is_netflix(head):
        return netflix.source(content, head, options)
    return delimited.Table.of(content, head, options).source(options, tasks)


def _observations(data: Observations, options: Options) -> Source:
    def piece(first: int, height: int) -> Piece:
        labels = data.labels._replace(long_ids=data.labels.long_ids[first : first + height])
        return Piece(_parse_block, (data.reader(first, first + height), labels, options), PIECE)

    return Source("observations", (piece(chunk.first, chunk.height) for chunk in data.chunks))


def _parse_block(read: Any, labels: Labels, options: Options) -> Triples:
    block = read()
    sides = (Coded(block.rows, ids.from_array(labels.long_ids)), Coded(block.columns, ids.from_array(labels.short_ids)))
    observed = block.values
    if len(labels.levels) and not options.pairs:
        observed = (
            pa.array(labels.levels).take(block.levels) if labels.levels.dtype == object else labels.levels[block.levels]
        )
    try:
        values = code_values(np.zeros(block.size) if options.pairs else observed, options)
    except BadCell as fault:
        raise InputError(f"In the observations, {fault.reason}.") from None
    return without_missing(Triples(*labels.orient(*sides), values, block.weights))
