"""Where arrays wait between the rounds of an ingest: in memory, or in files that any task can reach."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.errors import StorageError
from qmc_dask.parallel.records import map_leaves
from qmc_dask.store import locations
from qmc_dask.store.credentials import redact

HELD = 4  # Pieces that wait in memory on threads, so that an input of a few million entries is not spilled.


class Spill(NamedTuple):
    """Which pieces wait in files. The others wait in memory."""

    folder: str | None
    held: int  # 0 on a cluster, where they would pass through the scheduler.

    def url(self, stage: str, piece: int) -> str | None:
        return f"{self.folder}/{stage}{piece}" if self.folder and piece >= self.held else None

    def shared_url(self, name: str) -> str | None:
        """For what every task needs, which only a cluster's cannot take from the driver's memory."""
        return f"{self.folder}/{name}" if self.folder and not self.held else None


@dataclass(frozen=True)
class Spilled:
    """A NumPy array that waits in a file, from which any task can read a slice."""

    url: str
    dtype: np.dtype
    size: int
    least: Any  # Of integers.
    greatest: Any

    @classmethod
    def write(cls, array: np.ndarray, url: str) -> Spilled:
        locations.write_bytes(url, np.ascontiguousarray(array).data)
        return cls(
            url, array.dtype, len(array), *((array.min(), array.max()) if array.dtype.kind in "iu" else (None, None))
        )

    def __getitem__(self, part: slice) -> np.ndarray:
        """Kernels index by what is read and check nothing, so it must be whole and in the range that was written."""
        start, stop, _ = part.indices(self.size)
        array = np.empty(stop - start, self.dtype)
        if not len(array):
            return array
        is_whole = locations.read_into(array.data, self.url, start * array.itemsize) == array.nbytes
        if is_whole and (self.least is None or (self.least <= array.min() and array.max() <= self.greatest)):
            return array
        raise StorageError(f"{redact(self.url)} was changed or removed while an ingest was using it.")


@dataclass(frozen=True)
class SpilledText:
    """The same for an Arrow array."""

    content: Spilled

    @classmethod
    def write(cls, array: Any, url: str) -> SpilledText:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema([("id", array.type)])) as writer:
            writer.write_batch(pa.record_batch([array], ["id"]))
        return cls(Spilled.write(np.frombuffer(sink.getvalue(), np.uint8), url))

    def __getitem__(self, part: slice) -> Any:
        text = pa.ipc.open_stream(pa.py_buffer(self.content[:])).read_next_batch()[0]
        text.validate()
        return text[part]


def put_aside[R](record: R, url: str | None) -> R:
    """The record with its arrays in files whose names start with `url`. Without one, they stay in memory."""
    urls = (f"{url}.{k}" for k in itertools.count())

    def spill(leaf: Any) -> Any:
        if not (isinstance(leaf, np.ndarray | pa.Array) and len(leaf)):
            return leaf
        return (Spilled if isinstance(leaf, np.ndarray) else SpilledText).write(leaf, next(urls))

    return record if url is None else map_leaves(spill, record)


def fetch[R](record: R) -> R:
    """The inverse of `put_aside`. `cut_rows` fetches only a part of each array."""
    return map_leaves(lambda leaf: leaf[:] if isinstance(leaf, Spilled | SpilledText) else leaf, record)
