"""The bound on what a job writes to the disk.

A user who is not root cannot set a quota. So the free space is watched, which costs next to
nothing, and the job's files are measured only when much of it has gone.
"""

import asyncio
import os
import shutil
import stat
import time
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from cyberined.engines.base import EngineError
from cyberined.system.files import remove_tree, state_home
from cyberined.system.tasks import first_of, in_thread

_MAX_RESERVE_BYTES = 2**30
_FASTEST_BYTES_PER_SECOND = 2**32
_POLL_SECONDS = (0.005, 0.5)
_MEASUREMENTS_PER_LIMIT = 8
_CLOCK_TICK_NS = 20_000_000  # files get their times from a coarser clock


class SpaceError(EngineError):
    def __init__(self, detail: str) -> None:
        super().__init__("other", detail)


class Space:
    def __init__(
        self, limit: int, worktree: Path, scratch: Path, disposable: Sequence[Path]
    ) -> None:
        """`limit` bounds what lies outside the worktree. `disposable` is removed to free space."""
        self._limit, self._worktree, self._scratch = limit, worktree, scratch
        self._disposable = disposable
        self._since_ns = time.time_ns() - _CLOCK_TICK_NS
        disk = shutil.disk_usage(scratch)
        self._reserve = min(_MAX_RESERVE_BYTES, disk.total // 4)
        self._free, self._lost, self._written = disk.free, 0, 0
        self._error: SpaceError | None = None

    async def bounding(self, program: Coroutine[Any, Any, int]) -> int:
        """Await a program. If the job writes too much, stop it, free the space, and raise."""
        code = await first_of(program, self._watch())
        if await self._is_exceeded() and (error := self._error):
            self._error = None
            for directory in self._disposable:
                await in_thread(remove_tree, directory)
            raise error
        return code

    async def _watch(self) -> int:
        shortest, longest = _POLL_SECONDS
        while not await self._is_exceeded():
            room = min(self._free - self._reserve, self._limit)
            await asyncio.sleep(min(max(room / _FASTEST_BYTES_PER_SECOND, shortest), longest))
        return 1

    async def _is_exceeded(self) -> bool:
        free = shutil.disk_usage(self._scratch).free
        self._lost, self._free = self._lost + max(self._free - free, 0), free
        is_low = free < self._reserve
        step = min(self._limit, self._reserve) if is_low else self._limit
        if not self._error and self._lost > step // _MEASUREMENTS_PER_LIMIT:
            await in_thread(self._measure, is_low=is_low)
        return self._error is not None

    def _measure(self, *, is_low: bool) -> None:
        outside = _bytes_in({self._scratch, *self._disposable}, self._since_ns)
        written = outside + _bytes_in([self._worktree], self._since_ns)
        # A job is not to blame for what others write while the disk runs low.
        is_to_blame = 4 * (written - self._written) > self._lost
        self._lost, self._written = 0, written
        if outside > self._limit:
            self._error = SpaceError(
                f"the job was stopped, as it wrote over {_size(self._limit)} to its home and /tmp; "
                "`job_space` in your own cyberine.toml allows more"
            )
        elif is_low and is_to_blame and written > self._free:
            self._error = SpaceError(
                f"the job was stopped, as it was filling the disk of {state_home()}: "
                f"it wrote {_size(written)}, and {_size(self._free)} were left"
            )


def _size(number: int) -> str:
    return ByteSize(number).human_readable(decimal=True, separator=" ")


def _bytes_in(directories: Iterable[Path], since_ns: int) -> int:
    """Add up the space of the files that were written since a time, each only once."""
    sizes, pending = {}, list(map(str, directories))
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(entry.path)
                    elif status.st_ctime_ns >= since_ns:
                        sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())
