"""Versioned, checksummed Zarr groups that are published atomically.

Arrays go into a subgroup with a random name, the generation. The root's attributes, the manifest, are
written last and point to it. So a reader sees all of the old generation or all of the new one, on
object stores too.
"""

import glob
import os
import platform
import re
import time
import uuid
from typing import Any, NamedTuple, Self

import numpy as np
lazy import psutil

from qmc_dask.errors import StorageError

from . import locations, manifests
from .arrays import StoredArray, write_array
from .credentials import redact
from .locations import Location, accessing, is_url, kind_of, locate, names_in, read_json, remove, write_json
from .manifests import GENERATION, Entry

BEING_MADE = 60  # Seconds within which a new draft has its owner's name.
ABANDONED = 7 * 86400  # Seconds after which another machine's draft may be removed.
_LEFT_BEHIND: set[str] = set()  # Generations that this process could not remove. Its next write tries again.
_OURS = re.compile(rf"{GENERATION.pattern}|zarr\.(json|[0-9a-f]{{32}}\.partial)")


class Stored(NamedTuple):
    """A published store, model or checkpoint."""

    url: str
    kind: str
    generation: str
    meta: dict[str, Any]
    entries: dict[str, Entry]

    @classmethod
    def open(cls, path: Location, kind: str | None = None) -> Stored:
        url = locate(path)
        manifest = manifests.read(url, kind)
        entries = {name: Entry.from_json(entry) for name, entry in manifest["arrays"].items()}
        return cls(url, manifest["kind"], manifest["generation"], manifest["meta"], entries)

    @property
    def folder(self) -> str:
        return f"{self.url}/{self.generation}"

    def array(self, name: str) -> StoredArray:
        return StoredArray(self.folder, name, self.entries[name])

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self.array(name))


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
    """A generation being written. Unless it is published it is removed, now or by a later write.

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
        if self.root != self.url:
            _discard(self.root, self.generation)
        elif not self.published:
            _discard(self.folder, self.generation)

    def write(self, name: str, array: Any) -> None:
        self.entries[name] = write_array(self.folder, name, array)

    def publish(self, meta: dict[str, Any]) -> Stored:
        if not is_published(self.folder):
            raise StorageError(f"What was being written to {redact(self.url)} has been removed.")
        check_target(self.url, self.kind, self.force)
        manifest = manifests.signed(self.kind, self.generation, meta, self.entries)
        replaced = _current(self.root)
        with accessing(self.url, "written"):
            if not is_url(self.url):  # Its arrays were flushed as they were written, and their names must follow.
                locations.flush(f"{self.folder}/zarr.json")
                locations.flush(self.folder)
            self.published = True  # From here an interrupt must not remove what the manifest may point to.
            write_json(f"{self.root}/zarr.json", _group({"qmc_dask": manifest}), part_of=self.url)
            if replaced:
                _discard(f"{self.root}/{replaced}", replaced)
            if self.root != self.url:
                os.rename(self.root, self.url)
                locations.flush(os.path.dirname(self.url))
        return Stored(self.url, self.kind, self.generation, meta, self.entries)


def _discard(url: str, generation: str) -> None:
    try:
        remove(url)
    except OSError:
        _LEFT_BEHIND.add(generation)


def _current(url: str) -> str | None:
    return Stored.open(url).generation if is_published(url) else None


def _sweep(url: str) -> None:
    """Remove what dead writers have left. The dead publish nothing, so the manifest is read after the test."""
    for name in [name for name in names_in(url) if GENERATION.fullmatch(name) and _is_abandoned(f"{url}/{name}")]:
        if name != _current(url):
            remove(f"{url}/{name}")
    for root in [] if is_url(url) else glob.glob(f"{glob.escape(url)}.g{'[0-9a-f]' * 16}.partial"):
        if _is_abandoned(f"{root}/{root.split('.')[-2]}"):
            remove(root)


def _is_abandoned(folder: str) -> bool:
    """Of a writer on another machine, only the age of its draft is known."""
    if folder.rpartition("/")[2] in _LEFT_BEHIND:
        return True
    try:
        if (root := read_json(f"{folder}/zarr.json")) is None:  # A late task wrote it, or it is just being made.
            return is_url(folder) or time.time() - os.path.getmtime(folder) > BEING_MADE
        owner = root["attributes"]
        here = owner["host"] == platform.node()
        return not psutil.pid_exists(owner["pid"]) if here else bool(time.time() - owner["time"] > ABANDONED)
    except OSError, ValueError, KeyError, TypeError:
        return False


def _group(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}
