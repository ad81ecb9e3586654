"""A target's merge queue. Runs that wait together land as one batch, whose top is checked.

The queue is made of locks alone, so a driver that dies just leaves it.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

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
from cyberined.model.steps import JobResult
from cyberined.runs.context import RunContext
from cyberined.runs.journal import Journal
from cyberined.system.locks import Lock, holding, is_held, waiting
from cyberined.system.tasks import Backoff
from cyberined.text import abbreviate_list

_MAX_WAIT_SECONDS = 6 * 3600
_Listed = Literal["waiting", "in-progress"]
"""A run is `waiting` in the queue, or is an item `in-progress` that may join the queue later."""


class MergeQueue:
    def __init__(self, repo: Repository, target: str) -> None:
        self._repo, self._target = repo, target

    @asynccontextmanager
    async def lock(self, run: RunId | None = None) -> AsyncIterator[Lock]:
        """Wait for the queue's lock. A run that gives its id may meanwhile be landed by another."""
        async with AsyncExitStack() as held:
            if run:
                await held.enter_async_context(self.listed_as("waiting", run))
            lock = await held.enter_async_context(
                self._holding(self._repo.lock_path("landing", self._target))
            )
            await recover_branch_update(self._repo, self._target)
            yield lock

    @asynccontextmanager
    async def listed_as(self, how: _Listed, run: RunId) -> AsyncIterator[None]:
        async with self._holding(place := self._directory(how) / run):
            try:
                yield
            finally:
                place.unlink(missing_ok=True)

    async def wait_for_others(self, run: RunId, seconds: float) -> None:
        """Give the runs whose authors have finished a limited time to join the queue.

        This ends at once if the queue has a run that may not wait.
        """
        others = await self.others("in-progress", run)
        queued, retry = list[Journal](), Backoff(seconds, 0.02, 0.2)
        async with waiting() as report:
            while others := [one for one in others if await self._is_about_to_join(one)]:
                queued = await self.others("waiting", run, queued)
                may_all_wait = all(may_wait_for_a_batch(one.run) for one in queued)
                if not (may_all_wait and await retry.wait()):
                    return
                names = abbreviate_list([one.run.id for one in others])
                await report(f"{names}, to land together after one check")

    async def others(
        self, how: _Listed, run: RunId, opened: Sequence[Journal] = ()
    ) -> list[Journal]:
        """List the other runs that are in the queue, or in progress, oldest first.

        A journal that is `opened` already is only refreshed, which reads no run that is unchanged.
        """
        known, listed = {journal.run.id: journal for journal in opened}, []
        for place in self._directory(how).glob("*"):
            if (other := RunId(place.name)) != run and is_held(place):
                with suppress(UnreadableRunError):
                    if journal := known.get(other) or await Journal.open(self._repo, other):
                        await journal.refresh()
                        listed.append(journal)
        return sorted(listed, key=lambda journal: journal.run.created)

    async def _is_about_to_join(self, journal: Journal) -> bool:
        try:
            run = await journal.refresh()
        except UnreadableRunError:
            return False
        began = run.item and run.item.began
        if not (began and run.active) or run.work.turn or run.pause or run.proposes:
            return False
        has_written = any(job.started > began for job in await journal.results(JobResult))
        return has_written and not (self._directory("waiting") / run.id).exists()

    def _directory(self, how: _Listed) -> Path:
        return self._repo.lock_path(how) / escaped(self._target)

    def _holding(self, path: Path) -> AbstractAsyncContextManager[Lock]:
        return holding(path, _MAX_WAIT_SECONDS, what=f"the landing queue of {self._target}")


async def batch_on(
    ctx: RunContext, own: Oid, tip: Oid, queued: Sequence[Journal]
) -> list[RunCommit]:
    """Stack on the run's own landing commit those of the queued runs that merge cleanly."""
    git, batch = ctx.git, [RunCommit(ctx.journal, own)]
    landed = await landed_prerequisites(ctx, [journal.run for journal in queued])
    for journal in queued if _may_be_batched(ctx.run) else ():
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
    """Return the longest start of the batch that the gate accepts and the check leaves as it is."""

    async def checked(height: int) -> Prepared:
        top, runs = batch[height - 1].commit, [entry.journal.run for entry in batch[:height]]
        await ctx.steps.adopt_check("check-landing", top, batch[height - 1].journal)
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


def may_wait_for_a_batch(run: Run) -> bool:
    """Say whether the run is a backlog's item that the user has not just told to land."""
    return run.item is not None and not run.delivery.request


def _may_be_batched(run: Run) -> bool:
    if run.result is None or run.result.is_forced or objection_to_result(run):
        return False
    return not (run.delivery.lands_alone or run.cancel_requested or run.proposes)


def _share_a_check(one: Run, other: Run) -> bool:
    """Say whether one check on one branch can stand for both runs."""

    def check_of(config: RunConfig) -> tuple[object, ...]:
        return config.remote, config.settings.check_inputs, config.settings.known_failures

    return check_of(one.config) == check_of(other.config)
