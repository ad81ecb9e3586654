"""The queue of a target. It is made of locks alone, so a driver that dies just leaves it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.model.ids import RunId
from cyberined.model.names import escaped
from cyberined.model.run import UnreadableRunError
from cyberined.runs.journal import Journal
from cyberined.system.locks import Lock, holding, is_held

_LONGEST_WAIT_SECONDS = 6 * 3600


class Queue:
    def __init__(self, repo: Repository, target: str) -> None:
        self._repo, self._target = repo, target

    @asynccontextmanager
    async def at_the_head(self, run: RunId | None = None) -> AsyncIterator[Lock]:
        """Wait for the turn. A run that gives its id may meanwhile be landed by another."""
        what = f"the landing queue of {self._target}"
        head = holding(
            self._repo.lock_path("landing", self._target), _LONGEST_WAIT_SECONDS, what=what
        )
        if run is None:
            async with head as lock:
                yield lock
            return
        async with holding(self._waiting_room / run, _LONGEST_WAIT_SECONDS, what=what):
            try:
                async with head as lock:
                    yield lock
            finally:
                (self._waiting_room / run).unlink(missing_ok=True)

    async def others_waiting(self, run: RunId) -> list[Journal]:
        """Oldest first."""
        waiting = []
        for place in self._waiting_room.iterdir():
            if place.name != run and is_held(place):
                with suppress(UnreadableRunError):
                    if journal := await Journal.open(self._repo, RunId(place.name)):
                        waiting.append(journal)
        return sorted(waiting, key=lambda journal: journal.run.created)

    @property
    def _waiting_room(self) -> Path:
        return self._repo.lock_path("waiting") / escaped(self._target)
