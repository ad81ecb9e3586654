"""The user's git hooks, put where a job can run them."""

import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cyberined.git.repository import Repository
from cyberined.system.files import remove_tree
from cyberined.workspace.pool import Slot

COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")
MERGE_HOOKS = ("pre-merge-commit", *COMMIT_HOOKS[1:])
_MAX_SCRIPT_BYTES = 2**16


@dataclass(frozen=True)
class UserHooks:
    repo: Repository
    directory: Path
    names: tuple[str, ...]

    @classmethod
    async def of(
        cls, repo: Repository, wanted: Iterable[str] = (*COMMIT_HOOKS, MERGE_HOOKS[0])
    ) -> Self:
        """Find those that the main checkout has, so that a result cannot bring its own."""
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
        """Give a function that makes the command line for one hook, with its arguments."""
        directory, own = self.directory, slot.private.git_dir / "hooks"
        if self.in_tree is not None:
            directory = cwd / self.in_tree
            await self._add_untracked(slot.worktree.path)
        elif self.directory.is_relative_to(self.repo.git_dir):
            self._copy(directory := own, slot.worktree.path, cwd)

        def command(name: str, *arguments: str) -> list[str]:
            run = ("hook", "run", "--ignore-missing", name)
            return ["git", "-c", f"core.hooksPath={directory}", *run, "--", *arguments]

        try:
            yield command
        finally:
            if directory == own:  # an agent's own commits do not face them
                remove_tree(own)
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
                remove_tree(copy)
                shutil.copy2(source, copy)

    def _within_checkout(self, path: Path) -> Path | None:
        checkout = self.repo.checkout
        if (
            checkout
            and path.is_relative_to(checkout)
            and not path.is_relative_to(self.repo.git_dir)
        ):
            return path.relative_to(checkout)
        return None
