"""What the modes share: running and checking candidates, and the outcome when none passes."""

from collections.abc import Iterator, Sequence

from cyberined.git.diff import list_files, size
from cyberined.judging.baseline import run_check
from cyberined.judging.check import CheckVerdict, require_runnable_check, verify
from cyberined.judging.cross_test import evaluate_new_tests_ahead, retest_disputes
from cyberined.judging.guarded_files import is_test
from cyberined.judging.review import verify_while_reviewing
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.doubts import Doubt, about_the_job
from cyberined.model.engine import TEMPORARY, sum_known
from cyberined.model.pause import Pause
from cyberined.model.selection import MERGED, Candidate, Contest, Decider, Selection
from cyberined.model.states import Failed, Stop
from cyberined.model.steps import CheckResult, JobResult, Prompt
from cyberined.model.work import Turn
from cyberined.runs.context import RunContext, turn_for
from cyberined.system.tasks import all_of, in_thread
from cyberined.text import abbreviate_list, first_and_last_lines, one_line
from cyberined.workspace.collect import collect_kept_worktrees, mark_collected

ModeOutcome = Selection | Stop | Turn
"""The outcome of a mode: a result, a reason to stop, or a turn after which the mode runs again."""


async def nothing_changed(
    ctx: RunContext, author: Candidate, doubts: tuple[Doubt, ...] = ()
) -> Selection | Stop:
    """Take the start commit as the result of agents who changed nothing, if it passes the check."""
    start = ctx.config.start
    verdict = await verify(ctx, "at-start", start)
    if (failure := verdict.check) and failure.status != "passed":
        await require_runnable_check(ctx, failure)
        return Failed(cause="unchanged", checks={author.name: failure.summary})
    # There is still something to land if the request itself changed files.
    doubts = (*doubts, *verdict.doubts)
    return Selection(start, "check", "the agents changed nothing", author.name, doubts=doubts)


async def run_competitors(ctx: RunContext, contest: Contest) -> list[Candidate]:
    """Run every competitor, and check each as soon as it finishes."""
    return await all_of(run_competitor(ctx, contest, name) for name in contest.competitors())


async def run_competitor(
    ctx: RunContext, contest: Contest, name: str, *, waits: bool = True
) -> Candidate:
    """Run a competitor's first turn, unless it has had further turns, and check its work.

    Unless `waits` is false, it waits while its engine is paused. Once a rival is viable, it waits
    only for a pause that is no longer than a job's time limit.
    """

    def waits_out(pause: Pause) -> bool:
        has_rival = any(one.is_viable for one in ctx.work.candidates if one.name != name)
        return waits and not (has_rival and pause.lasts_over(ctx.settings.limits.timeout))

    known = ctx.work.find(name)
    if known and (known.amended or known.stopped == "timeout"):
        return await check_candidate(ctx, known)
    await ctx.move_lane(name, contest.start)
    follow_up = None
    if (earlier := ctx.config.follows) and earlier.engine and earlier.session:
        text = turn_for(name, "user", text=ctx.request.task, question=None).evidence
        news = text.followed_by(ctx.prompt("follow_up"))
        follow_up = ctx.follow_up(earlier.engine, earlier.session, news)
    job = await ctx.first_attempt(name, contest.start) or await ctx.steps.job(
        name,
        "implement",
        [contest.competitors()[name]],
        contest.start,
        await _first_prompt(ctx, contest, name),
        follow_up=follow_up,
        lane=name,
        keep_worktree=ctx.settings.manual,
        has_rivals=contest.has_rivals,
        waits_out=waits_out,
    )
    candidate = candidate_from(ctx, name, job)
    return await check_candidate(ctx, candidate, is_alone=not contest.has_rivals)


async def _first_prompt(ctx: RunContext, contest: Contest, name: str) -> Prompt:
    async def has_tests() -> bool:
        paths = await list_files(ctx.git, contest.start)
        return await in_thread(any, map(is_test, reversed(paths)))

    return ctx.prompt(
        "attempt",
        to=name,
        earlier_attempts=contest.earlier_attempts,
        has_rivals=contest.has_rivals,
        has_tests=await ctx.steps.shared(("has tests", contest.start), has_tests),
    )


