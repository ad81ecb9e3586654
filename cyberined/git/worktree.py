"""One of cyberine's linked worktrees, made to hold exactly one commit and nothing else."""

import asyncio
import re
import shutil
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git, GitError, again_if_killed, nul_terminated
from cyberined.git.commits import merge_trees
from cyberined.git.crash_recovery import WorktreeList
from cyberined.git.diff import changes
from cyberined.git.private_repository import PrivateRepository, gitfile_for, is_whole_index
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.system.files import remove_tree, replace_file
from cyberined.text import escape_glob

# Each of these, inherited from the user's checkout, would hide files or edits from cyberine.
_PLAIN_INDEX = (
    "core.sparseCheckout=false",
    "index.sparse=false",
    "index.skipHash=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "core.ignoreStat=false",
    "submodule.recurse=false",
)
# Anything else, such as a rebase that the user began in a kept worktree, would outlive a reset.
_HARMLESS_STATE = frozenset(
    {"HEAD", "commondir", "gitdir", "index", "logs", "refs", "reftable", "config.worktree"}
    | {"ORIG_HEAD", "FETCH_HEAD", "AUTO_MERGE", "COMMIT_EDITMSG"}
)
_IN_THE_CHECKOUT = (
    'cd "$CYBERINE_ROOT" || exit; unset GIT_WORK_TREE GIT_INDEX_FILE; '
    'export GIT_DIR="$CYBERINE_GIT_DIR"; '
)
# It looks at the file that it filters, and runs nothing from the tree.
_LFS = re.compile(r"(\S*/)?git[- ]lfs ")


async def git_on_files(repo: Repository, files: Path, git_dir: Path | None = None) -> Git:
    """Return git for files that a job can write. It never follows the `.git` among them.

    The user's filters run in the user's checkout, so a script that one names is the user's copy.
    """
    config = await repo.config()
    filters = [
        f"filter.{name}.{kind}={_IN_THE_CHECKOUT}{command}"
        for kind in ("clean", "smudge", "process")
        for name, command in config.by_name("filter", kind).items()
        if command and not _LFS.match(command)
    ]
    env = {
        "GIT_DIR": str(git_dir or repo.git_dir),
        "GIT_WORK_TREE": str(files),
        "CYBERINE_ROOT": str(repo.root),
        "CYBERINE_GIT_DIR": str(repo.git_dir),
    }
    return Git(
        files,
        env,
        (*_PLAIN_INDEX, "core.safecrlf=false", "core.fsync=-reference,loose-object", *filters),
    )


