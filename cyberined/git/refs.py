"""Listing refs, also damaged ones, and telling without git that refs have not changed."""

import os
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from cyberined.git.command import Git
from cyberined.model.names import Oid

T = TypeVar("T")

_COARSEST_TIMESTAMP_SECONDS = 2
_MAX_SMALL_FILE_BYTES = 4096
_MAX_CACHED_ANSWERS = 1000


class RefCache(Generic[T]):
    """Git's answers about refs, each valid while the files that hold those refs are unchanged.

    This is for refs that are polled. A waiting driver reads its run's ref ten times a second, and
    where libgit2 cannot read it, that takes 2.4 ms of CPU by git and 0.05 ms here.
    """

    def __init__(self, git_dir: Path) -> None:
        self._git_dir = git_dir
        self._answers: LRUCache[str, tuple[object, T]] = LRUCache(_MAX_CACHED_ANSWERS)

    async def get(self, name: str, ask_git: Callable[[], Awaitable[T]]) -> T:
        """Return the cached answer for a full ref or a prefix with a slash, or else git's."""
        before = self._fingerprint(name)
        if (cached := self._answers.get(name)) and cached[0] == before:
            return cached[1]
        answer = await ask_git()
        if before is not None and before == self._fingerprint(name):
            self._answers[name] = (before, answer)
        return answer

    def _fingerprint(self, name: str) -> object:
        """Return a value that changes whenever one of the refs does, or None if there is none."""
        if not name.startswith("refs/"):
            return None
        path = self._git_dir / name
        below = (Path(parent, file) for parent, _, files in os.walk(path) for file in files)
        loose = list(below) if name.endswith("/") else [path]
        # Loose files first, as git packs a ref before it deletes the loose file.
        paths = [*loose, self._git_dir / "packed-refs", self._git_dir / "reftable/tables.list"]
        try:
            versions = {path: _file_version(path) for path in paths}
        except OSError:
            return None
        # A symbolic ref changes with its target.
        return None if any(versions[one][1].startswith(b"ref:") for one in loose) else versions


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
    broken = re.findall(r"(?m)ignoring broken ref (.+)$", os.fsdecode(listed.stderr))
    return RefListing(parse_refs(os.fsdecode(listed.stdout)), broken)


def parse_refs(listing: str) -> dict[str, Oid]:
    """Read lines of an id and a ref's name, with a space or a tab between them."""
    pairs = (line.replace("\t", " ").partition(" ") for line in listing.split("\n") if line)
    return {ref: Oid(oid) for oid, _, ref in pairs}
