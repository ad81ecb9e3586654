"""Noticing that refs have changed. It only makes the daemon quick: the timer makes it right."""

import asyncio
import logging
from collections.abc import Callable

from watchfiles import awatch

from cyberined.git.repository import Repository

_log = logging.getLogger(__name__)


async def watch_refs(repo: Repository, changed: Callable[[], None]) -> None:
    # Not refs/cyberine itself: packing refs removes that folder, and the watch would die unseen.
    folders = [path for name in ("refs", "reftable") if (path := repo.git_dir / name).is_dir()]
    ours = (str(repo.git_dir / "refs" / "cyberine"), str(repo.git_dir / "reftable"))
    try:
        async for _ in awatch(
            *folders,
            watch_filter=lambda _, path: path.startswith(ours) and "/cyberine/results" not in path,
            step=10,
            debounce=50,
        ):
            changed()
    except (OSError, RuntimeError) as error:
        _log.warning("cannot watch %s, so it is only rescanned on a timer: %s", repo.root, error)
    await asyncio.Event().wait()
