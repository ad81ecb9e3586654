"""Telling systemd that the daemon is ready, alive or stopping. Without systemd it does nothing."""

import asyncio
import os
import socket
from contextlib import suppress


class Supervisor:
    def __init__(self) -> None:
        # Taken out of the environment, so that no agent or check speaks for the daemon.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self._watchdog_seconds = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        os.environ.pop("WATCHDOG_PID", None)

    def tell(self, state: str) -> None:
        if self._address:
            abstract = self._address.startswith("@")
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(
                    state.encode(), f"\0{self._address[1:]}" if abstract else self._address
                )

    async def feed_watchdog(self) -> None:
        """From the event loop, so that it goes hungry if that hangs."""
        while self._watchdog_seconds:
            self.tell("WATCHDOG=1")
            await asyncio.sleep(self._watchdog_seconds / 3)
        await asyncio.Event().wait()