def candidate_from(ctx: RunContext, name: str, job: JobResult) -> Candidate:
    """Describe the work that a job has left, before any check."""
    summary, status, question = said = ctx.last_message(job)
    candidate = Candidate(
        name=name,
        engine=job.engine,
        commit=job.commit,
        ref=job.ref,
        degraded=bool(job.failure and job.failure.kind == "setup"),
        summary=summary,
        told=job.told,
        doubts=_doubts_of(name, job),
        seconds=round(job.seconds, 1),
        tokens=job.usage.tokens,
        cost_usd=job.usage.cost_usd,
        cost_estimated=job.usage.cost_estimated,
    )
    if question:
        return evolve(candidate, stopped="question", unfinished=question)
    if status in ("blocked", "unclear"):
        return evolve(candidate, stopped=status, unfinished=said.reason)
    if job.failure:
        detail = job.failure.detail
        why = first_and_last_lines(detail) if candidate.degraded else one_line(detail, 400)
        candidate = evolve(candidate, unfinished=why)
        if job.failure.kind in TEMPORARY:
            return evolve(candidate, stopped="paused")
        if job.was_unavailable:
            return evolve(candidate, stopped="unavailable")
        return evolve(candidate, stopped="timeout") if job.failure.kind == "timeout" else candidate
    return candidate


def after_job(ctx: RunContext, before: Candidate, job: JobResult, *, keeps_work: bool) -> Candidate:
    """Return a piece of work as a further turn leaves it.

    Without `keeps_work`, the turn's edits are dropped, and only its cost is counted.
    """
    new = candidate_from(ctx, before.name, job)
    spent = evolve(
        before,
        turns=before.turns + 1,
        amended=True,
        seconds=round(before.seconds + new.seconds, 1),
        tokens=sum_known(before.tokens, new.tokens),
        cost_usd=sum_known(before.cost_usd, new.cost_usd),
        cost_estimated=before.cost_estimated or new.cost_estimated,
    )
    if not keeps_work:
        return spent
    return evolve(
        _with_edits(ctx, spent, job),
        unfinished=new.unfinished,
        stopped=new.stopped,
        # A mediator takes the user's words as a hint, and is not to do what they ask.
        told=before.told if job.role == "mediate" else tuple(dict.fromkeys(before.told + job.told)),
        summary=new.summary or before.summary,
        degraded=new.degraded and before.degraded,
    )


async def check_candidate(
    ctx: RunContext, candidate: Candidate, *, is_alone: bool = False
) -> Candidate:
    """Check a piece of work, and record it.

    Work that `is_alone` becomes the result if it passes, so its review may start meanwhile.
    """
    checked = evolve(candidate, check=None, tests=None, files=0, added=0, removed=0)
    if candidate.commit or any(doubt.files for doubt in about_the_job(candidate.doubts)):
        checked = await _with_verdict(ctx, checked, await _verify(ctx, candidate, is_alone))
    event = f"candidate {checked.name}: {checked.status}"
    await ctx.update_work(event, lambda work: work.with_candidate(checked))
    return checked


async def _verify(ctx: RunContext, work: Candidate, is_alone: bool) -> CheckVerdict:
    start, name = ctx.run.start_of(work), work.name
    commit = work.commit or start
    if name == MERGED:
        name = f"fix-{work.turns}" if work.turns else "rebased" if work.base else "lanes"
    else:
        await ctx.move_lane(name, commit)
        if is_alone:
            evaluate_new_tests_ahead(ctx, commit, start, commit)
    if is_alone and not (work.unfinished or ctx.run.lacked_by(work)):
        return await verify_while_reviewing(ctx, name, work, _inherited(ctx, work))
    return await verify(ctx, name, commit, work.base, about_the_job(work.doubts))


async def _with_verdict(ctx: RunContext, work: Candidate, verdict: CheckVerdict) -> Candidate:
    start, work = ctx.run.start_of(work), evolve(work, doubts=verdict.doubts)
    if verdict.commit == start:
        return work
    status = verdict.check.status if verdict.check else None
    work = evolve(work, commit=verdict.commit, check=status, tests=verdict.tests)
    if work.name == MERGED:
        return work
    if work.amended and not verdict.failure:
        await retest_disputes(ctx, work.name, verdict.commit)
    files, added, removed = await size(ctx.git, start, verdict.commit)
    return evolve(work, files=files, added=added, removed=removed)


