"""Records are tuples, named or not, of arrays, numbers and other records. Tasks take and return them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .memory import make_room


def map_leaves(function: Callable[..., Any], *records: Any) -> Any:
    """The record of ``function(*leaves)``, from records of one structure. None stays None."""
    first = records[0]
    if first is None:
        return None
    if not isinstance(first, tuple):
        return function(*records)
    mapped = (map_leaves(function, *parts) for parts in zip(*records, strict=True))
    return getattr(type(first), "_make", tuple)(mapped)


def leaves(record: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, record)
    return found


def add[R](a: R, b: R) -> R:
    return map_leaves(operator.add, a, b)


def join_rows[R](pieces: Sequence[R]) -> R:
    """One array, or record of arrays, from those of consecutive blocks."""
    return map_leaves(_concatenate, *pieces)


def cut_rows[R](whole: R, start: int, stop: int) -> R:
    return map_leaves(lambda array: array[start:stop], whole)


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    make_room(sum(array.nbytes for array in arrays))
    return np.concatenate(arrays)
