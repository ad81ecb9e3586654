"""Whether a daemon serves a repository, and starting one."""

from pathlib import Path

from cyberined.git.repository import Repository
from cyberined.model.options import VARIABLES
from cyberined.system.environment import inherited
from cyberined.system.locks import Lock, try_lock, wait_for_lock
from cyberined.system.process import Command, detach, own_module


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
    env = {name: value for name, value in inherited().items() if name not in VARIABLES}
    argv = [*own_module("cyberined.cli.daemon"), "--until-idle", str(repo.root)]
    repo.state_dir.mkdir(parents=True, exist_ok=True)
    with daemon_log(repo).open("ab") as log:
        detach(Command(argv, repo.root, env), log)
    return True
