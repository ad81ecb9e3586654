"""Moving the target in a process of its own, which finishes even if its driver is killed.

    python -m cyberined.landing.mover SOCKET_FD

It waits on the socket for its order, so it can be started before the order is known.
"""

import asyncio
import gc
import json
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from cyberined.git.checkout import MovedError, cause_of, finish_cut_short, move_branch, unmoved
from cyberined.git.command import ANY_EXIT, GitError
from cyberined.git.obstacles import BusyError
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.system.environment import inherited
from cyberined.system.locks import Lock
from cyberined.system.process import Command, detach, own_module
from cyberined.text import last_lines, one_line

_MOVED, _BUSY, _FAILED = 3, 4, 5
_MOST_TRIES = 5
_LONGEST_ORDER = 2**16
_AGENTS_ARE_BUSY_SECONDS = 1.0

_spares: ContextVar[list["_Mover"]] = ContextVar("spares")


class _Mover:
    def __init__(self) -> None:
        self._channel, theirs = socket.socketpair()
        # It answers on the socket, as a file would be of no use on a full disk.
        with theirs, theirs.makefile("wb") as output:
            argv = [*own_module(__name__), str(theirs.fileno())]
            command = Command(argv, Path("/"), inherited(), keep_open=[theirs.fileno()])
            self._process = detach(command, output)

    async def carry_out(self, order: list[str], lock: Lock) -> tuple[int, str]:
        said = b""
        with self._channel:
            with suppress(ConnectionError):  # it has been killed, as its exit code will say
                socket.send_fds(self._channel, [json.dumps(order).encode()], [lock.fd])
            code = await asyncio.to_thread(self._process.wait)
            with suppress(ConnectionError, BlockingIOError):
                said = self._channel.recv(_LONGEST_ORDER, socket.MSG_DONTWAIT)
        return code, said.decode(errors="replace").strip()

    def dismiss(self) -> None:
        with self._channel:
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
    order = [str(repo.git_dir), str(repo.checkout or ""), branch, old, new, reason]
    for _ in range(_MOST_TRIES):
        code, said = await (spares.pop() if spares else _Mover()).carry_out(order, queue)
        if code == 0:
            return
        if code == _BUSY:
            raise BusyError(said)
        taken_back = await finish_move(repo, branch)
        if code == _MOVED or await repo.branch_tip(branch) != old:
            raise MovedError  # so the caller looks where the target stands now
        if taken_back:
            raise BusyError(taken_back)
    if code != _FAILED:
        ending = f"was killed by signal {-code}" if code < 0 else f"crashed (exit {code})"
        said = f"the process that moves it {ending}. {one_line(last_lines(said, 1))}".rstrip()
    raise BusyError(unmoved(repo, branch, said))


async def finish_move(repo: Repository, branch: str) -> str | None:
    """Complete a move that was cut short, or else take it back and say why."""

    async def announced() -> list[Oid]:
        from cyberined.model.run import Run  # the mover itself starts faster without these
        from cyberined.runs.index import list_runs

        tip = await repo.branch_tip(branch)
        runs = [run for run in await list_runs(repo) if isinstance(run, Run)]
        pending = {
            run.reverting if run.landed else run.landing
            for run in runs
            if run.brief and run.brief.target == branch and not run.undone
        }
        return [
            commit
            for commit in sorted(filter(None, pending - {tip}))
            if await repo.git.text("merge-base", str(tip), commit, ok=ANY_EXIT) == tip
        ]

    return await finish_cut_short(repo, branch, announced)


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
    except (GitError, OSError) as error:
        print(cause_of(error, repo), file=sys.stderr)
        return _FAILED
    return 0


if __name__ == "__main__":
    gc.freeze()  # the driver will be waiting, and a last collection would only cost time
    sys.exit(_main(socket.socket(fileno=int(sys.argv[1]))))
