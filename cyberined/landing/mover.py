"""Moving the target in a process of its own, which finishes even if its driver is killed.

    python -m cyberined.landing.mover SOCKET_FD

It waits on the socket for its order, so it can be started before the order is known.
"""

import asyncio
import gc
import json
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from cyberined.git.checkout import MovedError, finish_cut_short, move_branch
from cyberined.git.obstacles import BusyError
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.system.environment import inherited
from cyberined.system.locks import Lock
from cyberined.system.process import Command, detach, own_module

_MOVED, _BUSY = 3, 4
_LONGEST_ORDER = 2**16
_AGENTS_ARE_BUSY_SECONDS = 1.0

_spares: ContextVar[list["_Mover"]] = ContextVar("spares")


class _Mover:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        self._said = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            argv = [*own_module(__name__), str(theirs.fileno())]
            command = Command(argv, Path("/"), inherited(), keep_open=[theirs.fileno()])
            self._process = detach(command, self._said)

    async def carry_out(self, order: list[str], lock: Lock) -> tuple[int, str]:
        with self._channel, self._said:
            with suppress(ConnectionError):  # it has been killed, as its exit code will say
                socket.send_fds(self._channel, [json.dumps(order).encode()], [lock.fd])
            code = await asyncio.to_thread(self._process.wait)
            self._said.seek(0)
            return code, self._said.read().decode(errors="replace").strip()

    def dismiss(self) -> None:
        with self._channel, self._said:
            self._process.kill()
            self._process.wait()


@contextmanager
def mover_at_the_ready() -> Iterator[None]:
    """Python's start is most of a move's time, so have it over with while the agents work."""
    spares: list[_Mover] = []
    token = _spares.set(spares)
    loop = asyncio.get_running_loop()
    timer = loop.call_later(_AGENTS_ARE_BUSY_SECONDS, lambda: spares.append(_Mover()))
    try:
        yield
    finally:
        timer.cancel()
        _spares.reset(token)
        for spare in spares:
            spare.dismiss()


async def move_target(
    repo: Repository, branch: str, old: Oid, new: Oid, reason: str, queue: Lock
) -> None:
    """The mover is handed the queue's lock, so whoever takes that next finds the move over."""
    spares = _spares.get([])
    mover = spares.pop() if spares else _Mover()
    places = (str(repo.git_dir), str(repo.checkout or ""))
    code, said = await mover.carry_out([*places, branch, old, new, reason], queue)
    if code == _BUSY:
        raise BusyError(said)
    if code:
        await finish_cut_short(repo, branch)
        raise MovedError  # so the caller looks where the target stands now


def _main(channel: socket.socket) -> int:
    order, _lock, _, _ = socket.recv_fds(channel, _LONGEST_ORDER, 1)
    if not order:
        return _MOVED  # the driver has died without needing it
    git_dir, checkout, branch, old, new, reason = json.loads(order)
    repo = Repository(Path(git_dir), Path(checkout) if checkout else None)
    try:
        asyncio.run(move_branch(repo, branch, Oid(old), Oid(new), reason))
    except MovedError:
        return _MOVED
    except BusyError as error:
        print(error, file=sys.stderr)
        return _BUSY
    return 0


if __name__ == "__main__":
    gc.freeze()  # the driver will be waiting, and a last collection would only cost time
    sys.exit(_main(socket.socket(fileno=int(sys.argv[1]))))
