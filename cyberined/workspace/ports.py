"""Keeping jobs from each other's servers: ten ports for each, and a monitor of fixed ones."""

import asyncio
import math
import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Never

from cyberined.errors import CyberineError
from cyberined.system.files import state_home
from cyberined.system.locks import try_lock, wait_for_lock
from cyberined.system.tasks import Backoff, in_thread
from cyberined.workspace.pool import SLOT_VARIABLE

_PORTS_EACH = 10
_FIRST_PORTS = range(21000, 32000, _PORTS_EACH)  # below those that the kernel hands out itself
_EPHEMERAL = range(32768, 61000)
_LISTEN = "0A"
_POLL_SECONDS = 0.1
_PORT_IN_USE = re.compile(r"EADDRINUSE|AddrInUse|already in use|port .{0,20}(in use|taken)", re.I)


@contextmanager
def reserve_ports() -> Iterator[int]:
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


class PortMonitor:
    """Notices other jobs that listen on a fixed port, which a check may want for itself."""

    def __init__(self, slot: Path) -> None:
        self._slot = slot
        self._seen: set[Path] = set()

    async def watch(self) -> Never:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._seen |= await _listening_slots()

    async def until_free(self, seconds: float) -> None:
        retry = Backoff(seconds, _POLL_SECONDS)
        while await _listening_slots() - {self._slot} and await retry.wait():
            pass

    def may_have_clashed(self, *, passed: bool) -> bool:
        others = self._seen - {self._slot}
        if not passed:
            return bool(others)
        # With no server of its own, it may have tested that of a rival.
        return self._slot not in self._seen and any(
            one.parent == self._slot.parent for one in others
        )


def mentions_a_taken_port(output: str) -> bool:
    return bool(_PORT_IN_USE.search(output))


@asynccontextmanager
async def check_lock(*, alone: bool) -> AsyncIterator[None]:
    """Run beside this machine's other checks, or wait until there are none."""
    # One that waits to be alone holds the gate, so that a stream of others cannot starve it.
    gate = await wait_for_lock(state_home() / "ports/entrance", math.inf, shared=not alone)
    assert gate
    with gate:
        lock = await wait_for_lock(state_home() / "ports/checks", math.inf, shared=not alone)
    assert lock
    with lock:
        yield


_owners: dict[str, Path | None] = {}
"""By the inode of each listening socket, the slot whose job has it."""


async def _listening_slots() -> set[Path]:
    sockets = await in_thread(_fixed_listeners)
    if sockets.keys() - _owners.keys():
        by_port = await in_thread(_slots_by_port)
        _owners.clear()
        _owners.update({inode: by_port.get(port) for inode, port in sockets.items()})
    return {slot for inode in sockets if (slot := _owners.get(inode))}


def _fixed_listeners() -> dict[str, int]:
    """Return the listening fixed ports by inode. Asking psutil would scan every process."""
    found = {}
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for _, address, _, state, *rest in map(
                str.split, Path("/proc/net", table).read_text().splitlines()[1:]
            ):
                port = int(address.rpartition(":")[2], 16)
                if state == _LISTEN and not _is_assigned(port):
                    found[rest[5]] = port
    return found


def _is_assigned(port: int) -> bool:
    reserved = state_home() / "ports" / str(port - port % _PORTS_EACH)
    return port in _EPHEMERAL or reserved.exists()


def _slots_by_port() -> dict[int, Path]:
    import psutil  # slow to import, and needed only when a new server appears

    found: dict[int, Path] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if slot := process.environ().get(SLOT_VARIABLE):
                listening = (
                    one for one in process.net_connections("tcp") if one.status == "LISTEN"
                )
                found |= {one.laddr.port: Path(slot) for one in listening}
    return found
