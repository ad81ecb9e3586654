"""Staging files that others have written, so that no secret among them is ever stored in git."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cyberined.git.checkout import ignored_among
from cyberined.git.command import ANY_EXIT, Git, index_removals, nul_terminated
from cyberined.git.commits import object_format
from cyberined.git.diff import EXECUTABLE, REGULAR, SYMLINK
from cyberined.git.secret_scan import (
    copies_of_tracked,
    key_stores_among,
    not_tracked,
    secrets_in_file,
)
from cyberined.git.untracked import is_within
from cyberined.git.worktree import Worktree
from cyberined.model.names import Oid
from cyberined.redaction import Secrets
from cyberined.system.tasks import in_thread

_MAX_LOOSE_OBJECTS = 100


class _Entry(NamedTuple):
    mode: str
    blob: Oid


class Status(NamedTuple):
    modified: dict[str, _Entry]
    """Each changed or deleted file, with the entry that it was checked out from."""
    untracked: list[str]
    """A nested repository ends in a slash."""
    ignored: list[str]

    def with_repositories(self, paths: Iterable[str]) -> "Status":
        """List these directories as nested repositories.

        Git does not see one whose `.git` file leads to a path that only the sandbox has.
        """
        untracked, ignored = self.untracked, self.ignored
        for directory in (f"{path}/" for path in paths):
            if any(one.startswith(directory) for one in untracked):
                untracked = [
                    *(one for one in untracked if not one.startswith(directory)),
                    directory,
                ]
                ignored = [one for one in ignored if not one.startswith(directory)]
        return Status(self.modified, untracked, ignored)


class Index:
    """A temporary index of the worktree, which relies on nothing that a job could change."""

    def __init__(self, git: Git, tracked: Sequence[Oid], secrets: Secrets) -> None:
        """`tracked` has the worktree's commit, and then any other whose files hold no secret."""
        self.git, self._start, self._tracked, self._secrets = git, tracked[0], tracked, secrets
        self.redacted: dict[str, bytes] = {}
        self.key_stores: set[str] = set()

    async def add(
        self,
        paths: Collection[str],
        known: dict[str, _Entry] | None = None,
        *,
        or_redacted: bool = True,
    ) -> None:
        """Add, update or remove files as `git add` would, but store no secret and no key store.

        A file that is still as its entry in `known` has it is not stored again. A file with a
        secret is stored redacted, or without `or_redacted` not at all.
        """
        # Git refuses a path whose directory has become a symbolic link.
        gone = await in_thread(_beyond_links, self.git.cwd, paths)
        await self.git.set_index_entries(index_removals(gone, self._start))
        unchanged = await in_thread(self._unchanged, known or {})
        paths = [path for path in paths if path not in gone and path not in unchanged]
        stores = await in_thread(key_stores_among, self.git.cwd, paths)
        stores -= await copies_of_tracked(self.git, stores, self._tracked)
        self.key_stores |= stores
        paths = [path for path in paths if path not in stores]
        leaking = await self.secrets_in(paths)
        if plain := [path for path in paths if path not in leaking]:
            # Git then writes one pack, and not a file for each object.
            packing = ["core.bigFileThreshold=0"] * (len(plain) > _MAX_LOOSE_OBJECTS)
            options = ("--add", "--remove", "--replace", "-z", "--stdin")
            git = self.git.with_config(*packing)
            await git.run("update-index", *options, stdin=nul_terminated(plain))
        if or_redacted:
            entries = [await self._store_redacted(*pair) for pair in leaking.items()]
            await self.git.set_index_entries(entries)

    async def tree(self) -> Oid:
        return Oid(await self.git.text("write-tree"))

    async def secrets_in(self, paths: Collection[str]) -> dict[str, set[bytes]]:
        """Return the secrets of each file that has any that the project does not track."""

        def scan() -> dict[str, set[bytes]]:
            return {one: secrets_in_file(self.git.cwd, one, self._secrets) for one in paths}

        found, leaking = await in_thread(scan), {}
        new = await not_tracked(self.git, set[bytes]().union(*found.values()), self._tracked)
        for path in (path for path in found if found[path] & new):
            # A filter such as git-crypt hides the tracked version from a search.
            reading = ("cat-file", "--filters", f"{self._start}:{path}")
            before = (await self.git.run(*reading, ok=ANY_EXIT)).stdout
            if added := {secret for secret in found[path] & new if secret not in before}:
                leaking[path] = added
        return leaking

    def _unchanged(self, known: dict[str, _Entry]) -> set[str]:
        return {one for one, entry in known.items() if is_as_committed(self.git.cwd / one, entry)}

    async def _store_redacted(self, path: str, found: Collection[bytes]) -> str:
        on_disk = self.git.cwd / path
        is_link = on_disk.is_symlink()
        raw = os.fsencode(on_disk.readlink()) if is_link else await in_thread(on_disk.read_bytes)
        self.redacted[path] = content = await in_thread(self._secrets.remove, found, raw)
        name = os.fsdecode(self._secrets.remove(found, os.fsencode(path)))
        how = "--no-filters" if is_link else f"--path={name}"
        blob = await self.git.text("hash-object", "-w", "--stdin", how, stdin=content)
        return f"{_mode_of(on_disk)} {blob}\t{name}"


