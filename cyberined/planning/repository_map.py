"""A bounded picture of a repository, for a planner that may have no tools to look with."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from cyberined.git.changes import read_file
from cyberined.git.command import Git
from cyberined.model.ids import Oid

_MAP_CHARACTERS = 24_000
_EXCERPT_CHARACTERS = 3_000
_MOST_EXCERPTS = 8
_TELLING_FILES = (
    "AGENTS.md",
    "CLAUDE.md",
    "README.md",
    "README.rst",
    "pyproject.toml",
    "package.json",
    "Cargo.toml",
    "go.mod",
)


def outline(files: Sequence[str], task: str) -> str:
    """Every file if there is room; else folders with counts, and the files that matter most."""
    if sum(len(path) + 1 for path in files) <= _MAP_CHARACTERS:
        return "\n".join(files)
    words = {word.lower() for word in re.findall(r"[^\W_]{4,}", task)}
    folders = Counter(f"{folder}/" for path in files for folder in PurePosixPath(path).parents[:-1])
    by_depth = sorted(folders, key=lambda folder: (folder.count("/"), -folders[folder]))
    relevance = {path: len(words & set(re.findall(r"[^\W_]+", path.lower()))) for path in files}
    by_relevance = sorted(files, key=lambda path: (-relevance[path], path.count("/")))
    lines = _fitting([f"{folder} ({folders[folder]} files)" for folder in by_depth], 3)
    listed = _fitting(by_relevance, 2)
    return "\n".join([*sorted(lines + listed), f"[{len(files) - len(listed)} files not listed]"])


async def excerpts(git: Git, commit: Oid, files: Sequence[str], task: str) -> dict[str, str]:
    """The start of the files that the task names, and of those that describe the project."""
    tracked = set(files)
    named = (word.strip(".") for word in re.findall(r"[\w./-]+", task))
    wanted = [path for path in dict.fromkeys([*named, *_TELLING_FILES]) if path in tracked]
    found = {path: await read_file(git, commit, path) for path in wanted[:_MOST_EXCERPTS]}
    return {
        path: content[:_EXCERPT_CHARACTERS].decode(errors="replace")
        for path, content in found.items()
        if content and b"\0" not in content
    }


def _fitting(lines: Sequence[str], share: int) -> list[str]:
    room, taken = _MAP_CHARACTERS // share, []
    for line in lines:
        if (room := room - len(line) - 1) < 0:
            break
        taken.append(line)
    return taken
