"""Having a checkout's index to ourselves for longer than one git command.

Between the update of the files and the move of the branch, a `git commit` would take the landing's
changes for the user's own. So the lock spans both, and stays if the landing is cut short.
"""

import asyncio
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cyberined.git.command import Git
from cyberined.git.obstacles import BusyError

_SIGNATURE = b"A landing is updating this checkout. If it was cut short, run `cyberine resume`.\n"
_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class IndexLock:
    """The caller is the only one who moves the checkout's branch."""

    git_dir: Path

    @classmethod
    async def of(cls, git: Git) -> Self:
        return cls(Path(await git.text("rev-parse", "--absolute-git-dir")))

    async def take(self, git: Git) -> Git:
        """Take it, or take it over from a landing that died. Gives git on a copy of the index."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _PATIENCE_SECONDS
        while not self._is_ours():
            self._discard_copy()
            self._copy.write_bytes(_SIGNATURE)
            try:
                self.path.hardlink_to(self._copy)  # so that it is never there unsigned
            except FileExistsError:
                if loop.time() > deadline:
                    raise BusyError(f"another git holds {self.path}") from None
                await asyncio.sleep(0.02)
        self._discard_copy()
        with suppress(FileNotFoundError):
            # With its time, by which git tells the entries that it must not trust.
            shutil.copy2(self.git_dir / "index", self._copy)
        return git.with_env(GIT_INDEX_FILE=str(self._copy))

    def taken_at(self) -> float | None:
        """When the lock was taken, by whomever. None if it is free."""
        with suppress(FileNotFoundError):
            return self.path.stat().st_mtime
        return None

    def publish(self) -> None:
        self._copy.replace(self.git_dir / "index")

    def release(self) -> None:
        self._discard_copy()
        if self._is_ours():
            self.path.unlink()

    @property
    def path(self) -> Path:
        return self.git_dir / "index.lock"

    @property
    def _copy(self) -> Path:
        return self.git_dir / "cyberine-index"

    def _is_ours(self) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as lock:
            return lock.read(len(_SIGNATURE)) == _SIGNATURE
        return False

    def _discard_copy(self) -> None:
        self._copy.unlink(missing_ok=True)
        self._copy.with_suffix(".lock").unlink(missing_ok=True)
