"""A timeout that does not run while this process is suspended."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK_SECONDS = 0.5
_CATCH_UP_SECONDS = 5.0


@asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, which after Ctrl-Z would expire before a finished child is noticed."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: float, due: float) -> None:
        nonlocal timer
        now = loop.time()
        if now - due > _TICK_SECONDS:
            left, due = max(left, _CATCH_UP_SECONDS), now
        if left <= 0:
            timeout.reschedule(now)
        else:
            step = min(left, _TICK_SECONDS)
            timer = loop.call_at(due + step, tick, left - step, due + step)

    async with asyncio.timeout(None) as timeout:
        first = min(seconds, _TICK_SECONDS)
        timer = loop.call_later(first, tick, seconds - first, loop.time() + first)
        try:
            yield
        finally:
            timer.cancel()
