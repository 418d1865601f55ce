"""Which line of a table is its header, and what the names in it suggest."""

import re
from functools import lru_cache

import numpy as np

from qmc_dask.errors import InputError
from qmc_dask.ingestion.options import Options, folded, number

Grid = list[list[str]]
_NAMES = {
    "row": "row user customer cust respondent person participant subject student voter legislator reviewer rater uid",
    "column": "column col item movie film product isbn asin book question bill business song track anime joke iid",
    "value": "value rating score stars star answer response resp vote grade level label rate val overall bookrating",
    "time": "timestamp time date datetime ts ratingdate created createdat",
}
_ROLES = {word: role for role, words in _NAMES.items() for word in words.split()}
_MISMATCH = "Give it one name for each field, and put quotes around any value with a separator in it."
_UNCLEAR = "The first line could be a header or data. Say which with --header or --no-header."


@lru_cache(4096)  # Each of thousands of files has the same header.
def role_of(name: str) -> str | None:
    """The role that a header suggests: `userId`, `User-ID` and `user_id:token` all suggest the row."""
    word = re.sub(r"[^a-z]", "", name.partition(":")[0].casefold())
    return _ROLES.get(word) or _ROLES.get(re.sub(r"(ids?|idx|index|name|s)$", "", word))


def plain_role(name: str) -> str | None:
    """As `role_of`, but none for a name with a number, such as `user7`, which is more likely an id."""
    return None if re.search(r"\d", name) else role_of(name)


def names_ids(name: str) -> bool:
    """Whether a wide table's column of this name holds its rows' ids."""
    usual = re.fullmatch(r"name|index|unnamed: 0|#|no\.?|nr\.?", name, re.IGNORECASE)
    return bool(not name or plain_role(name) == "row" or usual or ends_in_id(name))


def ends_in_id(name: str) -> bool:
    """As `ID`, `group-id` and `noteId` do, and `COVID` does not."""
    return bool(re.search(r"(?i:(^|[ _.-])id)$|[a-z0-9]I[dD]$", name))


def is_name(cell: str, options: Options) -> bool:
    return not options.is_value(cell) and folded(cell) not in options.meanings


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with a # that is not part of an id, as it is in ``#12,x,4``."""
    return cells[0].startswith("#") and not (
        re.fullmatch(r"#\w+", cells[0]) and any(number(x) is not None for x in cells[1:])
    )


def has_known_header(grid: Grid, width: int, options: Options) -> bool:
    return any(len(cells) == width and _names_roles(cells, options) for cells in grid[:20])


def find_header(grid: Grid, width: int, options: Options) -> tuple[int, list[str] | None]:
    """How many of these lines come before the data, and the header among them if there is one."""
    grid = [_trimmed(cells, width, options) if len(cells) > width else cells for cells in grid]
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
    if options.header is False:
        first, is_header = lines[0], False
    elif (named := _line_of_given_names(grid, lines, options)) is not None:
        first, is_header = named, True
    else:
        first, is_header = find(grid, lines, options)
    if is_header:
        return first + 1, _widened(grid[first], grid[first + 1 :], width, options)
    if options.wide:
        first = _first_row(grid, first, width, options)
    # With no header to mark the start, a damaged entry must not pass for a title.
    return next((k for k in range(first) if _holds_entry(grid[k], options)), first), None


def _trimmed(cells: list[str], width: int, options: Options) -> list[str]:
    """An overlong line without a # before its names, or separators after its last field."""
    if cells[0] == "#" and _names_roles(cells[1:], options):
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


def _line_of_given_names(grid: Grid, lines: list[int], options: Options) -> int | None:
    """Naming a column implies a header: the first line that holds the most of those names."""
    wanted = options.column_names
    held = [len(wanted & set(map(folded, grid[k]))) for k in lines[:20]] if wanted else [0]
    return lines[held.index(max(held))] if max(held) else None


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


def _long_header(grid: Grid, lines: list[int], options: Options) -> tuple[int, bool]:
    """A title can fill a line, so a header is sought in all the lines down to the first observation."""
    entry = next((k for k in lines if all(grid[k][:3]) and any(map(options.is_value, grid[k]))), len(grid))
    worded = [k for k in lines if k <= entry and all(number(cell) is None for cell in grid[k])]
    if named := [k for k in worded if _names_roles(grid[k], options)]:  # A name may happen to be a level too.
        return named[0], True
    above = [k for k in lines if k < entry and not any(map(options.is_value, grid[k]))]
    first, *body = (grid[k] for k in lines)
    if options.header or first == ["", *map(str, range(len(first) - 1))] or _heads_numbers(first, body, options):
        return lines[0], True
    if lines[0] not in above:
        return lines[0], False
    if options.pairs:
        return lines[0], _heads_pairs(first, body, options)
    # A line without numbers may also be an entry with no value.
    names_value = len(first) > 2 and folded(first[2]) not in options.meanings
    return lines[0], names_value and all(first[2:3] != cells[2:3] for cells in body)


def _heads_numbers(first: list[str], body: Grid, options: Options) -> bool:
    """Whether known names and other words stand above columns of numbers, whatever else the line holds."""
    words = [k for k, cell in enumerate(first) if is_name(cell, options)]
    above_numbers = [k for k in words if _holds_values(body, k, options)]
    return len(above_numbers) > 1 and any(plain_role(first[k]) or ends_in_id(first[k]) for k in above_numbers)


def _holds_values(body: Grid, column: int, options: Options) -> bool:
    return bool(body) and all(len(cells) > column and options.is_value(cells[column]) for cells in body)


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
    numeric = [_holds_values(body, k, options) for k in (0, 1)]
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
    inner = slice(min(filled), max(filled) + 1)
    first, *body = (cells[inner] for cells in grid)
    return first, body


def _heads_wide(first: list[str], body: Grid, options: Options) -> bool:
    mostly_names = sum(is_name(cell, options) for cell in first[1:]) * 2 >= len(first) - 1
    if mostly_names or (first[0] and names_ids(first[0])) or _heads_numbers(first, body, options):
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
    words = [cell for cell in cells if not cell.isdecimal()]
    suggestive = [word for word in words if plain_role(word) or (ends_in_id(word) and not re.search(r"\d", word))]
    return len(suggestive) > 1 or not options.column_names.isdisjoint(map(folded, words))
