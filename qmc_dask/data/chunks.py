"""A chunk is a run of rows as it is kept: a block in memory, packed arrays in a store, or a call that makes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.errors import StorageError
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block, join
from qmc_dask.store.arrays import READ_WHOLE, read_array, write_array
from qmc_dask.store.credentials import redact
from qmc_dask.store.lazy import LazyArray
from qmc_dask.store.manifests import Entry

from . import intervals

PARTS = ("gaps", "observed", "upper", "weights", "times")


class StoredChunk(NamedTuple):
    """Where a run of rows lies in a store. Workers load it themselves."""

    folder: str
    name: str
    entries: dict[str, Entry]
    first: int
    height: int
    counts: Any  # Its rows'. Or the `LazyArray` of all rows' in a large store, so that a task need not be sent any.
    width: int
    n_levels: int

    @classmethod
    def write(cls, block: Block, folder: str, name: str, width: int, n_levels: int) -> StoredChunk:
        entries = {part: write_array(folder, f"{name}.{part}", x, READ_WHOLE) for part, x in _packed(block).items()}
        return cls(folder, name, entries, block.first, block.height, block.counts.astype(np.uint32), width, n_levels)

    def load(self, with_times: bool = False) -> Block:
        counts = (
            self.counts[self.first : self.first + self.height] if isinstance(self.counts, LazyArray) else self.counts
        )
        wanted = (part for part in self.entries if with_times or part != "times")
        arrays = {part: read_array(self.folder, f"{self.name}.{part}", self.entries[part]) for part in wanted}
        starts = np.append(0, counts.cumsum(dtype=np.int64))
        if all(len(array) == starts[-1] for array in arrays.values()):
            columns, largest = assembly.from_gaps(starts, arrays["gaps"])
            observed = (
                intervals.between(arrays["observed"], arrays["upper"]) if "upper" in arrays else arrays["observed"]
            )
            block = Block.of(self.first, starts, columns, observed, arrays.get("weights"), arrays.get("times"))
            if largest < self.width and block.levels.max(initial=0) < max(self.n_levels, 1):
                return block
        raise StorageError(f"{redact(self.folder)} is damaged: {self.name} does not fit the matrix.")


class DerivedChunk(NamedTuple):
    """Rows that are made anew each time they are needed, such as the training part of a stored chunk."""

    load: Callable[[], Block]
    entries: dict[str, Entry]  # Those that it would have in a store.
    first: int
    counts: np.ndarray

    @classmethod
    def of(cls, load: Callable[[], Block], block: Block) -> DerivedChunk:
        return cls(load, _entries(block), block.first, block.counts.astype(np.uint32))

    @property
    def height(self) -> int:
        return len(self.counts)


Chunk = Block | StoredChunk | DerivedChunk


def chunk_name(number: int) -> str:
    return f"chunk{number}"


def load_chunk(chunk: Chunk, with_times: bool = False) -> Block:
    if isinstance(chunk, Block):
        return chunk if with_times else chunk.without_times()
    return chunk.load(with_times) if isinstance(chunk, StoredChunk) else chunk.load()


def has_times(chunk: Chunk) -> bool:
    return len(chunk.times) > 0 if isinstance(chunk, Block) else "times" in chunk.entries


def entries_of(chunk: Chunk) -> list[Entry]:
    """The shapes and checksums that a chunk has in a store, or would have. A fit does not depend on its times."""
    entries = _entries(chunk.without_times()) if isinstance(chunk, Block) else chunk.entries
    return [entry for part, entry in entries.items() if part != "times"]


def read_rows(chunks: list[Chunk], start: int, stop: int, with_times: bool) -> Block:
    return join([load_chunk(chunk, with_times).cut(start, stop) for chunk in chunks])._replace(first=start)


def only_columns(block: Block, start: int, stop: int) -> Block:
    return block.take(np.flatnonzero((block.columns >= start) & (block.columns < stop)))


def read_columns(chunks: list[Chunk], start: int, stop: int, with_times: bool) -> Block:
    """Columns ``start:stop`` as the rows of a block. Chunks in memory must hold no others."""
    block = join(
        [
            chunk if isinstance(chunk, Block) else only_columns(load_chunk(chunk, with_times), start, stop)
            for chunk in chunks
        ]
    )
    return block.transposed(stop).cut(start, stop)


def _entries(block: Block) -> dict[str, Entry]:
    return {part: Entry.of(array) for part, array in _packed(block).items()}


def _packed(block: Block) -> dict[str, np.ndarray]:
    arrays = {"gaps": assembly.to_gaps(block.starts, block.columns), "observed": block.observed}
    if len(block.intervals):
        arrays |= {"observed": block.intervals.real.copy(), "upper": block.intervals.imag.copy()}
    return arrays | {part: x for part, x in [("weights", block.weights), ("times", block.times)] if len(x)}
