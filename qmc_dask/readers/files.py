"""From paths, folders, globs and URLs to the files that they name."""

import glob
import io
import os
import platform
import posixpath
import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from .. import compression, locations
from ..errors import InputError
from ..locations import Location

PARQUET = (".parquet", ".pq", ".parq")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_INNER_CODECS = re.compile(r"\.(snappy|lz4|brotli)$", re.IGNORECASE)  # Parquet's own, as in x.parquet.snappy.
_NOT_DATA = re.compile(
    r"""(^|/) ( \. | ~\$                      # Hidden files, and Excel's locks
              | _[^./=]*(/|$)                 # The markers of Spark and its like: _SUCCESS, _metadata, _temporary/
              | (readme|licen[cs]e)(\.\w+)?$
              | [^/]*\.partial(/|$) )         # Our own drafts
    """,
    re.IGNORECASE | re.VERBOSE,
)
_IS_PIPE = "is a pipe or a device, and data is read more than once. Save it to a file first."
_OUR_FOLDERS = ("zarr.json", "job.json")  # What marks a store, model, checkpoint or job.


class File(NamedTuple):
    system: Any
    path: str
    name: str  # As shown to the user.
    size: int
    content: bytes | None = None  # For text made in memory, as from a workbook.
    partition: tuple[tuple[str, str], ...] = ()  # Columns that its folders' names hold, as in ``item=17/``.
    given: str = ""  # The location that led to it, with any credentials.

    @property
    def url(self) -> str:
        return self.path if "file" in self.system.protocol else str(self.system.unstrip_protocol(self.path))

    @property
    def compression(self) -> str | None:
        return compression.split_name(locations.redact(self.path))[1] if self.content is None else None

    @property
    def suffix(self) -> str:
        return format_suffix(self.path)

    @property
    def unpacked_size(self) -> int:
        """A rough guess, for a file that is compressed."""
        return self.size * (4 if self.compression or self.suffix in PARQUET else 1)

    @property
    def seekable(self) -> bool:
        return self.content is None and not self.compression and "http" not in self.system.protocol

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Its content, unpacked."""
        with (
            self._accessing(),
            self.system.open(self.path) if self.content is None else io.BytesIO(self.content) as raw,
        ):
            yield self._unpacked(raw) if self.compression else raw

    def read_all(self) -> bytes:
        with self.open() as stream:
            return bytes(stream.read())

    def read(self, offset: int, length: int) -> bytes:
        with self._accessing():
            try:
                content = bytes(self.system.cat_file(self.path, start=offset, end=offset + length))
            except FileNotFoundError:
                where = f"{self.name} cannot be read on {platform.node()}"
                raise InputError(f"{where}. Every worker must reach it by this path.") from None
        if len(content) < length:
            raise InputError(f"{self.name} became shorter while it was being read.")
        return content

    def _accessing(self) -> Any:
        has_credentials = locations.redact(self.given) != self.given
        return locations.accessing(self.given if has_credentials else self.name, "read", InputError)

    def _unpacked(self, raw: Any) -> Any:
        start = raw.read(4)
        raw.seek(0)
        if not start:
            raise EOFError("it is empty, which a compressed file never is")
        if self.suffix in PARQUET and start == b"PAR1":  # As pandas names it, x.parquet.gzip is packed only inside.
            return raw
        stream = (
            self._only_member(raw) if self.compression == "zip" else compression.unpacked(raw, self.compression or "")
        )
        return io.BytesIO(stream.read()) if self.suffix in PARQUET else stream  # Parquet is read from its end.

    def _only_member(self, raw: Any) -> Any:
        archive = zipfile.ZipFile(raw)
        members = [name for name in archive.namelist() if not name.endswith("/") and not _NOT_DATA.search(name)]
        if len(members) != 1:
            example = f"zip://{members[0] if members else 'MEMBER'}::{self.name}"
            raise InputError(f"{self.name} holds {len(members)} files. Unpack it, or name one as in {example}")
        return archive.open(members[0])


def format_suffix(name: str) -> str:
    """The extension that is left when that of any compression is taken off."""
    name = locations.redact(name)
    inner = compression.split_name(_INNER_CODECS.sub("", name))[0]
    return inner if inner in PARQUET else compression.split_name(name)[0]


def is_pipe(location: Location) -> bool:
    url = locations.locate(location)
    return not locations.is_url(url) and locations.kind_of(url) == "other"


def expand(location: Location) -> list[File]:
    """The files at a location, by name. Folders and globs leave out hidden files, READMEs, and what we wrote."""
    given, url = os.fspath(location), locations.locate(location)
    (system, path), kind, shown = locations.filesystem(url), locations.kind_of(url), locations.redact(given)
    if is_pipe(url):
        raise InputError(f"{shown} {_IS_PIPE}")
    with locations.accessing(given, "read", InputError):
        if kind == "file":
            return [File(system, path, shown, system.size(path) or 0, given=given)]
        root, base = (path, shown) if kind else (_before_pattern(path), _before_pattern(shown))
        if locations.is_url(url):
            sizes = _remote_sizes(system, system.find(path, detail=True) if kind else system.glob(path, detail=True))
        else:
            root = root if kind else locations.locate(base)
            sizes = _local_sizes([path] if kind else _local_matches(given), root)
    ours = tuple(posixpath.dirname(name) + "/" for name in sizes if posixpath.basename(name) in _OUR_FOLDERS)
    inner = {name: name[len(root) :].lstrip("/") for name in sorted(sizes) if not name.startswith(ours)}
    files = [
        File(system, name, posixpath.join(base, part), sizes[name], partition=_partition(part), given=given)
        for name, part in inner.items()
        if not _NOT_DATA.search(part)
    ]
    if not files:
        raise InputError(f"{shown} holds no files of data." if kind or sizes else f"{shown} does not exist.")
    return files


def _before_pattern(path: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", path)[0])


def _remote_sizes(system: Any, matches: dict[str, Any]) -> dict[str, int]:
    """The files among these, and those in any folders among them."""
    found = (system.find(name, detail=True) if x["type"] == "directory" else {name: x} for name, x in matches.items())
    return {name: info["size"] or 0 for listing in found for name, info in listing.items()}


def _local_matches(pattern: str) -> list[str]:
    """What a shell would give. The working folder is no part of the pattern, as its name may hold a [."""
    matches = glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True)
    return [os.path.abspath(match) for match in matches]


def _local_sizes(paths: list[str], root: str) -> dict[str, int]:
    """The files at these paths and below them. Links are followed, and what two of them lead to is taken once."""
    sizes, visited, waiting = {}, set(), sorted(paths, reverse=True)
    while waiting:
        path = waiting.pop()
        if _NOT_DATA.search(path[len(root) :]):
            continue
        if not os.path.exists(path):
            raise InputError(f"{path} is a link to nothing.")
        found = os.stat(path)
        if found.st_ino and (found.st_dev, found.st_ino) in visited:  # Some file systems give no inodes.
            continue
        visited.add((found.st_dev, found.st_ino))
        if stat.S_ISDIR(found.st_mode):
            waiting += sorted((os.path.join(path, name) for name in os.listdir(path)), reverse=True)
        elif stat.S_ISREG(found.st_mode):
            sizes[path] = found.st_size
        else:
            raise InputError(f"{path} {_IS_PIPE}")
    return sizes


def _partition(path: str) -> tuple[tuple[str, str], ...]:
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    return tuple((unquote(name), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")) for name, value in pairs)
