"""Where arrays wait between the rounds of an ingest: in memory, or in files that any task can reach."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from . import locations


class Shelved(NamedTuple):
    """An array that waits in a file, from which any task can read a slice."""

    url: str
    dtype: np.dtype

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        system, path = locations.filesystem(self.url)
        size = self.dtype.itemsize
        content = b"" if start == stop else system.cat_file(path, start=start * size, end=stop and stop * size)
        return np.frombuffer(bytearray(content), self.dtype)


def shelve(array: Any, url: str | None) -> Any:
    """A handle on a NumPy or Arrow array: a file at `url`, or without one the array itself."""
    if url is None or not len(array):
        return array
    if isinstance(array, pa.Array):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema([("id", array.type)])) as writer:
            writer.write_batch(pa.record_batch([array], ["id"]))
        return (shelve(np.frombuffer(sink.getvalue(), np.uint8), url),)
    locations.write_bytes(url, array.tobytes())
    return Shelved(url, array.dtype)


def fetch(shelved: Any, start: int = 0, stop: int | None = None) -> Any:
    if isinstance(shelved, Shelved):
        return shelved.read(start, stop)
    if isinstance(shelved, tuple):
        return pa.ipc.open_stream(pa.py_buffer(shelved[0].read())).read_next_batch()[0]
    return shelved[start:stop]
