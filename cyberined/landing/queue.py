"""The queue of a target. It is made of locks alone, so a driver that dies just leaves it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.landing.mover import finish_move
from cyberined.model.ids import RunId
from cyberined.model.names import escaped
from cyberined.model.run import UnreadableRunError
from cyberined.runs.journal import Journal
from cyberined.system.locks import Lock, holding, is_held

MOST_ROUNDS = 10
"""How often a turn starts over because someone moved the target during the check."""
_LONGEST_WAIT_SECONDS = 6 * 3600


class Queue:
    def __init__(self, repo: Repository, target: str) -> None:
        self._repo, self._target = repo, target

    @asynccontextmanager
    async def at_the_head(self, run: RunId | None = None) -> AsyncIterator[Lock]:
        """Wait for the turn. A run that gives its id may meanwhile be landed by another."""
        wait = partial(
            holding, seconds=_LONGEST_WAIT_SECONDS, what=f"the landing queue of {self._target}"
        )
        async with AsyncExitStack() as stack:
            if run:
                await stack.enter_async_context(wait(self._waiting_room / run))
                stack.callback((self._waiting_room / run).unlink, missing_ok=True)
            turn = await stack.enter_async_context(
                wait(self._repo.lock_path("landing", self._target))
            )
            await finish_move(self._repo, self._target)
            yield turn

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
