"""A backlog's items, as `show` lists them."""

from collections.abc import Sequence
from textwrap import wrap

from rich.console import Group

from cyberined.api import phrases
from cyberined.api.client import ItemSummary
from cyberined.cli.views import formatting
from cyberined.text import one_line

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
