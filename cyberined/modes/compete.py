"""Compete: attempt, check, cross-examine, judge."""

from collections.abc import Sequence
from dataclasses import replace

from cyberined.judging.cross_examination import cross_examine
from cyberined.judging.judge import UnusableJudgementError, ask_judge
from cyberined.model.contest import Candidate, Contest, safest_first
from cyberined.model.decision import Choice, Ending
from cyberined.model.evidence import best_attested
from cyberined.modes.candidates import attempt, choose, left_to_a_person, nothing_eligible
from cyberined.modes.thrift import first_past_the_post, ladder
from cyberined.runs.steps import Steps


async def compete(steps: Steps, contest: Contest) -> Choice | Ending:
    await steps.journal.set("running", state="running", contest=contest)
    if steps.settings.manual:
        await attempt(steps, contest)
        return left_to_a_person(steps.run, "all competitors have settled")
    way = {"all": attempt, "first": first_past_the_post, "ladder": ladder}[steps.settings.race]
    candidates = await way(steps, contest)
    clean = [one for one in candidates if one.passes_cleanly]
    if clean and way is not attempt:
        return choose(contest, clean[0], "check", "it was the first to pass cleanly")
    return await judge(steps, contest, candidates)


async def judge(steps: Steps, contest: Contest, candidates: Sequence[Candidate]) -> Choice | Ending:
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
    eligible = [passing[name] for name in best_attested(matrix)]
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
) -> Choice | Ending:
    if steps.settings.check is None:
        return left_to_a_person(steps.run, f"{trouble}, and there is no check to go by")
    for candidate in safest_first(eligible):
        assert candidate.commit
        check = await steps.check(f"recheck-{candidate.name}", candidate.commit, again="watchdog")
        if check and check.ok:
            explanation = f"{trouble}, so the watchdog took the first to pass the check again"
            return choose(contest, candidate, "watchdog", explanation)
    return left_to_a_person(steps.run, f"{trouble}, and no candidate passed the check again")
