"""Git's lock files, where one of cyberine's own processes died holding them. No others."""

import asyncio
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cyberined.git.command import Git, GitError, KilledError
from cyberined.git.state_files import damaged_states, read_state
from cyberined.git.store import RefBusyError
from cyberined.git.worktree_list import WorktreeList
from cyberined.model.names import OWN_REFS
from cyberined.system.folders import write_atomically
from cyberined.system.locks import holding, on_behalf_of, try_lock

_OTHER_GITS_SECONDS = 10
_LONGEST_HONEST_HOLD_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 0.05  # a file's time comes from a coarser clock


class _RefChanges(NamedTuple):
    began: float
    locks: list[str]


@contextmanager
def writing_ref(git_dir: Path, ref: str) -> Iterator[None]:
    """One writer at a time, who leaves the ref's name behind if it dies on the way."""
    folder = git_dir / "cyberine" / "locks"
    lock = try_lock(folder / "refs")
    if lock is None:
        raise RefBusyError("another cyberine process is stuck while writing a ref")
    with lock, (folder / "refs").open("r+b", buffering=0) as note:
        if unfinished := os.fsdecode(note.read().strip(b"\0")):
            left = git_dir / f"{unfinished}.lock"
            with suppress(FileNotFoundError):
                if time.time() - left.stat().st_mtime < _LONGEST_HONEST_HOLD_SECONDS:
                    raise RefBusyError(f"{left} exists")
                left.unlink()
            note.seek(0)
            note.truncate()
        note.write(os.fsencode(ref))
        try:
            yield
        finally:
            note.truncate(0)


async def change_refs(git: Git, git_dir: Path, orders: str, refs: Iterable[str]) -> None:
    """Run `update-ref --stdin`, and clear up after one that was killed, with its caller or not."""
    note = _ref_changes(git_dir)
    names = [f"{name}.lock" for name in (*refs, "packed-refs")]

    async def clear_up() -> None:
        if note.exists():
            began, left = await _unfinished_changes(git_dir)
            if await remove_abandoned(git, git_dir, [git_dir / name for name in left], began):
                note.unlink()

    async with AsyncExitStack() as stack:
        with on_behalf_of(None):  # recording a wait for this lock could need this very lock
            path = note.parent / "locks" / note.name
            lock = await stack.enter_async_context(holding(path, 300, what="the refs"))
        await clear_up()
        if not orders:
            return
        began, earlier = await _unfinished_changes(git_dir) if note.exists() else (time.time(), [])
        write_atomically(note, json.dumps([began, list({*earlier, *names, "packed-refs.new"})]))
        try:
            # Without `commit`, git drops orders that were cut off by the death of their writer.
            transaction = os.fsencode(f"start\n{orders}commit\n")
            await replace(git, locks=(lock.fd,)).run("update-ref", "--stdin", stdin=transaction)
        except KilledError:
            await clear_up()
            raise
        except GitError:
            if not earlier:
                note.unlink()
            raise
        if not earlier:
            note.unlink()


def damaged_ref_changes(git_dir: Path) -> list[Path]:
    return damaged_states([_ref_changes(git_dir)], _RefChanges)


def _ref_changes(git_dir: Path) -> Path:
    return git_dir / "cyberine" / "changing-refs"


async def _unfinished_changes(git_dir: Path) -> _RefChanges:
    """If the record is damaged, any lock that cyberine could have left counts, unless it moves."""
    if recorded := read_state(_ref_changes(git_dir), _RefChanges):
        return recorded
    patterns = ("packed-refs.lock", "packed-refs.new", *(f"{one}**/*.lock" for one in OWN_REFS))
    seen = {path: _identity(path) for pattern in patterns for path in git_dir.glob(pattern)}
    await asyncio.sleep(_LONGEST_HONEST_HOLD_SECONDS if seen else 0)
    stale = (path for path in seen if _identity(path) == seen[path])
    return _RefChanges(0.0, [str(path.relative_to(git_dir)) for path in stale])


async def remove_abandoned(git: Git, git_dir: Path, locks: Iterable[Path], since: float) -> bool:
    """After one of our gits was killed: remove the locks made since it began that no git has.

    Git does not write its process id into a lock. But a lock that outlives every git that was at
    work in the repository when it was seen can be none of theirs. False if some git stays too long.
    """
    locks = [*locks, *git_dir.glob("reftable/*.lock")]  # any write may lock any table
    suspects = {path: seen for path in locks if (seen := _identity(path))}
    suspects = {
        path: seen for path, seen in suspects.items() if seen[1] >= since - _CLOCK_SLACK_SECONDS
    }
    folders = [git.cwd, git_dir, *WorktreeList(git_dir).paths()]
    deadline = time.monotonic() + _OTHER_GITS_SECONDS
    at_work = _gits_in(folders) if suspects else set()
    # Not `psutil.wait_procs`: it would reap our own gits, whose exit codes asyncio needs.
    while at_work and any(_identity(path) == seen for path, seen in suspects.items()):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.02)
        at_work &= _gits_in(folders)
    for path, seen in suspects.items():
        if _identity(path) == seen:
            path.unlink(missing_ok=True)
    return True


def _gits_in(folders: list[Path]) -> set[int]:
    import psutil

    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name().startswith("git") and any(
                map(Path(process.cwd()).is_relative_to, folders)
            ):
                found.add(process.pid)
    return found


def _identity(path: Path) -> tuple[int, float] | None:
    with suppress(FileNotFoundError, NotADirectoryError):  # with reftable, refs/heads is a file
        status = path.stat()
        return status.st_ino, status.st_mtime
    return None
