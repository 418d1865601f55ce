"""Where arrays wait between the rounds of an ingest: in memory, or in files that any task can reach."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.errors import StorageError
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


class Shelved(NamedTuple):
    """An array that waits in a file, from which any task can read a slice."""

    url: str
    dtype: np.dtype
    size: int
    least: Any
    greatest: Any

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Kernels index by what is read and check nothing, so it must be whole and in the range that was written."""
        array = np.empty((self.size if stop is None else stop) - start, self.dtype)
        if not len(array):
            return array
        is_whole = locations.read_into(array.data, self.url, start * array.itemsize) == array.nbytes
        if is_whole and self.least <= array.min() and array.max() <= self.greatest:
            return array
        raise StorageError(f"{redact(self.url)} was changed or removed while an ingest was using it.")


def shelve(array: Any, url: str | None) -> Any:
    """A handle on a NumPy or Arrow array: a file at `url`, or without one the array itself."""
    if url is None or not len(array):
        return array
    if isinstance(array, pa.Array):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema([("id", array.type)])) as writer:
            writer.write_batch(pa.record_batch([array], ["id"]))
        return (shelve(np.frombuffer(sink.getvalue(), np.uint8), url),)
    locations.write_bytes(url, np.ascontiguousarray(array).data)
    return Shelved(url, array.dtype, len(array), array.min(), array.max())


def fetch(shelved: Any, start: int = 0, stop: int | None = None) -> Any:
    if isinstance(shelved, Shelved):
        return shelved.read(start, stop)
    if isinstance(shelved, tuple):
        text = pa.ipc.open_stream(pa.py_buffer(shelved[0].read())).read_next_batch()[0]
        text.validate()
        return text
    return shelved[start:stop]
