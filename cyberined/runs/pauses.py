"""Waiting for a pause to end, and telling the user of it once."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from cyberined.errors import CyberineError
from cyberined.model.base import now
from cyberined.model.pause import Pause
from cyberined.model.steps import key_of
from cyberined.runs.journal import Journal
from cyberined.runs.notify import notify
from cyberined.system.files import state_home
from cyberined.system.locks import try_lock, waiting

_POLL_SECONDS = 0.5
_QUIET_AFTER = timedelta(hours=1)


async def wait_out(
    find_pause: Callable[[], Pause | None],
    journal: Journal | None = None,
    *,
    is_idle: Callable[[], bool] = lambda: True,
) -> None:
    """Wait until there is no pause. The run reads as paused only while `is_idle` says so.

    This polls, as a timer would not count the time for which the machine sleeps, and as the user
    may end the pause from another process.
    """
    announced = None
    async with waiting() as report:
        while pause := find_pause():
            await report(pause if is_idle() else None)
            if journal and pause != announced:
                await announce(journal, announced := pause)
            await asyncio.sleep(_POLL_SECONDS)


async def announce(journal: Journal, pause: Pause) -> None:
    """Notify the user of a pause, unless it is the same trouble as the last one announced.

    A pause of the same kind and engine is the same, if it ends at most an hour after that one.
    """
    # The time is kept as that of an empty file, which needs no space on a full disk.
    marker = state_home() / "announced" / key_of(pause.kind, pause.engine)
    with suppress(CyberineError, OSError):  # the pause's own cause may be in the way
        if pause.kind == "reinstall" or not (lock := try_lock(marker)):
            return
        with lock:
            known_end = None if pause.until_estimated else pause.until
            is_news = marker.stat().st_mtime <= (known_end or now()).timestamp()
            quiet_until = ((pause.until or now()) + _QUIET_AFTER).timestamp()
            os.utime(marker, (quiet_until, quiet_until))
        if is_news:
            await notify(journal, pause)
