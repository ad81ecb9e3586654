"""A diff as files, each in parts that are numbered and highlighted only when they are shown."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from markupsafe import Markup, escape
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_for_filename
from pygments.token import Comment, Keyword, Name, Number, String, _TokenType, is_token_subtype

from cyberined.web.rendering import visible

PART_LINES = 100
_LONGEST_HIGHLIGHTED = 1000  # some lexers take minutes for a line of minified code
_LONGEST_UNFOLDED = 2000
_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))?", re.MULTILINE)
_STYLES = (
    (Comment, "c"),
    (String, "s"),
    (Number, "n"),
    (Keyword, "k"),
    *((kind, "f") for kind in (Name.Function, Name.Class, Name.Decorator, Name.Tag)),
    *((kind, "n") for kind in (Name.Builtin, Name.Constant, Name.Attribute)),
)
Kind = Literal["added", "removed", "same", "note"]
_KINDS: dict[str, Kind] = {"+": "added", "-": "removed", " ": "same"}


class Hunk(NamedTuple):
    """The numbers of the lines that a hunk has on each side."""

    old: range
    new: range


class Line(NamedTuple):
    kind: Kind
    old: int | None
    new: int | None
    code: str


class Row(NamedTuple):
    """A line as it is shown."""

    kind: Kind
    old: int | None
    new: int | None
    code: Markup


@dataclass(frozen=True)
class FileDiff:
    header: str
    body: str
    """Its hunks, with a line break before each line."""
    is_generated: bool = False

    def _field(self, name: str) -> str | None:
        found = re.search(rf"^{name} (.*)$", self.header, re.MULTILINE)
        return found[1] if found else None

    @cached_property
    def path(self) -> str:
        """In quotes and with escapes, if git has written it so."""
        both = self.header.partition("\n")[0]  # one name twice, unless the file has moved
        return self._field("rename to") or both[len(both) // 2 + 1 :].replace("b/", "", 1)

    @property
    def old_path(self) -> str:
        return self._field("rename from") or self.path

    @property
    def is_new(self) -> bool:
        return bool(self._field("new file mode"))

    @property
    def is_deleted(self) -> bool:
        return bool(self._field("deleted file mode"))

    @property
    def is_folded(self) -> bool:
        return self.is_generated or self.length > _LONGEST_UNFOLDED

    @property
    def remarks(self) -> list[str]:
        old, new, created = map(self._field, ("old mode", "new mode", "new file mode"))
        kind = {"100755": "executable", "120000": "link", "160000": "submodule"}
        moved = self._field("rename from")
        remarks = {
            f"new {kind.get(created or '', 'file')}": created,
            "deleted": self.is_deleted,
            f"renamed from {moved}": moved,
            f"mode {old} → {new}": new,
            "binary": self._field("Binary files"),
            "generated": self.is_generated,
            "long": self.is_folded and not self.is_generated,
        }
        return [remark for remark, applies in remarks.items() if applies]

    @cached_property
    def added(self) -> int:
        return self.body.count("\n+")

    @cached_property
    def removed(self) -> int:
        return self.body.count("\n-")

    @cached_property
    def length(self) -> int:
        return self.body.count("\n")

    @cached_property
    def hunks(self) -> list[Hunk]:
        headers = _HUNK.findall(self.body)
        return [Hunk(_numbers(*header[:2]), _numbers(*header[2:])) for header in headers]

    @cached_property
    def lines(self) -> list[Line]:
        old = new = 0
        lines = []
        for line in self.body.split("\n")[1:]:
            kind = _KINDS.get(line[:1], "note")
            is_old, is_new = kind in ("removed", "same"), kind in ("added", "same")
            code = line if kind == "note" else line[1:]
            lines.append(Line(kind, old if is_old else None, new if is_new else None, code))
            if kind == "note" and (hunk := _HUNK.match(line)):
                old, new = int(hunk[1]), int(hunk[3])
            old, new = old + is_old, new + is_new
        return lines

    def rows(self, start: int) -> list[Row]:
        """Return the part that starts at a line of the diff, counted from 0."""
        lines = self.lines[start : start + PART_LINES]
        shown = [(line.kind, visible(re.sub("\r$", "␍", line.code))) for line in lines]
        codes = _highlighted(shown, _lexer_for(self.path))
        return [Row(*line[:3], code) for line, code in zip(lines, codes, strict=True)]


class Diff:
    def __init__(self, text: str, generated: Collection[str] = ()) -> None:
        files = "\n" + text.removesuffix("\n")
        pieces = (one.partition("\n@@") for one in files.split("\ndiff --git ")[1:])
        read = (FileDiff(header, mark + hunks) for header, mark, hunks in pieces)
        self.files = [replace(file, is_generated=file.path in generated) for file in read]

    @property
    def added(self) -> int:
        return sum(file.added for file in self.files)

    @property
    def removed(self) -> int:
        return sum(file.removed for file in self.files)


def _numbers(start: str, count: str) -> range:
    """Read one side of a hunk's header. For an empty side, git names the line before it."""
    first = int(start) + (count == "0")
    return range(first, first + int(count or 1))


def _lexer_for(path: str) -> Lexer | None:
    file = PurePosixPath(path)
    return _lexer_named(f"file{file.suffix}" if file.suffix else file.name)


@lru_cache(256)
def _lexer_named(name: str) -> Lexer | None:
    found = find_lexer_class_for_filename(name)
    return found() if found else None


def _highlighted(lines: Sequence[tuple[Kind, str]], lexer: Lexer | None) -> list[Markup]:
    """Highlight the old and the new side of each hunk apart, as each is a text of its own."""
    marked = [escape(code) for _, code in lines]
    notes = [at for at, (kind, _) in enumerate(lines) if kind == "note"]
    for after, end in zip([-1, *notes], [*notes, len(lines)], strict=True):
        for side in ("removed", "added"):
            places = [
                at
                for at in range(after + 1, end)
                if lines[at][0] in (side, "same") and len(lines[at][1]) <= _LONGEST_HIGHLIGHTED
            ]
            if lexer and any(lines[at][0] == side for at in places):
                codes = _marked_up("".join(f"{lines[at][1]}\n" for at in places), lexer)
                for at, code in zip(places, codes, strict=False):
                    marked[at] = code
    return marked


def _marked_up(source: str, lexer: Lexer) -> Iterator[Markup]:
    """Yield each line, or none if the lexer would leave out or change any of the text."""
    tokens = [(kind, words) for _, kind, words in lexer.get_tokens_unprocessed(source)]
    if "".join(words for _, words in tokens) != source:
        return
    line: list[str] = []
    for kind, words in tokens:
        for number, piece in enumerate(str(escape(words)).split("\n")):
            if number:
                yield Markup("".join(line))
                line = []
            style = piece and _style_of(kind)
            line.append(f'<span class="{style}">{piece}</span>' if style else piece)


@lru_cache(256)
def _style_of(kind: _TokenType) -> str:
    return next((style for family, style in _STYLES if is_token_subtype(kind, family)), "")
