"""Further turns on a piece of work: deciding that one is due, and taking it.

A step of a run may answer with a `Turn` in place of its outcome. The driver records that, has it
taken here, and then goes on from the new state. A swarm's chunks take their turns here too, but
side by side.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from cyberined.git.commits import tree_of
from cyberined.git.diff import diff_text, with_changes
from cyberined.judging.baseline import failures_of_the_task, run_check
from cyberined.judging.check import is_environment_failure
from cyberined.judging.guarded_edits import guarded_changes
from cyberined.landing.commits import commit_on
from cyberined.landing.conflicts import ConflictError, mediate
from cyberined.model.agent_answers import asks_for_recheck
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.names import Oid
from cyberined.model.plan import Plan
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED, Candidate, Contest, most_promising
from cyberined.model.states import Held, Question, StopError
from cyberined.model.steps import JobResult, Prompt
from cyberined.model.work import Turn
from cyberined.modes.candidates import after_job, candidate_from, check_candidate, take_in_edits
from cyberined.runs.context import RunContext, turn_for
from cyberined.workspace.collect import collect_kept_worktrees


def turn_to_finish(work: Candidate, *, has_repair: bool) -> Turn | None:
    """Return a turn for an agent whose status was unclear, or whose time ran out."""
    if work.stopped == "unclear":
        return turn_for(work.name, "status")
    return turn_for(work.name, "timeout") if work.stopped == "timeout" and has_repair else None


async def repair_of(ctx: RunContext, candidates: Sequence[Candidate]) -> Turn | None:
    """Return a turn for the most promising work that has not ended properly, or fails the check."""
    for work in most_promising(candidates):
        if turn := turn_to_finish(work, has_repair=ctx.run.may_repair):
            return turn
        is_good = work.eligible and work.check != "known-failures"
        if (
            not ctx.run.may_repair
            or work.gave_up
            or work.is_cut_off
            or is_good
            or (work.unfinished and not work.commit)
        ):
            continue
        start = ctx.run.start_of(work)
        check = await run_check(ctx, check_name(work.name), work.commit or start, work.base)
        if check is None or check.status == "passed":
            continue
        if check.ok and work.commit:
            is_due = bool(await failures_of_the_task(ctx, check, work.base or ctx.config.start))
        else:
            is_due = not await is_environment_failure(ctx, check, start)
        if is_due:
            return turn_for(
                work.name, "check", failure=check, failing_at_start=ctx.work.failing_at_start
            )
    return None


async def repair_for_disputes(ctx: RunContext, work: Candidate) -> Turn | None:
    """Return a turn for work that fails tests which the judge has upheld."""
    upheld = [one for one in ctx.work.disputes if one.is_upheld_against(work.name)]
    if not (upheld and ctx.run.may_repair and ctx.work.contest):
        return None
    start, diffs = ctx.work.contest.start, []
    for commit in dict.fromkeys(one.commit for one in upheld):
        tree = await with_changes(ctx.git, start, await guarded_changes(ctx, start, commit))
        diffs.append(await diff_text(ctx.git, start, tree))
    return turn_for(work.name, "dispute", disputes=upheld, test_diff="".join(diffs))


async def turn_for_instructions(ctx: RunContext, work: Candidate) -> Turn:
    """Return the turn in which a piece of work gets the user's instructions that it lacks."""
    if ctx.settings.manual:
        await take_in_edits(ctx)
    told = ctx.run.lacked_by(work)
    question = next((one.question for one in told if one.question), None)
    replies = ctx.run.delivery.proposal.replies if ctx.run.delivery.proposal else ()
    comments = [one for reply in replies if reply.text is None for one in reply.comments]
    text = "\n\n".join(one.text for one in told)
    turn = turn_for(
        work.name,
        "user",
        text=text,
        question=question,
        **({"comments": comments} if comments else {}),
    )
    return evolve(turn, evidence=evolve(turn.evidence, told=tuple(one.id for one in told)))


