"""Running the check: until the tree is unchanged, and again without edits to guarded files.

A failure of the environment ends the run at once, so that no agent is paid to fix it.
"""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cyberined.errors import CyberineError
from cyberined.git.commits import tree_of
from cyberined.git.diff import changes, with_changes
from cyberined.git.leftovers import missing_files
from cyberined.judging.baseline import (
    check_afresh_at,
    check_at,
    doubts_about_tests,
    run_check,
    summary_of,
)
from cyberined.judging.guarded_edits import (
    start_restored_tests,
    without_edits_to_hooks,
    without_guarded_edits,
)
from cyberined.judging.protected import protected_in_work
from cyberined.model.base import evolve
from cyberined.model.check_reply import check_name
from cyberined.model.doubts import TAKES, Doubt
from cyberined.model.evidence import SuiteSummary
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.states import Failed
from cyberined.model.steps import CheckResult, JobResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, first_and_last_lines

Remake = Callable[[Oid], Awaitable[Oid]]
"""Makes a commit of the tree in which a check has rewritten files."""

_MAX_REWRITES = 3
_FULL_DISK = re.compile(r"No space left on device|ENOSPC|Disk quota exceeded")
_ENVIRONMENT_ERROR = re.compile(
    r"Read-only file system|Cannot allocate memory|Cannot connect to the Docker daemon"
    r"|Could not resolve host|failure in name resolution|Name or service not known|EAI_AGAIN"
    r"|ENOTFOUND|Network is unreachable|Connection refused|ECONNREFUSED"
    r"|\S+: (?:command )?not found$|Error 127$|python[\d.]*: No module named \S+",
    re.MULTILINE,
)


def require_setup(run: Run, job: JobResult, hint: str | None = None) -> None:
    """Raise if a worktree cannot be made ready even before any agent has changed anything."""
    if job.failure and job.failure.kind == "setup" and job.start == run.config.start:
        raise CyberineError(
            f"no agent started: {first_and_last_lines(job.failure.detail)}",
            hint=hint or f"Fix that, then run `cyberine resume {run.id}`.",
        )


async def require_runnable_check(ctx: RunContext, check: CheckResult) -> None:
    """Raise if the check could not run, and it was not an agent's change that broke it."""
    could_not_run = check.status in ("not-found", "setup-failed")
    if not (could_not_run or check.unreached):
        return
    at_start = await check_afresh_at(ctx, ctx.config.start, check)
    hint = f"The agents' work is kept. Fix that, then run `cyberine resume {ctx.run.id}`."
    if unreached := [one for one in check.unreached if one in at_start.unreached]:
        wanted = abbreviate_list(unreached)
        fact = f"the check fails for want of {wanted}, at the start commit too"
        raise CyberineError(f"{fact}: {check.tail()}", hint=hint)
    if could_not_run and at_start.status == check.status:
        raise CyberineError(f"{check.phrase()}, at the start commit too: {check.tail()}", hint=hint)


def names_a_full_disk(output: str) -> bool:
    return _FULL_DISK.search(output) is not None


def names_an_environment_error(output: str) -> bool:
    return names_a_full_disk(output) or _ENVIRONMENT_ERROR.search(output) is not None


async def is_environment_failure(ctx: RunContext, failure: CheckResult, start: Oid) -> bool:
    """Say whether no change to the code could help: the same error comes without the work too.

    That the check fails at the start is not enough, as making it pass may be the task.
    """
    await require_runnable_check(ctx, failure)
    if names_a_full_disk(failure.output):
        return True
    errors = set(_ENVIRONMENT_ERROR.findall(failure.output))
    if not (errors or failure.status == "timeout"):
        return False
    at_start = await check_afresh_at(ctx, start, failure)
    if at_start.status != failure.status:
        return False
    return failure.status == "timeout" or any(error in at_start.output for error in errors)


async def with_check_at_start(
    ctx: RunContext, stop: Failed, failures: Sequence[CheckResult]
) -> Failed:
    """Add to the reason for a failure whether the check was failing all along."""
    at_start = await check_at(ctx, ctx.config.start) if failures else None
    if at_start is None:
        return stop
    if at_start.failed_tests:
        at_start = await check_afresh_at(ctx, ctx.config.start, failures[0])
    if at_start.ok:
        return evolve(stop, at_start="passes")
    is_alike = all(_outcome(one) == _outcome(at_start) for one in failures)
    return evolve(stop, at_start="fails alike" if is_alike else "fails otherwise")


