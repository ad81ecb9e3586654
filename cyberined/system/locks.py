"""Locks that the kernel frees when their holder dies, so that no process id is ever stored."""

import asyncio
import fcntl
import os
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from cyberined.errors import CyberineError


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
    path.parent.mkdir(parents=True, exist_ok=True)
    fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return Lock(fd)


def is_held(path: Path) -> bool:
    """Whether someone holds it exclusively. Asking keeps a taker out for an instant."""
    if not path.exists():
        return False
    lock = try_lock(path, shared=True)
    if lock:
        lock.release()
    return lock is None


async def wait_for_lock(path: Path, seconds: float, *, shared: bool = False) -> Lock | None:
    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + seconds, 0.002
    while not (lock := try_lock(path, shared=shared)) and loop.time() < deadline:
        await asyncio.sleep(random.uniform(0.5, 1) * pause)
        pause = min(2 * pause, 0.05)
    return lock


@asynccontextmanager
async def holding(path: Path, seconds: float, *, what: str) -> AsyncIterator[Lock]:
    lock = await wait_for_lock(path, seconds)
    if lock is None:
        raise CyberineError(
            f"another cyberine process has kept {what} busy for {seconds:.0f} s",
            hint="See what is going on with `cyberine agents`, then try again.",
        )
    with lock:
        yield lock


@asynccontextmanager
async def one_of(folder: Path, size: int) -> AsyncIterator[Lock]:
    """Take one of `size` places. Each holder has a deadline, so the wait needs none of its own."""
    while True:
        for number in range(size):
            if lock := try_lock(folder / str(number)):
                with lock:
                    yield lock
                return
        await asyncio.sleep(random.uniform(0.02, 0.1))
