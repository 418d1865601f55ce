"""The user's own wide table back, with its blanks filled in and everything else as it was."""

from typing import Any

from qmc_dask.display import counted, say
from qmc_dask.errors import InputError
from qmc_dask.ingestion import readers
from qmc_dask.store import outputs
from qmc_dask.store.locations import Location, is_location

from .filler import Filler
from .frames import fill, is_frame
from .originals import open_original


def complete(
    table: Any, out: Location | None = None, *, expected: bool = False, force: bool = False, **options: Any
) -> Any:
    """Fill in the blanks of a table with one line per row and one column per item, each with its best single value.

    Such values agree too well with the rest, so an analysis of them overstates every relation. Use `impute` for that.

    Parameters
    ----------
    table
        A pandas frame or Arrow table, which is returned filled in; or a text, Parquet, Excel, SPSS or Stata file.
    out
        Where to write a file's result, in the file's own format; by default, to standard output.
    expected
        Fill in means where the values are numbers. By default a blank gets its median, or the likeliest category.
    **options
        Those of `ingest` for a wide table, such as `types`; and those of `fit`.
    """
    filler, filled = Filler(table, options), None
    outputs.check_file(out, force, readers.places([table, options.get("validation"), options.get("init")]))
    if is_location(table):
        original = open_original(table, filler.reading)
        original.check_output(str(out))
        filling = filler.best(expected)
        with outputs.open_file(out) as stream:
            original.write(filling, stream, str(out))
    elif out is None and is_frame(table):
        filled = fill(table, filler.best(expected))
    else:
        raise InputError(
            "complete takes a file and where to write it, or else a pandas or Arrow table, which it returns."
        )
    say(
        f"Filled {counted(filler.n_blanks, 'blank')} with single best values. For an analysis, use impute.",
        options.get("progress"),
    )
    return filled
