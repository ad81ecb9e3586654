"""A backlog's items: all of them for `show`, and a few lines for the lists of runs."""

from collections.abc import Sequence
from textwrap import wrap

from rich.console import Group

from cyberined.api import phrases
from cyberined.api.client import ItemSummary, RunSummary
from cyberined.cli.views import formatting
from cyberined.text import one_line

_WAITS_SHOWN = 3
_NOTE_WIDTH = 300


def item_list(items: Sequence[ItemSummary], width: int) -> Group:
    """Lay the items out as lines, as rich takes seconds for a table of thousands of rows."""
    widths = [
        max(len(word) for word in column) + 2 for column in zip(*map(_key, items), strict=True)
    ]
    text, indent = formatting.clipped(""), " " * widths[0]
    for item in items:
        standing, name = map(str.ljust, _key(item), widths)
        text.append(standing, phrases.colour_of(item.standing)).append(name, "bold")
        text.append(f"{one_line(item.title)}\n")
        for note in phrases.item_notes(item):
            lines = wrap(
                one_line(note, _NOTE_WIDTH), max(20, width - len(indent)), break_on_hyphens=False
            )
            text.append("".join(f"{indent}{line}\n" for line in lines), "dim")
    text.rstrip()
    return Group(text)


def _key(item: ItemSummary) -> tuple[str, str]:
    return item.standing, item.id


def details(run: RunSummary) -> list[str]:
    """Say which decision would release the most, and what the first waiting items wait for."""
    waiting = [one for one in run.items if one.standing == "waiting"]
    lines = [phrases.best_decision(run), *map(phrases.wait_of, waiting[:_WAITS_SHOWN])]
    if more := len(waiting[_WAITS_SHOWN:]):
        lines.append(f"… and {more:,} more: `cyberine show {run.id}`")
    return [one_line(line, _NOTE_WIDTH) for line in lines if line]