async def take_in_edits(ctx: RunContext) -> None:
    """Make what the user has changed in a kept worktree part of that candidate."""
    edited = await collect_kept_worktrees(ctx.repo, ctx.run.id, ctx.journal.secrets)
    for candidate in ctx.work.candidates:
        if job := edited.get(candidate.name):
            await check_candidate(ctx, _with_edits(ctx, candidate, job))
    await mark_collected(ctx.repo, ctx.run.id, edited)
    await recheck_amended(ctx)


async def recheck_amended(ctx: RunContext) -> list[Candidate]:
    """Return the candidates, checked. A driver may have died between a turn and its check."""
    return [await check_candidate(ctx, one) if one.amended else one for one in ctx.work.candidates]


def _with_edits(ctx: RunContext, candidate: Candidate, job: JobResult) -> Candidate:
    # What was left out earlier is not in a later job's worktree, and a redacted file still is.
    new = _doubts_of(candidate.name, job)
    earlier = (old for old in candidate.doubts if not any(one.replaces(old) for one in new))
    return evolve(
        candidate,
        commit=None if job.tip == ctx.run.start_of(candidate) else job.tip,
        ref=job.ref or candidate.ref,
        amended=True,
        doubts=(*earlier, *new),
    )


def _doubts_of(name: str, job: JobResult) -> tuple[Doubt, ...]:
    whose = job.name if name == MERGED else "this candidate"
    left_out = [Doubt.of_left_out(whose, job.left_out, job.ref)] if job.left_out else []
    return (*left_out, *job.doubts)


def _inherited(ctx: RunContext, work: Candidate) -> tuple[Doubt, ...]:
    """List the doubts about the swarm's work from which a competitor has started."""
    return ctx.work.contest.doubts if ctx.work.contest and work.name != MERGED else ()


def doubts_about(ctx: RunContext, work: Candidate) -> tuple[Doubt, ...]:
    return (
        *_inherited(ctx, work),
        *work.all_doubts(),
        *_missing_chunks(ctx, work),
        *_disputed(ctx, work),
    )


def _missing_chunks(ctx: RunContext, work: Candidate) -> Iterator[Doubt]:
    """Doubt work that was to make up for a swarm's failed chunks, and has not finished either."""
    chunks = ctx.work.contest.unfinished_chunks if ctx.work.contest else ()
    if chunks and work.unfinished and not work.gave_up:
        detail = f"no agent has finished these chunks: {abbreviate_list(chunks)}"
        yield Doubt(kind="blocked", detail=detail)


def _disputed(ctx: RunContext, work: Candidate) -> Iterator[Doubt]:
    against = [one for one in ctx.work.disputes if work.name in one.failed_by]
    for ruling, which in (("upheld", "that the judge upheld"), (None, "on which nobody ruled")):
        if tests := [
            f"{one_line(one.test)} (by {one.author})" for one in against if one.ruling == ruling
        ]:
            detail = f"it fails others' tests {which}: {abbreviate_list(tests)}"
            yield Doubt(kind="disputed", detail=detail)


def choose(ctx: RunContext, winner: Candidate, by: Decider, explanation: str) -> Selection:
    assert winner.commit
    name = None if winner.name == MERGED else winner.name
    doubts = doubts_about(ctx, winner)
    return Selection(
        winner.commit, by, explanation, winner.name, name, doubts, forced=not winner.eligible
    )


async def failed_checks(ctx: RunContext, candidates: Sequence[Candidate]) -> dict[str, CheckResult]:
    """Return the failed checks by candidate. Raise if the check itself cannot run."""
    checks = {
        one.name: await run_check(ctx, check_name(one.name), one.commit)
        for one in candidates
        if one.commit
    }
    failures = {name: check for name, check in checks.items() if check and not check.ok}
    if failures and len(failures) == len(checks):
        await require_runnable_check(ctx, next(iter(failures.values())))
    return failures
