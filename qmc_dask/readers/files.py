"""From paths, folders, globs and URLs to the files that they name."""

import io
import lzma
import os
import platform
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.compression import compr
from fsspec.utils import infer_compression

from .. import locations
from ..errors import InputError, QMCError
from ..locations import Location

PARQUET = (".parquet", ".pq", ".parq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_NOT_DATA = re.compile(r"(^|/)([._]|~\$|(readme|license|licence)(\.\w+)?$)", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class File(NamedTuple):
    system: Any
    path: str
    name: str  # As shown to the user.
    size: int
    content: bytes | None = None  # For text made in memory, as from a workbook.
    partition: tuple[tuple[str, str], ...] = ()  # Columns that its folders' names hold, as in ``item=17/``.

    @property
    def compression(self) -> str | None:
        return infer_compression(self.path.lower()) if self.content is None else None

    @property
    def suffix(self) -> str:
        """The extension that is left when that of any compression is taken off."""
        stem, suffix = posixpath.splitext(self.path.lower())
        return posixpath.splitext(stem)[1] if self.compression else suffix

    @property
    def unpacked_size(self) -> int:
        """A rough guess, for a file that is compressed."""
        return self.size * (4 if self.compression or self.suffix in PARQUET else 1)

    @property
    def seekable(self) -> bool:
        return self.content is None and not self.compression and "http" not in self.system.protocol

    @contextmanager
    def open(self) -> Iterator[Any]:
        try:
            with io.BytesIO(self.content) if self.content is not None else self.system.open(self.path) as raw:
                yield (self._only_member(raw) if self.compression == "zip" else compr[self.compression](raw, mode="rb"))
        except QMCError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{self.name} cannot be read: {locations.redact(str(error))}") from error

    def read(self, offset: int, length: int) -> bytes:
        try:
            return bytes(self.system.cat_file(self.path, start=offset, end=offset + length))
        except OSError as error:
            raise InputError(
                f"{self.name} cannot be read on {platform.node()}. Every worker must reach it by this path."
            ) from error

    def _only_member(self, raw: Any) -> Any:
        archive = zipfile.ZipFile(raw)
        members = [name for name in archive.namelist() if not name.endswith("/") and not _NOT_DATA.search(name)]
        if len(members) != 1:
            example = f"zip://{members[0] if members else 'MEMBER'}::{self.name}"
            raise InputError(f"{self.name} holds {len(members)} files. Unpack it, or name one as in {example}")
        return archive.open(members[0])


def expand(location: Location) -> list[File]:
    """The files at a location, by name. In a folder, hidden files and READMEs are left out."""
    given = os.fspath(location)
    system, path = locations.filesystem(locations.locate(given))
    shown = locations.redact(given)
    if system.isfile(path):
        return [File(system, path, shown, system.size(path) or 0)]
    is_folder = system.isdir(path)
    found = system.find(path, detail=True) if is_folder else system.glob(path, detail=True)
    root = path if is_folder else posixpath.dirname(re.split(r"[*?[]", path)[0])
    base = shown if is_folder else posixpath.dirname(re.split(r"[*?[]", shown)[0])
    inner = {name: name[len(root) :].lstrip("/") for name in sorted(found) if found[name]["type"] != "directory"}
    files = [
        File(system, name, posixpath.join(base, part), found[name]["size"] or 0, partition=_partition(part))
        for name, part in inner.items()
        if not _NOT_DATA.search(part)
    ]
    if not files:
        raise InputError(f"{shown} holds no files." if is_folder else f"{shown} does not exist.")
    return files


def _partition(path: str) -> tuple[tuple[str, str], ...]:
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    return tuple((unquote(name), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")) for name, value in pairs)
