"""What a job gets of the user's checkout: the files that `.worktreeinclude` names, and hooks."""

import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from cyberined.git.checkout import ignored_among, untracked_named_in
from cyberined.git.repository import Repository
from cyberined.git.worktree import Worktree
from cyberined.model.settings import UserOnlySettings
from cyberined.redaction import Secrets
from cyberined.system.files import is_real_directory, remove_tree, special_files
from cyberined.system.tasks import in_thread
from cyberined.workspace.pool import Slot
from cyberined.workspace.variables import local_secrets

COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")
MERGE_HOOKS = ("pre-merge-commit", *COMMIT_HOOKS[1:])
_MAX_SCRIPT_BYTES = 2**16
_INCLUDE_FILE = ".worktreeinclude"
_MAX_SETTINGS_BYTES = 2**20
_MAX_SETTINGS_FILES = 200  # a directory with more holds dependencies, and their test data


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
            if directory == own:  # the hooks are not for an agent's own commits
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
