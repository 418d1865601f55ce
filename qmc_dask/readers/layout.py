"""Which line of a table is its header, and which columns hold ids and values."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .. import ids
from ..errors import InputError
from ..ids import Coded
from .options import Options, number
from .triples import Triples, code_values, concatenate, long_triples, without_missing

Grid = list[list[str]]
_NAMES = {
    "row": "row user customer cust respondent person participant subject student voter legislator reviewer uid",
    "column": "column col item movie film product isbn asin book question bill business song track anime joke iid",
    "value": "value rating score stars star answer response vote grade level label rate val overall bookrating",
    "time": "timestamp time date datetime ts ratingdate created createdat",
}
_ROLES = {word: role for role, words in _NAMES.items() for word in words.split()}
_SUMMARY = "(?i)^((grand )?totals?|sum|mean|average):?$"
_WIDE_HINT = "If it has one line per row and one column per item, give --wide."


class Layout(NamedTuple):
    """Positions of the columns that are read. A table is wide if it has `items`."""

    names: list[str]
    has_header: bool
    row: int | None
    column: int | None = None
    value: int | None = None
    weight: int | None = None
    items: tuple[int, ...] = ()
    positional: bool = False

    @property
    def used(self) -> list[int]:
        return sorted({k for k in (self.row, self.column, self.value, self.weight, *self.items) if k is not None})

    @property
    def item_ids(self) -> ids.Ids:
        if not self.has_header:
            return np.arange(len(self.items))
        return ids.canonical(pa.array([self.names[k] for k in self.items], pa.string()))

    def describe(self) -> str:
        def show(k: int) -> str:
            return repr(self.names[k]) if self.has_header else f"field {k + 1}"

        header = "" if self.has_header else "no header, "
        if self.items:
            row = "rows numbered from 0" if self.row is None else f"row = {show(self.row)}"
            return f"wide, {header}{row}, {len(self.items)} items from {show(self.items[0])} to {show(self.items[-1])}"
        roles = [(role, getattr(self, role)) for role in ("row", "column", "value", "weight")]
        return header + ", ".join(f"{role} = {show(k)}" for role, k in roles if k is not None)

    def triples(self, field: Callable[[int], Any], options: Options) -> Triples:
        """Read a table whose k-th column is ``field(k)``."""
        if not self.items:
            rows, columns, values, weights = (None if k is None else field(k) for k in self[2:6])
            return long_triples(rows, columns, values, weights, options)
        values = concatenate([self._item(field(k), k, options) for k in self.items])
        height = len(values.codes) // len(self.items)
        lines = np.arange(height, dtype=np.uint32)
        rows = Coded(lines, np.arange(height)) if self.row is None else ids.code_ids(field(self.row))
        if not options.as_is and isinstance(rows.distinct, pa.Array):
            reason = "{} looks like a summary of the other lines; delete it, or give --as-is"
            rows.refuse(ids.matches(rows.distinct, _SUMMARY), reason)
        columns = Coded(np.repeat(np.arange(len(self.items), dtype=np.uint32), height), self.item_ids)
        rows = Coded(np.tile(rows.codes, len(self.items)), rows.distinct)
        unnamed, fields = height if self.row is None else 0, () if self.has_header else self.items
        return without_missing(Triples(rows, columns, values, unnamed=unnamed, fields=fields))

    def _item(self, cells: Any, k: int, options: Options) -> Coded:
        try:
            return code_values(cells, options)
        except ids.BadCell as fault:
            reason = f"in column {self.names[k]!r}, {fault.reason}. If that column is not an item, give it to --drop"
            raise ids.BadCell(fault.position, reason) from None


def role_of(name: str) -> str | None:
    """The role that a header suggests: `userId`, `User-ID` and `user_id:token` all suggest the row."""
    word = re.sub(r"[^a-z]", "", name.partition(":")[0].casefold())
    return _ROLES.get(word) or _ROLES.get(re.sub(r"(ids?|idx|index|name|s)$", "", word))


def find_header(grid: Grid, width: int, options: Options) -> tuple[int, list[str] | None]:
    """How many of these lines come before the data, and the header among them if there is one."""
    grid = [
        cells[1:] if cells[:1] == ["#"] and _names_roles(cells[1:], options) and len(cells) > width else cells
        for cells in grid
    ]
    lines = [k for k, cells in enumerate(grid[:100]) if not _is_title(cells, width, options)]
    if not lines:
        return len(grid), None
    first = lines[0]
    if options.header is False:
        is_header = False
    elif options.wide:
        # Notes such as "Exported,2024" count as titles if a longer line of names follows them.
        long = next((k for k in lines if sum(map(bool, grid[k])) > 2), first)
        first = (
            long
            if all(_is_name(cell, options) for cell in grid[long] if cell) and _heads_values(grid, long, options)
            else first
        )
        is_header = options.header or _heads_wide(*_without_margin([grid[k] for k in lines if k >= first]), options)
    else:
        # A title can fill a line, so a header is sought in all the lines above the first observation.
        full = [k for k in lines if all(grid[k][:3]) and any(map(options.is_value, grid[k]))]
        above = [k for k in lines if k < (full or [len(grid)])[0] and not any(map(options.is_value, grid[k]))]
        named = [k for k in above if _names_roles(grid[k], options)]
        is_header = bool(options.header or named or (above and above[0] == first and _heads_long(grid, lines, options)))
        first = named[0] if named else first
    if not is_header:  # With no header to mark the start, a damaged entry must not pass for a title.
        return next((k for k in range(first) if _holds_entry(grid[k], options)), first), None
    # A header is one name short if the lines end in a separator, or else if R wrote row names before them.
    unnamed, trailing = [""] * (width - len(grid[first])), not any(any(cells[width - 1 :]) for cells in grid[first:])
    return first + 1, grid[first] + unnamed if trailing else unnamed + grid[first]


def is_comment(cells: list[str]) -> bool:
    """Whether a line starts with a # that is not part of an id, as it is in ``#12,x,4``."""
    return cells[0].startswith("#") and not (
        re.fullmatch(r"#\w+", cells[0]) and any(number(x) is not None for x in cells[1:])
    )


