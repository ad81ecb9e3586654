"""Moving one of the user's branches, with the files of its checkout following.

`merge --ff-only` will not do: it is no compare-and-swap, it overwrites ignored files, and it obeys
settings such as `merge.autoStash` that rearrange the user's uncommitted work.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from cyberined.git.checkout import (
    BusyError,
    checkouts_of,
    current_branch,
    git_dir_of,
    newly_ignored,
    replaceable_edits,
    require_no_detached_operation,
    require_no_obstacles,
    runs_between,
)
from cyberined.git.command import Git, GitError, KilledError, nul_terminated, retried_if_killed
from cyberined.git.commits import is_ancestor
from cyberined.git.crash_recovery import read_state, remove_abandoned
from cyberined.git.diff import ABSENT, GITLINK, Change, changes, with_changes
from cyberined.git.repository import Repository
from cyberined.model.names import BRANCHES, Oid, RunId, escaped
from cyberined.system.files import describe_full_disk, flush, write_atomically
from cyberined.system.locks import holding
from cyberined.system.process import open_process
from cyberined.system.sharing import share
from cyberined.system.tasks import Backoff, in_thread
from cyberined.text import abbreviate_list, one_line

_SIGNATURE = b"A landing is updating this checkout. If it was interrupted, run `cyberine resume`.\n"
_TIMEOUT_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 2.0  # some file systems keep times no finer
_FOREVER = 365 * 24 * 3600  # a checkout that is interrupted leaves files half written


@dataclass(frozen=True)
class IndexLock:
    """A checkout's `index.lock`, for the one process that moves the checkout's branch."""

    git_dir: Path

    async def take(self, git: Git) -> Git:
        """Take the lock, also from a landing that died. Return git on a copy of the index."""
        retry = Backoff(_TIMEOUT_SECONDS, 0.02)
        while not self._is_ours():
            self._discard_copy()
            self._copy.write_bytes(_SIGNATURE)
            share(self._copy)
            flush(self._copy)
            try:
                self.path.hardlink_to(self._copy)  # so that it never exists without the signature
            except FileExistsError:
                if not await retry.wait():
                    raise BusyError(f"another git holds {self.path}") from None
        self._discard_copy()
        with suppress(FileNotFoundError):
            # With its mtime, by which git detects racily clean entries.
            shutil.copy2(self.git_dir / "index", self._copy)
        return git.with_env(GIT_INDEX_FILE=str(self._copy))

    def publish(self) -> None:
        self._copy.replace(self.git_dir / "index")

    def release(self) -> None:
        self._discard_copy()
        if self._is_ours():
            self.path.unlink()

    @property
    def path(self) -> Path:
        return self.git_dir / "index.lock"

    @property
    def _copy(self) -> Path:
        return self.git_dir / "cyberine-index"

    def _is_ours(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as lock:
            return lock.read(len(_SIGNATURE)) == _SIGNATURE
        return False

    def _discard_copy(self) -> None:
        self._copy.unlink(missing_ok=True)
        self._copy.with_suffix(".lock").unlink(missing_ok=True)


class MovedError(Exception):
    """The branch is no longer where it was expected. Nothing has been changed."""


class _MoveRecord(NamedTuple):
    """The record on disk of a move in progress, from which an interrupted one is finished."""

    old: Oid
    new: Oid
    reason: str
    started_at: float
    checkout: str | None
    writes_files: bool = False
    with_edits: Oid | None = None
    """The tree of `old` with the uncommitted work that `new` brings, if there is any."""


async def move_branch(repo: Repository, branch: str, old: Oid, new: Oid, reason: str) -> None:
    """Move a branch by compare-and-swap, and update the files of its checkout.

    If this raises `KilledError` or is itself killed, `recover_branch_update` must follow.
    """
    paths = await checkouts_of(repo, branch)
    if len(paths) > 1:
        raise BusyError(f"{branch} is checked out in more than one worktree")
    move = _MoveRecord(old, new, reason, time.time(), str(paths[0]) if paths else None)
    async with _locked_git(repo, branch, move) as git:
        index = IndexLock(await git_dir_of(git, repo))
        _write_record(repo, branch, move)
        try:
            on_copy = await index.take(git) if paths else git
            async with _ref_transaction(git, branch, move):
                require_no_detached_operation(repo, branch)
                if await checkouts_of(repo, branch) != paths:
                    raise MovedError
                if paths:
                    runs = await runs_between(git, old, new)
                    if edits := await replaceable_edits(on_copy, runs, old, new):
                        await _stage(on_copy, edits)
                        move = move._replace(with_edits=await with_changes(git, old, edits))
                    await on_copy.refresh_index()
                    before, stored = move.with_edits or old, [one.path for one in edits]
                    staying = await require_no_obstacles(
                        on_copy, index.git_dir, before, new, stored
                    )
                    before = await _stop_tracking(on_copy, before, staying)
                    await on_copy.run("read-tree", "--dry-run", "-m", "-u", before, new)
                    _write_record(repo, branch, move := move._replace(writes_files=True))
                    await on_copy.run("read-tree", "-m", "-u", before, new)
                    index.publish()
        except (BusyError, MovedError, GitError) as error:
            if isinstance(error, KilledError) or move.writes_files:
                raise KilledError("read-tree", str(error)) from None
            _clean_up(repo, branch, move, index)
            if not isinstance(error, GitError):
                raise
            if await repo.branch_tip(branch) != old:
                raise MovedError from None
            raise BusyError(
                describe_failed_move(repo, branch, describe_error(error, repo, *paths))
            ) from None
        _clean_up(repo, branch, move, index)


def describe_failed_move(repo: Repository, branch: str, cause: str) -> str:
    """Explain a move that failed before it changed anything."""
    checkout = ". Your checkout is unchanged" if repo.checkout else ""
    return f"{branch} could not be moved: {cause.rstrip('.')}{checkout}"


async def change_files(git: Git, old: Oid, new: Oid, run: RunId) -> None:
    """Bring a checkout's files from `old` to `new`, and leave its index and its branch alone.

    `git apply` will not do, as it deletes files first and may meet an obstacle afterwards.
    """
    edits = await replaceable_edits(git, [run], old, new)
    old, stored = await with_changes(git, old, edits), [one.path for one in edits]
    index = await git.text("rev-parse", "--path-format=absolute", "--git-path", "index")
    with tempfile.TemporaryDirectory(prefix="cyberine-") as directory:
        copy = git.with_env(GIT_INDEX_FILE=str(shutil.copy2(index, directory)))
        copy = replace(copy.with_config("submodule.recurse=false"), timeout=_FOREVER)
        await _stage(copy, edits)
        await copy.refresh_index()
        staying = await require_no_obstacles(copy, await git_dir_of(git), old, new, stored)
        await copy.run("read-tree", "-m", "-u", await _stop_tracking(copy, old, staying), new)


async def _stop_tracking(git: Git, old: Oid, staying: Collection[Change]) -> Oid:
    """Take the files that stay on disk out of the index, and return `old` without them."""
    if not staying:
        return old
    paths = nul_terminated(change.path for change in staying)
    await git.run("update-index", "--force-remove", "-z", "--stdin", stdin=paths)
    return await with_changes(git, old, staying)


async def recover_branch_update(repo: Repository, branch: str) -> str | None:
    """Complete a move that had begun to change files, and forget a move that had not.

    A move that cannot be completed is rolled back, and the cause is returned.
    """
    if not _record_path(repo, branch).exists():
        return None
    move = await _read_record(repo, branch)
    try:
        return await retried_if_killed(_finish)(repo, branch, move)
    except (GitError, OSError) as error:
        raise BusyError(f"a landing was interrupted: {describe_error(error, repo)}") from None


def interrupted_moves(repo: Repository) -> list[str]:
    """List the branches whose move is in progress, or was interrupted."""
    records = (repo.git_dir / "cyberine" / "moving").glob("[!.]*")
    return sorted(unquote(path.name) for path in records)


def describe_error(error: Exception, repo: Repository, *checkouts: Path) -> str:
    output = error.output if isinstance(error, GitError) else str(error)
    return describe_full_disk(*checkouts, repo.root, repo.git_dir) or one_line(output, 400)


async def _finish(repo: Repository, branch: str, move: _MoveRecord) -> str | None:
    async with _locked_git(repo, branch, move) as git:
        index, outcome = IndexLock(await git_dir_of(git, repo)), None
        await _remove_locks(repo, branch, git, move.started_at)
        try:
            if move.writes_files:
                await _finish_files(git, branch, move, index)
        except KilledError:
            raise
        except (GitError, OSError) as error:
            cause = f"{branch} could not be moved: {describe_error(error, repo, git.cwd)}"
            head = await git.text("rev-parse", "HEAD")
            if head != move.old or not await _roll_back(git, index, move):
                index.release()  # the user may need git to fix the cause
                paths = [change.path for change in await changes(git, move.old, move.new)]
                raise BusyError(
                    f"{cause}. The checkout at {git.cwd} is partly updated, so do not commit "
                    "these files, which may be old, new, incomplete or missing: "
                    f"{abbreviate_list(paths)}"
                ) from None
            outcome = f"{cause}. The checkout at {git.cwd} is as it was before the landing"
        _clean_up(repo, branch, move, index)
        return outcome


async def _roll_back(git: Git, index: IndexLock, move: _MoveRecord) -> bool:
    """Undo a partial update, and say whether that worked."""
    before = move.with_edits or move.old
    try:
        await _discard_written(git, before, move.new, move.started_at)
        await _restore_files(await index.take(git), before, move.new)
        index.publish()
    except KilledError:
        raise
    except (GitError, OSError):
        return False
    return True


async def _remove_locks(repo: Repository, branch: str, git: Git, since: float) -> None:
    own = await git_dir_of(git, repo)
    locks = [own / "HEAD.lock", repo.git_dir / f"{BRANCHES}{branch}.lock"]
    locks += own.glob("reftable/*.lock")
    if not await remove_abandoned(git, repo.git_dir, locks, since):
        raise BusyError(
            f"a landing was interrupted, and its locks stay while another git runs in {git.cwd}"
        )


async def _finish_files(git: Git, branch: str, move: _MoveRecord, index: IndexLock) -> None:
    on_copy = await index.take(git)
    head = Oid(await git.text("rev-parse", "HEAD"))
    if head == move.old and await current_branch(git) == branch:
        async with _ref_transaction(git, branch, move):
            before = move.with_edits or move.old
            await _stage(on_copy, await changes(git, move.old, before))
            await _update_files_to(on_copy, move.new, before, move.new)
            index.publish()
    elif not await is_ancestor(git, move.new, head):  # the user has gone on without it
        await _update_files_to(on_copy, head, move.old, move.new)
        index.publish()


def _clean_up(repo: Repository, branch: str, move: _MoveRecord, index: IndexLock) -> None:
    if move.checkout:
        index.release()
    _record_path(repo, branch).unlink()


@asynccontextmanager
async def _locked_git(repo: Repository, branch: str, move: _MoveRecord) -> AsyncIterator[Git]:
    """Lock the move, and yield git in the branch's worktree: from there, HEAD is locked too."""
    async with holding(repo.lock_path("moving", branch), 3600, what=branch) as lock:
        git = Git(Path(move.checkout)) if move.checkout else repo.git
        git = git.with_config("submodule.recurse=false", "core.fsync=committed,reference,index")
        yield replace(git, timeout=_FOREVER, locks=(lock.fd,))


