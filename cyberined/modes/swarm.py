"""Swarm: plan, work in lanes, merge and review. One that fails goes on as a contest, once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count as count_from
from typing import Self

from cyberined.git.diff import changes, diff_text
from cyberined.judging.bisect import find_breaking_chunks
from cyberined.judging.check import (
    CheckVerdict,
    describe_check_at_start,
    require_runnable_check,
    verify,
)
from cyberined.judging.judge import reviewed
from cyberined.landing.conflicts import ConflictError, merge_mediated
from cyberined.model.names import Oid
from cyberined.model.plan import Plan
from cyberined.model.run import AdmittedRun
from cyberined.model.selection import Contest, HoldReason, MergeState, RunOutcome, Selection
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult
from cyberined.modes.candidates import nothing_changed
from cyberined.modes.chunks import ChunkRunner
from cyberined.modes.compete import compete
from cyberined.planning.planner import make_plan
from cyberined.planning.schedule import order
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, count, escape_controls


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
    ctx: RunContext, plan: Plan, swarm_failure: SwarmFailure
) -> Selection | RunOutcome:
    settings = ctx.settings
    if not settings.swarm.escalate:
        start = (
            await describe_check_at_start(ctx, [swarm_failure.failure])
            if swarm_failure.failure
            else ""
        )
        next_step = f"The work is kept; `cyberine resume {ctx.run.id}` tries again."
        return RunOutcome(
            "failed", f"{swarm_failure.because}.{start} {next_step}", merge=swarm_failure.merge
        )
    contest = Contest(
        start=swarm_failure.finished_work or ctx.config.start,
        fleet=settings.fleet or settings.swarm.fleet,
        escalated_because=swarm_failure.because,
        lessons=await _lessons(ctx, plan, swarm_failure),
        unfinished_chunks=tuple(chunk.id for chunk in swarm_failure.missing),
        doubts=swarm_failure.doubts,
    )
    await ctx.update(f"escalating to compete: {swarm_failure.because}", AdmittedRun.escalate)
    return await review_escalated(ctx, await compete(ctx, contest))


async def review_escalated(
    ctx: RunContext, outcome: Selection | RunOutcome
) -> Selection | RunOutcome:
    """Review the winner of a contest that replaces a swarm, as the swarm's result would be."""
    contest = ctx.run.contest
    if isinstance(outcome, RunOutcome) or not (contest and contest.escalated_because):
        return outcome
    plan = (await ctx.journal.results(PlanResult))[-1].plan
    unfinished = [chunk for chunk in plan.chunks if chunk.id in contest.unfinished_chunks]
    authors = {one.engine for one in ctx.run.candidates if one.name == outcome.winner}
    return await reviewed(ctx, outcome, plan, authors, unfinished=unfinished)


async def _lessons(ctx: RunContext, plan: Plan, swarm_failure: SwarmFailure) -> str:
    chunks = {chunk.id: chunk for chunk in plan.chunks}
    fixes = []
    for fix in swarm_failure.fixes:
        changed = await changes(ctx.git, fix.start, fix.tip)
        fixes.append(
            (fix, abbreviate_list([escape_controls(change.path) for change in changed], 20))
        )
    return render(
        "lessons",
        because=swarm_failure.because,
        plan=plan,
        unfinished=[(chunks[result.id], result) for result in swarm_failure.missing],
        failure=swarm_failure.failure,
        fixes=fixes,
    ).text


