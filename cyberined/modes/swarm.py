"""Swarm: plan, work in lanes, merge and check. One that fails goes on as a contest, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cyberined.git.diff import changes
from cyberined.judging.baseline import run_check
from cyberined.judging.bisect import find_breaking_chunks
from cyberined.judging.check import (
    describe_check_at_start,
    is_environment_failure,
)
from cyberined.judging.review import left_out_edits
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.model.names import Oid
from cyberined.model.plan import Plan
from cyberined.model.run import AdmittedRun, Turn
from cyberined.model.selection import (
    MERGED,
    Candidate,
    Contest,
    HoldReason,
    MergeState,
    RunOutcome,
    Selection,
)
from cyberined.model.steps import CheckResult, ChunkResult, JobResult
from cyberined.modes.candidates import ask_user, check_candidate, choose, nothing_changed
from cyberined.modes.chunks import ChunkRunner
from cyberined.modes.compete import compete
from cyberined.planning.planner import make_plan
from cyberined.planning.schedule import order
from cyberined.prompts import render
from cyberined.runs.context import RunContext, turn_for
from cyberined.text import abbreviate_list, count, escape_controls

_MAX_SUMMARY_CHARACTERS = 6000


@dataclass(frozen=True)
class SwarmFailure:
    because: str
    missing: Sequence[ChunkResult] = ()
    finished_work: Oid | None = None
    doubts: tuple[HoldReason, ...] = ()
    failure: CheckResult | None = None
    fixes: Sequence[JobResult] = ()
    merge: MergeState | None = None

    @classmethod
    def of_chunks(
        cls, missing: Sequence[ChunkResult], work: Oid, doubts: tuple[HoldReason, ...]
    ) -> Self:
        # A skipped chunk is only the consequence of a failed one.
        first = min(missing, key=lambda chunk: chunk.status == "skipped")
        because = f"chunk {first.id} {'is empty' if first.ok else 'failed'} ({first.detail})"
        if others := [chunk.id for chunk in missing if chunk is not first]:
            because += f"; also missing: {abbreviate_list(others)}"
        return cls(because, missing, work, doubts)

    @classmethod
    def of_check(
        cls, failure: CheckResult, fixes: Sequence[JobResult], culprit: str | None
    ) -> Self:
        after = " and fixed" if fixes else ""
        because = f"with the lanes merged{after}, {failure.phrase()}: {failure.output_tail}"
        because += f" (before any fix, {culprit})" if culprit else ""
        return cls(because, failure=failure, fixes=fixes)


async def escalate(
    ctx: RunContext, plan: Plan, failed: SwarmFailure
) -> Selection | RunOutcome | Turn:
    settings = ctx.settings
    if not settings.swarm.escalate:
        start = await describe_check_at_start(ctx, [failed.failure]) if failed.failure else ""
        next_step = f"The work is kept; `cyberine resume {ctx.run.id}` tries again."
        return RunOutcome("failed", f"{failed.because}.{start} {next_step}", merge=failed.merge)
    contest = Contest(
        start=failed.finished_work or ctx.config.start,
        fleet=settings.fleet or settings.swarm.fleet,
        escalated_because=failed.because,
        lessons=await _lessons(ctx, plan, failed),
        unfinished_chunks=tuple(chunk.id for chunk in failed.missing),
        doubts=failed.doubts,
    )
    await ctx.update(f"escalating to compete: {failed.because}", AdmittedRun.escalate)
    return await compete(ctx, contest)


async def _lessons(ctx: RunContext, plan: Plan, failed: SwarmFailure) -> str:
    chunks = {chunk.id: chunk for chunk in plan.chunks}
    fixes = []
    for fix in failed.fixes:
        changed = await changes(ctx.git, fix.start, fix.tip)
        fixes.append(
            (fix, abbreviate_list([escape_controls(change.path) for change in changed], 20))
        )
    return render(
        "lessons",
        because=failed.because,
        plan=plan,
        unfinished=[(chunks[result.id], result) for result in failed.missing],
        failure=failed.failure,
        fixes=fixes,
    ).text


async def swarm(ctx: RunContext) -> Selection | RunOutcome | Turn:
    if ctx.run.merged:
        return await _check_lanes(ctx, ctx.run.merged)
    await ctx.enter("planning")
    planned = await make_plan(ctx)
    plan = planned.plan
    await ctx.enter("working")
    chunks = await ChunkRunner(ctx, planned).run_all()
    if asker := next((chunk for chunk in chunks if chunk.question), None):
        return ask_user(ctx.run, f"chunk {asker.id}", str(asker.question))
    summary = "\n\n".join(f"{chunk.id}: {chunk.summary}" for chunk in chunks if chunk.summary)
    work = Candidate(
        name=MERGED, engine=MERGED, summary=summary[-_MAX_SUMMARY_CHARACTERS:], turns=0
    )
    if all(chunk.status == "empty" and not (chunk.left_out or chunk.doubts) for chunk in chunks):
        outcome = await nothing_changed(ctx, _doubts(chunks))
        if isinstance(outcome, Selection):
            await ctx.update("no chunk changed anything", lambda run: run.set_candidate(work))
        return outcome
    try:
        merged = await _merge_lanes(ctx, chunks)
    except ConflictError as error:
        return await escalate(ctx, plan, SwarmFailure(f"the lanes have {error}", merge="conflict"))
    nothing_usable = all(chunk.status != "done" for chunk in chunks)
    missing = [chunk for chunk in chunks if not chunk.ok or nothing_usable]
    done = [chunk for chunk in chunks if chunk not in missing]
    doubts = (*_doubts(done), *(doubt for chunk in done for doubt in chunk.doubts))
    if missing:
        return await escalate(ctx, plan, SwarmFailure.of_chunks(missing, merged, doubts))
    return await _check_lanes(ctx, work.model_copy(update={"commit": merged, "doubts": doubts}))


async def _merge_lanes(ctx: RunContext, chunks: Sequence[ChunkResult]) -> Oid:
    merged = await merge_mediated(
        ctx,
        "lanes",
        [ctx.config.start, *(chunk.commit for chunk in chunks if chunk.commit)],
        ours="the work of some lanes",
        theirs="the work of another lane",
        message=f"Merge the lanes of {ctx.run.id}\n",
    )
    await ctx.update("the lanes are merged", lambda run: run.set_work(merged))
    return merged


async def _check_lanes(ctx: RunContext, work: Candidate) -> Selection | RunOutcome | Turn:
    """Select the merged lanes if they pass. Else have them fixed, and failing that escalate."""
    work = await check_candidate(ctx, work, is_alone=not work.turns)
    planned = await ctx.journal.plan()
    assert planned
    if work.question:
        return ask_user(ctx.run, "the fixer", work.question)
    if not work.commit:
        return await nothing_changed(ctx)
    failure = await run_check(ctx, "check-lanes", work.commit)
    if failure is None or failure.ok:
        size = f"{count(len(planned.plan.chunks), 'chunk')} in {count(len(planned.lanes), 'lane')}"
        return choose(ctx, work, "check", size)
    if await is_environment_failure(ctx, failure, ctx.config.start):
        start = await describe_check_at_start(ctx, [failure])
        why = f"with the lanes merged, {failure.phrase()}: {failure.output_tail}.{start}"
        return RunOutcome("failed", f"{why} Fix that, then run `cyberine resume {ctx.run.id}`.")
    by_id = await ctx.journal.chunks()
    culprit = await find_breaking_chunks(ctx, [by_id[name] for name in order(planned.plan).chunks])
    if ctx.run.lane_fixes < ctx.settings.swarm.merge_retries and not work.gave_up:
        left_out = await left_out_edits(ctx)
        return turn_for(
            MERGED,
            "lanes",
            failure=failure,
            culprit=culprit,
            left_out=left_out,
            failing_at_start=ctx.run.failing_at_start,
        )
    fixes = [job for job in await ctx.journal.results(JobResult) if job.role == "fix"]
    return await escalate(ctx, planned.plan, SwarmFailure.of_check(failure, fixes, culprit))


def _doubts(chunks: Sequence[ChunkResult]) -> tuple[HoldReason, ...]:
    empty = [chunk.id for chunk in chunks if chunk.status == "empty"]
    doubts = [
        HoldReason.of_left_out(f"chunk {chunk.id}", chunk.left_out, chunk.left_out_ref)
        for chunk in chunks
        if chunk.left_out
    ]
    if empty:
        detail = f"{count(len(empty), 'empty chunk')}: {abbreviate_list(empty)}"
        doubts.insert(0, HoldReason(kind="empty-chunk", detail=detail))
    return tuple(doubts)
