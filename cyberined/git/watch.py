"""Being told by the file system when a ref moves."""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection

from cyberined.git.repository import Repository
from cyberined.system.tasks import first_of

RESCAN_SECONDS = 2.0
"""How often to look at the refs all the same, as some file systems tell nothing."""
_log = logging.getLogger(__name__)


async def watch_refs(
    repo: Repository, prefixes: Collection[str], changed: Callable[[str | None], None]
) -> None:
    """Call back with a ref's name, or with None where it cannot tell which."""
    stop = threading.Event()

    async def stop_when_cancelled() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            stop.set()  # a cancelled `awatch` would first wait for its thread, for up to 5 s

    await first_of(_watch_refs(repo, prefixes, changed, stop), stop_when_cancelled())


async def _watch_refs(
    repo: Repository,
    prefixes: Collection[str],
    changed: Callable[[str | None], None],
    stop: threading.Event,
) -> None:
    from watchfiles import awatch  # slow to import, and most drivers watch nothing

    # Not refs/cyberine itself: packing refs removes that directory, and the watch would die unseen.
    directories = [path for name in ("refs", "reftable") if (path := repo.git_dir / name).is_dir()]
    try:
        async for events in awatch(
            *directories, watch_filter=None, step=5, debounce=20, stop_event=stop
        ):
            for name in {path.removeprefix(f"{repo.git_dir}/") for _, path in events}:
                if name.startswith(tuple(prefixes)) and not name.endswith(".lock"):
                    changed(None if (repo.git_dir / name).is_dir() else name)
                elif name == "reftable/tables.list" or any(
                    p.startswith(f"{name}/") for p in prefixes
                ):
                    changed(None)
    except (OSError, RuntimeError) as error:
        _log.warning("cannot watch %s, so it is only rescanned on a timer: %s", repo.root, error)
    await asyncio.Event().wait()
