"""Delimited text: how its lines are split into fields, and their parsing by Arrow."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from qmc_dask.data import ids
from qmc_dask.data.ids import BadCell, Coded
from qmc_dask.errors import MAX_LINE_BYTES, InputError
from qmc_dask.ingestion import text
from qmc_dask.ingestion.layout import headers
from qmc_dask.ingestion.layout.headers import Grid
from qmc_dask.ingestion.layout.roles import Layout, choose
from qmc_dask.ingestion.options import TABLE, Options, number
from qmc_dask.ingestion.text import Span, Text, count_lines
from qmc_dask.ingestion.values import PIECE, Piece, Source, Triples, share

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "::": "'::'", "|": "'|'", " ": "spaces"}

csv.field_size_limit(MAX_LINE_BYTES)


class Format(NamedTuple):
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


class Table(NamedTuple):
    """A delimited file as recognised."""

    content: Text
    format: Format
    layout: Layout
    skip: int  # Lines before the data.

    @classmethod
    def of(cls, content: Text, head: bytes, options: Options) -> "Table":
        form, records = _sniff(head, options)
        grid = [cells for _, cells in records]
        above, header = headers.find_header(grid, form.width, options)
        sample = [cells for cells in grid[above:] if any(cells)]
        layout = choose(header, sample, form.width, options)
        return cls(content, form, layout, records[above - 1][0] if above else 0)

    def source(self, options: Options, tasks: int, then: Callable[[Triples], Triples] | None = None) -> Source:
        """`then` amends each piece's triples, and may refuse an entry."""
        most = text.PIECE_BYTES // (4 if self.layout.items else 1)  # A wide table has more entries in as many bytes.
        step = share(self.content.file.unpacked_size, tasks, most, 2**20)
        whole = step if self.content.file.unpacked_size > step else most  # Bytes that deserve a task of their own.
        pieces = (
            Piece(_parse_table, (span, self.format, self.layout, options, then), span.length * PIECE // whole)
            for span, _ in self.content.spans(step, self.skip)
        )
        separator = SEPARATORS.get(self.format.separator, repr(self.format.separator))
        titles = self.skip - self.layout.has_header
        facts = [self.content.encoding] * (not self.content.is_utf8) + [f"separated by {separator}"]
        facts += [f"{titles} line{'s' * (titles > 1)} skipped at the top"] * (titles > 0) + [self.layout.describe()]
        return Source(", ".join(facts), pieces, layout=self.layout, takes=TABLE | {"separator", "encoding", "header"})


def _parse_table(span: Span, form: Format, layout: Layout, options: Options, then: Any) -> Triples:
    data, id_fields = span.read(), (layout.row, layout.column)
    data = re.sub(rb'(?m)^# [^"\r\n]*(?=\r?$)', b"", data) if b"#" in data else data  # Comments become blank lines.
    fields, kept, height = split_fields(span, data, form, layout.used, (layout.value, layout.weight))
    try:
        triples = layout.triples(lambda k: _as_ids(fields[k], options) if k in id_fields else fields[k], options)
        if layout.row is None:  # A record of empty cells is no row, but it has its number.
            triples = triples._replace(rows=Coded(triples.rows.codes, np.asarray(kept, np.int64)), unnamed=height)
        return then(triples) if then else triples
    except BadCell as fault:
        raise located(span, data, form, int(kept[fault.position]), fault.reason) from None


def split_fields(
    span: Span, data: bytes, form: Format, used: list[int], repetitive: tuple[int | None, ...]
) -> tuple[dict[int, Any], Any, int]:
    """The used columns as text, without blank records; the records that were kept; and how many there were.

    The `repetitive` ones come as dictionaries.
    """
    import pyarrow.csv as arrow

    def on_uneven(row: Any) -> str:
        lines = (cells for _, cells in form.records(row.text.encode()))
        return "skip" if all(not any(cells) or headers.is_comment(cells) for cells in lines) else "error"

    kinds = {str(k): pa.dictionary(pa.int32(), pa.string()) if k in repetitive else pa.string() for k in used}
    try:
        table = arrow.read_csv(
            pa.BufferReader(form.normalise(data) or b"\n"),
            arrow.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=[*map(str, range(form.width))]),
            arrow.ParseOptions(delimiter=form.delimiter, invalid_row_handler=on_uneven),
            arrow.ConvertOptions(include_columns=list(kinds), column_types=kinds),
        )
    except pa.ArrowInvalid as error:
        raise _malformed(span, data, form, error) from None
    if b'"' in data and table.num_rows < count_lines(data.rstrip()) + 1:
        _check_quotes(span, data, form)
    fields = {k: ids.as_column(column) for k, column in zip(used, table.columns, strict=True)}
    blank = _blank_lines([fields[k] for k in sorted(used, key=lambda k: k not in repetitive)])
    if not len(blank):
        return fields, range(table.num_rows), table.num_rows
    kept = np.delete(np.arange(table.num_rows), blank)
    return {k: column.take(ids.to_arrow(kept)).cast(pa.string()) for k, column in fields.items()}, kept, table.num_rows


