"""An output folder of Parquet files, which tasks write.

They write into a draft inside it, which readers pass over. Then the parts are moved into place, and the marker last.
"""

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

MARKER = "_SUCCESS"
_RESULT = re.compile(rf"part-\d+\.parquet|{MARKER}")
_DRAFT = re.compile(r"_[0-9a-f]{32}\.partial")


def holds_results(path: Location) -> bool:
    return MARKER in locations.names_in(locations.locate(path))


class FolderDraft:
    """Only a file, or a folder of such parts, is replaced; and only with `force`."""

    def __init__(self, path: Location, force: bool, inputs: Iterable[Location] = ()) -> None:
        locations.check_apart([path], inputs)
        self.url, self.force = locations.locate(path), force
        self.found = self._check()
        self.draft = f"{self.url}{'.' if self.found == 'file' else '/_'}{uuid.uuid4().hex}.partial"
        self.marker = f"{self.draft}/{MARKER}"
        self.moves: list[tuple[str, str]] | None = None  # Those that are left, once publishing has begun.

    def __enter__(self) -> Self:
        locations.write_bytes(self.marker, b"", part_of=self.url)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.moves and isinstance(error, StorageError):
            raise StorageError(f"{error} The parts that were not moved into place are in {redact(self.draft)}.")
        with suppress(OSError):
            if not self.moves:
                locations.remove(self.draft)
            if self.found is None and not is_url(self.url):
                os.rmdir(self.url)  # If it is still empty.

    def add(self, content: Any) -> str:
        """Write a file and tell where. One that a replayed task has left is never published."""
        url = f"{self.draft}/{uuid.uuid4().hex}"
        locations.write_bytes(url, memoryview(content), durable=True, part_of=self.url)
        return url

    def publish(self, files: list[str]) -> None:
        """With these files as its parts, in this order. After an outage, it can be called again."""
        if self.moves is None:
            self._clear()
            digits = max(5, len(str(len(files))))  # Readers take the parts in the order of their names.
            self.moves = [(file, f"part-{number:0{digits}}.parquet") for number, file in enumerate(files)]
            self.moves = [(self.marker, MARKER), *reversed(self.moves)]
        while self.moves:
            file, name = self.moves[-1]
            system, path = locations.filesystem(file)
            with accessing(self.url, "written"):
                system.mv(path, locations.filesystem(f"{self.url}/{name}")[1])
            self.moves.pop()
        if not is_url(self.url):
            locations.flush(self.url)

    def _clear(self) -> None:
        """Remove what is replaced, its marker first, and the drafts of writers that were killed."""
        if self._check() == "file":
            locations.remove(self.url)
        for name in sorted(locations.names_in(self.url), key=lambda name: name != MARKER):
            if f"{self.url}/{name}" != self.draft:
                locations.remove(f"{self.url}/{name}")
        if not is_url(self.url):
            os.makedirs(self.url, exist_ok=True)

    def _check(self) -> str | None:
        kind = locations.kind_of(self.url)
        names = [name for name in locations.names_in(self.url) if not _DRAFT.fullmatch(name)]
        if kind == "other" or not all(map(_RESULT.fullmatch, names)):
            raise StorageError(f"{redact(self.url)} is not a folder of results, so it will not be replaced.")
        if (kind == "file" or names) and not self.force:
            raise StorageError(f"{redact(self.url)} exists. To replace it, give --force (force=True in Python).")
        return kind
