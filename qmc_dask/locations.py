"""Paths and URLs, and small files at them, on any file system that fsspec serves."""

import json
import os
import re
import uuid
from contextlib import suppress
from typing import Any, TypeAlias

import fsspec

Location: TypeAlias = str | os.PathLike[str]


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def locate(path: Location) -> str:
    """A URL as given, or an absolute path, which means the same to every process."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def redact(text: str) -> str:
    """Text without the credentials that its URLs may carry."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def filesystem(url: str) -> tuple[Any, str]:
    """The file system that serves a location, with no memory of earlier listings, and the path in it."""
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return system, path


def names_in(url: str) -> list[str]:
    system, path = filesystem(url)
    return [name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)] if system.isdir(path) else []


def remove(url: str) -> None:
    system, path = filesystem(url)
    with suppress(FileNotFoundError):
        system.rm(path, recursive=True)


def write_bytes(url: str, content: bytes) -> None:
    """Write or replace a file in one step."""
    system, path = filesystem(url)
    if "://" in url:
        system.pipe_file(path, content)
    else:
        system.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{os.path.splitext(path)[0]}.{uuid.uuid4().hex}.partial"
        system.pipe_file(draft, content)
        os.replace(draft, path)


def write_json(url: str, content: Any) -> None:
    write_bytes(url, json.dumps(content, indent=1, allow_nan=False).encode())


def read_json(url: str) -> Any:
    system, path = filesystem(url)
    return json.loads(system.cat_file(path))
