"""Merging a changelog to which both sides have only added entries. That needs no agent."""

import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Literal

from cyberined.git.command import Git
from cyberined.git.commits import MergedTree
from cyberined.git.diff import REGULAR, Change, read_blob, store_blob, with_changes
from cyberined.model.names import Oid

_CHANGELOG = re.compile(
    r"(?:.*/)?(?:change[-_]?log|changes|history|news|release[-_]?notes)"
    r"(?:\.(?:md|markdown|rst|txt|adoc))?",
    re.IGNORECASE,
)
_HEADING = re.compile(rb"(#+|=+) |([=~^-])\2\2+\s*$|(?=v?\d+\.\d)")
"""Matches a heading in Markdown or AsciiDoc, an underline, or a line that starts with a version."""
_UNDERLINE_LEVELS = {None: 1, b"=": 1, b"-": 2}
"""A line that starts with a version has no underline, and counts as the outermost."""
_Side = Literal["ours", "theirs", "both"]


async def with_changelogs_merged(git: Git, merged: MergedTree) -> MergedTree:
    """Resolve those of a merge's conflicts that `both_added` can."""
    stages = defaultdict[str, dict[str, tuple[str, Oid]]](dict)
    for entry in merged.stages:
        about, _, path = entry.partition("\t")
        mode, blob, stage = about.split()
        stages[path][stage] = mode, Oid(blob)
    resolved = {}
    for path, sides in stages.items():
        if _CHANGELOG.fullmatch(path) and [mode for mode, _ in sides.values()] == [REGULAR] * 3:
            texts = [await read_blob(git, sides[stage][1]) for stage in "123"]
            if (text := both_added(*texts)) is not None:
                blob = await store_blob(git, text)
                resolved[path] = Change(path, REGULAR, REGULAR, blob, blob)
    if not resolved:
        return merged
    left = [entry for entry in merged.stages if entry.partition("\t")[2] not in resolved]
    return MergedTree(await with_changes(git, merged.tree, resolved.values()), left)


def both_added(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Return the text with both sides' new lines, or None if that could change what they mean.

    It could if a side edits a line, or if one side's heading would come above the other's entry.
    """
    lines = base.splitlines(keepends=True)
    our_additions, their_additions = _additions(lines, ours), _additions(lines, theirs)
    if our_additions is None or their_additions is None:
        return None
    merged: list[tuple[bytes, _Side]] = []
    for position, line in enumerate([*lines, b""]):
        first, second = our_additions.get(position, []), their_additions.get(position, [])
        shared = list(takewhile(_is_no_entry, _shared_start(first, second)))
        if first == second:
            shared = first
        first, second = first[len(shared) :], second[len(shared) :]
        if first and second and not _may_follow(first, second):
            return None
        merged += ((one, "both") for one in shared)
        merged += ((one, "ours") for one in first)
        merged += ((one, "theirs") for one in second)
        merged.append((line, "both"))
    return None if _has_a_misplaced_entry(merged) else b"".join(line for line, _ in merged)


def _has_a_misplaced_entry(merged: Sequence[tuple[bytes, _Side]]) -> bool:
    """Say whether one side's entry is in a section that the other side has begun further up."""
    sections: dict[int, _Side] = {}  # by level, who has added each heading that is in force
    for line, side in merged:
        if heading := _HEADING.match(line):
            level = len(heading[1]) if heading[1] else _UNDERLINE_LEVELS.get(heading[2], 3)
            sections = {outer: who for outer, who in sections.items() if outer < level}
            sections[level] = side
        elif line.strip() and side != "both" and set(sections.values()) - {side, "both"}:
            return True
    return False


def _additions(lines: Sequence[bytes], text: bytes) -> dict[int, list[bytes]] | None:
    """Return the text's new lines by the old line that they precede. None if it has other edits."""
    new = text.splitlines(keepends=True)
    # The matcher is slow on long files, and entries are mostly added in one place.
    start = len(_shared_start(lines, new))
    end = len(_shared_start(lines[start:][::-1], new[start:][::-1]))
    old, new = lines[start : len(lines) - end], new[start : len(new) - end]
    edits = [one for one in SequenceMatcher(None, old, new).get_opcodes() if one[0] != "equal"]
    if any(kind != "insert" for kind, *_ in edits):
        return None
    return {start + at: new[first:last] for _, at, _, first, last in edits}


def _shared_start(one: Sequence[bytes], other: Sequence[bytes]) -> list[bytes]:
    pairs = zip(one, other, strict=False)
    return [line for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def _is_no_entry(line: bytes) -> bool:
    return not line.strip() or _HEADING.match(line) is not None


def _may_follow(first: Sequence[bytes], second: Sequence[bytes]) -> bool:
    """Say whether the second block means the same below the first one."""
    if not first[-1].endswith(b"\n"):
        return False
    ours, theirs = (
        [found[0] for found in map(_HEADING.match, one) if found] for one in (first, second)
    )
    if not ours:
        return True
    # Each side adds sections of one level, as "### Added" and "### Fixed".
    opens_a_section = second[0].startswith(b"### ")
    return opens_a_section and {*ours, *theirs} == {b"### "}
