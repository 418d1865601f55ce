"""A file whose format is still to be recognised."""

from dataclasses import dataclass
from functools import cached_property

from qmc_dask.errors import InputError

from .files import File
from .layout.names import role_of
from .options import Options
from .text import Text


@dataclass(frozen=True)
class Candidate:
    file: File
    options: Options
    tasks: int = 1  # That should each get a piece of it.

    @cached_property
    def text(self) -> Text:
        """Its content, for a format that is text."""
        named = self.options.row, self.options.column, self.options.value
        for key, _ in self.file.partition:
            if key in named or role_of(key) in ("row", "column", "value"):
                raise InputError(f"Its column {key!r} is only in its folder's name, which is read for Parquet alone.")
        return Text(self.file, self.options.encoding)

    @cached_property
    def head(self) -> bytes:
        """The first lines of the text, in UTF-8."""
        return self.text.head()
