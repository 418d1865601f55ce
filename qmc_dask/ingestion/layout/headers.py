"""Where a table's data starts, and the names above it."""

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, number

from .comments import is_comment
from .header_rules import decide, mismatch
from .heads import Grid, Head
from .names import is_name


def find_header(grid: Grid, width: int, options: Options) -> tuple[int, list[str] | None]:
    """How many of these lines come before the data, and the header among them if there is one."""
    head = Head.of(grid, width, options)
    if not head.lines:
        return len(grid), None
    line, kind = decide(head)
    if kind == "field numbers":
        return line + 1, None
    if kind == "header":
        start = line + 1 + (_further_lines(head.grid[line + 1 :], options) if options.wide else 0)
        return start, _widened(head.grid[line], head.grid[start:], width, options)
    if options.wide:
        line = _first_row(head.grid, line, width, options)
    # With no header to mark the start, a damaged entry must not pass for a title.
    return next((k for k in range(line) if _holds_entry(head.grid[k], options)), line), None


def _further_lines(below: Grid, options: Options) -> int:
    """Under the names, an export from Qualtrics has a line of the questions' wording, and may have one of ids."""
    for k, cells in enumerate(below[:2]):
        if any(cell.startswith('{"ImportId"') for cell in cells):
            return k + 1
    return int(len(below) > 1 and _is_wording(below[0], below[1:], options))


def _is_wording(cells: list[str], body: Grid, options: Options) -> bool:
    """Whether it has no number, and a phrase of its own above every column of numbers or of repeated answers."""
    if any(map(options.is_value, cells)):
        return False
    phrases = []
    for k, cell in enumerate(cells):
        answers = [line[k] for line in body if len(line) > k and line[k]]
        if answers and (all(not is_name(x, options) for x in answers) or 4 * len(set(answers)) <= len(answers)):
            if not is_name(cell, options) or cell in answers:
                return False
            phrases.append(cell)
    return len(set(phrases)) > max(2, len(phrases) / 2)


def _widened(header: list[str], body: Grid, width: int, options: Options) -> list[str]:
    """A header is one name short if the lines end in a separator, or else if R wrote row names before them."""
    unnamed = [""] * (width - len(header))
    if not unnamed or not any(any(cells[width - 1 :]) for cells in body):
        return header + unnamed
    labels = [cells[0] for cells in body if len(cells) == width]
    numbers = np.array([number(label) for label in labels], float)
    if len(set(labels)) < len(labels) or not (options.wide or (np.diff(numbers) > 0).all()):
        raise mismatch(header, width)
    return unnamed + header


def _first_row(grid: Grid, first: int, width: int, options: Options) -> int:
    """In a wide table without a header, a row with no answers looks like a line above the table."""

    def is_unanswered(k: int) -> bool:
        return len(grid[k]) == width and not any(grid[k][1:]) and not is_comment(grid[k])

    start = first
    if options.row is not None or any(is_name(cells[0], options) for cells in grid[first : first + 20] if cells):
        while start and is_unanswered(start - 1) and grid[start - 1][0]:  # It has an id, or is a title.
            start -= 1
    elif all(is_unanswered(k) and not grid[k][0] for k in range(first)):  # It has a number, or is a margin.
        start = 0
    if start < first and options.header is None:
        raise InputError(
            f"Line {first} could be a row with no answers, or a title or a margin. If it is a row, give --no-header; "
            "otherwise delete it, or add a header."
        )
    return start


def _holds_entry(cells: list[str], options: Options) -> bool:
    return len(cells) > 2 and all(cells[:2]) and not is_comment(cells) and any(map(options.is_value, cells[2:]))
