"""A run has one driver at a time: whoever holds its lock."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cyberined.git.repository import Repository
from cyberined.model.names import RunId
from cyberined.runs.journal import RunWaiter
from cyberined.system.locks import Holder, holder_of, is_held, on_behalf_of, wait_for_lock


def is_driven(repo: Repository, run_id: RunId) -> bool:
    return is_held(repo.lock_path("runs", run_id))


def driver_of(repo: Repository, run_id: RunId) -> Holder | None:
    return holder_of(repo.lock_path("runs", run_id))


@asynccontextmanager
async def run_lock(repo: Repository, run_id: RunId, seconds: float = 0.5) -> AsyncIterator[bool]:
    """Become the run's driver, and say whether that worked."""
    lock = await wait_for_lock(repo.lock_path("runs", run_id), seconds)
    if lock is None:
        yield False
        return
    with lock:
        waiter = RunWaiter(repo, run_id)
        await waiter.report(None, None)  # a driver that died may have been waiting
        with on_behalf_of(waiter):
            yield True
