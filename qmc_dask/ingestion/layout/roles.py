"""The choice of a table's layout: by the options, else by the names of its columns, else by their order."""

import re
from collections import Counter
from typing import Any

import numpy as np

from qmc_dask.data import ids
from qmc_dask.errors import InputError
from qmc_dask.ingestion import times
from qmc_dask.ingestion.options import Options, folded, number

from .heads import Grid
from .names import ends_in_id, export_columns, is_name, names_ids, plain_role, role_of
from .table import Layout

_WIDE_HINT = "If it has one line per row and one column per item, give --wide."
_POSITIONS_HINT = "Give the positions, counting from 1, with --row, --column and --value."


def choose(header: list[str] | None, sample: Grid, width: int, options: Options, index: int | None = None) -> Layout:
    """The layout of a table, from its header, its first lines, and the column that was a frame's index."""
    names = header or [str(k + 1) for k in range(width)]
    seen = {k for cells in sample or [names] for k, cell in enumerate(cells) if cell}
    filled = [k for k in range(width) if k in seen or (header and names[k])]
    blank = Layout(names, header is not None, None)
    if options.wide:
        return _wide(blank, sample, filled or [0], index, options)
    layout = _long(blank, sample, filled, options)
    return layout if options.pairs else _with_extras(layout, sample, filled, options)


def _long(layout: Layout, sample: Grid, filled: list[int], options: Options) -> Layout:
    """Each role goes to the column that the options name, else that its name suggests, else that is next."""
    has_values = not _lacks_values(layout, filled, options)
    observed = ["lower", "upper"] if options.has_intervals and has_values else ["value"] * has_values
    names, roles = layout.names, ["row", "column", *observed]
    found = _by_name(names, sample, filled, roles, options)
    open_roles = [role for role in roles if role not in found]
    unnamed_count = len(filled) == len(roles)  # Otherwise a column without a name only numbers the lines.
    unwanted = ("time",) if "value" in roles else ("time", "value")
    spare = [k for k in filled if k not in found.values() and role_of(names[k]) not in unwanted]
    spare = [k for k in spare if names[k] or unnamed_count]
    spare = [k for k in spare if options.time is None or k != find_column(options.time, names)]
    extra = 0 if layout.has_header else 1  # Without a header, one more column is the usual timestamp.
    if not has_values and not any(names[k].casefold() == "id" for k in spare[:1]):
        extra += 1  # Pairs may come with their values, unless the first column may only number them.
    if open_roles and not 0 <= len(spare) - len(open_roles) <= extra:
        problem = "Too few columns" if len(spare) < len(open_roles) else "Cannot tell which columns to use"
        wanted = " ".join(f"--{role} NAME" for role in open_roles)
        raise InputError(f"{problem} among {_listed(names)}. Name them with {wanted}. {_WIDE_HINT}")
    if not layout.has_header and len(open_roles) == 3 and len(spare) == 4 and _fourth_may_be_value(sample, spare):
        raise InputError(f"There is no header, and the fourth field may be the value. {_POSITIONS_HINT}")
    found |= dict(zip(open_roles, spare, strict=False))
    if {"column", "value"} <= set(open_roles) and _are_questions(names[found["column"]], names[found["value"]]):
        raise InputError(f"{_listed(names)} look like items. {_WIDE_HINT} If it is long: {_POSITIONS_HINT}")
    layout = layout._replace(**found, guessed=tuple(open_roles))  # type: ignore[arg-type]
    if "value" in open_roles:
        _check_guessed_value(layout, found["value"], sample)
    return layout


def _lacks_values(layout: Layout, filled: list[int], options: Options) -> bool:
    """Clicks need no option if the table has two columns, beside any of times or weights, and neither names a value."""
    if options.pairs or not options.may_lack_values:
        return options.pairs
    given = [find_column(name, layout.names) for name in (options.time, options.weight) if name is not None]
    roles = [role_of(layout.names[k]) for k in filled if k not in given and (layout.names[k] or len(filled) == 2)]
    return options.clicks or ("value" not in roles and len(roles) - roles.count("time") == 2)


def _with_extras(layout: Layout, sample: Grid, filled: list[int], options: Options) -> Layout:
    """With any column of times; and for clicks, any that counts them, so that a count of 0 is none."""
    left = [k for k in filled if k not in layout.used and layout.names[k]]
    if options.time is not None:
        layout = layout._replace(time=find_column(options.time, layout.names))
        if len(layout.used) < len(layout.roles):
            raise InputError("--time must name a column that has no other part.")
    else:
        named = [k for k in left if not layout.has_header or role_of(layout.names[k]) == "time"]
        layout = layout._replace(time=next((k for k in named if times.look_like_times(_cells(sample, k))), None))
    counts = [k for k in left if k != layout.time and all(map(options.is_value, _cells(sample, k)))]
    counts = counts if len(counts) == 1 else [k for k in counts if role_of(layout.names[k]) == "value"]
    return layout._replace(value=counts[0]) if options.clicks and layout.value is None and counts else layout


def _check_guessed_value(layout: Layout, column: int, sample: Grid) -> None:
    cells = _cells(sample, column)
    if ends_in_id(layout.names[column]):
        doubt = f"{layout.names[column]!r} is named as an id"
    elif any(cells) and all(times.NUMERIC.fullmatch(cell) for cell in cells if cell):
        doubt = f"it holds times, such as {max(cells)}"
    else:
        return
    raise InputError(
        f"By position the values would be in field {column + 1}, but {doubt}. Name the columns with --row, --column "
        f"and --value. If those are the values, give {layout.as_flags()}; if there are none, --clicks."
    )


