"""Listing the untracked files of a worktree, and guessing which of them are build output.

The guess decides only whether a file is worth the user's attention. A job's files are kept either
way, so a name that is missing here costs a needless doubt, and a wrong name loses no work.
"""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cyberined.system.files import read_untrusted
from cyberined.text import utf8_safe

MAX_FILE_BYTES = 25 * 2**20
"""No larger new file goes into git."""
_MAX_LISTED_OF_A_KIND = 50

_CACHE = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.DS_Store|.*\.py[co]")
_ANYWHERE = re.compile(
    r"node_modules|.*\.(egg-info|dist-info|dSYM|xcuserdata)|cmake-build-.*|CMakeFiles|bazel-.*"
    r"|htmlcov|test-results|playwright-report|\.(?!github$|config$|env)[^/]*(cache|coverage).*"
    r"|\.(git|tox|nox|venv|eggs|hypothesis|gradle|next|nuxt|turbo|svelte-kit|nyc_output|terraform"
    r"|claude|codex|gemini|opencode|reasonix|aider.*|husky|yarn|pnp\..*|pnpm-store|bundle|idea"
    r"|dart_tool|stack-work|build|vite|deps|libs|dirstamp|benchmarks|kotlin|swiftpm)|Debug|Release"
)
_BESIDE_A_MANIFEST = re.compile(
    r"_?build([._-].*|dir)?|dist|target|out|obj|coverage|vendor|deps|tmp|temp|logs?|_?site|venv"
    r"|reports?|zig-out|dist-newstyle"
)
_MANIFEST = re.compile(
    r"package\.json|pyproject\.toml|setup\.py|Cargo\.toml|go\.mod|pom\.xml|build\.gradle(\.kts)?"
    r"|Makefile|CMakeLists\.txt|meson\.build|mix\.exs|Gemfile|composer\.json|conf\.py|.*\.\w+proj"
)
_OUTPUT_FILE = re.compile(
    r".*\.(o|obj|a|so|dylib|dll|exe|d|lo|la|class|beam|elc|gc(da|no|ov)|prof|profraw|out|log|pid"
    r"|tmp|bak|orig|rej|sw[op]|map|tsbuildinfo|whl|tgz|lock|(db|sqlite3?)-(wal|shm|journal))|.*~"
    r"|coverage\..*|lcov\.info|junit.*\.xml|package-lock\.json|CMakeCache\.txt|config\.status"
)
_FIXTURE = re.compile(r"(^|/)(tests?|specs?|testdata|_*fixtures_*)/.*\.(log|out|map|lock|tgz)$")
_OUTPUT_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg", "CMakeCache.txt")
_COMPILED = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"!<arch>", b"SQLite format 3")


class File(NamedTuple):
    path: str
    kind: str
    """A glob of the files that have its suffix, in the directory that git listed."""
    status: os.stat_result

    @property
    def size(self) -> int:
        return self.status.st_size

    def is_written_since(self, time: float) -> bool:
        # `mv` and `cp -p` keep a file's mtime. But its ctime also changes when another job links
        # to it, as pnpm and uv do.
        return self.status.st_mtime > time or (
            self.status.st_ctime > time and self.status.st_nlink == 1
        )


def files_at(
    top: Path, listed: Iterable[str], skips: Callable[[str], bool] = lambda _: False
) -> Iterator[File]:
    """Yield the files and links at the paths that git has listed, but in no skipped directory."""
    for root in listed:
        pending = [root.rstrip("/")]
        place = root if root.endswith("/") else "".join(root.partition("/")[:2]) * ("/" in root)
        for path in pending:
            on_disk = f"{top}/{path}"
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                status = os.lstat(on_disk)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    _, dot, suffix = path.rpartition("/")[2].rpartition(".")
                    yield File(path, f"{place}*{dot and dot + suffix}", status)
                elif stat.S_ISDIR(status.st_mode) and not skips(path):
                    if not os.access(on_disk, os.R_OK | os.X_OK):
                        Path(on_disk).chmod(status.st_mode | stat.S_IRWXU)
                    pending += sorted(f"{path}/{one.name}" for one in os.scandir(on_disk))


def by_kind(files: Iterable[File]) -> list[list[File]]:
    """Group the files, the rarest kind first, as what is written by hand is mostly rare."""
    groups = defaultdict[str, list[File]](list)
    for file in files:
        groups[file.kind].append(file)
    return sorted(groups.values(), key=len)


def names_of(files: Iterable[File]) -> list[str]:
    """Name the files by their paths, or by their kind where it has many."""
    return [
        utf8_safe(name)
        for group in by_kind(files)
        for name in (
            [group[0].kind] if len(group) > _MAX_LISTED_OF_A_KIND else [one.path for one in group]
        )
    ]


def is_cache(path: str) -> bool:
    """Say whether a file is no part of a result, even in a project that does not ignore it."""
    return any(map(_CACHE.fullmatch, path.split("/")))


class BuildOutput:
    """Says what looks like build output, among the ignored files of one worktree.

    An ignore rule alone does not tell: `lib/` is meant for a build, but hides `src/lib/app.py`.
    """

    def __init__(self, top: Path) -> None:
        self._top = top
        self.has_directory = cache(self._has_directory)
        self._has_marker = cache(self._finds_marker)

    def has_file(self, path: str) -> bool:
        directory, _, name = path.rpartition("/")
        if name.endswith(".sh") and _BESIDE_A_MANIFEST.fullmatch(directory):
            return self._has_marker(directory)  # such as `build/release.sh`
        return bool(
            self.has_directory(directory)
            or _CACHE.fullmatch(name)
            or _ANYWHERE.fullmatch(name)
            or (_OUTPUT_FILE.fullmatch(name) and not _FIXTURE.search(path))
            or read_untrusted(self._top / path, 16).startswith(_COMPILED)
        )

    def is_in_marked_directory(self, path: str) -> bool:
        """Say whether a build tool has marked a directory above the file as its own."""
        return any(self._has_marker(str(one)) for one in PurePosixPath(path).parents[:-1])

    def _has_directory(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        if not name:
            return False
        if self.has_directory(parent) or _CACHE.fullmatch(name) or _ANYWHERE.fullmatch(name):
            return True
        if self._has_marker(path):
            return True
        return bool(_BESIDE_A_MANIFEST.fullmatch(name)) and (
            not parent
            or any(_MANIFEST.fullmatch(one.name) for one in (self._top / parent).iterdir())
        )

    def _finds_marker(self, directory: str) -> bool:
        return any(os.path.lexists(self._top / directory / one) for one in _OUTPUT_MARKERS)


def is_within(path: str, listed: Collection[str]) -> bool:
    """Say whether the path is listed, or lies in a directory that is listed with a slash."""
    directories = accumulate(f"{name}/" for name in path.split("/")[:-1])
    return path in listed or any(directory in listed for directory in directories)
