"""The check, and whether it was passed honestly."""

import configparser
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from cyberined.git.changes import (
    EMPTY_BLOBS,
    Change,
    changes,
    read_file,
    store_blob,
    with_changes,
)
from cyberined.git.command import Git
from cyberined.git.history import commit_tree, tree_of
from cyberined.git.left_out import missing_files
from cyberined.judging.check_scripts import reached_by
from cyberined.judging.guarded_files import default_guard, is_plain_test
from cyberined.judging.hook_files import run_by_hooks
from cyberined.judging.manifests import MANIFESTS
from cyberined.model.commit_message import fallbacks
from cyberined.model.decision import TAKES, Doubt
from cyberined.model.ids import Oid
from cyberined.model.names import SETTINGS_FILE
from cyberined.model.outcomes import Check
from cyberined.runs.steps import Steps
from cyberined.text import harmless, some_of
from cyberined.workers.git_jobs import HookError, NewCommit

_MAX_REWRITES = 3


@dataclass(frozen=True)
class Examination:
    commit: Oid
    """The one that was given, or its replacement with what `setup` and the check rewrote."""
    check: Check | None
    doubts: tuple[Doubt, ...] = ()

    @property
    def failure(self) -> Check | None:
        return None if self.check is None or self.check.ok else self.check

    @property
    def unsettled(self) -> Doubt | None:
        return next((doubt for doubt in self.doubts if doubt.kind == "unsettled"), None)


async def examine(
    steps: Steps, name: str, commit: Oid, start: Oid | None = None, doubts: Sequence[Doubt] = ()
) -> Examination:
    """Check the commit; and if it edits what the check or a hook rests on, check it without that.

    `doubts` are those from the collection of its work. They come back less those that are cleared.
    """
    found = await _checked(steps, name, commit, doubts)
    commit, check, all_doubts = found.commit, found.check, list(found.doubts)
    if await changes(steps.git, start or steps.brief.base, commit, [SETTINGS_FILE]):
        all_doubts.append(Doubt(kind="settings", detail=f"it changes {SETTINGS_FILE}"))
    if not found.failure:
        start = start or steps.brief.start
        if doubt := await _without_guarded_edits(steps, name, start, commit):
            all_doubts.append(doubt)
        if doubt := await _without_edits_to_hooks(steps, name, start, commit):
            all_doubts.append(doubt)
    return Examination(commit, check, tuple(all_doubts))


async def checked_until_unchanged(
    steps: Steps,
    name: str,
    commit: Oid,
    remake: Callable[[Oid], Awaitable[Oid]],
    again: object = None,
) -> Examination:
    """Check the commit, and while that rewrites files, the commit that `remake` makes of them."""
    first = commit
    check = first_check = await steps.check(name, commit, again=again)
    for _ in range(_MAX_REWRITES):
        if not (check and check.rewritten):
            break
        commit = await remake(await tree_of(steps.git, check.rewritten))
        check = await steps.check(name, commit, again=again)
    if not (check and check.rewritten):
        return Examination(commit, check)
    paths = [harmless(one.path) for one in await changes(steps.git, commit, check.rewritten)]
    detail = (
        f"`setup` or the check changes {some_of(paths)} every time that it runs, so no tree stays "
        "as it passed (untrack such files, or have the command restore them)"
    )
    return Examination(first, first_check, (Doubt(kind="unsettled", detail=detail),))


