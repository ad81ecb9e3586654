"""Checking work again without its own edits to the files that define the check or the hooks.

The rule: the check must also pass with the guarded files as they were. If there is a reviewer, new
tests and edits that only list a new file may stay, because the reviewer is shown them. If there is
none, the work may take nothing out of its tests, as nobody would see that.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from cyberined.git.command import Git
from cyberined.git.commits import commit_tree, tree_of
from cyberined.git.diff import Change, changes, list_files, read_blob, with_changes
from cyberined.judging.baseline import check_at, run_check
from cyberined.judging.guarded_files import (
    BUILD_SCRIPTS,
    SETTINGS,
    has_checking_name,
    is_plain_test,
    is_test,
    mentioned_scripts,
    only_adds,
    only_lists,
    run_by_hooks,
)
from cyberined.judging.manifests import is_manifest, undo_check_settings
from cyberined.model.check_reply import check_name
from cyberined.model.commit_message import fallbacks
from cyberined.model.doubts import Doubt
from cyberined.model.names import Oid
from cyberined.model.steps import CheckResult
from cyberined.runs.context import RunContext
from cyberined.text import abbreviate_list, escape_controls, last_lines
from cyberined.workspace.build_caches import CACHED_SOURCES
from cyberined.workspace.hooks_and_drivers import HookError, NewCommit


@dataclass(frozen=True)
class GuardedEdits:
    """A commit's edits to guarded files, by kind."""

    every: list[Change]
    """All of the commit's changes, guarded or not."""
    tests: list[Change]
    """Tests, their helpers and their data."""
    settings: list[Change]
    """The settings of the check's tools."""
    builds: list[Change]
    """The build scripts."""
    manifests: list[Change]
    """Changes that put the old settings for the check back into the commit's manifests."""
    scripts: list[list[Change]]
    """Each script that the check mentions, after the edited scripts that lead to it."""

    @classmethod
    async def of(cls, ctx: RunContext, start: Oid, commit: Oid) -> "GuardedEdits":
        finding = partial(_find_guarded_edits, ctx, start, commit)
        return await ctx.steps.shared(("guarded edits", start, commit), finding)

    @property
    def paths(self) -> list[str]:
        groups = (self.tests, self.settings, self.builds, self.manifests, *self.scripts)
        return sorted({change.path for group in groups for change in group})


async def guarded_changes(ctx: RunContext, start: Oid, commit: Oid) -> list[Change]:
    """List the edits that make up a commit's tests, for running those on other code."""
    edits = await GuardedEdits.of(ctx, start, commit)
    builds = [one for one in edits.builds if is_test(one.path)]
    scripts = [one for *_, one in edits.scripts if has_checking_name(one.path)]
    return [*edits.tests, *edits.settings, *builds, *scripts]


async def _find_guarded_edits(ctx: RunContext, start: Oid, commit: Oid) -> GuardedEdits:
    matching = partial(changes, ctx.git, start, commit)
    guard, check = ctx.settings.guard, ctx.settings.check
    every = await matching()
    tests = [one for one in every if is_test(one.path)]
    listed = await matching((*SETTINGS, *BUILD_SCRIPTS) if guard is None else guard)
    builds = [one for one in await matching(BUILD_SCRIPTS if listed else ()) if one in listed]
    if guard is not None:
        tests = [one for one in tests if one in listed and one not in builds]
        settings = [one for one in listed if one not in tests and one not in builds]
        return GuardedEdits(every, tests, settings, builds, [], [])
    tests = [one for one in tests if one not in listed]
    others = [one for one in every if one not in tests and one not in listed]
    undone = [await undo_check_settings(ctx.git, one) for one in others if is_manifest(one.path)]
    edited = {one.path: one for one in others if not (one.added or is_manifest(one.path))}
    finding = partial(mentioned_scripts, ctx.git, start, check or "")
    mentioned = await ctx.steps.shared(("scripts", start), finding) if check and edited else {}
    # A script that only lists new tests cannot run without them, so it goes back with them.
    new_tests = _stems(one for one in tests if one.added)
    for path in sorted(mentioned.keys() & edited.keys()) if new_tests else ():
        if only_lists(*await _texts(ctx.git, edited[path]), new_tests, set()):
            listed.append(edited.pop(path))
    return GuardedEdits(
        every=every,
        tests=tests,
        settings=[one for one in listed if one not in builds],
        builds=builds,
        manifests=[one for one in undone if one],
        scripts=[
            [edited[path] for path in (*callers, script) if path in edited]
            for script, callers in mentioned.items()
            if script in edited
        ],
    )


