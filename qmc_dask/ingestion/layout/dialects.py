"""How the lines of a text file are split into fields."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qmc_dask.errors import MAX_LINE_BYTES
from qmc_dask.ingestion.options import Options

from .comments import is_comment
from .heads import Grid
from .names import names_roles

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "::": "'::'", "|": "'|'", " ": "spaces"}
SAMPLE_LINES = 200

csv.field_size_limit(MAX_LINE_BYTES)


class Dialect(NamedTuple):
    """How a file's lines are split into fields."""

    separator: str
    width: int

    @property
    def delimiter(self) -> str:
        """The single character that stands for the separator after `normalise`."""
        return self.separator if len(self.separator) == 1 else "\x1f"

    def normalise(self, data: bytes) -> bytes:
        """With one character between fields, as Arrow needs."""
        if self.separator == " ":
            return _single_spaced(data)
        data = data.replace(self.separator.encode(), b"\x1f") if len(self.separator) > 1 else data
        if b'"' in data and self.delimiter.encode() + b' "' in data:
            # Arrow sees a quote only at the very start of a cell.
            quoted = rf'(?<![^{re.escape(self.delimiter)}\r\n]) *("[^"]*(?:""[^"]*)*")'
            return re.sub(quoted.encode(), rb"\1", data)
        return data

    def records(self, data: bytes) -> Iterator[tuple[int, list[str]]]:
        """Each record's last line, counted from 1, and its cells. This is the slow way, for heads and faults."""
        lines = io.StringIO(self.normalise(data).decode(errors="replace"), newline="")
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.delimiter != " ")
        return ((reader.line_num, list(map(str.strip, cells))) for cells in reader)


class Merit(NamedTuple):
    """What speaks for a separator. A field counts only where those above it tie. Last comes `SEPARATORS`' order."""

    gives_a_table: bool  # Most lines have as many fields, and enough: ";" in ``ann;tea;4,5``.
    gives_known_names: bool  # And one of them is a header: "," in ``user,tags,rating`` above ``ann,a;b;c,4``.
    is_regular: bool  # Most lines have as many fields, if too few: "," in ``ann lee,green tea``.
    gives_enough_fields: bool  # Though many lines differ, as when titles outnumber the entries.
    splits_lines: bool


def sniff(head: bytes, options: Options) -> tuple[Dialect, list[tuple[int, list[str]]]]:
    """The dialect of most merit, and the first records in it."""
    sample = b"".join(head.splitlines(keepends=True)[:SAMPLE_LINES])
    if options.separator:
        separators = [{"\\t": "\t", "tab": "\t", "space": " "}.get(options.separator, options.separator)]
    else:
        separators = [separator for separator in SEPARATORS if separator.encode() in sample] or [","]
    trials = []
    for separator in separators:
        records = list(Dialect(separator, 0).records(sample))
        width, merit = _judge([cells for _, cells in records], options)
        trials.append((merit, Dialect(separator, width), records))
    _, dialect, records = max(trials, key=lambda trial: trial[0])
    return dialect, records


def _judge(grid: Grid, options: Options) -> tuple[int, Merit]:
    """The usual number of fields in a line, and the merit of the separator that gave them."""
    widths = Counter(len(cells) for cells in grid if any(cells) and not is_comment(cells)) or Counter([1])
    # A line that is not split at all may well be a title, so it counts for less.
    width = max(widths, key=lambda width: (widths[width] if width > 1 else widths[width] / 4, width))
    is_regular, is_enough = (
        width > 1 and widths[width] / widths.total() > 0.6,
        width >= (2 if options.pairs or options.clicks else 3),
    )
    has_names = any(len(cells) == width and names_roles(cells, options) for cells in grid[:20])
    return width, Merit(
        gives_a_table=is_regular and is_enough,
        gives_known_names=is_regular and is_enough and has_names,
        is_regular=is_regular,
        gives_enough_fields=is_enough,
        splits_lines=width > 1,
    )


def _single_spaced(data: bytes) -> bytes:
    """With each run of spaces and tabs as one space, and none at either end of a line."""
    codes = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    for side, neighbours in [(1, b" \r\n"), (-1, b"\r\n")]:
        spare = (codes == ord(" ")) & np.roll(np.logical_or.reduce([codes == code for code in neighbours]), side)
        codes = codes[~spare] if spare.any() else codes
    return codes[1:-1].tobytes()