@dataclass(frozen=True)
class Worktree:
    repo: Repository
    path: Path
    locks: tuple[int, ...] = ()
    """Held by each git that works here, so that none is still at it when the next job comes."""

    async def git(self) -> Git:
        return replace(await git_on_files(self.repo, self.path, self.git_dir), locks=self.locks)

    @property
    def pristine_index(self) -> Path:
        """The index as it was checked out."""
        return self.path.with_name("pristine-index")

    @property
    def git_dir(self) -> Path | None:
        """The worktree's entry in the user's repository, which no job uses."""
        return WorktreeList(self.repo.git_dir).entry_of(self.path)

    async def reset(self, commit: Oid, spare: Sequence[str] = ()) -> None:
        """Check out a commit and remove all else. The untracked paths in `spare` may survive."""

        async def attempt() -> None:
            if not await self._reuse(commit, spare):
                await self._create(commit)
            self.link()
            self._remember_index()

        await again_if_killed(attempt)

    def link(self, git_dir: Path | None = None) -> None:
        """Point `.git` at a job's repository, or back at the user's."""
        if (git_dir := git_dir or self.git_dir) and self.path.is_dir():
            self.path.chmod(self.path.stat().st_mode | stat.S_IRWXU)  # a job may have taken that
            replace_file(self.path / ".git", gitfile_for(git_dir))

    async def present_conflict(
        self, private: PrivateRepository, ours: Oid, theirs: Oid, with_markers: Oid
    ) -> None:
        """Turn a checkout of `ours` into what `git merge` would have left, conflicts and all."""

        async def attempt() -> None:
            self.remove_locks()
            git = await self.git()
            await git.run("read-tree", "--reset", "-u", with_markers)
            index = self._remember_index()
            merged = await merge_trees(await self.repo.merging_git(), ours, theirs)
            removals = (f"0 {ours}\t{path}" for path in merged.conflicts)
            entries = nul_terminated([*removals, *merged.stages])
            await git.run("update-index", "-z", "--index-info", stdin=entries)
            private.put_index(index)
            private.put("MERGE_HEAD", f"{theirs}\n".encode())

        await again_if_killed(attempt)

    async def stage(self, tree: Oid, in_place_of: Oid) -> None:
        """Stage a job's result for the user, and write the files in which it differs from them."""

        async def attempt() -> None:
            self.remove_locks()
            git = await self.git()
            await git.run("read-tree", tree)
            if differing := await changes(git, in_place_of, tree):
                for change in (change for change in differing if change.deleted):
                    remove_tree(self.path / change.path)
                paths = nul_terminated(one.path for one in differing if not one.deleted)
                await git.run("checkout-index", "--force", "-z", "--stdin", stdin=paths)

        if self.git_dir:
            await again_if_killed(attempt)

    async def repair_index(self, commit: Oid) -> None:
        """Make the pristine index afresh if a loss of power has damaged it."""
        if self.path.is_dir() and self.pristine_index.exists() and not self._has_whole_index():
            draft = self.pristine_index.with_name(".index")
            for leftover in (draft, draft.with_name(".index.lock")):
                leftover.unlink(missing_ok=True)
            await (await self.git()).with_env(GIT_INDEX_FILE=str(draft)).run("read-tree", commit)
            draft.replace(self.pristine_index)

    async def head(self) -> Oid | None:
        """Return the HEAD that the user sees in a kept worktree."""
        if self.git_dir is None:
            return None
        resolve = ("rev-parse", "--verify", "--quiet", "HEAD")
        return Oid(await (await self.git()).text(*resolve, ok=ANY_EXIT)) or None

    async def detach(self, commit: Oid) -> None:
        """Let go of any branch that the user switched to in a kept worktree."""

        async def attempt() -> None:
            self.remove_locks()
            await (await self.git()).run("update-ref", "--no-deref", "HEAD", commit, ok=ANY_EXIT)

        if self.git_dir and self.path.is_dir():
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

    async def _create(self, commit: Oid) -> None:
        await self.remove()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        async with self.repo.worktree_list_lock() as lock:
            git = replace(self.repo.git.with_config(*_PLAIN_INDEX), locks=(lock.fd, *self.locks))
            options = ("--force", "--force", "--detach", "--no-checkout")
            with WorktreeList(self.repo.git_dir).adding(self.path):
                await git.run("worktree", "add", *options, str(self.path), commit)
        await (await self.git()).run("checkout", "--quiet", "--force", "--detach", commit)

    async def _reuse(self, commit: Oid, spare: Sequence[str]) -> bool:
        git_dir = self.git_dir
        if not (git_dir and self.path.is_dir() and self._has_whole_index()):
            return False
        if not {entry.name for entry in git_dir.iterdir()} <= _HARMLESS_STATE:
            return False
        # Moved, so that a reset which is interrupted leaves none. Its time is kept, by which git
        # tells the entries that it must not trust.
        shutil.move(self.pristine_index, git_dir / "index")
        git = await self.git()
        try:
            await git.run("checkout", "--quiet", "--force", "--detach", commit)
            await git.run("clean", "-ffdxq", *(f"--exclude=/{escape_glob(path)}" for path in spare))
        except GitError:
            return False
        return True

    def _has_whole_index(self) -> bool:
        return self.pristine_index.exists() and is_whole_index(self.pristine_index.read_bytes())

    def _remember_index(self) -> Path:
        git_dir = self.git_dir
        if git_dir is None:
            raise GitError("worktree", f"{self.path} is no longer a worktree")
        shutil.copy2(git_dir / "index", self.pristine_index)
        return git_dir / "index"
