"""Repairing a checkout whose update was interrupted. Git leaves files old, new and empty."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cyberined.git.branch_preconditions import merely_untracked
from cyberined.git.command import ANY_EXIT, Git, GitError, nul_terminated
from cyberined.git.diff import ABSENT, GITLINK, Change, changes
from cyberined.model.names import Oid

_CLOCK_SLACK_SECONDS = 2.0  # some file systems keep times no finer


async def bring_files_to(git: Git, wanted: Oid, old: Oid, new: Oid) -> None:
    """Give the paths that differ between `old` and `new` their state in `wanted`.

    A file that the user has edited since is left as it is, and shows as modified.
    """
    in_flight = await changes(git, old, new)
    otherwise = {change.path: change for change in await changes(git, new, wanted)}
    goals = [otherwise.get(change.path, change) for change in in_flight]
    untouched = [
        goal for goal, was in zip(goals, in_flight, strict=True) if await _is_ours(git, was)
    ]
    entries = (f"{goal.new_mode} {goal.new}\t{goal.path}" for goal in _deletions_first(goals))
    await git.run("update-index", "-z", "--index-info", stdin=nul_terminated(entries))
    staying = await merely_untracked(git, new, in_flight)
    for goal in untouched:
        if (
            goal.deleted
            and goal not in staying
            and not (git.cwd / goal.path).is_dir()
            and os.path.lexists(git.cwd / goal.path)
        ):
            (git.cwd / goal.path).unlink()
    kept = nul_terminated(goal.path for goal in untouched if not goal.deleted)
    await git.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=kept)
    await git.run("update-index", "-q", "--refresh", ok=ANY_EXIT)


async def discard_written(git: Git, old: Oid, new: Oid, since: float) -> None:
    """Delete what an update has written since then. This needs no space, and frees some."""
    for change in await changes(git, old, new):
        place = git.cwd / change.path
        content = _content(place)
        if content is None or place.lstat().st_mtime < since - _CLOCK_SLACK_SECONDS:
            continue
        if await _is_start_of_new(git, change, content) and not await _is_old(git, change, content):
            place.unlink()
            with suppress(OSError):  # at the first directory that is not empty
                os.removedirs(place.parent)


async def restore_files(git: Git, old: Oid, new: Oid) -> None:
    """After `discard_written`: put back what is missing. The user's edits stay, staged or not."""
    in_flight = await changes(git, old, new)
    not_new = set(await git.fields("diff-index", "--cached", "--name-only", "-z", new))
    undone = [change.undone() for change in in_flight if change.path not in not_new]
    entries = (f"{one.new_mode} {one.new}\t{one.path}" for one in _deletions_first(undone))
    await git.run("update-index", "-z", "--index-info", stdin=nul_terminated(entries))
    deleted = set(await git.fields("ls-files", "--deleted", "-z"))
    missing = [change.path for change in in_flight if change.path in deleted]
    try:
        await git.run("checkout-index", "--index", "-z", "--stdin", stdin=nul_terminated(missing))
    except GitError:
        for path in missing:  # half a file would later be taken for an edit of the user's
            with suppress(OSError):
                (git.cwd / path).unlink()
        raise
    await git.run("update-index", "-q", "--refresh", ok=ANY_EXIT)


def _deletions_first(goals: Sequence[Change]) -> list[Change]:
    return sorted(goals, key=lambda goal: not goal.deleted)


async def _is_ours(git: Git, change: Change) -> bool:
    """Whether the file is gone, or is as it was, or is all or the start of what it was to be."""
    place = git.cwd / change.path
    if (content := _content(place)) is None:
        return not place.is_dir() or not any(inner.is_file() for inner in place.rglob("*"))
    return await _is_start_of_new(git, change, content) or await _is_old(git, change, content)


def _content(place: Path) -> bytes | None:
    if place.is_symlink():
        return os.fsencode(place.readlink())
    return place.read_bytes() if place.is_file() else None


async def _is_start_of_new(git: Git, change: Change, content: bytes) -> bool:
    coming = await _checked_out(git, change.path, change.new_mode, change.new)
    return coming is not None and coming.startswith(content)


async def _is_old(git: Git, change: Change, content: bytes) -> bool:
    return content == await _checked_out(git, change.path, change.old_mode, change.old)


async def _checked_out(git: Git, path: str, mode: str, blob: Oid) -> bytes | None:
    if mode in (ABSENT, GITLINK):
        return None
    return (await git.run("cat-file", "--filters", f"--path={path}", blob)).stdout
