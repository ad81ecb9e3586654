"""Ten ports for each job and check, so that none talks to another's server."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from cyberined.errors import CyberineError
from cyberined.system.folders import state_home
from cyberined.system.locks import try_lock

_PORTS_EACH = 10
_FIRST_PORTS = range(21000, 32000, _PORTS_EACH)  # below those that the kernel hands out itself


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
