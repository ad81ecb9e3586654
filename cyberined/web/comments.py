"""Following a line comment into other versions of the work, and spelling comments out."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cyberined.api.client import Client
from cyberined.errors import CyberineError
from cyberined.model.names import Oid
from cyberined.model.work import LineComment
from cyberined.web.diffs import Diff, FileDiff, Line


class Position(NamedTuple):
    path: str
    line: int
    is_same: bool
    """False if the line has been changed or removed, and `line` is only near where it stood."""


def follow(diff: Diff, path: str, line: int) -> Position:
    """Find on a diff's new side a line of its old side."""
    file = next((one for one in diff.files if one.old_path == path and not one.is_new), None)
    if file is None:
        return Position(path, line, is_same=True)
    shift = 0
    for hunk in file.hunks:
        if line < hunk.old.start:
            break
        if line in hunk.old:
            return _find_in_hunk(file, line, near=hunk.new.start)
        shift = hunk.new.stop - hunk.old.stop
    return Position(file.path, line + shift, is_same=True)


def _find_in_hunk(file: FileDiff, line: int, near: int) -> Position:
    """Follow a line that a hunk has. A removed line has moved if one added line has its text."""
    found = next(one for one in file.lines if one.old == line)
    if found.new:
        return Position(file.path, found.new, is_same=True)
    alike = [one for one in file.lines if one.code == found.code and one.kind != "same"]
    if found.code.strip() and sorted(one.kind for one in alike) == ["added", "removed"]:
        return Position(file.path, max(one.new or 0 for one in alike), is_same=True)
    return Position(file.path, near, is_same=False)


class Follower:
    """Follows comments between a repository's commits, and reads each diff between those once."""

    def __init__(self, client: Client) -> None:
        self._client, self._diffs = client, dict[tuple[Oid, Oid], Diff]()

    async def position_in(self, commit: Oid | None, comment: LineComment) -> Position:
        path, line = comment.path, comment.line
        if comment.commit == commit or comment.commit is None or commit is None:
            return Position(path, line, is_same=comment.commit == commit)
        if (pair := (comment.commit, commit)) not in self._diffs:
            try:
                self._diffs[pair] = Diff(await self._client.diff_between(*pair))
            except CyberineError:  # `gc` has removed that version of the work
                return Position(path, line, is_same=False)
        return follow(self._diffs[pair], path, line)


class Place(NamedTuple):
    """Where a diff shows a comment."""

    file: int | None
    """The file's place in the diff. None if the diff does not have the comment's line."""
    side: Literal["old", "new"]
    line: int
    is_outdated: bool


def place_in(diff: Diff, comment: LineComment, old: Position, new: Position) -> Place:
    """Place a comment, given where its line is on each side of the diff."""
    side: Literal["old", "new"] = "old" if old.is_same and not new.is_same else "new"
    path, line, _ = old if side == "old" else new

    def is_there(one: Line) -> bool:
        return line == (one.old if side == "old" else one.new)

    files = (
        number
        for number, file in enumerate(diff.files)
        if path == (file.old_path if side == "old" else file.path)
        and any(map(is_there, file.lines))
    )
    return Place(next(files, None), side, line, is_outdated=new.is_same == comment.is_removed)


def message_with(text: str, comments: Sequence[tuple[LineComment, Position]]) -> str:
    """Write one message in Markdown, given where each comment's line is in the recipient's work."""
    parts = [text.strip(), "Address these comments." if comments else ""]
    for comment, (path, line, is_same) in comments:
        gone = "which you have removed" if comment.is_removed else "which has changed since"
        where = f"line {line}" if is_same else f"a line near line {line}, {gone}"
        parts += [f"`{path}`, {where}:", f"    {comment.code}".rstrip(), comment.text.strip()]
    return "\n\n".join(filter(None, parts))
