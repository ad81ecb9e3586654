"""Telling what tools leave in a worktree from what an agent wrote there.

An ignore rule alone does not tell: `lib/` is meant for a build, and also hides `src/lib/app.py`.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from cyberined.system.files import read_untrusted

_CACHE = re.compile(r"__pycache__|\.(pytest|mypy|ruff)_cache|\.DS_Store|.*\.py[co]")
_ANYWHERE = re.compile(
    r"node_modules|.*\.(egg-info|dist-info|dSYM|xcuserdata)|cmake-build-.*|CMakeFiles|bazel-.*"
    r"|htmlcov|test-results|playwright-report|\.(?!github$|config$|env)[^/]*(cache|coverage).*"
    r"|\.(tox|nox|venv|eggs|hypothesis|gradle|next|nuxt|turbo|svelte-kit|nyc_output|terraform|idea"
    r"|vscode|claude|codex|gemini|opencode|reasonix|aider.*|husky|yarn|pnp\..*|pnpm-store|bundle"
    r"|dart_tool|stack-work|build|vite|deps|libs|dirstamp|benchmarks|kotlin|swiftpm)"
)
_BESIDE_A_MANIFEST = re.compile(
    r"_?build.*|dist|target|out|bin|obj|coverage|vendor|deps|tmp|temp|logs?|site|venv|reports?"
    r"|Debug|Release|zig-out|dist-newstyle"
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
_MAX_WRITTEN_FILES = 2000


def is_cache(path: str) -> bool:
    """Say whether a file is never work, even in a project that does not ignore it."""
    return any(map(_CACHE.fullmatch, path.split("/")))


def written_files(worktree: Path, ignored: str) -> list[str]:
    """List the files at an ignored path that are not plainly build output."""
    found = []
    for path in _candidates(worktree, ignored.rstrip("/")):
        found.append(path)
        if len(found) > _MAX_WRITTEN_FILES:
            return []
    return found


def _candidates(worktree: Path, path: str) -> Iterator[str]:
    place = worktree / path
    if is_cache(path) or any(map(_ANYWHERE.fullmatch, path.split("/"))) or place.name == ".git":
        return
    if any(_is_output_directory(worktree, one) for one in PurePosixPath(path, "x").parents):
        return
    if place.is_symlink() or place.is_file():
        is_compiled = read_untrusted(place, 16).startswith(_COMPILED)
        if not (is_compiled or (_OUTPUT_FILE.fullmatch(place.name) and not _FIXTURE.search(path))):
            yield path
    elif place.is_dir() and os.access(place, os.R_OK | os.X_OK):
        for entry in sorted(place.iterdir()):
            yield from _candidates(worktree, f"{path}/{entry.name}")


def _is_output_directory(worktree: Path, path: PurePosixPath) -> bool:
    place = worktree / path
    if not (path.name and place.is_dir()):
        return False
    if any(os.path.lexists(place / marker) for marker in _OUTPUT_MARKERS):
        return True
    return bool(_BESIDE_A_MANIFEST.fullmatch(path.name)) and (
        place.parent == worktree
        or any(_MANIFEST.fullmatch(one.name) for one in place.parent.iterdir())
    )
