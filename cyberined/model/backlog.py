"""Reading the tasks of a Markdown list, as people type one."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cyberined.errors import UsageError
from cyberined.model.names import RunId
from cyberined.model.steps import key_of
from cyberined.text import slug

MAX_ITEMS = 10_000

_BOX = r"\[[ \t]*([xX✓✔~-]?)[ \t]*\](?![(\[:])|([☐☑☒✅✓✔])\ufe0f?"
# What word processors and people use for bullets, and Markdown does not know.
_OTHER_BULLET = rf"[•◦▪‣·●○■\u2013\u2014]|\(\d+\)(?=\s)|-?(?={_BOX})|-(?=[^\W\d])"
_LOOSE_BULLET = re.compile(rf"^([ \t]*)(?:{_OTHER_BULLET}|\d+[.)](?=\s))[ \t\xa0]*")
_BULLET = re.compile(rf"[ \t]*(?:[-*+](?!\S)|\d+[.)](?!\S)|{_OTHER_BULLET})\s*")
_MARKED_AS_DONE = re.compile(r"~~[^~]+~~\s*([-\u2013\u2014(\[].*)?|.*\s[✅✓✔]\ufe0f?")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n[\w-]+:.*?\n---[ \t]*\n", re.DOTALL)


class Item(NamedTuple):
    id: RunId
    """Made of its words, so that it is the same whenever the list is given."""
    task: str
    other_id: RunId
    """An id includes the heading only if the words stand under several. This is its other form."""
    twins: Literal["none", "open", "ticked"]
    """Whether its words stand under other headings too, and if so whether any of those is done."""
    headings: tuple[str, ...] = ()
    """Those that it stands under, the outermost first."""
    after: tuple[int, ...] = ()
    """The open items that it names as coming first, each by its index in `Backlog.items`."""


class Backlog(NamedTuple):
    items: list[Item]
    ticked: int
    warnings: list[str]
    prose: str = ""
    """All of the file that is no item."""


@dataclass
class _Entry:
    first_line: int
    heading: str
    lines: list[str] = field(default_factory=list)


def parse_backlog(text: str, source: str) -> Backlog:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    warnings: list[str] = []
    entries = list(_entries(text.split("\n"), source, warnings))
    if not entries:
        raise UsageError(
            " ".join([f"{source} has no list of tasks", *(f"({one})" for one in warnings[:1])]),
            hint="Start each task's line with `- `. Without --each, the whole file is one task.",
        )
    if len(entries) > MAX_ITEMS:
        raise UsageError(f"{source} has over {MAX_ITEMS:,} items", hint="Give it in parts.")
    read: dict[tuple[str, str], tuple[str, bool]] = {}
    for entry in entries:
        task, is_ticked = _task_of(entry.lines)
        if words := _words(task):
            read.setdefault((words, entry.heading), (task, is_ticked))
    places = Counter(words for words, _ in read)
    done = Counter(words for (words, _), (_, is_ticked) in read.items() if is_ticked)
    items = []
    for (words, heading), (task, is_ticked) in read.items():
        plain, specific = _id_of(words), _id_of(words, heading)
        if not is_ticked and places[words] == 1:
            items.append(Item(plain, task, specific, "none"))
        elif not is_ticked:
            about = f"{task}\n\nThis is about: {heading}" if heading else task
            items.append(Item(specific, about, plain, "ticked" if done[words] else "open"))
    return Backlog(items, done.total(), warnings)


def _id_of(words: str, *heading: str) -> RunId:
    return RunId(f"{slug(words, 24) or 'task'}-{key_of(words, *heading)[:6]}")


def _entries(lines: list[str], source: str, warnings: list[str]) -> Iterator[_Entry]:
    """Yield each item of the outermost lists, with all that is written below it."""
    from markdown_it import MarkdownIt  # slow to import

    markdown = "\n".join(_LOOSE_BULLET.sub(r"\1- ", line) for line in lines)
    tokens = MarkdownIt().disable("inline").parse(markdown)
    heading, entry = "", None
    for at, token in enumerate(tokens):
        is_item = token.type == "list_item_open" and token.level == 1
        if not token.map or not (is_item or (token.level == 0 and "list" not in token.type)):
            continue
        first, end = token.map
        # Markdown wants nested lines as far in as the item's text. People indent by less.
        is_nested = entry and _indent(lines[first]) > _indent(entry.lines[0]) + is_item
        if entry and (is_nested or token.type == "fence"):
            entry.lines = lines[entry.first_line : end]
            continue
        if entry:
            yield entry
        entry = _Entry(first, heading, lines[first:end]) if is_item else None
        if token.type == "heading_open":
            heading = tokens[at + 1].content
        elif token.type == "code_block" and _BULLET.match(lines[first]):
            warnings.append(f"{source}:{first + 1} is indented so far that it is read as code")
    if entry:
        yield entry


def _indent(line: str) -> int:
    expanded = line.expandtabs(4)
    return len(expanded) - len(expanded.lstrip())


def _task_of(lines: list[str]) -> tuple[str, bool]:
    """Return an item's text without its bullet and its box, and whether it is done."""
    first = _BULLET.sub("", lines[0], count=1)
    box = re.match(_BOX, first)
    first = first[box.end() if box else 0 :].strip()
    is_ticked = bool(box and (box[1] or box[2] not in (None, "☐")))
    rest = textwrap.dedent("\n".join(lines[1:]))
    # A blank line keeps the details out of the title. A sentence that goes on stays in it.
    gap = "\n\n" if _BULLET.match(rest) or rest.startswith(("```", "~~~")) else "\n"
    return f"{first}{gap}{rest}".strip(), is_ticked or bool(_MARKED_AS_DONE.fullmatch(first))


def _words(task: str) -> str:
    """Reduce a task to what stays the same when its list is renumbered, ticked or wrapped."""
    lines = (re.sub(f"^(?:{_BOX})", "", _without_bullet(line)) for line in task.split("\n"))
    return " ".join(" ".join(lines).replace("~~", "").split())


def _without_bullet(line: str) -> str:
    return line[found.end() :] if (found := _BULLET.match(line)) else line