def _outcome(check: CheckResult) -> tuple[object, ...]:
    return check.exit_code, check.status == "timeout", {test.name for test in check.failed_tests}


@dataclass(frozen=True)
class CheckVerdict:
    commit: Oid
    """The commit that was given, or its replacement with what `setup` and the check rewrote."""
    check: CheckResult | None
    doubts: tuple[Doubt, ...] = ()
    tests: SuiteSummary | None = None

    @property
    def failure(self) -> CheckResult | None:
        return None if self.check is None or self.check.ok else self.check


async def verify(
    ctx: RunContext,
    name: str,
    commit: Oid,
    start: Oid | None = None,
    doubts: Sequence[Doubt] = (),
) -> CheckVerdict:
    """Check a commit, and check it again without its edits to the files that define the check.

    `doubts` arose when the work was collected. The verdict has those that the check does not clear.
    """
    base, start = start or ctx.config.base, start or ctx.config.start
    start_restored_tests(ctx, name, start, commit)
    found = await _checked(ctx, name, commit, start, doubts)
    commit, check, all_doubts = found.commit, found.check, list(found.doubts)
    if doubt := await protected_in_work(ctx, base, start, commit):
        all_doubts.append(doubt)
    if check and check.status == "known-failures" and ctx.settings.known_failures == "hold":
        await require_runnable_check(ctx, check)
    if not found.failure:
        if check and (doubt := await without_guarded_edits(ctx, name, start, commit, check)):
            all_doubts.append(doubt)
        if doubt := await without_edits_to_hooks(ctx, name, start, commit):
            all_doubts.append(doubt)
    # This comes last, as the old test files' results may spare a second check of the start.
    tests = await summary_of(ctx, check, start) if check else None
    if check and check.ok and tests:
        all_doubts += await doubts_about_tests(ctx, check, start, tests)
    return CheckVerdict(commit, check, tuple(all_doubts), tests)


async def checked_until_unchanged(
    ctx: RunContext,
    name: str,
    commit: Oid,
    start: Oid,
    remake: Remake,
    again: object = None,
) -> CheckVerdict:
    """Check the commit. While the check rewrites files, commit them with `remake` and repeat."""
    first = commit
    check = first_check = await run_check(ctx, name, commit, start, again)
    for _ in range(_MAX_REWRITES):
        if not (check and check.rewritten):
            break
        commit = await remake(await tree_of(ctx.git, check.rewritten))
        check = await run_check(ctx, name, commit, start, again)
    if not (check and check.rewritten):
        return CheckVerdict(commit, check)
    paths = [escape_controls(one.path) for one in await changes(ctx.git, commit, check.rewritten)]
    detail = (
        f"`setup` or the check changes {abbreviate_list(paths)} every time that it runs, "
        "so no tree stays as it passed (untrack such files, or have the command restore them)"
    )
    return CheckVerdict(first, first_check, (Doubt(kind="unsettled", detail=detail),))


async def _checked(
    ctx: RunContext, name: str, commit: Oid, start: Oid, doubts: Sequence[Doubt]
) -> CheckVerdict:
    """Check the work. If it is empty or fails, try again with its ignored and large files."""

    async def check(one: Oid) -> CheckVerdict:
        remake = partial(ctx.steps.amend, name, one)
        return await checked_until_unchanged(ctx, check_name(name), one, start, remake)

    git, found = ctx.git, await check(commit)
    generated = found.check.generated if found.check else ()
    doubts = [left for doubt in doubts if (left := doubt.less(generated))]
    is_empty = await tree_of(git, commit) == await tree_of(git, ctx.config.start)
    # The ignored files alone come first, so that a core dump is not taken along with them.
    for kinds in (TAKES["ignored"], TAKES["all"]) if found.failure or is_empty else ():
        wanted = [doubt for doubt in doubts if doubt.kind in kinds]
        if missing := await missing_files(git, commit, wanted):
            tree = await with_changes(git, commit, missing)
            whole = await check(await ctx.steps.amend(name, commit, tree))
            if not whole.failure:
                doubts = [doubt.as_taken() if doubt in wanted else doubt for doubt in doubts]
                return CheckVerdict(whole.commit, whole.check, (*doubts, *whole.doubts))
    if is_empty and not found.failure:
        found = CheckVerdict(commit, found.check)  # what the check alone changes is no result
    return CheckVerdict(found.commit, found.check, (*doubts, *found.doubts))