def _record_path(repo: Repository, branch: str) -> Path:
    return repo.git_dir / "cyberine" / "moving" / escaped(branch)


async def _read_record(repo: Repository, branch: str) -> _MoveRecord:
    """Read the record of a move. If a faulty disk has damaged it, only the locks are cleaned up.

    The files that such a move wrote then count as the user's edits, which no landing overwrites.
    """
    if (move := read_state(_record_path(repo, branch), _MoveRecord)) is None:
        checkout = next(map(str, await checkouts_of(repo, branch)), None)
        return _MoveRecord(Oid(""), Oid(""), reason="", started_at=0.0, checkout=checkout)
    if move.checkout and not Path(move.checkout, ".git").exists():
        return move._replace(checkout=None, writes_files=False)
    return move


def _write_record(repo: Repository, branch: str, move: _MoveRecord) -> None:
    write_atomically(_record_path(repo, branch), json.dumps(move), durably=True)


@asynccontextmanager
async def _ref_transaction(git: Git, branch: str, move: _MoveRecord) -> AsyncIterator[None]:
    """Hold the branch where it is, and move it if the body succeeds. Closing git's input aborts."""
    git = replace(git.with_config("core.filesRefLockTimeout=2000"), hooks=True)
    async with open_process(git.command("update-ref", "-m", move.reason, "--stdin")) as process:

        async def send(instructions: str, expect: bytes) -> None:
            assert process.stdin
            assert process.stdout
            process.stdin.write(os.fsencode(instructions))
            output = b""
            while (line := await process.stdout.readline()) != expect:
                if not line:
                    kind = KilledError if await process.wait() < 0 else GitError
                    raise kind("update-ref", output.decode(errors="replace"))
                output += line.removeprefix(b"start: ok\n")

        update = f"update {BRANCHES}{branch} {move.new} {move.old}"
        try:
            await send(f"start\n{update}\nprepare\n", b"prepare: ok\n")
            yield
            await send("commit\n", b"commit: ok\n")
        except (BusyError, MovedError, GitError):
            assert process.stdin
            process.stdin.close()
            if await process.wait() < 0:  # its locks remain, whatever else went wrong
                raise KilledError("update-ref", "it was killed") from None
            raise


