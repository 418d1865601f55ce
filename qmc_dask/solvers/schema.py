"""Nested records of arrays and numbers, to and from storage without pickle."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from qmc_dask.parallel.blocks import Blocks, join_rows
from qmc_dask.store.groups import Draft, Stored

Record = TypeVar("Record", bound=tuple[Any, ...])


def leaves(record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Every array and number in a NamedTuple, by dotted name. Blocks of rows are joined, one array at a time."""
    if isinstance(record, Blocks):
        for named in zip(*(leaves(piece, prefix) for piece in record.collect()), strict=True):
            yield named[0][0], join_rows([array for _, array in named])
    elif hasattr(record, "_fields"):
        for name, value in zip(record._fields, record, strict=True):
            yield from leaves(value, f"{prefix}.{name}")
    else:
        yield prefix, record


def write(draft: Draft, record: Any, prefix: str) -> dict[str, str]:
    """Write a record's arrays. Its numbers are returned for the manifest, as text since some are infinite."""
    numbers = {}
    for name, value in leaves(record, prefix):
        if isinstance(value, np.ndarray):
            draft.write(name, value)
        else:
            numbers[name] = json.dumps(value.item() if isinstance(value, np.generic) else value)
    return numbers


def read(stored: Stored, kind: Any, prefix: str, spread: Callable[[Any], Any] | None = None) -> Any:
    """The inverse of `write`, guided by the record's annotations. `spread` makes `Blocks` from joined rows."""
    if get_origin(kind) is Blocks and spread is not None:
        return spread(read(stored, get_args(kind)[0], prefix))
    if hasattr(kind, "_fields"):
        return kind(*(read(stored, hint, f"{prefix}.{name}", spread) for name, hint in get_type_hints(kind).items()))
    return stored.read(prefix) if prefix in stored.entries else json.loads(stored.meta["numbers"][prefix])
