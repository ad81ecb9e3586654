"""Compete: attempt, check, cross-examine and judge; or stop at the first clean pass."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import UnusableJudgementError, ask_judge
from cyberined.model.candidates import Candidate, Contest, rank_by_failures, safest_first
from cyberined.model.decision import RunOutcome, Selection
from cyberined.modes.candidates import attempt, choose, left_to_the_user, nothing_eligible, race
from cyberined.prompts import render
from cyberined.runs.steps import Steps
from cyberined.system.tasks import task_group


async def first_passing(steps: Steps, contest: Contest) -> list[Candidate]:
    """All start together, and the rest are stopped. What they had written is kept."""
    if not any(candidate.passes_cleanly for candidate in steps.run.candidates):
        async with task_group() as tasks:
            racing = [
                tasks.create_task(race(steps, contest, name)) for name in contest.competitors()
            ]
            for settled in asyncio.as_completed(racing):
                if (await settled).passes_cleanly:
                    break
            for task in racing:
                task.cancel()
        await steps.recover()
    return list(steps.run.candidates)


async def sequential(steps: Steps, contest: Contest) -> list[Candidate]:
    """One at a time, in fleet order, each told why the last one failed."""
    climbed, lessons = [], contest.lessons
    for name in contest.competitors():
        # The next engine is a better bet than waiting for this one's usage limit to end.
        last = await race(steps, contest.model_copy(update={"lessons": lessons}), name, patience=1)
        climbed.append(last)
        if last.passes_cleanly:
            break
        check = await steps.check(f"check-{name}", last.commit) if last.commit else None
        lessons = contest.lessons + render("last_attempt", candidate=last, check=check).text
    return climbed


async def compete(steps: Steps, contest: Contest) -> Selection | RunOutcome:
    await steps.journal.set("running", state="running", contest=contest)
    if steps.settings.manual:
        await attempt(steps, contest)
        return left_to_the_user(steps.run, "all competitors have settled")
    way = {"all": attempt, "first": first_passing, "ladder": sequential}[steps.settings.race]
    candidates = await way(steps, contest)
    clean = [one for one in candidates if one.passes_cleanly]
    if clean and way is not attempt:
        return choose(contest, clean[0], "check", "it was the first to pass cleanly")
    return await judge(steps, contest, candidates)


async def judge(
    steps: Steps, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    await steps.enter("judging")
    # The gate: what fails it is never shown to the judge, and so cannot be named.
    passing = {candidate.name: candidate for candidate in candidates if candidate.eligible}
    if not passing:
        return await nothing_eligible(steps, contest, candidates)
    if len(passing) == 1:
        return choose(
            contest, next(iter(passing.values())), "check", "it is the only eligible candidate"
        )
    matrix = await cross_examine(steps, contest, list(passing.values()))
    eligible = [passing[name] for name in rank_by_failures(matrix)]
    if len(eligible) == 1:
        return choose(contest, eligible[0], "check", "each rival fails tests that most pass")
    try:
        winner, analysis = await ask_judge(steps, contest, eligible)
    except UnusableJudgementError as trouble:
        return await _watchdog(steps, contest, eligible, str(trouble))
    explanation = f"the judge chose it from {len(eligible)} eligible candidates"
    return replace(choose(contest, winner, "judge", explanation), analysis=analysis)


async def _watchdog(
    steps: Steps, contest: Contest, eligible: Sequence[Candidate], trouble: str
) -> Selection | RunOutcome:
    if steps.settings.check is None:
        return left_to_the_user(steps.run, f"{trouble}, and there is no check to go by")
    for candidate in safest_first(eligible):
        assert candidate.commit
        check = await steps.check(f"recheck-{candidate.name}", candidate.commit, again="watchdog")
        if check and check.ok:
            explanation = f"{trouble}, so the watchdog took the first to pass the check again"
            return choose(contest, candidate, "watchdog", explanation)
    return left_to_the_user(steps.run, f"{trouble}, and no candidate passed the check again")
