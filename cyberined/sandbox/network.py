"""The machine's network as jobs share it. A network of a job's own has the same interface."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import ClassVar

from cyberined.errors import CyberineError
from cyberined.system.files import state_home
from cyberined.system.locks import try_lock

LOOPBACK = ("127.0.0.1", "::1")
NOBODY = 65534
AS_NOBODY = ("unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}", "--")
"""The arguments that make a command of root's see itself as an ordinary user."""
_PORTS_EACH = 10
_FIRST_PORTS = range(21000, 32000, _PORTS_EACH)  # below those that the kernel hands out itself
_CONNECT_SECONDS = 5

making_networks_ahead = ContextVar("making_networks_ahead", default=False)
"""Whether networks are made ahead for later jobs. The last go unused, so only a daemon sets it."""

OnPort = Callable[[int, int], None]
"""A callback for a port on which the job listens, and the machine's port that leads to it."""


class Network:
    is_private: ClassVar[bool] = False

    @property
    def has_ended(self) -> bool:
        """Whether no program can join it any more."""
        return False

    def new_socket(self, address: str) -> socket.socket:
        """Make a TCP socket in this network, of the family that fits the address."""
        return socket.socket(family_of(address))

    async def connect(self, port: int, addresses: Iterable[str] = LOOPBACK) -> socket.socket | None:
        """Connect to the first of the addresses that accepts, or return None."""
        for address in addresses:
            with suppress(OSError), self.new_socket(address) as connection:
                connection.setblocking(False)
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(connection, (address, port))
                return connection.dup()
        return None

    async def is_listening(self, port: int) -> bool:
        if connection := await self.connect(port):
            connection.close()
        return connection is not None

    async def let_through(self, urls: Iterable[str]) -> None:
        """Let the job reach each of the URLs whose server is on this machine."""

    async def publish(self, on_port: OnPort) -> None:
        """From now on, open each port on which the job listens to the machine's own programs."""


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


@contextmanager
def reserve_ports() -> Iterator[int]:
    """Yield the first of ten ports that are free on the machine, and that no other job is given."""
    for first in _FIRST_PORTS:
        if lock := try_lock(state_home() / "ports" / str(first)):
            with lock:
                if all(map(_is_free, range(first, first + _PORTS_EACH))):
                    yield first
                    return
    raise CyberineError("no ten ports in a row are free", hint="Stop some servers.")


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
