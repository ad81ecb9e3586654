"""The review: asking an agent whether a result does its task, and what it could break."""

import asyncio
import re
from collections.abc import Collection, Sequence
from functools import partial

from cyberined.engines.registry import agent_settings
from cyberined.errors import CyberineError
from cyberined.git.commits import is_ancestor, tree_of
from cyberined.git.diff import SYMLINK, Change, changes, diff_text, read_matching, with_changes
from cyberined.judging.check import CheckVerdict, verify
from cyberined.judging.flaky import unsteady_tests
from cyberined.judging.guarded_edits import GuardedEdits, start_restored_tests
from cyberined.judging.protected import protected_in_work
from cyberined.model.agent_answers import REVIEW_SCHEMA, read_review
from cyberined.model.artifacts import ARTIFACTS_VARIABLE
from cyberined.model.doubts import Doubt, Review, about_the_job
from cyberined.model.engine import READ_ONLY_ROLES
from cyberined.model.evidence import SuiteSummary
from cyberined.model.names import Oid
from cyberined.model.selection import MERGED, Candidate
from cyberined.model.settings import names_files
from cyberined.model.steps import CheckResult, JobResult, Prompt
from cyberined.prompts import render
from cyberined.runs.context import RunContext
from cyberined.runs.lessons import add_lessons
from cyberined.system.tasks import task_group
from cyberined.text import both_ends, escape_controls, plain, shortened

_KEPT_CHARACTERS = 8000  # the whole answer stays in the run's record
_MAX_NOTES = 10
_MAX_RULES_CHARACTERS = 200_000
_SLOW_CHECK_SECONDS = 3
_MAX_DENIED_CALLS = 50


async def ask_reviewer(ctx: RunContext, work: Candidate, doubts: Sequence[Doubt]) -> Review:
    """Have a piece of work reviewed.

    An answer with no single verdict, or that holds the work for minor findings alone, is asked
    for once more. The verdict of the second answer stands.
    """
    start = work.base or ctx.config.start
    commit = work.commit or start
    guarded = await GuardedEdits.of(ctx, start, commit)
    restored = await agent_settings_among(ctx, start, commit, guarded.every)
    prompt = await ctx.with_artifacts(await _prompt(ctx, work, doubts, guarded, restored), work)
    commit = await with_edits_undone(ctx, commit, restored)
    engines = await reviewers(ctx, await ctx.authors() if work.name == MERGED else {work.engine})
    variant: list[object] = [one.id for one in ctx.run.instructions]
    asked = prompt
    # The answers of earlier attempts are replayed, so each attempt adds two calls at most.
    for again in range(2 * ctx.run.attempt):
        job = await ctx.steps.job("review", "review", engines, commit, asked, variant=variant)
        answer = read_review(job.answer)
        if answer.lessons:
            await _keep_lessons(ctx, answer.lessons)
        text = both_ends(answer.text, _KEPT_CHARACTERS)
        is_settled = answer.verdict and (again or not answer.holds_for_minor_findings)
        if is_settled or (job.failure and job.failure.kind != "other"):
            break
        asked = prompt.followed_by(render("review_again", earlier=text, verdict=answer.verdict))
        variant, engines = [*variant, again], sorted(engines, key=job.engine.__eq__)
    may_justify = answer.verdict == "approve" and any(doubt.kind == "guarded" for doubt in doubts)
    return Review(
        engine=job.engine,
        verdict=answer.verdict or "risk",
        text=job.failure.detail if job.failure else text,
        notes=answer.minor[:_MAX_NOTES],
        tests_justified=may_justify and answer.tests_justified,
        saw_guarded_edits=bool(guarded.paths),
        error=None if answer.verdict else "failed" if job.failure else "unreadable",
    )


