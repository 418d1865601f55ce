"""Checksummed Zarr arrays, which tasks write and read a run of lines at a time. Only this module imports Zarr."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import zarr
lazy from zarr.codecs import BloscCodec, Crc32cCodec

from qmc_dask.errors import StorageError, StorageOutage

from . import locations, manifests
from .checksums import Checksum
from .credentials import redact
from .lazy import LazyArray
from .locations import accessing, is_url
from .manifests import Entry, owner_of

# A Zarr chunk is what must be read for one line, so it holds a few megabytes at most.
CHUNK_NUMBERS, CHUNK_LINES, CHUNK_STRINGS = 2**20, 2**18, 2**15
READ_WHOLE = 2**23  # Lines in a Zarr chunk of an array that is only ever read whole.
FEW_LINES = 2**15  # An array of no more is not worth reading or writing in parts.


class NewArray(NamedTuple):
    """An array that is being written. Any task may write whole chunks of it, and a replayed one may do so again."""

    folder: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    chunk_lines: int

    @classmethod
    def of(cls, folder: str, name: str, shape: tuple[int, ...], dtype: Any, lines: int | None = None) -> NewArray:
        kind = manifests.type_name(dtype)
        usual = min(CHUNK_LINES, CHUNK_NUMBERS // max(1, math.prod(shape[1:])))
        lines = lines or (CHUNK_STRINGS if kind == "string" else usual)
        return cls(folder, name, shape, kind, max(1, min(shape[0], lines)))

    def create(self) -> Any:
        # Zstandard packs observations tightly. Factors are close to noise, so only speed counts there.
        blosc = BloscCodec(cname="lz4" if self.dtype.startswith("float") else "zstd", clevel=1, shuffle="shuffle")
        with accessing(owner_of(self.folder), "written"):
            return zarr.create_array(
                _zarr_path(self.folder, self.name),
                shape=self.shape,
                dtype=str if self.dtype == "string" else self.dtype,
                chunks=(self.chunk_lines, *(max(1, size) for size in self.shape[1:])),
                compressors=[blosc, Crc32cCodec()],
                config={"write_empty_chunks": True},
                overwrite=True,
            )

    def write(self, lines: Any, start: int = 0, created: Any = None) -> Checksum:
        """Lines from the start of a chunk to the end of one. What `create` returned saves opening it."""
        checksum, step = Checksum(), 2 * self.chunk_lines  # Zarr would hold several copies of ten chunks at once.
        for first in range(0, len(lines), step):
            some = lines[first : first + step]
            with accessing(owner_of(self.folder), "written"):
                if created is None:
                    path = _zarr_path(self.folder, self.name)
                    created = zarr.open_array(path, mode="r+", zarr_format=3).with_config({"write_empty_chunks": True})
                created[start + first : start + first + len(some)] = some
            checksum += Checksum.of(some, start + first)
        return checksum

    def finish(self, checksum: Checksum) -> Entry:
        with accessing(owner_of(self.folder), "written"):
            locations.flush_tree(f"{self.folder}/{self.name}")
        return Entry(list(self.shape), self.dtype, checksum.crc32)


def write_array(folder: str, name: str, array: Any, chunk_lines: int | None = None) -> Entry:
    """Write one array of a generation, from memory or from a `LazyArray`."""
    new = NewArray.of(folder, name, array.shape, array.dtype, chunk_lines)
    entry = new.finish(new.write(array, created=new.create()))
    if isinstance(array, StoredArray):  # Or damage would get a sound checksum.
        array.verify(entry)
    return entry


class StoredArray(LazyArray):
    """Read whole, it is held to our checksum. A chunk that is read alone is held to Zarr's, and must be there.

    Zarr itself would read a missing chunk as zeros.
    """

    def __init__(self, folder: str, name: str, entry: Entry) -> None:
        self.folder, self.name, self.entry = folder, name, entry
        self.shape, self.dtype = tuple(entry.shape), np.dtype(object if entry.dtype == "string" else entry.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredArray, (self.folder, self.name, self.entry)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with self._reading():
            array = np.asarray(self._zarr[...])
        self.verify(Entry.of(array))
        return array.astype(self.dtype, copy=False)

    def verify(self, found: Entry) -> None:
        with self._reading():
            if found != self.entry:
                raise ValueError("its checksum is not the recorded one")

    def move_aside(self) -> None:
        """Go on from a temporary copy, as the store is about to be replaced."""
        folder = tempfile.mkdtemp(prefix="qmc-dask-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        write_array(folder, self.name, self)
        self.__dict__ = vars(StoredArray(folder, self.name, self.entry))

    @property
    def chunk_lines(self) -> int:
        with self._reading():
            return int(self._zarr.chunks[0])

    def run(self, start: int, stop: int) -> np.ndarray:
        out, step = np.empty((stop - start, *self.shape[1:]), self.dtype), self.chunk_lines
        for first in range(start - start % step, stop, step):
            low, high = max(start, first), min(stop, first + step)
            out[low - start : high - start] = self._chunk(first // step)[low - first : high - first]
        return out

    def lines(self, positions: np.ndarray) -> np.ndarray:
        out = np.empty((len(positions), *self.shape[1:]), self.dtype)
        chunks, inside = np.divmod(positions, self.chunk_lines)
        order = chunks.argsort(kind="stable")
        for start, stop in pairwise([*np.flatnonzero(np.diff(chunks[order], prepend=-1)), len(order)]):
            some = order[start:stop]
            out[some] = self._chunk(int(chunks[some[0]]))[inside[some]]
        return out

    @cached_property
    def _zarr(self) -> Any:
        stored = zarr.open_array(_zarr_path(self.folder, self.name), mode="r", zarr_format=3)
        if stored.shape != self.shape:
            raise ValueError("its shape is not the recorded one")
        return stored

    @cached_property
    def _recent_chunks(self) -> Callable[[int], np.ndarray]:
        return lru_cache(2)(partial(_read_chunk, self._zarr, f"{self.folder}/{self.name}"))

    def _chunk(self, number: int) -> np.ndarray:
        with self._reading():
            return self._recent_chunks(number)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError, StorageOutage:
            raise
        except Exception as error:  # Damage can surface from any layer of Zarr, as any kind of error.
            url, _, generation = self.folder.rpartition("/")
            reason = locations.reason(error, url)
            if locations.is_outage(error):
                raise StorageOutage(f"{redact(url)} cannot be read: {reason}") from None
            manifests.require_current(url, generation)
            raise StorageError(f"{redact(url)} is damaged: cannot read {self.name} ({reason}).") from None


def read_array(folder: str, name: str, entry: Entry) -> np.ndarray:
    return np.asarray(StoredArray(folder, name, entry))


def _read_chunk(stored: Any, url: str, number: int) -> np.ndarray:
    chunk = np.asarray(stored[number * stored.chunks[0] : (number + 1) * stored.chunks[0]])
    if not chunk.flat[0] and not locations.kind_of(f"{url}/c/{number}{'/0' * (chunk.ndim - 1)}"):
        raise ValueError("a part of it is missing")
    return chunk


def _zarr_path(folder: str, name: str) -> str | Path:
    """Zarr would parse a path that is given as text, and take any ``::`` in it for a chain of URLs."""
    return f"{folder}/{name}" if is_url(folder) else Path(folder, name)
