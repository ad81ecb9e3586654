"""Mending a checkout whose update was cut short. Git cannot: it leaves files old, new and empty."""

import os
from collections.abc import Sequence

from cyberined.git.changes import ABSENT, GITLINK, Change, changes
from cyberined.git.command import ANY_EXIT, Git, nul_terminated
from cyberined.model.ids import Oid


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
    for goal in untouched:
        if (
            goal.deleted
            and not (git.cwd / goal.path).is_dir()
            and os.path.lexists(git.cwd / goal.path)
        ):
            (git.cwd / goal.path).unlink()
    kept = nul_terminated(goal.path for goal in untouched if not goal.deleted)
    await git.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=kept)
    await git.run("update-index", "-q", "--refresh", ok=ANY_EXIT)


def _deletions_first(goals: Sequence[Change]) -> list[Change]:
    return sorted(goals, key=lambda goal: not goal.deleted)


async def _is_ours(git: Git, change: Change) -> bool:
    """Whether the file is gone, or is as it was, or is all or the start of what it was to be."""
    place = git.cwd / change.path
    if place.is_symlink():
        content = os.fsencode(place.readlink())
    elif place.is_file():
        content = place.read_bytes()
    else:
        return not place.is_dir() or not any(inner.is_file() for inner in place.rglob("*"))

    async def checked_out(mode: str, blob: Oid) -> bytes | None:
        if mode in (ABSENT, GITLINK):
            return None
        return (await git.run("cat-file", "--filters", f"--path={change.path}", blob)).stdout

    coming = await checked_out(change.new_mode, change.new)
    if coming is not None and coming.startswith(content):
        return True
    return content == await checked_out(change.old_mode, change.old)
