"""The untracked parts of the user's checkout that a job needs, such as a virtualenv.

The sandbox mounts the worktree over the checkout, which would hide them.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cyberined.git.checkout import ignored_among
from cyberined.git.crash_recovery import WorktreeList
from cyberined.git.repository import Repository
from cyberined.git.worktree import Worktree
from cyberined.system.files import is_in_any, is_real_directory, state_home, visible_worktrees_home


class Borrowed(NamedTuple):
    """An ignored directory or an untracked file, which the sandbox shows at its own path."""

    checkout: Path
    path: str

    @property
    def place(self) -> Path:
        return self.checkout / self.path


def checkouts_named_in(repo: Repository, texts: Sequence[str]) -> list[Path]:
    """List the user's other worktrees that variables or commands point into."""
    ours = (state_home(), visible_worktrees_home())
    theirs = (p for p in WorktreeList(repo.git_dir).paths() if not is_in_any(p, ours))
    return sorted(path for path in theirs if path.is_dir() and any(_paths_in(path, texts)))


async def borrowed_paths(
    worktree: Worktree, checkouts: Sequence[Path], texts: Sequence[str]
) -> list[Borrowed]:
    """Find the paths in the checkouts that the texts name, and that the worktree lacks."""
    found: list[Borrowed] = []
    for checkout in checkouts:
        inner = [other for other in checkouts if checkout in other.parents]
        named = {
            path.relative_to(checkout)
            for path in (*_paths_in(checkout, texts), *_virtualenvs_in(checkout, texts))
            if ".." not in path.parts and not any(map(path.is_relative_to, inner))
        }
        lacking = {path: _lacking(worktree.path, checkout, path) for path in sorted(named)}
        directories = {
            f"{step}/" for steps in lacking.values() for step in steps if (checkout / step).is_dir()
        }
        ignored = await ignored_among(worktree.repo.git, sorted(directories)) if directories else []
        for path, steps in lacking.items():
            for step in steps:
                place = checkout / step
                is_whole = f"{step}/" in ignored or (place / "pyvenv.cfg").is_file()
                if is_whole or (step == path and place.is_file()):
                    found.append(Borrowed(checkout, str(step)))
                    break
    return list(dict.fromkeys(found))


def make_mount_point(worktree: Path, borrowed: Borrowed) -> None:
    place = worktree / borrowed.path
    place.parent.mkdir(parents=True, exist_ok=True)
    if borrowed.place.is_dir():
        place.mkdir(exist_ok=True)
    elif not os.path.lexists(place):
        place.touch()


def _paths_in(directory: Path, texts: Iterable[str]) -> Iterator[Path]:
    """Yield the texts' paths within a directory, both with and without what follows a space."""
    for rest in (r"[^:;'\"\n]*", r"[^:;'\"\s]*"):
        pattern = rf"{re.escape(str(directory))}(?:/{rest}|(?![^:;'\"\s]))"
        yield from (Path(found) for text in texts for found in re.findall(pattern, text))


def _virtualenvs_in(checkout: Path, texts: Iterable[str]) -> Iterator[Path]:
    """Yield the virtualenvs that a command names by a relative path, as in `.venv/bin/pytest`."""
    pattern = r"(?<![\w/.-])([\w.][\w./-]*)/bin/"
    places = (checkout / name for text in texts for name in re.findall(pattern, text))
    return (place for place in places if (place / "pyvenv.cfg").is_file())


def _lacking(worktree: Path, checkout: Path, path: Path) -> list[Path]:
    """List the leading parts of a path that the checkout has, and the worktree does not."""
    steps = [*reversed(path.parents[:-1]), path] if path.name else []
    lacking = []
    for step in steps:
        own = worktree / step
        if not os.path.exists(checkout / step) or (checkout / step).is_symlink():  # noqa: PTH110
            break
        if not os.path.lexists(own) or (is_real_directory(own) and not any(own.iterdir())):
            lacking.append(step)
        elif not is_real_directory(own):
            break
    return lacking
