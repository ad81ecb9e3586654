"""Finding out whether a daemon serves a repository, starting one, and waiting for its claim."""

import asyncio
import time
from pathlib import Path

from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.options import VARIABLES
from cyberined.runs.journal import Journal
from cyberined.runs.lock import is_driven
from cyberined.runs.lookup import NotClaimedError, find_run
from cyberined.system.locks import Lock, try_lock, wait_for_lock
from cyberined.system.process import Command, detach, inherited_env, module_command

_DAEMON_STARTS_SECONDS = 10.0
_POLL_SECONDS = 0.05


async def announce(repo: Repository) -> Lock | None:
    """Shared, as any number of daemons may serve one repository."""
    return await wait_for_lock(repo.lock_path("daemon"), 10, shared=True)


def is_served(repo: Repository) -> bool:
    lock = try_lock(repo.lock_path("daemon"))
    if lock:
        lock.release()
    return lock is None


def daemon_log(repo: Repository) -> Path:
    return repo.state_dir / "daemon.log"


async def ensure_daemon(repo: Repository) -> bool:
    """Start one, which leaves when it has nothing to do, if there is none. Say whether it did."""
    # With a wait, because another caller's look at the lock would pass for a daemon.
    lock = await wait_for_lock(repo.lock_path("daemon"), 0.05)
    if lock is None:
        return False
    lock.release()
    # This caller's variables are in its request already, and must not shape other people's.
    env = {name: value for name, value in inherited_env().items() if name not in VARIABLES}
    argv = [*module_command("cyberined.cli.daemon"), "--until-idle", str(repo.root)]
    repo.state_dir.mkdir(parents=True, exist_ok=True)
    with daemon_log(repo).open("ab") as log:
        detach(Command(argv, repo.root, env), log)
    return True


class _Patience:
    def __init__(self) -> None:
        self._last_sign = time.monotonic()

    def is_over(self, *, sign_of_life: bool) -> bool:
        if sign_of_life:
            self._last_sign = time.monotonic()
        return time.monotonic() - self._last_sign > _DAEMON_STARTS_SECONDS


async def find_claimed(repo: Repository, prefix: str) -> Journal:
    patience = _Patience()
    while True:
        try:
            return await find_run(repo, prefix)
        except NotClaimedError:
            if patience.is_over(sign_of_life=is_served(repo)):
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def until_at_rest(journal: Journal) -> None:
    repo, patience = journal.repo, _Patience()
    while (run := await journal.refresh()).active:
        if patience.is_over(sign_of_life=is_driven(repo, run.id) or is_served(repo)):
            raise CyberineError(
                f"run {run.id} is {run.state}, but nothing is driving it",
                hint=f"Run `cyberine resume {run.id}`, or start `cyberined`.",
            )
        await asyncio.sleep(_POLL_SECONDS)
