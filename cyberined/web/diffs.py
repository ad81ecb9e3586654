"""A diff as files, each in parts that are numbered and highlighted only when they are shown."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
_HUNK = re.compile(r"@@ -(\d+)\S* \+(\d+)")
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


class Row(NamedTuple):
    kind: Kind
    old: int | None
    new: int | None
    code: Markup


@dataclass(frozen=True)
class FileDiff:
    header: str
    body: str
    """Its hunks, with a line break before each line."""

    def _field(self, name: str) -> str | None:
        found = re.search(rf"^{name} (.*)$", self.header, re.MULTILINE)
        return found[1] if found else None

    @cached_property
    def path(self) -> str:
        """In quotes and with escapes, if git has written it so."""
        both = self.header.partition("\n")[0]  # one name twice, unless the file has moved
        return self._field("rename to") or both[len(both) // 2 + 1 :].replace("b/", "", 1)

    @property
    def remarks(self) -> list[str]:
        old, new, created = map(self._field, ("old mode", "new mode", "new file mode"))
        kind = {"100755": "executable", "120000": "link", "160000": "submodule"}
        moved = self._field("rename from")
        remarks = {
            f"new {kind.get(created or '', 'file')}": created,
            "deleted": self._field("deleted file mode"),
            f"renamed from {moved}": moved,
            f"mode {old} → {new}": new,
            "binary": self._field("Binary files"),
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
    def _lines(self) -> list[str]:
        return self.body.split("\n")[1:]

    def rows(self, start: int) -> list[Row]:
        """Return the part that starts at a line of the diff, counted from 0."""
        old = new = 0
        rows = []
        for at, line in enumerate(self._lines[: start + PART_LINES]):
            kind = _KINDS.get(line[:1], "note")
            is_old, is_new = kind in ("removed", "same"), kind in ("added", "same")
            if at >= start:
                code = line if kind == "note" else line[1:]
                code = visible(code[:-1]) + "␍" if code.endswith("\r") else visible(code)
                rows.append((kind, old if is_old else None, new if is_new else None, code))
            if kind == "note" and (hunk := _HUNK.match(line)):
                old, new = int(hunk[1]), int(hunk[2])
            old, new = old + is_old, new + is_new
        codes = _highlighted([(kind, code) for kind, _, _, code in rows], _lexer_for(self.path))
        return [Row(*row[:3], code) for row, code in zip(rows, codes, strict=True)]


class Diff:
    def __init__(self, text: str) -> None:
        self.digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
        files = "\n" + text.removesuffix("\n")
        pieces = (one.partition("\n@@") for one in files.split("\ndiff --git ")[1:])
        self.files = [FileDiff(header, mark + hunks) for header, mark, hunks in pieces]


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
