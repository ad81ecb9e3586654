"""Keeping what `setup` built in a worktree for the next job, and nothing that a job did to it."""

import asyncio
import json
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.changes import changes
from cyberined.git.command import GitError
from cyberined.git.snapshot import Provided
from cyberined.model.ids import Oid
from cyberined.model.orders import Setup
from cyberined.system.folders import remove_tree, write_atomically
from cyberined.text import literal
from cyberined.workers.pool import Slot
from cyberined.workers.setup_inputs import inputs_of

Stamp = list[int]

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
        if setup and inputs is None:
            inputs = await inputs_of(slot.repo.git, commit, setup.command)
        copies = await asyncio.to_thread(sorted, _stamps(slot.repo.root, included))
        recipe = json.dumps([setup and setup.command, os.environ.get("PATH"), str(cwd), copies])
        return cls(slot, commit, setup, inputs, included, recipe)

    async def reset_worktree(self) -> bool:
        """Reset it to the commit, and say whether it still holds just what setup would make."""
        worktree, record = self.slot.worktree, self._take_record()
        if record and await self._still_fits(record):
            await worktree.reset(self.commit, spare=record.paths)
            if await asyncio.to_thread(_restore, worktree.path, record):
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

    async def save(self, provided: Provided, but: Collection[str]) -> None:
        """Record what setup made, and the included directories, which take long to copy."""
        # What it built in the job's own directories is gone by the next.
        if self.inputs is None or provided.tree or any(self.slot.scratch.glob("build/*/*")):
            return
        made = [path for path in provided.paths if path not in {*self.included, *but}]
        paths = made + [path for path in self.included if path.endswith("/")]
        # A setup that leaves nothing here is run for the sake of something else.
        if (made or not self.setup) and 0 < len(paths) <= _MAX_PATHS:
            top = self.slot.worktree.path
            stamps = await asyncio.to_thread(dict[str, Stamp], _stamps(top, paths))
            record = _Record(self.recipe, self.commit, paths, stamps)
            write_atomically(self._record_path, json.dumps(record))

    @property
    def _record_path(self) -> Path:
        return self.slot.folder / "setup.json"

    def _take_record(self) -> _Record | None:
        """Read and remove it, so that a reset which is interrupted leaves none."""
        try:
            return _Record(*json.loads(self._record_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        finally:
            self._record_path.unlink(missing_ok=True)

    async def _still_fits(self, record: _Record) -> bool:
        if self.inputs is None or record.recipe != self.recipe:
            return False
        outputs = (literal(path.rstrip("/")) for path in record.paths)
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
