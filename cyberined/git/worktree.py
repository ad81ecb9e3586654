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
from typing import NamedTuple

from cyberined.git.command import (
    ANY_EXIT,
    Git,
    GitError,
    KilledError,
    index_removals,
    nul_terminated,
    retried_if_killed,
)
from cyberined.git.commits import merge_trees, object_format
from cyberined.git.crash_recovery import WorktreeList
from cyberined.git.diff import GITLINK, changes, files_matching
from cyberined.git.private_repository import PrivateRepository, gitfile_for, is_intact_index
from cyberined.git.repository import Config, Repository
from cyberined.model.names import BRANCHES, LANES, Oid
from cyberined.model.steps import key_of
from cyberined.redaction import without_login
from cyberined.system.files import remove_tree, replace_file, write_atomically
from cyberined.system.locks import holding
from cyberined.system.tasks import in_thread
from cyberined.text import escape_controls, escape_glob, one_line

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
# Git LFS must run beside the file that it filters, and runs nothing from the tree.
_LFS = re.compile(r"(\S*/)?git[- ]lfs ")


async def _git_on_files(repo: Repository, files: Path, git_dir: Path | None = None) -> Git:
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
        return replace(await _git_on_files(self.repo, self.path, self.git_dir), locks=self.locks)

    @property
    def pristine_index(self) -> Path:
        """The index as it was checked out."""
        return self.path.with_name("pristine-index")

    @property
    def git_dir(self) -> Path | None:
        """The worktree's entry in the user's repository, which no job uses."""
        return WorktreeList(self.repo.git_dir).entry_of(self.path)

    @retried_if_killed
    async def reset(self, commit: Oid, spare: Sequence[str] = ()) -> None:
        """Check out a commit and remove all else. The untracked paths in `spare` may survive."""
        if not await self._reuse(commit, spare):
            await self._create(commit)
        self.link()
        await in_thread(self._save_pristine_index)

    def link(self, git_dir: Path | None = None) -> None:
        """Point `.git` at a job's repository, or back at the user's."""
        if (git_dir := git_dir or self.git_dir) and self.path.is_dir():
            self.path.chmod(self.path.stat().st_mode | stat.S_IRWXU)  # a job may have taken that
            replace_file(self.path / ".git", gitfile_for(git_dir))

    @retried_if_killed
    async def present_conflict(
        self, private: PrivateRepository, ours: Oid, theirs: Oid, with_markers: Oid
    ) -> None:
        """Turn a checkout of `ours` into what `git merge` would have left, conflicts and all."""
        self.remove_locks()
        git = await self.git()
        await git.run("read-tree", "--reset", "-u", with_markers)
        index = self._save_pristine_index()
        merged = await merge_trees(await self.repo.merging_git(), ours, theirs)
        removals = index_removals(merged.conflicts, ours)
        await git.set_index_entries([*removals, *merged.stages])
        private.put_index(index)
        private.put("MERGE_HEAD", f"{theirs}\n".encode())

    @retried_if_killed
    async def stage(self, tree: Oid, in_place_of: Oid) -> None:
        """Stage a job's result for the user, and write the files that differ from `in_place_of`."""
        if self.git_dir:
            self.remove_locks()
            git = await self.git()
            await git.run("read-tree", tree)
            if differing := await changes(git, in_place_of, tree):
                for change in (change for change in differing if change.deleted):
                    await in_thread(remove_tree, self.path / change.path)
                paths = nul_terminated(one.path for one in differing if not one.deleted)
                await git.run("checkout-index", "--force", "-z", "--stdin", stdin=paths)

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

    @retried_if_killed
    async def detach(self, commit: Oid) -> None:
        """Detach HEAD from any branch that the user switched to in a kept worktree."""
        if self.git_dir and self.path.is_dir():
            self.remove_locks()
            await (await self.git()).run("update-ref", "--no-deref", "HEAD", commit, ok=ANY_EXIT)

    def remove_locks(self) -> None:
        """Remove killed gits' locks, as a locked HEAD fails `git gc`. No git may be running."""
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
        git = await _git_on_files(self.private.source, worktree / self.path)
        return git.with_env(GIT_INDEX_FILE=str(self.index))

    async def moved_to(self, git: Git) -> Oid | None:
        """Return the other commit that the job has checked out, if a result can point to it."""
        head = await self.private.head()
        return head if head and head != self.commit and await self._holds(head, git) else None

    async def _holds(self, commit: Oid, git: Git) -> bool:
        """Say whether the submodule's files are just those of a commit that others can get too."""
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


