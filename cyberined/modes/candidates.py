"""What the modes share: running and checking candidates, and the outcome when none passes."""

from collections.abc import Sequence

from cyberined.git.diff import size
from cyberined.judging.check import describe_check_at_start, require_runnable_check, verify
from cyberined.model.engine import sum_known
from cyberined.model.run import Run
from cyberined.model.selection import Candidate, Contest, Decider, HoldReason, RunOutcome, Selection
from cyberined.model.steps import CheckResult, JobResult, Prompt
from cyberined.runs.context import RunContext
from cyberined.system.tasks import all_of
from cyberined.text import last_lines, one_line
from cyberined.workspace.collect import collect_kept_worktrees, mark_collected


async def nothing_changed(
    ctx: RunContext, doubts: tuple[HoldReason, ...] = ()
) -> Selection | RunOutcome:
    start = ctx.config.start
    verdict = await verify(ctx, "at-start", start)
    if failure := verdict.failure:
        await require_runnable_check(ctx, failure)
        return RunOutcome(
            "failed",
            f"the agents changed nothing, and {failure.phrase()} as it does at the start commit: "
            f"{failure.output_tail}. See what they said with `cyberine logs {ctx.run.id}`.",
        )
    # There is still something to land if the request itself changed files.
    doubts = (*doubts, *verdict.doubts)
    return Selection(start, "check", "the agents changed nothing", doubts=doubts)


