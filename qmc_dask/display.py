"""How summaries and progress appear, in a terminal and in a notebook."""

import html
import sys
from typing import Any

from tqdm import tqdm


class Summarised:
    """Shows `summary` as the object's text and as a table in a notebook."""

    def summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}={brief(value)}" for name, value in self.summary().items())
        return f"{type(self).__name__}({facts})"

    def _repr_html_(self) -> str:
        cell = "<tr><th style='text-align:left'>{}</th><td style='text-align:left'>{}</td></tr>"
        rows = "".join(cell.format(html.escape(k), html.escape(brief(v))) for k, v in self.summary().items())
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


def brief(value: Any) -> str:
    """A value as people like to read it."""
    if isinstance(value, list | tuple):
        shown = [*value[:4], "…", *value[-2:]] if len(value) > 21 else value
        return f"[{', '.join(map(brief, shown))}]"
    if isinstance(value, dict):
        return ", ".join(f"{name} {brief(item)}" for name, item in value.items())
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)


def counted(number: int, noun: str) -> str:
    """As in "1 task" and "2 tasks"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def wants_progress(progress: bool | None) -> bool:
    """By default, progress shows in a terminal or a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress


def say(text: str, progress: bool | None) -> None:
    if wants_progress(progress):
        tqdm.write(text, file=sys.stderr)


def progress_bar(label: str, unit: str, progress: bool | None, **options: Any) -> Any:
    """A bar on standard error. In a log file it is redrawn only now and then."""
    interval = 0.1 if wants_progress(None) else 10.0
    hidden = not wants_progress(progress)
    return tqdm(desc=label, unit=unit, disable=hidden, leave=False, mininterval=interval, delay=interval, **options)
