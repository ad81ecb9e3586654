"""What a backlog's items say of each other, as in `(after 1, T004)`.

A name means the first of these that fits:

1. the label that an item starts with, such as `T004`, `3.` or `Task 3:`; or a subtask's label, such
   as `2.1`, for the item that has it
2. a heading's label, for all the items under it, if the name has a noun, as in `Task 3`
3. the item's number in an ordered list
4. its position among all items, done ones too

Where several sections use a name, an item means the one in its own section.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cyberined.errors import UsageError

_NOUN = r"(?:task|item|step)s?\s+"
_NAME = r"[a-z]{1,8}-?\d++(?:\.\d++)*+[a-z]?|\d++(?:\.\d++)++[a-z]?|\d++"
_LABEL = re.compile(rf"[*_\s\[]*+((?:{_NOUN})?#?)({_NAME})(?![^\W_])([.:)]?)", re.I)
_REFERENCE = re.compile(
    rf"((?:{_NOUN})?#?)({_NAME})"
    rf"(?:\s*+(?:[-\u2013]|\.\.|to|through)\s*+(?:{_NOUN})?#?({_NAME}))?(?![^\W_])(.*)",
    re.I,
)
_PARENTHESES = re.compile(r"(?<!\\)\(([^()]*+)\)")
_KEYWORD = re.compile(r"(?:^|[,;])\s*+(?:after|depends\s+(?:up)?on)\b:?", re.I)
_SEPARATOR = re.compile(r"[,;&+/]|\band\b", re.I)
_CODE_SPAN = re.compile(r"`([^`]*+)`")
_BLANK_LINE = re.compile(r"\n[ \t]*+\n")


class Reference(NamedTuple):
    first: str
    last: str
    """The end of a range such as `T001-T004`, or else the same as `first`."""
    has_noun: bool
    """Whether it is written as in "Task 3", and so may name a heading."""


def references_in(text: str) -> Iterator[Reference]:
    """Yield what an item's text names as coming first. Prose about its order is passed over."""
    paragraphs = (
        _CODE_SPAN.sub(lambda span: re.sub("[()]", " ", span[1]), paragraph)
        for paragraph in _BLANK_LINE.split(text)
    )
    for within in (one for paragraph in paragraphs for one in _PARENTHESES.findall(paragraph)):
        if keyword := _KEYWORD.search(within):
            parts = _SEPARATOR.split(" ".join(within[keyword.end() :].split()))
            found = [one for part in parts if (one := _REFERENCE.match(part.strip(" *_.")))]
            # In "(after 1,000 requests)" or "(after 2 and 3 retries)", no number is an item's.
            is_amount = any(_is_bare_number(one) and one[4] for one in found)
            for one in found:
                if not (is_amount and _is_bare_number(one)):
                    yield Reference(one[2], one[3] or one[2], one[1][:1].isalpha())


def _is_bare_number(reference: re.Match[str]) -> bool:
    return not reference[1] and reference[2][0].isdigit()


def without_references(text: str) -> str:
    """Escape, as Markdown does, each parenthesis that would be read as naming an item."""
    return _PARENTHESES.sub(
        lambda found: f"\\{found[0]}" if any(references_in(found[0])) else found[0], text
    )


def without_numbers(text: str) -> str:
    """Drop the references by number, which change when a list is renumbered."""

    def reduced(found: re.Match[str]) -> str:
        within = found[2] or ""  # none for a code span
        if not any(one.first[0].isdigit() for one in references_in(f"({within})")):
            return found[0]
        before, named = _KEYWORD.split(within, maxsplit=1)
        kept = [before]
        for part in (one.strip(" *_.") for one in _SEPARATOR.split(named)):
            reference = _REFERENCE.match(part)
            kept.append(reference[4] if reference and reference[2][0].isdigit() else part)
        return f" ({rest})" if (rest := " ".join(kept).strip()) else ""

    return re.sub(f"{_CODE_SPAN.pattern}| ?{_PARENTHESES.pattern}", reduced, text).strip()


def label_of(text: str) -> str | None:
    """Return the label that a text starts with: T004, 2.1, `3.`, #3 or Task 3."""
    found = _LABEL.match(text)
    # "404 pages lack a title" starts with a number, but with no label.
    return found[2].lower() if found and (found[1] or found[3] or not found[2].isdigit()) else None


class Names(NamedTuple):
    """The names by which other items can refer to an item."""

    label: str | None
    number: str | None
    """Its number in an ordered list."""
    subtasks: Sequence[str]
    """The labels of its subtasks."""
    headings: tuple[str, ...]


class Directory:
    """Finds the items that a reference means, each by its position among all, counted from 0."""

    def __init__(self, items: Sequence[Names]) -> None:
        self._items = items
        # Each name is entered for the whole file, under None, and for the item's own section.
        self._named: dict[tuple[str, str, tuple[str, ...] | None], list[int]] = defaultdict(list)
        self._under_heading: dict[str, list[int]] = defaultdict(list)
        self._prefixes = {"", "t"}
        for at, item in enumerate(items):
            labels = dict.fromkeys(filter(None, [item.label, *item.subtasks]))
            self._prefixes.update(map(_prefix, labels))
            for section in (None, item.headings):
                for label in labels:
                    self._named["label", label, section].append(at)
                if item.number:
                    self._named["number", item.number, section].append(at)
            for heading in item.headings:
                if (found := _LABEL.match(heading)) and found[1][:1].isalpha():
                    self._under_heading[found[2].lower()].append(at)
        # Where each item has a number of its own, a number that is missing was deleted.
        numbers = {one.label if (one.label or "").isdigit() else one.number for one in items}
        self._has_positions = len(numbers - {None}) < len(items)

    def find(self, reference: Reference, at: int, place: str) -> Sequence[int]:
        """Resolve a reference that the item `at` makes. `place` is its file and line."""
        if _prefix(reference.first.lower()) not in self._prefixes:
            return ()  # such as "(depends on S3)"
        first, last = (self._find(name, reference.has_noun, at, place) for name in reference[:2])
        if reference.first == reference.last:
            return first
        return range(min(first[0], last[0]), max(first[-1], last[-1]) + 1)

    def _find(self, name: str, has_noun: bool, at: int, place: str) -> Sequence[int]:
        for kind in ("label", "number"):
            for section in (self._items[at].headings, None):
                found = self._named.get((kind, name.lower(), section), ())
                if len(found) > 1:
                    raise UsageError(
                        f"{place}: '{name}' could mean any of {len(found)} items",
                        hint="Start the item that is meant with a label of its own, such as T1.",
                    )
                if found:
                    return found
            if has_noun and name.lower() in self._under_heading:
                return self._under_heading[name.lower()]
        is_position = self._has_positions and name.isdigit() and len(name) < 9
        if is_position and 0 < int(name) <= len(self._items):
            return [int(name) - 1]
        raise UsageError(
            f"{place}: this item is to come after '{name}', which is no item of the file",
            hint="Name an item by its label or number. If none is meant, drop the parentheses.",
        )


def _prefix(label: str) -> str:
    return re.split(r"\d", label, maxsplit=1)[0]
