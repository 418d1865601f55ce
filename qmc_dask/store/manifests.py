"""The manifest: a root's record of which generation of arrays is current, and of what they hold."""

import hashlib
import json
import re
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.errors import StorageError

from .checksums import Checksum
from .credentials import redact
from .locations import kind_of, names_in, read_json

VERSION = 2
GENERATION = re.compile(r"g[0-9a-f]{16}")


class Entry(NamedTuple):
    """What the manifest records of an array."""

    shape: list[int]
    dtype: str
    crc32: int

    @classmethod
    def of(cls, array: np.ndarray) -> Entry:
        return cls(list(array.shape), type_name(array.dtype), Checksum.of(array).crc32)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Entry:
        return cls(record["shape"], record["dtype"], record["crc32"])

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "dtype": self.dtype, "crc32": self.crc32}


def type_name(dtype: np.dtype) -> str:
    return "string" if dtype.kind in "OTU" else dtype.name


def signed(kind: str, generation: str, meta: dict[str, Any], entries: dict[str, Entry]) -> dict[str, Any]:
    arrays = {name: entry.to_json() for name, entry in entries.items()}
    manifest = {"kind": kind, "version": VERSION, "generation": generation}
    manifest |= json.loads(json.dumps({"meta": meta, "arrays": arrays}))
    return manifest | {"sha256": _digest(manifest)}


def read(url: str, kind: str | None = None) -> dict[str, Any]:
    """A sound manifest of this kind, or an error that says why there is none."""
    shown = redact(url)
    try:
        if (root := read_json(f"{url}/zarr.json")) is None:
            raise StorageError(_why_absent(url, kind or "store or model"))
        manifest = dict(root["attributes"]["qmc_dask"])
        version, digest = int(manifest["version"]), manifest.pop("sha256")
    except ValueError, KeyError, TypeError:
        raise StorageError(f"{shown} is damaged, or is not a qmc_dask {kind or 'store or model'}.") from None
    if version > VERSION:
        raise StorageError(f"{shown} has format version {version}, newer than {VERSION}. Upgrade qmc_dask.")
    if digest != _digest(manifest):
        raise StorageError(f"{shown} is damaged: its manifest does not match its checksum.")
    if kind not in (None, manifest["kind"]):
        raise StorageError(f"{shown} is a {manifest['kind']}, not a {kind}.")
    return manifest


def require_current(url: str, generation: str) -> None:
    if read(url)["generation"] != generation:
        raise StorageError(f"{redact(url)} was replaced while it was in use. Open it again.")


def owner_of(folder: str) -> str:
    """The store that a generation's folder belongs to, or will once it is published."""
    return re.sub(rf"(\.{GENERATION.pattern}\.partial)?/{GENERATION.pattern}$", "", folder)


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _why_absent(url: str, kind: str) -> str:
    if any(map(GENERATION.fullmatch, names_in(url))):
        return f"{redact(url)} is incomplete: its writing was interrupted. Write it again."
    return f"{redact(url)} is not a qmc_dask {kind}." if kind_of(url) else f"{redact(url)} does not exist."