def start_restored_tests(ctx: RunContext, name: str, start: Oid, commit: Oid) -> asyncio.Task[bool]:
    """Run the old test files beside the whole check, if they are all that has to run.

    The task says whether one of their tests has failed. While rivals or other items need the
    processors, tests that must be compiled wait for the whole check instead, and use its build.
    """

    async def run() -> bool:
        if not (ctx.may_check_ahead and _may_run_old_tests_alone(ctx)):
            return False
        edits, contest = await GuardedEdits.of(ctx, start, commit), ctx.work.contest
        if (ctx.run.item or (contest and contest.has_rivals)) and _compiled_tests(ctx, edits):
            return False
        undo = await _not_left_to_the_reviewer(ctx, edits, next(_restorations(edits)))
        check = await _old_tests_alone(ctx, _guarded_check_name(name), commit, undo)
        return bool(check and check.failed_tests)

    return ctx.steps.in_background(("restored", commit), run)


def _guarded_check_name(work: str) -> str:
    return check_name(f"{work}-guarded")


def _compiled_tests(ctx: RunContext, edits: GuardedEdits) -> list[Change]:
    """List the edits to tests whose compiling the build caches can spare."""
    tests = edits.tests if ctx.settings.incremental else ()
    return [one for one in tests if one.path.endswith(CACHED_SOURCES)]


async def without_guarded_edits(
    ctx: RunContext, name: str, start: Oid, commit: Oid, own: CheckResult
) -> Doubt | None:
    """Return a doubt if the commit passes the check only with its edits to guarded files."""
    name, edits = _guarded_check_name(name), await GuardedEdits.of(ctx, start, commit)

    async def failure_with(undo: Sequence[Change]) -> CheckResult | None:
        alone = await _old_tests_alone(ctx, name, commit, undo)
        if not undo or (alone and alone.has_results and alone.passes_every_test):
            return None
        # An undone edit may have tainted the work's caches. So those are used only if every
        # such edit is to a compiled test, which the reviewer sees.
        seen = _compiled_tests(ctx, edits) if ctx.settings.has_reviewer else []
        built_on = [commit] if all(one.undone() in seen for one in undo) else []
        restored = await _restored(ctx, commit, undo)
        check = await run_check(ctx, name, restored, start, built_on=built_on)
        if check is None or await _lacks_only_tests(ctx, start, edits, check, undo):
            return None
        # The edits may hide from the exit code a failure that was there at the start.
        is_as_good = check.status in ("passed", own.status)
        return None if is_as_good and not check.failures_beyond(own.tests) else check

    for undo in _restorations(edits):
        # What stays may need what goes back, as a new test needs a new helper. So if the partial
        # restoration fails, the complete one decides.
        fewer = await _not_left_to_the_reviewer(ctx, edits, undo)
        if (failure := await failure_with(fewer)) and (fewer == undo or await failure_with(undo)):
            return _guarded_doubt("the check", fewer, failure)
    return None if ctx.settings.has_reviewer else await _taken_out(ctx, edits, own)


async def _taken_out(ctx: RunContext, edits: GuardedEdits, own: CheckResult) -> Doubt | None:
    """Return a doubt if the edits delete or rewrite any part of a test.

    Without results for single tests, nothing would show that a test no longer runs. Then a moved
    test counts too, and so does a removal from any other guarded file.
    """
    if own.tests:
        moved = {one.new for one in edits.tests if one.added}
        files = [one for one in edits.tests if not (one.deleted and one.old in moved)]
    else:
        files = [*edits.tests, *edits.settings, *edits.builds, *map(Change.undone, edits.manifests)]
        scripts = (one for *_, one in edits.scripts)
        files += [one for one in scripts if has_checking_name(one.path) or one.path in own.command]
    lessened = [one for one in files if not only_adds(*await _texts(ctx.git, one))]
    paths = tuple(escape_controls(one.path) for one in lessened)
    detail = f"with no reviewer, it takes something out of guarded files: {abbreviate_list(paths)}"
    return Doubt(kind="guarded", detail=detail, paths=paths) if paths else None


