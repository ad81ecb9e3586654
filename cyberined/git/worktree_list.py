"""Git's list of linked worktrees, kept whole whatever is killed while it changes.

A half-made entry fails every `git worktree` and `git log --all`, the user's too, and git has no
command that removes one.
"""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cyberined.git.state_files import damaged_states, read_state
from cyberined.system.folders import remove_tree, state_home, write_atomically


class _Addition(NamedTuple):
    path: str
    earlier: list[str]
    """The entries that were there before it."""


@dataclass(frozen=True)
class WorktreeList:
    """The caller holds the list's lock."""

    git_dir: Path

    @contextmanager
    def adding(self, path: Path) -> Iterator[None]:
        write_atomically(self._note, json.dumps([str(path), [e.name for e in self._entries()]]))
        try:
            yield
        except BaseException:
            self.mend()
            raise
        self._note.unlink()

    def mend(self) -> None:
        """Take back an addition that did not finish."""
        if not self._note.exists():
            return
        if addition := read_state(self._note, _Addition):
            path, earlier = Path(addition.path), addition.earlier
            for entry in self._entries():
                is_new = entry.name not in earlier and entry.name.startswith(path.name)
                if is_new and _worktree_of(entry) is None:
                    self._drop(entry)
            self.forget(path)
        else:
            for entry in filter(_is_half_made_by_us, self._entries()):
                self._drop(entry)
        self._note.unlink()

    def damaged(self) -> list[Path]:
        return damaged_states([self._note], _Addition)

    def forget(self, path: Path) -> None:
        """By name: `worktree prune` would also forget one that the user has merely moved."""
        for entry in self._entries():
            if _worktree_of(entry) == path.resolve():
                self._drop(entry)

    def entry_of(self, path: Path) -> Path | None:
        """Find a worktree's entry without its `.git` file, which a job can change."""
        entries = self.git_dir.glob(f"worktrees/{glob.escape(path.name)}*")
        return next((entry for entry in entries if _worktree_of(entry) == path), None)

    def paths(self) -> list[Path]:
        """Unlike the rest, this needs no lock."""
        return [path for entry in self._entries() if (path := _worktree_of(entry))]

    @property
    def _note(self) -> Path:
        return self.git_dir / "cyberine" / "adding-worktree"

    def _entries(self) -> list[Path]:
        return list(self.git_dir.glob("worktrees/*"))

    def _drop(self, entry: Path) -> None:
        """Moved away first, so that git sees all of it or nothing."""
        dropped = self.git_dir / "cyberine" / "dropped-worktree"
        remove_tree(dropped)
        remove_tree(entry.rename(dropped))


def _is_half_made_by_us(entry: Path) -> bool:
    """For when the record is damaged. An entry with an index may hold the user's staged work."""
    path = _worktree_of(entry)
    if (entry / "index").exists() or (path and not path.is_relative_to(state_home())):
        return False
    with suppress(OSError):
        parts = ((entry / name).read_bytes() for name in ("gitdir", "commondir", "HEAD"))
        return not all(part.strip(b"0\0\n") for part in parts)
    return True


def _worktree_of(entry: Path) -> Path | None:
    with suppress(OSError, ValueError):
        if link := os.fsdecode((entry / "gitdir").read_bytes().rstrip(b"\n")):
            return (entry / link).parent.resolve()
    return None
