"""Moving one of the user's branches, with the files of its checkout following.

`merge --ff-only` will not do: it is no compare-and-swap, it overwrites ignored files, and it obeys
settings such as `merge.autoStash` that rearrange the user's uncommitted work.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from cyberined.git.changes import changes
from cyberined.git.command import ANY_EXIT, Git, GitError
from cyberined.git.repository import Repository, current_branch
from cyberined.model.ids import Oid
from cyberined.model.names import BRANCHES
from cyberined.system.process import converse
from cyberined.text import one_line, some_of

_FOREVER = 365 * 24 * 3600  # a checkout that is cut short leaves files half written
_OPERATIONS = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase or `git am`",
    "BISECT_START": "a bisection",
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
}
# While these are under way HEAD is detached, and aborting them would put the branch back.
_BRANCH_RECORDS = {
    "rebase-merge/head-name": "a rebase",
    "rebase-merge/update-refs": "a rebase",
    "rebase-apply/head-name": "a rebase",
    "BISECT_START": "a bisection",
}


class BusyError(Exception):
    """The branch cannot be moved just now. Nothing has been changed."""


class MovedError(Exception):
    """The branch is no longer where it was expected. Nothing has been changed."""


async def move_branch(repo: Repository, branch: str, old: Oid, new: Oid, reason: str) -> None:
    paths = await _checkouts_of(repo, branch)
    if len(paths) > 1:
        raise BusyError(f"{branch} is checked out in more than one worktree")
    # From the worktree that has the branch, the transaction locks its HEAD too.
    git = replace(Git(paths[0]) if paths else repo.git, timeout=_FOREVER)
    try:
        async with _locked(replace(git, hooks=True), BRANCHES + branch, old, new, reason):
            _refuse_detached_operations(repo, branch)
            if await _checkouts_of(repo, branch) != paths:
                raise MovedError
            if paths:
                await _update_files(git, branch, old, new)
    except GitError as error:
        if await repo.branch_tip(branch) != old:
            raise MovedError from None
        raise BusyError(one_line(error.said, 400)) from None


async def looks_clear(repo: Repository, branch: str, old: Oid, new: Oid) -> bool:
    """Whether a move that brings these changes is worth a try. It locks and writes nothing."""
    try:
        _refuse_detached_operations(repo, branch)
        for path in await _checkouts_of(repo, branch):
            await _refuse_obstacles_in(Git(path), old, new)
    except BusyError:
        return False
    return True


async def _checkouts_of(repo: Repository, branch: str) -> list[Path]:
    return [checkout.path for checkout in await repo.checkouts() if checkout.branch == branch]


@asynccontextmanager
async def _locked(git: Git, ref: str, old: Oid, new: Oid, reason: str) -> AsyncIterator[None]:
    """Hold the ref at `old`, and move it if the body succeeds. Closing git's input aborts."""
    git = git.with_config("core.filesRefLockTimeout=2000")
    async with converse(git.command("update-ref", "-m", reason, "--stdin")) as process:

        async def tell(orders: str, expect: bytes) -> None:
            assert process.stdin
            assert process.stdout
            process.stdin.write(os.fsencode(orders))
            said = b""
            while (line := await process.stdout.readline()) != expect:
                if not line:
                    raise GitError("update-ref", said.decode(errors="replace"))
                said += line.removeprefix(b"start: ok\n")

        await tell(f"start\nupdate {ref} {new} {old}\nprepare\n", b"prepare: ok\n")
        yield
        await tell("commit\n", b"commit: ok\n")


def _refuse_detached_operations(repo: Repository, branch: str) -> None:
    for git_dir in (repo.git_dir, *repo.git_dir.glob("worktrees/*")):
        for name, operation in _BRANCH_RECORDS.items():
            record = git_dir / name
            named = os.fsdecode(record.read_bytes()).split() if record.exists() else []
            if branch in named or BRANCHES + branch in named:
                raise BusyError(f"{operation} of {branch} is in progress")


async def _update_files(git: Git, branch: str, old: Oid, new: Oid) -> None:
    if await current_branch(git) != branch:
        raise MovedError
    await git.run("update-index", "-q", "--refresh", ok=ANY_EXIT)
    await _refuse_obstacles_in(git, old, new)
    await git.with_config("submodule.recurse=false").run("read-tree", "-m", "-u", old, new)


async def _refuse_obstacles_in(git: Git, old: Oid, new: Oid) -> None:
    git_dir = Path(await git.text("rev-parse", "--absolute-git-dir"))
    for name, operation in _OPERATIONS.items():
        if (git_dir / name).exists():
            raise BusyError(f"{operation} is in progress in {git.cwd}")
    coming = await changes(git, old, new)
    if in_the_way := await _untracked_at(git, [change.path for change in coming if change.added]):
        raise BusyError(f"untracked or ignored files are in the way: {some_of(in_the_way)}")
    status = await git.fields("status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    edited = {entry[3:] for entry in status}
    if overlap := [change.path for change in coming if change.path in edited]:
        raise BusyError(f"uncommitted changes are in the way: {some_of(overlap)}")


async def _untracked_at(git: Git, added: list[str]) -> list[str]:
    """`read-tree` would overwrite an ignored file without a word."""
    suspects = {path for path in added if os.path.lexists(git.cwd / path)}
    for folder in {parent for path in added for parent in PurePosixPath(path).parents}:
        place = git.cwd / folder
        if place.is_symlink() or (place.exists() and not place.is_dir()):
            suspects.add(str(folder))
    if not suspects:
        return []
    # With core.ignoreCase, the file in the way may be spelt in another case.
    magic = "literal,icase" if await git.setting("core.ignoreCase", "bool") == "true" else "literal"
    pathspecs = (f":({magic}){path}" for path in sorted(suspects))
    return await git.fields("ls-files", "-z", "--others", "--", *pathspecs)