def has_known_header(grid: Grid, width: int, options: Options) -> bool:
    return any(len(cells) == width and _names_roles(cells, options) for cells in grid[:20])


def choose(header: list[str] | None, sample: Grid, width: int, options: Options, index: int | None = None) -> Layout:
    """The layout of a table, from its header, its first lines, and the column that was a frame's index."""
    names = header or [str(k + 1) for k in range(width)]
    filled = [k for k in range(width) if (header and names[k]) or any(k < len(cells) and cells[k] for cells in sample)]
    if options.wide:
        return _wide(Layout(names, header is not None, None), sample, filled or [0], index, options)
    roles = ["row", "column"] if options.pairs else ["row", "column", "value"]
    found = {
        role: _find(getattr(options, role), names) for role in [*roles, "weight"] if getattr(options, role) is not None
    }
    if len(set(found.values())) < len(found):
        raise InputError("--row, --column, --value and --weight must name different columns.")
    suggested = [role_of(name) if header else None for name in names]
    for role in set(roles) - set(found):
        candidates = [k for k in filled if suggested[k] == role and k not in found.values()]
        with_id = [k for k in candidates if "id" in names[k].casefold()]
        if len(candidates) > 1 and len(with_id) != 1:
            raise InputError(
                f"{_listed(names[k] for k in candidates)} could each be the {role}. Name one with --{role}."
            )
        if candidates:
            found[role] = (with_id or candidates)[0]
    open_roles = [role for role in roles if role not in found]
    spare = [
        k
        for k in filled
        if k not in found.values() and suggested[k] != "time" and (names[k] or len(filled) == len(roles))
    ]
    # One more column than needed is the usual timestamp, unless a header says that it is something else.
    allowed = len(open_roles) + (0 if header else 1) + options.pairs
    if open_roles and not len(open_roles) <= len(spare) <= allowed:
        wanted = " ".join(f"--{role} NAME" for role in open_roles)
        problem = "Too few columns" if len(spare) < len(open_roles) else "Cannot tell which columns to use"
        raise InputError(f"{problem} among {_listed(names)}. Name them with {wanted}. {_WIDE_HINT}")
    if not header and len(open_roles) == 3 and len(spare) == 4 and _fourth_may_be_value(sample, spare):
        raise InputError(
            "There is no header, and the fourth field may be the value. Give the positions, counting from 1, "
            "with --row, --column and --value."
        )
    found |= dict(zip(open_roles, spare, strict=False))
    weight = None if options.pairs else found.get("weight")
    return Layout(
        names, header is not None, found["row"], found["column"], found.get("value"), weight, (), "column" in open_roles
    )


