"""Noticing that cyberine itself is removed or replaced while this process runs.

An installer deletes the package's files and then writes new ones. In between, no job can start, as
its reaper is one of those files. Afterwards, a module that is imported late may be of another
version than those that are loaded, so a daemon restarts.
"""

import asyncio
import math
import sys
import time
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_WATCHED = (Path(sys.executable), _PACKAGE / "__init__.py", _PACKAGE / "system/reaper.py")
_SETTLE_SECONDS = 2  # for the installer to write the other files
_POLL_SECONDS = 0.25


class _Installation:
    def __init__(self) -> None:
        self._stamps, self._changed_at = _stamps(), -math.inf

    def last_change(self) -> float:
        """Return when the files were last seen to change or to be missing."""
        stamps = _stamps()
        if stamps is None or stamps != self._stamps:
            self._stamps, self._changed_at = stamps, time.monotonic()
        return self._changed_at


def _stamps() -> list[tuple[int, int]] | None:
    try:
        return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, _WATCHED)]
    except OSError:
        return None


_installation = _Installation()


def has_changed() -> bool:
    """Say whether the package has been removed or replaced since this process started."""
    return _installation.last_change() > -math.inf


def is_changing() -> bool:
    """Say whether the package is missing, or has been replaced a moment ago."""
    return _installation.last_change() > time.monotonic() - _SETTLE_SECONDS


async def until_changed() -> None:
    while not has_changed():
        await asyncio.sleep(_POLL_SECONDS)


async def until_settled() -> None:
    while is_changing():
        await asyncio.sleep(_POLL_SECONDS)
