"""Swarm: plan, work in lanes, merge and check. A swarm that fails goes on as a contest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cyberined.git.diff import changes
from cyberined.judging.baseline import run_check
from cyberined.judging.bisect import find_breaking_chunks
from cyberined.judging.check import is_environment_failure, with_check_at_start
from cyberined.judging.review import left_out_edits
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.model.agent_answers import MAX_SUMMARY_CHARACTERS
from cyberined.model.base import evolve
from cyberined.model.doubts import Doubt
from cyberined.model.names import Oid
from cyberined.model.plan import Plan
from cyberined.model.selection import MERGED, Candidate, Contest, Selection
from cyberined.model.states import Failed, Question
from cyberined.model.steps import CheckResult, ChunkResult, JobResult
from cyberined.modes.candidates import ModeOutcome, check_candidate, choose, nothing_changed
from cyberined.modes.chunks import ChunkRunner
from cyberined.modes.compete import compete
from cyberined.planning.planner import make_plan
from cyberined.planning.schedule import order
from cyberined.prompts import render
from cyberined.runs.context import RunContext, turn_for
from cyberined.text import abbreviate_list, both_ends, count, escape_controls


@dataclass(frozen=True)
class SwarmFailure:
    because: str
    missing: Sequence[ChunkResult] = ()
    finished_work: Oid | None = None
    doubts: tuple[Doubt, ...] = ()
    failure: CheckResult | None = None
    fixes: Sequence[JobResult] = ()
    is_conflict: bool = False

    @classmethod
    def of_chunks(
        cls, missing: Sequence[ChunkResult], work: Oid, doubts: tuple[Doubt, ...]
    ) -> Self:
        # A skipped chunk is only the consequence of a failed one.
        first = min(missing, key=lambda chunk: chunk.status == "skipped")
        because = f"chunk {first.id} {'is empty' if first.ok else 'failed'}: {first.detail}"
        if others := [chunk.id for chunk in missing if chunk is not first]:
            because += f"; also missing: {abbreviate_list(others)}"
        return cls(because, missing, work, doubts)

    @classmethod
    def of_check(
        cls, failure: CheckResult, fixes: Sequence[JobResult], culprit: str | None
    ) -> Self:
        after = " and fixed" if fixes else ""
        because = f"with the lanes merged{after}, {failure.summary}"
        because += f"; before any fix, {culprit}" if culprit else ""
        return cls(because, failure=failure, fixes=fixes)


async def escalate(ctx: RunContext, plan: Plan, failed: SwarmFailure) -> ModeOutcome:
    """Go on from a failed swarm with a contest, unless the settings say to stop."""
    settings = ctx.settings
    if not settings.swarm.escalate:
        stop = Failed(
            cause="swarm-conflict" if failed.is_conflict else "swarm", detail=failed.because
        )
        return await with_check_at_start(ctx, stop, [failed.failure] if failed.failure else [])
    contest = Contest(
        start=failed.finished_work or ctx.config.start,
        fleet=settings.fleet or settings.swarm.fleet,
        escalated_because=failed.because,
        earlier_attempts=await _describe_failure(ctx, plan, failed),
        unfinished_chunks=tuple(chunk.id for chunk in failed.missing),
        doubts=failed.doubts,
    )
    await ctx.update(
        f"escalating to compete: {failed.because}", lambda run: evolve(run, mode="compete")
    )
    return await compete(ctx, contest)


async def _describe_failure(ctx: RunContext, plan: Plan, failed: SwarmFailure) -> str:
    chunks = {chunk.id: chunk for chunk in plan.chunks}
    fixes = []
    for fix in failed.fixes:
        changed = await changes(ctx.git, fix.start, fix.tip)
        fixes.append(
            (fix, abbreviate_list([escape_controls(change.path) for change in changed], 20))
        )
    return render(
        "failed_swarm",
        because=failed.because,
        plan=plan,
        unfinished=[(chunks[result.id], result) for result in failed.missing],
        failure=failed.failure,
        fixes=fixes,
    ).text


async def swarm(ctx: RunContext) -> ModeOutcome:
    if ctx.work.merged:
        return await _check_lanes(ctx, ctx.work.merged)
    await ctx.enter("planning")
    planned = await make_plan(ctx)
    plan = planned.plan
    await ctx.enter("working")
    chunks = await ChunkRunner(ctx, planned).run_all()
    if asker := next((chunk for chunk in chunks if chunk.question), None):
        return Question(asker=f"chunk {asker.id}", text=str(asker.question))
    summary = "\n\n".join(f"{chunk.id}: {chunk.summary}" for chunk in chunks if chunk.summary)
    summary = both_ends(summary, MAX_SUMMARY_CHARACTERS)
    work = Candidate(
        name=MERGED, engine=MERGED, summary=summary, turns=0, told=await _told_all(ctx)
    )
    if all(chunk.status == "empty" and not (chunk.left_out or chunk.doubts) for chunk in chunks):
        outcome = await nothing_changed(ctx, work, _doubts(ctx, chunks))
        if isinstance(outcome, Selection):
            await ctx.update_work("no chunk changed anything", lambda old: old.with_candidate(work))
        return outcome
    try:
        merged = await _merge_lanes(ctx, chunks)
    except ConflictError as error:
        return await escalate(ctx, plan, SwarmFailure(f"the lanes have {error}", is_conflict=True))
    nothing_usable = all(chunk.status != "done" for chunk in chunks)
    missing = [chunk for chunk in chunks if not chunk.ok or nothing_usable]
    done = [chunk for chunk in chunks if chunk not in missing]
    mediations = [job for job in await ctx.journal.results(JobResult) if job.role == "mediate"]
    of_jobs = [doubt for chunk in done for doubt in chunk.doubts]
    of_jobs += (doubt for job in mediations for doubt in job.doubts)
    doubts = (*_doubts(ctx, done), *dict.fromkeys(of_jobs))
    if missing:
        return await escalate(ctx, plan, SwarmFailure.of_chunks(missing, merged, doubts))
    return await _check_lanes(ctx, evolve(work, commit=merged, doubts=doubts))


async def _told_all(ctx: RunContext) -> tuple[str, ...]:
    """List the instructions that the planner and all chunks have had. The fixer gets the rest."""
    jobs = await ctx.journal.results(JobResult)
    latest = {job.name: job for job in jobs if job.ok and (job.chunk or job.role == "plan")}
    ids = (one.id for one in ctx.run.instructions)
    return tuple(one for one in ids if all(one in job.told for job in latest.values()))


async def _merge_lanes(ctx: RunContext, chunks: Sequence[ChunkResult]) -> Oid:
    merged = await merge_mediated(
        ctx,
        "lanes",
        [ctx.config.start, *(chunk.commit for chunk in chunks if chunk.commit)],
        ours="the work of some lanes",
        message=f"Merge the lanes of {ctx.run.id}\n",
    )
    await ctx.update_work("the lanes are merged", lambda work: evolve(work, furthest=merged))
    return merged


async def _check_lanes(ctx: RunContext, work: Candidate) -> ModeOutcome:
    """Select the merged lanes if they pass the check. Otherwise have them fixed, or escalate."""
    work = await check_candidate(ctx, work, is_alone=not work.turns)
    planned = await ctx.journal.plan()
    assert planned
    if work.question:
        return Question(asker="the fixer", text=work.question)
    if not work.commit:
        return await nothing_changed(ctx, work)
    failure = await run_check(ctx, "check-lanes", work.commit)
    if failure is None or failure.ok:
        size = f"{count(len(planned.plan.chunks), 'chunk')} in {count(len(planned.lanes), 'lane')}"
        return choose(ctx, work, "check", size)
    if await is_environment_failure(ctx, failure, ctx.config.start):
        stop = Failed(cause="swarm", detail=f"with the lanes merged, {failure.summary}")
        return await with_check_at_start(ctx, stop, [failure])
    by_id = await ctx.journal.chunks()
    culprit = await find_breaking_chunks(ctx, [by_id[name] for name in order(planned.plan).chunks])
    if ctx.run.allowance.has_lane_fix(ctx.settings) and not work.gave_up:
        left_out = await left_out_edits(ctx)
        return turn_for(
            MERGED,
            "lanes",
            failure=failure,
            culprit=culprit,
            left_out=left_out,
            failing_at_start=ctx.work.failing_at_start,
        )
    fixes = [job for job in await ctx.journal.results(JobResult) if job.role == "fix"]
    return await escalate(ctx, planned.plan, SwarmFailure.of_check(failure, fixes, culprit))


def _doubts(ctx: RunContext, chunks: Sequence[ChunkResult]) -> tuple[Doubt, ...]:
    empty = [chunk.id for chunk in chunks if chunk.status == "empty"]
    doubts = [
        Doubt.of_left_out(f"chunk {chunk.id}", chunk.left_out, chunk.left_out_ref)
        for chunk in chunks
        if chunk.left_out
    ]
    # A planner makes a chunk because there is work in it. A part of a sweep may well need none.
    if empty and not ctx.config.split_by:
        detail = f"{count(len(empty), 'empty chunk')}: {abbreviate_list(empty)}"
        doubts.insert(0, Doubt(kind="empty-chunk", detail=detail))
    return tuple(doubts)
