"""Which columns of a table hold its ids and values, and the reading of those columns."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from qmc_dask.data import ids
from qmc_dask.data.cells import BadCell, Coded, as_column, matches
from qmc_dask.data.triples import Triples
from qmc_dask.errors import InputError
from qmc_dask.ingestion.items import Item, read_items
from qmc_dask.ingestion.options import Options
from qmc_dask.ingestion.values import long_triples
from qmc_dask.kernels import assembly

SUMMARY = "(?i)^((grand )?totals?|sum|mean|average|all):?$"
SUMMARY_FAULT = "{} looks like a summary of the other lines; delete it, or give --as-is"


class Layout(NamedTuple):
    """Positions of the columns that are read. A table is wide if it has `items`."""

    names: list[str]
    has_header: bool
    row: int | None
    column: int | None = None
    value: int | None = None
    lower: int | None = None
    upper: int | None = None
    weight: int | None = None
    time: int | None = None
    items: tuple[int, ...] = ()
    guessed: tuple[str, ...] = ()  # The roles that went to a column for its position alone.

    @property
    def roles(self) -> dict[str, int]:
        names = "row", "column", "value", "lower", "upper", "weight", "time"
        return {role: k for role in names if (k := getattr(self, role)) is not None}

    @property
    def has_values(self) -> bool:
        return bool(self.items) or self.value is not None or self.lower is not None

    @property
    def used(self) -> list[int]:
        return sorted({*self.roles.values(), *self.items})

    @property
    def unused_names(self) -> list[str]:
        return [name for k, name in enumerate(self.names) if k not in self.used]

    @property
    def item_ids(self) -> ids.Ids:
        if not self.has_header:
            return np.arange(len(self.items))
        return ids.canonical(pa.array([self.names[k] for k in self.items], pa.string()))

    @property
    def item_names(self) -> list[str]:
        """Their ids as text, by which their scales are known."""
        return list(map(str, ids.to_array(self.item_ids)))

    def describe(self) -> str:
        def show(k: int) -> str:
            return repr(self.names[k]) if self.has_header else f"field {k + 1}"

        header = "" if self.has_header else "no header, "
        if self.items:
            row = "rows numbered from 0" if self.row is None else f"row = {show(self.row)}"
            return f"wide, {header}{row}, {len(self.items)} items from {show(self.items[0])} to {show(self.items[-1])}"
        return header + ", ".join(f"{role} = {show(k)}" for role, k in self.roles.items())

    def as_flags(self) -> str:
        """The options that name a long table's columns just as they were taken."""
        roles = [(role, getattr(self, role)) for role in ("row", "column", "value")]
        return " ".join(f"--{role} {shlex.quote(self.names[k] or str(k + 1))}" for role, k in roles if k is not None)

    def numbers_lines(self, options: Options) -> bool:
        """Whether the rows are known by their lines' numbers, and not by ids."""
        return self.row is None or options.by_line

    def triples(self, field: Callable[[int], Any], options: Options) -> Triples:
        """Read a table whose k-th column is ``field(k)``."""
        return self._wide_triples(field, options) if self.items else self._long_triples(field, options)

    def _long_triples(self, field: Callable[[int], Any], options: Options) -> Triples:
        def cells(k: int | None) -> Any:
            return None if k is None else as_column(field(k))

        rows = cells(self.row)
        if not (options.as_is or options.pairs) and isinstance(rows, pa.Array) and len(rows) > 1:
            before, last = (str(cell).strip() for cell in rows[-2:].to_pylist())
            if before != last and re.match(SUMMARY, last):
                raise BadCell(len(rows) - 1, SUMMARY_FAULT.format(repr(last)))
        values = cells(self.value) if self.lower is None else (cells(self.lower), cells(self.upper))
        return long_triples(rows, cells(self.column), values, cells(self.weight), options, cells(self.time))

    def _wide_triples(self, field: Callable[[int], Any], options: Options) -> Triples:
        names = self.item_names
        fitted = [j for j, name in enumerate(names) if name not in options.scales.left_alone]
        items = [Item(names[j], self.names[self.items[j]], as_column(field(self.items[j]))) for j in fitted]
        if not items:
            raise BadCell(0, "none of its columns was fitted")
        (values, census), height = read_items(items, options), len(items[0].cells)
        rows = Coded(np.arange(height, dtype=np.uint32), np.arange(height))
        if self.row is not None:
            row_ids = ids.code_ids(field(self.row))
            if not options.as_is and isinstance(row_ids.distinct, pa.Array):
                row_ids.refuse(matches(row_ids.distinct, SUMMARY), SUMMARY_FAULT)
            if not options.by_line:
                rows = row_ids
            elif "row" in self.guessed and len(ids.union([row_ids.distinct])) < height:
                raise self.repeated_ids(self.describe())
        present = np.flatnonzero(assembly.take(~np.isnan(values.distinct), values.codes)).astype(np.uint32)
        columns, lines = np.divmod(present, np.uint32(height))
        return Triples(
            rows=Coded(assembly.take(rows.codes, lines), rows.distinct),
            columns=Coded(columns, self.item_ids.take(fitted)),
            values=Coded(assembly.take(values.codes, present), values.distinct).trimmed(),
            missing=len(values.codes) - len(present),
            numbered=height if self.numbers_lines(options) else 0,
            census=census,
        )

    def repeated_ids(self, description: str) -> InputError:
        """The error for a wide table whose column of ids was a guess, and a wrong one."""
        assert self.row is not None
        return InputError(
            f"A column without a name was taken for the ids, but it repeats ({description}). If it only numbers the "
            f"lines, give --drop {self.row + 1}; if it does hold ids, --row {self.row + 1}; and if the first line is "
            "data, --no-header."
        )
