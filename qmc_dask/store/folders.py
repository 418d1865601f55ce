"""An output folder of Parquet files, which tasks write and which appears only when it is whole."""

import os
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from qmc_dask.errors import StorageError

from . import locations
from .credentials import redact
from .locations import Location, accessing, is_url

MARKER = "_SUCCESS"  # An object store has no folders to rename, so there this comes last.
_OURS = re.compile(rf"part-\d+\.parquet|{MARKER}")


class FolderDraft:
    """Only a file, or a folder of such parts, is replaced; and only with `force`."""

    def __init__(self, path: Location, force: bool, inputs: Iterable[Location] = ()) -> None:
        locations.check_apart([path], inputs)
        url = locations.locate(path)
        self.url, self.force = url if is_url(url) else os.path.realpath(url), force
        self.draft = f"{self.url}.{uuid.uuid4().hex}.partial"
        self.marker = f"{self.draft}/{MARKER}"
        self._check()

    def __enter__(self) -> Self:
        locations.write_bytes(self.marker, b"", part_of=self.url)
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):
            locations.remove(self.draft)

    def add(self, content: Any) -> str:
        """Write a file and tell where. One that a replayed task has left is never published."""
        url = f"{self.draft}/loose/{uuid.uuid4().hex}"
        locations.write_bytes(url, memoryview(content), durable=True, part_of=self.url)
        return url

    def publish(self, files: list[str]) -> None:
        """With these files as its parts, in this order."""
        self._check()
        whole = self.url if is_url(self.url) else f"{self.draft}/whole"
        if is_url(self.url):
            locations.remove(self.url)
        else:
            os.mkdir(whole)
        digits = max(5, len(str(len(files))))  # Readers take the parts in the order of their names.
        for number, file in enumerate(files):
            self._move(file, f"{whole}/part-{number:0{digits}}.parquet")
        self._move(self.marker, f"{whole}/{MARKER}")
        if not is_url(self.url):
            locations.flush(whole)
            if os.path.exists(self.url):
                self._move(self.url, f"{self.draft}/replaced")
            self._move(whole, self.url)
            locations.flush(os.path.dirname(self.url))

    def _move(self, source: str, target: str) -> None:
        system, path = locations.filesystem(source)
        with accessing(self.url, "written"):
            if is_url(source):
                system.mv(path, locations.filesystem(target)[1])
            else:
                os.rename(source, target)

    def _check(self) -> None:
        kind, names = locations.kind_of(self.url), locations.names_in(self.url)
        if kind == "other" or not all(map(_OURS.fullmatch, names)):
            raise StorageError(f"{redact(self.url)} is not a folder of results, so it will not be replaced.")
        if (kind == "file" or names) and not self.force:
            raise StorageError(f"{redact(self.url)} exists. To replace it, give --force (force=True in Python).")
