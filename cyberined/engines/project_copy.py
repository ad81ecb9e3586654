"""Giving a CLI the project's settings files that it would not find in the worktree by itself."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from cyberined.engines.base import Environment


def files_in(root: Path, *patterns: str) -> list[Path]:
    """Return the names of the files below `root` that match these globs."""
    names: set[Path] = set()
    for pattern in patterns:
        with suppress(ValueError, IndexError, NotImplementedError, OSError):  # not a valid glob
            names |= {path.relative_to(root) for path in root.glob(pattern) if path.is_file()}
    return sorted(names)


def untracked_files(environment: Environment, *patterns: str) -> list[Path]:
    """Return the names of the matching files that only the user's checkout has."""
    names = files_in(environment.checkout, *patterns) if environment.checkout else []
    inside = (name for name in names if ".." not in name.parts)
    return [name for name in inside if not os.path.lexists(environment.worktree / name)]


def root_with(environment: Environment, name: str | Path) -> Path:
    """Return the worktree if it has the file, or else the user's checkout."""
    is_tracked = os.path.lexists(environment.worktree / name)
    return environment.worktree if is_tracked else environment.checkout or environment.worktree


def copy_file(environment: Environment, name: Path, target: Path) -> Path:
    """Copy a file from the worktree, or else from the checkout, unless `target` exists.

    A link stays a link, so that the sandbox decides whether the job can read what it leads to.
    """
    root = root_with(environment, name)
    source = (root / name).resolve()
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if source == root.resolve() / name:
            shutil.copy(source, target)
        else:
            target.symlink_to(environment.cwd / name if root == environment.worktree else source)
    return target
