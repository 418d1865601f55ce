"""What the names in a header suggest."""

import re
from functools import lru_cache

from qmc_dask.ingestion.options import Options, folded

_NAMES = {
    "row": "row user customer cust respondent person participant subject student voter legislator reviewer rater uid",
    "column": "column col item movie film product isbn asin book question bill business song track anime joke iid",
    "value": "value rating score stars star answer response resp vote grade level label rate val overall bookrating",
    "time": "timestamp time date datetime ts ratingdate created createdat",
}
# What Qualtrics records of each response, beside the answers.
_METADATA = re.compile(
    r"(start|end|recorded)date|status|ipaddress|progress|duration.*|finished|recipient.+|externalreference"
    r"|location(latitude|longitude|accuracy)|distributionchannel|userlanguage",
    re.IGNORECASE,
)
_ROLES = {word: role for role, words in _NAMES.items() for word in words.split()}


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


def export_columns(names: list[str]) -> tuple[int | None, set[int]]:
    """If these head an export from Qualtrics: its column of ids, and those that hold no answers."""
    keys = list(map(folded, names))
    if not {"responseid", "startdate"} <= set(keys):
        return None, set()
    return keys.index("responseid"), {k for k, name in enumerate(names) if _METADATA.fullmatch(name)}


def ends_in_id(name: str) -> bool:
    """As `ID`, `group-id` and `noteId` do, and `COVID` does not."""
    return bool(re.search(r"(?i:(^|[ _.-])id)$|[a-z0-9]I[dD]$", name))


def is_name(cell: str, options: Options) -> bool:
    return not options.is_value(cell) and folded(cell) not in options.meanings


def names_roles(cells: list[str], options: Options) -> bool:
    """Whether a line holds two names that suggest roles, or one that the options give."""
    words = [cell for cell in cells if not cell.isdecimal()]
    suggestive = [word for word in words if plain_role(word) or (ends_in_id(word) and not re.search(r"\d", word))]
    return len(suggestive) > 1 or not options.column_names.isdisjoint(map(folded, words))
