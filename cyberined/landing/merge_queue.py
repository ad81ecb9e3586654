"""A target's merge queue. Runs that wait together land as one batch, whose top is checked.

The queue is made of locks alone, so a driver that dies just leaves it.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from cyberined.git.branch_update import recover_branch_update
from cyberined.git.commits import is_ancestor
from cyberined.git.repository import Repository
from cyberined.judging.bisect import first_failing
from cyberined.landing.commits import (
    HeldError,
    landed_as,
    landing_on,
    merge_if_clean,
    unrecorded_landing,
)
from cyberined.landing.delivery import Prepared, RunCommit, evidence_on
from cyberined.landing.prerequisites import landed_prerequisites
from cyberined.model.gate import objection_to_result
from cyberined.model.names import Oid, RunId, escaped
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.run_json import UnreadableRunError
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
            await recover_branch_update(self._repo, self._target)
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


async def batch_on(
    ctx: RunContext, own: Oid, tip: Oid, waiting: Sequence[Journal]
) -> list[RunCommit]:
    """Build on the run's own merge those of the waiting runs that merge cleanly."""
    git, batch = ctx.git, [RunCommit(ctx.journal, own)]
    landed = await landed_prerequisites(ctx, [journal.run for journal in waiting])
    for journal in waiting if _may_be_batched(ctx.run) else ():
        run, top = journal.run, batch[-1].commit
        if not (_may_be_batched(run) and _share_a_check(run, ctx.run)):
            continue
        if await landed_as(ctx.repo, run) or await unrecorded_landing(ctx.git, run, tip):
            continue
        if not landed.union(one.journal.run.id for one in batch).issuperset(run.lands_after):
            continue
        replays = not await is_ancestor(git, run.config.base, top if run.is_stacked else tip)
        if replays and not run.is_stacked:
            continue
        merge = partial(merge_if_clean, ctx)
        with suppress(HeldError):  # its own driver will report why
            if commit := await landing_on(ctx, journal, top, merge, replays=replays):
                batch.append(RunCommit(journal, commit))
    return batch


async def passing_part(ctx: RunContext, batch: Sequence[RunCommit], tip: Oid) -> Prepared | None:
    """Return the entries before the first that the gate refuses, or that the check rewrites."""

    async def checked(height: int) -> Prepared:
        top, runs = batch[height - 1].commit, [entry.journal.run for entry in batch[:height]]
        _, evidence = await evidence_on(ctx, "check-landing", top, tip, batch=runs)
        return Prepared(batch[:height], evidence)

    async def fails(height: int) -> bool:
        part = await checked(height)
        return bool(part.objection() or (part.evidence.check and part.evidence.check.rewritten))

    passing = len(batch)
    if await fails(passing):
        passing = await first_failing(passing, fails) - 1
    if 0 < passing < len(batch):
        await batch[passing].journal.update("it breaks a batch of landings", Run.leave_batches)
    return await checked(passing) if passing else None


def _may_be_batched(run: Run) -> bool:
    if run.result is None or run.result.is_forced or objection_to_result(run):
        return False
    return not (run.delivery.lands_alone or run.cancel_requested or run.proposes)


def _share_a_check(one: Run, other: Run) -> bool:
    """Say whether one check on one branch can stand for both runs."""

    def check_of(config: RunConfig) -> tuple[object, ...]:
        return config.remote, config.settings.check_inputs, config.settings.known_failures

    return check_of(one.config) == check_of(other.config)
