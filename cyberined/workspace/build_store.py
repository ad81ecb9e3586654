"""The caches that whole checks have filled, stored by the tree that was checked.

An entry is written under another name, renamed, and never changed. A copy of it counts only if it
matches the entry's list of files, so neither a crash nor a removal in mid-copy needs a lock.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from cyberined.git.repository import Repository
from cyberined.system.files import remove_tree, special_files, write_atomically

_MAX_ENTRIES = 24
_MAX_BYTES = 8 * 2**30
_MIN_FREE_BYTES = 2**30
_MAX_AGE_SECONDS = 7 * 24 * 3600  # the libraries on the machine change too
_DRAFT_SECONDS = 3600
_INDEX = "index.json"


class Entry(NamedTuple):
    directory: Path
    since: float
    """When the oldest of the entry's files may have been built."""
    caches: dict[str, dict[str, int]]
    """The size of each file of each cache."""

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        with suppress(OSError, ValueError, TypeError):
            entry = cls(directory, *json.loads((directory / _INDEX).read_bytes()))
            if 0 <= time.time() - entry.since < _MAX_AGE_SECONDS:
                return entry
        return None

    @property
    def size(self) -> int:
        return sum(sum(sizes.values()) for sizes in self.caches.values())

    def copy(self, cache: str, place: Path) -> bool:
        """Copy a whole cache to a free path, with its files' times. Say whether that worked."""
        with suppress(OSError):
            os.utime(self.directory)
            if _has_room(place.parent, self.size):
                shutil.copytree(self.path_of(cache), place, symlinks=True, ignore=special_files)
                if dict(_sizes(place)) == self.caches[cache]:
                    return True
                self.remove()
        remove_tree(place)
        return False

    def fill_in(self, cache: str, place: Path, names: Iterable[str]) -> list[Path]:
        """Copy the named files of a cache that `place` lacks, and return the copies' paths."""
        copied = []
        for name in names if _has_room(place.parent, self.size) else ():
            # `place` may have links in it, which must not lead a write elsewhere.
            if not os.path.lexists(target := place / name) and target.resolve() == target:
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(self.path_of(cache) / name, target, follow_symlinks=False)
                except OSError:
                    remove_tree(target)
                else:
                    copied.append(target)
        return copied

    def remove(self) -> None:
        _remove(self.directory)

    def path_of(self, cache: str) -> Path:
        return self.directory / str(list(self.caches).index(cache))


@dataclass(frozen=True)
class BuildStore:
    repo: Repository

    @property
    def directory(self) -> Path:
        return self.repo.state_dir / "builds"

    def names(self) -> set[str]:
        return {path.name for path in self.directory.glob("[!.]*")}

    def get(self, name: str) -> Entry | None:
        return Entry.read(self.directory / name)

    def put(self, name: str, caches: Mapping[str, Path], since: float) -> None:
        """Move the caches into a new entry, if there is room for it."""
        with suppress(OSError):  # the disk is full, or another check has stored the same tree
            self.directory.mkdir(exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=".", dir=self.directory))
            try:
                sizes = {}
                for number, (cache, place) in enumerate(caches.items()):
                    sizes[cache] = dict(_sizes(shutil.move(place, draft / str(number))))
                write_atomically(draft / _INDEX, json.dumps([since, sizes]))
                size = Entry(draft, since, sizes).size
                if size <= _MAX_BYTES / 2 and _has_room(draft, size):
                    _remove(self.directory / name)
                    draft.rename(self.directory / name)
            finally:
                remove_tree(draft)
                self._trim()

    def _trim(self) -> None:
        """Keep the entries that were last made or used, and remove what a crash has left."""
        count = size = 0
        for path in sorted(self.directory.iterdir(), key=_last_use, reverse=True):
            if path.name.startswith("."):
                if time.time() - _last_use(path) > _DRAFT_SECONDS:
                    remove_tree(path)
            elif (
                (one := Entry.read(path)) and count < _MAX_ENTRIES and size + one.size <= _MAX_BYTES
            ):
                count, size = count + 1, size + one.size
            else:
                _remove(path)


def _remove(entry: Path) -> None:
    with suppress(OSError):
        (entry / _INDEX).unlink(missing_ok=True)
        remove_tree(entry)


def _last_use(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _has_room(directory: Path, size: int) -> bool:
    """Say whether a copy leaves the build itself enough of the disk."""
    usage = shutil.disk_usage(directory)
    return usage.free > 2 * size + min(_MIN_FREE_BYTES, usage.total // 20)


def _sizes(directory: Path | str, prefix: str = "") -> Iterator[tuple[str, int]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _sizes(entry.path, f"{prefix}{entry.name}/")
            elif entry.is_symlink() or entry.is_file():
                yield prefix + entry.name, entry.stat(follow_symlinks=False).st_size
