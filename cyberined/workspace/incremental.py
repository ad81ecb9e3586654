"""Incremental builds: what a job or a check takes over from the check of a trusted tree.

No file time and no project's list of dependencies is believed. Every check starts without any of
the project's own output, and finds only caches that are keyed by content, or dependencies that
cannot change. So each rule, generator, link and test runs as it does in a clean build. Only a
check of single test files also takes the caches that hold the project's output.
"""

import os
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cyberined.git.command import GitError
from cyberined.git.diff import changes
from cyberined.model.names import Oid
from cyberined.model.steps import Incremental, key_of
from cyberined.system.files import replace_file
from cyberined.system.log import Log
from cyberined.system.tasks import in_thread
from cyberined.workspace.build_caches import COMPILERS, BuildCache, BuildSite, caches_for
from cyberined.workspace.build_store import BuildStore, Entry
from cyberined.workspace.pool import Slot

_TOOLS = (*COMPILERS, "as", "ld", "rustc", "cargo", "go")
_BUILD_VARIABLE = re.compile(
    r"CC|CXX|AR|CPATH|(CGO|PKG_CONFIG)\w*|(?!MAKE|MFLAGS)\w*(FLAGS|(LIBRARY|INCLUDE)_PATH|_LIB_DIR)"
)
_HISTORY = 200


@dataclass
class IncrementalBuild:
    slot: Slot
    cwd: Path
    """Where programs see the worktree."""
    log: Log
    restored: Entry | None = None
    in_worktree: list[str] = field(default_factory=list)
    """The directories that were restored among the project's files, each with a slash."""
    _caches: list[BuildCache] = field(default_factory=list)
    _toolchain: str = ""

    async def start(
        self, commit: Oid, sources: Incremental, env: Mapping[str, str]
    ) -> dict[str, str]:
        """Fill the caches that the project can use, and return the variables that lead to them."""
        scratch = self.slot.scratch.resolve() / "build"
        self._caches = await caches_for(BuildSite(self.slot.worktree, self.cwd, scratch, env))
        if not self._caches:
            return {}
        self._toolchain = await in_thread(_toolchain, env)
        if sources.trusted:
            with suppress(GitError):  # a worker may lack the history
                await self._restore(commit, sources.trusted, takes_build=sources.takes_build)
                for other in sources.objects_of:
                    await self._add_from(other)
        for cache in self._caches:
            cache.open()
        return {name: value for cache in self._caches for name, value in cache.variables.items()}

    def hide_from_git(self) -> None:
        """Keep the restored directories out of `git status`."""
        for path in self.in_worktree:
            replace_file(self.slot.worktree.path / path / ".gitignore", b"*\n")

    def save(self, tree: Oid) -> None:
        """Store the caches, which a whole check of the tree has filled and no longer needs."""
        with suppress(OSError):
            if filled := {cache.name: cache.place for cache in self._caches if cache.pack()}:
                since = self.restored.since if self.restored else time.time()
                BuildStore(self.slot.repo).put(self._name_of(tree), filled, since)

    def _name_of(self, tree: str) -> str:
        return f"{tree}-{self._toolchain}"

    async def _latest_stored(self, commit: Oid) -> tuple[Oid, Entry] | None:
        """Find the latest tree in the commit's history whose check has left its caches."""
        store, git = BuildStore(self.slot.repo), self.slot.repo.git
        if not (stored := store.names()):
            return None
        history = await git.text("rev-list", f"-{_HISTORY}", "--format=%T", commit)
        for tree in (line for line in history.splitlines() if self._name_of(line) in stored):
            if entry := await in_thread(store.get, self._name_of(tree)):
                return Oid(tree), entry
        return None

    async def _restore(self, commit: Oid, trusted: Oid, *, takes_build: bool) -> None:
        if not (found := await self._latest_stored(trusted)):
            return
        tree, entry = found
        changed = [one.path for one in await changes(self.slot.repo.git, tree, commit)]
        for cache in self._caches:
            if (
                cache.name in entry.caches
                and (takes_build or not cache.has_project_output)
                and await cache.is_valid_after(changed, commit)
                and await in_thread(cache.restore, entry, changed)
            ):
                self.restored = entry
                self.in_worktree += [cache.name] if cache.is_in_worktree else []
        if self.restored:
            self.log.write_line(f"the build caches are those of the tree {tree[:12]}")

    async def _add_from(self, commit: Oid) -> None:
        """Add the files that the additive caches lack, from those stored for another commit."""
        for cache in self._caches:
            if cache.is_additive and (found := await self._latest_stored(commit)):
                _, entry = found
                names = entry.caches.get(cache.name, ())
                await in_thread(entry.fill_in, cache.name, cache.place, names)


def _toolchain(env: Mapping[str, str]) -> str:
    """Digest the tools and the variables that affect a build, and that some cache ignores."""
    tools = filter(None, (shutil.which(name, path=env.get("PATH")) for name in _TOOLS))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, tools)]
    return key_of(
        stamps, [(one, env[one]) for one in sorted(env) if _BUILD_VARIABLE.fullmatch(one)]
    )
