"""Running as a service: signals, systemd's readiness and watchdog, and restarting on an upgrade."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from cyberined.errors import CyberineError
from cyberined.system import package
from cyberined.system.process import Command, capture, inherited_env, module_command, restart
from cyberined.system.tasks import Backoff, first_of
from cyberined.text import duration

_REINSTALL_SECONDS = 600
_NOTIFY_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
_log = logging.getLogger(__name__)


async def supervised(service: Coroutine[Any, Any, object], module: str) -> None:
    """Run a service until a signal comes. If cyberine is replaced, start the new one's `module`."""
    stop, notifier = asyncio.Event(), _Notifier()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        notifier.send("STOPPING=1")
        _log.info("stopping")

    async def serve() -> None:
        try:
            await first_of(service, package.until_changed())
        except Exception:  # a late import may be the first to miss the package
            if not package.has_changed():
                raise
        if package.has_changed():
            _log.info("cyberine is being replaced, and this process restarts once that is done")
            await _until_it_starts(module)
            os.environ.update(notifier.variables)
            restart(module)

    notifier.send("READY=1")
    await first_of(serve(), stopped(), notifier.ping_watchdog())


async def _until_it_starts(module: str) -> None:
    """Wait until the new package and all that it imports are there."""
    probe = Command([*module_command(module), "--version"], Path("/"), inherited_env())
    backoff = Backoff(_REINSTALL_SECONDS, 0.25, 2)
    while await backoff.wait():
        with suppress(OSError):  # Python itself is missing, or too slow
            if not (package.is_changing() or (await capture(probe, timeout=60)).code):
                return
    raise CyberineError(
        f"cyberine was removed, and no working one has come in {duration(_REINSTALL_SECONDS)}",
        hint="Install it, and start this service again. Its runs then go on.",
    )


class _Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no agent or check speaks for the daemon.
        names = [name for name in _NOTIFY_VARIABLES if name in os.environ]
        self.variables = {name: os.environ.pop(name) for name in names}
        self._address = self.variables.get("NOTIFY_SOCKET", "")
        self._watchdog_seconds = int(self.variables.get("WATCHDOG_USEC", "0")) / 1e6

    def send(self, state: str) -> None:
        if self._address:
            abstract = self._address.startswith("@")
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(
                    state.encode(), f"\0{self._address[1:]}" if abstract else self._address
                )

    async def ping_watchdog(self) -> None:
        """Ping from the event loop, so that systemd notices if that hangs."""
        while self._watchdog_seconds:
            self.send("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
        await asyncio.Event().wait()