def resumed(stopped: Run, config: RunConfig) -> Run:
    """Return a stopped run as `resume` leaves it.

    An agent that gave up gets a new turn. Other work gets a turn if it fails its check again.
    """
    run = stopped.retry(config)
    # Nothing else would start an item that its backlog has cancelled before its turn.
    is_left_out = stopped.item and stopped.item.cancelled_as and stopped.item.needs is None
    if stopped.is_waiting or is_left_out:
        return run.without_prerequisites()
    if run.is_mediating and not run.proposes:  # the conflict is found anew, if it is still there
        run = run.without_turn()
    work = run.leader
    if work and not run.work.turn and (work.gave_up or (work.amended and work.unfinished)):
        return run.begin_turn(turn_for(work.name, "retry"))
    return run.invite_repair(stopped.doubts)


async def turn_before_check(ctx: RunContext, contest: Contest, name: str) -> Turn | None:
    """Return a turn for a lone candidate that lacks an instruction, and so needs no check yet."""
    if not (work := ctx.work.find(name)):
        job = await ctx.first_attempt(name, contest.start)
        work = candidate_from(ctx, name, job) if job else None
    if not (work and ctx.run.lacked_by(work)):
        return None
    await ctx.update_work(f"candidate {name}: not checked", lambda old: old.with_candidate(work))
    return await turn_for_instructions(ctx, work)


CallAgent = Callable[[Turn, Candidate], Awaitable[JobResult]]
"""Runs the job of a turn on a piece of work."""


class TurnOutcome(NamedTuple):
    work: Candidate
    changed: bool
    has_replied: bool
    """Whether the agent has said something new."""
    tree_to_recheck: Oid | None
    """The work's tree, if the agent has asked for its first recheck."""


async def take_turn(ctx: RunContext, turn: Turn, before: Candidate, call: CallAgent) -> TurnOutcome:
    """Have the turn's job run, and return the work as that leaves it."""
    job = await call(turn, before)
    # Half a repair is kept under `results/`, but is not built on unless its time ran out.
    has_crashed = job.failure is not None and job.failure.kind != "timeout"
    is_discarded = has_crashed and turn.cause != "user"
    after = after_job(ctx, before, job, keeps_work=not is_discarded)
    is_same = is_discarded or await _is_same_work(ctx, turn, before, after)
    # "Not done" stands until the agent changes something, or says that it is done.
    stands = turn.cause == "status" or (is_same and before.stopped == "blocked")
    if stands and after.stopped in (None, "unclear") and ctx.last_message(job).status != "done":
        after = evolve(after, stopped="blocked", unfinished=after.unfinished or before.unfinished)
    tree = None
    if is_same and turn.cause in ("check", "lanes", "merge") and asks_for_recheck(job.answer):
        tree = await tree_of(ctx.git, before.commit or ctx.run.start_of(before))
    to_recheck = None if tree in ctx.work.rechecked else tree
    return TurnOutcome(after, not is_same, after.summary != before.summary, to_recheck)


async def take_due_turn(ctx: RunContext) -> None:
    """Take the turn that the run has recorded as due, and record its outcome."""
    turn = ctx.work.turn
    assert turn
    await ctx.enter(turn.stage)
    before = turn.rebased or ctx.work.named(turn.name)
    call = _call_fixer if turn.name == MERGED else _call_author
    call = _call_mediator if turn.cause == "conflict" else call
    taken = await take_turn(ctx, turn, before, partial(call, ctx))
    after, changed, tree = taken.work, taken.changed, taken.tree_to_recheck
    # A reply goes to the reviewer even if no file has changed, unless it only repeats itself.
    answers_review = turn.cause == "review" and taken.has_replied
    is_news = turn.cause in ("user", "conflict") or answers_review
    is_news |= ctx.run.lacked_by(after) != ctx.run.lacked_by(before)
    revises = is_news or changed or after.stopped != before.stopped
    if turn.cause == "conflict":
        after = _with_both_summaries(before, after)

    def ended(run: Run) -> Run:
        if tree:
            run = evolve(run, work=evolve(run.work, rechecked=(*run.work.rechecked, tree)))
            run = run.add_notice("a failed check was run again, as an agent found no fault to fix")
        # A recheck, like a change, leaves the remaining repairs open.
        return run.end_turn(after, changed=changed or bool(tree), revises=revises)

    outcome = "is taken" if changed else "asks for a recheck" if tree else "changed nothing"
    if turn.cause == "review" and not changed:
        outcome += ", and replies to the review" if answers_review else ", and said nothing new"
    # `diff --turn` numbers a turn on merged work after those of the work that went into it.
    which = "a turn" if turn.name == MERGED else f"turn {after.turns}"
    await ctx.update(f"{turn.name}: {which} {outcome}", ended)
    if not ctx.run.result:
        await check_candidate(ctx, after, is_alone=changed)


