"""Versioned, checksummed Zarr groups that are published atomically. Only this module imports Zarr.

Arrays go into a subgroup with a random name, the generation. The root's attributes, the manifest, are
written last and point to it. So a reader sees all of the old generation or all of the new one, on
object stores too.
"""

import glob
import hashlib
import json
import math
import os
import platform
import re
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from qmc_dask.errors import StorageError

from . import locations
from .credentials import redact
from .locations import Location, accessing, is_url, kind_of, locate, names_in, read_json, remove, write_json

VERSION = 1
ABANDONED = 7 * 86400  # Seconds after which another machine's draft may be removed.
_GENERATION = re.compile(r"g[0-9a-f]{16}")
_OURS = re.compile(rf"{_GENERATION.pattern}|zarr\.(json|[0-9a-f]{{32}}\.partial)")


class Entry(NamedTuple):
    """What the manifest records of an array."""

    shape: list[int]
    dtype: str
    crc32: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Entry":
        if array.dtype.kind in "OTU":
            return cls(list(array.shape), "string", zlib.crc32("\0".join(array.tolist()).encode()))
        return cls(list(array.shape), array.dtype.name, zlib.crc32(np.ascontiguousarray(array).data))

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Entry":
        return cls(record["shape"], record["dtype"], record["crc32"])

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "crc32": self.crc32}


