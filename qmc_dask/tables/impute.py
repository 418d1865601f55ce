"""Multiple imputation: several copies of a table, each with one joint draw of its blanks."""

import numbers
import tempfile
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd
lazy import pyarrow.parquet as pq

from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.model import results
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location, is_location
from qmc_dask.store.suffixes import STATA, format_suffix

from .filler import Filler, Filling
from .frames import fill, fill_lines, is_frame
from .originals import Original, SurveyFile, open_original

MOST_IMPUTATIONS = 1000


def impute(table: Any, n: int = 20, seed: int = 0, **options: Any) -> list[Any]:
    """A list of `n` copies of a wide table, in each of which the blanks are one draw from their joint posterior.

    Analyse each copy, and pool the results by Rubin's rules. The blanks are taken to be missing at random.

    Parameters
    ----------
    table
        A pandas frame or an Arrow table, whose copies are of its kind; or a file, whose copies are pandas frames.
    **options
        Those of `complete`.
    """
    filler, copies = _filler(table, n, seed, options), list[Any]()
    if is_frame(table):
        filler.draw(n, lambda filling: copies.append(fill(table, filling)))
    elif is_location(table):
        original = open_original(table, filler.reading)
        filler.draw(n, lambda filling: copies.append(pa.concat_tables(_filled(original, filling)).to_pandas()))
    else:
        raise InputError("impute takes a pandas or Arrow table, or a file.")
    return copies


def write_imputations(
    table: Location, out: Location | None, n: int = 20, seed: int = 0, *, force: bool = False, **options: Any
) -> None:
    """Write `impute` of a file as one long table: the original with its blanks, and then the copies.

    `out` is a .csv, .tsv or .parquet file, or None for standard output. Its column .imp is 0 for the original and then
    counts the copies, and .id counts the lines of each from 1. An SPSS or Stata file may also be written as such,
    with its program's own names for those columns.
    """
    filler = _filler(table, n, seed, options)
    if not is_location(table):
        raise InputError("write_imputations takes a file. For a frame, use impute.")
    outputs.check_file(out, force, readers.places([table, options.get("init")]))
    original = open_original(table, filler.reading)
    if isinstance(original, SurveyFile) and original.is_like(str(out)):
        return _write_labelled(original, filler, n, out)
    results.check_name(out)
    _check_names_are_free(original, [".imp", ".id"])
    with tempfile.TemporaryDirectory(prefix="qmc-dask-", dir=out and outputs.local_folder(out)) as folder:
        copies, parts = count(1), list[str]()

        def keep(filling: Filling) -> None:
            for part in _numbered(_filled(original, filling), next(copies)):
                parts.append(f"{folder}/{len(parts)}")
                pq.write_table(part, parts[-1])

        filler.draw(n, keep)
        schema = pq.read_schema(parts[0])
        first = (part.cast(schema) for part in _numbered(_with_nulls(original, filler), 0))
        results.write_tables(chain(first, (pq.ParquetFile(part).read() for part in parts)), out)


def _filler(table: Any, n: int, seed: int, options: dict[str, Any]) -> Filler:
    if not (isinstance(n, numbers.Integral) and 1 <= n <= MOST_IMPUTATIONS):
        raise InputError(f"n must be a whole number from 1 to {MOST_IMPUTATIONS:,}, not {n!r}.")
    return Filler(table, options | {"seed": seed})


def _filled(original: Original, filling: Filling) -> Iterator[Any]:
    for table, lines in original.batches(filling.filler.data):
        yield fill_lines(table, original.layout, lines, filling).replace_schema_metadata()


def _with_nulls(original: Original, filler: Filler) -> Iterator[Any]:
    """In place of any codes for no answer, so that other programs see what was imputed."""
    for table, lines in original.batches(filler.data):
        for column, _, blank in filler.blanks(original.layout, lines):
            cells = pc.if_else(np.isin(np.arange(len(lines)), blank), None, table[column])
            table = table.set_column(column, table.field(column), cells)
        yield table


def _numbered(tables: Iterator[Any], copy: int) -> Iterator[Any]:
    first = 1
    for table in tables:
        ids = np.arange(first, first := first + len(table))
        yield table.add_column(0, ".id", [ids]).add_column(0, ".imp", [np.full(len(table), copy)])


def _write_labelled(original: SurveyFile, filler: Filler, n: int, out: Location | None) -> None:
    """As SPSS lays out its own imputations, or as Stata's ``mi import ice`` takes them."""
    suffix, survey = format_suffix(str(out)), original.survey
    names = ["_mj", "_mi"] if suffix in STATA else ["Imputation_", "Line_"]
    _check_names_are_free(original, names)
    frames = [pd.DataFrame({name: survey.answers(name) for name in survey.frame}) if suffix in STATA else survey.frame]
    filler.draw(n, lambda filling: frames.append(original.filled(filling)))
    long = pd.concat([x.set_axis(x.index + 1) for x in frames], keys=range(n + 1), names=names).reset_index()
    with outputs.open_file(out) as stream:
        stream.write(survey.content(long, suffix))


def _check_names_are_free(original: Original, names: list[str]) -> None:
    if taken := set(names) & set(original.layout.names):
        raise InputError(f"The table has a column {min(taken)!r} already. Give one that holds no imputations.")