async def _update_files_to(git: Git, wanted: Oid, old: Oid, new: Oid) -> None:
    """Give the paths that differ between `old` and `new` their state in `wanted`.

    A file that the user has edited since is left as it is, and shows as modified.
    """
    changed = await changes(git, old, new)
    otherwise = {change.path: change for change in await changes(git, new, wanted)}
    goals = [otherwise.get(change.path, change) for change in changed]
    pairs = zip(goals, changed, strict=True)
    untouched = [goal for goal, change in pairs if await _may_be_replaced(git, change)]
    await _stage(git, goals)
    staying = await newly_ignored(git, new, changed)
    for file in (git.cwd / goal.path for goal in untouched if goal.deleted and goal not in staying):
        if os.path.lexists(file) and not file.is_dir():
            file.unlink()
    kept = nul_terminated(goal.path for goal in untouched if not goal.deleted)
    await git.run("checkout-index", "--force", "--index", "-z", "--stdin", stdin=kept)
    await git.refresh_index()


async def _discard_written(git: Git, old: Oid, new: Oid, since: float) -> None:
    """Delete what an update has written since then. This needs no space, and frees some."""
    for change in await changes(git, old, new):
        file = git.cwd / change.path
        content = await in_thread(_content, file)
        if content is None or file.lstat().st_mtime < since - _CLOCK_SLACK_SECONDS:
            continue
        if await _is_start_of_new(git, change, content) and not await _is_old(git, change, content):
            file.unlink()
            with suppress(OSError):  # at the first directory that is not empty
                os.removedirs(file.parent)


