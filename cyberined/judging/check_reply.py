"""Answering `cyberine check`: what a run would find if these files were a result."""

from cyberined.errors import CyberineError
from cyberined.judging.baseline import failures_of_the_task
from cyberined.judging.check import verify
from cyberined.judging.cross_test import evaluate_new_tests_ahead
from cyberined.judging.guarded_edits import GuardedEdits
from cyberined.model.check_reply import CheckReply
from cyberined.model.names import Oid
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.text import escape_controls


async def reply_to_agent(ctx: RunContext, name: str, commit: Oid) -> CheckReply:
    """Check a job's files so far. An error is left for the check of its result to raise."""
    turn = ctx.work.turn
    work = turn and (turn.rebased or ctx.work.find(turn.name))
    try:
        await ctx.keep(f"{name}-checked", commit)  # the check's record names it
        contest = ctx.work.contest
        if contest and not (contest.has_rivals or turn):
            # Only once for a job, as nothing would stop it when the agent changes its files again.
            evaluate_new_tests_ahead(ctx, name, contest.start, commit)
        return await check_and_reply(ctx, name, commit, work.base if work else None)
    except (CyberineError, OSError) as error:
        return CheckReply.refusal(str(error))


async def check_and_reply(
    ctx: RunContext, name: str, commit: Oid, base: Oid | None = None
) -> CheckReply:
    start, verdict = base or ctx.config.start, await verify(ctx, name, commit, base)
    check = verdict.check
    assert check
    has_known_failures = check.status == "known-failures"
    fails = not check.ok or (has_known_failures and await failures_of_the_task(ctx, check, start))
    # Whether known failures hold a result depends on its rivals, of which an agent learns nothing.
    doubts = [
        one for one in verdict.doubts if not (has_known_failures and one.kind == "failing-tests")
    ]
    guarded = tuple(map(escape_controls, (await GuardedEdits.of(ctx, start, commit)).paths))
    text = render(
        "check_reply",
        failure=check,
        passed=verdict.tests and verdict.tests.passed,
        failing_at_start=verdict.tests.failing_at_start if verdict.tests else (),
        guarded_files=guarded,
        doubts=doubts,
    ).text
    return CheckReply(
        status="failed" if fails else "passed",
        text=text,
        failed_tests=tuple(test.name for test in check.failed_tests),
        guarded_edits=guarded,
    )
