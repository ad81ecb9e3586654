"""Running the check: until the tree is unchanged, and again without edits to guarded files.

A failure of the environment ends the run at once, so that no agent is paid to fix it.
"""

import configparser
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from cyberined.errors import CyberineError
from cyberined.git.command import Git
from cyberined.git.commits import commit_tree, tree_of
from cyberined.git.diff import EMPTY_BLOBS, Change, changes, read_file, store_blob, with_changes
from cyberined.git.snapshot import missing_files
from cyberined.judging.guarded_files import (
    MANIFESTS,
    default_guard,
    is_plain_test,
    reached_by,
    run_by_hooks,
)
from cyberined.model.commit_message import fallbacks
from cyberined.model.names import SETTINGS_FILE, Oid
from cyberined.model.selection import TAKES, HoldReason
from cyberined.model.steps import CheckResult, JobResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, last_lines, one_line
from cyberined.workspace.hooks_and_drivers import HookError, NewCommit

_MAX_REWRITES = 3
_FULL_DISK = re.compile(r"No space left on device|ENOSPC|Disk quota exceeded")
_ENVIRONMENT_ERROR = re.compile(
    r"Read-only file system|Cannot allocate memory|Cannot connect to the Docker daemon"
    r"|Could not resolve host|failure in name resolution|Name or service not known|EAI_AGAIN"
    r"|ENOTFOUND|Network is unreachable|Connection refused|ECONNREFUSED"
    r"|\S+: (?:command )?not found$|Error 127$|python[\d.]*: No module named \S+",
    re.MULTILINE,
)


def require_setup(ctx: RunContext, job: JobResult) -> None:
    """Raise if a worktree cannot be made ready even before any agent has changed anything."""
    if job.failure and job.failure.kind == "setup" and job.start == ctx.config.start:
        raise CyberineError(
            f"no agent started: {one_line(job.failure.detail, 600)}",
            hint=f"Fix that, then run `cyberine resume {ctx.run.id}`.",
        )


async def require_runnable_check(ctx: RunContext, check: CheckResult) -> None:
    """Raise if the check could not run, and it was not an agent's change that broke it."""
    if check.status not in ("not-found", "setup-failed"):
        return
    at_start = await ctx.steps.check("check-at-start", ctx.config.start)
    if at_start and at_start.status == check.status:
        raise CyberineError(
            f"{check.phrase()}, at the start commit too: {check.output_tail}",
            hint=f"The agents' work is kept. Fix that, then run `cyberine resume {ctx.run.id}`.",
        )


def names_an_environment_error(output: str) -> bool:
    return bool(_FULL_DISK.search(output) or _ENVIRONMENT_ERROR.search(output))


async def is_environment_failure(ctx: RunContext, failure: CheckResult, start: Oid) -> bool:
    """Say whether no change to the code could help: the same error comes without the work too.

    That the check fails at the start is not enough, as making it pass may be the task.
    """
    await require_runnable_check(ctx, failure)
    if _FULL_DISK.search(failure.output):
        return True
    errors = set(_ENVIRONMENT_ERROR.findall(failure.output))
    if not (errors or failure.status == "timeout"):
        return False
    at_start = await ctx.steps.check("check-at-start", start)
    if at_start is None or at_start.status != failure.status:
        return False
    return failure.status == "timeout" or any(error in at_start.output for error in errors)


async def describe_check_at_start(ctx: RunContext, failures: list[CheckResult]) -> str:
    """Say in a sentence whether the check was failing all along."""
    at_start = await ctx.steps.check("check-at-start", ctx.config.start)
    if at_start is None or not failures:
        return ""
    if at_start.ok:
        return " The check passes at the start commit."
    alike = all(
        (one.status, one.exit_code) == (at_start.status, at_start.exit_code) for one in failures
    )
    return f" The check fails {'the same way' if alike else 'in another way'} at the start commit."


