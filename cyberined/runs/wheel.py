"""A run has one driver at a time: whoever holds its lock."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cyberined.git.repository import Repository
from cyberined.model.ids import RunId
from cyberined.system.locks import is_held, wait_for_lock


def is_driven(repo: Repository, run_id: RunId) -> bool:
    return is_held(repo.lock_path("runs", run_id))


@asynccontextmanager
async def wheel(repo: Repository, run_id: RunId, seconds: float = 0.5) -> AsyncIterator[bool]:
    """Become the run's driver, and say whether that worked."""
    lock = await wait_for_lock(repo.lock_path("runs", run_id), seconds)
    try:
        yield lock is not None
    finally:
        if lock:
            lock.release()
