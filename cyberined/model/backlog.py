"""Reading the tasks of a Markdown list, as people and their tools keep one."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Literal, NamedTuple

from cyberined.errors import UsageError
from cyberined.model.backlog_references import (
    Directory,
    Names,
    label_of,
    references_in,
    without_numbers,
    without_references,
)
from cyberined.model.names import RunId, titled_run_id
from cyberined.model.request import Request
from cyberined.model.steps import key_of
from cyberined.text import abbreviate_list, one_line

MAX_ITEMS = 10_000
_MAX_REFERENCES = 500_000  # ranges could make their number the square of the items'

# Ids are made of an item's words without these boxes, so this set of marks must stay as it is.
_BOX = r"\[[ \t]*+([xX✓✔~-]?)[ \t]*+\](?![(\[:])|([☐☑☒✅✓✔])\ufe0f?"
_ANY_BOX = re.compile(rf"{_BOX}|\[([!?/<>*=])\](?![(\[:])")
# What word processors and people use for bullets, and Markdown does not know.
_OTHER_BULLET = rf"[•◦▪‣·●○■\u2013\u2014]|\(\d+\)(?=\s)|-?(?={_ANY_BOX.pattern})|-(?=[^\W\d])"
_LOOSE_BULLET = re.compile(rf"^([ \t]*+)(?:{_OTHER_BULLET}|\d+[.)](?=\s))[ \t\xa0]*")
_BULLET = re.compile(rf"[ \t]*+(?:[-*+](?!\S)|\d+[.)](?!\S)|{_OTHER_BULLET})\s*")
_NUMBER = re.compile(r"\s*+\(?(\d{1,9})[.)]")
_STRAY_BOX = re.compile(r"[\s>#|*+\d.)-]*+(?:\[ \]|☐)")
_MARKED_AS_DONE = re.compile(r"~~[^~]+~~\s*([-\u2013\u2014(\[].*)?|.*\s[✅✓✔]\ufe0f?")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n[\w-]+:.*?\n---[ \t]*\n", re.DOTALL)

TaskState = Literal["open", "begun", "blocked", "done"]
_STATES: dict[str, TaskState] = {"": "open", "☐": "open", "-": "begun", "/": "begun"}
_STATES |= dict.fromkeys("xX✓✔☑☒✅", "done")  # any other mark is taken for "blocked"

_BEGUN = "marked as begun, and run from what is committed"
_BLOCKED = "not run, as the box is marked neither open nor done"
_HAS_BLOCKED_PART = "not run, as a subtask is blocked"
_WAITS = "not run, as it comes after a blocked item"
_UNDER_TICKED = "open but not run, as the item above it is ticked"
_NO_BOX = "read as context, for want of a checkbox"
_REPEATED = "skipped as a repetition"
_EMPTY = "skipped as empty"
_NOT_IN_A_LIST = "not run, as its checkbox starts no list item"


class Item(NamedTuple):
    id: RunId
    """Made of the item's words, so that it is the same whenever the list is given."""
    task: str
    other_id: RunId
    """The id that the item would have if `twins` were different.

    An id includes the item's heading only if the same words stand under several headings.
    """
    twins: Literal["none", "open", "ticked"]
    """Whether the same words stand under other headings, and if so whether one copy is ticked."""
    headings: tuple[str, ...] = ()
    """The headings above the item, the outermost first."""
    after: tuple[int, ...] = ()
    """The open items that it names as coming first, each by its index in `Backlog.items`."""


class Backlog(NamedTuple):
    items: Sequence[Item]
    ticked: int
    warnings: Sequence[str]
    prose: str = ""
    """All of the file that is no item."""


class _Line(NamedTuple):
    """The line that starts an item or a subtask."""

    at: int
    text: str
    """Without the bullet and the box."""
    box: str
    state: TaskState


@dataclass
class _Entry:
    """A list item, with all that is written below it."""

    first: int
    end: int
    headings: tuple[str, ...]


@dataclass
class _File:
    """A file's lines, and the warnings about lines that are not run as they stand."""

    source: str
    lines: list[str]
    code: set[int] = field(default_factory=set)
    """The lines of fenced code and of comments."""
    remarks: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def place(self, at: int) -> str:
        return f"{self.source}:{at + 1}"

    def line(self, at: int) -> _Line:
        text = _without_bullet(self.lines[at])
        box = _ANY_BOX.match(text)
        text = text[box.end() if box else 0 :].strip()
        state = _STATES.get("".join(box.groups("")), "blocked") if box else "open"
        is_done = _MARKED_AS_DONE.fullmatch(text)
        return _Line(at, text, box[0] if box else "", "done" if is_done else state)

    def bullets(self, entry: _Entry) -> Iterator[_Line]:
        """Yield an entry's first line, and each later one that has a bullet."""
        yield self.line(entry.first)
        for at in range(entry.first + 1, entry.end):
            if at not in self.code and _BULLET.match(self.lines[at]):
                yield self.line(at)

    def warnings(self) -> list[str]:
        def named(at: int) -> str:
            return f"'{one_line(self.line(at).text, 50)}' (line {at + 1})"

        return [
            f"{self.source}: {remark}: {abbreviate_list([named(at) for at in sorted(lines)])}"
            for remark, lines in self.remarks.items()
        ]


