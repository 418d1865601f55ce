"""Compressed files, known by their names. Each reader here raises at a cut, and at any checksum that fails."""

import bz2
import gzip
import io
import lzma
import posixpath
import zipfile
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

CODECS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lzma": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".zip": "zip",
}


def split_name(name: str) -> tuple[str, str | None]:
    """The extension that tells a file's format, in lower case, and its compression: ``.csv`` and ``gzip``."""
    stem, suffix = posixpath.splitext(name.lower())
    return (posixpath.splitext(stem)[1], CODECS[suffix]) if suffix in CODECS else (suffix, None)


def unpacked(raw: Any, codec: str) -> Any:
    """The content of a compressed stream. A zip is an archive, whose member must be chosen, so it is not among them."""
    if codec == "gzip":
        return gzip.open(raw)
    if codec == "xz":
        return io.BufferedReader(_XzStreams(raw))
    # Python's own bz2 stops silently at a damaged stream that is not the first.
    return pa.CompressedInputStream(pa.PythonFile(raw, "r"), codec)


@contextmanager
def packing(raw: Any, name: str) -> Iterator[Any]:
    """A stream that writes to `raw`, compressed with a checksum if `name` asks for that."""
    codec = split_name(name)[1]
    if codec is None:
        yield raw
    elif codec == "zip":
        member = posixpath.splitext(posixpath.basename(name))[0]
        archive = zipfile.ZipFile(raw, "w", zipfile.ZIP_DEFLATED)
        with archive, archive.open(member, "w", force_zip64=True) as stream:
            yield stream
    elif codec == "zstd":
        with zstd.open(raw, "wb", options={zstd.CompressionParameter.checksum_flag: 1}) as writer:
            yield writer
    elif codec == "gzip":
        with gzip.GzipFile(name, "wb", fileobj=raw) as zipped:
            yield zipped
    else:
        with bz2.open(raw, "wb") if codec == "bz2" else lzma.open(raw, "wb") as packed:
            yield packed


class _XzStreams(io.RawIOBase):
    """Streams that follow each other, as parallel tools write them. `lzma.open` would skip a later one if damaged."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.stream = raw, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            if self.stream.eof:
                packed = (self.stream.unused_data + self.raw.read(2**16)).lstrip(b"\0")  # Zeros may pad a stream.
                if not packed:
                    return 0
                self.stream = lzma.LZMADecompressor()
            elif not self.stream.needs_input:
                packed = b""
            elif not (packed := self.raw.read(2**16)):
                raise EOFError("it ends too early")
            content = self.stream.decompress(packed, len(buffer))
        buffer[: len(content)] = content
        return len(content)
