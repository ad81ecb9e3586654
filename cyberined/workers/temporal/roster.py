"""The steps that a worker has in hand. They outlive the calls from Temporal that brought them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from cyberined.errors import CyberineError
from cyberined.workers.temporal.messages import CHECKS, Call

_log = logging.getLogger(__name__)

Work = asyncio.Task[str | None]
"""Its result is what went wrong."""


class Roster:
    def __init__(self, places: int) -> None:
        self._places = places
        self._calls: dict[Work, Call] = {}
        self._freed = asyncio.Event()

    def has(self, step: str) -> bool:
        return bool(self._work_on(step))

    def has_room_for(self, offer: str, step: str | None = None) -> bool:
        """Agents and checks have `places` each, as on one machine."""
        calls = self._calls.values()
        others = {one.step for one in calls if _is_check(one.offer) == _is_check(offer)} - {step}
        return len(others) < self._places

    async def until_room_for(self, offer: str) -> None:
        while not self.has_room_for(offer):
            self._freed.clear()
            await self._freed.wait()

    def begin(self, call: Call, act: Callable[[], Awaitable[None]]) -> Work:
        """After any earlier work on the same step, so that a second try finds its outcome."""
        work = asyncio.create_task(_after(self._work_on(call.step), act, call))
        self._calls[work] = call
        work.add_done_callback(self._end)
        return work

    async def stop(self, step: str | None = None) -> None:
        """Returns once what was made so far is delivered."""
        if stopping := self._work_on(step):
            for work in stopping:
                if not work.cancelling():  # a second cancellation would cut that short
                    work.cancel()
            await asyncio.wait(stopping)

    def _work_on(self, step: str | None) -> list[Work]:
        return [work for work, call in self._calls.items() if step in (None, call.step)]

    def _end(self, work: Work) -> None:
        del self._calls[work]
        self._freed.set()


def _is_check(offer: str) -> bool:
    return offer.startswith(CHECKS)


async def _after(earlier: list[Work], act: Callable[[], Awaitable[None]], call: Call) -> str | None:
    try:
        if earlier:
            await asyncio.wait(earlier)
        await act()
    except (CyberineError, OSError) as error:
        trouble = error.in_full() if isinstance(error, CyberineError) else str(error)
        _log.error("%s: %s", call.step, trouble)
        return trouble
    except Exception as error:
        _log.exception("%s met a bug in cyberine", call.step)
        return f"a bug in cyberine: {error!r}"
    return None
