"""Swarm: plan, lanes, work, merge, review."""

from collections.abc import Sequence
from itertools import count as count_from

from cyberined.git.changes import diff_text
from cyberined.judging.blame import blame
from cyberined.judging.examination import Examination, examine
from cyberined.judging.review import reviewed
from cyberined.landing.mediation import ConflictError, merge_mediated
from cyberined.model.decision import Choice, Doubt, Ending
from cyberined.model.ids import Oid
from cyberined.model.outcomes import ChunkResult, Job
from cyberined.model.plan import Plan
from cyberined.modes.escalation import Setback, escalate
from cyberined.modes.lanes import LaneWork
from cyberined.modes.unchanged import nothing_changed
from cyberined.planning.lanes import order
from cyberined.planning.planner import make_plan
from cyberined.prompts import render
from cyberined.runs.roles import engines_for
from cyberined.runs.steps import Steps
from cyberined.runs.surroundings import require_runnable_check
from cyberined.text import count, some_of


async def swarm(steps: Steps) -> Choice | Ending:
    await steps.enter("planning")
    planned = await make_plan(steps)
    plan = planned.plan

    await steps.enter("running")
    chunks = await LaneWork(steps, planned).carry_out()
    if all(chunk.status == "empty" and not (chunk.left_out or chunk.doubts) for chunk in chunks):
        return await nothing_changed(steps, _doubts(chunks))

    try:
        merged = await _merge_lanes(steps, chunks)
    except ConflictError as error:
        return await escalate(steps, plan, Setback(f"the lanes have {error}", merge="conflict"))
    nothing_usable = all(chunk.status != "done" for chunk in chunks)
    if missing := [chunk for chunk in chunks if not chunk.ok or nothing_usable]:
        done = [chunk for chunk in chunks if chunk not in missing]
        kept = (*_doubts(done), *(doubt for chunk in done for doubt in chunk.doubts))
        return await escalate(steps, plan, Setback.of_chunks(missing, merged, kept))

    left_out = await _left_out_edits(steps, chunks)
    authors = {chunk.engine for chunk in chunks if chunk.engine and chunk.commit}
    collected = [doubt for chunk in chunks for doubt in chunk.doubts]
    culprit = await _culprit(steps, planned.plan, chunks, merged)
    result, examination, fixes = await _check_and_fix(
        steps, plan, merged, authors, left_out, culprit, collected
    )
    if failure := examination.failure:
        return await escalate(steps, plan, Setback.of_check(failure, fixes, culprit))

    nested = [Doubt.of_left_out(fix.name, fix.left_out, fix.ref) for fix in fixes if fix.left_out]
    choice = Choice(
        result,
        decided_by="check",
        explanation=f"{count(len(chunks), 'chunk')} in {count(len(planned.lanes), 'lane')}",
        doubts=(*_doubts(chunks), *nested, *examination.doubts),
    )
    authors |= {fix.engine for fix in fixes}
    return await reviewed(steps, choice, plan, authors, left_out=left_out)


async def _merge_lanes(steps: Steps, chunks: Sequence[ChunkResult]) -> Oid:
    merged = await merge_mediated(
        steps,
        "lanes",
        [steps.brief.start, *(chunk.commit for chunk in chunks if chunk.commit)],
        ours="the work of some lanes",
        theirs="the work of another lane",
        message=f"Merge the lanes of {steps.run.id}\n",
    )
    await steps.journal.set("the lanes are merged", work=merged)
    return merged


async def _culprit(
    steps: Steps, plan: Plan, chunks: Sequence[ChunkResult], merged: Oid
) -> str | None:
    check = await steps.check("check-lanes", merged)
    if check is None or check.ok:
        return None
    await require_runnable_check(steps, check)
    by_id = {chunk.id: chunk for chunk in chunks}
    return await blame(steps, [by_id[name] for name in order(plan).chunks])


async def _check_and_fix(
    steps: Steps,
    plan: Plan,
    commit: Oid,
    authors: set[str],
    left_out: dict[str, str],
    culprit: str | None,
    collected: list[Doubt],
) -> tuple[Oid, Examination, list[Job]]:
    fixes: list[Job] = []
    for number in count_from(1):
        name = f"fix-{len(fixes)}" if fixes else "lanes"
        examination = await examine(steps, name, commit, doubts=collected)
        if not examination.failure or number > steps.settings.swarm.merge_retries:
            break
        prompt = render(
            "fix",
            task=steps.request.task,
            check=steps.settings.check,
            plan=plan,
            failure=examination.failure,
            culprit=culprit,
            tried=[fix.answer[-1500:] for fix in fixes if fix.ok and fix.commit],
            left_out=left_out,
        )
        engines = await engines_for("fix", steps, authors)
        message = f"Make the merged lanes of {steps.run.id} pass the check\n"
        fixes.append(
            await steps.job(f"fix-{number}", "fix", engines, commit, prompt, message=message)
        )
        if fixes[-1].ok and fixes[-1].commit:  # half a fix is kept, but not built on
            commit, collected = fixes[-1].commit, [*collected, *fixes[-1].doubts]
            await steps.journal.set("the fix is taken", work=commit)
    return examination.commit, examination, fixes


async def _left_out_edits(steps: Steps, chunks: Sequence[ChunkResult]) -> dict[str, str]:
    """By chunk, a diff of what it changed in files that were not its own."""
    diffs = {}
    jobs = {job.ref: job for job in await steps.journal.outcomes(Job)}
    for chunk in (chunk for chunk in chunks if chunk.left_out_ref):
        job = jobs[chunk.left_out_ref]
        diffs[chunk.id] = await diff_text(steps.git, chunk.commit or job.start, job.tip)
    return {chunk: diff for chunk, diff in diffs.items() if diff}


def _doubts(chunks: Sequence[ChunkResult]) -> tuple[Doubt, ...]:
    empty = [chunk.id for chunk in chunks if chunk.status == "empty"]
    doubts = [
        Doubt.of_left_out(f"chunk {chunk.id}", chunk.left_out, chunk.left_out_ref)
        for chunk in chunks
        if chunk.left_out
    ]
    if empty:
        detail = f"{count(len(empty), 'empty chunk')}: {some_of(empty)}"
        doubts.insert(0, Doubt(kind="empty-chunk", detail=detail))
    return tuple(doubts)
