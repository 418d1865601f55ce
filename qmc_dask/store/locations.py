"""Paths and URLs, and small files at them, on any file system that fsspec serves."""

import errno
import io
import json
import os
import posixpath
import re
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

import fsspec

from qmc_dask.errors import QMCError, StorageError, StorageOutage

from .credentials import has_credentials, redact

type Location = str | os.PathLike[str]

_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError, ArithmeticError, Warning)
_NO_ANSWER = (ConnectionError, TimeoutError, socket.gaierror)
# What network file systems give. s3fs uses the first three for a server that is overloaded or at fault.
_PASSING = ("EBUSY", "EIO", "EREMOTEIO", "ESTALE", "EHOSTUNREACH", "ENETUNREACH")
_CHAIN = re.compile(r"((zip|tar)://.*|\w*cache)::")  # As in zip://member.csv::archive.zip.


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def is_url(location: str) -> bool:
    return "://" in location


def locate(path: Location) -> str:
    """A URL as given, or an absolute path, which means the same to every process."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


@contextmanager
def accessing(url: str, how: str = "read", failure: type[QMCError] = StorageError) -> Iterator[None]:
    """Turn whatever a storage library raises into one line that names the place. They share no base class."""
    try:
        yield
    except QMCError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not is_url(url):  # Our reader has seen enough, as `head` does.
            raise
        if isinstance(error, _BUGS) and not has_credentials(url):
            raise
        message = f"{redact(url)} cannot be {how}: {reason(error, url)}"
        kind = StorageOutage if failure is StorageError and is_outage(error) else failure
        raise kind(message) from (None if has_credentials(url) else error)


def is_outage(error: BaseException | None) -> bool:
    """Whether a network or a server is at the root of an error, however many libraries have wrapped it."""
    while error is not None:
        if isinstance(error, FileNotFoundError | FileExistsError | PermissionError):
            return False
        if isinstance(error, _NO_ANSWER) or errno.errorcode.get(getattr(error, "errno", 0)) in _PASSING:
            return True
        error = error.__cause__ or error.__context__
    return False


def reason(error: Exception, url: str) -> str:
    """A library's own words, unless the URL has credentials: it may quote pieces in which they cannot be recognised."""
    words = "" if has_credentials(url) else getattr(error, "strerror", None) or str(error)
    return redact(" ".join(words.split())) or type(error).__name__


def filesystem(url: str) -> tuple[Any, str]:
    """The file system that serves a location, with no memory of earlier listings, and the path in it."""
    if not is_url(url):  # A path is not parsed, so any character may be in it.
        return fsspec.filesystem("file"), url
    if "::" in re.sub(r"\[[0-9a-f:]+\]", "", url) and not _CHAIN.match(url):
        raise StorageError(f"{redact(url)} cannot be used: in a URL, '::' joins an archive's member to the archive.")
    with accessing(url, "reached"):
        system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return system, path


def kind_of(url: str) -> str | None:
    """What is at a location, or at the end of a link: a "file", a "directory", something "other", or nothing."""
    system, path = filesystem(url)
    with accessing(url), suppress(FileNotFoundError, NotADirectoryError):
        if is_url(url):
            return str(system.info(path)["type"])
        os.stat(path)
        return "file" if os.path.isfile(path) else "directory" if os.path.isdir(path) else "other"
    return None


def is_pipe(location: Location) -> bool:
    url = locate(location)
    return not is_url(url) and kind_of(url) == "other"


def names_in(url: str) -> list[str]:
    system, path = filesystem(url)
    with accessing(url), suppress(FileNotFoundError):  # Another process may remove it meanwhile.
        if system.isdir(path) or kind_of(url) == "directory":  # `isdir` alone would take an outage for an absence.
            return [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)]
    return []


def remove(url: str) -> None:
    system, path = filesystem(url)
    with accessing(url, "removed"), suppress(FileNotFoundError):
        system.rm(path, recursive=True)


def read_bytes(url: str) -> bytes | None:
    """A file's content, or None if there is no such file."""
    system, path = filesystem(url)
    with accessing(url), suppress(FileNotFoundError, NotADirectoryError):
        return bytes(system.cat_file(path))
    return None


