"""Fusion: attempt, check, then one version from the best of each, which faces the same check."""

from collections.abc import Sequence

from cyberined.judging.cross_test import cross_examine
from cyberined.judging.judge import entries_for, judgement_variant, lettered_disputes
from cyberined.model.selection import SYNTHESIS, Candidate, Contest
from cyberined.model.states import NeedsChoice
from cyberined.modes.candidates import (
    ModeOutcome,
    candidate_from,
    check_candidate,
    choose,
    failed_checks,
    run_competitors,
)
from cyberined.modes.compete import leave_to_user, without_a_contender
from cyberined.modes.turns import repair_of
from cyberined.runs.context import RunContext


async def fusion(ctx: RunContext, contest: Contest) -> ModeOutcome:
    await ctx.update("running", lambda run: run.start_contest(contest))
    candidates = await run_competitors(ctx, contest)
    if ctx.settings.manual:
        return leave_to_user(candidates)
    return await synthesize(ctx, contest, candidates)


async def synthesize(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> ModeOutcome:
    await ctx.enter("judging")
    candidates = [candidate for candidate in candidates if candidate.name != SYNTHESIS]
    sources = [candidate for candidate in candidates if candidate.commit]
    if all(source.gave_up for source in sources):
        return await without_a_contender(ctx, contest, candidates)
    synthesis = await _synthesis_of(ctx, contest, sources)
    if synthesis.eligible and not synthesis.unfinished:
        return choose(ctx, synthesis, "synthesizer", f"it draws on {len(sources)} candidates")
    if synthesis.eligible and not synthesis.gave_up:
        explanation = "the synthesizer did not finish, so the watchdog took what it had written"
        return choose(ctx, synthesis, "watchdog", explanation)
    if not any(one.eligible and not one.gave_up for one in candidates):
        return await without_a_contender(ctx, contest, [synthesis, *candidates])
    if synthesis.commit and (turn := await repair_of(ctx, [synthesis])):
        return turn
    return NeedsChoice(cause="no-synthesis", detail=synthesis.status)


async def _synthesis_of(ctx: RunContext, contest: Contest, sources: list[Candidate]) -> Candidate:
    known = ctx.work.find(SYNTHESIS)
    if known and known.amended:
        return await check_candidate(ctx, known)
    await failed_checks(ctx, sources)
    await cross_examine(ctx, contest, [source for source in sources if source.eligible])
    entries = await entries_for(ctx, contest, sources)
    prompt = ctx.prompt("synthesize", entries=entries, disputes=lettered_disputes(ctx, entries))
    engines = await ctx.engines_for("synthesize", {source.engine for source in sources})
    variant = judgement_variant(ctx, sources)
    job = await ctx.steps.job(
        SYNTHESIS, "synthesize", engines, contest.start, prompt, variant=variant
    )
    return await check_candidate(ctx, candidate_from(ctx, SYNTHESIS, job), is_alone=True)
