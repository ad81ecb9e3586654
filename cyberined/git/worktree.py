"""One of cyberine's linked worktrees, which holds exactly one commit, and its submodules."""

import json
import posixpath
import re
import shutil
import stat
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.git.command import ANY_EXIT, Git, GitError, nul_terminated, retry_if_killed
from cyberined.git.commits import merge_trees, object_format
from cyberined.git.crash_recovery import WorktreeList
from cyberined.git.diff import GITLINK, changes, files_matching
from cyberined.git.private_repository import PrivateRepository, gitfile_for, is_intact_index
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.model.steps import key_of
from cyberined.system.files import remove_tree, replace_file
from cyberined.system.locks import holding
from cyberined.system.tasks import in_thread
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
    settings = (*_PLAIN_INDEX, "core.safecrlf=false")
    return Git(files, env, (*settings, *filters))


@dataclass(frozen=True)
class Worktree:
    repo: Repository
    path: Path
    locks: tuple[int, ...] = ()
    """Held by each git that works here, so that none still runs when the next job starts."""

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
            await in_thread(self._save_pristine_index)

        await retry_if_killed(attempt)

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
            index = self._save_pristine_index()
            merged = await merge_trees(await self.repo.merging_git(), ours, theirs)
            removals = (f"0 {ours}\t{path}" for path in merged.conflicts)
            await git.set_index_entries([*removals, *merged.stages])
            private.put_index(index)
            private.put("MERGE_HEAD", f"{theirs}\n".encode())

        await retry_if_killed(attempt)

    async def stage(self, tree: Oid, in_place_of: Oid) -> None:
        """Stage a job's result for the user, and write the files in which it differs from them."""

        async def attempt() -> None:
            self.remove_locks()
            git = await self.git()
            await git.run("read-tree", tree)
            if differing := await changes(git, in_place_of, tree):
                for change in (change for change in differing if change.deleted):
                    await in_thread(remove_tree, self.path / change.path)
                paths = nul_terminated(one.path for one in differing if not one.deleted)
                await git.run("checkout-index", "--force", "-z", "--stdin", stdin=paths)

        if self.git_dir:
            await retry_if_killed(attempt)

    async def repair_index(self, commit: Oid) -> None:
        """Make the pristine index afresh if a loss of power has damaged it."""
        if (
            self.path.is_dir()
            and self.pristine_index.exists()
            and not await self._has_intact_index()
        ):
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
        """Detach HEAD from any branch that the user switched to in a kept worktree."""

        async def attempt() -> None:
            self.remove_locks()
            await (await self.git()).run("update-ref", "--no-deref", "HEAD", commit, ok=ANY_EXIT)

        if self.git_dir and self.path.is_dir():
            await retry_if_killed(attempt)

    def remove_locks(self) -> None:
        """Remove killed gits' locks, as one on HEAD fails `git gc`. No git may be running here."""
        if git_dir := self.git_dir:
            for lock in [*git_dir.glob("*.lock"), *git_dir.glob("reftable/*.lock")]:
                lock.unlink(missing_ok=True)

    async def remove(self) -> None:
        self.pristine_index.unlink(missing_ok=True)
        async with self.repo.worktree_list_lock():
            WorktreeList(self.repo.git_dir).forget(self.path)
        await in_thread(remove_tree, self.path)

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
        if not (git_dir and self.path.is_dir() and await self._has_intact_index()):
            return False
        if not {entry.name for entry in git_dir.iterdir()} <= _HARMLESS_STATE:
            return False
        # Moved, so that a reset which is interrupted leaves none. It keeps its mtime, by which
        # git detects racily clean entries.
        shutil.move(self.pristine_index, git_dir / "index")
        git = await self.git()
        try:
            await git.run("checkout", "--quiet", "--force", "--detach", commit)
            await git.run("clean", "-ffdxq", *(f"--exclude=/{escape_glob(path)}" for path in spare))
        except GitError:
            return False
        return True

    async def _has_intact_index(self) -> bool:
        index = self.pristine_index
        return index.exists() and await in_thread(lambda: is_intact_index(index.read_bytes()))

    def _save_pristine_index(self) -> Path:
        git_dir = self.git_dir
        if git_dir is None:
            raise GitError("worktree", f"{self.path} is no longer a worktree")
        shutil.copy2(git_dir / "index", self.pristine_index)
        return git_dir / "index"


_FETCH_TIMEOUT = 3600


@dataclass(frozen=True)
class Submodule:
    """A submodule behind a private repository. It needs no network if the user has its commit."""

    path: str
    """The path from the top of the outermost worktree."""
    commit: Oid
    private: PrivateRepository

    @property
    def index(self) -> Path:
        """The index as it was checked out."""
        return self.private.reader_dir / "index"

    async def git(self, worktree: Path) -> Git:
        git = await git_on_files(self.private.source, worktree / self.path)
        return git.with_env(GIT_INDEX_FILE=str(self.index))

    async def holds(self, commit: Oid, git: Git) -> bool:
        """Say whether its files are just those of a commit that others can get too."""
        reader = self.private.reader
        remotes = ("for-each-ref", "--count=1", f"--contains={commit}", "refs/remotes/")
        is_in_source = await _has_object(self.private.source, commit)
        if not (is_in_source or await reader.text(*remotes, ok=ANY_EXIT)):
            return False
        git = git.with_env(
            GIT_INDEX_FILE=str(self.private.reader_dir / "other-index"),
            GIT_ALTERNATE_OBJECT_DIRECTORIES=str(self.private.git_dir / "objects"),
        )
        await git.run("read-tree", commit)
        listing = ("ls-files", "--modified", "--others", "--exclude-standard")
        return not await git.text(*listing)


