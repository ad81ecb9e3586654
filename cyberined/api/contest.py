"""The user's part in a contest: further instructions, edits and the decision."""

import asyncio
from dataclasses import replace
from typing import Literal

from cyberined.api.control import going_on, require_ours, require_run_lock
from cyberined.errors import CyberineError, UsageError, suggest
from cyberined.lifecycle.finish import write_verdict
from cyberined.lifecycle.runner import AlreadyDecidedError, drive, settle, steps_of
from cyberined.model.candidates import SYNTHESIS, Candidate, Contest
from cyberined.model.engine import EngineSpec
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.steps import JobResult
from cyberined.modes.candidates import attempt_prompt, candidate_from, choose, enter
from cyberined.runs.journal import Journal
from cyberined.runs.lock import run_lock
from cyberined.runs.steps import Steps
from cyberined.workspace.collect import collect_kept_worktrees, mark_collected

_TURN_SECONDS = 120


async def pick(journal: Journal, name: str, *, force: bool = False) -> Run:
    """It may overtake a judge that is still at work."""
    require_ours(journal)
    while True:
        async with run_lock(journal.repo, journal.run.id) as taken:
            run = await journal.refresh()
            contest = _open_contest(run)
            if taken:
                await take_in_edits(await steps_of(journal))
            if taken or run.state == "judging":
                await _settle_on(journal, contest, name, force=force)
                if taken:
                    return await drive(journal)
                break
        await asyncio.sleep(0.1)
    async with require_run_lock(
        journal, float("inf")
    ):  # the driver lands it, unless it has just left
        return await drive(journal)


async def ask_for(journal: Journal, decider: Literal["judge", "synthesize"]) -> Run:
    _open_contest(journal.run)
    async with require_run_lock(journal, _TURN_SECONDS) as run:
        _open_contest(run)
        await take_in_edits(await steps_of(journal))
        fields = going_on(run) | {"state": "judging", "asked": (*run.asked, decider)}
        await journal.set(f"the user asks to {decider}", **fields)
        return await drive(journal)


async def tell(journal: Journal, name: str, instruction: str) -> Candidate:
    """Have one competitor's engine go on from its work so far."""
    Request(instruction)  # held to the limits of a task
    async with require_run_lock(journal) as run:
        contest, steps = _open_contest(run), await steps_of(journal)
        if run.state != "awaiting-decision":
            raise UsageError(f"run {run.id} is {run.state}", hint="`tell` is for a --manual run.")
        await steps.recover()
        await take_in_edits(steps)
        before = candidate_named(journal.run, name)
        await collect_kept_worktrees(
            journal.repo, run.id, journal.secrets, release=True, lane=before.name
        )
        prompt = attempt_prompt(steps, contest, instruction)
        job = await steps.job(
            before.name,
            "implement",
            [before.engine],
            before.commit or contest.start,
            prompt,
            given=[run.steps],
            lane=before.name,
            keep_worktree=True,
            has_rivals=len(contest.fleet) > 1,
        )
        after = candidate_from(before.name, job)
        used = job.usage + before.usage
        totals: dict[str, object] = {
            "seconds": round(before.seconds + after.seconds, 1),
            "tokens": used.tokens,
            "cost_usd": used.cost_usd,
            "degraded": after.degraded and before.degraded,
        }
        totals["doubts"] = before.doubts
        candidate = await _amend(steps, contest, after.model_copy(update=totals), job, before.ref)
        await write_verdict(journal, journal.run)
        return candidate


async def refresh_candidates(journal: Journal) -> None:
    """For showing them: unless someone is at work on the run, it takes the user's edits in."""
    if journal.run.state == "awaiting-decision" and journal.run.home == journal.repo.identity:
        async with run_lock(journal.repo, journal.run.id, 0) as taken:
            if taken and (await journal.refresh()).state == "awaiting-decision":
                await take_in_edits(await steps_of(journal))


async def take_in_edits(steps: Steps) -> None:
    """What the user has changed in a kept worktree becomes part of that candidate."""
    run = steps.run
    edited = await collect_kept_worktrees(steps.repo, run.id, steps.journal.secrets)
    for candidate in run.candidates:
        if run.contest and (job := edited.get(candidate.name)):
            await _amend(steps, run.contest, candidate, job, candidate.ref)
    await mark_collected(steps.repo, run.id, edited)


def candidate_named(run: Run, name: str) -> Candidate:
    by_name = {candidate.name.lower(): candidate for candidate in run.candidates}
    if found := by_name.get(str(EngineSpec.parse(name)).lower()):
        return found
    names = [candidate.name for candidate in run.candidates]
    hint = suggest(name, names, kind="candidates") if names else f"See `cyberine show {run.id}`."
    raise UsageError(f"run {run.id} has no candidate '{name}'", hint=hint)


async def _amend(
    steps: Steps, contest: Contest, candidate: Candidate, job: JobResult, earlier_ref: str | None
) -> Candidate:
    commit = None if job.tip == contest.start else job.tip
    update: dict[str, object] = {"commit": commit, "ref": job.ref or earlier_ref, "amended": True}
    # What was left out earlier is not in a later job's worktree, and a redacted file still is.
    new = candidate_from(candidate.name, job).doubts
    earlier = (old for old in candidate.doubts if not any(one.replaces(old) for one in new))
    update["doubts"] = (*earlier, *new)
    return await enter(steps, contest, candidate.model_copy(update=update))


async def _settle_on(journal: Journal, contest: Contest, name: str, *, force: bool) -> None:
    run, candidate = journal.run, candidate_named(journal.run, name)
    if candidate.commit is None:
        raise CyberineError(f"{candidate.name} changed nothing", hint="Pick another.")
    if not (candidate.eligible or force):
        raise CyberineError(
            f"{candidate.name} does not pass the check ({candidate.check})",
            hint=f"See `cyberine logs {run.id}`. Pick another, or insist with --force.",
        )
    forced = not candidate.eligible
    explanation = "the user picked it" + (", although it fails the check" if forced else "")
    await settle(journal, replace(choose(contest, candidate, "person", explanation), forced=forced))


def _open_contest(run: Run) -> Contest:
    if run.result:
        raise AlreadyDecidedError(run)
    entered = [one for one in run.candidates if one.name != SYNTHESIS]
    if run.contest and run.state != "running":
        # One that was stopped, say by its budget, is decided among those that came through.
        is_complete = len(entered) == len(run.contest.fleet)
        if is_complete or (entered and not run.active):
            return run.contest
    if run.active:
        raise CyberineError(
            f"the competitors of run {run.id} have not all settled",
            hint=f"Wait for them with `cyberine wait {run.id}`.",
        )
    raise UsageError(f"run {run.id} has no candidates", hint=f"See `cyberine show {run.id}`.")
