"""One of cyberine's linked worktrees, made to hold exactly one commit and nothing else."""

import asyncio
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git, GitError, again_if_killed, nul_terminated
from cyberined.git.history import merge_trees
from cyberined.git.repository import Repository
from cyberined.git.submodules import check_out_submodules
from cyberined.git.worktree_list import WorktreeList
from cyberined.model.ids import Oid
from cyberined.system.folders import remove_tree
from cyberined.text import literal

# Each of these, inherited from the user's checkout, would hide files or edits from cyberine.
_PLAIN_INDEX = (
    "core.sparseCheckout=false",
    "index.sparse=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.ignoreStat=false",
    "submodule.recurse=false",
)
# Anything else in a worktree's git folder, such as a rebase or a lock, would reach the next job.
_HARMLESS_STATE = frozenset(
    {"HEAD", "commondir", "gitdir", "index", "logs", "refs", "reftable", "config.worktree"}
    | {"ORIG_HEAD", "FETCH_HEAD", "AUTO_MERGE", "COMMIT_EDITMSG"}
)


@dataclass(frozen=True)
class Worktree:
    repo: Repository
    path: Path
    locks: tuple[int, ...] = ()
    """Held by each git that works here, so that none is still at it when the next job comes."""

    @property
    def git(self) -> Git:
        # The ceiling keeps git out of any repository further up, should `.git` have gone.
        ceiling = {"GIT_CEILING_DIRECTORIES": str(self.path.parent)}
        return Git(self.path, ceiling, _PLAIN_INDEX, locks=self.locks)

    @property
    def pristine_index(self) -> Path:
        """The index as it was checked out. What an agent does to the real one does not count."""
        return self.path.with_name("pristine-index")

    @property
    def git_dir(self) -> Path | None:
        """The worktree's own git folder, if the two still point at each other."""
        try:
            link = (self.path / ".git").read_bytes().removeprefix(b"gitdir: ").rstrip(b"\n")
            folder = (self.path / os.fsdecode(link)).resolve()
            back = os.fsdecode((folder / "gitdir").read_bytes().rstrip(b"\n"))
        except (OSError, ValueError):
            return None
        ours = folder.parent == self.repo.git_dir / "worktrees"
        return folder if ours and (folder / back).resolve() == self.path / ".git" else None

    async def reset(self, commit: Oid, spare: Sequence[str] = ()) -> None:
        """The untracked paths in `spare` may survive."""
        await again_if_killed(lambda: self._reset(commit, spare))

    async def present_conflict(self, ours: Oid, theirs: Oid, with_markers: Oid) -> None:
        """Turn a checkout of `ours` into what `git merge` would have left, conflicts and all."""
        await again_if_killed(lambda: self._present_conflict(ours, theirs, with_markers))

    async def _present_conflict(self, ours: Oid, theirs: Oid, with_markers: Oid) -> None:
        self.remove_locks()
        await self.git.run("read-tree", "--reset", "-u", with_markers)
        git_dir = self._remember_index()
        merged = await merge_trees(self.repo.git, ours, theirs)
        removals = (f"0 {ours}\t{path}" for path in merged.conflicts)
        entries = nul_terminated([*removals, *merged.stages])
        await self.git.run("update-index", "-z", "--index-info", stdin=entries)
        (git_dir / "MERGE_HEAD").write_text(f"{theirs}\n")

    async def head(self) -> Oid | None:
        found = await self.git.text("rev-parse", "--verify", "--quiet", "HEAD", ok=ANY_EXIT)
        return Oid(found) if found and self.git_dir else None

    async def staged_tree(self) -> Oid:
        return Oid(await self.git.text("write-tree"))

    async def detach(self, commit: Oid) -> None:
        """Let go of any branch that an agent switched to, so that the user can have it."""

        async def attempt() -> None:
            self.remove_locks()
            await self.git.run("update-ref", "--no-deref", "HEAD", commit, ok=ANY_EXIT)

        if self.git_dir:
            await again_if_killed(attempt)

    def remove_locks(self) -> None:
        """Those of killed gits: nothing else may be at work here. One on HEAD fails `git gc`."""
        if git_dir := self.git_dir:
            for lock in [*git_dir.glob("*.lock"), *git_dir.glob("reftable/*.lock")]:
                lock.unlink(missing_ok=True)

    async def remove(self) -> None:
        self.pristine_index.unlink(missing_ok=True)
        async with self.repo.worktree_list_lock():
            WorktreeList(self.repo.git_dir).forget(self.path)
        await asyncio.to_thread(remove_tree, self.path)

    async def _reset(self, commit: Oid, spare: Sequence[str]) -> None:
        if not await self._reuse(commit, spare):
            await self._create(commit)
        if (self.path / ".gitmodules").exists():
            await check_out_submodules(self.git, self.repo.git_dir)
        self._remember_index()

    async def _create(self, commit: Oid) -> None:
        await self.remove()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        async with self.repo.worktree_list_lock() as lock:
            git = replace(self.repo.git.with_config(*_PLAIN_INDEX), locks=(lock.fd, *self.locks))
            options = ("--force", "--force", "--detach", "--no-checkout")
            with WorktreeList(self.repo.git_dir).adding(self.path):
                await git.run("worktree", "add", *options, str(self.path), commit)
        await self.git.run("checkout", "--quiet", "--force", "--detach", commit)

    async def _reuse(self, commit: Oid, spare: Sequence[str]) -> bool:
        git_dir = self.git_dir
        if not (git_dir and self.pristine_index.exists()):
            return False
        if not {entry.name for entry in git_dir.iterdir()} <= _HARMLESS_STATE:
            return False
        # Moved, so that a reset which is cut short leaves none. Its time is kept, by which git
        # tells the entries that it must not trust.
        shutil.move(self.pristine_index, git_dir / "index")
        try:
            await self.git.run("checkout", "--quiet", "--force", "--detach", commit)
            await self.git.run(
                "clean", "-ffdxq", *(f"--exclude=/{literal(path)}" for path in spare)
            )
        except GitError:
            return False
        return True

    def _remember_index(self) -> Path:
        git_dir = self.git_dir
        if git_dir is None:
            raise GitError("worktree", f"{self.path} is no longer a worktree")
        shutil.copy2(git_dir / "index", self.pristine_index)
        return git_dir
