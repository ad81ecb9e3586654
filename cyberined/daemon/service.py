"""One daemon for many repositories."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from cyberined.config.registry import registered
from cyberined.daemon.server import RESCAN_SECONDS, Server
from cyberined.daemon.supervisor import supervised
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.system.tasks import all_of

_log = logging.getLogger(__name__)


async def run_daemon(paths: Sequence[Path], *, until_idle: bool = False) -> None:
    """On SIGTERM the agents are stopped and their edits kept; the runs go on at the next start."""
    for path in paths:
        await Repository.discover(path)  # a wrong argument is said at once
    await supervised(_serve_all(paths, until_idle) if paths else _follow_registry())


async def _serve_all(paths: Sequence[Path], until_idle: bool) -> None:
    await all_of(_serve(path, until_idle) for path in paths)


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
    """A repository may be on a disk that comes and goes."""
    complaint = None
    while True:
        try:
            return await Server(await Repository.discover(path)).serve(until_idle=until_idle)
        except (CyberineError, OSError) as error:
            if str(error) != complaint:
                _log.error("cannot serve %s: %s", path, complaint := str(error))
            if until_idle:
                return None
        await asyncio.sleep(RESCAN_SECONDS)
