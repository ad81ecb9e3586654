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
from cyberined.judging.baseline import run_check, why_failures_hold
from cyberined.judging.bisect import first_failing
from cyberined.landing.commits import HeldError, landed_as, landing_commit, unrecorded_landing
from cyberined.landing.target import finish_move
from cyberined.model.names import Oid, RunId, escaped
from cyberined.model.run import DecidedRun, UnreadableRunError
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.system.locks import Lock, holding, is_held

_MAX_WAIT_SECONDS = 6 * 3600


class MergeQueue:
    def __init__(self, repo: Repository, target: str) -> None:
        self._repo, self._target = repo, target

    @asynccontextmanager
    async def lock(self, run: RunId | None = None) -> AsyncIterator[Lock]:
        """Wait for the queue's lock. A run that gives its id may meanwhile be landed by another."""
        wait = partial(
            holding, seconds=_MAX_WAIT_SECONDS, what=f"the landing queue of {self._target}"
        )
        async with AsyncExitStack() as held:
            if run:
                await held.enter_async_context(wait(self._waiting_directory / run))
                held.callback((self._waiting_directory / run).unlink, missing_ok=True)
            lock = await held.enter_async_context(
                wait(self._repo.lock_path("landing", self._target))
            )
            await finish_move(self._repo, self._target)
            yield lock

    async def others_waiting(self, run: RunId) -> list[Journal]:
        """List the other runs in the queue, oldest first."""
        waiting = []
        for place in self._waiting_directory.iterdir():
            if place.name != run and is_held(place):
                with suppress(UnreadableRunError):
                    if journal := await Journal.open(self._repo, RunId(place.name)):
                        waiting.append(journal)
        return sorted(waiting, key=lambda journal: journal.run.created)

    @property
    def _waiting_directory(self) -> Path:
        return self._repo.lock_path("waiting") / escaped(self._target)


class BatchEntry(NamedTuple):
    journal: Journal
    commit: Oid


async def batch_on(
    ctx: RunContext, own: Oid, tip: Oid, waiting: Sequence[Journal]
) -> list[BatchEntry]:
    """Build on the run's own merge those of the waiting runs that merge cleanly."""
    git, batch = ctx.git, [BatchEntry(ctx.journal, own)]
    if ctx.decided.forced or ctx.decided.lands_alone:
        return batch
    for journal in waiting:
        run, top = journal.run, batch[-1].commit
        if not (isinstance(run, DecidedRun) and _goes_with(run, ctx)):
            continue
        if await landed_as(ctx.repo, run) or await unrecorded_landing(ctx.git, run, tip):
            continue
        if not await is_ancestor(git, run.config.base, tip):
            continue
        merged = await ctx.steps.merge_trees(top, run.result)
        if not merged.conflicts and merged.tree != await tree_of(git, top):
            with suppress(HeldError):  # its own driver will report why
                commit = await landing_commit(ctx, journal, merged.tree, top, run.result)
                batch.append(BatchEntry(journal, commit))
    return batch


async def passing_part(
    ctx: RunContext, batch: Sequence[BatchEntry], tip: Oid
) -> Sequence[BatchEntry]:
    """Return the entries before the first that fails the check, or that the check rewrites."""

    async def fails(height: int) -> bool:
        check = await run_check(ctx, "check-landing", batch[height - 1].commit, tip)
        if check is None:
            return False
        return bool(not check.ok or check.rewritten or await why_failures_hold(ctx, check, tip))

    if not await fails(len(batch)):
        return batch
    passing = await first_failing(len(batch), fails) - 1
    if passing:
        await batch[passing].journal.update(
            "it breaks a batch of landings", lambda run: run.as_decided().leave_batch()
        )
    return batch[:passing]


def _goes_with(run: DecidedRun, leader: RunContext) -> bool:
    theirs, ours = run.config.settings, leader.settings
    same_check = (theirs.check_inputs, theirs.known_failures) == (
        ours.check_inputs,
        ours.known_failures,
    )
    same_target = run.config.remote == leader.config.remote
    return (
        same_check and same_target and not (run.forced or run.lands_alone or run.cancel_requested)
    )