@dataclass(frozen=True)
class EmptySubmodule:
    """A submodule that a job got as an empty directory, and may have written to or initialised."""

    path: str
    commit: Oid
    objects: str
    """Where git puts its objects if the job initialises it."""
    outer: PrivateRepository

    async def git(self, worktree: Path) -> Git:
        """Return git with the files of the commit in its index, or with none if that is missing."""
        (index := self.outer.directory / "submodule-index").unlink(missing_ok=True)
        git = await _git_on_files(self.outer.source, worktree / self.path)
        git = git.with_env(GIT_INDEX_FILE=str(index))
        if Path(self.objects).is_dir():
            git = git.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=self.objects)
            await git.run("read-tree", self.commit, ok=ANY_EXIT)
        return git

    async def moved_to(self, git: Git) -> Oid | None:
        """Return None. The files of any other commit count as edits, which are kept aside."""
        return None


class _Declared(NamedTuple):
    """A submodule as `.gitmodules` and the tree declare it."""

    name: str
    path: str
    """The path from the top of its parent."""
    url: str
    update: str
    commit: Oid


class _Parent(NamedTuple):
    """The repository of a worktree or of a submodule, which may have submodules of its own."""

    private: PrivateRepository
    prefix: str
    commit: Oid


class _LeftEmptyError(Exception):
    pass


async def check_out_submodules(outer: PrivateRepository, worktree: Path, commit: Oid) -> list[str]:
    """Fill in the submodules of a worktree that has just been reset, at any depth.

    Return a sentence on each submodule that stays empty, to be shown if a command then fails.
    """
    filled: list[tuple[str, Oid, str]] = []
    empty, hints, parents = [], [], [_Parent(outer, "", commit)]
    for parent in parents:
        if not (worktree / parent.prefix / ".gitmodules").is_file():
            continue
        async for declared in _declared_submodules(parent.private.source, parent.commit):
            path, pinned = parent.prefix + declared.path, declared.commit
            await in_thread(remove_tree, location := worktree / path)
            location.mkdir(parents=True)
            try:
                source = await _source(outer.source, parent, declared)
            except _LeftEmptyError as cause:
                objects = parent.private.git_dir / "modules" / declared.name / "objects"
                empty.append((path, pinned, str(objects)))
                hints.append(f"The submodule {escape_controls(path)} was left empty, as {cause}.")
                continue
            submodule = Submodule(path, pinned, _private_for(outer, source, len(filled)))
            await submodule.private.create(pinned)
            await (await submodule.git(worktree)).run("read-tree", "--reset", "-u", pinned)
            submodule.private.put_index(submodule.index)
            (location / ".git").write_bytes(gitfile_for(submodule.private.git_dir))
            filled.append((path, pinned, str(source.git_dir)))
            parents.append(_Parent(submodule.private, f"{path}/", pinned))
    for name, listed in (("submodules.json", filled), ("empty-submodules.json", empty)):
        if listed:
            write_atomically(outer.directory / name, json.dumps(listed), durably=True)
    return hints


async def fetch_submodule(outer: PrivateRepository, tree: Oid, path: str) -> EmptySubmodule | None:
    """Fetch a submodule that a job has added. Return None if its URL does not give its commit."""
    async for declared in _declared_submodules(owner := outer.source, tree):
        if declared.path == path:
            url = _absolute_url(declared.url, owner, await owner.config())
            try:
                await _fetch(owner, copy := _copy_of(owner, url), url, declared.commit)
            except KilledError:
                raise
            except GitError:
                return None
            return EmptySubmodule(path, declared.commit, str(copy.git_dir / "objects"), outer)
    return None


def _copy_of(owner: Repository, url: str) -> Repository:
    return Repository(owner.git_dir / "cyberine" / "modules" / key_of(url), None)


def all_submodules_of(outer: PrivateRepository) -> list[Submodule | EmptySubmodule]:
    found: list[Submodule | EmptySubmodule] = [*submodules_of(outer)]
    with suppress(FileNotFoundError, ValueError):
        listed = json.loads((outer.directory / "empty-submodules.json").read_bytes())
        found += [EmptySubmodule(path, commit, objects, outer) for path, commit, objects in listed]
    return found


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


