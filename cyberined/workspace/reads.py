"""Observing what a command reads in a worktree, and telling whether a change could matter to it.

Every access time is set to zero before the command runs, so one that differs afterwards shows that
a file was read or a directory was listed. That needs no tracer, and holds for any program.

A test for a file's existence leaves no trace. So every deletion counts as a change, and so does
every addition, unless the command had no way to know the new file's name. An install that lists a
directory, as setuptools does to find packages, therefore runs again for each new file there.
"""

import fcntl
import os
import re
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cyberined.git.diff import EMPTY_BLOBS, EXECUTABLE, REGULAR, Change
from cyberined.system.files import read_untrusted

_FICLONE = 0x40049409
# Git reads HEAD and its config for any command, even the `git config` with which husky installs.
_GIT_CONTENT = ("index", "packed-refs", "objects/info/alternates")
_UPWARD_PATH = re.compile(rb"(?<![\w./])(?:\./)?(?:\.\./)+[\w@][\w./@+-]*")
_MAX_TEXT_BYTES = 2**26


class Reads(NamedTuple):
    """What a command read. Paths are from the top of the worktree, which is "." itself."""

    files: list[str]
    directories: list[str]
    through_git: bool
    """Whether the command asked git about files or history, and so depends on the whole commit."""

    def first_that_matters(
        self, changed: Sequence[Change], tracked: Sequence[str], top: Path, command: str
    ) -> str | None:
        """Name a changed path that the command may notice. `tracked` lists the old files."""
        read = set(self.files)
        for change in changed:
            if change.path in read or not _is_plain_edit_or_addition(change):
                return change.path
        added = [PurePosixPath(change.path) for change in changed if change.added]
        if not added:
            return None
        suffixes: dict[PurePosixPath, set[str]] = {}
        for file in map(PurePosixPath, tracked):
            for directory in file.parents:
                suffixes.setdefault(directory, set()).add(file.suffix)
        # Tools look for their files at the top, and beside the manifests that they have read.
        searched = {".", *self.directories, *(str(PurePosixPath(one).parent) for one in read)}
        contents = (read_untrusted(top / one, _MAX_TEXT_BYTES) for one in self.files)
        text = b"\n".join([*map(os.fsencode, (command, *self.files)), *contents])
        for path in added:
            directory = next((one for one in path.parents if one in suffixes), PurePosixPath())
            # An import or a script may name a file without its suffix.
            names = (*path.relative_to(directory).parts, f"{path.parent.name}/{path.stem}")
            if (
                str(directory) in searched
                or path.suffix not in suffixes[directory] - {""}
                or any(_has_word(text, name) for name in names)
            ):
                return str(path)
        return None

    def paths_outside(self, top: Path, checkout: Path, command: str) -> Iterator[Path]:
        """Yield what the command or its files name beyond the checkout, such as `../shared`."""
        for file in ("", *self.files):
            text = read_untrusted(top / file, _MAX_TEXT_BYTES) if file else os.fsencode(command)
            for relative in set(_UPWARD_PATH.findall(text)) if b"../" in text else ():
                directory = checkout / PurePosixPath(file).parent
                path = Path(os.path.normpath(directory / os.fsdecode(relative)))
                if not path.is_relative_to(checkout) and os.path.lexists(path):
                    yield path


class Watch:
    """Watches files and directories of a worktree, and the job's repository, from now on."""

    def __init__(self, top: Path, names: Collection[str], git_dir: Path) -> None:
        self._top, self._git_dir = top, git_dir
        renew(top, names)
        self._before = {name: os.lstat(top / name) for name in names}
        for name in ("HEAD", "config", *_GIT_CONTENT):
            os.utime(git_dir / name, ns=(0, (git_dir / name).stat().st_mtime_ns))

    def collect(self) -> Reads:
        """Return what has been read. Nothing but the command may have looked at the files."""
        files, directories = [], []
        for name, before in self._before.items():
            path = self._top / name
            if path.is_dir() and not path.is_symlink():
                directories += [name] if _was_read(path) else []
            # A hard link, as pnpm makes, takes the content without reading it, but sets the ctime.
            elif _was_read(path) or path.lstat().st_ctime_ns != before.st_ctime_ns:
                files.append(name)
        git = self._git_dir
        reads_head_itself = _was_read(git / "HEAD") and not _was_read(git / "config")
        through_git = reads_head_itself or any(_was_read(git / name) for name in _GIT_CONTENT)
        return Reads(files, directories, through_git)


def renew(top: Path, names: Iterable[str]) -> None:
    """Make files unread, and as new as in a fresh clone.

    uv keeps a wheel of a local package while the times of its pyproject.toml stay the same.
    """
    now = time.time_ns()
    for name in names:
        with suppress(FileNotFoundError):
            os.utime(top / name, ns=(0, now), follow_symlinks=False)


def records_reads(directory: Path) -> bool:
    """Say whether access times in a directory show each way to take a file's content."""
    if sys.platform != "linux":  # macOS clones files, and that cannot be tried out from here
        return False
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as name:
        top = Path(name)
        for file in ("read", "cloned"):
            (top / file).write_bytes(b"x")
        renew(top, [".", "read", "cloned"])
        (top / "read").read_bytes()
        list(top.iterdir())
        with (top / "cloned").open("rb") as source, (top / "clone").open("wb") as clone:
            try:
                fcntl.ioctl(clone, _FICLONE, source.fileno())  # as `cp` does where it can
            except OSError:
                source.read()
        return all(_was_read(top / one) for one in (".", "read", "cloned"))


def _was_read(path: Path) -> bool:
    try:
        return path.lstat().st_atime_ns != 0
    except OSError:  # it was removed
        return True


def _is_plain_edit_or_addition(change: Change) -> bool:
    """Say whether a change is to a regular file, and passes tests such as `-x` and `-s` alike."""
    if change.new_mode not in (REGULAR, EXECUTABLE) or change.path.endswith(".gitattributes"):
        return False
    is_or_was_empty = change.old in EMPTY_BLOBS or change.new in EMPTY_BLOBS
    return change.added or (change.old_mode == change.new_mode and not is_or_was_empty)


def _has_word(text: bytes, word: str) -> bool:
    name = re.escape(os.fsencode(word))
    return re.search(rb"%s(?<![\w-]%s)(?![\w-])" % (name, name), text) is not None
