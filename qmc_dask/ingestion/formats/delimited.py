"""Delimited text, parsed by Arrow. Any text that no other format recognises is taken for it."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.csv as arrow

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded, as_column, matches, replaced, to_arrow, to_numpy
from qmc_dask.data.triples import Triples
from qmc_dask.display import counted
from qmc_dask.errors import InputError
from qmc_dask.ingestion import text
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.layout import headers
from qmc_dask.ingestion.layout.comments import is_comment, without_comments
from qmc_dask.ingestion.layout.dialects import SEPARATORS, Dialect, sniff
from qmc_dask.ingestion.layout.header_rules import mismatch
from qmc_dask.ingestion.layout.roles import choose
from qmc_dask.ingestion.layout.table import Layout
from qmc_dask.ingestion.options import OF_SOME_SOURCES, TABLE, Options, number
from qmc_dask.ingestion.pieces import PIECE, Piece, Source, piece_size
from qmc_dask.ingestion.text import Span, Text, count_lines


def recognises(candidate: Candidate) -> bool:
    return True


def source(candidate: Candidate) -> Source:
    if not candidate.head.strip(b" \t\r\n,;"):
        return Source("empty", [], takes=OF_SOME_SOURCES)
    return Table.of(candidate).source(candidate.options, candidate.tasks)


class Table(NamedTuple):
    """A delimited file as recognised."""

    content: Text
    dialect: Dialect
    layout: Layout
    skip: int  # Lines before the data.

    @classmethod
    def of(cls, candidate: Candidate) -> Table:
        options = candidate.options
        dialect, records = sniff(candidate.head, options)
        grid = [cells for _, cells in records]
        above, header = headers.find_header(grid, dialect.width, options)
        sample = [cells for cells in grid[above:] if any(cells)]
        layout = choose(header, sample, dialect.width, options)
        if max(layout.used) >= dialect.width:
            raise mismatch(layout.names, dialect.width)
        return cls(candidate.text, dialect, layout, records[above - 1][0] if above else 0)

    def source(self, options: Options, tasks: int, amend: Callable[[Triples], Triples] | None = None) -> Source:
        """`amend` changes each piece's triples, and may refuse an entry."""
        most = text.PIECE_BYTES // (4 if self.layout.items else 1)  # A wide table has more entries in as many bytes.
        step = piece_size(self.content.file.unpacked_size, tasks, most, 2**20)
        whole = step if self.content.file.unpacked_size > step else most  # Bytes that deserve a task of their own.
        pieces = (
            Piece(_parse_table, (span, self.dialect, self.layout, options, amend), span.length * PIECE // whole)
            for span, _ in self.content.spans(step, self.skip)
        )
        return Source(self.describe(), pieces, layout=self.layout, takes=TABLE | {"separator", "encoding", "header"})

    def describe(self) -> str:
        facts = [] if self.content.is_utf8 else [self.content.encoding]
        facts.append(f"separated by {SEPARATORS.get(self.dialect.separator, repr(self.dialect.separator))}")
        if (titles := self.skip - 1 if self.layout.has_header else self.skip) > 0:
            facts.append(f"{counted(titles, 'line')} skipped at the top")
        return ", ".join([*facts, self.layout.describe()])


def _parse_table(span: Span, dialect: Dialect, layout: Layout, options: Options, amend: Any) -> Triples:
    data, id_fields = without_comments(span.read()), (layout.row, layout.column)
    fields, kept, height = split_fields(span, data, dialect, layout.used, (layout.value, layout.weight))
    try:
        triples = layout.triples(lambda k: _as_ids(fields[k], options) if k in id_fields else fields[k], options)
        if layout.numbers_lines(options):  # A record of empty cells is no row, but it has its number.
            triples = triples._replace(rows=Coded(triples.rows.codes, np.asarray(kept, np.int64)), numbered=height)
        return amend(triples) if amend else triples
    except BadCell as fault:
        raise located(span, data, dialect, int(kept[fault.position]), fault.reason) from None


def split_fields(
    span: Span, data: bytes, dialect: Dialect, used: list[int], repetitive: tuple[int | None, ...]
) -> tuple[dict[int, Any], Any, int]:
    """The used columns as text, without blank records; the records that were kept; and how many there were.

    The `repetitive` ones come as dictionaries.
    """

    def on_uneven(row: Any) -> str:
        lines = (cells for _, cells in dialect.records(row.text.encode()))
        return "skip" if all(not any(cells) or is_comment(cells) for cells in lines) else "error"

    kinds = {str(k): pa.dictionary(pa.int32(), pa.string()) if k in repetitive else pa.string() for k in used}
    try:
        table = arrow.read_csv(
            pa.BufferReader(dialect.normalise(data) or b"\n"),
            arrow.ReadOptions(
                use_threads=False, block_size=len(data) + 2, column_names=[*map(str, range(dialect.width))]
            ),
            arrow.ParseOptions(delimiter=dialect.delimiter, invalid_row_handler=on_uneven),
            arrow.ConvertOptions(include_columns=list(kinds), column_types=kinds),
        )
    except pa.ArrowInvalid as error:
        raise _malformed(span, data, dialect, error) from None
    if b'"' in data and table.num_rows < count_lines(data.rstrip()) + 1:
        _check_quotes(span, data, dialect)
    fields = {k: as_column(column) for k, column in zip(used, table.columns, strict=True)}
    blank = _blank_lines([fields[k] for k in sorted(used, key=lambda k: k not in repetitive)])
    if not len(blank):
        return fields, range(table.num_rows), table.num_rows
    kept = np.delete(np.arange(table.num_rows), blank)
    return {k: column.take(to_arrow(kept)).cast(pa.string()) for k, column in fields.items()}, kept, table.num_rows


def _check_quotes(span: Span, data: bytes, dialect: Dialect) -> None:
    """A quoted cell may run over several lines, but not over lines that are spelled just as entries are."""

    def is_entry(line: str) -> bool:
        cells = line.split(dialect.delimiter)
        in_prose = ", " in line and dialect.delimiter == ","
        return len(cells) == dialect.width and any(number(cell) is not None for cell in cells) and not in_prose

    before = 0
    for last, cells in dialect.records(data):
        inner = [line for cell in cells for line in cell.splitlines()[1:] if line] if last > before + 1 else []
        if inner and all(map(is_entry, inner[: max(1, len(inner) - 1)][:5])):
            raise span.fault(data, before + 1, "a quote opens here and takes in the lines below; close or remove it")
        before = last


def _blank_lines(columns: list[Any]) -> np.ndarray:
    """Each column is looked at only in the lines that are blank so far, which are soon none."""

    def blanks(column: Any) -> np.ndarray:
        if not pa.types.is_dictionary(column.type):
            return np.flatnonzero(to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) == 0)
        codes = blanks(column.dictionary)
        return np.flatnonzero(np.isin(to_numpy(column.indices), codes)) if len(codes) else codes

    lines = blanks(columns[0])
    for column in columns[1:]:
        if not len(lines):
            break
        lines = lines[blanks(column.take(to_arrow(lines)))]
    return lines


