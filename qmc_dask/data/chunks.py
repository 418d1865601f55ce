"""A chunk is a run of rows as it is kept: a block in memory, packed arrays in a store, or a call that makes it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qmc_dask.errors import StorageError
from qmc_dask.kernels import assembly
from qmc_dask.kernels.block import Block, join
from qmc_dask.store import groups
from qmc_dask.store.credentials import redact

PARTS = ("gaps", "observed", "weights")


class StoredChunk(NamedTuple):
    """Where a run of rows lies in a store. Workers load it themselves."""

    folder: str
    name: str
    entries: dict[str, groups.Entry]
    first: int
    counts: np.ndarray
    width: int
    n_levels: int

    @classmethod
    def write(cls, block: Block, folder: str, name: str, width: int, n_levels: int) -> "StoredChunk":
        entries = {part: groups.write_array(folder, f"{name}.{part}", x) for part, x in _packed(block).items()}
        return cls(folder, name, entries, block.first, block.counts, width, n_levels)

    @property
    def height(self) -> int:
        return len(self.counts)

    def load(self) -> Block:
        arrays = {part: groups.read_array(self.folder, f"{self.name}.{part}", x) for part, x in self.entries.items()}
        starts = np.append(0, self.counts.cumsum(dtype=np.int64))
        if all(len(array) == starts[-1] for array in arrays.values()):
            columns, largest = assembly.from_gaps(starts, arrays["gaps"])
            block = Block.of(self.first, starts, columns, arrays["observed"], arrays.get("weights"))
            if largest < self.width and block.levels.max(initial=0) < max(self.n_levels, 1):
                return block
        raise StorageError(f"{redact(self.folder)} is damaged: {self.name} does not fit the matrix.")


class DerivedChunk(NamedTuple):
    """Rows that are made anew each time they are needed, such as the training part of a stored chunk."""

    load: Callable[[], Block]
    entries: dict[str, groups.Entry]  # Those that it would have in a store.
    first: int
    counts: np.ndarray

    @classmethod
    def of(cls, load: Callable[[], Block], block: Block) -> "DerivedChunk":
        return cls(load, _entries(block), block.first, block.counts.astype(np.uint32))

    @property
    def height(self) -> int:
        return len(self.counts)


Chunk = Block | StoredChunk | DerivedChunk


def chunk_name(number: int) -> str:
    return f"chunk{number}"


def load_chunk(chunk: Chunk) -> Block:
    return chunk if isinstance(chunk, Block) else chunk.load()


def entries_of(chunk: Chunk) -> list[groups.Entry]:
    """The shapes and checksums that a chunk has in a store, or would have."""
    return list((_entries(chunk) if isinstance(chunk, Block) else chunk.entries).values())


def read_rows(chunks: list[Chunk], start: int, stop: int) -> Block:
    return join([load_chunk(chunk).cut(start, stop) for chunk in chunks])._replace(first=start)


def only_columns(block: Block, start: int, stop: int) -> Block:
    return block.take(np.flatnonzero((block.columns >= start) & (block.columns < stop)))


def read_columns(chunks: list[Chunk], start: int, stop: int) -> Block:
    """Columns ``start:stop`` as the rows of a block. Chunks in memory must hold no others."""
    block = join([chunk if isinstance(chunk, Block) else only_columns(chunk.load(), start, stop) for chunk in chunks])
    return block.transposed(stop).cut(start, stop)


def _entries(block: Block) -> dict[str, groups.Entry]:
    return {part: groups.Entry.of(array) for part, array in _packed(block).items()}


def _packed(block: Block) -> dict[str, np.ndarray]:
    arrays = {"gaps": assembly.to_gaps(block.starts, block.columns), "observed": block.observed}
    return arrays if block.given_weights is None else arrays | {"weights": block.weights}
