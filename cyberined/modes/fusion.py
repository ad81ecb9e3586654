"""Fusion: attempt, check, then one version from the best of each, which faces the same check."""

from collections.abc import Sequence

from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import entries_for, judgement_variant
from cyberined.model.selection import SYNTHESIS, Candidate, Contest, RunOutcome, Selection
from cyberined.modes.candidates import (
    attempt,
    await_decision,
    candidate_from,
    choose,
    enter,
    fail_contest,
    failed_checks,
)
from cyberined.runs.context import RunContext


async def fusion(ctx: RunContext, contest: Contest) -> Selection | RunOutcome:
    await ctx.update("running", lambda run: run.start_contest(contest))
    candidates = await attempt(ctx, contest)
    if ctx.settings.manual:
        return await_decision(ctx.run, "all competitors have finished")
    return await synthesize(ctx, contest, candidates)


async def synthesize(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    await ctx.enter("judging")
    candidates = [candidate for candidate in candidates if candidate.name != SYNTHESIS]
    sources = [candidate for candidate in candidates if candidate.commit]
    if not sources:
        return await fail_contest(ctx, contest, candidates)
    await failed_checks(ctx, sources)

    await cross_examine(ctx, contest, [source for source in sources if source.eligible])
    entries = await entries_for(ctx, contest, sources)
    prompt = ctx.prompt("synthesize", entries=entries)
    engines = await ctx.engines_for("synthesize", {source.engine for source in sources})
    given = judgement_variant(ctx, sources)
    job = await ctx.steps.job(
        SYNTHESIS, "synthesize", engines, contest.start, prompt, variant=given
    )
    synthesis = await enter(ctx, contest, candidate_from(SYNTHESIS, job))

    if synthesis.eligible and job.ok:
        return choose(contest, synthesis, "synthesizer", f"it draws on {len(sources)} candidates")
    if synthesis.eligible:
        explanation = "the synthesizer did not finish, so the watchdog took what it had written"
        return choose(contest, synthesis, "watchdog", explanation)
    if any(candidate.eligible for candidate in candidates):
        return await_decision(ctx.run, f"the synthesis is of no use ({synthesis.status})")
    return await fail_contest(ctx, contest, [*candidates, synthesis])
