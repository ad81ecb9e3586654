"""Compete: attempt, check, cross-examine and judge; or stop at the first clean pass."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cyberined.judging.baseline import run_check
from cyberined.judging.check import with_check_at_start
from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import UnusableJudgementError, ask_judge
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.evidence import ranked
from cyberined.model.selection import Candidate, Contest, Selection, safest_first
from cyberined.model.states import Failed, NeedsChoice, Question, Stop
from cyberined.modes.candidates import (
    ModeOutcome,
    choose,
    failed_checks,
    nothing_changed,
    run_competitor,
    run_competitors,
)
from cyberined.modes.turns import repair_of
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.runs.pauses import wait_out
from cyberined.system.tasks import task_group


def leave_to_user(candidates: Sequence[Candidate]) -> Stop:
    """Stop a manual run after its attempts: for a choice, or for a question if none finished."""
    question = _first_question(candidates) if all(one.unfinished for one in candidates) else None
    return question or NeedsChoice(cause="manual")


def _first_question(candidates: Sequence[Candidate]) -> Question | None:
    asked = (Question(asker=one.name, text=one.question) for one in candidates if one.question)
    return next(asked, None)


async def _first_passing(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Start all competitors, and stop the others when one passes cleanly. Their work is kept."""
    if not any(candidate.passes_cleanly for candidate in ctx.work.candidates):
        async with task_group() as tasks:
            racing = [
                tasks.create_task(run_competitor(ctx, contest, name))
                for name in contest.competitors()
            ]
            for finished in asyncio.as_completed(racing):
                if (await finished).passes_cleanly:
                    break
            for task in racing:
                task.cancel()
        if len(racing) > 1:  # else this would only stop a review that has begun
            await ctx.steps.recover()
    return list(ctx.work.candidates)


async def _ladder(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Run one competitor at a time, in fleet order, each told why the earlier one failed.

    A competitor that is paused is passed over, and is waited for only if no other is viable.
    """
    while True:
        tried = await _one_by_one(ctx, contest)
        paused = [one.engine for one in tried if one.stopped == "paused"]
        if not paused or any(one.is_viable for one in tried):
            return tried
        await wait_out(partial(ctx.steps.pause_of, paused), ctx.journal)


async def _one_by_one(ctx: RunContext, contest: Contest) -> list[Candidate]:
    tried, earlier = [], contest.earlier_attempts
    for name in contest.competitors():
        last = await run_competitor(
            ctx, evolve(contest, earlier_attempts=earlier), name, waits=False
        )
        tried.append(last)
        is_done_unchecked = ctx.settings.check is None and last.eligible and not last.unfinished
        if last.passes_cleanly or is_done_unchecked:
            break
        if last.is_cut_off:
            continue
        check = await run_check(ctx, check_name(name), last.commit) if last.commit else None
        told = render("last_attempt", candidate=last, check=check)
        earlier = contest.earlier_attempts + told.text
    return tried


async def compete(ctx: RunContext, contest: Contest) -> ModeOutcome:
    await ctx.update("running", lambda run: run.start_contest(contest))
    if ctx.settings.manual:
        return leave_to_user(await run_competitors(ctx, contest))
    way = {"all": run_competitors, "first": _first_passing, "ladder": _ladder}[ctx.settings.race]
    candidates = await way(ctx, contest)
    clean = [one for one in candidates if one.passes_cleanly]
    if clean and way is not run_competitors:
        return choose(ctx, clean[0], "check", "it was the first to pass cleanly")
    return await judge(ctx, contest, candidates)


async def judge(ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]) -> ModeOutcome:
    await ctx.enter("judging")
    # What fails the check is never shown to the judge, and so cannot be named.
    passing = {one.name: one for one in candidates if one.eligible and not one.gave_up}
    eligible = list(passing.values())
    if not passing:
        return await without_a_contender(ctx, contest, candidates)
    if len(passing) == 1:
        return choose(ctx, eligible[0], "check", "it is the only eligible candidate")
    await cross_examine(ctx, contest, eligible)
    try:
        winner, analysis = await ask_judge(ctx, contest, eligible)
    except UnusableJudgementError as error:
        best_first = [passing[name] for name in ranked(list(passing), ctx.work.disputes)]
        return await _watchdog(ctx, best_first, str(error))
    explanation = f"the judge chose it from {len(eligible)} eligible candidates"
    return replace(choose(ctx, winner, "judge", explanation), analysis=analysis)


async def _watchdog(ctx: RunContext, eligible: Sequence[Candidate], error: str) -> Selection | Stop:
    """Choose without the judge: take the safest candidate that passes the check once more."""
    if ctx.settings.check is None:
        return NeedsChoice(cause="no-judgement", detail=f"{error}, and there is no check to go by")
    for candidate in safest_first(eligible):
        assert candidate.commit
        check = await run_check(
            ctx, f"recheck-{candidate.name}", candidate.commit, again="watchdog"
        )
        if check and check.ok:
            explanation = f"{error}, so the watchdog took the first to pass the check again"
            return choose(ctx, candidate, "watchdog", explanation)
    return NeedsChoice(
        cause="no-judgement", detail=f"{error}, and no candidate passed the check again"
    )


async def without_a_contender(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> ModeOutcome:
    """Decide how a contest goes on in which no candidate is good enough."""
    if turn := await repair_of(ctx, candidates):
        return turn
    if question := _first_question(candidates):
        return question
    if blocked := next((one for one in candidates if one.eligible), None):
        return choose(ctx, blocked, "check", "no candidate that passes has finished")
    if ctx.work.asked:
        return NeedsChoice(cause="no-candidate")
    untouched = not any(one.commit or one.unfinished or one.doubts for one in candidates)
    if untouched and not contest.escalated_because:
        return await nothing_changed(ctx, ctx.run.leader or candidates[0])
    failures = await failed_checks(ctx, candidates)
    checks = {name: evolve(check.summary, tail=check.tail(1)) for name, check in failures.items()}
    stop = Failed(cause="no-candidate", checks=checks)
    return await with_check_at_start(ctx, stop, list(failures.values()))
