"""The two long-running processes: the daemon, and a worker for other machines' jobs."""

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from cyberined.api.client import Client
from cyberined.api.daemon_health import digest_at_start, heartbeat
from cyberined.config.files import read_user_settings, registered, user_file
from cyberined.daemon.server import Server
from cyberined.daemon.supervision import supervised
from cyberined.daemon.user_service import load_keys
from cyberined.engines.providers import available_providers
from cyberined.errors import CyberineError, UsageError
from cyberined.git.command import GitError
from cyberined.git.remote import RetryingRemote
from cyberined.git.repository import Repository
from cyberined.git.watch import RESCAN_SECONDS
from cyberined.model.engine import CLIS
from cyberined.model.settings import Settings, UserOnlySettings
from cyberined.sandbox.choice import sandbox_for
from cyberined.sandbox.network import making_networks_ahead
from cyberined.system.locks import wait_for_lock
from cyberined.system.tasks import all_of
from cyberined.text import count, one_line
from cyberined.workers.engine_health import probe_installed
from cyberined.workers.temporal import require_sdk, unreadable_remote
from cyberined.workspace.variables import local_model_keys

_log = logging.getLogger(__name__)


async def run_daemon(paths: Sequence[Path], *, until_idle: bool = False) -> None:
    """Serve until SIGTERM. Agents are then stopped, and their runs go on at the next start."""
    load_keys()
    digest_at_start()
    making_networks_ahead.set(True)
    for path in paths:
        await Client.open(path)  # a wrong argument is reported at once
    servers = (_serve(path, until_idle) for path in paths)
    await supervised(all_of(servers) if paths else _follow_registry(), "cyberined.cli.daemon")


async def _follow_registry() -> None:
    if not registered():
        _log.warning("no repository is registered yet: run `cyberine init` in one")
    serving: dict[Path, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            wanted = set(registered())
            for path in wanted - serving.keys():
                serving[path] = tasks.create_task(_serve(path, until_idle=False))
            for path in serving.keys() - wanted:
                serving.pop(path).cancel()
            await asyncio.sleep(RESCAN_SECONDS)


async def _serve(path: Path, until_idle: bool) -> None:
    """Serve one repository, and keep trying if its disk is gone for a while."""
    last_error = None
    while True:
        try:
            client = await Client.open(path)
            with heartbeat(client.repo):
                return await Server(client).serve(until_idle=until_idle)
        except (CyberineError, OSError) as error:
            if str(error) != last_error:
                _log.error("cannot serve %s: %s", path, last_error := str(error))
            if until_idle:
                return None
        await asyncio.sleep(RESCAN_SECONDS)


async def run_worker(name: str | None) -> None:
    load_keys()
    user = read_user_settings()
    temporal = user.user_only.temporal
    if temporal is None:
        raise UsageError(
            "a worker needs [temporal] in your own settings",
            hint=f"Add it to {user_file()}, with the same `address` and `remote` as the driver's.",
        )
    require_sdk()
    from cyberined.workers.temporal.activity import WorkerConfig, worker_directory
    from cyberined.workers.temporal.connection import Connection
    from cyberined.workers.temporal.worker import WorkerService

    lock = await wait_for_lock(worker_directory() / "lock", 2)
    if lock is None:
        raise CyberineError(
            f"a worker is already running with {worker_directory()}",
            hint="One is enough: `limits.agents` sets how much it takes on.",
        )
    with lock:
        sandbox = await sandbox_for(user.user_only)
        try:
            await RetryingRemote(Repository(worker_directory(), None), temporal.remote).refs("HEAD")
        except GitError as error:
            raise unreadable_remote(error) from None
        connection = Connection(temporal)
        client = await connection.client()
        offers = await _offers(user.user_only)
        name = one_line(name or "", 60) or f"{socket.gethostname()}:{os.getpid()}"
        agents = Settings.model_validate(user.layer).limits.agents
        config = WorkerConfig(name=name, temporal=temporal, user_only=user.user_only, agents=agents)

        async def announce() -> None:
            await connection.until_listed(config.name, offers)
            _log.info(
                "%s is serving %s: %s at once, %s",
                name,
                ", ".join(offers),
                count(agents, "agent"),
                "in the sandbox" if sandbox.confines else "with no sandbox",
            )

        serving = WorkerService(config).serve(client, offers)
        await supervised(all_of([serving, announce()]), "cyberined")


async def _offers(user_only: UserOnlySettings) -> list[str]:
    """List this machine's capabilities: its logged-in CLIs, its API keys, commands and checks."""
    from cyberined.workers.temporal.protocol import CHECKS, COMMANDS

    probed = await probe_installed(user_only, CLIS)
    for engine, failure in probed.items():
        if failure:
            _log.warning("%s is not offered: %s", engine, one_line(failure.detail))
    logged_in = [engine for engine, failure in probed.items() if failure is None]
    providers = [
        f"api:{name}" for name in available_providers(user_only, local_model_keys(user_only))
    ]
    return [*logged_in, *providers, COMMANDS, CHECKS]
