"""SPSS and Stata files, with their value labels and the codes that they declare to be missing."""

import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd
lazy import pyreadstat

from qmc_dask.errors import InputError
from qmc_dask.ingestion.candidates import Candidate
from qmc_dask.ingestion.files import File
from qmc_dask.ingestion.options import BLANKS, Options, folded, number
from qmc_dask.ingestion.pieces import Source
from qmc_dask.kernels.vectors import Array
from qmc_dask.store.suffixes import SPSS, STATA

from . import frames

BATTERY = 3  # Variables that share their labels are items on a scale, if there are so many.


def recognises(candidate: Candidate) -> bool:
    return candidate.file.suffix in SPSS + STATA


def source(candidate: Candidate) -> Source:
    options, file = candidate.options, candidate.file
    found = frames.frame(Labelled.read(file, options).as_table(options), options, candidate.tasks, file.name)
    kind = "Stata" if file.suffix in STATA else "SPSS"
    return found._replace(description=f"{kind} {found.description}", takes=found.takes | {"encoding"})


@dataclass(frozen=True)
class Labelled:
    """A file's cells as it holds them, and what it says of them."""

    frame: Any
    meta: Any

    @classmethod
    def read(cls, file: File, options: Options) -> Labelled:
        read = pyreadstat.read_dta if file.suffix in STATA else pyreadstat.read_sav
        try:
            return cls(*read(io.BytesIO(file.read_all()), user_missing=True, encoding=options.encoding))
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            raise InputError(f"{file.name} cannot be read: {error}") from error

    def as_table(self, options: Options) -> Any:
        """With nulls for what is missing. In a wide table, a variable whose values all have labels holds those."""
        columns = {}
        for name in self.frame.columns:
            cells = self.answers(name)
            cells = cells.mask(cells.isin(options.missing_numbers))
            labels = self._labels(name) if options.wide and not self._is_typed_as_numbers(name, options) else {}
            labels = {code: label for code, label in labels.items() if code not in options.missing_numbers}
            if labels and cells.dropna().isin(labels).all():
                codes = pc.index_in(pa.array(cells, pa.float64(), from_pandas=True), pa.array(labels, pa.float64()))
                columns[name] = pa.DictionaryArray.from_arrays(
                    codes, [*labels.values()], ordered=self._is_ordered(name)
                )
            else:
                columns[name] = pa.array(cells, from_pandas=True)
        return pa.table(columns)

    def answers(self, name: str) -> Any:
        cells = self.frame[name]
        return cells.mask(self._are_missing(name, cells)).infer_objects()

    def codes_of(self, name: str, values: Array) -> Any:
        """The inverse of `as_table`, for some values of a variable."""
        codes = {label: code for code, label in self._labels(name).items()}
        return [codes.get(value, value) for value in values.tolist()]

    def content(self, frame: Any, suffix: str) -> bytes:
        """A file of this frame, whose variables are described as in this one."""
        meta = self.meta
        described = {
            "file_label": meta.file_label or "",
            "column_labels": meta.column_names_to_labels,
            "variable_value_labels": meta.variable_value_labels,
            "variable_format": meta.original_variable_types,
        }
        with tempfile.TemporaryDirectory(prefix="qmc-dask-") as folder:
            path = Path(folder, "table")
            if suffix in STATA:
                pyreadstat.write_dta(frame, path, missing_user_values=self._missing_letters(), **described)
            else:
                pyreadstat.write_sav(
                    frame,
                    path,
                    compress=suffix == ".zsav",
                    note=meta.notes or None,
                    missing_ranges=meta.missing_ranges,
                    variable_measure=meta.variable_measure,
                    variable_display_width=meta.variable_display_width,
                    **described,
                )
            return path.read_bytes()

    def _are_missing(self, name: str, cells: Any) -> Any:
        """SPSS declares ranges, and Stata has letters."""
        are_missing = cells.isin(self.meta.missing_user_values.get(name, []))
        for span in self.meta.missing_ranges.get(name, []):
            are_missing |= cells.between(span["lo"], span["hi"])
        return are_missing

    def _missing_letters(self) -> dict[str, list[str]]:
        """Stata's: those that occur, and those that only have a label."""
        seen, labels = self.meta.missing_user_values, self.meta.variable_value_labels
        letters = {
            name: {*seen.get(name, ()), *(x for x in labels.get(name, ()) if isinstance(x, str))} for name in self.frame
        }
        return {name: sorted(own) for name, own in letters.items() if own}

    def _labels(self, name: str) -> dict[float, str]:
        """Of the codes that are answers, rising. None, if the labels could not be read back as those codes."""
        given = self.meta.variable_value_labels.get(name, {})
        codes = pd.Series(sorted(code for code in given if not isinstance(code, str)), dtype=float)
        labels = {code: given[code].strip() for code in codes[~self._are_missing(name, codes)]} if len(codes) else {}
        words = {folded(label) for label in labels.values() if number(label) is None} - (BLANKS - {"none"})
        return labels if len(words) == len(labels) > 1 else {}

    def _is_ordered(self, name: str) -> bool:
        """SPSS calls any variable nominal until it is told otherwise, and Stata has no such thing."""
        if self.meta.variable_measure.get(name) in ("ordinal", "scale"):
            return True
        labels = self.meta.variable_value_labels
        return sum(other == labels[name] for other in labels.values()) >= BATTERY

    @staticmethod
    def _is_typed_as_numbers(name: str, options: Options) -> bool:
        """As when `types` calls it ordinal, so that its codes give the order."""
        given = {folded(str(wanted)): scale for wanted, scale in options.given_scales.items()}.get(folded(name))
        is_on_numbers = bool(options.declared) and not options.declared.are_words
        return is_on_numbers or (given is not None and given.has_mean)