async def _checked(steps: Steps, name: str, commit: Oid, doubts: Sequence[Doubt]) -> Examination:
    """Check the work. Take the files that were left out, if it is nothing or fails without."""

    async def check(one: Oid) -> Examination:
        remake = partial(steps.amend, name, one)
        return await checked_until_unchanged(steps, f"check-{name}", one, remake)

    git, found = steps.git, await check(commit)
    doubts = [doubt for doubt in doubts if not _is_made_by(found.check, doubt)]
    is_empty = await tree_of(git, commit) == await tree_of(git, steps.brief.start)
    # The ignored files alone come first, so that a core dump is not taken along with them.
    for kinds in (TAKES["ignored"], TAKES["all"]) if found.failure or is_empty else ():
        wanted = [doubt for doubt in doubts if doubt.kind in kinds]
        if missing := await missing_files(git, commit, wanted):
            tree = await with_changes(git, commit, missing)
            whole = await check(await steps.amend(name, commit, tree))
            if not whole.failure:
                doubts = [doubt.as_taken() if doubt in wanted else doubt for doubt in doubts]
                return Examination(whole.commit, whole.check, (*doubts, *whole.doubts))
    if is_empty and not found.failure:
        found = Examination(commit, found.check)  # what the check alone changes is no result
    return Examination(found.commit, found.check, (*doubts, *found.doubts))


def _is_made_by(check: Check | None, doubt: Doubt) -> bool:
    """Ignored files that the check makes as well are build output."""
    return bool(check and doubt.paths and set(doubt.paths) <= set(check.generated))


async def _without_guarded_edits(steps: Steps, name: str, start: Oid, commit: Oid) -> Doubt | None:
    if steps.settings.check is None or not (undo := await _undo_guarded(steps, start, commit)):
        return None
    second = await steps.check(f"check-{name}-guarded", await _restored(steps, commit, undo))
    return _guarded_doubt("the check", undo) if second and not second.ok else None


async def _without_edits_to_hooks(steps: Steps, name: str, start: Oid, commit: Oid) -> Doubt | None:
    undo = []
    for change in await changes(steps.git, start, commit, await run_by_hooks(steps.repo, start)):
        if PurePosixPath(change.path).name not in MANIFESTS:
            undo.append(change.undone())
        elif restored := await _undo_test_settings(steps.git, start, commit, change):
            undo.append(restored)
    if not undo:
        return None
    restored_commit = await _restored(steps, commit, undo)
    tree = await tree_of(steps.git, restored_commit)

    async def run_hooks() -> Check:
        own = (await steps.repo.store.read_commit(commit)).message
        messages = [*fallbacks(own), *fallbacks(steps.request.title)]
        refusal = None
        try:
            for is_merge in (False, True):
                parents = [start, restored_commit] if is_merge else [start]
                branch = f"cyberine/{steps.run.id}"
                await steps.run_commit_hooks(NewCommit(tree, parents, messages, branch, is_merge))
        except HookError as error:
            refusal = str(error)
        return Check(
            name=f"hooks-{name}-guarded",
            commit=restored_commit,
            tree=tree,
            command="the commit hooks",
            status="failed" if refusal else "passed",
            exit_code=1 if refusal else 0,
            output=refusal or "",
        )

    passed = (await steps.once(("hooks", tree), Check, run_hooks)).ok
    return None if passed else _guarded_doubt("the commit hooks", undo)


async def _restored(steps: Steps, commit: Oid, undo: Sequence[Change]) -> Oid:
    tree = await with_changes(steps.git, commit, undo)
    return await commit_tree(steps.git, tree, [commit], "Put the guarded files back\n")


def _guarded_doubt(what: str, undo: Sequence[Change]) -> Doubt:
    paths = some_of([harmless(change.path) for change in undo])
    detail = f"it passes {what} only with its own edits to guarded files: {paths}"
    return Doubt(kind="guarded", detail=detail)


async def guarded_changes(steps: Steps, start: Oid, commit: Oid) -> list[Change]:
    guard = steps.settings.guard
    check = steps.settings.check or ""
    if guard is None:
        guard = (*default_guard(check), *await reached_by(steps.git, start, check))
    return await changes(steps.git, start, commit, guard)


async def _undo_guarded(steps: Steps, start: Oid, commit: Oid) -> list[Change]:
    """The changes that put the guarded files back; none if the commit only adds tests."""
    git, guard = steps.git, steps.settings.guard
    edits = [one for one in await guarded_changes(steps, start, commit) if not _marks_a_folder(one)]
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


def _marks_a_folder(change: Change) -> bool:
    """An empty file that a new folder of tests needs. Elsewhere it could shadow a package."""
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