@dataclass
class _Task:
    entry: _Entry
    text: str
    line: _Line
    subtasks: list[_Line]
    state: TaskState

    @property
    def key(self) -> tuple[str, str]:
        """Tasks with the same words under the same innermost heading are one task."""
        return _words(self.text), "".join(self.entry.headings[-1:])


def backlog_in(request: Request) -> Backlog:
    """Read the items of a request: an epic's sub-tasks, or else the list that is its task."""
    if not request.sub_tasks:
        return parse_backlog(request.task)
    items = []
    for place, one in enumerate(request.sub_tasks, 1):
        run_id = _id_of(f"issue {one.issue}" if one.issue else one.task, one.task, str(place))
        headings = tuple(f"#{number}" for number in one.between)
        after = tuple(other - 1 for other in one.after)
        items.append(Item(run_id, one.task, run_id, "none", headings, after))
    return Backlog(items, 0, (), request.task)


def parse_backlog(text: str, source: str = "the backlog") -> Backlog:
    """Read a file's open items, in its order. `source` names the file in messages."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _parse(text.rstrip(), source)


@lru_cache(maxsize=1)  # each stage that admits a backlog reads it, and a long one takes seconds
def _parse(text: str, source: str) -> Backlog:
    file = _File(source, text.split("\n"))
    front_matter = found[0].count("\n") if (found := _FRONT_MATTER.match(text)) else 0
    file.code.update(range(front_matter))
    entries, too_deep = _entries(file, front_matter)
    warnings = [f"{file.place(at)} is indented so far that it is read as code" for at in too_deep]
    if not entries:
        raise UsageError(
            " ".join([f"{source} has no list of tasks", *(f"({one})" for one in warnings[:1])]),
            hint="Start each task's line with `- `. Without --each, the whole file is one task.",
        )
    # A check mark is also how the items of a plain list are ticked, so it makes no checklist.
    if any(line.box.startswith(("[", "☐")) for one in entries for line in file.bullets(one)):
        entries = [boxed for entry in entries for boxed in _checkboxes(file, entry)]
    if len(entries) > MAX_ITEMS:
        raise UsageError(f"{source} has over {MAX_ITEMS:,} items", hint="Give it in parts.")
    prose = _prose(file, entries)
    items, ticked = _items(file, [task for one in entries if (task := _task_of(file, one))])
    return Backlog(items, ticked, [*warnings[:5], *file.warnings()], prose)


def as_plain_text(text: str) -> str:
    """Escape a text's checkboxes and references, so that it can stand within an item."""
    lines = []
    for line in text.split("\n"):
        rest = _without_bullet(line)
        lines.append(f"{line.removesuffix(rest)}\\{rest}" if _ANY_BOX.match(rest) else line)
    return without_references("\n".join(lines))


def as_prose(text: str) -> str:
    """Make one paragraph of a text, which starts no item and hides none that follows it."""
    line = " ".join(text.split())
    is_markup = _BULLET.match(line) or _STRAY_BOX.match(line) or re.match("[#<]|```|~~~", line)
    return f"\\{line}" if is_markup else line


def _entries(file: _File, start: int) -> tuple[list[_Entry], list[int]]:
    """Find the items of the outermost lists, and the lists that Markdown takes for code."""
    from markdown_it import MarkdownIt  # slow to import

    lines = file.lines
    markdown = "\n" * start + "\n".join(_LOOSE_BULLET.sub(r"\1- ", line) for line in lines[start:])
    tokens = MarkdownIt().disable("inline").parse(markdown)
    headings: dict[str, str] = {}
    entries, too_deep = [], []
    entry: _Entry | None = None
    for at, token in enumerate(tokens):
        if not token.map:
            continue
        first, end = token.map
        is_comment = token.type == "html_block" and token.content.lstrip().startswith("<!--")
        if token.type == "fence" or is_comment:
            file.code.update(range(first, end))
        is_item = token.type == "list_item_open" and token.level == 1
        if not (is_item or (token.level == 0 and "list" not in token.type)):
            continue
        # Markdown wants nested lines as far in as the item's text. People indent by less.
        is_nested = entry and _indent(lines[first]) > _indent(lines[entry.first]) + is_item
        if entry and (is_nested or token.type == "fence"):
            entry.end = end
            continue
        entry = _Entry(first, end, tuple(headings.values())) if is_item else None
        if entry:
            entries.append(entry)
        elif token.type == "heading_open":
            headings = {tag: words for tag, words in headings.items() if tag < token.tag}
            headings[token.tag] = tokens[at + 1].content
        elif token.type == "code_block" and _BULLET.match(lines[first]):
            too_deep.append(first)
    return entries, too_deep


