"""Git's lock files, where one of cyberine's own processes died holding them. No others."""

import asyncio
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cyberined.git.store import RefBusyError
from cyberined.system.locks import try_lock

_OTHER_GITS_SECONDS = 10
_LONGEST_HONEST_HOLD_SECONDS = 1.0
_CLOCK_SLACK_SECONDS = 0.05  # a file's time comes from a coarser clock


@contextmanager
def writing_ref(git_dir: Path, ref: str) -> Iterator[None]:
    """One writer at a time, who leaves the ref's name behind if it dies on the way."""
    folder = git_dir / "cyberine" / "locks"
    lock = try_lock(folder / "refs")
    if lock is None:
        raise RefBusyError("another cyberine process is stuck while writing a ref")
    with lock, (folder / "refs").open("r+b", buffering=0) as note:
        if unfinished := os.fsdecode(note.read()):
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


async def remove_abandoned(locks: Iterable[Path], since: float, places: Iterable[Path]) -> None:
    """After one of our gits was killed: remove the locks made since it began that no git has.

    Git does not write its process id into a lock. But a lock that outlives every git that was at
    work in `places` when it was seen can be none of theirs.
    """
    import psutil

    suspects = {path: seen for path in locks if (seen := _identity(path))}
    suspects = {
        path: seen for path, seen in suspects.items() if seen[1] >= since - _CLOCK_SLACK_SECONDS
    }
    if not suspects:
        return
    folders, at_work = list(places), []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name().startswith("git") and any(
                map(Path(process.cwd()).is_relative_to, folders)
            ):
                at_work.append(process)
    _, alive = await asyncio.to_thread(psutil.wait_procs, at_work, _OTHER_GITS_SECONDS)
    for path, seen in suspects.items():
        if not alive and _identity(path) == seen:
            path.unlink(missing_ok=True)


def _identity(path: Path) -> tuple[int, float] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime
    return None
