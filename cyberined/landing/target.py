"""Moving the target in a process of its own, which finishes even if its driver is killed.

Starting Python takes longer than a move, so the process stays for the driver's next one. Its
standard streams are one socket. A request is a list in JSON, and carries the queue's lock. The
reply is a text, a NUL and the outcome's number as a byte. It ends when the socket closes.
"""

import asyncio
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from cyberined.git.branch_update import (
    MovedError,
    describe_error,
    describe_failed_move,
    move_branch,
    recover_branch_update,
)
from cyberined.git.checkout import BusyError, FilesInTheWayError
from cyberined.git.command import GitError
from cyberined.git.repository import Repository
from cyberined.model.names import Oid
from cyberined.system.interpreter import collect_garbage_less_often, run_event_loop
from cyberined.system.locks import Lock
from cyberined.system.process import Command, detach, inherited_env, module_command
from cyberined.system.tasks import Spares
from cyberined.text import last_lines, one_line

_DONE, _MOVED, _BUSY, _FAILED, _IN_THE_WAY = range(5)
_MAX_TRIES = 5
_CHUNK_BYTES = 2**16


class _Mover:
    """The driver's end of the process."""

    def __init__(self) -> None:
        # A socket, as a file would be of no use on a full disk.
        self._channel, theirs = socket.socketpair()
        command = Command(module_command(__name__), Path("/"), inherited_env())
        with theirs:
            self._process = detach(command, theirs.fileno(), stdin=theirs.fileno())

    async def move(self, arguments: list[str], queue: Lock) -> tuple[int, str]:
        """Return the outcome and its text. A cancellation does not stop the move."""
        with suppress(ConnectionError):  # it has been killed, which the reply says
            socket.send_fds(self._channel, [json.dumps(arguments).encode()], [queue.fd])
        try:
            outcome, said = await asyncio.to_thread(self._read_reply)
        except asyncio.CancelledError:
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_WR)
            raise
        if self._process.returncode is None:
            _idle.keep(self)
        return outcome, said

    def _read_reply(self) -> tuple[int, str]:
        reply = b""
        with suppress(ConnectionError):
            while data := self._channel.recv(_CHUNK_BYTES):
                if (reply := reply + data)[-2:-1] == b"\0":
                    return reply[-1], reply[:-2].decode(errors="replace").strip()
        code = self.close()
        end = f"was killed by signal {-code}" if code < 0 else f"crashed (exit {code})"
        last_words = one_line(last_lines(reply.decode(errors="replace").strip(), 1))
        return _FAILED, f"the process that moves it {end}. {last_words}".rstrip()

    def close(self) -> int:
        self._channel.close()
        return self._process.wait()


_idle = Spares(_Mover.close)


async def move_target(
    repo: Repository, branch: str, old: Oid, new: Oid, reason: str, queue: Lock
) -> None:
    """Move the branch, or raise `MovedError` or `BusyError`.

    The process holds the queue's lock, so whoever takes that next finds the move over.
    """
    arguments = [str(repo.git_dir), str(repo.checkout or ""), branch, old, new, reason]
    for _ in range(_MAX_TRIES):
        code, said = await (_idle.take() or _Mover()).move(arguments, queue)
        if code == _DONE:
            return
        if code in (_BUSY, _IN_THE_WAY):
            raise BusyError(said) if code == _BUSY else FilesInTheWayError(said)
        taken_back = await recover_branch_update(repo, branch)
        if code == _MOVED or await repo.branch_tip(branch) != old:
            raise MovedError  # so the caller looks where the target is now
        if taken_back:
            raise BusyError(taken_back)
    raise BusyError(describe_failed_move(repo, branch, said))


def _move(
    git_dir: str, checkout: str, branch: str, old: str, new: str, reason: str
) -> tuple[int, str]:
    repo = Repository(Path(git_dir), Path(checkout) if checkout else None)
    try:
        run_event_loop(move_branch(repo, branch, Oid(old), Oid(new), reason))
    except MovedError:
        return _MOVED, ""
    except BusyError as error:
        return _IN_THE_WAY if isinstance(error, FilesInTheWayError) else _BUSY, str(error)
    except (GitError, OSError) as error:
        return _FAILED, describe_error(error, repo)
    return _DONE, ""


def _serve(channel: socket.socket) -> None:
    while True:
        request, descriptors, _, _ = socket.recv_fds(channel, _CHUNK_BYTES, 1)
        if not request:
            return
        with Lock(*descriptors):
            outcome, said = _move(*json.loads(request))
        channel.sendall(said.encode(errors="replace") + bytes([0, outcome]))


if __name__ == "__main__":
    collect_garbage_less_often()
    with suppress(ConnectionError):  # the driver has died
        _serve(socket.socket(fileno=sys.stdin.fileno()))
    os._exit(0)  # nothing is buffered, and the driver waits for this end
