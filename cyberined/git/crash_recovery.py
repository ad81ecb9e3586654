"""Cleaning up after cyberine's own killed gits: their locks, and half-made worktree entries.

Each change is first recorded in a file, which is flushed, so that the next process knows what was
left behind, even after a loss of power.
"""

import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from cyberined.git.command import Git, GitError, KilledError
from cyberined.git.refs import RefBusyError
from cyberined.system.files import flush, is_in_any, read_untrusted, remove_tree, write_atomically
from cyberined.system.locks import holding, on_behalf_of, try_lock
from cyberined.system.sharing import share_tree
from cyberined.system.tasks import Backoff, in_thread

T = TypeVar("T")
_OTHER_GITS_SECONDS = 10
_MAX_NORMAL_HOLD_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 0.05  # a file's time comes from a coarser clock
_PACKED_REFS_LOCKS = ("packed-refs.lock", "packed-refs.new")


def read_state(path: Path, record_type: type[T]) -> T | None:
    """Read a JSON state file. Return None if it is damaged."""
    from pydantic import TypeAdapter  # seldom needed, and slow to import

    try:
        # Not `validate_json`, which refuses the escapes for a name that is not UTF-8.
        return TypeAdapter(record_type).validate_python(json.loads(path.read_bytes()))
    except ValueError:
        return None


class _Addition(NamedTuple):
    path: str
    earlier: list[str]
    """The entries that existed before the addition."""


@dataclass(frozen=True)
class WorktreeList:
    """The entries under `.git/worktrees`. The caller holds the list's lock."""

    git_dir: Path

    @contextmanager
    def adding(self, path: Path) -> Iterator[None]:
        addition = _Addition(str(path), [entry.name for entry in self._entries()])
        write_atomically(self._record_path, json.dumps(addition), durably=True)
        try:
            yield
        except BaseException:
            self.recover()
            raise
        # Git leaves these to the umask and does not flush them, yet every user's git reads them.
        if entry := self.entry_of(path.resolve()):
            share_tree(entry)
            flush(entry / "gitdir", entry / "commondir", entry / "HEAD", entry)
        self._record_path.unlink()

    def recover(self) -> None:
        """Roll back an addition that did not finish."""
        if not self._record_path.exists():
            return
        if addition := read_state(self._record_path, _Addition):
            path, earlier = Path(addition.path), addition.earlier
            for entry in self._entries():
                is_new = entry.name not in earlier and entry.name.startswith(path.name)
                if is_new and _worktree_of(entry) is None:
                    self._drop(entry)
            self.forget(path)
        self._record_path.unlink()

    def forget(self, path: Path) -> None:
        """Drop a worktree's entry. `worktree prune` would also drop worktrees that were moved."""
        for entry in self._entries():
            if _worktree_of(entry) == path.resolve():
                self._drop(entry)

    def entry_of(self, path: Path) -> Path | None:
        """Find a worktree's entry without its `.git` file, which a job can change."""
        entries = self._entries(path.name)
        # Git mostly records the real path, and resolving each entry's is slow in a large pool.
        link = os.fsencode(f"{path}/.git\n")
        exact = (one for one in entries if read_untrusted(one / "gitdir", len(link)) == link)
        resolved = (one for one in entries if _worktree_of(one) == path)
        return next(exact, None) or next(resolved, None)

    def paths(self) -> list[Path]:
        """List the worktrees that this user can reach. This alone needs no lock."""
        paths = filter(None, map(_worktree_of, self._entries()))
        return [path for path in paths if os.access(path, os.F_OK)]

    @property
    def _record_path(self) -> Path:
        return self.git_dir / "cyberine" / "adding-worktree"

    def _entries(self, prefix: str = "") -> list[Path]:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            entries = (self.git_dir / "worktrees").iterdir()
            return [entry for entry in entries if entry.name.startswith(prefix)]
        return []

    def _drop(self, entry: Path) -> None:
        """Remove an entry. It is moved away first, so that git sees all of it or nothing."""
        dropped = self.git_dir / "cyberine" / "dropped-worktree"
        remove_tree(dropped)
        with suppress(PermissionError):  # another user's, half made: it must not stop this one
            remove_tree(entry.rename(dropped))


def _worktree_of(entry: Path) -> Path | None:
    with suppress(OSError, ValueError):
        if link := os.fsdecode((entry / "gitdir").read_bytes().rstrip(b"\n")):
            return (entry / link).parent.resolve()
    return None


class _RefChanges(NamedTuple):
    started_at: float
    locks: list[str]


