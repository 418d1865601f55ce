"""Which line of a table is its header, and what the names in it suggest."""

import re

import numpy as np

from ..errors import InputError
from .options import Options, number

Grid = list[list[str]]
_NAMES = {
    "row": "row user customer cust respondent person participant subject student voter legislator reviewer uid",
    "column": "column col item movie film product isbn asin book question bill business song track anime joke iid",
    "value": "value rating score stars star answer response vote grade level label rate val overall bookrating",
    "time": "timestamp time date datetime ts ratingdate created createdat",
}
_ROLES = {word: role for role, words in _NAMES.items() for word in words.split()}
_MISMATCH = "Give it one name for each field, and put quotes around any value with a separator in it."
_UNCLEAR = "The first line could be a header or data. Say which with --header or --no-header."


def role_of(name: str) -> str | None:
    """The role that a header suggests: `userId`, `User-ID` and `user_id:token` all suggest the row."""
    word = re.sub(r"[^a-z]", "", name.partition(":")[0].casefold())
    return _ROLES.get(word) or _ROLES.get(re.sub(r"(ids?|idx|index|name|s)$", "", word))


def plain_role(name: str) -> str | None:
    """As `role_of`, but none for a name with a number, such as `user7`, which is more likely an id."""
    return None if re.search(r"\d", name) else role_of(name)


def names_ids(name: str) -> bool:
    """Whether a wide table's column of this name holds its rows' ids."""
    usual = re.search(r"^(id|name|index|unnamed: 0|#|no\.?|nr\.?)$|[ _.-]id$", name, re.IGNORECASE)
    return bool(not name or plain_role(name) == "row" or usual or re.search(r"[a-z0-9]I[dD]$", name))


def is_name(cell: str, options: Options) -> bool:
    return not options.is_value(cell) and cell.casefold() not in options.meanings


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with a # that is not part of an id, as it is in ``#12,x,4``."""
    return cells[0].startswith("#") and not (
        re.fullmatch(r"#\w+", cells[0]) and any(number(x) is not None for x in cells[1:])
    )


def has_known_header(grid: Grid, width: int, options: Options) -> bool:
    return any(len(cells) == width and _names_roles(cells, options) for cells in grid[:20])


def find_header(grid: Grid, width: int, options: Options) -> tuple[int, list[str] | None]:
    """How many of these lines come before the data, and the header among them if there is one."""
    grid = [_trimmed(cells, width, options) for cells in grid]
    lines = [k for k, cells in enumerate(grid[:100]) if not _is_title(cells, width, options)]
    if not lines:
        return len(grid), None
    if options.header is None and not options.wide and _numbers_the_fields([grid[k] for k in lines]):
        return lines[0] + 1, None
    above = grid[lines[0] - 1] if lines[0] and options.header is None else []
    overlong = len(above) > width and not is_comment(above) and (options.wide or all(map(plain_role, above)))
    if overlong and any(map(options.is_value, grid[lines[0]])):
        raise InputError(f"The header has {len(above)} names, but the lines have {width} fields. {_MISMATCH}")
    find = _wide_header if options.wide else _long_header
    first, is_header = (lines[0], False) if options.header is False else find(grid, lines, options)
    if is_header:
        return first + 1, _widened(grid[first], grid[first + 1 :], width, options)
    # With no header to mark the start, a damaged entry must not pass for a title.
    return next((k for k in range(first) if _holds_entry(grid[k], options)), first), None


def _trimmed(cells: list[str], width: int, options: Options) -> list[str]:
    """A line without a # before its names, or separators after its last field."""
    if len(cells) > width and cells[0] == "#" and _names_roles(cells[1:], options):
        cells = cells[1:]
    return cells if any(cells[width:]) else cells[:width]


def _widened(header: list[str], body: Grid, width: int, options: Options) -> list[str]:
    """A header is one name short if the lines end in a separator, or else if R wrote row names before them."""
    unnamed = [""] * (width - len(header))
    if not unnamed or not any(any(cells[width - 1 :]) for cells in body):
        return header + unnamed
    labels = [cells[0] for cells in body if len(cells) == width]
    numbers = np.array([number(label) for label in labels], float)
    if len(set(labels)) < len(labels) or not (options.wide or (np.diff(numbers) > 0).all()):
        raise InputError(f"The header has {len(header)} names, but the lines have {width} fields. {_MISMATCH}")
    return unnamed + header


def _long_header(grid: Grid, lines: list[int], options: Options) -> tuple[int, bool]:
    """A title can fill a line, so a header is sought in all the lines above the first observation."""
    entry = next((k for k in lines if all(grid[k][:3]) and any(map(options.is_value, grid[k]))), len(grid))
    above = [k for k in lines if k < entry and not any(map(options.is_value, grid[k]))]
    if named := [k for k in above if _names_roles(grid[k], options)]:
        return named[0], True
    first, *body = (grid[k] for k in lines)
    if options.header or first == ["", *map(str, range(len(first) - 1))]:
        return lines[0], True
    if lines[0] not in above:
        return lines[0], False
    if options.pairs:
        return lines[0], _heads_pairs(first, body, options)
    # A line without numbers may also be an entry with no value.
    worded = len(first) > 2 and first[2].casefold() not in options.meanings
    return lines[0], worded and all(first[2:3] != cells[2:3] for cells in body)


