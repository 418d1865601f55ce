"""From paths, folders, globs and URLs to the files that they name."""

import glob
import os
import posixpath
import re
import stat
import warnings
from functools import cache
from typing import Any
from urllib.parse import unquote

from qmc_dask.errors import InputError
from qmc_dask.store import locations
from qmc_dask.store.credentials import redact
from qmc_dask.store.locations import Location, is_pipe

from .files import NOT_DATA, File

_IS_PIPE = "is a pipe or a device, and data is read more than once. Save it to a file first."


def expand(location: Location) -> list[File]:
    """The files at a location, by name. Folders and globs leave out hidden files, READMEs, and what we wrote."""
    given, url = os.fspath(location), locations.locate(location)
    (system, path), kind, shown = locations.filesystem(url), locations.kind_of(url), redact(given)
    if is_pipe(url):
        raise InputError(f"{shown} {_IS_PIPE}")
    with locations.accessing(given, "read", InputError):
        if kind == "file":
            return [File(system, path, shown, system.size(path) or 0, given=given)]
        if locations.is_url(url):
            root = path if kind else _before_pattern(path)
            matches, sizes = _list_remote(system, path, is_folder=bool(kind))
        else:
            root = path if kind else locations.locate(_before_pattern(given))
            matches = [path] if kind else _local_matches(given)
            sizes = _list_local(matches, root)
    ours = _our_folders(sizes)
    if stores := [match for match in matches if f"{match}/" in ours]:
        warnings.warn(
            f"{shown} also matches {posixpath.basename(stores[0])}, which is read only if named.", stacklevel=1
        )
    base, asked_for, files = shown if kind else _before_pattern(shown), set(matches), []
    for name in sorted(sizes):
        part = name[len(root) :].lstrip("/")
        is_set_aside = posixpath.basename(name).startswith("_") and name not in asked_for  # As Spark and Arrow do.
        if not (name.startswith(ours) or NOT_DATA.search(part) or is_set_aside):
            files.append(File(system, name, posixpath.join(base, part), sizes[name], None, _partition(part), given))
    if not files:
        raise InputError(f"{shown} holds no files of data." if matches else f"{shown} does not exist.")
    return files


def _before_pattern(path: str) -> str:
    return posixpath.dirname(re.split(r"[*?[]", path)[0])


def _our_folders(sizes: dict[str, int]) -> tuple[str, ...]:
    """The outermost of them, each with a slash at its end."""
    found: list[str] = []
    for folder, name in sorted((posixpath.dirname(path) + "/", posixpath.basename(path)) for path in sizes):
        is_ours = name == "zarr.json" or (name == "submission.json" and f"{folder}job.json" in sizes)
        if is_ours and not (found and folder.startswith(found[-1])):
            found.append(folder)
    return tuple(found)


def _list_remote(system: Any, path: str, is_folder: bool) -> tuple[list[str], dict[str, int]]:
    """What matches, and the sizes of the files at and below that."""
    matches: dict[str, Any] = {path: {"type": "directory"}} if is_folder else system.glob(path, detail=True)
    sizes: dict[str, int] = {}
    for match, facts in matches.items():
        below = system.find(match, detail=True) if facts["type"] == "directory" else {match: facts}
        sizes |= {name: file["size"] or 0 for name, file in below.items()}
    return list(matches), sizes


def _local_matches(pattern: str) -> list[str]:
    """What a shell would give. The working folder is no part of the pattern, as its name may hold a [."""
    matches = glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True)
    return [os.path.abspath(match) for match in matches]


def _list_local(matches: list[str], root: str) -> dict[str, int]:
    """The sizes of the files at and below these paths. Links are followed, but no folder's entry is taken twice."""
    sizes, visited, waiting, real = {}, set(), sorted(matches, reverse=True), cache(os.path.realpath)
    while waiting:
        path = waiting.pop()
        (folder, name), part = os.path.split(path), path[len(root) :]
        entry = real(folder), name, frozenset(_partition(part))
        if NOT_DATA.search(part) or entry in visited:
            continue
        visited.add(entry)
        if not os.path.exists(path):
            raise InputError(f"{path} is a link to nothing.")
        found = os.stat(path)
        if stat.S_ISDIR(found.st_mode):
            waiting += sorted((os.path.join(path, name) for name in os.listdir(path)), reverse=True)
        elif stat.S_ISREG(found.st_mode):
            sizes[path] = found.st_size
        else:
            raise InputError(f"{path} {_IS_PIPE}")
    return sizes


def _partition(path: str) -> tuple[tuple[str, str], ...]:
    """Hive's ``name=value/`` folders. `pyarrow.dataset` parses them too, but it imports pandas to do so."""
    pairs = re.findall(r"([^/=]+)=([^/]*)/", path)
    return tuple((unquote(name), unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")) for name, value in pairs)