async def check_out_submodules(outer: PrivateRepository, worktree: Path, commit: Oid) -> None:
    """Fill in the submodules of a worktree that has just been reset, at any depth."""
    done: list[tuple[str, Oid, str]] = []
    pending = [(outer.source, "", commit, outer.source)]
    while pending:
        parent, prefix, parent_commit, owner = pending.pop()
        if not (worktree / prefix / ".gitmodules").is_file():
            continue
        async for name, path, url, pinned in _declared_submodules(parent, parent_commit):
            source = await _source(parent, owner, name, url, pinned)
            private = _private_for(outer, source, len(done))
            submodule = Submodule(prefix + path, pinned, private)
            await private.create(pinned)
            await in_thread(remove_tree, location := worktree / submodule.path)
            location.mkdir(parents=True)
            await (await submodule.git(worktree)).run("read-tree", "--reset", "-u", pinned)
            private.put_index(submodule.index)
            (location / ".git").write_bytes(gitfile_for(private.git_dir))
            done.append((submodule.path, pinned, str(source.git_dir)))
            pending.append((source, f"{submodule.path}/", pinned, owner))
    if done:
        (outer.directory / "submodules.json").write_text(json.dumps(done))


def submodules_of(outer: PrivateRepository) -> list[Submodule]:
    with suppress(FileNotFoundError, ValueError):
        listed = json.loads((outer.directory / "submodules.json").read_bytes())
        return [
            Submodule(path, commit, _private_for(outer, Repository(Path(source), None), number))
            for number, (path, commit, source) in enumerate(listed)
        ]
    return []


def _private_for(outer: PrivateRepository, source: Repository, number: int) -> PrivateRepository:
    return PrivateRepository(source, outer.directory / "modules" / str(number))


async def _declared_submodules(
    repo: Repository, commit: Oid
) -> AsyncIterator[tuple[str, str, str, Oid]]:
    """Yield the name, path, URL and commit of each submodule that is in the tree."""
    listing = ("config", "-z", f"--blob={commit}:.gitmodules", "--get-regexp", r"^submodule\.")
    entries = dict(one.partition("\n")[::2] for one in await repo.git.fields(*listing, ok=ANY_EXIT))
    sections = {path: key[:-5] for key, path in entries.items() if key.endswith(".path")}
    inside = [
        escape_glob(path) for path in sections if path[:1] != "/" and ".." not in path.split("/")
    ]
    for entry in await files_matching(repo.git, commit, inside):
        if entry.new_mode == GITLINK and (section := sections.get(entry.path)):
            name = section.removeprefix("submodule.")
            yield name, entry.path, entries.get(f"{section}.url", ""), entry.new


async def _source(
    parent: Repository, owner: Repository, name: str, url: str, commit: Oid
) -> Repository:
    """Find a repository that has the commit: the user's own, or else a copy that is fetched."""
    own = Repository(parent.git_dir / "modules" / name, None)
    if ".." not in own.git_dir.parts and own.git_dir.is_dir() and await _has_object(own, commit):
        return own
    config = await parent.config()
    url = config.get(f"submodule.{name}.url") or url
    if url.startswith(("./", "../")):
        origin = config.get("remote.origin.url") or str(parent.root)
        scheme, separator, path = origin.rpartition(":")
        slashes = "//" if path.startswith("//") else ""
        url = f"{scheme}{separator}{slashes}{posixpath.normpath(f'{path[len(slashes) :]}/{url}')}"
    copy = Repository(owner.git_dir / "cyberine" / "modules" / key_of(url), None)
    async with holding(owner.lock_path("modules"), _FETCH_TIMEOUT, what="the submodules"):
        copy.git_dir.mkdir(parents=True, exist_ok=True)
        if not await _has_object(copy, commit):
            await copy.create(
                {"remote.origin.url": url}, f"--object-format={object_format(commit)}"
            )
            # As git marks a URL that comes from .gitmodules, which limits its protocols.
            git = copy.git.with_env(GIT_PROTOCOL_FROM_USER="0", GIT_TERMINAL_PROMPT="0")
            await git.run("fetch", "--quiet", "origin", "+refs/heads/*:refs/heads/*")
            if not await _has_object(copy, commit):
                await git.run("fetch", "--quiet", "origin", f"{commit}:refs/pinned/{commit}")
    return copy


async def _has_object(repo: Repository, commit: Oid) -> bool:
    return (await repo.git.run("cat-file", "-e", commit, ok=ANY_EXIT)).code == 0