@dataclass(frozen=True)
class CheckVerdict:
    commit: Oid
    """The one that was given, or its replacement with what `setup` and the check rewrote."""
    check: CheckResult | None
    doubts: tuple[HoldReason, ...] = ()

    @property
    def failure(self) -> CheckResult | None:
        return None if self.check is None or self.check.ok else self.check

    @property
    def unsettled(self) -> HoldReason | None:
        return next((doubt for doubt in self.doubts if doubt.kind == "unsettled"), None)


async def verify(
    ctx: RunContext,
    name: str,
    commit: Oid,
    start: Oid | None = None,
    doubts: Sequence[HoldReason] = (),
) -> CheckVerdict:
    """Check the commit; and if it edits what the check or a hook depends on, check it without that.

    `doubts` are those from the collection of its work. They come back less those that are cleared.
    """
    found = await _checked(ctx, name, commit, doubts)
    commit, check, all_doubts = found.commit, found.check, list(found.doubts)
    if await changes(ctx.git, start or ctx.config.base, commit, [SETTINGS_FILE]):
        all_doubts.append(HoldReason(kind="settings", detail=f"it changes {SETTINGS_FILE}"))
    if not found.failure:
        start = start or ctx.config.start
        if doubt := await _without_guarded_edits(ctx, name, start, commit):
            all_doubts.append(doubt)
        if doubt := await _without_edits_to_hooks(ctx, name, start, commit):
            all_doubts.append(doubt)
    return CheckVerdict(commit, check, tuple(all_doubts))


async def checked_until_unchanged(
    ctx: RunContext,
    name: str,
    commit: Oid,
    remake: Callable[[Oid], Awaitable[Oid]],
    again: object = None,
) -> CheckVerdict:
    """Check the commit, and while that rewrites files, the commit that `remake` makes of them."""
    first = commit
    check = first_check = await ctx.steps.check(name, commit, again=again)
    for _ in range(_MAX_REWRITES):
        if not (check and check.rewritten):
            break
        commit = await remake(await tree_of(ctx.git, check.rewritten))
        check = await ctx.steps.check(name, commit, again=again)
    if not (check and check.rewritten):
        return CheckVerdict(commit, check)
    paths = [escape_controls(one.path) for one in await changes(ctx.git, commit, check.rewritten)]
    detail = (
        f"`setup` or the check changes {abbreviate_list(paths)} every time that it runs, "
        "so no tree stays as it passed (untrack such files, or have the command restore them)"
    )
    return CheckVerdict(first, first_check, (HoldReason(kind="unsettled", detail=detail),))


async def _checked(
    ctx: RunContext, name: str, commit: Oid, doubts: Sequence[HoldReason]
) -> CheckVerdict:
    """Check the work. Take the files that were left out, if it is nothing or fails without."""

    async def check(one: Oid) -> CheckVerdict:
        remake = partial(ctx.steps.amend, name, one)
        return await checked_until_unchanged(ctx, f"check-{name}", one, remake)

    git, found = ctx.git, await check(commit)
    doubts = [doubt for doubt in doubts if not _is_made_by(found.check, doubt)]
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


def _is_made_by(check: CheckResult | None, doubt: HoldReason) -> bool:
    """Say whether the check makes the ignored files too, so that they are build output."""
    return bool(check and doubt.paths and set(doubt.paths) <= set(check.generated))


async def _without_guarded_edits(
    ctx: RunContext, name: str, start: Oid, commit: Oid
) -> HoldReason | None:
    if ctx.settings.check is None or not (undo := await _undo_guarded(ctx, start, commit)):
        return None
    second = await ctx.steps.check(f"check-{name}-guarded", await _restored(ctx, commit, undo))
    return _guarded_doubt("the check", undo, second) if second and not second.ok else None