def write_array(folder: str, name: str, array: np.ndarray) -> Entry:
    """Write one array of a generation. Any task may, and a replayed one may do so again."""
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    entry = Entry.of(array)
    height = max(1, min(len(array), 2**23 // max(1, math.prod(array.shape[1:]))))
    # Zstandard packs observations tightly. Factors are close to noise, so only speed counts there.
    blosc = BloscCodec(cname="lz4" if array.dtype.kind == "f" else "zstd", clevel=1, shuffle="shuffle")
    with accessing(owner_of(folder), "written"):
        stored = zarr.create_array(
            _zarr_path(folder, name),
            shape=array.shape,
            dtype=str if entry.dtype == "string" else array.dtype,
            chunks=(height, *(max(1, size) for size in array.shape[1:])),
            compressors=[blosc, Crc32cCodec()],
            config={"write_empty_chunks": True},
            overwrite=True,
        )
        for start in range(0, len(array), 2 * height):  # Zarr would hold several copies of ten chunks at once.
            stored[start : start + 2 * height] = array[start : start + 2 * height]
        locations.flush_tree(f"{folder}/{name}")
    return entry


def read_array(folder: str, name: str, entry: Entry) -> np.ndarray:
    """Read one array, and verify it: Zarr would read a missing chunk as zeros."""
    import zarr

    try:
        stored = zarr.open_array(_zarr_path(folder, name), mode="r", zarr_format=3)
        if list(stored.shape) != entry.shape:
            raise ValueError("its shape is not the recorded one")
        array = np.asarray(stored[...])
        if Entry.of(array) != entry:
            raise ValueError("its checksum is not the recorded one")
    except MemoryError:
        raise
    except Exception as error:  # Damage can surface from any layer of Zarr, as any kind of error.
        url, _, generation = folder.rpartition("/")
        require_current(url, generation)
        raise StorageError(f"{redact(url)} is damaged: cannot read {name} ({locations.reason(error, url)}).") from None
    return array.astype(object) if entry.dtype == "string" else array


def _zarr_path(folder: str, name: str) -> str | Path:
    """Zarr would parse a path that is given as text, and take any ``::`` in it for a chain of URLs."""
    return f"{folder}/{name}" if is_url(folder) else Path(folder, name)


def owner_of(folder: str) -> str:
    """The store that a generation's folder belongs to, or will once it is published."""
    return re.sub(rf"(\.{_GENERATION.pattern}\.partial)?/{_GENERATION.pattern}$", "", folder)


def require_current(url: str, generation: str) -> None:
    if Stored.open(url).generation != generation:
        raise StorageError(f"{redact(url)} was replaced while it was in use. Open it again.")


class Stored(NamedTuple):
    """A published store, model or checkpoint."""

    url: str
    kind: str
    generation: str
    meta: dict[str, Any]
    entries: dict[str, Entry]

    @classmethod
    def open(cls, path: Location, kind: str | None = None) -> "Stored":
        url = locate(path)
        shown = redact(url)
        try:
            if (root := read_json(f"{url}/zarr.json")) is None:
                raise StorageError(_why_absent(url, kind or "store or model"))
            manifest = dict(root["attributes"]["qmc_dask"])
            version, digest = int(manifest["version"]), manifest.pop("sha256")
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"{shown} is damaged, or is not a qmc_dask {kind or 'store or model'}.") from None
        if version > VERSION:
            raise StorageError(f"{shown} has format version {version}, newer than {VERSION}. Upgrade qmc_dask.")
        if digest != _digest(manifest):
            raise StorageError(f"{shown} is damaged: its manifest does not match its checksum.")
        if kind not in (None, manifest["kind"]):
            raise StorageError(f"{shown} is a {manifest['kind']}, not a {kind}.")
        entries = {name: Entry.from_json(entry) for name, entry in manifest["arrays"].items()}
        return cls(url, manifest["kind"], manifest["generation"], manifest["meta"], entries)

    @property
    def folder(self) -> str:
        return f"{self.url}/{self.generation}"

    def read(self, name: str) -> np.ndarray:
        return read_array(self.folder, name, self.entries[name])


def is_stored(path: Location) -> bool:
    """Whether a location is meant as a Zarr group, sound or not."""
    url = locate(path)
    return url.endswith(".zarr") or any(_OURS.fullmatch(name) for name in names_in(url))


def is_published(url: str) -> bool:
    return "zarr.json" in names_in(url)


def check_target(path: Location, kind: str, force: bool) -> None:
    """Refuse to write over anything, except with `force` over one of our own of the same kind."""
    url = locate(path)
    found, names = kind_of(url), names_in(url)
    if found is None and os.path.islink(url):
        raise StorageError(f"{url} is a link to nothing. Remove it, or give the path that it should lead to.")
    if found in ("file", "other") or ("zarr.json" not in names and not all(map(_OURS.fullmatch, names))):
        raise StorageError(f"{redact(url)} exists and is not a qmc_dask {kind}, so it will not be replaced.")
    if "zarr.json" in names:
        try:
            Stored.open(url, kind)
        except StorageError as error:
            raise StorageError(f"{error} It will not be replaced: remove it, or choose another path.") from None
        if not force:
            raise StorageError(f"{redact(url)} exists. To replace it, give --force (force=True in Python).")


def check_writable(path: Location, kind: str, force: bool) -> None:
    """Find out now, and not after a long fit, whether a result can be published."""
    with Draft(path, kind, force):
        pass


class Draft:
    """A generation being written. Unless it is published, nothing of it is left.

    Writers never touch each other's drafts, so of two at one path, one wins whole.
    """

    def __init__(self, path: Location, kind: str, force: bool = False) -> None:
        self.url, self.kind, self.force = locate(path), kind, force
        check_target(self.url, kind, force)
        self.generation = f"g{uuid.uuid4().hex[:16]}"
        # A new local folder is built under another name, so that nothing appears until it is whole.
        self.root = (
            self.url if is_url(self.url) or os.path.exists(self.url) else f"{self.url}.{self.generation}.partial"
        )
        self.folder = f"{self.root}/{self.generation}"
        self.entries: dict[str, Entry] = {}
        self.published = False

    def __enter__(self) -> Self:
        _sweep(self.url)
        owner = {"host": platform.node(), "pid": os.getpid(), "time": time.time()}
        try:
            write_json(f"{self.folder}/zarr.json", _group(owner), durable=False, part_of=self.url)
        except StorageError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            if self.root != self.url:
                remove(self.root)
            elif not self.published:
                remove(self.folder)

    def write(self, name: str, array: np.ndarray) -> None:
        self.entries[name] = write_array(self.folder, name, array)

    def publish(self, meta: dict[str, Any]) -> Stored:
        if not is_published(self.folder):
            raise StorageError(f"What was being written to {redact(self.url)} has been removed.")
        check_target(self.url, self.kind, self.force)
        arrays = {name: entry.to_json() for name, entry in self.entries.items()}
        manifest = {"kind": self.kind, "version": VERSION, "generation": self.generation}
        manifest |= json.loads(json.dumps({"meta": meta, "arrays": arrays}))
        replaced = _current(self.root)
        with accessing(self.url, "written"):
            if not is_url(self.url):  # Its arrays were flushed as they were written, and their names must follow.
                locations.flush(f"{self.folder}/zarr.json")
                locations.flush(self.folder)
            self.published = True  # From here an interrupt must not remove what the manifest may point to.
            signed = manifest | {"sha256": _digest(manifest)}
            write_json(f"{self.root}/zarr.json", _group({"qmc_dask": signed}), part_of=self.url)
            if replaced:
                remove(f"{self.root}/{replaced}")
            if self.root != self.url:
                os.rename(self.root, self.url)
                locations.flush(os.path.dirname(self.url))
        return Stored(self.url, self.kind, self.generation, meta, self.entries)


def _current(url: str) -> str | None:
    return Stored.open(url).generation if is_published(url) else None


def _sweep(url: str) -> None:
    """Remove what dead writers have left. The dead publish nothing, so the manifest is read after the test."""
    for name in [name for name in names_in(url) if _GENERATION.fullmatch(name) and _is_abandoned(f"{url}/{name}")]:
        if name != _current(url):
            remove(f"{url}/{name}")
    for root in [] if is_url(url) else glob.glob(f"{glob.escape(url)}.g{'[0-9a-f]' * 16}.partial"):
        if _is_abandoned(f"{root}/{root.split('.')[-2]}"):
            remove(root)


def _is_abandoned(folder: str) -> bool:
    """Of a writer on another machine, only the age of its draft is known."""
    import psutil

    try:
        owner = read_json(f"{folder}/zarr.json")["attributes"]
        here = owner["host"] == platform.node()
        return not psutil.pid_exists(owner["pid"]) if here else bool(time.time() - owner["time"] > ABANDONED)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _why_absent(url: str, kind: str) -> str:
    if any(map(_GENERATION.fullmatch, names_in(url))):
        return f"{redact(url)} is incomplete: its writing was interrupted. Write it again."
    return f"{redact(url)} is not a qmc_dask {kind}." if kind_of(url) else f"{redact(url)} does not exist."
