"""The check, and whether it was passed honestly."""

import configparser
from dataclasses import dataclass
from pathlib import PurePosixPath

from cyberined.git.changes import EMPTY_BLOBS, Change, changes, read_file, store_blob, with_changes
from cyberined.git.command import Git
from cyberined.git.history import commit_tree
from cyberined.judging.check_scripts import reached_by
from cyberined.judging.guarded_files import default_guard, is_plain_test
from cyberined.judging.manifests import MANIFESTS
from cyberined.model.decision import Doubt
from cyberined.model.ids import Oid
from cyberined.model.names import SETTINGS_FILE
from cyberined.model.outcomes import Check
from cyberined.runs.steps import Steps
from cyberined.text import harmless, some_of


@dataclass(frozen=True)
class Examination:
    check: Check | None
    doubts: tuple[Doubt, ...] = ()

    @property
    def failure(self) -> Check | None:
        return None if self.check is None or self.check.ok else self.check


async def examine(steps: Steps, name: str, commit: Oid, start: Oid | None = None) -> Examination:
    """Check the commit; and if it edits what the check rests on, check it without those edits."""
    check = await steps.check(f"check-{name}", commit)
    doubts = []
    if await changes(steps.git, start or steps.brief.base, commit, [SETTINGS_FILE]):
        doubts.append(Doubt(kind="settings", detail=f"it changes {SETTINGS_FILE}"))
    if (
        check
        and check.ok
        and (undo := await _undo_guarded(steps, start or steps.brief.start, commit))
    ):
        tree = await with_changes(steps.git, commit, undo)
        guarded = await commit_tree(steps.git, tree, [commit], "Put the guarded files back\n")
        second = await steps.check(f"check-{name}-guarded", guarded)
        if second and not second.ok:
            paths = some_of([harmless(change.path) for change in undo])
            detail = f"it passes the check only with its own edits to guarded files: {paths}"
            doubts.append(Doubt(kind="guarded", detail=detail))
    return Examination(check, tuple(doubts))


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
