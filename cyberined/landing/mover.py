"""Moving the target in a process of its own, which finishes even if its driver is killed.

python -m cyberined.landing.mover GIT_DIR CHECKOUT BRANCH OLD NEW REASON
"""

import asyncio
import gc
import sys
import tempfile
from pathlib import Path

from cyberined.git.checkout import MovedError, finish_cut_short, move_branch
from cyberined.git.obstacles import BusyError
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid
from cyberined.system.environment import inherited
from cyberined.system.locks import Lock
from cyberined.system.process import Command, detach, own_module

_MOVED, _BUSY = 3, 4


async def move_target(
    repo: Repository, branch: str, old: Oid, new: Oid, reason: str, queue: Lock
) -> None:
    """The mover inherits the queue's lock, so whoever takes that next finds the move over."""
    places = (str(repo.git_dir), str(repo.checkout or ""))
    argv = [*own_module(__name__), *places, branch, old, new, reason]
    with tempfile.NamedTemporaryFile(prefix="cyberine-") as said:
        mover = detach(Command(argv, repo.root, inherited(), keep_open=[queue.fd]), Path(said.name))
        code = await asyncio.to_thread(mover.wait)
        if code == _BUSY:
            raise BusyError(said.read().decode(errors="replace").strip())
    if code:
        await finish_cut_short(repo, branch)
        raise MovedError  # so the caller looks where the target stands now


def _main(git_dir: str, checkout: str, branch: str, old: str, new: str, reason: str) -> int:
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
    exit_code = _main(*sys.argv[1:])
    gc.freeze()  # the driver is waiting, and a last collection would only cost time
    sys.exit(exit_code)