async def _without_edits_to_hooks(
    ctx: RunContext, name: str, start: Oid, commit: Oid
) -> HoldReason | None:
    undo = []
    for change in await changes(ctx.git, start, commit, await run_by_hooks(ctx.repo, start)):
        if PurePosixPath(change.path).name not in MANIFESTS:
            undo.append(change.undone())
        elif restored := await _undo_test_settings(ctx.git, start, commit, change):
            undo.append(restored)
    if not undo:
        return None
    restored_commit = await _restored(ctx, commit, undo)
    tree = await tree_of(ctx.git, restored_commit)

    async def run_hooks() -> CheckResult:
        own = (await ctx.repo.store.read_commit(commit)).message
        messages = [*fallbacks(own), *fallbacks(ctx.request.title)]
        refusal = None
        try:
            for is_merge in (False, True):
                parents = [start, restored_commit] if is_merge else [start]
                branch = f"cyberine/{ctx.run.id}"
                await ctx.steps.run_commit_hooks(
                    NewCommit(tree, parents, messages, branch, is_merge)
                )
        except HookError as error:
            refusal = str(error)
        return CheckResult(
            name=f"hooks-{name}-guarded",
            commit=restored_commit,
            tree=tree,
            command="the commit hooks",
            status="failed" if refusal else "passed",
            exit_code=1 if refusal else 0,
            output=refusal or "",
        )

    result = await ctx.steps.once(("hooks", tree), CheckResult, run_hooks)
    return None if result.ok else _guarded_doubt("the commit hooks", undo, result)


async def _restored(ctx: RunContext, commit: Oid, undo: Sequence[Change]) -> Oid:
    tree = await with_changes(ctx.git, commit, undo)
    return await commit_tree(ctx.git, tree, [commit], "Put the guarded files back\n")


def _guarded_doubt(what: str, undo: Sequence[Change], failure: CheckResult) -> HoldReason:
    paths = tuple(escape_controls(change.path) for change in undo)
    detail = f"it passes {what} only with its own edits to guarded files: {abbreviate_list(paths)}"
    output = last_lines(failure.output, 60)[-4000:] or failure.phrase()
    return HoldReason(kind="guarded", detail=detail, paths=paths, output=output)


async def guarded_changes(ctx: RunContext, start: Oid, commit: Oid) -> list[Change]:
    guard = ctx.settings.guard
    check = ctx.settings.check or ""
    if guard is None:
        guard = (*default_guard(check), *await reached_by(ctx.git, start, check))
    return await changes(ctx.git, start, commit, guard)


async def _undo_guarded(ctx: RunContext, start: Oid, commit: Oid) -> list[Change]:
    """List the changes that put the guarded files back; none if the commit only adds tests."""
    git, guard = ctx.git, ctx.settings.guard
    edits = [
        one for one in await guarded_changes(ctx, start, commit) if not _marks_a_directory(one)
    ]
    in_manifests = []
    if guard is None:
        for change in await changes(git, start, commit, [f"**/{name}" for name in MANIFESTS]):
            if change not in edits and (
                undo := await _undo_test_settings(git, start, commit, change)
            ):
                in_manifests.append(undo)
    if not in_manifests and all(map(_is_just_a_new_test, edits)):
        return []
    return [*(change.undone() for change in edits), *in_manifests]


def _marks_a_directory(change: Change) -> bool:
    """Say whether it is an empty file that a new directory of tests needs."""
    path = PurePosixPath(change.path)
    is_marker = path.name in ("__init__.py", ".gitkeep") and path.parent.name.startswith("test")
    return is_marker and change.added and change.new in EMPTY_BLOBS


def _is_just_a_new_test(change: Change) -> bool:
    return change.added and is_plain_test(change.path)


async def _undo_test_settings(git: Git, start: Oid, commit: Oid, change: Change) -> Change | None:
    old, new = [await read_file(git, side, change.path) or b"" for side in (start, commit)]
    restore = MANIFESTS[PurePosixPath(change.path).name]
    try:
        text = restore(old.decode("utf-8-sig"), new.decode("utf-8-sig"))
    except (ValueError, AttributeError, TypeError, configparser.Error):
        return change.undone()  # what cannot be read in parts goes back as a whole
    if text is None or change.deleted:
        return None if text is None else change.undone()
    return change._replace(new=await store_blob(git, text.encode()))
