"""What a check of single test files takes over from the CMake build of a whole check.

That is the answers of the configuration, and the object files for which the compiler has listed
what it read. Configuring still runs, and so does each generator and each link.
"""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from cyberined.system.files import read_untrusted, replace_file
from cyberined.workspace.build_store import Entry

_CACHE = "CMakeCache.txt"
# Each object of a Makefile depends on the last two, which CMake rewrites only to change them.
_SETTINGS = (_CACHE, "CMakeFiles/[0-9]*/*.cmake", "**/flags.make", "**/compiler_depend.ts")
_MAX_BYTES = 2**26
_LIST = ".d"
_OBJECTS = (".o", f".o{_LIST}")
_OWN = b"@CYBERINE_JOB_DIRECTORY@"
"""Stands for the directory that has a job's links to ccache, which CMake takes for compilers."""


def build_directories(worktree: Path) -> set[Path]:
    return {one.parent for glob in ("*", "*/*") for one in worktree.glob(f"{glob}/{_CACHE}")}


def move_out(build: Path, destination: Path, own: Path) -> None:
    """Move what can be reused out of a build directory."""
    files = [file for glob in _SETTINGS for file in build.glob(glob)]
    for listed in build.glob(f"**/*.o{_LIST}"):
        files += [listed.with_suffix(""), listed]
    for file in files:
        target = destination / file.relative_to(build)
        if file.resolve() == file and file.is_file() and target.resolve() == target:
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
            _replace_in(target, os.fsencode(own), _OWN)


def restore(entry: Entry, cache: str, worktree: Path, changed: Sequence[str], own: Path) -> None:
    """Copy a build into the worktree, less the objects that were made from a changed file."""
    moment = time.time_ns()  # one for all, so that none is older than a file that it depends on
    for file in entry.fill_in(cache, worktree, list(_unaffected(entry, cache, changed))):
        _replace_in(file, _OWN, os.fsencode(own))
        os.utime(file, ns=(moment, moment))


def _replace_in(file: Path, old: bytes, new: bytes) -> None:
    if not file.name.endswith(_OBJECTS):
        replace_file(file, read_untrusted(file, _MAX_BYTES).replace(old, new))


def _unaffected(entry: Entry, cache: str, changed: Sequence[str]) -> Iterator[str]:
    names = [os.fsencode(PurePosixPath(path).name) for path in changed]
    for file in entry.caches[cache]:
        if file.endswith(f".o{_LIST}"):
            read = (entry.path_of(cache) / file).read_bytes()
            if not any(name in read for name in names):
                yield from (file, file.removesuffix(_LIST))
        elif not file.endswith(_OBJECTS):
            yield file
