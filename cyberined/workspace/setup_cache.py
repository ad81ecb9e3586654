"""Keeping what `setup` built in a worktree for the next job, while its inputs stay the same.

A stale build would make the check test the wrong code, so in doubt nothing is kept.
"""

import json
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.command import GitError
from cyberined.git.diff import changes
from cyberined.git.snapshot import SetupOutputs
from cyberined.model.names import Oid
from cyberined.model.steps import Setup
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.tasks import in_thread
from cyberined.text import escape_glob
from cyberined.workspace.pool import Slot

Stamp = list[int]

_THROWAWAY_OUTPUT = ("build/*/*", "python/*/lib/*/site-packages/*.dist-info")
_MAX_PATHS = 500  # they go into a command line


class _Record(NamedTuple):
    recipe: str
    commit: Oid
    paths: list[str]
    """Untracked files, and ignored directories as a whole."""
    stamps: dict[str, Stamp]


@dataclass(frozen=True)
class SetupCache:
    slot: Slot
    commit: Oid
    setup: Setup | None
    inputs: Sequence[str] | None
    """The files that setup reads. None if they are not known, so that nothing is kept."""
    included: Sequence[str]
    recipe: str
    """All that goes into setup beside the tracked files."""

    @classmethod
    async def of(
        cls, slot: Slot, commit: Oid, setup: Setup | None, included: list[str], cwd: Path
    ) -> Self:
        inputs: Sequence[str] | None = setup.inputs if setup else ()
        if setup and setup.install:
            inputs = None
        copies = await in_thread(sorted, _stamps(slot.repo.root, included))
        recipe = json.dumps([setup and setup.command, os.environ.get("PATH"), str(cwd), copies])
        return cls(slot, commit, setup, inputs, included, recipe)

    async def reset_worktree(self) -> bool:
        """Reset the worktree, and say whether it still holds exactly what setup would make."""
        worktree, record = self.slot.worktree, self._take_record()
        if record and await self._is_still_valid(record):
            await worktree.reset(self.commit, spare=record.paths)
            if await in_thread(_restore, worktree.path, record):
                write_atomically(self._record_path, json.dumps(record))
                return True
        await worktree.reset(self.commit)
        return False

    async def is_unaffected_by_agents(self) -> bool:
        """Say whether setup does here what it does at the run's start commit."""
        start = self.setup and self.setup.start
        if start == self.commit or not start or self.inputs is None:
            return start == self.commit
        return not await changes(self.slot.repo.git, start, self.commit, self.inputs)

    async def save(self, outputs: SetupOutputs, exclude: Collection[str]) -> None:
        """Record what setup made, and the included directories, which take long to copy."""
        # What it built in the job's own directories is gone by the next.
        if (
            self.inputs is None
            or outputs.tree
            or any(any(self.slot.scratch.glob(glob)) for glob in _THROWAWAY_OUTPUT)
        ):
            return
        made = [path for path in outputs.paths if path not in {*self.included, *exclude}]
        paths = made + [path for path in self.included if path.endswith("/")]
        # A setup that leaves nothing here is run for the sake of something else.
        if (made or not self.setup) and 0 < len(paths) <= _MAX_PATHS:
            top = self.slot.worktree.path
            stamps = await in_thread(dict[str, Stamp], _stamps(top, paths))
            record = _Record(self.recipe, self.commit, paths, stamps)
            write_atomically(self._record_path, json.dumps(record))

    def untouched_paths(self) -> list[str] | None:
        """List what is kept, unless a build has changed it, or has added more than caches."""
        with suppress(OSError, ValueError, TypeError):
            record = _Record(*json.loads(self._record_path.read_bytes()))
            found = _stamps(self.slot.worktree.path, record.paths)
            if all(record.stamps.get(name) == one or "/.cache" in name for name, one in found):
                return record.paths
        return None

    @property
    def _record_path(self) -> Path:
        return self.slot.directory / "setup.json"

    def _take_record(self) -> _Record | None:
        """Read and remove the record, so that an interrupted reset leaves none."""
        try:
            return _Record(*json.loads(self._record_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        finally:
            self._record_path.unlink(missing_ok=True)

    async def _is_still_valid(self, record: _Record) -> bool:
        if self.inputs is None or record.recipe != self.recipe:
            return False
        outputs = (escape_glob(path.rstrip("/")) for path in record.paths)
        globs = [*self.inputs, "**/.gitignore", *outputs]
        with suppress(GitError):  # the earlier commit may have been pruned
            return not await changes(self.slot.repo.git, record.commit, self.commit, globs)
        return False


def _restore(worktree: Path, record: _Record) -> bool:
    """Remove what jobs have added, such as caches. Say whether all the rest is untouched."""
    found = dict(_stamps(worktree, record.paths))
    if any(found.get(name) != stamp for name, stamp in record.stamps.items()):
        return False
    for name in found.keys() - record.stamps.keys():
        remove_tree(worktree / name)
    return True


def _stamps(worktree: Path, paths: Iterable[str]) -> Iterator[tuple[str, Stamp]]:
    pending = [path.rstrip("/") for path in paths]
    while pending:
        name = pending.pop()
        with suppress(OSError):
            status = os.lstat(f"{worktree}/{name}")
            if stat.S_ISDIR(status.st_mode):
                yield name, [status.st_mode]
                pending += (f"{name}/{inner}" for inner in os.listdir(f"{worktree}/{name}"))  # noqa: PTH208
            else:
                # A file that is linked from a package cache gets a new ctime with each new link.
                changed = status.st_ctime_ns if status.st_nlink == 1 else status.st_mtime_ns
                yield name, [status.st_mode, status.st_size, status.st_ino, changed]
