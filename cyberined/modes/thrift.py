"""Two cheaper ways to compete. Each stops at the first clean pass."""

import asyncio

from cyberined.model.contest import Candidate, Contest
from cyberined.modes.candidates import race
from cyberined.prompts import render
from cyberined.runs.steps import Steps
from cyberined.system.tasks import task_group


async def first_past_the_post(steps: Steps, contest: Contest) -> list[Candidate]:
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


async def ladder(steps: Steps, contest: Contest) -> list[Candidate]:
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
