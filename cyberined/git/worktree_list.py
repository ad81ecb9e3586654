"""Git's list of linked worktrees, kept whole whatever is killed while it changes.

A half-made entry fails every `git worktree` and `git log --all`, the user's too, and git has no
command that removes one.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from cyberined.system.folders import remove_tree, write_atomically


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
        name, earlier = json.loads(self._note.read_bytes())
        path = Path(name)
        for entry in self._entries():
            is_new = entry.name not in earlier and entry.name.startswith(path.name)
            if is_new and _worktree_of(entry) is None:
                self._drop(entry)
        self.forget(path)
        self._note.unlink()

    def forget(self, path: Path) -> None:
        """By name: `worktree prune` would also forget one that the user has merely moved."""
        for entry in self._entries():
            if _worktree_of(entry) == path.resolve():
                self._drop(entry)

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


def _worktree_of(entry: Path) -> Path | None:
    with suppress(OSError, ValueError):
        if link := os.fsdecode((entry / "gitdir").read_bytes().rstrip(b"\n")):
            return (entry / link).parent.resolve()
    return None
