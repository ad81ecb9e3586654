"""Putting a run's work on the target's tip when the user tries again."""

from contextlib import suppress

from cyberined.git.commits import is_ancestor
from cyberined.git.upstream import UnreachableError
from cyberined.landing.upstream import target_tip
from cyberined.model.names import Oid
from cyberined.model.steps import JobResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list

_REMOTE_ANSWERS_SECONDS = 10


class _ConflictError(Exception):
    def __init__(self, paths: tuple[str, ...]) -> None:
        super().__init__(abbreviate_list(paths))
        self.paths = paths


async def catch_up(ctx: RunContext) -> None:
    """Move all of the run's work, or none. What conflicts is left to the landing's mediator."""
    if not ctx.work.catches_up:
        return
    base, target, tip = ctx.config.base, ctx.config.target_name, None
    with suppress(UnreachableError):
        tip = await target_tip(ctx, _REMOTE_ANSWERS_SECONDS)
    event, new = f"it goes on from {base[:12]}", {}
    conflicts: tuple[str, ...] = ()
    if tip and tip != base and ctx.run.may_catch_up and await is_ancestor(ctx.git, base, tip):
        try:
            new = await _rebased(ctx, tip)
            event = f"it goes on from {target} at {tip[:12]}"
        except _ConflictError as error:
            event += f", as its work conflicts with {target} in {error}"
            conflicts = error.paths
    await ctx.update(event, lambda run: run.caught_up(new, conflicts))


async def _rebased(ctx: RunContext, tip: Oid) -> dict[Oid, Oid]:
    """Map each of the run's commits to the same work on the tip."""
    run, work, start = ctx.run, ctx.work, ctx.config.start
    new = {ctx.config.base: tip}

    async def rebase(commit: Oid, base: Oid, onto: Oid) -> Oid:
        rebased = await ctx.steps.rebase(commit, base, onto)
        if rebased.conflicts:
            raise _ConflictError(rebased.conflicts)
        return rebased.commit

    for commit, base in (
        (start, ctx.config.base),
        (work.contest and work.contest.start, start),
        *((piece.commit, run.start_of(piece)) for piece in work.pieces),
        (run.result and run.result.version, run.start_of(run.result_work) if run.result else start),
    ):
        if commit and commit not in new and base in new:
            new[commit] = await rebase(commit, base, new[base])
    # `Steps.job` later rebases the jobs that are not yet a piece of work. Trying that now finds
    # their conflicts before anything has moved.
    starts = {work.moved.get(old, old): to for old, to in new.items()}
    for job in {job.name: job for job in await ctx.journal.results(JobResult)}.values():
        if job.commit and (onto := starts.get(work.moved.get(job.start, job.start))):
            await rebase(job.commit, job.start, onto)
    return new
