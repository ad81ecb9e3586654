"""A target's merge queue. Runs that wait together land as one batch, whose top is checked.

The queue is made of locks alone, so a driver that dies just leaves it.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cyberined.git.commits import is_ancestor, tree_of
from cyberined.git.repository import Repository
from cyberined.judging.bisect import first_failing
from cyberined.landing.commits import HeldError, landed_as, landing_commit
from cyberined.landing.target import finish_move
from cyberined.model.names import Oid, RunId, escaped
from cyberined.model.run import Run, UnreadableRunError
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.system.locks import Lock, holding, is_held

MAX_ROUNDS = 10
"""How often a turn starts over because someone moved the target during the check."""
_MAX_WAIT_SECONDS = 6 * 3600


class MergeQueue:
    def __init__(self, repo: Repository, target: str) -> None:
        self._repo, self._target = repo, target

    @asynccontextmanager
    async def at_the_head(self, run: RunId | None = None) -> AsyncIterator[Lock]:
        """Wait for the turn. A run that gives its id may meanwhile be landed by another."""
        wait = partial(
            holding, seconds=_MAX_WAIT_SECONDS, what=f"the landing queue of {self._target}"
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


class BatchEntry(NamedTuple):
    journal: Journal
    commit: Oid


async def batch_on(
    steps: Steps, own: Oid, tip: Oid, waiting: Sequence[Journal]
) -> list[BatchEntry]:
    """The leader's merge, then those of the waiting runs that need nothing but a clean merge."""
    git, stack = steps.git, [BatchEntry(steps.journal, own)]
    if steps.run.forced or steps.run.lands_alone:
        return stack
    for journal in waiting:
        run, top = journal.run, stack[-1].commit
        if not (run.brief and run.result and _goes_with(run, steps)):
            continue
        if await landed_as(steps.repo, run, run.brief.target):
            continue
        if not await is_ancestor(git, run.brief.base, tip):
            continue
        merged = await steps.merge_trees(top, run.result)
        if not merged.conflicts and merged.tree != await tree_of(git, top):
            with suppress(HeldError):  # it will hear why in its own turn
                commit = await landing_commit(steps, journal, merged.tree, top, run.result)
                stack.append(BatchEntry(journal, commit))
    return stack


async def passing_part(steps: Steps, stack: Sequence[BatchEntry]) -> Sequence[BatchEntry]:
    """The layers below the one that breaks the check, or that it rewrites. Their top passed."""

    async def fails(height: int) -> bool:
        check = await steps.check("check-landing", stack[height - 1].commit)
        return check is not None and (not check.ok or check.rewritten is not None)

    if not await fails(len(stack)):
        return stack
    passing = await first_failing(len(stack), fails) - 1
    if passing:
        await stack[passing].journal.set("it breaks a stack of landings", lands_alone=True)
    return stack[:passing]


def _goes_with(run: Run, leader: Steps) -> bool:
    assert run.brief
    theirs, ours = run.brief.settings, leader.settings
    same_check = (theirs.check, theirs.setup) == (ours.check, ours.setup)
    return same_check and not (run.forced or run.lands_alone or run.cancel_requested)
