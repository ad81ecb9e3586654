"""A swarm that did not work out goes on as a contest, once, with what it has learnt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cyberined.git.changes import changes
from cyberined.judging.review import reviewed
from cyberined.model.contest import Contest
from cyberined.model.decision import Choice, Doubt, Ending, MergeState
from cyberined.model.ids import Oid
from cyberined.model.outcomes import Check, ChunkResult, Job, Planned
from cyberined.model.plan import Plan
from cyberined.modes.compete import compete
from cyberined.prompts import render
from cyberined.runs.steps import Steps
from cyberined.runs.surroundings import how_the_start_fares
from cyberined.text import harmless, some_of


@dataclass(frozen=True)
class Setback:
    because: str
    missing: Sequence[ChunkResult] = ()
    finished_work: Oid | None = None
    doubts: tuple[Doubt, ...] = ()
    failure: Check | None = None
    fixes: Sequence[Job] = ()
    merge: MergeState | None = None

    @classmethod
    def of_chunks(
        cls, missing: Sequence[ChunkResult], work: Oid, doubts: tuple[Doubt, ...]
    ) -> Self:
        # A skipped chunk is only the consequence of a failed one.
        first = min(missing, key=lambda chunk: chunk.status == "skipped")
        because = f"chunk {first.id} {'is empty' if first.ok else 'failed'} ({first.detail})"
        if others := [chunk.id for chunk in missing if chunk is not first]:
            because += f"; also missing: {some_of(others)}"
        return cls(because, missing, work, doubts)

    @classmethod
    def of_check(cls, failure: Check, fixes: Sequence[Job], culprit: str | None) -> Self:
        after = " and fixed" if fixes else ""
        because = f"with the lanes merged{after}, {failure.phrase()}: {failure.last_words}"
        because += f" (before any fix, {culprit})" if culprit else ""
        return cls(because, failure=failure, fixes=fixes)


async def escalate(steps: Steps, plan: Plan, setback: Setback) -> Choice | Ending:
    settings = steps.settings
    if not settings.swarm.escalate:
        start = await how_the_start_fares(steps, [setback.failure]) if setback.failure else ""
        next_step = f"The work is kept; `cyberine resume {steps.run.id}` tries again."
        return Ending("failed", f"{setback.because}.{start} {next_step}", merge=setback.merge)
    contest = Contest(
        start=setback.finished_work or steps.brief.start,
        fleet=settings.fleet or settings.swarm.fleet,
        escalated_because=setback.because,
        lessons=await _lessons(steps, plan, setback),
        unfinished_chunks=tuple(chunk.id for chunk in setback.missing),
        doubts=setback.doubts,
    )
    await steps.journal.set(f"escalating to compete: {setback.because}", mode="compete", merge=None)
    return await review_escalated(steps, await compete(steps, contest))


async def review_escalated(steps: Steps, outcome: Choice | Ending) -> Choice | Ending:
    """A contest that stands in for a swarm owes the swarm's review."""
    contest = steps.run.contest
    if isinstance(outcome, Ending) or not (contest and contest.escalated_because):
        return outcome
    plan = (await steps.journal.outcomes(Planned))[-1].plan
    unfinished = [chunk for chunk in plan.chunks if chunk.id in contest.unfinished_chunks]
    authors = {one.engine for one in steps.run.candidates if one.name == outcome.winner}
    return await reviewed(steps, outcome, plan, authors, unfinished=unfinished)


async def _lessons(steps: Steps, plan: Plan, setback: Setback) -> str:
    chunks = {chunk.id: chunk for chunk in plan.chunks}
    fixes = []
    for fix in setback.fixes:
        changed = await changes(steps.git, fix.start, fix.tip)
        fixes.append((fix, some_of([harmless(change.path) for change in changed], 20)))
    return render(
        "lessons",
        because=setback.because,
        plan=plan,
        unfinished=[(chunks[result.id], result) for result in setback.missing],
        failure=setback.failure,
        fixes=fixes,
    ).text