class _CopyingIndex(Index):
    """An index that scans and stores copies of the files.

    A job that is still at work could write a secret into a file just after its scan.
    """

    async def add(
        self,
        paths: Collection[str],
        known: dict[str, _Entry] | None = None,
        *,
        or_redacted: bool = True,
    ) -> None:
        git = self.git
        with tempfile.TemporaryDirectory(prefix=".files-", dir=git.cwd.parent) as directory:
            await in_thread(_copy_files, git.cwd, paths, Path(directory))
            self.git = replace(git, cwd=Path(directory)).with_env(GIT_WORK_TREE=directory)
            try:
                await super().add(paths, known, or_redacted=or_redacted)
            finally:
                self.git = git


@asynccontextmanager
async def own_index(
    worktree: Worktree,
    start: Oid,
    secrets: Secrets,
    merged: Sequence[Oid] = (),
    *,
    is_at_work: bool = False,
) -> AsyncIterator[Index]:
    """Yield a copy of the worktree's index as it was checked out at `start`."""
    kind = _CopyingIndex if is_at_work else Index
    with tempfile.TemporaryDirectory(prefix=".index-", dir=worktree.path.parent) as directory:
        copy = shutil.copy2(worktree.pristine_index, directory)
        git = (await worktree.git()).with_env(GIT_INDEX_FILE=str(copy))
        yield kind(git, [start, *merged], secrets)


async def read_status(git: Git) -> Status:
    # Git would look into a submodule by running there, with config that the job can write.
    options = ("--porcelain=v2", "-z", "--no-renames", "--ignore-submodules=all")
    status = Status({}, [], [])
    for line in await git.fields("status", *options, "--untracked-files=all", "--ignored=matching"):
        if line[0] in "?!":
            (status.untracked if line[0] == "?" else status.ignored).append(line[2:])
        elif line[0] == "1" and line[3] != ".":
            *_, mode, _, _, blob, path = line.split(" ", 8)
            status.modified[path] = _Entry(mode, Oid(blob))
    # Git does not list an ignored directory that has taken the place of a tracked file.
    places = {f"{path}/": git.cwd / path for path in status.modified}
    if replaced := [one for one, at in places.items() if at.is_dir() and at.resolve() == at]:
        status.ignored.extend(await ignored_among(git, replaced, "--no-index"))
    return status


def is_as_committed(on_disk: Path, entry: _Entry) -> bool:
    """Say whether a file is unchanged, though later attributes would store it differently."""
    with suppress(OSError):
        if entry.mode != SYMLINK and _mode_of(on_disk) == entry.mode and on_disk.is_file():
            header = f"blob {on_disk.stat().st_size}\0".encode()
            name = object_format(entry.blob)
            with on_disk.open("rb") as file:
                digest = hashlib.file_digest(file, lambda: hashlib.new(name, header))
            return digest.hexdigest() == entry.blob
    return False


def _copy_files(top: Path, paths: Iterable[str], directory: Path) -> None:
    """Copy the files and links that are still there, following no link on the way to them."""
    for path in paths:
        with ExitStack() as stack, suppress(FileNotFoundError, NotADirectoryError):
            *parents, name = path.split("/")
            at = None
            for part in (str(top), *parents):
                flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
                stack.callback(os.close, at := os.open(part, flags, dir_fd=at))
            mode, copy = os.lstat(name, dir_fd=at).st_mode, directory / path
            copy.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(mode):
                copy.symlink_to(os.readlink(name, dir_fd=at))
            elif stat.S_ISREG(mode):
                opened = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=at)
                with os.fdopen(opened, "rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
                copy.chmod(0o700 if mode & stat.S_IXUSR else 0o600)


def _mode_of(on_disk: Path) -> str:
    mode = on_disk.lstat().st_mode
    return SYMLINK if stat.S_ISLNK(mode) else EXECUTABLE if mode & stat.S_IXUSR else REGULAR


def _beyond_links(top: Path, paths: Collection[str]) -> set[str]:
    """Return the paths of which a parent directory is a symbolic link."""
    parents = {path.rpartition("/")[0] for path in paths}
    directories = {up for one in parents for up in PurePosixPath(one, "x").parents[:-1]}
    links = {f"{directory}/" for directory in directories if (top / directory).is_symlink()}
    return {path for path in paths if is_within(path, links)} if links else set()
