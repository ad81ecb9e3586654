"""Keeping what `setup` built in a worktree for the next job, and nothing that a job did to it."""

import asyncio
import json
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.changes import changes
from cyberined.git.command import GitError
from cyberined.git.history import tree_of
from cyberined.git.snapshot import note_provided
from cyberined.model.ids import Oid
from cyberined.model.orders import Setup
from cyberined.system.folders import remove_tree, write_atomically
from cyberined.text import literal
from cyberined.workers.pool import Slot
from cyberined.workers.setup_inputs import inputs_of

Stamp = list[int]

_MOST_PATHS = 500  # they go into a command line


class _Made(NamedTuple):
    recipe: str
    commit: Oid
    paths: list[str]
    """Untracked files, and ignored folders as a whole."""
    stamps: dict[str, Stamp]


@dataclass(frozen=True)
class Warmth:
    slot: Slot
    commit: Oid
    inputs: Sequence[str] | None
    """None if nothing is to be kept."""
    included: Sequence[str]
    recipe: str
    """All that goes into setup beside the tracked files."""

    @classmethod
    async def of(cls, slot: Slot, commit: Oid, setup: Setup | None, included: list[str]) -> Self:
        inputs: Sequence[str] | None = setup.inputs if setup else None
        if setup and inputs is None:
            inputs = await inputs_of(slot.repo.git, commit, setup.command)
        copies = sorted(_stamps(slot.repo.root, included))
        recipe = json.dumps([setup and setup.command, os.environ.get("PATH"), copies])
        return cls(slot, commit, inputs, included, recipe)

    async def reset_worktree(self) -> bool:
        """Say whether it still holds just what setup would make."""
        worktree, made = self.slot.worktree, self._take_record()
        if made and await self._still_fits(made):
            await worktree.reset(self.commit, spare=made.paths)
            if await asyncio.to_thread(_restore, worktree.path, made):
                write_atomically(self._record, json.dumps(made))
                return True
        await worktree.reset(self.commit)
        return False

    async def note_what_setup_made(self) -> None:
        worktree = self.slot.worktree
        # What it built in the job's own folders is gone by the next.
        if self.inputs is None or any(self.slot.scratch.glob("build/*/*")):
            return
        provided = await note_provided(worktree)
        paths = [path for path in provided.paths if path not in self.included]
        changed_no_tracked_file = provided.tree == await tree_of(worktree.git, self.commit)
        # A setup that leaves nothing here is run for the sake of something else.
        if changed_no_tracked_file and 0 < len(paths) <= _MOST_PATHS:
            stamps = await asyncio.to_thread(dict[str, Stamp], _stamps(worktree.path, paths))
            write_atomically(
                self._record, json.dumps(_Made(self.recipe, self.commit, paths, stamps))
            )

    @property
    def _record(self) -> Path:
        return self.slot.folder / "warmth.json"

    def _take_record(self) -> _Made | None:
        """Off the disk, so that a reset which is cut short leaves none."""
        try:
            return _Made(*json.loads(self._record.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        finally:
            self._record.unlink(missing_ok=True)

    async def _still_fits(self, made: _Made) -> bool:
        if self.inputs is None or made.recipe != self.recipe:
            return False
        telling = [
            *self.inputs,
            "**/.gitignore",
            *(literal(path.rstrip("/")) for path in made.paths),
        ]
        with suppress(GitError):  # the earlier commit may have been pruned
            return not await changes(self.slot.repo.git, made.commit, self.commit, telling)
        return False


def _restore(worktree: Path, made: _Made) -> bool:
    """Remove what jobs have added, such as caches. Say whether all the rest is untouched."""
    found = dict(_stamps(worktree, made.paths))
    if any(found.get(name) != stamp for name, stamp in made.stamps.items()):
        return False
    for name in found.keys() - made.stamps.keys():
        with suppress(FileNotFoundError):
            place = worktree / name
            if stat.S_ISDIR(place.lstat().st_mode):
                remove_tree(place)
            else:
                place.unlink()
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