def _check_quotes(span: Span, data: bytes, form: Format) -> None:
    """A quoted cell may run over several lines, but not over lines that are spelled just as entries are."""

    def is_entry(line: str) -> bool:
        cells = line.split(form.delimiter)
        in_prose = ", " in line and form.delimiter == ","
        return len(cells) == form.width and any(number(cell) is not None for cell in cells) and not in_prose

    before = 0
    for last, cells in form.records(data):
        inner = [line for cell in cells for line in cell.splitlines()[1:] if line] if last > before + 1 else []
        if inner and all(map(is_entry, inner[: max(1, len(inner) - 1)][:5])):
            raise span.fault(data, before + 1, "a quote opens here and takes in the lines below; close or remove it")
        before = last


def _blank_lines(columns: list[Any]) -> np.ndarray:
    """Each column is looked at only in the lines that are blank so far, which are soon none."""

    def blanks(column: Any) -> np.ndarray:
        if not pa.types.is_dictionary(column.type):
            return np.flatnonzero(ids.to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) == 0)
        codes = blanks(column.dictionary)
        return np.flatnonzero(np.isin(ids.to_numpy(column.indices), codes)) if len(codes) else codes

    lines = blanks(columns[0])
    for column in columns[1:]:
        if not len(lines):
            break
        lines = lines[blanks(column.take(ids.to_arrow(lines)))]
    return lines


def _as_ids(column: Any, options: Options) -> Any:
    """Ids without the apostrophe that our CSV output puts before a would-be formula."""
    if isinstance(numbers := ids.as_numbers(column), np.ndarray):
        return numbers
    column = column.dictionary_encode()
    if not options.as_is and (rounded := ids.matches(column.dictionary, r"^[1-9][.,][0-9]{1,5}E\+[1-9][0-9]$")).any():
        reason = "a spreadsheet has rounded the id {}, which merges ids; save that column as text, or give --as-is"
        Coded(ids.to_numpy(column.indices), column.dictionary).refuse(rounded, reason)
    cells = pc.replace_substring_regex(column.dictionary, f"^'({ids.FORMULA})", r"\1")
    return pa.DictionaryArray.from_arrays(column.indices, cells, safe=False)


def located(span: Span, data: bytes, form: Format, record: int, reason: str) -> InputError:
    lines = (line for line, cells in form.records(data) if len(cells) == form.width)
    return span.fault(data, next(islice(lines, record, None)), reason)


def _malformed(span: Span, data: bytes, form: Format, error: Exception) -> InputError:
    for line, cells in form.records(data):
        if len(cells) != form.width and any(cells) and not headers.is_comment(cells):
            return span.fault(
                data, line, f"expected {form.width} fields, as in the other lines, but found {len(cells)}"
            )
        if "UTF8" in str(error) and "\ufffd" in "".join(cells):
            return span.fault(data, line, "this is not UTF-8 like the lines above; give --encoding, such as latin-1")
    return InputError(f"{span.file.name} cannot be read after line {span.line}: {error}")


def _sniff(head: bytes, options: Options) -> tuple[Format, list[tuple[int, list[str]]]]:
    """The first separator that splits most lines into the same number of fields, and enough of them.

    One that also gives a header of known names goes first, as a cell may hold a list such as ``a;b;c``.
    """
    given = {"\\t": "\t", "tab": "\t", "space": " "}.get(options.separator or "", options.separator)
    needed, trials = 2 if options.pairs else 3, []
    head = b"".join(head.splitlines(keepends=True)[:200])
    for separator in [given] if given else [s for s in SEPARATORS if s.encode() in head] or [","]:
        records = list(Format(separator, 0).records(head))
        grid = [cells for _, cells in records]
        width, agreement = _usual_width(grid)
        even, known = width >= needed and agreement > 0.6, headers.has_known_header(grid, width, options)
        merit = even, even and known, width > 1 and agreement > 0.6, width >= needed, width > 1
        trials.append((merit, Format(separator, width), records))
    _, form, records = max(trials, key=lambda trial: trial[0])
    return form, records


def _usual_width(grid: Grid) -> tuple[int, float]:
    widths = Counter(len(cells) for cells in grid if any(cells) and not headers.is_comment(cells)) or Counter([1])
    width = max(widths, key=lambda width: (widths[width] * (1 if width > 1 else 0.25), width))
    return width, widths[width] / widths.total()


def _single_spaced(data: bytes) -> bytes:
    """With each run of spaces and tabs as one space, and none at either end of a line."""
    codes = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    for side, neighbours in [(1, b" \r\n"), (-1, b"\r\n")]:
        spare = (codes == ord(" ")) & np.roll(np.logical_or.reduce([codes == code for code in neighbours]), side)
        codes = codes[~spare] if spare.any() else codes
    return codes[1:-1].tobytes()