def _checkboxes(file: _File, entry: _Entry) -> list[_Entry]:
    """Return the outermost checkboxes of an entry. The bullets above one count as its headings."""
    if file.line(entry.first).box:
        return [entry]
    found: list[_Entry] = []
    above: list[tuple[int, _Line]] = []
    current = None
    for at in range(entry.first, entry.end):
        text, indent = file.lines[at], _indent(file.lines[at])
        is_bullet = at not in file.code and _BULLET.match(text)
        if current and indent <= _indent(file.lines[current.first]):
            is_new_paragraph = text.strip() and not file.lines[at - 1].strip()
            if is_bullet or (is_new_paragraph and at not in file.code):
                current.end, current = at, None
        if current or not is_bullet:
            continue
        above = [one for one in above if one[0] < indent]
        if not (line := file.line(at)).box:
            above.append((indent, line))
        elif all(parent.state != "done" for _, parent in above):
            headings = (*entry.headings, *(parent.text for _, parent in above))
            found.append(current := _Entry(at, entry.end, headings))
        elif line.state != "done":
            file.remarks[_UNDER_TICKED].append(at)
    if not found:
        file.remarks[_NO_BOX].append(entry.first)
    return found


def _prose(file: _File, entries: Sequence[_Entry]) -> str:
    in_items = {at for entry in entries for at in range(entry.first, entry.end)}
    named = set(file.remarks.get(_UNDER_TICKED, ()))
    kept = []
    for at, line in enumerate(file.lines):
        kept.append("" if at in in_items else line.rstrip())
        if _STRAY_BOX.match(kept[-1]) and at not in file.code and at not in named:
            file.remarks[_NOT_IN_A_LIST].append(at)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip("\n")


def _task_of(file: _File, entry: _Entry) -> _Task | None:
    line, *below = file.bullets(entry)
    rest = textwrap.dedent("\n".join(file.lines[entry.first + 1 : entry.end]))
    # A blank line keeps the details out of the title. A sentence that goes on stays in it.
    gap = "\n\n" if _BULLET.match(rest) or rest.startswith(("```", "~~~")) else "\n"
    text, state = f"{line.text}{gap}{rest}".strip(), line.state
    subtasks = [one for one in below if one.box]
    if not _words(text):
        file.remarks[_EMPTY].append(line.at)
        return None
    if state == "done":
        # Whoever ticks an item seldom ticks each line below it, so those are not run again.
        for subtask in (one for one in subtasks if one.state != "done"):
            file.remarks[_UNDER_TICKED].append(subtask.at)
    elif state == "blocked":
        file.remarks[_BLOCKED].append(line.at)
    elif any(one.state == "blocked" for one in subtasks):
        file.remarks[_HAS_BLOCKED_PART].append(line.at)
        state = "blocked"
    return _Task(entry, text, line, subtasks, state)


def _items(file: _File, tasks: Sequence[_Task]) -> tuple[list[Item], int]:
    """Make an item of each task that can be run, and count those that are ticked."""
    firsts: dict[tuple[str, str], int] = {}
    same_as = [firsts.setdefault(task.key, at) for at, task in enumerate(tasks)]
    for at, task in enumerate(tasks):
        if same_as[at] != at and task.state != "done":
            file.remarks[_REPEATED].append(task.line.at)
    after = _runnable(file, tasks, _prerequisites(file, tasks, same_as))
    index = {at: number for number, at in enumerate(sorted(after))}
    places = Counter(words for words, _ in firsts)
    done = Counter(words for (words, _), at in firsts.items() if tasks[at].state == "done")
    alike = Counter(map(without_numbers, places))
    items = []
    for (words, heading), at in firsts.items():
        if at not in after:
            continue
        # The numbers stay only where nothing else tells two tasks apart.
        name = lasting if alike[lasting := without_numbers(words)] == 1 else words
        task, plain, specific = tasks[at], _id_of(name), _id_of(name, heading)
        for begun in (one for one in (task.line, *task.subtasks) if one.state == "begun"):
            file.remarks[_BEGUN].append(begun.at)
        context = task.entry.headings, tuple(index[one] for one in sorted(after[at]))
        if places[words] == 1:
            items.append(Item(plain, task.text, specific, "none", *context))
        else:
            about = f"{task.text}\n\nThis is about: {heading}" if heading else task.text
            items.append(
                Item(specific, about, plain, "ticked" if done[words] else "open", *context)
            )
    return items, done.total()


