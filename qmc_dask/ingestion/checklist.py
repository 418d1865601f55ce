"""The checks that an input must pass once it has been scanned, in order. Each takes the scan and the options.

The first that fails gives the message, so causes come before their effects: a wide table that was read as a long one
would also seem to have stray values.
"""

from qmc_dask.errors import MAX_DIMENSION, InputError

from .checks import guesses
from .checks.strays import check_strays, warn_of_rare_end
from .options import Options
from .scan import Scan


def has_observations(scan: Scan, options: Options) -> None:
    """Fails on a header alone, or on ``ann,tea,NA`` in every line."""
    if not scan.size:
        detail = f"all {scan.missing:,} values are missing" if scan.missing else "it is empty, or has only a header"
        raise InputError(f"There are no observations: {detail}. ({scan.describe()})")


def has_what_was_promised(scan: Scan, options: Options) -> None:
    """Fails on a Matrix Market file that announces 100 entries and ends after 60."""
    promised = [source.expected for source in scan.sources if source.expected is not None]
    lines = scan.size + scan.missing - scan.mirrored
    if len(promised) == len(scan.sources) and sum(promised) != lines:
        raise InputError(f"{scan.describe()}: the header promises {sum(promised):,} entries, but there are {lines:,}.")


def is_within_limits(scan: Scan, options: Options) -> None:
    """Fails on more rows or columns than an index can count."""
    if (most := max(len(scan.rows.ids), len(scan.columns.ids))) > MAX_DIMENSION:
        raise InputError(f"{most:,} ids are past the limit of {MAX_DIMENSION:,} rows or columns.")


def files_agree_on_order(scan: Scan, options: Options) -> None:
    """Fails if one file is headed ``item,user,rating`` and the next has no header."""
    guesses.check_order(scan.sources)


def files_agree_on_values(scan: Scan, options: Options) -> None:
    """Fails if one file has ratings and the next only pairs, which would pass for ratings of 1."""
    lacking = [x for x in scan.sources if x.layout and not x.layout.has_values]
    if lacking and not options.clicks and scan.histogram.values.tolist() != [1]:
        raise InputError(f"{lacking[0].description} has no values, unlike the rest. To use none, give --clicks.")


def is_not_wide(scan: Scan, options: Options) -> None:
    """Fails on ``ann,4,5`` and ``bob,3,4`` without --wide."""
    layouts = [source.layout for source in scan.sources if source.layout and "column" in source.layout.guessed]
    if layouts and not options.as_is:
        guesses.check_long(layouts[0], scan.rows.ids, scan.columns.ids, scan.histogram)


def ids_are_spelled_alike(scan: Scan, options: Options) -> None:
    """Warns of ``Ann`` beside ``ann``."""
    if not options.as_is:
        guesses.warn_of_lookalikes("row", scan.rows.ids)
        guesses.warn_of_lookalikes("column", scan.columns.ids)


def values_vary(scan: Scan, options: Options) -> None:
    """Fails if every value is 5. Ones are clicks."""
    is_constant = scan.histogram.complete and len(scan.histogram.values) == 1
    if options.checks_values and is_constant and (options.wide or scan.histogram.values[0] != 1):
        raise InputError(
            f"Every value is {scan.histogram.values[0]:g}, so there is nothing to learn. "
            f"Are the right columns in use? If these are clicks, give --clicks. ({scan.describe()})"
        )


def no_value_stands_apart(scan: Scan, options: Options) -> None:
    """Fails on 99 among answers from 1 to 5, and warns of a rare 0 beside them."""
    if options.checks_values:
        check_strays(scan.histogram, options)
        warn_of_rare_end(scan.histogram, options)


CHECKS = (
    has_observations,
    has_what_was_promised,
    is_within_limits,
    files_agree_on_order,
    files_agree_on_values,
    is_not_wide,
    ids_are_spelled_alike,
    values_vary,
    no_value_stands_apart,
)