def _cells(sample: Grid, column: int) -> list[str]:
    return [line[column] for line in sample if len(line) > column]


def _by_name(names: list[str], sample: Grid, filled: list[int], roles: list[str], options: Options) -> dict[str, int]:
    given = {role: getattr(options, role) for role in (roles if options.pairs else [*roles, "weight"])}
    found = {role: find_column(wanted, names) for role, wanted in given.items() if wanted is not None}
    if len(set(found.values())) < len(found):
        raise InputError(f"--{', --'.join(found)} must name different columns.")
    for role in [role for role in roles if role not in found]:
        candidates = [k for k in filled if role_of(names[k]) == role and k not in found.values()]
        # Beside `user_name`, `user_id` is the row; but beside `rating`, `rating_id` is not the value.
        likely = [k for k in candidates if ("id" in names[k].casefold()) != (role == "value")]
        # Nor is a review's `vote`, which most lines lack, beside its `overall`, which none does.
        full = [k for k in likely if all(_cells(sample, k))]
        if len(full) == 1 and all(2 * sum(map(bool, _cells(sample, k))) < len(sample) for k in likely if k not in full):
            likely = full
        if len(candidates) > 1 and len(likely) != 1:
            listed = _listed(names[k] for k in candidates)
            raise InputError(f"{listed} could each be the {role}. Name one with --{role}. {_WIDE_HINT}")
        if candidates:
            found[role] = (likely or candidates)[0]
    left = [k for k in filled if k not in found.values()]
    if found.keys() == {"column", "value"} and len(left) == 1 and ends_in_id(names[left[0]]):  # As in item, resp, id.
        found["row"] = left[0]
    return found


def _are_questions(*names: str) -> bool:
    """Whether names differ only in a number, as q1 and q2 do, and are not a library's for unnamed columns."""
    stem, *others = {re.sub(r"\d+", "", name).casefold().strip("_ ") for name in names}
    return not others and stem not in ("", "v", "x", "c", "f", "var", "field", "col", "column")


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
    response_ids, metadata = export_columns(names)
    row = row if response_ids is None or response_ids in dropped else response_ids
    row = row if options.row is None else find_column(options.row, names)
    is_guess = row is not None and options.row is None and not names[row]
    items = picked or sorted(({k for k, name in enumerate(names) if name} | set(filled)) - {index, *metadata})
    left_out = {row, *dropped}
    items = [k for k in items if k not in left_out]
    if unnamed := [k + 1 for k in items if not names[k] and not picked]:
        raise InputError(
            f"Column {unnamed[0]} has values but no name. Name it, or give {options.advise('drop', [str(unnamed[0])])}."
        )
    if not items:
        raise InputError(f"No columns are left as items among {_listed(names)}.")
    layout = layout._replace(row=row, items=tuple(items), guessed=("row",) if is_guess else ())
    if repeated := [str(name) for name, n in Counter(ids.to_array(layout.item_ids).tolist()).items() if n > 1]:
        raise InputError(f"Two columns have the same name ({_listed(repeated)}). Rename one, or --drop it by position.")
    return layout


def _id_columns(layout: Layout, sample: Grid, filled: list[int], index: int | None, options: Options) -> list[int]:
    """The columns of a wide table that seem to hold its ids, the likeliest first."""

    def distinct(k: int) -> bool:
        return len(set(_cells(sample, k))) == len(_cells(sample, k))

    first = next((k for k in filled if k != index), 0) if layout.has_header else 0
    named = [k for k in (first, filled[-1]) if k != index and layout.names[k] and names_ids(layout.names[k])]
    if index is not None:  # An index with no name is often only what is left of the line numbers.
        return [first, index] if first in named and distinct(first) and not layout.names[index] else [index]
    # Such names may also be items, so their cells must bear them out.
    hinted = len(sample) >= 8 and (plain_role(layout.names[first]) == "column" or layout.names[first].endswith("ID"))
    if first in named or (
        distinct(first) and (hinted or any(is_name(cell, options) for cell in _cells(sample, first)))
    ):
        return [first]
    return [k for k in named if distinct(k)]


def find_column(wanted: str | int, names: list[str]) -> int:
    text = str(wanted).strip()
    for key, spellings in ((text, names), (folded(text), [folded(name) for name in names])):
        if key in spellings and isinstance(wanted, str):
            if spellings.count(key) > 1:
                raise InputError(f"Two columns are called {text!r}. Give its position, counting from 1.")
            return spellings.index(key)
    if text.isdecimal() and 1 <= int(text) <= len(names):
        return int(text) - 1
    raise InputError(f"There is no column {text!r} among {_listed(names)}.")


def _select(wanted: list[str], names: list[str]) -> list[int]:
    ranges = [(item, item) if item in names or ":" not in item else item.split(":", 1) for item in wanted]
    ends = [sorted(find_column(end, names) for end in both) for both in ranges]
    return list(dict.fromkeys(k for first, last in ends for k in range(first, last + 1)))


def _listed(names: Any) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "…", *shown[-3:]])