async def _prompt(
    ctx: RunContext,
    work: Candidate,
    doubts: Sequence[Doubt],
    edits: GuardedEdits,
    restored: list[Change],
) -> Prompt:
    git, result, contest = ctx.git, ctx.run.result, ctx.work.contest
    start = work.base or ctx.config.start
    commit = work.commit or start
    planned = await ctx.journal.plan()
    plan = planned.plan if planned else None
    missing = contest.unfinished_chunks if contest else ()
    guarded = [doubt for doubt in doubts if doubt.kind == "guarded"]
    analysis = result and result.choice.analysis
    return ctx.prompt(
        "review",
        REVIEW_SCHEMA,
        to=work.name,
        plan=plan,
        rules=await _project_rules(ctx),
        unfinished=[one for one in plan.chunks if one.id in missing] if plan else [],
        left_out=None if contest else await left_out_edits(ctx),
        change=await diff_text(git, start, commit),
        restored=[escape_controls(change.path) for change in restored],
        summary=work.summary,
        denied=await _denied_calls(ctx, work),
        doubts=[one for one in doubts if one not in guarded and one.rule.source != "review"],
        guarded=guarded,
        guarded_edits=await _diff_of(ctx, start, edits.every, guarded) if guarded else "",
        guarded_files=[escape_controls(path) for path in edits.paths],
        blind_spots=analysis.blind_spots if analysis else None,
        new_tests=result.choice.new_tests if result and not result.revision else None,
        **await _failures_seen(ctx, work.tests),
        **await _failure_before_recheck(ctx, commit),
        **await _since_the_last_review(ctx, work),
    )


async def _keep_lessons(ctx: RunContext, lessons: Sequence[str]) -> None:
    try:
        await add_lessons(ctx.repo.store, ctx.run.id, lessons)
    except CyberineError as error:
        await ctx.journal.notice(f"the reviewer's lesson was not kept: {error}")


async def _project_rules(ctx: RunContext) -> str:
    """Return the text of `review_rules`. Files come from the target, which no work has changed."""
    rules: list[str] = []
    for entry in ctx.settings.review_rules:
        if not names_files(entry):
            rules.append(entry)
            continue
        tip = await ctx.repo.store.resolve(ctx.config.target_ref) or ctx.config.base
        files = await read_matching(ctx.git, tip, [entry])
        texts = [
            f"From {file.path}:\n{plain(content.decode('utf-8-sig', errors='replace'))}"
            for file, content in files
            if file.new_mode != SYMLINK
        ]
        if not texts:
            await ctx.journal.notice(
                f"`review_rules` names {entry}, which is no file on {ctx.config.target_name}; "
                "commit it there, or for a link name the file that it leads to"
            )
        rules += texts
    return shortened("\n\n".join(rules), _MAX_RULES_CHARACTERS)


async def _failures_seen(ctx: RunContext, tests: SuiteSummary | None) -> dict[str, list[str]]:
    """Return the prompt's values on tests that have failed.

    They are part of the job's key, so a review that began before the check ended is not reused.
    """
    if tests is None:
        return {}
    unsteady = [test.name for test in await unsteady_tests(ctx) if test.name not in tests.flaky]
    values = {"failing": list(tests.failed), "flaky": list(tests.flaky), "unsteady": unsteady}
    return {key: names for key, names in values.items() if names}


async def _failure_before_recheck(ctx: RunContext, commit: Oid) -> dict[str, CheckResult]:
    """Return the prompt's value on a failed check that ran again at the author's request."""
    if not ctx.work.rechecked or (tree := await tree_of(ctx.git, commit)) not in ctx.work.rechecked:
        return {}
    failures = (one for one in await ctx.journal.results(CheckResult) if not one.ok)
    return next(({"rechecked": one} for one in failures if one.tree == tree), {})


async def _since_the_last_review(ctx: RunContext, work: Candidate) -> dict[str, object]:
    """Return the prompt's values on a resolved conflict and on the last review, if any."""
    values: dict[str, object] = {}
    commit = work.commit or ctx.run.start_of(work)
    if work.conflict:
        resolution = await diff_text(ctx.git, work.conflict.merge, commit)
        values |= {"conflict": work.conflict, "resolution": resolution}
    if earlier := ctx.run.result and ctx.run.result.latest_review:
        values["earlier_review"] = earlier.review
        # On another base, the difference would be mostly the target's own commits.
        if await is_ancestor(ctx.git, ctx.run.start_of(work), earlier.version):
            values["since_review"] = await diff_text(ctx.git, earlier.version, commit)
    return values


