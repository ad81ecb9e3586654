"""The latest checks by a test runner or a build tool, by tree, for all of a repository's runs.

The tree that one run lands is the next one's start, which then need not be checked again.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from pydantic import ValidationError

from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.model.settings import Settings
from cyberined.model.steps import CheckResult, key_of
from cyberined.system.files import write_atomically
from cyberined.system.locks import holder_of, wait_for_lock
from cyberined.system.tasks import Backoff

_KEPT = 64
_VALID_SECONDS = 24 * 3600  # the tools and packages on the machine change too


def shared_key(tree: Oid, settings: Settings) -> str:
    return key_of(tree, *settings.check_inputs)


class KnownResults:
    def __init__(self, repo: Repository) -> None:
        self._repo, self._directory = repo, repo.state_dir / "checks"

    @asynccontextmanager
    async def finding_out(self, key: str, seconds: float) -> AsyncIterator[None]:
        """Make other runs wait while this run checks a tree. If another run does so, wait for it.

        A run waits once, up to `seconds`, as a check that hangs would hold up each run in turn.
        """
        path = self._repo.lock_path("checks", key)
        if lock := await wait_for_lock(path, 0):
            with lock:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
            return
        retry = Backoff(seconds, 0.02, 0.2)
        while (holder := holder_of(path)) and not holder.is_suspended() and await retry.wait():
            pass
        yield

    def get(self, key: str) -> CheckResult | None:
        path = self._directory / key
        with suppress(OSError, ValidationError):
            if time.time() - path.stat().st_mtime < _VALID_SECONDS:
                return CheckResult.model_validate_json(path.read_bytes())
        return None

    def put(self, key: str, check: CheckResult) -> None:
        with suppress(OSError):  # the disk is full, or another driver removes the same file
            write_atomically(self._directory / key, check.model_dump_json(exclude={"artifacts"}))
            paths = sorted(self._directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime)
            for path in paths[:-_KEPT]:
                path.unlink()
