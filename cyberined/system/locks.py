"""Locks that the kernel frees when their holder dies.

A lock's file names its last holder, for messages only: nothing is freed or ended by that name.
"""

import asyncio
import fcntl
import math
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from cyberined.errors import CyberineError
from cyberined.model.names import WaitPhase
from cyberined.system.sharing import make_directory, share
from cyberined.system.tasks import Backoff
from cyberined.text import abbreviate_list

if TYPE_CHECKING:  # pydantic would double the start-up of the process that moves a branch
    from cyberined.model.pause import Pause

_HOLDER_BYTES = 128  # of fixed length, as truncating a file costs a flush on ext4
_REPORT_SECONDS = 1.0
_POLL_SECONDS_PER_PLACE = 0.01
_MAX_POLL_SECONDS = 0.5
_SILENT_WAITER_SECONDS = 3.0
_TICKET = re.compile(r"\d+-\d+-(\d+)")

Cause: TypeAlias = "str | Pause"
"""What is being waited for."""


class Waiter(Protocol):
    """The run on whose behalf locks are taken."""

    @property
    def name(self) -> str: ...

    async def report(self, wait: object, cause: "Cause | None", phase: WaitPhase | None) -> None:
        """Report the cause of a wait, or its end with None. `wait` tells concurrent waits apart."""


_waiter: ContextVar[Waiter | None] = ContextVar("waiter", default=None)


@dataclass(frozen=True)
class Holder:
    pid: int | None
    run: str | None

    def is_suspended(self) -> bool:
        if self.pid in (None, os.getpid()):
            return False
        import psutil  # slow to import, and most locks are free

        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def continue_command(self) -> str:
        return f"kill -CONT {self.pid}"

    @property
    def suspension(self) -> str:
        return f"suspended; `fg` in its terminal or `{self.continue_command}` continues it"

    def __str__(self) -> str:
        name = f"run {self.run}" if self.run else f"process {self.pid or 'unknown'}"
        return f"{name} ({self.suspension})" if self.is_suspended() else name


@dataclass(frozen=True)
class Lock:
    """A held lock. A child that inherits `fd` keeps it held."""

    fd: int

    def release(self) -> None:
        os.close(self.fd)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def try_lock(path: Path, *, shared: bool = False) -> Lock | None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        make_directory(path.parent)
        fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        share(path)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return Lock(fd)


def is_held(path: Path) -> bool:
    """Say whether the lock is held exclusively. Asking blocks other takers for an instant."""
    if not path.exists():
        return False
    lock = try_lock(path, shared=True)
    if lock:
        lock.release()
    return lock is None


def holder_of(path: Path) -> Holder | None:
    """Return the lock's holder, or None if it is free."""
    if not is_held(path):
        return None
    with suppress(OSError, ValueError):
        pid, *run = path.read_text().split()
        return Holder(int(pid), run[0] if run else None)
    return Holder(None, None)


def _write_holder(path: Path) -> None:
    """Write the holder into the lock's file. That is for messages, so a full disk is no error."""
    waiter = _waiter.get()
    line = f"{os.getpid()} {waiter.name if waiter else ''}".ljust(_HOLDER_BYTES)
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        file.write(line.encode(errors="replace"))


@contextmanager
def on_behalf_of(waiter: Waiter | None) -> Iterator[None]:
    """Take locks in the waiter's name within this context, and report long waits to it."""
    token = _waiter.set(waiter)
    try:
        yield
    finally:
        _waiter.reset(token)


@asynccontextmanager
async def waiting(
    phase: WaitPhase | None = None,
) -> AsyncIterator[Callable[["Cause | None"], Awaitable[None]]]:
    """Yield a function that reports what is being waited for, until the context ends."""
    waiter, reported = _waiter.get(), None

    async def report(cause: "Cause | None") -> None:
        nonlocal reported
        if waiter and cause != reported:
            reported = cause
            with on_behalf_of(None):  # the report takes locks too
                await waiter.report(report, cause, phase)

    try:
        yield report
    finally:
        await report(None)


async def wait_for_lock(path: Path, seconds: float, *, shared: bool = False) -> Lock | None:
    retry = Backoff(seconds, 0.002, 0.05)
    while not (lock := try_lock(path, shared=shared)) and await retry.wait():
        pass
    if lock and not shared:
        _write_holder(path)
    return lock