def _restorations(edits: GuardedEdits) -> Iterator[list[Change]]:
    """Yield each set of changes with which the check must pass.

    A script that the check mentions may be the product, and putting that back would hide its fault
    from the restored tests. So each goes back in a check of its own, with only its callers.
    """
    undo = [one.undone() for one in (*edits.settings, *edits.tests, *edits.builds)]
    undo += edits.manifests
    yield undo
    for scripts in edits.scripts:
        yield [*undo, *(script.undone() for script in scripts)]


async def _not_left_to_the_reviewer(
    ctx: RunContext, edits: GuardedEdits, undo: list[Change]
) -> list[Change]:
    """Drop from a restoration the new tests, and the edits that only list new or removed files."""
    if not (undo and ctx.settings.has_reviewer):
        return undo
    every, tests = edits.every, {one.path: one for one in edits.tests}
    added = [PurePosixPath(one.path) for one in every if one.added]
    new_names = {name for file in added for name in (file.stem, file.parent.name) if name}
    old_names = _stems(one for one in every if one.deleted and one.path not in tests)

    async def stays(edit: Change) -> bool:
        if test := tests.get(edit.path):
            return test.added
        if edit.added or edit.deleted:
            # A subdirectory's build script comes and goes with its sources.
            sources = (one for one in every if one != edit and one.added == edit.added)
            directory = PurePosixPath(edit.path).parent
            has_sources = any(directory in PurePosixPath(one.path).parents for one in sources)
            return edit in edits.builds and bool(directory.name) and has_sources
        is_whole = edit.undone() not in edits.manifests
        return is_whole and only_lists(*await _texts(ctx.git, edit), new_names, old_names)

    return [change for change in undo if not await stays(change.undone())]


def _stems(files: Iterable[Change]) -> set[str]:
    return {PurePosixPath(one.path).stem for one in files}


async def _texts(git: Git, edit: Change) -> tuple[str, str]:
    old, new = await read_blob(git, edit.old), await read_blob(git, edit.new)
    return old.decode(errors="backslashreplace"), new.decode(errors="backslashreplace")


def _may_run_old_tests_alone(ctx: RunContext) -> bool:
    """Say whether test files can run by themselves, and a reviewer sees all other edits."""
    return bool(ctx.settings.check_files) and ctx.settings.has_reviewer


async def _old_tests_alone(
    ctx: RunContext, name: str, commit: Oid, undo: Sequence[Change]
) -> CheckResult | None:
    """Run only the restored files. Return None if that cannot stand for a whole check."""
    are_plain_tests = all(is_plain_test(one.path) and not one.deleted for one in undo)
    if not (undo and are_plain_tests and _may_run_old_tests_alone(ctx)):
        return None
    restored, files = await _restored(ctx, commit, undo), [one.path for one in undo]
    return await ctx.steps.check(name, restored, files=files, built_on=[commit])


async def _lacks_only_tests(
    ctx: RunContext, start: Oid, edits: GuardedEdits, check: CheckResult, undo: Sequence[Change]
) -> bool:
    """Say whether the check fails because the work has written the project's first tests."""
    if check.ok or check.failed_tests or any(one.undone() not in edits.tests for one in undo):
        return False
    if any(map(is_test, await list_files(ctx.git, start))):
        return False
    at_start = await check_at(ctx, start)
    return bool(at_start and at_start.exit_code == check.exit_code)


async def without_edits_to_hooks(
    ctx: RunContext, name: str, start: Oid, commit: Oid
) -> Doubt | None:
    """Return a doubt if the commit passes the commit hooks only with its own edits to them."""
    undo = []
    for change in await changes(ctx.git, start, commit, await run_by_hooks(ctx.repo, start)):
        if not is_manifest(change.path):
            undo.append(change.undone())
        elif restored := await undo_check_settings(ctx.git, change):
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
