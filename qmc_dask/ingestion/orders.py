"""Answers whose order is well known."""

import re
from collections.abc import Sequence

from .options import folded

# From lowest to highest. Words between two bars are equal, so that a column can have only one of them.
_LADDERS = [
    "no, n | maybe, unsure, not sure | yes, y",
    "false | true",
    "nay | yea, aye",
    "never | almost never, hardly ever, very rarely | rarely, seldom | occasionally | sometimes, some of the time"
    " | about half the time | often, frequently | usually, most of the time, very often, very frequently"
    " | almost always, nearly always | always, all the time, all of the time",
    "never | yearly, once a year | less than monthly, less than once a month | monthly, once a month"
    " | weekly, once a week | several times a week, a few times a week | daily, every day",
    "terrible | very poor, very bad | poor, bad | below average | fair | average, ok, okay | above average | good"
    " | very good | excellent",
    "none | very low | low | medium, moderate, middle | high | very high",
    "none | mild | moderate | severe | very severe",
    "not at all, none at all, none | a little, slightly, a little bit | somewhat, some | moderately, a moderate amount"
    " | quite a bit | a lot, very, very much | extremely, a great deal",
]
_POLES = [
    ("disagree", "agree"), ("dissatisfied", "satisfied"), ("unsatisfied", "satisfied"), ("unlikely", "likely"),
    ("unimportant", "important"), ("unhappy", "happy"), ("inaccurate", "accurate"), ("difficult", "easy"),
    ("oppose", "support"), ("oppose", "favor"), ("oppose", "favour"), ("disapprove", "approve"), ("dislike", "like"),
    ("negative", "positive"), ("worse", "better"),
]  # fmt: skip
_STRENGTHS = "slightly, a little | somewhat, tend to, mildly | moderately, fairly | | mostly | strongly, very, much"
_STRENGTHS += " | extremely, completely, totally"
_NEUTRAL = ("neutral", "undecided", "neither", "the same", "about the same")


def _ranks(ladder: str) -> dict[str, int]:
    return {word.strip(): rank for rank, rung in enumerate(ladder.split("|"), 1) for word in rung.split(",")}


def _between(against: str, towards: str) -> dict[str, int]:
    """As from "strongly disagree" to "agree strongly", or from "not at all likely" to "very likely"."""
    pairs = (against, towards), (towards, against)
    ranks = dict.fromkeys([*_NEUTRAL, *(f"neither {a} {nor} {b}" for a, b in pairs for nor in ("nor", "or"))], 0)
    for adverb, strength in _ranks(_STRENGTHS).items():
        for pole, sign in ((against, -1), (towards, 1)):
            ranks |= dict.fromkeys([f"{adverb} {pole}".strip(), f"{pole} {adverb}".strip()], sign * strength)
    return ranks | {f"not at all {towards}": -9, f"not {towards}": -4, f"not very {towards}": -1}


_FAMILIES = [*map(_ranks, _LADDERS), *(_between(*poles) for poles in _POLES)]


def known_order(words: Sequence[str]) -> list[str] | None:
    """The words from lowest to highest, if that is well known. A number, as in "1 - Never", is ignored."""
    keys = [re.sub(r"[\s_-]+", " ", re.sub(r"^\d+\W+", "", folded(word))).strip(" .") for word in words]
    for ranks in _FAMILIES:
        if all(key in ranks for key in keys) and len({ranks[key] for key in keys}) == len(keys):
            return [word for _, word in sorted(zip(map(ranks.__getitem__, keys), words, strict=True))]
    return None