async def swarm(ctx: RunContext) -> Selection | RunOutcome:
    await ctx.enter("planning")
    planned = await make_plan(ctx)
    plan = planned.plan

    await ctx.enter("working")
    chunks = await ChunkRunner(ctx, planned).run_all()
    if all(chunk.status == "empty" and not (chunk.left_out or chunk.doubts) for chunk in chunks):
        return await nothing_changed(ctx, _doubts(chunks))

    try:
        merged = await _merge_lanes(ctx, chunks)
    except ConflictError as error:
        return await escalate(ctx, plan, SwarmFailure(f"the lanes have {error}", merge="conflict"))
    nothing_usable = all(chunk.status != "done" for chunk in chunks)
    if missing := [chunk for chunk in chunks if not chunk.ok or nothing_usable]:
        done = [chunk for chunk in chunks if chunk not in missing]
        kept = (*_doubts(done), *(doubt for chunk in done for doubt in chunk.doubts))
        return await escalate(ctx, plan, SwarmFailure.of_chunks(missing, merged, kept))

    left_out = await _left_out_edits(ctx, chunks)
    authors = {chunk.engine for chunk in chunks if chunk.engine and chunk.commit}
    collected = [doubt for chunk in chunks for doubt in chunk.doubts]
    culprit = await _culprit(ctx, planned.plan, chunks, merged)
    result, verdict, fixes = await _check_and_fix(
        ctx, plan, merged, authors, left_out, culprit, collected
    )
    if failure := verdict.failure:
        return await escalate(ctx, plan, SwarmFailure.of_check(failure, fixes, culprit))

    nested = [
        HoldReason.of_left_out(fix.name, fix.left_out, fix.ref) for fix in fixes if fix.left_out
    ]
    choice = Selection(
        result,
        decided_by="check",
        explanation=f"{count(len(chunks), 'chunk')} in {count(len(planned.lanes), 'lane')}",
        doubts=(*_doubts(chunks), *nested, *verdict.doubts),
    )
    authors |= {fix.engine for fix in fixes}
    return await reviewed(ctx, choice, plan, authors, left_out=left_out)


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


async def _culprit(
    ctx: RunContext, plan: Plan, chunks: Sequence[ChunkResult], merged: Oid
) -> str | None:
    check = await ctx.steps.check("check-lanes", merged)
    if check is None or check.ok:
        return None
    await require_runnable_check(ctx, check)
    by_id = {chunk.id: chunk for chunk in chunks}
    return await find_breaking_chunks(ctx, [by_id[name] for name in order(plan).chunks])


async def _check_and_fix(
    ctx: RunContext,
    plan: Plan,
    commit: Oid,
    authors: set[str],
    left_out: dict[str, str],
    culprit: str | None,
    collected: list[HoldReason],
) -> tuple[Oid, CheckVerdict, list[JobResult]]:
    fixes: list[JobResult] = []
    for number in count_from(1):
        name = f"fix-{len(fixes)}" if fixes else "lanes"
        verdict = await verify(ctx, name, commit, doubts=collected)
        if not verdict.failure or number > ctx.settings.swarm.merge_retries:
            break
        prompt = ctx.prompt(
            "fix",
            plan=plan,
            failure=verdict.failure,
            culprit=culprit,
            tried=[fix.answer[-1500:] for fix in fixes if fix.ok and fix.commit],
            left_out=left_out,
        )
        engines = await ctx.engines_for("fix", authors)
        message = f"Make the merged lanes of {ctx.run.id} pass the check\n"
        fixes.append(
            await ctx.steps.job(f"fix-{number}", "fix", engines, commit, prompt, message=message)
        )
        if fixes[-1].ok and fixes[-1].commit:  # half a fix is kept, but not built on
            commit, collected = fixes[-1].commit, [*collected, *fixes[-1].doubts]
            await ctx.update("the fix is taken", partial(AdmittedRun.set_work, commit=commit))
    return verdict.commit, verdict, fixes


async def _left_out_edits(ctx: RunContext, chunks: Sequence[ChunkResult]) -> dict[str, str]:
    """Make for each chunk a diff of what it changed in files that were not its own."""
    diffs = {}
    jobs = {job.ref: job for job in await ctx.journal.results(JobResult)}
    for chunk in (chunk for chunk in chunks if chunk.left_out_ref):
        job = jobs[chunk.left_out_ref]
        diffs[chunk.id] = await diff_text(ctx.git, chunk.commit or job.start, job.tip)
    return {chunk: diff for chunk, diff in diffs.items() if diff}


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
