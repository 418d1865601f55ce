"""A file to be read: its format by its name, and its content unpacked."""

import io
import platform
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from qmc_dask.errors import InputError
from qmc_dask.store import compression, locations
from qmc_dask.store.credentials import has_credentials, without_query
from qmc_dask.store.suffixes import PARQUET, format_suffix

NOT_DATA = re.compile(
    r"""(^|/) ( \. | ~\$                      # Hidden files, and Excel's locks
              | _[^./=]*(/|$)                 # The markers of Spark and its like: _SUCCESS, _metadata, _temporary/
              | (readme|licen[cs]e)(\.\w+)?$
              | [^/]*\.partial(/|$) )         # Our own drafts
    """,
    re.IGNORECASE | re.VERBOSE,
)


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
        return compression.split_name(without_query(self.path))[1] if self.content is None else None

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
        return locations.accessing(self.given if has_credentials(self.given) else self.name, "read", InputError)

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
        members = [name for name in archive.namelist() if not name.endswith("/") and not NOT_DATA.search(name)]
        if len(members) != 1:
            example = f"zip://{members[0] if members else 'MEMBER'}::{self.name}"
            raise InputError(f"{self.name} holds {len(members)} files. Unpack it, or name one as in {example}")
        return archive.open(members[0])
