"""Running coroutines side by side, threads, retries, and timeouts that ignore a suspension."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, ParamSpec, TypeVar

_TICK_SECONDS = 0.5
_CATCH_UP_SECONDS = 5.0
T = TypeVar("T")
P = ParamSpec("P")


@asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """Time out like `asyncio.timeout`, but after Ctrl-Z first let a finished child be noticed."""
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
    """Open an `asyncio.TaskGroup` that raises its first error itself rather than a group."""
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
    """Return the result of the first to end, once the others are cancelled and have cleaned up."""
    running = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return next(task for task in running if task in done).result()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run blocking work off the event loop.

    Unlike `asyncio.to_thread`, it waits for the work even if it is cancelled. Otherwise the caller
    would release its locks while the thread still changes the files that they protect.
    """
    work = asyncio.get_running_loop().run_in_executor(None, partial(function, *args, **kwargs))
    try:
        await asyncio.wait([work])
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
    return work.result()


class Backoff:
    """The pauses between the attempts at something, which double until a timeout ends them."""

    def __init__(self, timeout: float, first_pause: float, max_pause: float | None = None) -> None:
        self._deadline = time.monotonic() + timeout
        self.pause, self._max_pause = first_pause, max_pause or first_pause

    async def wait(self) -> bool:
        """Sleep until the next attempt is due. Return False at once if the time is up."""
        if time.monotonic() >= self._deadline:
            return False
        await asyncio.sleep(random.uniform(0.5, 1) * self.pause)  # so that rivals drift apart
        self.pause = min(2 * self.pause, self._max_pause)
        return True

    def extend(self, timeout: float) -> None:
        """Move the deadline to this many seconds from now."""
        self._deadline = time.monotonic() + timeout


class Throttle:
    """A context whose function calls `action` a moment later, once however often it is called."""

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