async def _call_author(ctx: RunContext, turn: Turn, work: Candidate) -> JobResult:
    run, number = ctx.run, work.turns + 1
    await collect_kept_worktrees(
        ctx.repo, run.id, ctx.journal.secrets, release=True, lane=work.name
    )
    last = await ctx.last_turn_of(work)
    others = () if ctx.settings.manual else ctx.settings.fleet
    return await ctx.steps.job(
        work.name,
        "implement",
        list(dict.fromkeys([work.engine, *others])),
        run.start_of(work),
        _prompt(ctx, turn, work, plan=None),
        # A synthesis that is asked for anew counts its turns from one again.
        variant=[number, len(run.work.asked)],
        partial=work.commit,
        turn=number,
        follow_up=ctx.follow_up(last.engine, last.session, turn.evidence) if last else None,
        lane=work.name,
        keep_worktree=ctx.settings.manual,
        has_rivals=len(run.work.candidates) > 1,
    )


async def _call_fixer(ctx: RunContext, turn: Turn, work: Candidate) -> JobResult:
    planned, number = await ctx.journal.plan(), work.turns + 1
    # A swarm's fix is a commit of its own. Work that was put on a new base stays one commit.
    return await ctx.steps.job(
        f"fix-{number}",
        "fix",
        await ctx.engines_for("fix", await ctx.authors()),
        work.base or work.commit or ctx.config.start,
        _prompt(ctx, turn, work, planned.plan if planned else None),
        partial=work.commit if work.base else None,
        message=None if work.base else f"Fix the merged lanes of {ctx.run.id}\n",
        turn=number,
    )


async def _call_mediator(ctx: RunContext, turn: Turn, work: Candidate) -> JobResult:
    """Return the mediator's job, with its resolution as one commit on the work's new base.

    If there is no resolution, the run stops with the turn still due, so that `tell` can answer.
    """
    assert work.conflict
    assert work.base
    try:
        job = await mediate(ctx, work.conflict)
    except ConflictError as error:
        if error.question:
            raise StopError(Question(asker="the mediator", text=error.question)) from None
        raise StopError(Held(cause="conflict", detail=str(error))) from None
    commit = await commit_on(ctx, await tree_of(ctx.git, job.tip), work.base)
    return evolve(job, commit=commit)


def _with_both_summaries(before: Candidate, after: Candidate) -> Candidate:
    """Keep the author's account of the work above the mediator's account of the resolution."""
    if not before.summary or after.summary == before.summary:
        return after
    return evolve(after, summary=f"{before.summary}\n\nThe mediator: {after.summary}")


def _prompt(ctx: RunContext, turn: Turn, work: Candidate, plan: Plan | None) -> Prompt:
    context = ctx.prompt(
        "turn_context", to=work.name, is_author=work.name != MERGED, plan=plan, summary=work.summary
    )
    return context.followed_by(turn.evidence, ctx.prompt("turn_ending", in_full=True))


async def _is_same_work(ctx: RunContext, turn: Turn, before: Candidate, after: Candidate) -> bool:
    if not (before.commit and after.commit):
        return before.commit == after.commit
    old, new = [await ctx.repo.store.read_commit(one) for one in (before.commit, after.commit)]
    is_reworded = turn.cause == "hook" and old.message != new.message
    return old.tree == new.tree and not is_reworded
