"""Making a worktree ready for an agent or a check."""

import shutil
from dataclasses import replace

from cyberined.git.command import nul_terminated
from cyberined.git.worktree import Worktree
from cyberined.model.ids import Oid
from cyberined.text import duration, last_lines
from cyberined.workers.bench import LocalBench

_INCLUDE_FILE = ".worktreeinclude"


class SetupError(Exception):
    def __init__(self, problem: str, exit_code: int | None = None) -> None:
        super().__init__(problem)
        self.exit_code = exit_code


async def prepare(
    worktree: Worktree, commit: Oid, setup: str | None, bench: LocalBench, timeout: float
) -> bool:
    """Say whether anything but the commit's own files was put there."""
    await worktree.reset(commit)
    copied = await _copy_included(worktree)
    if setup:
        bench.log(f"$ {setup}")
        bench = replace(bench, timeout=timeout)
        try:
            code = await bench.execute(["sh", "-c", setup])
        except TimeoutError:
            raise SetupError(f"setup did not end within {duration(timeout)}") from None
        if code:
            said = last_lines(bench.last_output(), 15)
            raise SetupError(f"setup failed (exit {code}):\n{said}", code)
    return bool(copied or setup)


async def _copy_included(worktree: Worktree) -> list[str]:
    """Copy the ignored files, such as `.env`, that the user's `.worktreeinclude` names."""
    repo = worktree.repo
    if repo.checkout is None or not (repo.checkout / _INCLUDE_FILE).is_file():
        return []
    named = await repo.git.fields(
        "ls-files", "-z", "--others", "--ignored", f"--exclude-from={_INCLUDE_FILE}"
    )
    ignored = await repo.git.fields(
        "check-ignore", "-z", "--stdin", stdin=nul_terminated(named), ok=(0, 1)
    )
    for path in ignored:
        source, copy = repo.checkout / path, worktree.path / path
        # A candidate may have committed a file of that name, or a link that leads elsewhere.
        if source.is_file() and not copy.exists() and copy.resolve() == copy:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy)
    return ignored
