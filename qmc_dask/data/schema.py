"""A store's arrays and metadata by name, as docs/formats.md specifies them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from qmc_dask.parallel.runners import Runner
from qmc_dask.store.arrays import FEW_LINES, write_array
from qmc_dask.store.groups import Draft, Stored
from qmc_dask.store.lazy import LazyArray
from qmc_dask.store.manifests import Entry

from .chunks import PARTS, Chunk, StoredChunk, chunk_name, entries_of
from .labels import Labels
from .levels import Levels
from .scales import Scales
from .tally import Tally


def write(draft: Draft, labels: Labels, tally: Tally, chunks: Sequence[Chunk], notes: dict[str, Any]) -> Stored:
    """Publish a draft into which the chunks have been written."""
    arrays = {
        "long_ids": labels.long_ids,
        "short_ids": labels.short_ids,
        "long_counts": tally.long_counts,
        "short_counts": tally.short_counts,
    }
    jobs = ((draft.folder, name, array) for name, array in arrays.items())
    draft.entries |= dict(zip(arrays, Runner().each(write_array, jobs), strict=True))  # Each waits for the disk.
    for chunk in chunks:
        assert isinstance(chunk, StoredChunk)
        draft.entries |= {f"{chunk.name}.{part}": entry for part, entry in chunk.entries.items()}
    meta = {
        "transposed": labels.transposed,
        "levels": labels.levels.tolist(),
        "text_levels": labels.levels.are_words,
        "declared": labels.levels.declared,
        "level_counts": tally.level_counts.tolist(),
        "chunk_rows": [*(chunk.first for chunk in chunks), len(labels.long_ids)],
        "notes": notes,
        "mean": tally.mean,
        "deviation": tally.deviation,
        "mean_weight": tally.mean_weight,
    }
    if labels.scales or labels.scales.left_alone:
        meta["scales"] = labels.scales.to_json()
    return draft.publish(meta | {"intervals": True} if labels.are_intervals else meta)


def read_levels(stored: Stored) -> Levels:
    return Levels.of(stored.meta["levels"], stored.meta["declared"])


def read_scales(stored: Stored) -> Scales:
    return Scales.from_json(stored.meta.get("scales", {}))


def read_labels(stored: Stored) -> Labels:
    return Labels(
        long_ids=stored.read("long_ids"),
        short_ids=stored.read("short_ids"),
        transposed=stored.meta["transposed"],
        levels=read_levels(stored),
        scales=read_scales(stored),
        are_intervals=stored.meta.get("intervals", False),
    )


def read_tally(stored: Stored) -> Tally:
    return Tally(
        long_counts=stored.read("long_counts"),
        short_counts=stored.read("short_counts"),
        level_counts=np.array(stored.meta["level_counts"], np.int64),
        mean=stored.meta["mean"],
        deviation=stored.meta["deviation"],
        mean_weight=stored.meta["mean_weight"],
    )


def lazy_counts(stored: Stored, tally: Tally) -> tuple[Any, Any]:
    """Each side's counts in the form that is cheapest to give to tasks."""
    long, short = (
        stored.array(name) if len(counts) > FEW_LINES else counts
        for name, counts in zip(("long_counts", "short_counts"), tally.counts, strict=True)
    )
    return long, short


def stored_chunks(stored: Stored, labels: Labels, tally: Tally) -> tuple[StoredChunk, ...]:
    (all_counts, _), width = lazy_counts(stored, tally), len(labels.short_ids)

    def chunk(name: str, start: int, stop: int) -> StoredChunk:
        entries = {part: stored.entries[key] for part in PARTS if (key := f"{name}.{part}") in stored.entries}
        counts = all_counts if isinstance(all_counts, LazyArray) else all_counts[start:stop]
        return StoredChunk(stored.folder, name, entries, start, stop - start, counts, width, len(labels.levels))

    return tuple(chunk(chunk_name(k), *span) for k, span in enumerate(pairwise(stored.meta["chunk_rows"])))


def fingerprint(labels: Labels, tally: Tally, chunks: Iterable[Chunk]) -> str:
    """A digest of the ids and entries. Checkpoints store it, so the text that is digested never changes."""
    arrays = labels.long_ids, labels.short_ids, labels.levels.values, tally.long_counts
    entries = [*map(Entry.of, arrays), *(entry for chunk in chunks for entry in entries_of(chunk))]
    listed = ", ".join(f"Entry(shape={x.shape}, dtype='{x.dtype}', crc32={x.crc32})" for x in entries)
    scales = json.dumps(labels.scales.to_json()["columns"]) if labels.scales else ""
    return hashlib.sha256(f"[{listed}]{scales}".encode()).hexdigest()