async def _declared_submodules(repo: Repository, commit: Oid) -> AsyncIterator[_Declared]:
    listing = ("config", "-z", f"--blob={commit}:.gitmodules", "--get-regexp", r"^submodule\.")
    entries = dict(one.partition("\n")[::2] for one in await repo.git.fields(*listing, ok=ANY_EXIT))
    sections = {path: key[:-5] for key, path in entries.items() if key.endswith(".path")}
    inside = [
        escape_glob(path) for path in sections if path[:1] != "/" and ".." not in path.split("/")
    ]
    for entry in await files_matching(repo.git, commit, inside):
        if entry.new_mode == GITLINK and (section := sections.get(entry.path)):
            url, update = (entries.get(f"{section}.{key}", "") for key in ("url", "update"))
            yield _Declared(section.removeprefix("submodule."), entry.path, url, update, entry.new)


async def _source(owner: Repository, parent: _Parent, declared: _Declared) -> Repository:
    """Find a repository with the commit of a submodule that jobs get, or raise `_LeftEmptyError`.

    Jobs get the submodules that the user has, and those that are new to the user. Where the user
    has no checkout to go by, they get all that can be fetched.
    """
    repo, path = parent.private.source, parent.prefix + declared.path
    config, section = await repo.config(), f"submodule.{declared.name}"
    own = Repository(repo.git_dir / "modules" / declared.name, None)
    was_cloned = ".." not in own.git_dir.parts and own.git_dir.is_dir()
    url = _absolute_url(config.get(f"{section}.url") or declared.url, repo, config)
    copy, is_required = _copy_of(owner, url), _is_checked_out(owner, path)
    if not is_required:
        if (config.get(f"{section}.update") or declared.update) == "none":
            raise _LeftEmptyError("it has `update = none`")
        if _is_checked_out(owner, parent.prefix) and not _is_initialised(config, section):
            # A landing does not initialise what it brings, yet the runs after it need that too.
            # Another job may be making the copy, and `git init` makes this directory last.
            has_copy = (copy.git_dir / "objects").is_dir()
            was_new = not was_cloned and has_copy and await copy.refs()
            if not (was_new or await _is_new(owner, parent, path)):
                remedy = "`git submodule update --init --recursive` gives it to jobs too"
                raise _LeftEmptyError(f"your checkout lacks it; {remedy}")
    if was_cloned and await _has_object(own, declared.commit):
        return own
    try:
        await _fetch(owner, copy, url, declared.commit)
    except GitError as error:
        if is_required or isinstance(error, KilledError):
            raise
        said = one_line(error.output.replace(url, without_login(url)), 300).rstrip(".")
        raise _LeftEmptyError(f"it could not be fetched: {said}") from None
    return copy


def _is_checked_out(owner: Repository, path: str) -> bool:
    return owner.checkout is not None and (owner.checkout / path / ".git").exists()


def _is_initialised(config: Config, section: str) -> bool:
    is_active = config.is_enabled(f"{section}.active") or not config.get(f"{section}.active")
    return is_active and bool(config.get(f"{section}.url"))


async def _is_new(owner: Repository, parent: _Parent, path: str) -> bool:
    """Say whether a submodule is new to the user, who thus has not chosen to go without it."""
    in_checkout = owner.root / path
    if in_checkout.is_dir() and not any(in_checkout.iterdir()):  # as git leaves one not initialised
        return False
    if parent.prefix:
        return True
    # The checkout may only be on another branch.
    branches = (f"--exclude={LANES.removeprefix(BRANCHES)}*", "--branches")
    additions = ("log", "-1", "--format=%H", "--no-renames", "--diff-filter=AT", parent.commit)
    return bool(await owner.git.text(*additions, "--not", *branches, "--", f":(literal){path}"))


def _absolute_url(url: str, parent: Repository, config: Config) -> str:
    if not url.startswith(("./", "../")):
        return url
    origin = config.get("remote.origin.url") or str(parent.root)
    scheme, separator, path = origin.rpartition(":")
    slashes = "//" if path.startswith("//") else ""
    return f"{scheme}{separator}{slashes}{posixpath.normpath(f'{path[len(slashes) :]}/{url}')}"


async def _fetch(owner: Repository, copy: Repository, url: str, commit: Oid) -> None:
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


async def _has_object(repo: Repository, commit: Oid) -> bool:
    return (await repo.git.run("cat-file", "-e", commit, ok=ANY_EXIT)).code == 0
