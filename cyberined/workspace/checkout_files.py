"""What a job gets of the user's checkout, beside the commit: the files that `.worktreeinclude`
names, the ignored directories that the environment points into, and the directories next door.
"""

import os
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.checkout import ignored_among, untracked_named_in
from cyberined.git.crash_recovery import WorktreeList
from cyberined.git.repository import Repository
from cyberined.git.worktree import Worktree
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import Secrets
from cyberined.system.files import (
    is_real_directory,
    remove_tree,
    special_files,
    state_home,
    visible_worktrees_home,
)
from cyberined.system.tasks import in_thread
from cyberined.workspace.pool import Slot
from cyberined.workspace.variables import local_secrets

_INCLUDE_FILE = ".worktreeinclude"
_MAX_SETTINGS_BYTES = 2**20
_MAX_SETTINGS_FILES = 200  # a directory with more holds dependencies, and their test data
_MAX_SIBLINGS = 500


class Borrowed(NamedTuple):
    """An ignored directory or an untracked file, which the sandbox shows at its own path."""

    checkout: Path
    path: str

    @property
    def place(self) -> Path:
        return self.checkout / self.path


async def included_paths(repo: Repository) -> list[str]:
    """List the ignored files and directories (with a slash) that `.worktreeinclude` names."""
    if repo.checkout is None or not (repo.checkout / _INCLUDE_FILE).is_file():
        return []
    named = await untracked_named_in(repo.git, _INCLUDE_FILE)
    ignored = set(await ignored_among(repo.git, named))
    if partly := [path for path in named if path.endswith("/") and path not in ignored]:
        files = await untracked_named_in(repo.git, _INCLUDE_FILE, *partly)
        ignored.update(await ignored_among(repo.git, files))
    directories = tuple(path for path in ignored if path.endswith("/"))
    return sorted(path for path in ignored if not path.rstrip("/").startswith(directories))


def copy_included(worktree: Worktree, paths: Iterable[str]) -> None:
    for path in paths:
        source, copy = worktree.repo.root / path, worktree.path / path
        # A candidate may have committed a file of that name, or a link that leads elsewhere.
        if os.path.lexists(copy) or copy.resolve() != copy:
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if is_real_directory(source):
            shutil.copytree(source, copy, symlinks=True, ignore=special_files)
        elif source.is_file():
            shutil.copy2(source, copy)
        elif source.is_dir():
            copy.symlink_to(source.readlink())


async def secrets_of(
    repo: Repository, user_only: UserOnlySettings, included: Sequence[str] | None = None
) -> Secrets:
    """Collect the secrets of the environment, of git's config and of the included files."""
    secrets = local_secrets(user_only)
    for key, value, _ in (await repo.config()).settings:
        secrets.add_variables({key: value, "url": key})
        if key.endswith(".extraheader") and value.strip():
            secrets.add("", value.split()[-1])
    paths = await included_paths(repo) if included is None else included
    if paths:
        await in_thread(add_secrets_in, secrets, [repo.root / path for path in paths])
    return secrets


def add_secrets_in(secrets: Secrets, paths: Iterable[Path]) -> None:
    for path in paths:
        inner = list(islice(path.rglob("*"), _MAX_SETTINGS_FILES + 1)) if path.is_dir() else [path]
        for file in inner if len(inner) <= _MAX_SETTINGS_FILES else ():
            with suppress(OSError):
                if file.is_file() and file.stat().st_size <= _MAX_SETTINGS_BYTES:
                    secrets.add_file(file.name, file.read_text("utf-8-sig", "surrogateescape"))


def checkouts_named_in(repo: Repository, texts: Sequence[str]) -> list[Path]:
    """List the user's other worktrees that variables or commands point into."""
    ours = (state_home(), visible_worktrees_home())
    theirs = (p for p in WorktreeList(repo.git_dir).paths() if not any(map(p.is_relative_to, ours)))
    return sorted(path for path in theirs if path.is_dir() and any(_paths_in(path, texts)))


async def borrowed_paths(
    worktree: Worktree, checkouts: Sequence[Path], texts: Sequence[str]
) -> list[Borrowed]:
    """Find what the texts name in the checkouts, and the worktree would hide by lacking it."""
    found: list[Borrowed] = []
    for checkout in checkouts:
        inner = [other for other in checkouts if checkout in other.parents]
        named = {
            path.relative_to(checkout)
            for path in (*_paths_in(checkout, texts), *_virtualenvs_in(checkout, texts))
            if ".." not in path.parts and not any(map(path.is_relative_to, inner))
        }
        lacking = {path: _lacking(worktree.path, checkout, path) for path in sorted(named)}
        directories = {
            f"{step}/" for steps in lacking.values() for step in steps if (checkout / step).is_dir()
        }
        ignored = await ignored_among(worktree.repo.git, sorted(directories)) if directories else []
        for path, steps in lacking.items():
            for step in steps:
                place = checkout / step
                is_whole = f"{step}/" in ignored or (place / "pyvenv.cfg").is_file()
                if is_whole or (step == path and place.is_file()):
                    found.append(Borrowed(checkout, str(step)))
                    break
    return list(dict.fromkeys(found))


def make_mount_point(worktree: Path, borrowed: Borrowed) -> None:
    place = worktree / borrowed.path
    place.parent.mkdir(parents=True, exist_ok=True)
    if borrowed.place.is_dir():
        place.mkdir(exist_ok=True)
    elif not os.path.lexists(place):
        place.touch()