def _as_ids(column: Any, options: Options) -> Any:
    """Ids without the apostrophe that our CSV output puts before a would-be formula."""
    if isinstance(numbers := ids.as_numbers(column), np.ndarray):
        return numbers
    column = column.dictionary_encode()
    if not options.as_is and (rounded := matches(column.dictionary, r"^[1-9][.,][0-9]{1,5}E\+[1-9][0-9]$")).any():
        reason = "a spreadsheet has rounded the id {}, which merges ids; save that column as text, or give --as-is"
        Coded(to_numpy(column.indices), column.dictionary).refuse(rounded, reason)
    cells = replaced(column.dictionary, f"^'({ids.FORMULA})", r"\1")
    return pa.DictionaryArray.from_arrays(column.indices, cells, safe=False)


def located(span: Span, data: bytes, dialect: Dialect, record: int, reason: str) -> InputError:
    lines = (line for line, cells in dialect.records(data) if len(cells) == dialect.width)
    return span.fault(data, next(islice(lines, record, None)), reason)


def _malformed(span: Span, data: bytes, dialect: Dialect, error: Exception) -> InputError:
    for line, cells in dialect.records(data):
        if len(cells) != dialect.width and any(cells) and not is_comment(cells):
            return span.fault(
                data, line, f"expected {dialect.width} fields, as in the other lines, but found {len(cells)}"
            )
        if "UTF8" in str(error) and "\ufffd" in "".join(cells):
            return span.fault(data, line, "this is not UTF-8 like the lines above; give --encoding, such as latin-1")
    return InputError(f"{span.file.name} cannot be read after line {span.line}: {error}")
