"""The user's own wide table back, with its blanks filled in and everything else as it was."""

from typing import Any

import pyarrow as pa

from qmc_dask.errors import InputError
from qmc_dask.ingestion import files, listing, readers
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.options import KEYWORDS
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location, is_location
from qmc_dask.store.suffixes import PARQUET, WORKBOOKS, format_suffix

from .filler import Filler
from .frames import fill_arrow, fill_frame
from .text_files import Original


def complete(
    table: Any, out: Location | None = None, *, expected: bool = False, force: bool = False, **options: Any
) -> Any:
    """Fill in the blanks of a table with one line per row and one column per item.

    Parameters
    ----------
    table
        A pandas frame or Arrow table, which is returned filled in; or a text, Parquet or Excel file.
    out
        Where to write a file's result, in the file's own format; by default, to standard output.
    expected
        Fill in expected values. By default a blank gets its median level.
    **options
        Those of `ingest` for a wide table, and those of `fit`.
    """
    given = {"wide": True} | {name: value for name, value in options.items() if name in KEYWORDS}
    if not given["wide"]:
        raise InputError("complete takes a wide table. For a long one, use fit and predict.")
    fitting = {name: value for name, value in options.items() if name not in KEYWORDS}
    outputs.check_file(out, force, readers.places([table, options.get("validation"), options.get("init")]))
    filler = Filler(table, readers.options_for(table, **given), fitting, expected)
    if is_location(table):
        content = _filled_file(table, filler, str(out))
        with outputs.open_file(out) as stream:
            stream.write(content)
        return None
    if out is not None or not (isinstance(table, pa.Table) or hasattr(table, "isetitem")):
        raise InputError(
            "complete takes a file and where to write it, or else a pandas or Arrow table, which it returns."
        )
    return fill_arrow(table, filler) if isinstance(table, pa.Table) else fill_frame(table, filler)


def _filled_file(location: Location, filler: Filler, out: str) -> Any:
    file, *others = listing.expand(location)
    kind = _kind(file.path)
    if kind == "text" and "header" not in next(readers.sources(location, filler.reading)).takes:
        raise InputError(
            f"complete writes back delimited text, Parquet and workbooks, and {file.name} is none of them."
        )
    if others or (_kind(out) != kind and (kind, _kind(out)) != ("workbook", "text")):
        raise InputError(
            f"complete takes one file and writes the same kind: name the output like the input ({file.suffix})."
        )
    if kind == "parquet":
        return _filled_parquet(file, filler)
    original = Original(Candidate(file, filler.reading))
    write = original.as_workbook if _kind(out) == "workbook" else original.as_text
    return write(filler.blanks(original.layout, original.lines), out)


def _kind(name: str) -> str:
    suffix = format_suffix(name)
    return "parquet" if suffix in PARQUET else "workbook" if suffix in WORKBOOKS else "text"


def _filled_parquet(file: files.File, filler: Filler) -> Any:
    import pyarrow.parquet as pq

    with file.open() as stream:
        table, sink = pq.read_table(stream), pa.BufferOutputStream()
    pq.write_table(fill_arrow(table, filler), sink)
    return sink.getvalue()
