"""Output files, which appear only when they are whole."""

import os
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qmc_dask.errors import StorageError

from . import compression, locations
from .credentials import redact, without_query
from .locations import Location, is_pipe
from .suffixes import PARQUET, format_suffix

_INSIDE_PARQUET = (".gzip", ".zstd")  # In x.parquet.gzip, pandas names Parquet's own compression.


def check_file(path: Location | None, force: bool, inputs: Iterable[Location] = ()) -> None:
    """Refuse a folder, an input, a place that cannot be written, or without `force` any existing file."""
    if path is None:
        return
    locations.check_apart([path], inputs)
    url = locations.locate(path)
    kind, shown = locations.kind_of(url), redact(url)
    if is_stream(url):
        return
    if kind == "directory" or os.fspath(path).endswith("/"):
        raise StorageError(f"{shown} is a folder, so it will not be replaced.")
    if kind == "file" and not force:
        raise StorageError(f"{shown} exists. To replace it, give --force (force=True in Python).")
    with suppress(_Rehearsal), open_file(path):
        raise _Rehearsal


def is_stream(url: str) -> bool:
    """Whether it is a pipe, a device, or a descriptor that the shell has opened. Writing to it replaces nothing."""
    return is_pipe(url) or url.startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))


class _Rehearsal(BaseException):
    """Ends a write that was begun only to see that it can be."""


@contextmanager
def open_file(path: Location | None) -> Iterator[Any]:
    """A binary stream to a path, compressed if its name says so, or else to standard output."""
    if path is None:
        with locations.accessing("Standard output", "written"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    url = locations.locate(path)
    with locations.accessing(url, "written"), (_upload if locations.is_url(url) else _write_through)(url) as raw:
        if format_suffix(url) in PARQUET and url.lower().endswith(_INSIDE_PARQUET):
            yield raw
        else:
            with compression.packing(raw, without_query(url)) as stream:
                yield stream


@contextmanager
def _upload(url: str) -> Iterator[Any]:
    """No folder is made on the way, since on an object store that would make a mistyped bucket."""
    system, path = locations.filesystem(url)
    draft = f"{path}.{uuid.uuid4().hex}.partial"
    system.pipe_file(draft, b"")  # A stream would not meet any obstacle until it closed.
    try:
        with system.open(draft, "wb") as raw:
            yield raw
        system.mv(draft, path)
    finally:
        with suppress(FileNotFoundError):
            system.rm_file(draft)


@contextmanager
def _write_through(path: str) -> Iterator[Any]:
    """Write where a link leads or into a pipe, and keep the mode and the owner of an earlier file."""
    if is_stream(path):
        with open(path, "ab") as pipe:
            yield pipe
        return
    real = os.path.realpath(path)
    earlier = os.stat(real) if os.path.exists(real) else None
    os.makedirs(os.path.dirname(real), exist_ok=True)
    with locations.draft_of(real, durable=True) as draft:
        Path(draft).touch(0o600 if earlier else 0o666)
        with open(draft, "wb") as raw:
            if earlier:
                with suppress(PermissionError, AttributeError):  # Not everyone may give a file away, nor Windows.
                    os.chown(draft, earlier.st_uid, earlier.st_gid)
                os.chmod(draft, stat.S_IMODE(earlier.st_mode))
            yield raw


def local_folder(path: Any) -> str | None:
    """Where an output lies, if it is a local file. There is likely more room there than in the temporary folder."""
    url = locations.locate(path)
    return None if locations.is_url(url) or is_stream(url) else os.path.dirname(os.path.realpath(url))
