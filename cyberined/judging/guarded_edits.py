"""Checking work again without its own edits to the files that define the check or the hooks."""

import configparser
import re
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from pathlib import PurePosixPath
from typing import NamedTuple
from xml.parsers.expat import ExpatError

from cyberined.git.command import Git
from cyberined.git.commits import commit_tree, tree_of
from cyberined.git.diff import (
    EMPTY_BLOBS,
    Change,
    changes,
    files_matching,
    read_blob,
    read_files,
    store_blob,
    with_changes,
)
from cyberined.judging.baseline import run_check, tests_at
from cyberined.judging.build_scripts import FileEdits
from cyberined.judging.guarded_files import (
    LIKELY_GUARDED,
    default_guard,
    defines_tests,
    is_likely_product,
    is_plain_test,
    reached_by,
    run_by_hooks,
)
from cyberined.judging.manifests import is_build_script, is_manifest, restorer_of
from cyberined.judging.side_effects import may_affect_other_tests, only_adds_tests
from cyberined.model.commit_message import fallbacks
from cyberined.model.doubts import Doubt
from cyberined.model.evidence import FailedTest
from cyberined.model.names import Oid
from cyberined.model.steps import CheckResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, escape_glob, last_lines
from cyberined.workspace.hooks_and_drivers import HookError, NewCommit


class _Restoration(NamedTuple):
    undo: list[Change]
    """The changes that put the guarded files back."""
    files: list[str]
    """The test files that are enough to run then. Empty if it takes the whole check."""
    only_adds: bool


async def _restoration(ctx: RunContext, start: Oid, commit: Oid) -> _Restoration | None:
    """Return the plan for a commit, which the early tests and the verdict share."""
    planning = partial(_plan_restoration, ctx, start, commit)
    return await ctx.steps.shared(("restoration", start, commit), planning)


async def _plan_restoration(ctx: RunContext, start: Oid, commit: Oid) -> _Restoration | None:
    """Work out how to check the work without its edits to guarded files, if that is needed."""
    if ctx.settings.check is None:
        return None
    git, guarded = ctx.git, await guarded_changes(ctx, start, commit)
    every = await changes(git, start, commit)
    manifests = [
        one
        for one in (every if ctx.settings.guard is None else ())
        if restorer_of(one.path) and (one not in guarded or _builds_tests(one.path))
    ]
    edits = [one for one in guarded if one not in manifests and not _marks_a_directory(one)]
    added = [one.path for one in every if one.added]
    deleted = [one.path for one in every if one.deleted and one not in guarded]

    async def in_manifests(withdrawn: Sequence[str]) -> list[Change]:
        files = FileEdits(added, deleted, withdrawn)
        undo = [await _undo_test_settings(git, start, commit, one, files) for one in manifests]
        return [change for change in undo if change]

    loosened = await in_manifests(())
    older = [change.path for change in edits if not change.added]
    are_plain = not loosened and all(is_plain_test(change.path) for change in edits)
    texts = [
        (change.path, await read_blob(git, change.old), await read_blob(git, change.new))
        for change in (edits if are_plain else ())
    ]
    is_contained = are_plain and not any(starmap(may_affect_other_tests, texts))
    if is_contained and all(only_adds_tests(*one) for one in texts if one[0] in older):
        return None
    # A build script must not list the new tests that are taken out.
    withdrawn = [change.path for change in edits if change.added]
    undo = [change.undone() for change in edits]
    undo += await in_manifests(withdrawn) if withdrawn else loosened
    can_run_alone = is_contained and await _can_run_alone(ctx, start, older)
    return _Restoration(undo, older if can_run_alone else [], only_adds=are_plain and not older)


def _builds_tests(path: str) -> bool:
    """Say whether a guarded manifest is part of the build, and not a test's input."""
    is_data = re.search(r"fixture|data|golden|expected|snapshot|resources", path)
    return is_build_script(path) and not is_data


async def _can_run_alone(ctx: RunContext, start: Oid, paths: list[str]) -> bool:
    """Say whether running the files shows all that they affect, which is not so for a helper."""
    if not ctx.settings.check_files:
        return False
    texts = await read_files(ctx.git, [(start, path) for path in paths])
    if not all(defines_tests(text or b"") for text in texts):
        return False
    files = [PurePosixPath(path) for path in paths]
    names = "|".join(re.escape(file.stem) for file in files)
    statement = (
        rf"(import|from|require|mod|extends)[ (](.*[^[:alnum:]_])?({names})([^[:alnum:]_]|$)"
    )
    kinds = {f":(top,glob)**/*{escape_glob(file.suffix)}" for file in files}
    return bool((await ctx.git.run("grep", "-qE", statement, start, "--", *kinds, ok=(0, 1))).code)


async def start_restored_tests(ctx: RunContext, name: str, start: Oid, commit: Oid) -> None:
    """Run the restored test files beside the whole check, if they are all that has to run."""
    if (plan := await _restoration(ctx, start, commit)) and plan.files:
        restored = await _restored(ctx, commit, plan.undo)
        await ctx.steps.check(f"check-{name}-guarded", restored, files=plan.files)


