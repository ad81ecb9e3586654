"""Cleaning up after cyberine's own killed gits: their locks, and half-made worktree entries.

Each change is noted in a file first, so that whoever comes next knows what was left behind.
"""

import asyncio
import glob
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
from cyberined.model.names import OWN_REFS
from cyberined.system.files import read_untrusted, remove_tree, state_home, write_atomically
from cyberined.system.locks import holding, on_behalf_of, try_lock
from cyberined.system.tasks import Backoff, in_thread

T = TypeVar("T")
_OTHER_GITS_SECONDS = 10
_MAX_HONEST_HOLD_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 0.05  # a file's time comes from a coarser clock


def read_state(path: Path, shape: type[T]) -> T | None:
    """None if the file is damaged."""
    from pydantic import TypeAdapter  # seldom needed, and slow to import

    try:
        # Not `validate_json`, which refuses the escapes for a name that is not UTF-8.
        return TypeAdapter(shape).validate_python(json.loads(path.read_bytes()))
    except ValueError:
        return None


def damaged_states(paths: Iterable[Path], shape: type[T]) -> list[Path]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            if read_state(path, shape) is None:
                found.append(path)
    return found


class _Addition(NamedTuple):
    path: str
    earlier: list[str]
    """The entries that were there before it."""


@dataclass(frozen=True)
class WorktreeList:
    """The caller holds the list's lock."""

    git_dir: Path

    @contextmanager
    def adding(self, path: Path) -> Iterator[None]:
        write_atomically(self._note, json.dumps([str(path), [e.name for e in self._entries()]]))
        try:
            yield
        except BaseException:
            self.fix()
            raise
        self._note.unlink()

    def fix(self) -> None:
        """Take back an addition that did not finish."""
        if not self._note.exists():
            return
        if addition := read_state(self._note, _Addition):
            path, earlier = Path(addition.path), addition.earlier
            for entry in self._entries():
                is_new = entry.name not in earlier and entry.name.startswith(path.name)
                if is_new and _worktree_of(entry) is None:
                    self._drop(entry)
            self.forget(path)
        else:
            for entry in filter(_is_half_made_by_us, self._entries()):
                self._drop(entry)
        self._note.unlink()

    def damaged(self) -> list[Path]:
        return damaged_states([self._note], _Addition)

    def forget(self, path: Path) -> None:
        """By name: `worktree prune` would also forget one that the user has merely moved."""
        for entry in self._entries():
            if _worktree_of(entry) == path.resolve():
                self._drop(entry)

    def entry_of(self, path: Path) -> Path | None:
        """Find a worktree's entry without its `.git` file, which a job can change."""
        entries = list(self.git_dir.glob(f"worktrees/{glob.escape(path.name)}*"))
        # Git mostly records the real path, and resolving each entry's is slow in a large pool.
        link = os.fsencode(f"{path}/.git\n")
        exact = (one for one in entries if read_untrusted(one / "gitdir", len(link)) == link)
        resolved = (one for one in entries if _worktree_of(one) == path)
        return next(exact, None) or next(resolved, None)

    def paths(self) -> list[Path]:
        """Unlike the rest, this needs no lock."""
        return [path for entry in self._entries() if (path := _worktree_of(entry))]

    @property
    def _note(self) -> Path:
        return self.git_dir / "cyberine" / "adding-worktree"

    def _entries(self) -> list[Path]:
        return list(self.git_dir.glob("worktrees/*"))

    def _drop(self, entry: Path) -> None:
        """Moved away first, so that git sees all of it or nothing."""
        dropped = self.git_dir / "cyberine" / "dropped-worktree"
        remove_tree(dropped)
        remove_tree(entry.rename(dropped))


def _is_half_made_by_us(entry: Path) -> bool:
    """For when the record is damaged. An entry with an index may hold the user's staged work."""
    path = _worktree_of(entry)
    if (entry / "index").exists() or (path and not path.is_relative_to(state_home())):
        return False
    with suppress(OSError):
        parts = ((entry / name).read_bytes() for name in ("gitdir", "commondir", "HEAD"))
        return not all(part.strip(b"0\0\n") for part in parts)
    return True


def _worktree_of(entry: Path) -> Path | None:
    with suppress(OSError, ValueError):
        if link := os.fsdecode((entry / "gitdir").read_bytes().rstrip(b"\n")):
            return (entry / link).parent.resolve()
    return None


class _RefChanges(NamedTuple):
    began: float
    locks: list[str]


@contextmanager
def writing_ref(git_dir: Path, ref: str) -> Iterator[None]:
    """One writer at a time, who leaves the ref's name behind if it dies on the way."""
    directory = git_dir / "cyberine" / "locks"
    lock = try_lock(directory / "refs")
    if lock is None:
        raise RefBusyError("another cyberine process is stuck while writing a ref")
    with lock, (directory / "refs").open("r+b", buffering=0) as note:
        if unfinished := os.fsdecode(note.read().strip(b"\0")):
            left = git_dir / f"{unfinished}.lock"
            with suppress(FileNotFoundError):
                if time.time() - left.stat().st_mtime < _MAX_HONEST_HOLD_SECONDS:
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
    """Run `update-ref --stdin`, and clean up after one that was killed, with its caller or not."""
    note = _ref_changes(git_dir)
    names = [f"{name}.lock" for name in (*refs, "packed-refs")]

    async def clean_up() -> None:
        if note.exists():
            began, left = await _unfinished_changes(git_dir)
            if await remove_abandoned(git, git_dir, [git_dir / name for name in left], began):
                note.unlink()

    async with AsyncExitStack() as stack:
        with on_behalf_of(None):  # recording a wait for this lock could need this very lock
            path = note.parent / "locks" / note.name
            lock = await stack.enter_async_context(holding(path, 300, what="the refs"))
        await clean_up()
        if not orders:
            return
        began, earlier = await _unfinished_changes(git_dir) if note.exists() else (time.time(), [])
        write_atomically(note, json.dumps([began, list({*earlier, *names, "packed-refs.new"})]))
        try:
            # Without `commit`, git drops orders that were cut off by the death of their writer.
            transaction = os.fsencode(f"start\n{orders}commit\n")
            await replace(git, locks=(lock.fd,)).run("update-ref", "--stdin", stdin=transaction)
        except KilledError:
            await clean_up()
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
    await asyncio.sleep(_MAX_HONEST_HOLD_SECONDS if seen else 0)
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
    directories = [git.cwd, git_dir, *WorktreeList(git_dir).paths()]
    retry = Backoff(_OTHER_GITS_SECONDS, 0.02, 0.1)
    at_work = await in_thread(_gits_in, directories) if suspects else set()
    # Not `psutil.wait_procs`: it would reap our own gits, whose exit codes asyncio needs.
    while at_work and any(_identity(path) == seen for path, seen in suspects.items()):
        if not await retry.wait():
            return False
        at_work &= await in_thread(_gits_in, directories)
    for path, seen in suspects.items():
        if _identity(path) == seen:
            path.unlink(missing_ok=True)
    return True


def _gits_in(directories: list[Path]) -> set[int]:
    import psutil  # slow to import, and a git is seldom killed

    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name().startswith("git") and any(
                map(Path(process.cwd()).is_relative_to, directories)
            ):
                found.add(process.pid)
    return found


def _identity(path: Path) -> tuple[int, float] | None:
    with suppress(FileNotFoundError, NotADirectoryError):  # with reftable, refs/heads is a file
        status = path.stat()
        return status.st_ino, status.st_mtime
    return None