async def attempt(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Run every competitor, and check each as soon as it finishes."""
    limits = ctx.settings.limits
    # A usage limit that lasts for hours is only waited for if no rival has come through.
    for max_wait in (min(limits.timeout, limits.reset_timeout), limits.reset_timeout):
        candidates = await all_of(
            race(ctx, contest, name, max_wait) for name in contest.competitors()
        )
        if any(not candidate.unfinished for candidate in candidates):
            break
    return candidates


async def race(
    ctx: RunContext, contest: Contest, name: str, max_wait: float | None = None
) -> Candidate:
    if amended := [one for one in ctx.run.candidates if one.name == name and one.amended]:
        return await enter(ctx, contest, amended[0])
    await ctx.move_lane(name, contest.start)
    job = await ctx.steps.job(
        name,
        "implement",
        [contest.competitors()[name]],
        contest.start,
        attempt_prompt(ctx, contest),
        lane=name,
        keep_worktree=ctx.settings.manual,
        has_rivals=len(contest.fleet) > 1,
        max_wait=max_wait,
    )
    return await enter(ctx, contest, candidate_from(name, job))


def attempt_prompt(ctx: RunContext, contest: Contest, instruction: str | None = None) -> Prompt:
    return ctx.prompt("attempt", lessons=contest.lessons, instruction=instruction)


def candidate_from(name: str, job: JobResult) -> Candidate:
    left_out = (
        (HoldReason.of_left_out("this candidate", job.left_out, None),) if job.left_out else ()
    )
    return Candidate(
        name=name,
        engine=job.engine,
        commit=job.commit,
        ref=job.ref,
        degraded=bool(job.failure and job.failure.kind == "setup"),
        unfinished=one_line(job.failure.detail, 400) if job.failure else None,
        doubts=(*left_out, *job.doubts),
        seconds=round(job.seconds, 1),
        tokens=job.usage.tokens,
        cost_usd=job.usage.cost_usd,
    )


async def enter(ctx: RunContext, contest: Contest, candidate: Candidate) -> Candidate:
    """Check a candidate, and record it in the run."""
    found: dict[str, object] = {"check": None, "files": 0, "added": 0, "removed": 0}
    doubts = [doubt for doubt in candidate.doubts if doubt.is_about_the_job]
    if candidate.commit or any(doubt.files for doubt in doubts):
        work = candidate.commit or contest.start
        await ctx.move_lane(candidate.name, work)
        verdict = await verify(ctx, candidate.name, work, doubts=doubts)
        found["doubts"] = verdict.doubts
        if verdict.commit != contest.start:
            found |= {
                "commit": verdict.commit,
                "check": verdict.check and verdict.check.status,
                **(await size(ctx.git, contest.start, verdict.commit))._asdict(),
            }
    entered = candidate.model_copy(update=found)
    event = f"candidate {entered.name}: {entered.status}"
    await ctx.update(event, lambda run: run.set_candidate(entered))
    return entered


async def continue_candidate(
    ctx: RunContext, contest: Contest, before: Candidate, instruction: str
) -> None:
    """Have a competitor's engine go on from its work so far."""
    await collect_kept_worktrees(
        ctx.repo, ctx.run.id, ctx.journal.secrets, release=True, lane=before.name
    )
    job = await ctx.steps.job(
        before.name,
        "implement",
        [before.engine],
        before.commit or contest.start,
        attempt_prompt(ctx, contest, instruction),
        variant=[ctx.run.steps],
        lane=before.name,
        keep_worktree=True,
        has_rivals=len(contest.fleet) > 1,
    )
    await _amend(ctx, contest, _with_costs_of(before, job), job)


async def take_in_edits(ctx: RunContext) -> None:
    """Make what the user has changed in a kept worktree part of that candidate."""
    run = ctx.run
    edited = await collect_kept_worktrees(ctx.repo, run.id, ctx.journal.secrets)
    for candidate in run.candidates:
        if run.contest and (job := edited.get(candidate.name)):
            await _amend(ctx, run.contest, candidate, job)
    await mark_collected(ctx.repo, run.id, edited)


async def _amend(ctx: RunContext, contest: Contest, candidate: Candidate, job: JobResult) -> None:
    # What was left out earlier is not in a later job's worktree, and a redacted file still is.
    new = candidate_from(candidate.name, job).doubts
    earlier = (old for old in candidate.doubts if not any(one.replaces(old) for one in new))
    update = {
        "commit": None if job.tip == contest.start else job.tip,
        "ref": job.ref or candidate.ref,
        "amended": True,
        "doubts": (*earlier, *new),
    }
    await enter(ctx, contest, candidate.model_copy(update=update))


def _with_costs_of(before: Candidate, job: JobResult) -> Candidate:
    after = candidate_from(before.name, job)
    update = {
        "unfinished": after.unfinished,
        "degraded": after.degraded and before.degraded,
        "seconds": round(before.seconds + after.seconds, 1),
        "tokens": sum_known(before.tokens, after.tokens),
        "cost_usd": sum_known(before.cost_usd, after.cost_usd),
    }
    return before.model_copy(update=update)


def choose(contest: Contest, winner: Candidate, by: Decider, explanation: str) -> Selection:
    assert winner.commit
    doubts = (*contest.doubts, *winner.all_doubts())
    return Selection(
        winner.commit, by, explanation, winner.name, doubts, forced=not winner.eligible
    )


def await_decision(run: Run, why: str) -> RunOutcome:
    return RunOutcome(
        "awaiting-decision",
        f"{why}. Compare with `cyberine diff {run.id}`, then run `cyberine pick {run.id} NAME`, "
        "`judge` or `synthesize`.",
    )


async def failed_checks(ctx: RunContext, candidates: Sequence[Candidate]) -> list[CheckResult]:
    """Return the failed checks. Raise if they failed for a cause that lies with no candidate."""
    checks = [await ctx.steps.check(f"check-{c.name}", c.commit) for c in candidates if c.commit]
    failures = [check for check in checks if check and not check.ok]
    if failures and len(failures) == len(checks):
        await require_runnable_check(ctx, failures[0])
    return failures


def _describe_candidate(candidate: Candidate) -> str:
    left_out = (doubt.detail for doubt in candidate.doubts if doubt.kind == "left-out")
    why = "; ".join(filter(None, (candidate.unfinished, *left_out)))
    return f"{candidate.name}: {candidate.status}" + (f" ({why})" if why else "")


async def fail_contest(
    ctx: RunContext, contest: Contest, candidates: Sequence[Candidate]
) -> Selection | RunOutcome:
    run = ctx.run
    statuses = "; ".join(map(_describe_candidate, candidates))
    if run.asked:
        return await_decision(run, f"no candidate is eligible ({statuses})")
    untouched = not any(one.commit or one.unfinished or one.doubts for one in candidates)
    if untouched and not contest.escalated_because:
        return await nothing_changed(ctx)
    failures = await failed_checks(ctx, candidates)
    start = (
        f" The output of {failures[0].name} ends: {one_line(last_lines(failures[0].output, 1))}."
        if failures and failures[0].output.strip()
        else ""
    )
    start += await describe_check_at_start(ctx, failures)
    why = "no candidate changed anything" if untouched else f"no candidate is eligible ({statuses})"
    if contest.escalated_because:
        why = f"{contest.escalated_because}; after escalation to compete, {why}"
    advice = f"All work is kept: see `cyberine show {run.id}`."
    if any(one.unfinished or one.commit for one in candidates):
        advice += f" `cyberine resume {run.id}` runs the failed agents and checks again."
    if any(one.commit for one in candidates):
        advice += f" `cyberine pick {run.id} NAME --force` takes a candidate as it is."
    return RunOutcome("failed", f"{why}.{start} {advice}")
