"""Running coroutines side by side, and timeouts that do not count a suspension."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

_TICK_SECONDS = 0.5
_CATCH_UP_SECONDS = 5.0
T = TypeVar("T")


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


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """As `asyncio.TaskGroup`, but it raises the first failure itself rather than a group."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as group:
        raise group.exceptions[0]  # noqa: B904 - its own cause is the one to keep


async def all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    async with task_group() as tasks:
        running = [tasks.create_task(coroutine) for coroutine in coroutines]
    return [task.result() for task in running]


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """The outcome of the first to end, once the others have been stopped and have cleaned up."""
    running = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return next(task for task in running if task in done).result()


class Throttle:
    """Gives a function that calls `action` a moment later, once however often it is called."""

    def __init__(self, action: Callable[[], object], seconds: float) -> None:
        self._action, self._seconds = action, seconds
        self._pending: asyncio.TimerHandle | None = None

    def __enter__(self) -> Callable[[], None]:
        return self._request

    def __exit__(self, *_: object) -> None:
        if self._pending:
            self._pending.cancel()

    def _request(self) -> None:
        if self._pending is None:
            self._pending = asyncio.get_running_loop().call_later(self._seconds, self._fire)

    def _fire(self) -> None:
        self._pending = None
        self._action()