async def without_guarded_edits(
    ctx: RunContext, name: str, start: Oid, commit: Oid, own: CheckResult
) -> Doubt | None:
    if (plan := await _restoration(ctx, start, commit)) is None:
        return None
    name, restored = f"check-{name}-guarded", await _restored(ctx, commit, plan.undo)

    def new_failures(check: CheckResult) -> list[FailedTest]:
        if own.status == "passed" and check.status != "passed":
            return list(check.failed_tests)  # its edits may have hidden them from the exit code
        return check.failures_beyond(own.tests)

    def is_no_worse(check: CheckResult) -> bool:
        # Without the tests that were added, a check may fail for want of any.
        is_explained = check.status == "failed" and (check.failed_tests or plan.only_adds)
        return bool(check.ok or is_explained) and not new_failures(check)

    if plan.files and (alone := await ctx.steps.check(name, restored, files=plan.files)):
        if is_no_worse(alone):
            return None
        # The files may be some that the check leaves out, or that cannot run by themselves.
        before = await tests_at(ctx, start, own)
        if before and set(before.passed) & {test.name for test in new_failures(alone)}:
            again = await ctx.steps.check(name, restored, again="flaky", files=plan.files)
            return (
                None
                if not again or is_no_worse(again)
                else _guarded_doubt("the check", plan.undo, again)
            )
    whole = await run_check(ctx, name, restored, start)
    if whole is None or is_no_worse(whole):
        return None
    return _guarded_doubt("the check", plan.undo, whole)


async def without_edits_to_hooks(
    ctx: RunContext, name: str, start: Oid, commit: Oid
) -> Doubt | None:
    undo = []
    for change in await changes(ctx.git, start, commit, await run_by_hooks(ctx.repo, start)):
        if not is_manifest(change.path):
            undo.append(change.undone())
        elif restored := await _undo_test_settings(ctx.git, start, commit, change, FileEdits()):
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
                topic_branch = f"cyberine/{ctx.run.id}"
                await ctx.steps.run_commit_hooks(
                    NewCommit(tree, parents, messages, ctx.config.target, is_merge, topic_branch)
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


def _guarded_doubt(what: str, undo: Sequence[Change], failure: CheckResult) -> Doubt:
    paths = tuple(escape_controls(change.path) for change in undo)
    detail = f"it passes {what} only with its own edits to guarded files: {abbreviate_list(paths)}"
    tests = "\n\n".join(f"{test.name}\n{test.message}" for test in failure.failed_tests[:10])
    output = tests[:4000] or last_lines(failure.output, 60)[-4000:] or failure.phrase()
    return Doubt(kind="guarded", detail=detail, paths=paths, output=output)


async def guarded_changes(ctx: RunContext, start: Oid, commit: Oid) -> list[Change]:
    if ctx.settings.guard is not None:
        return await changes(ctx.git, start, commit, ctx.settings.guard)
    check = ctx.settings.check or ""
    guard = (*default_guard(check), *await reached_by(ctx.git, start, check))
    found = await changes(ctx.git, start, commit, (*guard, *LIKELY_GUARDED))
    if any(is_likely_product(one.path) for one in found):
        certain = await changes(ctx.git, start, commit, guard)
        return [one for one in found if one in certain or not is_likely_product(one.path)]
    return found


def _marks_a_directory(change: Change) -> bool:
    """Say whether it is an empty file that a new directory of tests needs."""
    path = PurePosixPath(change.path)
    is_marker = path.name in ("__init__.py", ".gitkeep") and path.parent.name.startswith("test")
    return is_marker and change.added and change.new in EMPTY_BLOBS


async def _undo_test_settings(
    git: Git, start: Oid, commit: Oid, change: Change, files: FileEdits
) -> Change | None:
    """Return the change that puts back what a manifest says about the check, if that is edited."""
    restore = restorer_of(change.path)
    assert restore
    if is_build_script(change.path) and (change.added or change.deleted):
        directory = PurePosixPath(change.path).parent
        inside = [f"{escape_glob(str(directory))}/**"]
        is_new_part = (
            change.added and directory.name and not await files_matching(git, start, inside)
        )
        return None if is_new_part else change.undone()
    old, new = [await read_blob(git, blob) for blob in (change.old, change.new)]
    # Source code may be in any encoding, and must not go back as a whole for that.
    errors = "strict" if is_manifest(change.path) else "surrogateescape"
    try:
        text = restore(old.decode("utf-8-sig", errors), new.decode("utf-8-sig", errors), files)
    except (ValueError, AttributeError, TypeError, configparser.Error, ExpatError):
        return change.undone()  # what cannot be read in parts goes back as a whole
    if text is None or change.deleted:
        return None if text is None else change.undone()
    return change._replace(new=await store_blob(git, text.encode(errors=errors)))