def link_siblings(worktree: Worktree) -> None:
    """Make `../shared` lead where it does from the checkout, for a job without a sandbox."""
    if (checkout := worktree.repo.checkout) is None:
        return
    with suppress(OSError):
        for sibling in islice(checkout.parent.iterdir(), _MAX_SIBLINGS):
            link = worktree.path.parent / sibling.name
            if sibling.name[0] != "." and sibling.is_dir() and not os.path.lexists(link):
                link.symlink_to(worktree.path if sibling == checkout else sibling)


def _paths_in(directory: Path, texts: Iterable[str]) -> Iterator[Path]:
    """Yield the directory and paths below it. It is not known if a space ends one."""
    for rest in (r"[^:;'\"\n]*", r"[^:;'\"\s]*"):
        pattern = rf"{re.escape(str(directory))}(?:/{rest}|(?![^:;'\"\s]))"
        yield from (Path(found) for text in texts for found in re.findall(pattern, text))


def _virtualenvs_in(checkout: Path, texts: Iterable[str]) -> Iterator[Path]:
    """Yield the virtualenvs that a command names by a relative path, as in `.venv/bin/pytest`."""
    pattern = r"(?<![\w/.-])([\w.][\w./-]*)/bin/"
    places = (checkout / name for text in texts for name in re.findall(pattern, text))
    return (place for place in places if (place / "pyvenv.cfg").is_file())


def _lacking(worktree: Path, checkout: Path, path: Path) -> list[Path]:
    """List the leading parts of a path that the checkout has, and the worktree does not."""
    steps = [*reversed(path.parents[:-1]), path] if path.name else []
    lacking = []
    for step in steps:
        own = worktree / step
        if not os.path.exists(checkout / step) or (checkout / step).is_symlink():  # noqa: PTH110
            break
        if not os.path.lexists(own) or (is_real_directory(own) and not any(own.iterdir())):
            lacking.append(step)
        elif not is_real_directory(own):
            break
    return lacking


COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")
MERGE_HOOKS = ("pre-merge-commit", *COMMIT_HOOKS[1:])
_MAX_SCRIPT_BYTES = 2**16


@dataclass(frozen=True)
class UserHooks:
    """The user's git hooks, and the means to put them where a job can run them."""

    repo: Repository
    directory: Path
    names: tuple[str, ...]

    @classmethod
    async def of(
        cls, repo: Repository, wanted: Iterable[str] = (*COMMIT_HOOKS, MERGE_HOOKS[0])
    ) -> Self:
        """Find the hooks that the main checkout has, so that a result cannot bring its own."""
        directory = Path(os.path.normpath(await repo.hooks_directory()))
        names = (name for name in wanted if os.access(directory / name, os.X_OK))
        return cls(repo, directory, tuple(names))

    def texts(self) -> list[str]:
        """Return the start of each hook's script, in which to look for the paths that it needs."""
        texts = [str(self.directory)] if self.names and self.in_tree is None else []
        for name in self.names:
            with suppress(OSError), (self.directory / name).open("rb") as script:
                texts.append(os.fsdecode(script.read(_MAX_SCRIPT_BYTES)).replace("\0", " "))
        return texts

    @property
    def in_tree(self) -> Path | None:
        """The directory's path within the checkout, as with husky's `.husky/_`."""
        return self._within_checkout(self.directory)

    def linked_files(self) -> list[Path]:
        """List the files of the checkout that the hooks are symbolic links to."""
        targets = (self._within_checkout((self.directory / one).resolve()) for one in self.names)
        return [target for target in targets if target]

    @asynccontextmanager
    async def installed(self, slot: Slot, cwd: Path) -> AsyncIterator[Callable[..., list[str]]]:
        """Install the hooks, and yield a function that makes the command line for one of them."""
        directory, own = self.directory, slot.private.git_dir / "hooks"
        if self.in_tree is not None:
            directory = cwd / self.in_tree
            await self._add_untracked(slot.worktree.path)
        elif self.directory.is_relative_to(self.repo.git_dir):
            await in_thread(self._copy, directory := own, slot.worktree.path, cwd)

        def command(name: str, *arguments: str) -> list[str]:
            run = ("hook", "run", "--ignore-missing", name)
            return ["git", "-c", f"core.hooksPath={directory}", *run, "--", *arguments]

        try:
            yield command
        finally:
            if directory == own:  # an agent's own commits do not face them
                await in_thread(remove_tree, own)
                own.mkdir()

    def _copy(self, copy: Path, worktree: Path, cwd: Path) -> None:
        remove_tree(copy)
        copy.mkdir()
        for entry in (entry for entry in self.directory.iterdir() if entry.suffix != ".sample"):
            target = self._within_checkout(entry.resolve())
            if target and os.path.lexists(worktree / target):
                (copy / entry.name).symlink_to(cwd / target)
            elif entry.is_dir():
                shutil.copytree(entry, copy / entry.name, ignore_dangling_symlinks=True)
            elif entry.is_file():
                shutil.copy2(entry, copy)

    async def _add_untracked(self, worktree: Path) -> None:
        listing = ("ls-files", "-z", "--others", "--", f":(literal){self.in_tree}")
        for path in await self.repo.git.fields(*listing):
            source, copy = self.repo.root / path, worktree / path
            if source.is_file() and copy.parent.resolve() == copy.parent:
                copy.parent.mkdir(parents=True, exist_ok=True)
                await in_thread(remove_tree, copy)
                await in_thread(shutil.copy2, source, copy)

    def _within_checkout(self, path: Path) -> Path | None:
        checkout = self.repo.checkout
        if checkout and path.is_relative_to(checkout):
            return None if path.is_relative_to(self.repo.git_dir) else path.relative_to(checkout)
        return None
