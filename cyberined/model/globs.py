"""Globs as git's `:(glob)` pathspecs read them, and whether two of them can name one file.

Git does all matching of real paths. What it cannot tell is whether two globs could meet on a file
that does not exist yet, so each glob is turned into a small automaton and the two run together.
"""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from cyberined.text import escape_glob


def tidy_glob(text: str) -> str:
    glob = posixpath.normpath(text.strip())
    if not text.strip() or re.search(r"[\x00-\x1f]", glob):
        raise ValueError("a glob is one line of text")
    if glob.startswith(("/", "../")) or glob == "..":
        raise ValueError("a glob is relative to the top of the repository, and stays inside it")
    if re.search(r"\\\w", glob):
        raise ValueError("directories are separated by '/', not by a backslash")
    if glob == ".":
        return "**"
    # With a wildcard in it, git would match nothing below a directory that is named by its slash.
    names_directory = text.strip().endswith("/") and not glob.endswith("**")
    return f"{glob}/**" if names_directory and _literal_prefix(glob) != glob else glob


Glob = Annotated[str, AfterValidator(tidy_glob)]

ONE_BYTE, ANY_NAME, ANY_PATH = "\0", "\1", "\2"  # no glob holds a control character

_ANY = frozenset(range(256))
_IN_NAME = _ANY - frozenset(b"/")
_PIECE = re.compile(rb"\*\*+/?|\[[!^]?+\]?+[^\]\[\\]*\]|\\.|.", re.DOTALL)


class _Step(NamedTuple):
    takes: frozenset[int]
    repeats: bool = False
    may_skip: int = 0  # how many steps, this one included, may match nothing


_ANYTHING = _Step(_ANY, repeats=True, may_skip=1)
_BYTES = [_Step(frozenset({byte})) for byte in range(256)]


def _literal_prefix(glob: str) -> str:
    """Return what every path that the glob matches starts with."""
    return re.split(r"[*?\[\\]", glob, maxsplit=1)[0]


@dataclass(frozen=True)
class Reading:
    """One of the ways in which git understands a glob."""

    pattern: bytes

    def meets(self, other: "Reading") -> bool:
        return _meet(self._steps, other._steps)

    @cached_property
    def outline(self) -> str:
        """The pattern, with `ONE_BYTE`, `ANY_NAME` or `ANY_PATH` for each wildcard."""
        outline = ""
        for piece in _PIECE.findall(self.pattern):
            if piece.startswith(b"**"):
                # A whole `**/` may match nothing, but what follows it still starts a segment.
                is_whole = piece.endswith(b"/") and outline[-1:] in ("", "/")
                outline += f"{ANY_PATH}/" if is_whole else ANY_PATH
            elif piece == b"[":
                return outline + ANY_PATH
            elif piece == b"*":
                outline += ANY_NAME
            else:
                outline += ONE_BYTE if piece[0] in b"?[" else chr(piece[-1])
        return outline

    @cached_property
    def _steps(self) -> tuple[_Step, ...]:
        return _pattern(self.pattern)


def readings_of(glob: str) -> tuple[Reading, ...]:
    """List git's readings of a pathspec: a file's name, a directory's name and a pattern."""
    name = escape_glob(glob).encode()
    readings = (Reading(name), Reading(name + b"/**"))
    if _literal_prefix(glob) == glob:
        return readings
    # Directories are really called `[id]`, but none is called `*.py`.
    return (Reading(glob.encode()), *(() if re.search(r"[*?]", glob) else readings))


def _exactly(text: bytes) -> tuple[_Step, ...]:
    return tuple(_BYTES[byte] for byte in text)


def _pattern(glob: bytes) -> tuple[_Step, ...]:
    steps: list[_Step] = []
    for piece in _PIECE.findall(glob):
        if piece.startswith(b"**") and piece.endswith(b"/"):
            steps += [_Step(frozenset(), may_skip=3), _ANYTHING, *_exactly(b"/")]
        elif piece.startswith(b"**"):
            steps.append(_ANYTHING)
        elif piece == b"*":
            steps.append(_Step(_IN_NAME, repeats=True, may_skip=1))
        elif piece == b"?":
            steps.append(_Step(_IN_NAME))
        elif piece == b"[":  # a POSIX class, or one with escapes: assume the worst of the rest
            return (*steps, _ANYTHING)
        elif piece.startswith(b"["):
            steps.append(_Step(_members(piece[1:-1])))
        else:
            steps += _exactly(piece[-1:])
    return tuple(steps)


def _members(inside: bytes) -> frozenset[int]:
    negated = inside.startswith((b"!", b"^"))
    listed: set[int] = set()
    for first, last in re.findall(rb"(.)(?:-(.))?", inside[negated:], re.DOTALL):
        listed |= {first[0], *range(first[0], (last or first)[0] + 1)}
    return _IN_NAME - listed if negated else _IN_NAME & listed


def _skips(steps: tuple[_Step, ...], at: int) -> set[int]:
    if at == len(steps) or not steps[at].may_skip:
        return set()
    return {at + 1, at + steps[at].may_skip}


def _meet(left: tuple[_Step, ...], right: tuple[_Step, ...]) -> bool:
    seen, pending = {(0, 0)}, [(0, 0)]
    while pending:
        i, j = pending.pop()
        following = {(k, j) for k in _skips(left, i)} | {(i, k) for k in _skips(right, j)}
        if i < len(left) and j < len(right) and not left[i].takes.isdisjoint(right[j].takes):
            following.add((i + (not left[i].repeats), j + (not right[j].repeats)))
        pending += following - seen
        seen |= following
    return (len(left), len(right)) in seen
