"""Serving one repository: claim what is new, and drive whatever has no driver."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

from cyberined.daemon.commands import obey
from cyberined.daemon.presence import announce
from cyberined.daemon.watch import watch_refs
from cyberined.errors import CyberineError
from cyberined.git.obstacles import looks_clear
from cyberined.git.repository import Repository
from cyberined.model.ids import Oid, RunId
from cyberined.model.names import COMMANDS, REQUESTS, RUNS
from cyberined.model.run import Run
from cyberined.operations.claims import claim
from cyberined.operations.control import going_on
from cyberined.operations.driver import drive
from cyberined.operations.lookup import run_for
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven, wheel
from cyberined.system.tasks import first_of
from cyberined.text import one_line

RESCAN_SECONDS = 2.0
_MOST_RUNS_AT_ONCE = 48
_IDLE_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 300.0

_log = logging.getLogger(__name__)


class Server:
    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._dealt_with: dict[str, Oid] = {}
        """The refs that need nothing more for as long as they stay where they are."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._setbacks: dict[str, tuple[float, float]] = {}
        """By ref: the pause after its latest setback, and when that ends."""
        self._held_landings: set[str] = set()
        self._places = asyncio.Semaphore(_MOST_RUNS_AT_ONCE)
        self._wake = asyncio.Event()
        self._attendants: dict[str, Callable[[str, Oid], Awaitable[None]]] = {
            REQUESTS: self._attend_request,
            RUNS: self._attend_run,
            COMMANDS: partial(obey, repo),
        }

    async def serve(self, *, until_idle: bool = False) -> None:
        _log.info("serving %s", self._repo.root)
        try:
            while True:
                presence = await announce(self._repo)
                try:
                    await first_of(
                        self._scan_until(until_idle), watch_refs(self._repo, self._wake.set)
                    )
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

    async def _scan_until(self, idle: bool) -> None:
        last_busy = time.monotonic()
        while not idle or time.monotonic() - last_busy < _IDLE_SECONDS:
            self._wake.clear()
            if await self._scan():
                last_busy = time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), RESCAN_SECONDS)

    async def _scan(self) -> bool:
        """Say whether there is work, other than waiting for a checkout."""
        for ref, oid in (await self._repo.refs(*self._attendants)).items():
            paused = time.monotonic() < self._setbacks.get(ref, (0, 0))[1]
            if self._dealt_with.get(ref) != oid and ref not in self._tasks and not paused:
                attend = next(
                    one for prefix, one in self._attendants.items() if ref.startswith(prefix)
                )
                self._tasks[ref] = asyncio.create_task(
                    self._guarded(ref, partial(attend, ref, oid))
                )
        return bool(self._tasks.keys() - self._held_landings)

    async def _guarded(self, ref: str, attend: Callable[[], Awaitable[None]]) -> None:
        """One bad request or run never stops the others."""
        try:
            await attend()
        except Exception as error:
            expected = isinstance(error, CyberineError | OSError)
            said = error.in_full() if isinstance(error, CyberineError) else repr(error)
            _log.error("%s: %s", one_line(ref), one_line(said, 600), exc_info=not expected)
            self._pause(ref)
        finally:
            del self._tasks[ref]

    def _pause(self, ref: str) -> None:
        pause = min(2 * self._setbacks.get(ref, (1, 0))[0], _LONGEST_PAUSE_SECONDS)
        self._setbacks[ref] = (pause, time.monotonic() + pause)

    async def _attend_request(self, ref: str, oid: Oid) -> None:
        run_id, claimed = await run_for(self._repo, ref, oid)
        if claimed:
            self._dealt_with[ref] = oid
        elif await claim(self._repo, run_id, ref, oid):
            _log.info("%s: claimed", run_id)
            self._wake.set()

    async def _attend_run(self, ref: str, _: Oid) -> None:
        run_id = RunId(ref.removeprefix(RUNS))
        if is_driven(self._repo, run_id):
            return
        journal = await Journal.open(self._repo, run_id)
        if journal is None:
            return
        run = journal.run
        if run.home != self._repo.identity or not (run.active or run.waits_for_checkout):
            self._dealt_with[ref] = journal.tip
        elif run.active:
            await self._drive(journal)
        else:
            self._held_landings.add(ref)
            if await self._way_is_clear(run):
                self._pause(ref)  # in case something that cannot be seen from here holds it again
                await self._drive(journal)

    async def _way_is_clear(self, run: Run) -> bool:
        assert run.brief
        assert run.result
        return await looks_clear(self._repo, run.brief.target, run.brief.base, run.result)

    async def _drive(self, journal: Journal) -> None:
        run_id = journal.run.id
        self._held_landings.discard(RUNS + run_id)
        # One that waits for another run must not keep that from getting a place.
        waits = journal.run.brief and journal.run.brief.after
        async with nullcontext() if waits else self._places, wheel(self._repo, run_id) as taken:
            run = await journal.refresh()
            if taken and run.waits_for_checkout and not run.active:
                run = await journal.set("the checkout is free again", **going_on(run))
            if taken and run.active:
                _log.info("%s: driving", run_id)
                run = await drive(journal)
                _log.info("%s: %s: %s", run_id, run.state, one_line(run.reason or "", 600))
