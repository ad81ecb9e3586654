"""A job's copy of an engine's login, which is kept in sync with the user's own."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cyberined.model.steps import key_of
from cyberined.system.files import read_untrusted, state_home, write_atomically
from cyberined.system.locks import Lock, wait_for_lock
from cyberined.system.tasks import Backoff

_POLL_SECONDS = 0.2
_REFRESH_SECONDS = 15
_EXPIRY_MARGIN_SECONDS = 300  # claude refreshes this long before the end
_MAX_LOGIN_BYTES = 2**20
_EXPIRY = re.compile(rb'"expires(?:At)?"\s*:\s*(\d{1,13})\b')


class LoginCopy:
    """A job's copy of an engine's login, kept in sync with the user's own.

    A refresh token can be used once. So a job's refresh must reach the user and every other job at
    once, and of several jobs that start on an expired login, one goes first.
    """

    def __init__(self, real: Path, copy: Path) -> None:
        self._real, self._copy = real.resolve(), copy
        self._synced_content = read_untrusted(self._real, _MAX_LOGIN_BYTES)
        write_atomically(copy, self._synced_content, mode=0o600)

    @property
    def is_expired(self) -> bool:
        soon = 1000 * (time.time() + _EXPIRY_MARGIN_SECONDS)
        return any(int(expiry) < soon for expiry in _EXPIRY.findall(self._synced_content)[:1])

    @property
    def lock_path(self) -> Path:
        return state_home() / "logins" / key_of(str(self._real))

    def sync(self) -> None:
        """Pass a change on in either direction. The user's own comes first."""
        real, copy = (read_untrusted(path, _MAX_LOGIN_BYTES) for path in (self._real, self._copy))
        if real != self._synced_content:
            write_atomically(self._copy, real, mode=0o600)
            self._synced_content = real
        elif copy != real and _is_refresh(real, copy):
            write_atomically(self._real, copy, mode=0o600)
            self._synced_content = copy


@asynccontextmanager
async def synced(logins: Sequence[LoginCopy]) -> AsyncIterator[None]:
    """Sync the logins for as long as a program runs."""
    tasks = []
    try:
        for login in logins:
            lock = (
                await wait_for_lock(login.lock_path, _REFRESH_SECONDS) if login.is_expired else None
            )
            login.sync()
            tasks.append(asyncio.create_task(_keep_synced(login, lock)))
            await asyncio.sleep(0)  # so that the task owns the lock before it can be cancelled
        yield
    finally:
        for task in tasks:
            task.cancel()
        for login in logins:
            login.sync()


async def _keep_synced(login: LoginCopy, lock: Lock | None) -> None:
    if lock:
        with lock:
            retry = Backoff(_REFRESH_SECONDS, _POLL_SECONDS)
            while login.is_expired and await retry.wait():
                login.sync()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        login.sync()


def _is_refresh(old: bytes, new: bytes) -> bool:
    """Tell a new login from a logout, a half-written file or a careless command's damage."""
    with suppress(ValueError):
        if isinstance(before := json.loads(old), dict):
            return isinstance(after := json.loads(new), dict) and after.keys() >= before.keys()
    return False
