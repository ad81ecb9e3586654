"""Serving one repository: finding the refs that need attention, and seeing that each gets it."""

import asyncio
import logging
import time
from contextlib import suppress
from itertools import islice

from cyberined.daemon.attendant import Attendant
from cyberined.daemon.presence import announce
from cyberined.daemon.watch import Stillness, watch_refs
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.names import COMMANDS, REQUESTS, RUNS
from cyberined.system.tasks import first_of
from cyberined.text import one_line

RESCAN_SECONDS = 2.0
_WATCHED = (REQUESTS, RUNS, COMMANDS)
_IDLE_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 300.0
_REFS_A_BATCH = 200

_log = logging.getLogger(__name__)


class Server:
    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._attendant = Attendant(repo, self._look_at)
        self._stillness = Stillness(repo, _WATCHED)
        self._settled: set[int] = set()
        """Hashes of the refs and values that need nothing more. There may be tens of thousands."""
        self._open: set[str] = set()
        """The refs to look at again even if they do not move, such as another driver's run."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._setbacks: dict[str, tuple[float, float]] = {}
        """By ref: the pause after its latest setback, and when that ends."""
        self._rescan = asyncio.Event()

    async def serve(self, *, until_idle: bool = False) -> None:
        _log.info("serving %s", self._repo.root)
        try:
            while True:
                presence = await announce(self._repo)
                try:
                    watching = watch_refs(self._repo, _WATCHED, self._changed)
                    await first_of(self._scan_until(until_idle), watching)
                finally:
                    if presence:
                        presence.release()
                # Whoever submitted while the presence still stood is counting on this daemon.
                if not await self._scan():
                    return
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _changed(self, ref: str | None) -> None:
        if ref:
            self._look_at(ref)
        else:
            self._rescan.set()

    async def _scan_until(self, idle: bool) -> None:
        last_busy = time.monotonic()
        while not idle or time.monotonic() - last_busy < _IDLE_SECONDS:
            self._rescan.clear()
            if await self._scan():
                last_busy = time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._rescan.wait(), RESCAN_SECONDS)

    async def _scan(self) -> bool:
        """Say whether there is work, other than waiting for a checkout."""
        if self._stillness.is_broken():
            refs = await self._repo.refs(*_WATCHED)
            new = (pair for pair in refs.items() if hash(pair) not in self._settled)
            while batch := dict(islice(new, _REFS_A_BATCH)):
                old = await self._attendant.old_runs_among(batch)
                self._settled.update(hash((ref, batch[ref])) for ref in old)
                for ref in batch.keys() - old:
                    self._look_at(ref)
                await asyncio.sleep(0)  # most looks end at once, and new requests get their turn
        for ref in self._open - self._tasks.keys():
            self._look_at(ref)
        return bool(self._tasks.keys() - self._attendant.held_landings)

    def _look_at(self, ref: str) -> None:
        self._open.add(ref)
        if ref not in self._tasks and time.monotonic() >= self._setbacks.get(ref, (0, 0))[1]:
            self._tasks[ref] = asyncio.create_task(self._attend(ref))

    async def _attend(self, ref: str) -> None:
        """One bad request or run never stops the others."""
        try:
            self._open.discard(ref)
            oid = await self._repo.store.resolve(ref)
            if oid and hash((ref, oid)) not in self._settled:
                outcome = await self._attendant.attend(ref, oid)
                if outcome == "settled":
                    self._settled.add(hash((ref, oid)))
                else:
                    self._open.add(ref)
                if outcome == "setback":
                    self._pause(ref)
        except Exception as error:
            expected = isinstance(error, CyberineError | OSError)
            said = error.in_full() if isinstance(error, CyberineError) else repr(error)
            _log.error("%s: %s", one_line(ref), one_line(said, 600), exc_info=not expected)
            self._open.add(ref)
            self._pause(ref)
        finally:
            del self._tasks[ref]

    def _pause(self, ref: str) -> None:
        pause = min(2 * self._setbacks.get(ref, (1, 0))[0], _LONGEST_PAUSE_SECONDS)
        self._setbacks[ref] = (pause, time.monotonic() + pause)