def _prerequisites(
    file: _File, tasks: Sequence[_Task], same_as: Sequence[int]
) -> dict[int, set[int]]:
    """Map each open task to the unfinished tasks that it names, all by their index in `tasks`."""
    directory = Directory(list(_names(file, tasks)))
    labels = [{label_of(one.text): one.state for one in task.subtasks} for task in tasks]
    after: dict[int, set[int]] = {}
    total = 0
    for at, task in enumerate(tasks):
        if same_as[at] != at or task.state in ("done", "blocked"):
            continue
        after[at] = set()
        for part, text in _open_parts(file, task):
            for reference in references_in(text):
                found = directory.find(reference, at, file.place(part.at))
                if (total := total + len(found)) > _MAX_REFERENCES:
                    fact = f"the items name each other over {_MAX_REFERENCES:,} times"
                    raise UsageError(f"{file.place(part.at)}: {fact}", hint="Use shorter ranges.")
                name = reference.first.lower() if reference.first == reference.last else ""
                for other in (same_as[one] for one in found):
                    # An item is run whole, so the order of its own subtasks is its agent's affair.
                    is_within = other == at and (part.at != task.line.at or name in labels[at])
                    if not is_within and "done" not in (
                        tasks[other].state,
                        labels[other].get(name),
                    ):
                        after[at].add(other)
    return after


def _open_parts(file: _File, task: _Task) -> Iterator[tuple[_Line, str]]:
    """Yield a task's own text and that of each subtask that is not done, without any code."""
    parts = [task.line, *task.subtasks]
    ranges = pairwise([*(part.at for part in parts), task.entry.end])
    for part, (first, end) in zip(parts, ranges, strict=True):
        if part.state != "done":
            yield part, "\n".join(file.lines[at] for at in range(first, end) if at not in file.code)


def _names(file: _File, tasks: Sequence[_Task]) -> Iterator[Names]:
    before, number = None, 0
    for task in tasks:
        found = _NUMBER.match(file.lines[task.line.at])
        typed = found and (int(found[1]), task.entry.headings)
        # Markdown counts on where each item is typed as `1.`.
        before, number = typed, number + 1 if typed == before else typed[0] if typed else 0
        labels = filter(None, (label_of(one.text) for one in task.subtasks))
        yield Names(
            label_of(task.line.text),
            str(number) if typed else None,
            [label for label in labels if not label.isdigit()],  # those count within their item
            task.entry.headings,
        )


def _runnable(
    file: _File, tasks: Sequence[_Task], after: dict[int, set[int]]
) -> dict[int, set[int]]:
    """Leave out the tasks that wait for a blocked one, however indirectly. Refuse a cycle."""
    try:
        order = list(TopologicalSorter(after).static_order())
    except CycleError as error:
        cycle = sorted({tasks[at].line.at for at in error.args[1]})
        lines = abbreviate_list([str(at + 1) for at in cycle], 10)
        fact = f"the items on lines {lines} wait for each other"
        raise UsageError(
            f"{file.place(cycle[0])}: {fact if cycle[1:] else 'this item waits for itself'}",
            hint="Correct an `(after …)` or a `(depends on …)` there.",
        ) from None
    runnable: dict[int, set[int]] = {}
    for at in filter(after.__contains__, order):
        if after[at] <= runnable.keys():
            runnable[at] = after[at]
        else:
            file.remarks[_WAITS].append(tasks[at].line.at)
    return runnable


def _id_of(words: str, *heading: str) -> RunId:
    return titled_run_id(words, key_of(words, *heading)[:6])


def _indent(line: str) -> int:
    expanded = line.expandtabs(4)
    return len(expanded) - len(expanded.lstrip())


def _words(task: str) -> str:
    """Reduce a task to what stays the same when its list is renumbered, ticked or wrapped."""
    lines = (re.sub(f"^(?:{_BOX})", "", _without_bullet(line)) for line in task.split("\n"))
    return " ".join(" ".join(lines).replace("~~", "").split())


def _without_bullet(line: str) -> str:
    return line[found.end() :] if (found := _BULLET.match(line)) else line
