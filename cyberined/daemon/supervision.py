"""Running under a service manager: signals, and systemd's readiness and watchdog."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from cyberined.system.tasks import first_of

_log = logging.getLogger(__name__)


async def supervised(service: Coroutine[Any, Any, object]) -> None:
    stop, notifier = asyncio.Event(), _Notifier()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def stopped() -> None:
        await stop.wait()
        notifier.send("STOPPING=1")
        _log.info("stopping")

    notifier.send("READY=1")
    await first_of(service, stopped(), notifier.ping_watchdog())


class _Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that no agent or check speaks for the daemon.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        os.environ.pop("WATCHDOG_PID", None)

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