@contextmanager
def writing_ref(git_dir: Path, ref: str) -> Iterator[None]:
    """Serialise writes to refs, and record the ref, so that a dead writer's lock can be removed."""
    directory = git_dir / "cyberine" / "locks"
    lock = try_lock(directory / "refs")
    if lock is None:
        raise RefBusyError("another cyberine process is stuck while writing a ref")
    with lock, (directory / "refs").open("r+b", buffering=0) as record:
        if unfinished := os.fsdecode(record.read().strip(b"\0")):
            leftover = git_dir / f"{unfinished}.lock"
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime < _MAX_NORMAL_HOLD_SECONDS:
                    raise RefBusyError(f"{leftover} exists")
                leftover.unlink()
            record.seek(0)
            record.truncate()
        record.write(os.fsencode(ref))
        os.fsync(record.fileno())
        try:
            yield
        finally:
            record.truncate(0)


async def change_refs(git: Git, git_dir: Path, instructions: str, refs: Iterable[str]) -> None:
    """Run `update-ref --stdin`, and remove the locks of any such command that was killed."""
    record = git_dir / "cyberine" / "changing-refs"

    def unfinished() -> _RefChanges:
        return read_state(record, _RefChanges) or _RefChanges(0.0, list(_PACKED_REFS_LOCKS))

    async def clean_up() -> None:
        if record.exists():
            since, leftover = unfinished()
            if await remove_abandoned(git, git_dir, [git_dir / name for name in leftover], since):
                record.unlink()

    async with AsyncExitStack() as stack:
        with on_behalf_of(None):  # recording a wait for this lock could need this very lock
            path = record.parent / "locks" / record.name
            lock = await stack.enter_async_context(holding(path, 300, what="the refs"))
        await clean_up()
        if not instructions:
            return
        started_at, earlier = unfinished() if record.exists() else (time.time(), [])
        locks = {*earlier, *(f"{ref}.lock" for ref in refs), *_PACKED_REFS_LOCKS}
        write_atomically(record, json.dumps(_RefChanges(started_at, list(locks))), durably=True)
        try:
            # Without `commit`, git drops instructions that were cut off when their writer died.
            transaction = os.fsencode(f"start\n{instructions}commit\n")
            await replace(git, locks=(lock.fd,)).run("update-ref", "--stdin", stdin=transaction)
        except KilledError:
            await clean_up()
            raise
        except GitError:
            if not earlier:
                record.unlink()
            raise
        if not earlier:
            record.unlink()


async def remove_abandoned(git: Git, git_dir: Path, locks: Iterable[Path], since: float) -> bool:
    """Remove the locks made since a killed git began, once no other git can be holding them.

    Git does not write its process id into a lock. But a lock that outlives every git that ran in
    the repository when it was seen belongs to none of them. Return False if such a git runs too
    long.
    """
    locks = [*locks, *git_dir.glob("reftable/*.lock")]  # any write may lock any table
    since -= _CLOCK_SLACK_SECONDS
    suspects = {one: seen for one in locks if (seen := _identity(one)) and seen.modified >= since}
    directories = [git.cwd, git_dir, *WorktreeList(git_dir).paths()]
    retry = Backoff(_OTHER_GITS_SECONDS, 0.02, 0.1)
    owners = {seen.owner for seen in suspects.values()}
    running = await in_thread(_gits_in, directories, owners) if suspects else set()
    # Not `psutil.wait_procs`: it would reap our own gits, whose exit codes asyncio needs.
    while running and any(_identity(path) == seen for path, seen in suspects.items()):
        if not await retry.wait():
            return False
        running &= await in_thread(_gits_in, directories, owners)
    for path, seen in suspects.items():
        if _identity(path) == seen:
            path.unlink(missing_ok=True)
    return True


def _gits_in(directories: list[Path], owners: set[int]) -> set[int]:
    """Find the gits at work in the directories.

    The directory of another user's git cannot be seen, so every git of the locks' `owners` counts.
    """
    import psutil  # slow to import, and a git is seldom killed

    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if not process.name().startswith("git"):
                continue
            try:
                is_there = is_in_any(Path(process.cwd()), directories)
            except psutil.AccessDenied:
                is_there = process.uids().effective in owners
            if is_there:
                found.add(process.pid)
    return found


class _FileIdentity(NamedTuple):
    inode: int
    modified: float
    owner: int


def _identity(path: Path) -> _FileIdentity | None:
    with suppress(FileNotFoundError, NotADirectoryError):  # with reftable, refs/heads is a file
        status = path.stat()
        return _FileIdentity(status.st_ino, status.st_mtime, status.st_uid)
    return None