def _fourth_may_be_value(sample: Grid, fields: list[int]) -> bool:
    """Whether it holds small numbers, while the first field numbers the lines or the third holds Unix times."""
    lines = [[number(cells[k]) for k in fields] for cells in sample if len(cells) > fields[-1]]
    first, _, third, fourth = np.array(lines, float).reshape(-1, 4).T
    counts_lines = len(first) > 3 and first[0] in (0, 1) and (np.diff(first) == 1).all()
    return bool((abs(fourth) <= 100).any() and (counts_lines or (third > 1e8).all()))


def _wide(layout: Layout, sample: Grid, filled: list[int], index: int | None, options: Options) -> Layout:
    names, picked = layout.names, _select(options.selection("items"), layout.names)
    dropped = _select(options.selection("drop"), names)
    index = filled[0] if index is None and not names[filled[0]] else index
    row = next((k for k in _id_columns(layout, sample, filled, index, options) if k not in picked + dropped), None)
    row = row if options.row is None else _find(options.row, names)
    items = picked or [k for k, name in enumerate(names) if (name or k in filled) and k != index]
    items = [k for k in items if k != row and k not in dropped]
    if unnamed := [k + 1 for k in items if not names[k] and not picked]:
        raise InputError(f"Column {unnamed[0]} has values but no name. Name it, or give --drop {unnamed[0]}.")
    if not items:
        raise InputError(f"No columns are left as items among {_listed(names)}.")
    layout = layout._replace(row=row, items=tuple(items))
    if len(ids.union([layout.item_ids])) < len(items):
        repeated = [name for k, name in enumerate(names) if k in items and names.index(name) != k]
        raise InputError(f"Two columns have the same name ({_listed(repeated)}). Rename one, or --drop it by position.")
    return layout


def _id_columns(layout: Layout, sample: Grid, filled: list[int], index: int | None, options: Options) -> list[int]:
    """The columns of a wide table that seem to hold its ids, the likeliest first."""

    def cells(k: int) -> list[str]:
        return [line[k] for line in sample if len(line) > k]

    def distinct(k: int) -> bool:
        return len(set(cells(k))) == len(cells(k))

    first = next((k for k in filled if k != index), 0) if layout.has_header else 0
    named = [k for k in (first, filled[-1]) if k != index and layout.names[k] and _names_ids(layout.names[k])]
    if index is not None:  # An index with no name is often only what is left of the line numbers.
        return [first, index] if first in named and distinct(first) and not layout.names[index] else [index]
    if first in named or (distinct(first) and any(_is_name(cell, options) for cell in cells(first))):
        return [first]
    return [k for k in named if distinct(k)]


def _find(wanted: str | int, names: list[str]) -> int:
    text = str(wanted).strip()
    for spelled in (names, [name.casefold() for name in names]):
        if (key := text if spelled is names else text.casefold()) in spelled and not isinstance(wanted, int):
            return spelled.index(key)
    if text.isdecimal() and 1 <= int(text) <= len(names):
        return int(text) - 1
    raise InputError(f"There is no column {text!r} among {_listed(names)}.")


