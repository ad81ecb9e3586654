"""Compete: attempt, check, cross-verify and judge; or stop at the first clean pass."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import UnusableJudgementError, ask_judge
from cyberined.model.selection import (
    Candidate,
    Contest,
    RunOutcome,
    Selection,
    rank_by_failures,
    safest_first,
)
from cyberined.modes.candidates import attempt, await_decision, choose, fail_contest, race
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.system.tasks import task_group


async def first_passing(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Start all together, and stop the rest at the first clean pass. Their work is kept."""
    if not any(candidate.passes_cleanly for candidate in ctx.run.candidates):
        async with task_group() as tasks:
            racing = [tasks.create_task(race(ctx, contest, name)) for name in contest.competitors()]
            for finished in asyncio.as_completed(racing):
                if (await finished).passes_cleanly:
                    break
            for task in racing:
                task.cancel()
        await ctx.steps.recover()
    return list(ctx.run.candidates)


async def sequential(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Run one at a time, in fleet order, each told why the last one failed."""
    tried, lessons = [], contest.lessons
    for name in contest.competitors():
        # The next engine is a better bet than waiting for this one's usage limit to end.
        last = await race(ctx, contest.model_copy(update={"lessons": lessons}), name, max_wait=1)
        tried.append(last)
        if last.passes_cleanly:
            break
        check = await ctx.steps.check(f"check-{name}", last.commit) if last.commit else None
        lessons = contest.lessons + render("last_attempt", candidate=last, check=check).text
    return tried


async def compete(ctx: RunContext, contest: Contest) -> Selection | RunOutcome:
    await ctx.update("running", lambda run: run.start_contest(contest))
    if ctx.settings.manual:
        await attempt(ctx, contest)
        return await_decision(ctx.run, "all competitors have finished")
    way = {"all": attempt, "first": first_passing, "ladder": sequential}[ctx.settings.race]
    candidates = await way(ctx, contest)
    clean = [one for one in candidates if one.passes_cleanly]
    if clean and way is not attempt:
        return choose(contest, clean[0], "check", "it was the first to pass cleanly")
    return await judge(ctx, contest, candidates)


async def judge(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    await ctx.enter("judging")
    # What fails the check is never shown to the judge, and so cannot be named.
    passing = {candidate.name: candidate for candidate in candidates if candidate.eligible}
    if not passing:
        return await fail_contest(ctx, contest, candidates)
    if len(passing) == 1:
        return choose(
            contest, next(iter(passing.values())), "check", "it is the only eligible candidate"
        )
    matrix = await cross_examine(ctx, contest, list(passing.values()))
    eligible = [passing[name] for name in rank_by_failures(matrix)]
    if len(eligible) == 1:
        return choose(contest, eligible[0], "check", "each rival fails tests that most pass")
    try:
        winner, analysis = await ask_judge(ctx, contest, eligible)
    except UnusableJudgementError as error:
        return await _watchdog(ctx, contest, eligible, str(error))
    explanation = f"the judge chose it from {len(eligible)} eligible candidates"
    return replace(choose(contest, winner, "judge", explanation), analysis=analysis)


async def _watchdog(
    ctx: RunContext, contest: Contest, eligible: Sequence[Candidate], error: str
) -> Selection | RunOutcome:
    if ctx.settings.check is None:
        return await_decision(ctx.run, f"{error}, and there is no check to go by")
    for candidate in safest_first(eligible):
        assert candidate.commit
        check = await ctx.steps.check(
            f"recheck-{candidate.name}", candidate.commit, again="watchdog"
        )
        if check and check.ok:
            explanation = f"{error}, so the watchdog took the first to pass the check again"
            return choose(contest, candidate, "watchdog", explanation)
    return await_decision(ctx.run, f"{error}, and no candidate passed the check again")