async def _restore_files(git: Git, old: Oid, new: Oid) -> None:
    """Put back what is missing after `_discard_written`. The user's edits stay, staged or not."""
    changed = await changes(git, old, new)
    not_new = set(await git.fields("diff-index", "--cached", "--name-only", "-z", new))
    await _stage(git, [change.undone() for change in changed if change.path not in not_new])
    paths = {change.path for change in changed}
    missing = [path for path in await git.fields("ls-files", "--deleted", "-z") if path in paths]
    try:
        await git.run("checkout-index", "--index", "-z", "--stdin", stdin=nul_terminated(missing))
    except GitError:
        for path in missing:  # half a file would later be taken for an edit of the user's
            with suppress(OSError):
                (git.cwd / path).unlink()
        raise
    await git.refresh_index()


async def _stage(git: Git, goals: Sequence[Change]) -> None:
    deletions_first = sorted(goals, key=lambda goal: not goal.deleted)
    await git.set_index_entries(goal.index_entry for goal in deletions_first)


async def _may_be_replaced(git: Git, change: Change) -> bool:
    """Say whether the file is missing, is the old version, or is all or part of the new one."""
    file = git.cwd / change.path
    if (content := await in_thread(_content, file)) is None:
        return not (file.is_dir() and await in_thread(any, map(Path.is_file, file.rglob("*"))))
    return await _is_start_of_new(git, change, content) or await _is_old(git, change, content)


def _content(file: Path) -> bytes | None:
    if file.is_symlink():
        return os.fsencode(file.readlink())
    return file.read_bytes() if file.is_file() else None


async def _is_start_of_new(git: Git, change: Change, content: bytes) -> bool:
    new_content = await _checked_out(git, change.path, change.new_mode, change.new)
    return new_content is not None and new_content.startswith(content)


async def _is_old(git: Git, change: Change, content: bytes) -> bool:
    return content == await _checked_out(git, change.path, change.old_mode, change.old)


async def _checked_out(git: Git, path: str, mode: str, blob: Oid) -> bytes | None:
    if mode in (ABSENT, GITLINK):
        return None
    return (await git.run("cat-file", "--filters", f"--path={path}", blob)).stdout