@asynccontextmanager
async def holding(path: Path, seconds: float, *, what: str) -> AsyncIterator[Lock]:
    with ExitStack() as held:
        async with waiting() as report:
            # Counted in rounds, so that time for which this process is suspended does not count.
            for _ in range(math.ceil(seconds / _REPORT_SECONDS)):
                if lock := await wait_for_lock(path, _REPORT_SECONDS):
                    held.enter_context(lock)
                    break
                await report(_held_by_others(what, [path]))
            else:
                raise CyberineError(
                    f"{holder_of(path) or 'another process'} has kept {what} busy "
                    f"for {seconds:.0f} s",
                    hint="See what is going on with `cyberine agents`, then try again.",
                )
        yield lock


@asynccontextmanager
async def file_semaphore(directory: Path, size: int) -> AsyncIterator[Lock]:
    """Take one of `size` places, first come, first served.

    Each holder has a deadline, so the wait needs none of its own.
    """
    queue = directory / "waiting"
    with ExitStack() as held:
        if lock := _first_free(_places(directory, size, _reserved(queue, _tickets(queue), size))):
            held.enter_context(lock)
        else:
            async with waiting("waiting for a slot") as report:
                with _ticket(queue, size) as ticket:
                    lock = held.enter_context(await _wait_in_line(ticket, size, report))
        yield lock


async def _wait_in_line(
    ticket: Path, size: int, report: Callable[[str | None], Awaitable[None]]
) -> Lock:
    queue, reported_at = ticket.parent, time.monotonic()
    paths = list(_places(queue.parent, size))
    while True:
        with suppress(FileNotFoundError):  # the user may delete the state directory
            os.utime(ticket)
        ahead = [name for name in _tickets(queue) if name < ticket.name]
        if lock := _first_free(paths[_reserved(queue, ahead, size) :]):
            return lock
        await asyncio.sleep(min((2 + len(ahead)) * _POLL_SECONDS_PER_PLACE, _MAX_POLL_SECONDS))
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            await report(_held_by_others(f"a slot for {queue.parent.name}", paths))
            reported_at = time.monotonic()


@contextmanager
def _ticket(queue: Path, size: int) -> Iterator[Path]:
    """Join the queue, with a locked file whose name sorts by arrival and ends in the size."""
    ticket = queue / f"{time.monotonic_ns():020}-{os.getpid()}-{size}"
    draft = queue / f".{ticket.name}"  # as a ticket that is not locked is taken for a dead waiter's
    lock = try_lock(draft)
    assert lock
    with lock:
        draft.rename(ticket)
        try:
            yield ticket
        finally:
            ticket.unlink(missing_ok=True)


def _tickets(queue: Path) -> list[str]:
    try:
        return os.listdir(queue)  # noqa: PTH208 - each waiter does this many times a second
    except FileNotFoundError:
        return []


def _places(directory: Path, size: int, first: int = 0) -> Iterator[Path]:
    return (directory / str(number) for number in range(first, size))


def _reserved(queue: Path, ahead: Sequence[str], size: int) -> int:
    """Count the first places, which earlier waiters could take. Their own sizes may be smaller.

    A waiter that has stopped touching its ticket is passed over, and keeps its position.
    """
    reserved = 0
    for name in ahead:
        if (ticket := _TICKET.fullmatch(name)) and reserved < size:
            with suppress(FileNotFoundError):
                if not is_held(path := queue / name):
                    path.unlink()
                elif abs(time.time() - path.stat().st_mtime) < _SILENT_WAITER_SECONDS:
                    reserved = max(reserved, int(ticket[1]))
    return reserved


def _first_free(paths: Iterable[Path]) -> Lock | None:
    for path in paths:
        if lock := try_lock(path):
            _write_holder(path)
            return lock
    return None


def _held_by_others(what: str, paths: Sequence[Path]) -> str | None:
    """Describe who holds the locks. Return None if the waiter is only waiting for itself."""
    waiter = _waiter.get()
    holders = {holder for path in paths if waiter and (holder := holder_of(path))}
    holders.discard(Holder(os.getpid(), waiter.name if waiter else None))
    names = sorted(map(str, holders), key=lambda name: ("suspended" not in name, name))
    return f"{what}, held by {abbreviate_list(names)}" if names else None
