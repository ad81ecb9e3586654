"""The ignored files, such as `.env`, that the user's `.worktreeinclude` names."""

import shutil

from cyberined.git.repository import Repository
from cyberined.git.workplace import ignored_among, untracked_named_in
from cyberined.git.worktree import Worktree

_INCLUDE_FILE = ".worktreeinclude"


async def included_files(repo: Repository) -> list[str]:
    if repo.checkout is None or not (repo.checkout / _INCLUDE_FILE).is_file():
        return []
    return await ignored_among(repo.git, await untracked_named_in(repo.git, _INCLUDE_FILE))


def copy_included(worktree: Worktree, paths: list[str]) -> None:
    for path in paths:
        source, copy = worktree.repo.root / path, worktree.path / path
        # A candidate may have committed a file of that name, or a link that leads elsewhere.
        if source.is_file() and not copy.exists() and copy.resolve() == copy:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy)
