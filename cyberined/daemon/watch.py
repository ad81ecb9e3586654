"""Noticing which refs have changed. Events make the daemon quick; the timer makes it right."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from watchfiles import awatch

from cyberined.git.repository import Repository

_SUREST_RESCAN_SECONDS = 300
_CLOCK_TICK_NS = 2 * 10**9  # some file systems keep times no finer

_log = logging.getLogger(__name__)


async def watch_refs(
    repo: Repository, prefixes: Collection[str], changed: Callable[[str | None], None]
) -> None:
    """Calls back with a ref's name, or with None where it cannot tell which."""
    # Not refs/cyberine itself: packing refs removes that folder, and the watch would die unseen.
    folders = [path for name in ("refs", "reftable") if (path := repo.git_dir / name).is_dir()]
    try:
        async for events in awatch(*folders, watch_filter=None, step=5, debounce=20):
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


class Stillness:
    """Tells from a few time stamps that listing thousands of refs would show nothing new."""

    def __init__(self, repo: Repository, prefixes: Collection[str]) -> None:
        self._paths = [repo.git_dir / name for name in (*prefixes, "packed-refs", "reftable")]
        self._stamps: list[int] | None = None
        self._since = 0.0

    def is_broken(self) -> bool:
        """Whether to list the refs. If so, the caller must."""
        stamps = []
        for path in self._paths:
            with suppress(FileNotFoundError):
                stamps.append(path.stat().st_mtime_ns)
        if stamps == self._stamps and time.monotonic() - self._since < _SUREST_RESCAN_SECONDS:
            return False
        # A change within the same tick would leave the stamps as they are.
        settled = time.time_ns() - max(stamps, default=0) > _CLOCK_TICK_NS
        self._stamps, self._since = stamps if settled else None, time.monotonic()
        return True
