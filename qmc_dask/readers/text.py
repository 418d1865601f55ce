"""Text files, cut into spans of whole lines for tasks to parse."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import MAX_LINE_BYTES, InputError
from .files import File
from .options import Options

PIECE_BYTES = 2**25
HEAD_BYTES = 2**18
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


class Span(NamedTuple):
    """Whole lines of a file. A task reads them itself if the file allows; otherwise they travel with it."""

    file: File
    line: int  # Lines before these.
    offset: int
    length: int
    data: bytes | None
    prefix: bytes = b""

    def read(self) -> bytes:
        data = self.file.read(self.offset, self.length) if self.data is None else self.data
        return self.prefix + data if self.prefix else data

    def fault(self, data: bytes, line: int, reason: str) -> InputError:
        """The error for one of these lines, counted from 1 within their `data`."""
        text = data.splitlines()[line - 1].decode(errors="replace")
        return InputError(f"{self.file.name}, line {self.line + line}: {reason}. The line is {text[:200]!r}.")


class Text(NamedTuple):
    """A text file, whose bytes come out as UTF-8."""

    file: File
    encoding: str

    @classmethod
    def of(cls, file: File, options: Options) -> "Text":
        with file.open() as stream:
            head = stream.read(HEAD_BYTES)
        encoding = options.encoding or _detect(head)
        if encoding is None:
            raise InputError(f"{file.name} is not text, nor a Parquet, Excel, .npy or .npz file by its name.")
        try:
            return cls(file, codecs.lookup(encoding).name)
        except LookupError:
            raise InputError(f"There is no encoding called {encoding!r}.") from None

    def spans(self, size: int, skip: int = 0) -> Iterator[tuple[Span, bytes]]:
        """The file after `skip` lines, cut at line ends that are outside quotes."""
        direct = self.encoding == "utf-8" and self.file.seekable
        line, offset, rest = 0, 0, b""
        with self.file.open() as raw:
            stream = raw if self.encoding == "utf-8" else codecs.EncodedFile(raw, "utf-8", self.encoding)
            more = stream.read(size)
            while data := rest + more:
                more = stream.read(size)
                end = _last_line_end(data) if more else len(data)
                data, rest = data[:end], data[end:]
                if len(rest) > MAX_LINE_BYTES:
                    where = f"{self.file.name}, line {line + count_lines(data) + 1}"
                    raise InputError(
                        f"{where} is longer than the limit of {MAX_LINE_BYTES:,} bytes, or has an unclosed quote."
                    )
                while line < skip and data:
                    length = match.end() if (match := re.search(rb"\r\n?|\n", data)) else len(data)
                    data, line, offset = data[length:], line + 1, offset + length
                if data:
                    carried = None if direct and (more or line > skip) else data  # A small file is not read twice.
                    yield Span(self.file, line, offset, len(data), carried), data
                line, offset = line + count_lines(data), offset + len(data)

    def head(self) -> bytes:
        """The first lines, enough of them to recognise the layout."""
        head = b""
        for _, data in self.spans(HEAD_BYTES):
            head += data
            if count_lines(head) >= 20 or len(head) > MAX_LINE_BYTES:
                break
        return head


def _detect(head: bytes) -> str | None:
    import chardet

    encoding = chardet.detect(head, include_encodings=ENCODINGS, max_bytes=HEAD_BYTES)["encoding"]
    return "utf-8" if encoding == "ascii" else encoding  # Only the head was seen.


def _last_line_end(data: bytes) -> int:
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
    if b'"' in data and data.count(b'"', 0, end) % 2:
        # Either a quoted cell is still open, or some cell holds a stray quote, which is only a character.
        opening = data.rfind(b'"', 0, end)
        if data[opening - 1 : opening] in b',;\t| \n"' and end - opening < 2**16:
            quotes = 1
            while quotes % 2 and end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                quotes, end = quotes + data.count(b'"', start, end), start
    return end


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) or data.count(b"\r")