def _numbers_the_fields(grid: Grid) -> bool:
    """Whether the first line is the ``0,1,2`` that pandas writes above columns without names."""
    first, *body = grid
    if first != [str(k) for k in range(len(first))] or not body:
        return False
    for k in range(len(first)):  # As an entry, it would be spelled like the others.
        cells = [line[k] for line in body if len(line) > k]
        like, unlike = (r"\d+", ".+") if k < 2 else (r"\d{1,3}", r"\d+\.0+|\d{4,}")
        if any(re.fullmatch(unlike, cell) for cell in cells) and not any(re.fullmatch(like, cell) for cell in cells):
            return True
    raise InputError(_UNCLEAR)


def _heads_pairs(first: list[str], body: Grid, options: Options) -> bool:
    """Whether a first line of words names the columns, and is not a pair of text ids."""
    if any(plain_role(cell) or names_ids(cell) for cell in first):
        return True
    numeric = [bool(body) and all(any(map(options.is_value, cells[k : k + 1])) for cells in body) for k in (0, 1)]
    if any(numeric) and (first[0] == first[-1] or not (all(numeric) or len(body) >= 5)):
        raise InputError(_UNCLEAR)
    return any(numeric)


def _wide_header(grid: Grid, lines: list[int], options: Options) -> tuple[int, bool]:
    """Notes such as "Exported,2024" count as titles if a longer line of names follows them."""
    long = next((k for k in lines if sum(map(bool, grid[k])) > 2), lines[0])
    heads_values = any(options.is_value(cell) for cells in grid[long + 1 : long + 20] for cell in cells)
    first = long if heads_values and all(is_name(cell, options) for cell in grid[long] if cell) else lines[0]
    return first, options.header or _heads_wide(*_without_margin([grid[k] for k in lines if k >= first]), options)


def _without_margin(grid: Grid) -> tuple[list[str], Grid]:
    """The first line and the others, without empty columns to their left or right."""
    filled = [k for cells in grid for k, cell in enumerate(cells) if cell]
    first, *body = (cells[min(filled) : max(filled) + 1] for cells in grid)
    return first, body


def _heads_wide(first: list[str], body: Grid, options: Options) -> bool:
    if sum(is_name(cell, options) for cell in first[1:]) * 2 >= len(first) - 1 or (first[0] and names_ids(first[0])):
        return True
    numbers = [number(cell) for cell in first[1:]]
    if len(set(first)) < len(first) or any(x is None or x % 1 for x in numbers):
        return False
    # Distinct whole numbers: the ids of items, or a row's values?
    seen = {x for cell in {cell for cells in body for cell in cells[1:]} if (x := number(cell)) is not None} or {0.0}
    low, high = min(seen), max(seen)
    outside = [x for x in numbers if x is not None and not low <= x <= high]
    margin = max(5, high - low)  # A few lines may not span the scale.
    far = len(body) >= 8 or any(not low - margin <= x <= high + margin for x in outside)
    if not first[0] or (far and 2 * len(outside) >= len(numbers)):
        return True
    if 2 * len(outside) >= len(numbers) or (len(first) > 2 and (np.diff(np.array(numbers)) == 1).all()):
        raise InputError(_UNCLEAR)
    return False


def _is_title(cells: list[str], width: int, options: Options) -> bool:
    """A line above the table: blank, a comment, or a few words. A damaged line of numbers is no title."""
    filled = [cell for cell in cells if cell]
    if options.wide and cells[:1] == ["#"] and len(filled) == width:  # The heading of a column of line numbers.
        return False
    if not filled or (is_comment(cells) and not _names_roles(cells, options)):
        return True
    if len(cells) != width and not (all(map(options.is_value, filled)) and len(filled) > 1):
        return len(cells) != width - 1 or len(filled) < 3 or not (options.wide or _names_roles(cells, options))
    return len(filled) == 1 and not options.is_value(filled[0]) and width > 1 + options.wide


def _holds_entry(cells: list[str], options: Options) -> bool:
    return len(cells) > 2 and all(cells[:2]) and not is_comment(cells) and any(map(options.is_value, cells[2:]))


def _names_roles(cells: list[str], options: Options) -> bool:
    given = {str(name).casefold() for name in (options.row, options.column, options.value) if isinstance(name, str)}
    return sum(plain_role(cell) is not None for cell in cells) > 1 or any(
        cell.casefold() in given and not cell.isdecimal() for cell in cells
    )
