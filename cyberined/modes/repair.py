"""Further turns on a piece of work: deciding that one is due, and taking it.

Any stage of a run may answer with a `Turn` in place of its outcome. The runner records it, has it
taken here, and then asks the stages again.
"""

from collections.abc import Sequence

from cyberined.git.diff import diff_text, with_changes
from cyberined.judging.baseline import failures_of_the_task, run_check
from cyberined.judging.check import is_environment_failure
from cyberined.judging.guarded_edits import guarded_changes
from cyberined.model.run import Turn
from cyberined.model.selection import MERGED, Candidate, most_promising
from cyberined.model.steps import JobResult
from cyberined.modes.candidates import after_job, check_candidate
from cyberined.runs.context import RunContext, turn_for
from cyberined.workspace.collect import collect_kept_worktrees


async def repair_of(ctx: RunContext, candidates: Sequence[Candidate]) -> Turn | None:
    """Return a turn for the most promising work that ran out of time or fails the check."""
    for work in most_promising(candidates) if ctx.run.may_repair else ():
        if work.stopped == "timeout":
            return turn_for(work.name, "timeout")
        is_good = work.eligible and work.check != "known-failures"
        if work.gave_up or is_good or (work.unfinished and not work.commit):
            continue
        start = ctx.run.start_of(work)
        check = await run_check(ctx, f"check-{work.name}", work.commit or start, work.base)
        if check is None or check.status == "passed":
            continue
        if check.ok and work.commit:
            is_due = bool(await failures_of_the_task(ctx, check, work.base or ctx.config.start))
        else:
            is_due = not await is_environment_failure(ctx, check, start)
        if is_due:
            return turn_for(
                work.name, "check", failure=check, failing_at_start=ctx.run.failing_at_start
            )
    return None


async def repair_for_disputes(ctx: RunContext, work: Candidate) -> Turn | None:
    """Return a turn for work that fails tests which the judge has upheld."""
    upheld = [one for one in ctx.run.disputes if one.is_upheld_against(work.name)]
    if not (upheld and ctx.run.may_repair and ctx.run.contest):
        return None
    start, diffs = ctx.run.contest.start, []
    for commit in dict.fromkeys(one.commit for one in upheld):
        tree = await with_changes(ctx.git, start, await guarded_changes(ctx, start, commit))
        diffs.append(await diff_text(ctx.git, start, tree))
    return turn_for(work.name, "dispute", disputes=upheld, test_diff="".join(diffs))


async def take_turn(ctx: RunContext, turn: Turn) -> None:
    """Run the turn's job, and record the work as it leaves it."""
    await ctx.enter(turn.stage)
    before = ctx.run.work_named(turn.name)
    job = await _run_job(ctx, turn, before)
    # Half a repair is kept under `results/`, but is not built on unless its time ran out.
    has_crashed = job.failure is not None and job.failure.kind != "timeout"
    is_discarded = has_crashed and turn.cause != "user"
    after = after_job(ctx, before, job, keeps_work=not is_discarded)
    is_same = is_discarded or await _is_same_work(ctx, before, after)
    if (
        is_same
        and before.stopped == "blocked"
        and not (after.stopped or ctx.last_message(job).status == "done")
    ):
        after = after.model_copy(update={"stopped": "blocked", "unfinished": before.unfinished})
    revises = turn.cause == "user" or not is_same or after.stopped != before.stopped
    await ctx.update(
        f"{turn.name}: turn {after.turns} " + ("changed nothing" if is_same else "is taken"),
        lambda run: run.end_turn(after, changed=not is_same, revises=revises),
    )
    await check_candidate(ctx, after, is_alone=not is_same)


async def _run_job(ctx: RunContext, turn: Turn, work: Candidate) -> JobResult:
    run, is_author, number = ctx.run, work.name != MERGED, work.turns + 1
    planned = None if is_author else await ctx.journal.plan()
    context = ctx.prompt(
        "turn_context",
        to=work.name,
        is_author=is_author,
        plan=planned.plan if planned else None,
        summary=work.summary,
    )
    prompt = context.followed_by(turn.evidence, ctx.prompt("turn_ending", in_full=True))
    if not is_author:
        # A swarm's fix is a commit of its own. Work that was put on a new base stays one commit.
        return await ctx.steps.job(
            f"fix-{number}",
            "fix",
            await ctx.engines_for("fix", await ctx.authors()),
            work.base or work.commit or run.config.start,
            prompt,
            partial=work.commit if work.base else None,
            message=None if work.base else f"Fix the merged lanes of {run.id}\n",
            turn=number,
        )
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
        prompt,
        # A synthesis that is asked for anew counts its turns from one again.
        variant=[number, len(run.asked)],
        partial=work.commit,
        turn=number,
        follow_up=ctx.follow_up(last.engine, last.session, turn.evidence) if last else None,
        lane=work.name,
        keep_worktree=ctx.settings.manual,
        has_rivals=len(run.candidates) > 1,
    )


async def _is_same_work(ctx: RunContext, before: Candidate, after: Candidate) -> bool:
    if not (before.commit and after.commit):
        return before.commit == after.commit
    old, new = [await ctx.repo.store.read_commit(one) for one in (before.commit, after.commit)]
    is_reworded = old.message != new.message and ctx.run.turn and ctx.run.turn.cause == "hook"
    return old.tree == new.tree and not is_reworded
