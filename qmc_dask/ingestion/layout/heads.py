"""The first lines of a table, as the rules for its header see them."""

from dataclasses import dataclass
from functools import cached_property

from qmc_dask.ingestion.options import Options

from .comments import is_comment
from .names import is_name, names_roles

type Grid = list[list[str]]


@dataclass(frozen=True)
class Head:
    grid: Grid
    width: int  # The usual number of fields.
    options: Options

    @classmethod
    def of(cls, grid: Grid, width: int, options: Options) -> Head:
        return cls([_trimmed(cells, width, options) if len(cells) > width else cells for cells in grid], width, options)

    @cached_property
    def lines(self) -> list[int]:
        """Those that are not titles."""
        return [k for k, cells in enumerate(self.grid[:100]) if not _is_title(cells, self.width, self.options)]

    @cached_property
    def top(self) -> int:
        """The first line of the table. Above a wide one, notes such as "Exported,2024" may precede a line of names."""
        if not self.options.wide:
            return self.lines[0]
        full = next((k for k in self.lines if sum(map(bool, self.grid[k])) > 2), self.lines[0])
        is_above_values = any(
            self.options.is_value(cell) for cells in self.grid[full + 1 : full + 20] for cell in cells
        )
        is_names = all(is_name(cell, self.options) for cell in self.grid[full] if cell)
        return full if is_above_values and is_names else self.lines[0]

    @property
    def first(self) -> list[str]:
        """The cells of the top line."""
        return self._table[0]

    @cached_property
    def body(self) -> Grid:
        """The lines below it."""
        return self._table[1:]

    def holds_values(self, column: int) -> bool:
        """Whether every line of the body has a value in this column."""
        return bool(self.body) and all(len(x) > column and self.options.is_value(x[column]) for x in self.body)

    @cached_property
    def _table(self) -> Grid:
        """A wide table may have empty columns to its left or right, which are left out."""
        table = [self.grid[k] for k in self.lines if k >= self.top]
        if not self.options.wide:
            return table
        filled = [k for cells in table for k, cell in enumerate(cells) if cell]
        inner = slice(min(filled), max(filled) + 1)
        return [cells[inner] for cells in table]


def _trimmed(cells: list[str], width: int, options: Options) -> list[str]:
    """An overlong line without a # before its names, or separators after its last field."""
    if cells[0] == "#" and names_roles(cells[1:], options):
        cells = cells[1:]
    return cells if any(cells[width:]) else cells[:width]


def _is_title(cells: list[str], width: int, options: Options) -> bool:
    """A line above the table: blank, a comment, or a few words."""
    filled = [cell for cell in cells if cell]
    if options.wide and cells[:1] == ["#"] and len(filled) == width:  # The heading of a column of line numbers.
        return False
    if not filled or (is_comment(cells) and not names_roles(cells, options)):
        return True
    if len(cells) == width:  # A spreadsheet pads its title with empty cells.
        is_one_word = len(filled) == 1 and not options.is_value(filled[0])
        return is_one_word and width > (2 if options.wide else 1)
    is_damaged_entry = len(filled) > 1 and all(map(options.is_value, filled))
    is_short_header = len(cells) == width - 1 and len(filled) > 2 and (options.wide or names_roles(cells, options))
    return not (is_damaged_entry or is_short_header)
