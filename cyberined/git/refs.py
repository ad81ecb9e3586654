"""Listing refs, also damaged ones, and telling without git that refs have not changed."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from cyberined.git.command import Git
from cyberined.model.names import LANES, Oid
from cyberined.system.tasks import all_of

T = TypeVar("T")

_COARSEST_TIMESTAMP_SECONDS = 2
_MAX_SMALL_FILE_BYTES = 4096
_MAX_LOOSE_REFS = 100  # git lists more than this faster than they are compared here
_MAX_CACHED_ANSWERS = 1000


class RefCache(Generic[T]):
    """Git's answers about refs, each valid while the files that hold those refs are unchanged."""

    def __init__(self, git_dir: Path) -> None:
        self._git_dir = git_dir
        self._answers: dict[tuple[str, ...], tuple[object, T]] = {}
        self._asking: dict[tuple[str, ...], asyncio.Event] = {}

    async def get(self, names: tuple[str, ...], ask_git: Callable[[], Awaitable[T]]) -> T:
        """Return the cached answer, or else git's.

        Each name is a full ref, or a prefix with a slash. A prefix does not cover the lanes.
        """
        if asking := self._asking.get(names):  # jobs that start together share one answer
            await asking.wait()
        before = self._fingerprint(names)
        if (cached := self._answers.get(names)) and cached[0] == before:
            return cached[1]
        if before is None:
            return await ask_git()
        self._asking[names] = done = asyncio.Event()
        try:
            answer = await ask_git()
        finally:
            self._asking.pop(names, None)
            done.set()
        if before == self._fingerprint(names):
            if len(self._answers) >= _MAX_CACHED_ANSWERS:
                self._answers.clear()
            self._answers[names] = (before, answer)
        return answer

    def _fingerprint(self, names: tuple[str, ...]) -> object:
        """Return a value that changes whenever one of the refs does, or None if there is none."""
        loose = list(islice(self._loose_files(names), _MAX_LOOSE_REFS + 1))
        if len(loose) > _MAX_LOOSE_REFS or not all(name.startswith("refs/") for name in names):
            return None
        # Loose files first, as git packs a ref before it deletes the loose file.
        paths = [*loose, self._git_dir / "packed-refs", self._git_dir / "reftable/tables.list"]
        try:
            versions = {path: _file_version(path) for path in paths}
        except OSError:
            return None
        # A symbolic ref changes with its target.
        prefixes = tuple(os.fsencode(f"ref: {name}") for name in names if name.endswith("/"))
        contents = (versions[path][1] for path in loose)
        if any(one.startswith(b"ref:") and not one.startswith(prefixes) for one in contents):
            return None
        return versions

    def _loose_files(self, names: tuple[str, ...]) -> Iterator[Path]:
        for name in names:
            if not name.endswith("/"):
                yield self._git_dir / name
                continue
            for parent, _, files in os.walk(self._git_dir / name):
                if not Path(parent).is_relative_to(self._git_dir / LANES):
                    yield from (Path(parent, file) for file in files)


def _file_version(path: Path) -> tuple[tuple[int, ...], bytes]:
    """Return a file's status, and its content unless the status is sure to show any change."""
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        # A rewrite within one tick of the file system's clock can reuse the inode and the time.
        is_recent = time.time() - status.st_mtime <= _COARSEST_TIMESTAMP_SECONDS
        content = file.read() if is_recent or status.st_size <= _MAX_SMALL_FILE_BYTES else b""
        return (status.st_ino, status.st_size, status.st_mtime_ns), content
    return (), b""


class RefBusyError(Exception):
    """The ref could not be written just now, most often because someone holds its lock."""


class RefListing(NamedTuple):
    tips: dict[str, Oid]
    broken: list[str]


async def list_refs(git: Git, *patterns: str) -> RefListing:
    listed = await git.with_env(LC_ALL="C").run(
        "for-each-ref", "--format=%(objectname) %(refname)", *patterns
    )
    pairs = (line.split(" ", 1) for line in os.fsdecode(listed.stdout).split("\n") if line)
    return RefListing({name: Oid(oid) for oid, name in pairs}, _broken(listed.stderr))


async def unmatched_refs(git: Git, prefix: str, twin_prefix: str) -> RefListing:
    """List the refs below `prefix` that have no twin of the same name and value below the other."""
    # As whole lines, since there may be tens of thousands and only a few are wanted.
    listing = ("for-each-ref", f"--format=%(refname:lstrip={prefix.count('/')}) %(objectname)")
    both = await all_of(
        git.with_env(LC_ALL="C").run(*listing, one) for one in (prefix, twin_prefix)
    )
    refs, twins = (set(os.fsdecode(one.stdout).split("\n")) for one in both)
    pairs = (line.split(" ") for line in sorted(refs - twins) if line)
    tips = {prefix + name: Oid(oid) for name, oid in pairs}
    return RefListing(tips, [ref for one in both for ref in _broken(one.stderr)])


def _broken(warnings: bytes) -> list[str]:
    return re.findall(r"(?m)ignoring broken ref (.+)$", os.fsdecode(warnings))
