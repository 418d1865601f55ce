"""Tall arrays between storage and blocks. Tasks read and write their own lines, if they can reach the storage."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from qmc_dask.store.arrays import FEW_LINES, NewArray, StoredArray
from qmc_dask.store.checksums import Checksum
from qmc_dask.store.groups import Draft

from .blocks import Blocks
from .exchange import recut
from .layouts import Layout
from .records import leaves, map_leaves
from .runners import Runner


def spread[R](runner: Runner, layout: Layout, whole: R, places: np.ndarray | None = None) -> Blocks[R]:
    """A tall array, or a record of such, cut into blocks. With `places`, those of its lines are taken."""
    arrays = leaves(whole)
    tasks_read = all(isinstance(array, StoredArray) for array in arrays) and runner.sees(arrays[0].folder)

    def reader(start: int, stop: int) -> Callable[[], R]:
        where = slice(start, stop) if places is None else places[start:stop]
        return partial(_take, whole, where) if tasks_read else partial(_take, _take(whole, where), slice(None))

    return Blocks.read(runner, layout, reader)


def write(draft: Draft, name: str, lines: Blocks[np.ndarray]) -> None:
    """As one array. Its chunks and the blocks do not end together, so neighbours first trade their last lines."""
    height = lines.layout.height
    if height <= FEW_LINES:
        return draft.write(name, lines.joined())
    lines = lines.kept()
    example = lines.sum(_no_lines, combine=_either)
    new = NewArray.of(draft.folder, name, (height, *example.shape[1:]), example.dtype)
    created = new.create()
    whole_chunks = recut(lines, lines.layout.moved(lambda k: k if k == height else k - k % new.chunk_lines))
    if lines.runner.sees(draft.folder, writing=True):
        checksum = whole_chunks.sum(_write, whole_chunks.spans, new)
    else:
        pairs = whole_chunks.view(_with_start, whole_chunks.spans)
        checksum = reduce(operator.add, (new.write(some, start, created) for some, start in pairs))
    draft.entries[name] = new.finish(checksum)


def _take[R](whole: R, where: Any) -> R:
    return map_leaves(lambda array: array[where], whole)


def _no_lines(lines: np.ndarray) -> np.ndarray:
    return lines[:0].copy()


def _either[R](a: R, b: R) -> R:
    return a


def _write(lines: np.ndarray, span: range, new: NewArray) -> Checksum:
    return new.write(lines, span.start)


def _with_start(lines: np.ndarray, span: range) -> tuple[np.ndarray, int]:
    return lines, span.start
