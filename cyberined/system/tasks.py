"""Running coroutines side by side, threads, retries, and timeouts that ignore a suspension."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

from cyberined.errors import TemporaryError

_TICK_SECONDS = 0.5
_CATCH_UP_SECONDS = 5.0
_SPARE_SECONDS = 300
T = TypeVar("T")
E = TypeVar("E", bound=Exception)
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
    loop = asyncio.get_running_loop()
    return await uninterrupted(loop.run_in_executor(None, partial(function, *args, **kwargs)))


async def uninterrupted(awaitable: Awaitable[T]) -> T:
    """Let work come to its end before a cancellation takes effect. A second one stops it."""
    work = asyncio.ensure_future(awaitable)
    try:
        await asyncio.wait([work])
    except asyncio.CancelledError:
        await asyncio.gather(work, return_exceptions=True)
        raise
    return work.result()


class Backoff:
    """The pauses between the tries at something, which double until the time or the tries end."""

    def __init__(
        self,
        timeout: float,
        first_pause: float,
        max_pause: float | None = None,
        *,
        max_tries: int | None = None,
    ) -> None:
        self._deadline = time.monotonic() + timeout
        self._pause, self._max_pause = first_pause, max_pause or first_pause
        self._max_tries = max_tries
        self.tries = 1
        """How many tries there have been, with the current one."""

    async def wait(self, at_least: float = 0) -> bool:
        """Sleep until the next try is due. Return False at once if there is to be no next try."""
        if self.tries == self._max_tries or time.monotonic() + max(at_least, 0) >= self._deadline:
            return False
        pause = random.uniform(0.5, 1) * self._pause  # so that rivals drift apart
        await asyncio.sleep(max(pause, at_least))
        self._pause = min(2 * self._pause, self._max_pause)
        self.tries += 1
        return True

    def extend(self, timeout: float) -> None:
        """Move the deadline to this many seconds from now."""
        self._deadline = time.monotonic() + timeout


async def retrying(
    attempt: Callable[[], Awaitable[T]],
    on: type[E] | tuple[type[E], ...],
    backoff: Backoff,
    *,
    report: Callable[[E], Awaitable[None]] | None = None,
) -> T:
    """Call `attempt` until it does not raise `on`. Raise the last error when the backoff ends.

    `report` gets only the first error, as each new wording would be an event of the run. An
    error's `retry_at` is waited for, unless it is past the backoff's deadline.
    """
    while True:
        try:
            return await attempt()
        except on as error:
            if report:
                await report(error)
                report = None
            retry_at = error.retry_at if isinstance(error, TemporaryError) else None
            if not await backoff.wait(retry_at.timestamp() - time.time() if retry_at else 0):
                raise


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


class Spares(Generic[T]):
    """Things that are slow to start, kept ready for a few minutes or until the event loop ends."""

    _all: ClassVar[list["Spares[Any]"]] = []

    def __init__(self, close: Callable[[T], object]) -> None:
        self._all.append(self)
        self._close = close
        self._kept: dict[asyncio.Task[None], T] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def keep(self, spare: T) -> None:
        # A task and not a timer, as `asyncio.run` cancels those that are left.
        expiry = asyncio.create_task(asyncio.sleep(_SPARE_SECONDS))
        expiry.add_done_callback(self._discard)
        self._kept[expiry] = spare

    def take(self) -> T | None:
        """Return the oldest, if there is any."""
        for expiry in self._kept:
            expiry.cancel()
            return self._kept.pop(expiry)
        return None

    @classmethod
    def close_all(cls) -> None:
        for spares in cls._all:
            while spares:
                spares._close(spares.take())

    def _discard(self, expiry: asyncio.Task[None]) -> None:
        if expiry in self._kept:
            self._close(self._kept.pop(expiry))