def read_into(buffer: memoryview, url: str, start: int) -> int:
    """Fill a buffer from a place in a file, and tell how many bytes there were."""
    system, path = filesystem(url)
    with accessing(url):
        if is_url(url):
            return io.BytesIO(system.cat_file(path, start=start, end=start + buffer.nbytes)).readinto(buffer)
        with open(path, "rb") as file:
            file.seek(start)
            return file.readinto(buffer)


def write_bytes(url: str, content: bytes | memoryview, *, durable: bool = False, part_of: str | None = None) -> None:
    """Write or replace a file in one step. If it is `durable`, a power cut leaves the old one or the new one.

    An error names what it is `part_of`, if the user knows that better.
    """
    system, path = filesystem(url)
    with accessing(part_of or url, "written"):
        if is_url(url):
            system.pipe_file(path, bytes(content))
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with draft_of(path, durable=durable) as draft:
            Path(draft).write_bytes(content)


def create(url: str, content: bytes) -> bool:
    """Write a file unless it exists, and tell whether we were first."""
    system, path = filesystem(url)
    with accessing(url, "written"):
        if not is_url(url):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with system.open(path, "xb") as file:
                file.write(content)
        except OSError as error:
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if isinstance(error, FileExistsError) or status in (HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED):
                return False
            raise
        flush_tree(posixpath.dirname(url))
    return True


def read_json(url: str) -> Any:
    """A file's content, or None if there is no such file."""
    content = read_bytes(url)
    return None if content is None else json.loads(content)


def write_json(url: str, content: Any, *, durable: bool = True, part_of: str | None = None) -> None:
    write_bytes(url, json.dumps(content, indent=1, allow_nan=False).encode(), durable=durable, part_of=part_of)


@contextmanager
def draft_of(path: str, *, durable: bool) -> Iterator[str]:
    """A name under which to write a local file. Unless there is an error, it then takes the place of `path`."""
    draft = f"{os.path.splitext(path)[0]}.{uuid.uuid4().hex}.partial"
    try:
        yield draft
        if durable:
            flush(draft)
        os.replace(draft, path)
        if durable:
            flush(os.path.dirname(path))
    finally:
        Path(draft).unlink(missing_ok=True)


def flush(path: str) -> None:
    """Wait until a local file, or a folder's list of names, is on the disk."""
    is_folder = os.path.isdir(path)
    with suppress(*[OSError] if is_folder else []):  # Windows and some network file systems cannot flush folders.
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(url: str) -> None:
    """Flush a folder and all that it holds. An object store has done so before it answers."""
    if not is_url(url):
        for folder, _, names in os.walk(url):
            for name in [*names, "."]:
                flush(os.path.join(folder, name))


def check_apart(outputs: Iterable[Location | None], inputs: Iterable[Location] = ()) -> None:
    """Refuse an output that under any name is, holds or lies in an input or another output.

    The inputs are files and stores, and not folders of files, in which an output may well lie.
    """
    in_folder = cache(_local_ancestry)  # There may be thousands of files in one.
    taken = [(place, _ancestry(place, in_folder), "an input") for place in inputs]
    for output in filter(None, outputs):
        own = _ancestry(output, in_folder)
        for place, theirs, role in taken:
            if own[0] in theirs or theirs[0] in own:
                shown, other = (redact(os.fspath(x)) for x in (output, place))
                relation = "is also" if own[0] == theirs[0] else "overlaps"
                raise StorageError(
                    f"{shown} {relation} {role} ({other}), so it will not be written. Give them different paths."
                )
        taken.append((output, own, "another output"))


def _ancestry(place: Location, in_folder: Callable[[str], list[Any]]) -> list[Any]:
    """What identifies a place and each folder above it, whatever links or spelling lead to it."""
    url = locate(place)
    url = locate(url.rpartition("::")[2]) if _CHAIN.match(url) else url
    if is_url(url):
        system, path = filesystem(url)
        parts = posixpath.normpath(path).split("/")
        return [(system.protocol, *parts[:depth]) for depth in range(len(parts), 0, -1)]
    real = os.path.realpath(url) if os.path.islink(url) else url
    return [_identity(real), *in_folder(os.path.dirname(real))]


def _local_ancestry(folder: str) -> list[Any]:
    real = Path(os.path.realpath(folder))
    return [_identity(str(path)) for path in (real, *real.parents)]


def _identity(path: str) -> Any:
    try:
        found = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return (found.st_dev, found.st_ino) if found.st_ino else os.path.realpath(path)  # Not all file systems have inodes.
