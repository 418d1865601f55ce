"""The parts from which schemas are written.

A schema gives each array and number of a record the name under which it is stored. So a field can be renamed, moved
or regrouped in memory, and stored models and checkpoints never notice. The names are listed in docs/formats.md.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qmc_dask.kernels.vectors import Array
from qmc_dask.parallel import storing
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.store.arrays import FEW_LINES, StoredArray
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.lazy import LazyArray

type Named = Iterator[tuple[str, Any]]
_EMPTY = np.empty((0, 0), np.float32)


@dataclass(frozen=True)
class Source:
    """Where a record is restored from."""

    values: Mapping[str, Any]  # Numbers and arrays by their stored names. An array may be a `StoredArray`.
    lazy_from: float = math.inf  # An array of so many lines is left in storage.
    problem: Any = None  # By which `InBlocks` cuts its arrays.

    @classmethod
    def of(cls, stored: Stored, lazy_from: float = math.inf, problem: Any = None) -> Source:
        """The inverse of `write`, for a manifest that has its result as `numbers`."""
        numbers = {name: json.loads(text) for name, text in stored.meta["numbers"].items()}
        return cls(numbers | {name: stored.array(name) for name in stored.entries}, lazy_from, problem)

    @property
    def lazily(self) -> Source:
        """For what tasks will read."""
        return replace(self, lazy_from=FEW_LINES + 1)

    def get(self, name: str) -> Any:
        value = self.values[name]
        is_read = isinstance(value, StoredArray) and (len(value) < self.lazy_from or not value.size)
        return np.asarray(value) if is_read else value


class Field:
    """Its methods take the `prefix` of the record that it belongs to."""

    def names(self, prefix: str) -> list[str]:
        """Those that are always stored."""
        raise NotImplementedError

    def flatten(self, value: Any, prefix: str) -> Named:
        raise NotImplementedError

    def restore(self, source: Source, prefix: str) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Value(Field):
    """An array, a number or a truth value."""

    name: str
    codes: Mapping[Any, Any] = field(default_factory=dict)  # For a number: any values that are stored as others.

    def names(self, prefix: str) -> list[str]:
        return [f"{prefix}.{self.name}"]

    def flatten(self, value: Any, prefix: str) -> Named:
        yield f"{prefix}.{self.name}", self.codes.get(value, value) if self.codes else value

    def restore(self, source: Source, prefix: str) -> Any:
        stored = source.get(f"{prefix}.{self.name}")
        return next((value for value, code in self.codes.items() if code == stored), stored)


class Record(Field):
    """A NamedTuple, with a keyword for each of its fields. Text is short for a `Value` of that name.

    `unused` names arrays that the format has and the record does not. They are stored empty.
    """

    def __init__(self, make: Callable[..., Any], /, unused: Sequence[str] = (), **parts: Field | str) -> None:
        self.make, self.unused = make, unused
        self.parts = {key: Value(part) if isinstance(part, str) else part for key, part in parts.items()}

    def names(self, prefix: str) -> list[str]:
        parts = [*self.parts.values(), *map(Value, self.unused)]
        return [name for part in parts for name in part.names(prefix)]

    def flatten(self, value: Any, prefix: str) -> Named:
        for key, part in self.parts.items():
            yield from part.flatten(getattr(value, key), prefix)
        for name in self.unused:
            yield f"{prefix}.{name}", _EMPTY

    def restore(self, source: Source, prefix: str) -> Any:
        return self.make(**{key: part.restore(source, prefix) for key, part in self.parts.items()})


@dataclass(frozen=True)
class Under(Field):
    """A field whose names all start with one more word."""

    word: str
    inner: Field

    def names(self, prefix: str) -> list[str]:
        return self.inner.names(f"{prefix}.{self.word}")

    def flatten(self, value: Any, prefix: str) -> Named:
        return self.inner.flatten(value, f"{prefix}.{self.word}")

    def restore(self, source: Source, prefix: str) -> Any:
        return self.inner.restore(source, f"{prefix}.{self.word}")


@dataclass(frozen=True)
class Converted(Field):
    """An object that is stored as something else, such as JSON."""

    inner: Field
    to_stored: Callable[[Any], Any]
    from_stored: Callable[[Any], Any]

    def names(self, prefix: str) -> list[str]:
        return self.inner.names(prefix)

    def flatten(self, value: Any, prefix: str) -> Named:
        return self.inner.flatten(self.to_stored(value), prefix)

    def restore(self, source: Source, prefix: str) -> Any:
        return self.from_stored(self.inner.restore(source, prefix))


@dataclass(frozen=True)
class Maybe(Field):
    """An array, or a record of arrays, that may be None. Its arrays are then stored empty, and the first one tells."""

    inner: Field
    fillers: Mapping[str, Array] = field(default_factory=dict)  # By name, any that are stored in place of empty ones.

    def names(self, prefix: str) -> list[str]:
        return self.inner.names(prefix)

    def flatten(self, value: Any, prefix: str) -> Named:
        if value is None:
            return ((name, self.fillers.get(name.removeprefix(f"{prefix}."), _EMPTY)) for name in self.names(prefix))
        return self.inner.flatten(value, prefix)

    def restore(self, source: Source, prefix: str) -> Any:
        return self.inner.restore(source, prefix) if len(source.values[self.names(prefix)[0]]) else None


@dataclass(frozen=True)
class Added(Field):
    """A field that an earlier version of the format lacks. It is not stored while it has its default."""

    inner: Field
    default: Any = None

    def names(self, prefix: str) -> list[str]:
        return []

    def flatten(self, value: Any, prefix: str) -> Named:
        is_default = value is None if self.default is None else value == self.default
        return iter(()) if is_default else self.inner.flatten(value, prefix)

    def restore(self, source: Source, prefix: str) -> Any:
        return self.inner.restore(source, prefix) if self.inner.names(prefix)[0] in source.values else self.default


@dataclass(frozen=True)
class InBlocks(Field):
    """`Blocks` of a tall array, or of a record of such. Each array is stored as one."""

    inner: Field
    side: str = "rows"  # Or "columns".

    def names(self, prefix: str) -> list[str]:
        return self.inner.names(prefix)

    def flatten(self, value: Any, prefix: str) -> Named:
        if value.layout.height <= FEW_LINES:  # One round then serves them all.
            return self.inner.flatten(value.joined(), prefix)
        return ((name, value.view(_array_named, name, self.inner, prefix)) for name in self.names(prefix))

    def restore(self, source: Source, prefix: str) -> Any:
        return source.problem.spread(getattr(source.problem, self.side), self.inner.restore(source.lazily, prefix))


def _array_named(record: Any, name: str, schema: Field, prefix: str) -> Array:
    return dict(schema.flatten(record, prefix))[name]


def write(draft: Draft, named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Write the arrays. The numbers are returned for the manifest, as text since some are infinite."""
    numbers = {}
    for name, value in named:
        if isinstance(value, Blocks):
            storing.write(draft, name, value)
        elif isinstance(value, np.ndarray | LazyArray):
            draft.write(name, value)
        else:
            numbers[name] = json.dumps(value.item() if isinstance(value, np.generic) else value)
    return numbers
