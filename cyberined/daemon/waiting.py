"""Waiting for a run that someone else drives, but never for a driver who is not there."""

import asyncio
import time

from cyberined.daemon.presence import is_served
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.operations.lookup import NotClaimedError, find_run
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven

_DAEMON_STARTS_SECONDS = 10.0
_POLL_SECONDS = 0.05


class _Patience:
    def __init__(self) -> None:
        self._last_sign = time.monotonic()

    def is_over(self, *, sign_of_life: bool) -> bool:
        if sign_of_life:
            self._last_sign = time.monotonic()
        return time.monotonic() - self._last_sign > _DAEMON_STARTS_SECONDS


async def find_claimed(repo: Repository, prefix: str) -> Journal:
    patience = _Patience()
    while True:
        try:
            return await find_run(repo, prefix)
        except NotClaimedError:
            if patience.is_over(sign_of_life=is_served(repo)):
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def until_at_rest(journal: Journal) -> None:
    repo, patience = journal.repo, _Patience()
    while (run := await journal.refresh()).active:
        if patience.is_over(sign_of_life=is_driven(repo, run.id) or is_served(repo)):
            raise CyberineError(
                f"run {run.id} is {run.state}, but nothing is driving it",
                hint=f"Run `cyberine resume {run.id}`, or start `cyberined`.",
            )
        await asyncio.sleep(_POLL_SECONDS)
