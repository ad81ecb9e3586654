"""Python's own settings, for cyberine's programs. A script that uses `Client` keeps its own."""

import atexit
import gc
import os
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_OBJECTS_PER_COLLECTION = 10_000


def collect_garbage_less_often() -> None:
    """Spare a tenth of a short command's time, as what imports make is never garbage."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or Python searches every object for cycles as it exits


def run_event_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run like `asyncio.run`, but without a thread for each child process."""
    import asyncio  # `--help` does without

    if sys.version_info < (3, 12) and _has_pidfd():  # later versions do this themselves
        asyncio.set_child_watcher(asyncio.PidfdChildWatcher())
    return asyncio.run(main)


def _has_pidfd() -> bool:
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return True
