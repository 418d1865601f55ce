"""The expressions by which a task works out each block's value from the results of earlier tasks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Cursor:
    """One block of a task."""

    inputs: list[tuple[str, Any]]  # The task's, each with its name.
    slot: int
    index: int  # Within the slot.
    span: range
    _known: dict[int, Any] = field(default_factory=dict)  # So that a streamed block is loaded only once.

    def read(self, term: Any) -> Any:
        """Anything but a term stands for itself."""
        if not isinstance(term, Term):
            return term
        if id(term) not in self._known:
            self._known[id(term)] = term.at(self)
        return self._known[id(term)]


class Term:
    label: str = "collect"  # For the dashboard.

    def at(self, cursor: Cursor) -> Any:
        raise NotImplementedError


class Span(Term):
    def at(self, cursor: Cursor) -> range:
        return cursor.span


@dataclass(frozen=True)
class Received(Term):
    """All the inputs of this name."""

    name: str

    def at(self, cursor: Cursor) -> list[Any]:
        return [value for name, value in cursor.inputs if name == self.name]


@dataclass(frozen=True)
class Held(Term):
    """The block's own value in the input of this name."""

    name: str

    def at(self, cursor: Cursor) -> Any:
        return dict(cursor.inputs)[self.name][cursor.slot][cursor.index]


@dataclass(frozen=True)
class Applied(Term):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    label: str = field(kw_only=True)

    def at(self, cursor: Cursor) -> Any:
        return self.function(*map(cursor.read, self.arguments))
