"""A job's copy of an engine's login, which is kept in sync with the user's own.

A refresh token can be used once, so only one job may refresh. The CLIs do not see to that: claude's
lock lies beside the job's own copy, and codex holds none while it refreshes. But both read the file
again just before they do. So while a token is about to expire, a lease on each copy makes that read
wait for the job's turn. All jobs but the first then read the new login, and do not refresh.
"""

import asyncio
import fcntl
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from cyberined.engines.logins import (
    REFRESH_SECONDS,
    expiring,
    read_login,
    refresh_lock,
    was_blanked,
    with_refreshes,
)
from cyberined.system.files import write_atomically
from cyberined.system.locks import try_lock
from cyberined.system.tasks import Backoff

_POLL_SECONDS = 0.2
_CLAUDE_LOCK = ".oauth_refresh.lock"


class LoginCopy:
    """A job's copy of an engine's login. A refresh reaches the user and every other job at once."""

    def __init__(self, real: Path, copy: Path) -> None:
        self._real, self._copy = real.resolve(), copy
        self._synced = read_login(self._real)
        write_atomically(copy, self._synced, mode=0o600)

    def sync(self) -> None:
        """Pass a change on in either direction."""
        real, copy = read_login(self._real), read_login(self._copy)
        if copy != self._synced and (merged := with_refreshes(self._synced, real, copy)) != real:
            write_atomically(self._real, real := merged, mode=0o600, durably=True)
        elif real == self._synced or was_blanked(self._synced, real):
            return  # a job may be about to replace the tokens that the user's own CLI has blanked
        if real != copy:
            write_atomically(self._copy, real, mode=0o600)
        self._synced = real

    async def keep_synced(self, may_start: asyncio.Event) -> None:
        """Sync until cancelled. The job may refresh a token once before it expires, once after."""
        handled: set[tuple[float, bool]] = set()
        while True:
            with suppress(OSError):  # the disk may be full for a while
                self.sync()
                now = time.time()
                if due := {(end, end < now) for end in expiring(self._synced, now)} - handled:
                    handled |= due
                    await self._refresh_in_turn(may_start)
            may_start.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def _refresh_in_turn(self, may_start: asyncio.Event) -> None:
        """Hold up the job's next read of its login until no other job is refreshing it."""
        old = self._synced
        with ExitStack() as turn:
            with _leased(self._copy) as lease:
                if lease is not None:  # where there are no leases, the program's start waits
                    may_start.set()
                    while not _is_wanted(lease) and read_login(self._real) == old:
                        await asyncio.sleep(_POLL_SECONDS)
                await self._wait_for_turn(turn, old)
                if lease is not None and (real := read_login(self._real)) != old:
                    # In place, as a waiting reader has already found this file.
                    os.ftruncate(lease, os.pwrite(lease, real, 0))
                    self._synced = real
            may_start.set()
            turn.callback(self.sync)  # before the lock is released, also if the program has ended
            retry = Backoff(REFRESH_SECONDS, _POLL_SECONDS)
            while self._synced == old and await retry.wait():
                self.sync()

    async def _wait_for_turn(self, turn: ExitStack, old: bytes) -> None:
        """Take the lock for a refresh, unless another job refreshes first or the wait is long."""
        path = refresh_lock(self._real)
        retry = Backoff(REFRESH_SECONDS, _POLL_SECONDS)
        while read_login(self._real) == old:
            if not self._real.with_name(_CLAUDE_LOCK).exists() and (lock := try_lock(path)):
                turn.enter_context(lock)
                return
            if not await retry.wait():
                return


@asynccontextmanager
async def synced(logins: Sequence[LoginCopy]) -> AsyncIterator[None]:
    """Sync the logins for as long as a program runs."""
    tasks = []
    try:
        for login in logins:
            tasks.append(asyncio.create_task(login.keep_synced(may_start := asyncio.Event())))
            await may_start.wait()
        yield
    finally:
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            for login in logins:
                login.sync()


@contextmanager
def _leased(path: Path) -> Iterator[int | None]:
    """Make other processes wait when they open a file. Yield its descriptor, or None if that fails.

    The kernel ends the wait after 45 s, so a suspended driver does not stop the job.
    """
    with ExitStack() as held:
        try:
            lease: int | None
            held.callback(os.close, lease := os.open(path, os.O_RDWR | os.O_NOFOLLOW))
            # The signal that announces a reader would otherwise be SIGIO, which is fatal.
            fcntl.fcntl(lease, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            lease = None
        yield lease


def _is_wanted(lease: int) -> bool:
    """Say whether another process is waiting to open the leased file."""
    return fcntl.fcntl(lease, fcntl.F_GETLEASE) != fcntl.F_WRLCK
