"""Moving the target in a process of its own, which finishes even if its driver is killed.

python -m cyberined.landing.target GIT_DIR CHECKOUT BRANCH OLD NEW REASON
"""

import asyncio
import os
import sys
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
from cyberined.text import last_lines, one_line

_MOVED, _BUSY, _FAILED, _IN_THE_WAY = 3, 4, 5, 6
_MAX_TRIES = 5


async def move_target(
    repo: Repository, branch: str, old: Oid, new: Oid, reason: str, queue: Lock
) -> None:
    """Move the branch, or raise `MovedError` or `BusyError`.

    The process inherits the queue's lock, so whoever takes that next finds the move over.
    """
    arguments = [str(repo.git_dir), str(repo.checkout or ""), branch, old, new, reason]
    for _ in range(_MAX_TRIES):
        code, said = await _run_detached(arguments, queue)
        if code == 0:
            return
        if code in (_BUSY, _IN_THE_WAY):
            raise BusyError(said) if code == _BUSY else FilesInTheWayError(said)
        taken_back = await recover_branch_update(repo, branch)
        if code == _MOVED or await repo.branch_tip(branch) != old:
            raise MovedError  # so the caller looks where the target is now
        if taken_back:
            raise BusyError(taken_back)
    if code != _FAILED:
        outcome = f"was killed by signal {-code}" if code < 0 else f"crashed (exit {code})"
        said = f"the process that moves it {outcome}. {one_line(last_lines(said, 1))}".rstrip()
    raise BusyError(describe_failed_move(repo, branch, said))


async def _run_detached(arguments: list[str], queue: Lock) -> tuple[int, str]:
    """Return the process's exit code and output. A cancellation does not stop it."""
    command = Command(
        [*module_command(__name__), *arguments], Path("/"), inherited_env(), keep_open=[queue.fd]
    )
    # A pipe, as a file would be of no use on a full disk.
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as output:
        process = detach(command, output)

    def wait() -> tuple[int, str]:
        with os.fdopen(reading, "rb") as said:
            text = said.read().decode(errors="replace").strip()
        return process.wait(), text

    return await asyncio.to_thread(wait)


def _main(git_dir: str, checkout: str, branch: str, old: str, new: str, reason: str) -> int:
    repo = Repository(Path(git_dir), Path(checkout) if checkout else None)
    try:
        run_event_loop(move_branch(repo, branch, Oid(old), Oid(new), reason))
    except MovedError:
        return _MOVED
    except BusyError as error:
        print(error, file=sys.stderr)
        return _IN_THE_WAY if isinstance(error, FilesInTheWayError) else _BUSY
    except (GitError, OSError) as error:
        print(describe_error(error, repo), file=sys.stderr)
        return _FAILED
    return 0


if __name__ == "__main__":
    collect_garbage_less_often()
    sys.exit(_main(*sys.argv[1:]))
