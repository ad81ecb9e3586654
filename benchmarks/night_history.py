"""Turns a project's latest commits into tasks, and finds out what each of them builds on."""

import hashlib
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.night_agent import Git, Patch

CHECK_SECONDS = 60
"""Half of a commit can loop for ever."""


class Task(NamedTuple):
    patch: Patch
    subject: str
    needs: list[int]
    """All earlier tasks that it builds on, directly or not, each by its index."""


class History:
    """A scratch clone of a project. The tasks are the commits on its first-parent line."""

    def __init__(self, source: Path, check: str, directory: Path) -> None:
        subprocess.run(["git", "clone", "--quiet", source, directory], check=True)
        self.git, self.check = Git(directory), check
        self._passes: dict[str, bool] = {}
        self._trees: dict[tuple[Patch, str], str | None] = {}

    def tasks(self, number: int) -> list[Task]:
        """Return the latest tasks, oldest first. They are cached, as they take many checks."""
        key = f"{self.git('rev-parse', 'HEAD')} {number} {self.check}"
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        cache = caches / "cyberine-night" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if not cache.exists():
            patches = self._patches(number)
            tasks: list[Task] = []
            for patch in patches:
                subject = self.git("log", "-1", "--format=%s", patch.new).strip()
                tasks.append(Task(patch, subject, self._needs(patch, tasks)))
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text(json.dumps(tasks))
        stored = json.loads(cache.read_text())
        return [Task(Patch(*patch), subject, needs) for patch, subject, needs in stored]

    def replayed(self, start: str, patches: Sequence[Patch]) -> str | None:
        """Return the tree that the patches make of the start, or None if one does not fit."""
        tree = self.git("rev-parse", f"{start}^{{tree}}").strip()
        for patch in patches:
            if (patch, tree) not in self._trees:
                self._trees[patch, tree] = self.git.applied(patch, tree)
            if (tree := self._trees[patch, tree] or "") == "":
                return None
        return tree

    def _patches(self, number: int) -> list[Patch]:
        """A commit that fails the check or changes nothing makes one task with its neighbour."""
        commits: list[str] = []
        for commit in self.git("rev-list", "--first-parent", "HEAD").split():
            differs = not commits or self.git.paths(Patch(commit, commits[-1]))
            if differs and self._check_passes(commit):
                commits.append(commit)
            if len(commits) > number:
                return [Patch(commits[at + 1], commits[at]) for at in reversed(range(number))]
        raise SystemExit(f"Only {len(commits)} commits pass `{self.check}`. Ask for fewer tasks.")

    def _needs(self, patch: Patch, earlier: Sequence[Task]) -> list[int]:
        """Find the earlier tasks without which the patch does not fit, or the check fails."""

        def tree_with(kept: Sequence[int]) -> str | None:
            patches = [*(earlier[at].patch for at in kept), patch]
            return self.replayed(earlier[0].patch.old if earlier else patch.old, patches)

        def works_with(kept: Sequence[int]) -> bool:
            tree = tree_with(kept)
            return tree is not None and self._check_passes(tree)

        # Applying is much cheaper than checking, and mostly gives the answer.
        needs = _fewest(earlier, lambda kept: tree_with(kept) is not None)
        return needs if works_with(needs) else _fewest(earlier, works_with)

    def _check_passes(self, revision: str) -> bool:
        if revision not in self._passes:
            self.git.check_out(revision)
            self.git("clean", "-qfdx")
            command = ["timeout", str(CHECK_SECONDS), "sh", "-c", self.check]
            check = subprocess.run(command, cwd=self.git.directory, capture_output=True)
            self._passes[revision] = check.returncode == 0
        return self._passes[revision]


def _fewest(tasks: Sequence[Task], suffices: Callable[[list[int]], bool]) -> list[int]:
    """Drop each task, the latest first, unless a kept one needs it or the rest do not suffice."""
    kept = list(range(len(tasks)))
    for at in reversed(range(len(tasks))):
        rest = [one for one in kept if one != at]
        if not any(at in tasks[one].needs for one in rest) and suffices(rest):
            kept = rest
    return kept


def direct_dependencies(tasks: Sequence[Task]) -> list[tuple[int, int]]:
    """List each (task, task that it needs) that does not follow from two others."""
    return [
        (at, needed)
        for at, task in enumerate(tasks)
        for needed in task.needs
        if not any(needed in tasks[other].needs for other in task.needs)
    ]


def levels(tasks: Sequence[Task]) -> list[int]:
    """Give for each task the length of the longest chain of tasks that ends in it."""
    found: list[int] = []
    for task in tasks:
        found.append(1 + max((found[needed] for needed in task.needs), default=0))
    return found
