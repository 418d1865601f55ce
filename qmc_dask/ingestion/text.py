"""Text files, cut into spans of whole lines for tasks to parse."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qmc_dask.errors import MAX_LINE_BYTES, InputError

from .encodings import detect
from .files import File

PIECE_BYTES = 2**25
HEAD_BYTES = 2**18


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


class Text:
    """A text file, whose bytes come out as UTF-8. While it has shown only ASCII, its encoding is still open."""

    def __init__(self, file: File, encoding: str | None = None) -> None:
        self.file, is_given = file, encoding is not None
        if encoding is None:
            with file.open() as stream:
                encoding = detect(_completed(stream.read(HEAD_BYTES), stream), file.name)
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"There is no encoding called {encoding!r}.") from None
        self.encoding = codecs.lookup(encoding).name
        if is_given and self.encoding == "ascii":
            self.encoding = "utf-8"

    @property
    def is_utf8(self) -> bool:
        return self.encoding in ("ascii", "utf-8")

    def spans(self, size: int, skip: int = 0, quoted: bool = True) -> Iterator[tuple[Span, bytes]]:
        """The file after `skip` lines, cut at line ends. If cells may be `quoted`, at those outside quotes."""
        line, offset, rest = 0, 0, b""
        with self.file.open() as stream:
            blocks = self._blocks(stream, size)
            more = next(blocks, b"")
            while data := rest + more:
                more = next(blocks, b"")
                end = _last_line_end(data, quoted) if more else len(data)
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
                    direct = self.is_utf8 and self.file.seekable
                    carried = None if direct and (more or line > skip) else data  # A small file is not read twice.
                    yield Span(self.file, line, offset, len(data), carried), data
                line, offset = line + count_lines(data), offset + len(data)

    def head(self) -> bytes:
        """The first lines, enough of them to recognise the layout."""
        head = b""
        for _, data in self.spans(HEAD_BYTES, quoted=False):
            head += data
            if count_lines(head) >= 20 or len(head) > MAX_LINE_BYTES:
                break
        return head

    def _blocks(self, stream: Any, size: int) -> Iterator[bytes]:
        decoder = None
        while block := stream.read(size):
            if self.encoding == "ascii" and not block.isascii():
                block = _completed(block, stream)
                self.encoding = codecs.lookup(detect(block, self.file.name)).name
            if self.is_utf8:
                yield block
                continue
            decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
            if decoded := self._decode(decoder, block):
                yield decoded
        if decoder:
            yield self._decode(decoder, b"")

    def _decode(self, decoder: codecs.IncrementalDecoder, block: bytes) -> bytes:
        try:
            return decoder.decode(block, final=not block).encode()
        except UnicodeError as error:
            raise InputError(
                f"{self.file.name} is not {self.encoding} throughout ({error}). Give --encoding."
            ) from None


def _completed(block: bytes, stream: Any) -> bytes:
    """A block with the end of any character that it cuts in two, which alone would suggest another encoding."""
    return block if block.isascii() else block + stream.read(1024)


def _last_line_end(data: bytes, quoted: bool) -> int:
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
    if quoted and b'"' in data and data.count(b'"', 0, end) % 2:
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
