"""Moving one of the user's branches, with the files of its checkout following.

`merge --ff-only` will not do: it is no compare-and-swap, it overwrites ignored files, and it obeys
settings such as `merge.autoStash` that rearrange the user's uncommitted work.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import ANY_EXIT, Git, GitError, KilledError, again_if_killed
from cyberined.git.history import is_ancestor
from cyberined.git.index_lock import IndexLock
from cyberined.git.interrupted import bring_files_to
from cyberined.git.obstacles import (
    BusyError,
    checkouts_of,
    refuse_detached_operations,
    refuse_obstacles_in,
)
from cyberined.git.repository import Repository
from cyberined.git.stale_locks import remove_abandoned
from cyberined.git.workplace import current_branch
from cyberined.model.ids import Oid
from cyberined.model.names import BRANCHES, escaped
from cyberined.system.folders import write_atomically
from cyberined.system.locks import holding
from cyberined.system.process import converse
from cyberined.text import one_line

_FOREVER = 365 * 24 * 3600  # a checkout that is cut short leaves files half written


class MovedError(Exception):
    """The branch is no longer where it was expected. Nothing has been changed."""


class _Move(NamedTuple):
    """On disk while a move is under way, so that one which is cut short can be finished."""

    old: Oid
    new: Oid
    reason: str
    began: float
    checkout: str | None
    writes_files: bool = False


async def move_branch(repo: Repository, branch: str, old: Oid, new: Oid, reason: str) -> None:
    """If this raises `KilledError` or is itself killed, `finish_cut_short` must follow."""
    paths = await checkouts_of(repo, branch)
    if len(paths) > 1:
        raise BusyError(f"{branch} is checked out in more than one worktree")
    move = _Move(old, new, reason, time.time(), str(paths[0]) if paths else None)
    async with _mover(repo, branch, move) as git:
        index = await IndexLock.of(git)
        _remember(repo, branch, move)
        try:
            on_copy = await index.take(git) if paths else git
            async with _locked(git, branch, move):
                refuse_detached_operations(repo, branch)
                if await checkouts_of(repo, branch) != paths:
                    raise MovedError
                if paths:
                    await on_copy.run("update-index", "-q", "--refresh", ok=ANY_EXIT)
                    await refuse_obstacles_in(on_copy, old, new)
                    await on_copy.run("read-tree", "--dry-run", "-m", "-u", old, new)
                    _remember(repo, branch, move := move._replace(writes_files=True))
                    await on_copy.run("read-tree", "-m", "-u", old, new)
                    index.publish()
        except (BusyError, MovedError, GitError) as error:
            if isinstance(error, KilledError) or move.writes_files:
                raise KilledError("read-tree", str(error)) from None
            _close(repo, branch, move, index)
            if not isinstance(error, GitError):
                raise
            moved = await repo.branch_tip(branch) != old
            raise (MovedError() if moved else BusyError(one_line(error.said, 400))) from None
        _close(repo, branch, move, index)


async def change_files(git: Git, old: Oid, new: Oid) -> None:
    """Change the files alone. `git apply` would delete first, and meet an obstacle afterwards."""
    await refuse_obstacles_in(git, old, new)
    index = await git.text("rev-parse", "--path-format=absolute", "--git-path", "index")
    with tempfile.TemporaryDirectory(prefix="cyberine-") as folder:
        copy = git.with_env(GIT_INDEX_FILE=str(shutil.copy2(index, folder)))
        copy = replace(copy.with_config("submodule.recurse=false"), timeout=_FOREVER)
        await copy.run("update-index", "-q", "--refresh", ok=ANY_EXIT)
        await copy.run("read-tree", "-m", "-u", old, new)


async def finish_cut_short(repo: Repository, branch: str) -> None:
    """Complete a move that had begun to change files, and forget one that had not."""
    if not _record(repo, branch).exists():
        return
    move = _Move(*json.loads(_record(repo, branch).read_bytes()))
    if move.checkout and not Path(move.checkout, ".git").exists():
        move = move._replace(checkout=None, writes_files=False)
    try:
        await again_if_killed(lambda: _finish(repo, branch, move))
    except GitError as error:
        raise BusyError(f"a landing was cut short: {one_line(error.said, 400)}") from None


async def _finish(repo: Repository, branch: str, move: _Move) -> None:
    async with _mover(repo, branch, move) as git:
        index = await IndexLock.of(git)
        locks = [
            index.git_dir / "HEAD.lock",
            repo.git_dir / f"{BRANCHES}{branch}.lock",
            *index.git_dir.glob("reftable/*.lock"),
        ]
        if not await remove_abandoned(git, repo.git_dir, locks, move.began):
            raise BusyError(
                f"a landing was cut short, and its locks stay while another git runs in {git.cwd}"
            )
        try:
            if move.writes_files:
                await _finish_files(git, branch, move, index)
        except GitError as error:
            if not isinstance(error, KilledError):
                index.release()  # the user may need git to mend the cause
            raise
        _close(repo, branch, move, index)


async def _finish_files(git: Git, branch: str, move: _Move, index: IndexLock) -> None:
    on_copy = await index.take(git)
    head = Oid(await git.text("rev-parse", "HEAD"))
    if head == move.old and await current_branch(git) == branch:
        async with _locked(git, branch, move):
            await bring_files_to(on_copy, move.new, move.old, move.new)
            index.publish()
    elif not await is_ancestor(git, move.new, head):  # the user has gone on without it
        await bring_files_to(on_copy, head, move.old, move.new)
        index.publish()


def _close(repo: Repository, branch: str, move: _Move, index: IndexLock) -> None:
    if move.checkout:
        index.release()
    _record(repo, branch).unlink()


@asynccontextmanager
async def _mover(repo: Repository, branch: str, move: _Move) -> AsyncIterator[Git]:
    """Git in the worktree that has the branch: from there, a transaction locks HEAD too."""
    async with holding(repo.lock_path("moving", branch), 3600, what=branch) as lock:
        git = Git(Path(move.checkout)) if move.checkout else repo.git
        yield replace(
            git.with_config("submodule.recurse=false"), timeout=_FOREVER, locks=(lock.fd,)
        )


def _record(repo: Repository, branch: str) -> Path:
    return repo.git_dir / "cyberine" / "moving" / escaped(branch)


def _remember(repo: Repository, branch: str, move: _Move) -> None:
    write_atomically(_record(repo, branch), json.dumps(move))


@asynccontextmanager
async def _locked(git: Git, branch: str, move: _Move) -> AsyncIterator[None]:
    """Hold the branch where it is, and move it if the body succeeds. Closing git's input aborts."""
    git = replace(git.with_config("core.filesRefLockTimeout=2000"), hooks=True)
    async with converse(git.command("update-ref", "-m", move.reason, "--stdin")) as process:

        async def tell(orders: str, expect: bytes) -> None:
            assert process.stdin
            assert process.stdout
            process.stdin.write(os.fsencode(orders))
            said = b""
            while (line := await process.stdout.readline()) != expect:
                if not line:
                    kind = KilledError if await process.wait() < 0 else GitError
                    raise kind("update-ref", said.decode(errors="replace"))
                said += line.removeprefix(b"start: ok\n")

        update = f"update {BRANCHES}{branch} {move.new} {move.old}"
        try:
            await tell(f"start\n{update}\nprepare\n", b"prepare: ok\n")
            yield
            await tell("commit\n", b"commit: ok\n")
        except (BusyError, MovedError, GitError):
            assert process.stdin
            process.stdin.close()
            if await process.wait() < 0:  # whatever else went wrong, its locks are still there
                raise KilledError("update-ref", "it was killed") from None
            raise