def _select(wanted: list[str], names: list[str]) -> list[int]:
    ranges = [(item, item) if item in names or ":" not in item else item.split(":", 1) for item in wanted]
    return list(dict.fromkeys(k for a, b in ranges for k in range(_find(a, names), _find(b, names) + 1)))


def _listed(names: Any) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "…", *shown[-3:]])


def _is_title(cells: list[str], width: int, options: Options) -> bool:
    """A line above the table: blank, a comment, or a few words. A damaged line of numbers is no title."""
    filled = [cell for cell in cells if cell]
    if options.wide and cells[:1] == ["#"] and len(filled) == width:  # The heading of a column of line numbers.
        return False
    if not filled or (is_comment(cells) and not _names_roles(cells, options)):
        return True
    if all(map(options.is_value, filled)) and len(filled) > 1:
        return False
    if len(cells) != width:
        return len(cells) != width - 1 or len(filled) < 3 or not (options.wide or _names_roles(cells, options))
    return len(filled) == 1 and not options.is_value(filled[0]) and width > 1 + options.wide


def _is_name(cell: str, options: Options) -> bool:
    return not options.is_value(cell) and cell.casefold() not in options.meanings


def _heads_values(grid: Grid, line: int, options: Options) -> bool:
    return any(options.is_value(cell) for cells in grid[line + 1 : line + 20] for cell in cells)


def _holds_entry(cells: list[str], options: Options) -> bool:
    return len(cells) > 2 and all(cells[:2]) and not is_comment(cells) and any(map(options.is_value, cells[2:]))


def _names_roles(cells: list[str], options: Options) -> bool:
    given = {str(name).casefold() for name in (options.row, options.column, options.value) if isinstance(name, str)}
    known = [cell for cell in cells if role_of(cell) and not re.search(r"\d", cell) and len(cell) > 1]
    return len(known) > 1 or any(cell.casefold() in given and not cell.isdecimal() for cell in cells)


def _names_ids(name: str) -> bool:
    return (
        not name
        or role_of(name) == "row"
        or bool(
            re.search(r"^(id|name|index|unnamed: 0|#|no\.?|nr\.?)$|[ _.-]id$", name, re.I)
            or name.endswith(("ID", "Id"))
        )
    )


def _heads_long(grid: Grid, lines: list[int], options: Options) -> bool:
    """Whether a first line without numbers or known names is a header, and not an entry with no value."""
    first, *body = (grid[k] for k in lines)
    if options.pairs:
        return bool(body) and any(all(any(map(options.is_value, cells[k : k + 1])) for cells in body) for k in (0, 1))
    return (
        len(first) > 2
        and first[2].casefold() not in options.meanings
        and all(first[2:3] != cells[2:3] for cells in body)
    )


def _without_margin(grid: Grid) -> tuple[list[str], Grid]:
    """The first line and the others, without empty columns to their left or right."""
    filled = [k for cells in grid for k, cell in enumerate(cells) if cell]
    first, *body = (cells[min(filled) : max(filled) + 1] for cells in grid)
    return first, body


def _heads_wide(first: list[str], body: Grid, options: Options) -> bool:
    if sum(_is_name(cell, options) for cell in first[1:]) * 2 >= len(first) - 1 or (first[0] and _names_ids(first[0])):
        return True
    numbers = [number(cell) for cell in first[1:]]
    if len(set(first)) < len(first) or any(x is None or x % 1 for x in numbers):
        return False
    # Distinct whole numbers: the ids of items, or a row's values?
    seen = [x for cells in body for x in map(number, cells[1:]) if x is not None] or [0.0]
    outside = sum(not min(seen) <= x <= max(seen) for x in numbers if x is not None)
    if not first[0] or 2 * outside >= len(numbers):
        return True
    if len(first) > 2 and (np.diff(np.array(numbers)) == 1).all():
        raise InputError("The first line could be a header or data. Say which with --header or --no-header.")
    return False
