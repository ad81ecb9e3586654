"""`cyberine worker`: a machine that runs the jobs and checks of other machines' runs."""

import logging
import os
import socket
from pathlib import Path

from cyberined.config.files import read_user_settings, user_file
from cyberined.daemon.supervisor import supervised
from cyberined.engines.api.providers import providers_at_hand
from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.ferry import Ferry
from cyberined.git.repository import Repository
from cyberined.model.settings import Settings
from cyberined.model.trust import Trust
from cyberined.system.locks import wait_for_lock
from cyberined.text import count, one_line
from cyberined.workers.environment import keys_here
from cyberined.workers.probing import probe_installed
from cyberined.workers.sandbox import sandbox_for
from cyberined.workers.temporal import require_sdk, unreadable_remote

_log = logging.getLogger(__name__)


async def run_worker(name: str | None) -> None:
    user = read_user_settings()
    temporal = user.trust.temporal
    if temporal is None:
        raise UsageError(
            "a worker needs [temporal] in your own settings",
            hint=f"Add it to {user_file()}, with the same `address` and `remote` as the driver's.",
        )
    require_sdk()
    from cyberined.workers.temporal.docket import Site
    from cyberined.workers.temporal.mirror import worker_folder
    from cyberined.workers.temporal.outpost import Outpost
    from cyberined.workers.temporal.server import Server

    lock = await wait_for_lock(worker_folder() / "lock", 2)
    if lock is None:
        raise CyberineError(
            f"a worker is already running with {worker_folder()}",
            hint="One is enough: `limits.agents` sets how much it takes on.",
        )
    with lock:
        sandbox = await sandbox_for(user.trust)
        await _require_remote(temporal.remote, worker_folder())
        client = await Server(temporal).client()
        offers = await _offers(user.trust)
        name = one_line(name or "", 60) or f"{socket.gethostname()}:{os.getpid()}"
        agents = Settings.model_validate(user.layer).limits.agents
        site = Site(name=name, temporal=temporal, trust=user.trust, agents=agents)
        _log.info(
            "%s is serving %s: %s at once, %s",
            name,
            ", ".join(offers),
            count(site.agents, "agent"),
            "in the sandbox" if sandbox else "with no sandbox",
        )
        await supervised(Outpost(site).serve(client, offers))


async def _require_remote(remote: str, folder: Path) -> None:
    try:
        await Ferry(Repository(folder, None), remote).refs("HEAD")
    except GitError as error:
        raise unreadable_remote(error) from None


async def _offers(trust: Trust) -> list[str]:
    from cyberined.workers.temporal.messages import CHECKS, COMMANDS

    probed = await probe_installed(trust)
    for engine, failure in probed.items():
        if failure:
            _log.warning("%s is not offered: %s", engine, one_line(failure.detail))
    logged_in = [engine for engine, failure in probed.items() if failure is None]
    providers = [f"api:{name}" for name in providers_at_hand(trust, keys_here(trust))]
    return [*logged_in, *providers, COMMANDS, CHECKS]
