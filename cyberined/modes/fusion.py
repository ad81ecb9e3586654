"""Fusion: attempt, check, then one version from the best of each, which faces the same check."""

from collections.abc import Sequence

from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import entries_for, what_is_judged
from cyberined.model.candidates import SYNTHESIS, Candidate, Contest
from cyberined.model.decision import RunOutcome, Selection
from cyberined.modes.candidates import (
    attempt,
    candidate_from,
    choose,
    enter,
    left_to_the_user,
    nothing_eligible,
    require_a_fair_gate,
)
from cyberined.prompts import render
from cyberined.runs.steps import Steps, engines_for


async def fusion(steps: Steps, contest: Contest) -> Selection | RunOutcome:
    await steps.journal.set("running", state="running", contest=contest)
    candidates = await attempt(steps, contest)
    if steps.settings.manual:
        return left_to_the_user(steps.run, "all competitors have settled")
    return await synthesize(steps, contest, candidates)


async def synthesize(
    steps: Steps, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    await steps.enter("judging")
    candidates = [candidate for candidate in candidates if candidate.name != SYNTHESIS]
    sources = [candidate for candidate in candidates if candidate.commit]
    if not sources:
        return await nothing_eligible(steps, contest, candidates)
    await require_a_fair_gate(steps, sources)

    await cross_examine(steps, contest, [source for source in sources if source.eligible])
    entries = await entries_for(steps, contest, sources)
    prompt = render(
        "synthesize", task=steps.request.task, check=steps.settings.check, entries=entries
    )
    engines = await engines_for("synthesize", steps, {source.engine for source in sources})
    given = what_is_judged(steps, sources)
    job = await steps.job(SYNTHESIS, "synthesize", engines, contest.start, prompt, given=given)
    synthesis = await enter(steps, contest, candidate_from(SYNTHESIS, job))

    if synthesis.eligible and job.ok:
        return choose(contest, synthesis, "synthesizer", f"it draws on {len(sources)} candidates")
    if synthesis.eligible:
        explanation = "the synthesizer did not finish, so the watchdog took what it had written"
        return choose(contest, synthesis, "watchdog", explanation)
    if any(candidate.eligible for candidate in candidates):
        return left_to_the_user(steps.run, f"the synthesis is of no use ({synthesis.standing})")
    return await nothing_eligible(steps, contest, [*candidates, synthesis])
