"""The scale of each column of a wide table, from its census; or else the one scale that they share."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qmc_dask.data.census import Census
from qmc_dask.data.levels import Levels
from qmc_dask.data.scales import Scale, Scales
from qmc_dask.errors import MAX_LEVELS, InputError

from .checks.ranges import check_codes, check_usual_codes, share_a_scale, usual_levels
from .layout.names import ends_in_id, names_ids
from .layout.roles import find_column
from .layout.table import Layout
from .options import Options, folded, loosely, spelled
from .orders import known_order
from .values import DOUBTFUL, PADDED

MOST_CATEGORIES = 64  # Unless `types` says that they are categories. Each takes a score of its own.
LEAST_FOR_IDS = 50  # Numbers. Fewer may run on without a gap by chance.
TOO_FEW = 20  # Answers, to show a column's scale.
_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b|\d\d?:\d\d")


def recognised(census: Census, layout: Layout, options: Options) -> Options:
    """The options by which the table is to be read. They are those given if it is all numbers on one scale."""
    words = _answers(census)
    found = _all_but_numbers(census, words, _given(layout, options), options)
    left_alone = {name: held for name, held in found.items() if isinstance(held, str)}
    fitted = np.flatnonzero([name not in left_alone for name in census.names])
    if not len(fitted):
        raise InputError(f"No column holds answers: {', '.join(Scales({}, left_alone).summary()['left_alone'])}.")

    numeric = np.flatnonzero([name not in found for name in census.names])
    if not options.as_is:
        check_usual_codes(census, numeric, options)
    are_numbers = options.types is None and found.keys() == left_alone.keys()
    if are_numbers and (options.as_is or share_a_scale(census, fitted)):
        return replace(options, scales=Scales({}, left_alone)) if left_alone else options
    if options.types is None and (levels := _shared_words(census, fitted, words)):
        return replace(options, scales=Scales({}, left_alone), levels=levels)
    if not options.as_is:
        headings = dict(zip(layout.item_names, (layout.names[k] for k in layout.items), strict=True))
        check_codes(census, numeric, headings, options)
    usual = usual_levels(census, fitted)
    scales = {census.names[j]: found.get(census.names[j]) or _of_numbers(census, j, usual) for j in fitted.tolist()}
    left_alone |= {name: held for name, held in scales.items() if isinstance(held, str)}
    return replace(options, scales=Scales({name: x for name, x in scales.items() if isinstance(x, Scale)}, left_alone))


def _all_but_numbers(
    census: Census, words: dict[str, Counter[str]], given: dict[str, Scale], options: Options
) -> dict[str, Scale | str]:
    """The scale of each column that is typed or has words, or else what it holds. The rest may yet share one."""
    found = dict[str, Scale | str]()
    may_be_ids = options.items is None and 2 * sum(map(ends_in_id, census.names)) < len(census.names)
    for j, name in enumerate(census.names):
        if name in given:
            found[name] = _as_given(census, j, words.get(name), given[name])
        elif may_be_ids and not options.as_is and _holds_ids(census, j):
            found[name] = "ids"
        elif name in words:
            found[name] = _of_words(census, j, words[name])
    return found


def _given(layout: Layout, options: Options) -> dict[str, Scale]:
    names, given = dict(zip(layout.items, layout.item_names, strict=True)), {}
    for wanted, scale in options.given_scales.items():
        if (column := find_column(str(wanted), layout.names)) not in names:
            raise InputError(f"--types names {wanted!r}, which is not among the items ({layout.describe()}).")
        given[names[column]] = scale
    return given


def _answers(census: Census) -> dict[str, Counter[str]]:
    """The words of each column that has any, in their commonest spellings and without those that mean no answer.

    "NA" and "None" mean none if they stand among numbers anywhere. Otherwise they are answers if the table has empty
    cells for its blanks. Without those only "None" is, unless the other words have an order with no place for it.
    """
    merged = {name: _merged(seen) for name, seen in census.words.items()}
    plain = {name: [word for word in words if folded(word) not in DOUBTFUL] for name, words in merged.items()}
    blanks = {folded(word) for name, words in merged.items() if not plain[name] for word in words}
    answers = {}
    for name, words in merged.items():
        in_order = known_order(plain[name]) and not known_order(list(words))
        doubted = blanks if census.has_empty_cells else blanks | (DOUBTFUL if in_order else DOUBTFUL - {"none"})
        doubted = doubted - set(map(folded, census.orders.get(name, ())))
        if kept := Counter({word: count for word, count in words.items() if folded(word) not in doubted}):
            answers[name] = kept
    return answers


def _merged(seen: Counter[str]) -> Counter[str]:
    spellings, merged = dict[str, str](), Counter[str]()
    for word, count in seen.most_common():
        merged[spellings.setdefault(loosely(word), word)] += count
    return merged


def _holds_ids(census: Census, j: int) -> bool:
    if ends_in_id(census.names[j]):
        return True
    values, counts = census.numbers(j)
    if census.sizes[j] < LEAST_FOR_IDS or not census.are_whole[j] or counts.max() > 1:
        return False
    return names_ids(census.names[j]) or np.ptp(values) + 1 == census.sizes[j]


def _categories(census: Census, j: int, words: Counter[str]) -> list[str]:
    return sorted([*words, *map(spelled, census.numbers(j)[0])], key=folded)


def _of_words(census: Census, j: int, words: Counter[str]) -> Scale | str:
    """Or what the column holds, if it is to be left alone."""
    if order := census.orders.get(census.names[j]):
        return _ordered(order) if 2 <= len(order) <= MAX_LEVELS else "text"
    are_codes = any(re.match(PADDED, word) for word in words)
    if are_codes and not census.are_complete[j]:
        return "codes"
    if words.total() <= census.sizes[j] and not are_codes:  # Its words will be refused, each with its line.
        return _of_numbers(census, j)
    if all(map(_TIME.match, words)):
        return "dates"
    categories = _categories(census, j, words)
    if len(categories) == 1:
        return "one word"
    if order := known_order(categories):
        return _ordered(order)
    size = words.total() + census.sizes[j]
    if len(categories) > MOST_CATEGORIES or 2 * len(categories) > max(size, 4) or len(categories) == size:
        return "codes" if are_codes else "text"
    return _ordered(categories) if len(categories) == 2 else Scale("unordered", Levels.of(categories))


def _of_numbers(census: Census, j: int, usual: Sequence[float] = ()) -> Scale | str:
    """A column with too few answers to show its scale is taken to have the `usual` levels, if they suit it."""
    values, _ = census.numbers(j)
    if not len(values):
        return "nothing"
    if census.sizes[j] < TOO_FEW and np.isin(values, usual).all():
        values = np.array(usual)
    if census.have_few_levels[j]:
        return Scale("binary" if len(values) == 2 else "ordinal", Levels(values).whole_if_possible())
    return Scale("count" if census.are_whole[j] and values[0] >= 0 else "continuous")


def _ordered(words: list[str]) -> Scale:
    return Scale("binary" if len(words) == 2 else "ordinal", Levels.of(words))


def _as_given(census: Census, j: int, words: Counter[str] | None, given: Scale) -> Scale | str:
    """With the levels that the column has."""
    name, values = census.names[j], census.numbers(j)[0]
    if given.levels:
        return given
    if not words and not len(values):
        return "nothing"
    if given.kind in ("count", "continuous"):
        if given.kind == "count" and len(values) and not (census.are_whole[j] and values[0] >= 0):
            raise InputError(
                f"{name!r} cannot be a count, as it has fractions or negative numbers. Call it continuous."
            )
        return given
    levels = Levels.of(_categories(census, j, words)) if words else Levels(values).whole_if_possible()
    most = 2 if given.kind == "binary" else MAX_LEVELS
    if len(levels) > most or not census.are_complete[j]:
        raise InputError(f"{name!r} has too many distinct values to be {given.kind}. Call it continuous, or --drop it.")
    if len(levels) == 1:
        return "one word" if words else Scale("ordinal", levels)
    if words and given.is_ordered:
        order = census.orders.get(name) or known_order(levels.tolist())
        if not order and given.kind == "ordinal":
            example = shlex.quote(f"{name}={','.join(levels.tolist()[:12])}")
            raise InputError(
                f"The order of {name!r} is unknown. List its levels, lowest first, as in --types {example}."
            )
        levels = Levels.of(order) if order else levels
    return Scale(given.kind, levels)


def _shared_words(census: Census, fitted: np.ndarray, words: dict[str, Counter[str]]) -> list[str] | None:
    """The levels, if every column has words from one order."""
    if census.sizes[fitted].any():
        return None
    names = [name for name in census.names[fitted] if name in words]
    if orders := {tuple(census.orders.get(name, ())) for name in names} - {()}:
        return list(*orders) if len(orders) == 1 and all(name in census.orders for name in names) else None
    spellings = {loosely(word): word for name in names for word in words[name]}
    return known_order(list(spellings.values())) if len(spellings) > 1 else None
