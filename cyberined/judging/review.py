"""The review: asking an agent whether a result does its task, wholly and honestly."""

import asyncio
import re
from collections.abc import Coroutine, Sequence
from typing import Any

from cyberined.engines.registry import agent_settings
from cyberined.git.diff import (
    SYMLINK,
    Change,
    changes,
    diff_text,
    read_matching,
    with_changes,
)
from cyberined.judging.check import CheckVerdict
from cyberined.model.agent_answers import REVIEW_SCHEMA, read_review
from cyberined.model.engine import READ_ONLY_ROLES
from cyberined.model.names import Oid
from cyberined.model.run import DecidedRun
from cyberined.model.selection import MERGED, Candidate, HoldReason, Review
from cyberined.model.steps import JobResult
from cyberined.runs.context import RunContext
from cyberined.text import escape_controls

_KEPT_CHARACTERS = 8000  # the whole answer stays in the run's record
_SLOW_CHECK_SECONDS = 3
_MAX_DENIED_CALLS = 50


def why_not_reviewed(ctx: RunContext, *, is_empty: bool = False) -> str | None:
    settings = ctx.settings
    is_swarm = settings.mode == "swarm"
    if not settings.review or (is_swarm and not settings.swarm.review):
        return "the review is turned off"
    has_model = any(
        not settings.is_plain_command(one) for one in (*settings.fleet, *settings.swarm.fleet)
    )
    if settings.roles.review or has_model or (is_swarm and not is_empty):
        return None
    return "the fleet has only plain commands, and `roles.review` is not set"


async def ask_reviewer(ctx: RunContext, work: Candidate, doubts: Sequence[HoldReason]) -> Review:
    """Have a piece of work reviewed."""
    start = work.base or ctx.config.start
    result, contest = work.commit or start, ctx.run.contest
    planned = await ctx.journal.plan()
    plan = planned.plan if planned else None
    decided = ctx.run if isinstance(ctx.run, DecidedRun) else None
    missing = contest.unfinished_chunks if contest else ()
    guarded = [doubt for doubt in doubts if doubt.kind == "guarded"]
    edits = await changes(ctx.git, start, result)
    restored = await _agent_settings_among(ctx, start, result, edits)
    prompt = ctx.prompt(
        "review",
        REVIEW_SCHEMA,
        to=work.name,
        plan=plan,
        unfinished=[one for one in plan.chunks if one.id in missing] if plan else [],
        left_out=None if contest else await left_out_edits(ctx),
        change=await diff_text(ctx.git, start, result),
        restored=[escape_controls(change.path) for change in restored],
        summary=work.summary,
        tests=work.tests,
        denied=await _denied_calls(ctx, work),
        doubts=[doubt for doubt in doubts if doubt not in guarded],
        guarded=guarded,
        guarded_edits=await _diff_of(ctx, start, edits, guarded) if guarded else "",
        blind_spots=decided.analysis.blind_spots if decided and decided.analysis else None,
        new_tests=decided.new_tests if decided and not decided.revision else None,
    )
    if restored:
        tree = await with_changes(ctx.git, result, [change.undone() for change in restored])
        result = await ctx.steps.amend("review", result, tree)
    engines = await _reviewers(ctx, work)
    variant: list[object] = [one.id for one in ctx.run.instructions]
    # An answer that cannot be read is asked for again: of a model at once, and else on resume.
    tries = range(ctx.run.attempt * (1 if ctx.settings.is_plain_command(engines[0]) else 2))
    for again in tries:
        job = await ctx.steps.job("review", "review", engines, result, prompt, variant=variant)
        verdict, tests_justified, text, _ = read_review(job.answer)
        if verdict or (job.failure and job.failure.kind != "other"):
            break
        variant, engines = [*variant, again], sorted(engines, key=job.engine.__eq__)
    return Review(
        engine=job.engine,
        verdict=verdict or "risk",
        text=job.failure.detail if job.failure else text[-_KEPT_CHARACTERS:],
        tests_justified=bool(guarded) and tests_justified and verdict == "approve",
        error=None if verdict else "failed" if job.failure else "unreadable",
    )


async def check_while_reviewing(
    ctx: RunContext,
    work: Candidate,
    doubts: Sequence[HoldReason],
    checking: Coroutine[Any, Any, CheckVerdict],
) -> CheckVerdict:
    """Await a check. If it is slow, start the review that will be due if it finds nothing.

    The review is a recorded step, so the run gets its answer when it asks for it later.
    """
    check, review = asyncio.create_task(checking), None
    try:
        if not (await asyncio.wait([check], timeout=_SLOW_CHECK_SECONDS))[0]:
            review = asyncio.create_task(ask_reviewer(ctx, work, doubts))
        verdict = await check
        is_as_expected = verdict.commit == work.commit and set(verdict.doubts) <= set(doubts)
        if review and is_as_expected and not verdict.failure:
            await review
        return verdict
    finally:
        tasks = [task for task in (check, review) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if review and review.cancelled() and not check.cancelled():
            await ctx.steps.recover()


async def left_out_edits(ctx: RunContext) -> dict[str, str]:
    """Make for each chunk a diff of what it changed in files that were not its own."""
    diffs = {}
    jobs = {job.ref: job for job in await ctx.journal.results(JobResult)}
    chunks = await ctx.journal.chunks()
    for chunk in (chunk for chunk in chunks.values() if chunk.left_out_ref):
        job = jobs[chunk.left_out_ref]
        diffs[chunk.id] = await diff_text(ctx.git, chunk.commit or job.start, job.tip)
    return {chunk: diff for chunk, diff in diffs.items() if diff}


async def _denied_calls(ctx: RunContext, work: Candidate) -> list[str]:
    """List what the agents who made the work were not permitted."""
    jobs = [job for job in await ctx.journal.results(JobResult) if job.role not in READ_ONLY_ROLES]
    own = (job for job in jobs if work.name in (job.name, MERGED))
    return list(dict.fromkeys(call for job in own for call in job.denied))[:_MAX_DENIED_CALLS]


async def _reviewers(ctx: RunContext, work: Candidate) -> list[str]:
    """List the engines that are models, authors last. A swarm of commands reviews itself."""
    authors = await ctx.authors() if work.name == MERGED else {work.engine}
    engines = await ctx.engines_for("review", authors)
    return [one for one in engines if not ctx.settings.is_plain_command(one)] or engines


async def _agent_settings_among(
    ctx: RunContext, start: Oid, result: Oid, edits: list[Change]
) -> list[Change]:
    """Find the edits to what configures an agent: its settings, and what those import or run."""
    if not edits:
        return []
    globs = agent_settings()
    direct = await changes(ctx.git, start, result, globs)
    named: set[str] = set()
    for file, content in await read_matching(ctx.git, start, globs):
        # Instructions mention many files, and import only those behind an @. A link has no @.
        is_prose = file.path.endswith(".md") and file.new_mode != SYMLINK
        pattern = r"@([\w./-]*\w)" if is_prose else r"([\w./-]*\w\.\w+)"
        words = re.findall(pattern, content.decode(errors="replace"))
        named.update(word.rpartition("/")[2] for word in words)
    return [one for one in edits if one in direct or one.path.rpartition("/")[2] in named]


async def _diff_of(
    ctx: RunContext, start: Oid, edits: list[Change], doubts: Sequence[HoldReason]
) -> str:
    paths = {path for doubt in doubts for path in doubt.paths}
    wanted = [change for change in edits if escape_controls(change.path) in paths]
    return await diff_text(ctx.git, start, await with_changes(ctx.git, start, wanted))