async def verify_while_reviewing(
    ctx: RunContext, name: str, work: Candidate, inherited: Sequence[Doubt]
) -> CheckVerdict:
    """Verify a piece of work. If that is slow, start the review that is due if it finds nothing.

    The review is a recorded step, so the run gets its answer when it asks for it later. Until then
    the run goes on, so that other items can start on its work. The reviewer is also told the
    doubts that the work has `inherited` with its start commit.
    """
    commit, own = work.commit or ctx.run.start_of(work), about_the_job(work.doubts)
    checking, doubts = verify(ctx, name, commit, work.base, own), (*inherited, *own)
    if not _may_review_during_check(ctx):
        return await checking
    async with task_group() as tasks:
        check = tasks.create_task(checking)
        is_quick = (await asyncio.wait([check], timeout=_SLOW_CHECK_SECONDS))[0]
        if is_quick or await _foresees_a_doubt(ctx, name, commit, work.base):
            return await check
        await ctx.steps.call_ahead(partial(ask_reviewer, ctx, work, doubts))
    verdict = await check
    is_as_expected = verdict.commit == work.commit and set(verdict.doubts) <= set(doubts)
    has_artifacts = verdict.check and verdict.check.artifacts and verdict.check.artifacts.files
    if (
        verdict.failure
        or has_artifacts
        or not is_as_expected
        or await _failures_seen(ctx, verdict.tests)
    ):
        await ctx.steps.recover()  # which stops the review
    return verdict


def _may_review_during_check(ctx: RunContext) -> bool:
    settings = ctx.settings
    # A reviewer that runs the code could disturb the check in the machine's own services.
    shares_services = ctx.user_only.network == "host" or ctx.user_only.host_ports
    # The reviewer is to see the check's artifacts, so an early review would be paid for twice.
    leaves_artifacts = any(ARTIFACTS_VARIABLE in str(one) for one in (settings.check, settings.env))
    return settings.has_reviewer and not (settings.manual or shares_services or leaves_artifacts)


async def _foresees_a_doubt(ctx: RunContext, name: str, commit: Oid, base: Oid | None) -> bool:
    """Say whether a check that is under way is going to raise a doubt.

    The reviewer must be told of that doubt, so a review that began now would be paid for twice.
    """
    base, start = base or ctx.config.base, base or ctx.config.start
    old_tests_fail = start_restored_tests(ctx, name, start, commit)
    if old_tests_fail.done() and old_tests_fail.result():
        return True
    return await protected_in_work(ctx, base, start, commit) is not None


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


async def reviewers(ctx: RunContext, authors: Collection[str]) -> list[str]:
    """List the engines that may review, authors last: the models, or else the plain commands."""
    engines = await ctx.engines_for("review", authors)
    return [one for one in engines if not ctx.settings.is_plain_command(one)] or engines


async def with_edits_undone(ctx: RunContext, commit: Oid, edits: Sequence[Change]) -> Oid:
    """Return the commit that a reviewer works in: with these edits undone."""
    if not edits:
        return commit
    tree = await with_changes(ctx.git, commit, [change.undone() for change in edits])
    return await ctx.steps.amend("review", commit, tree)


async def agent_settings_among(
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
    ctx: RunContext, start: Oid, edits: list[Change], doubts: Sequence[Doubt]
) -> str:
    """Return a diff of the edits to the paths that the doubts name."""
    paths = {path for doubt in doubts for path in doubt.paths}
    wanted = [change for change in edits if escape_controls(change.path) in paths]
    return await diff_text(ctx.git, start, await with_changes(ctx.git, start, wanted))
