"""Keeping jobs from each other's servers: ten ports for each, and a monitor of fixed ones."""

import asyncio
import math
import os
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
            await in_thread(self._look)

    def _look(self) -> None:
        # In the thread, so that a look which is under way when the check ends still counts.
        self._seen |= _listening_slots()

    async def until_free(self, seconds: float) -> None:
        retry = Backoff(seconds, _POLL_SECONDS)
        while await in_thread(_listening_slots) - {self._slot} and await retry.wait():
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


def _listening_slots() -> set[Path]:
    global _owners
    sockets, owners = _fixed_listeners(), _owners
    if sockets - owners.keys():
        found = _slots_with(sockets)
        _owners = owners = {inode: found.get(inode) or owners.get(inode) for inode in sockets}
    return {slot for inode in sockets if (slot := owners.get(inode))}


def _fixed_listeners() -> set[str]:
    """Return the inodes of the sockets on fixed ports. Asking psutil would scan every process."""
    found = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for _, address, _, state, *rest in map(
                str.split, Path("/proc/net", table).read_text().splitlines()[1:]
            ):
                port = int(address.rpartition(":")[2], 16)
                if state == _LISTEN and not _is_assigned(port):
                    found.add(rest[5])
    return found


def _is_assigned(port: int) -> bool:
    reserved = state_home() / "ports" / str(port - port % _PORTS_EACH)
    return port in _EPHEMERAL or reserved.exists()


def _slots_with(sockets: set[str]) -> dict[str, Path]:
    """Find the sockets among jobs' descriptors. psutil takes so long that a server may be gone."""
    found, prefix = {}, f"{SLOT_VARIABLE}=".encode()
    # Another state directory has its own assigned ports, which would look like fixed ones here.
    ours = prefix + os.fsencode(f"{state_home()}/")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (process / "environ").read_bytes().split(b"\0")
            slot = next((one[len(prefix) :] for one in variables if one.startswith(ours)), None)
            for descriptor in (process / "fd").iterdir() if slot else ():
                with suppress(OSError):
                    inode = str(descriptor.readlink()).removeprefix("socket:[").removesuffix("]")
                    if slot and inode in sockets:
                        found[inode] = Path(os.fsdecode(slot))
    return found
