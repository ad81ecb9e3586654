"""Serving one repository: watching its refs, and acting on each ref that moves."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from cyberined.api.client import Client
from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.git.watch import RESCAN_SECONDS, watch_refs
from cyberined.model.names import COMMANDS, REQUESTS, RUNS
from cyberined.system import package
from cyberined.system.tasks import first_of
from cyberined.text import one_line

_FULL_RESCAN_SECONDS = 300
_CLOCK_TICK_NS = 2 * 10**9  # some file systems keep times no finer

_log = logging.getLogger(__name__)
_WATCHED = (REQUESTS, RUNS, COMMANDS)
_IDLE_SECONDS = 3.0
_MAX_PAUSE_SECONDS = 300.0
_BATCH_SIZE = 200


class RefChangeDetector:
    """Tells from a few time stamps that listing thousands of refs would show nothing new."""

    def __init__(self, repo: Repository, prefixes: Collection[str]) -> None:
        self._paths = [repo.git_dir / name for name in (*prefixes, "packed-refs", "reftable")]
        self._stamps: list[int] | None = None
        self._since = 0.0

    def has_changed(self) -> bool:
        """Say whether the refs may have changed since the last call that said so."""
        stamps = []
        for path in self._paths:
            with suppress(FileNotFoundError):
                stamps.append(path.stat().st_mtime_ns)
        if stamps == self._stamps and time.monotonic() - self._since < _FULL_RESCAN_SECONDS:
            return False
        # A change within the same tick would leave the stamps as they are.
        is_old = time.time_ns() - max(stamps, default=0) > _CLOCK_TICK_NS
        self._stamps, self._since = stamps if is_old else None, time.monotonic()
        return True


class Server:
    def __init__(self, client: Client) -> None:
        self._repo = repo = client.repo
        self._reconciler = client.reconciler(self._schedule)
        self._changes = RefChangeDetector(repo, _WATCHED)
        self._done: set[int] = set()
        """Hashes of the refs and values that need nothing more. There may be tens of thousands."""
        self._open: set[str] = set()
        """The refs to look at again even if they do not move, such as another driver's run."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._backoff: dict[str, tuple[float, float]] = {}
        """By ref: the pause after its latest failure, and when that ends."""
        self._rescan = asyncio.Event()

    async def serve(self, *, until_idle: bool = False) -> None:
        _log.info("serving %s", self._repo.root)
        try:
            while True:
                lock = await self._reconciler.mark_served()
                try:
                    watching = watch_refs(self._repo, _WATCHED, self._changed)
                    intake = [] if until_idle else [self._reconciler.take_labelled_issues()]
                    await first_of(self._scan_until(until_idle), watching, *intake)
                finally:
                    # A client that waits for a run must not give up on a daemon that restarts.
                    if lock and not package.has_changed():
                        lock.release()
                # Whoever submitted while the lock was still held is counting on this daemon.
                if not await self._scan():
                    return
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _changed(self, ref: str | None) -> None:
        if ref:
            self._schedule(ref)
        else:
            self._rescan.set()

    async def _scan_until(self, idle: bool) -> None:
        last_busy = time.monotonic()
        while not idle or time.monotonic() - last_busy < _IDLE_SECONDS:
            self._rescan.clear()
            if await self._scan():
                last_busy = time.monotonic()
            await self._reconciler.tidy()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._rescan.wait(), RESCAN_SECONDS)

    async def _scan(self) -> bool:
        """Act on the refs that need it. Say whether there is work beside held landings."""
        if self._changes.has_changed():
            await self._schedule_changed_refs()
        for ref in self._open - self._tasks.keys():
            self._schedule(ref)
        is_following = not self._open.isdisjoint(self._reconciler.followed)
        return is_following or bool(self._tasks.keys() - self._reconciler.held_landings)

    async def _schedule_changed_refs(self) -> None:
        with self._reconciler.queue.held():
            refs = await self._repo.refs(*_WATCHED)
            self._done &= set(map(hash, refs.items()))
            self._backoff = {ref: self._backoff[ref] for ref in self._backoff.keys() & refs}
            new = (
                pair
                for pair in refs.items()
                if hash(pair) not in self._done and pair[0] not in self._tasks
            )
            self._open |= self._tasks.keys() & refs  # they may have moved since their tasks began
            while batch := dict(islice(new, _BATCH_SIZE)):
                old = await self._reconciler.done_among(batch)
                self._done.update(hash((ref, batch[ref])) for ref in old)
                for ref in batch.keys() - old:
                    self._schedule(ref)
                await asyncio.sleep(0)  # most looks end at once, and new requests must not wait

    def _schedule(self, ref: str) -> None:
        self._open.add(ref)
        if ref not in self._tasks and time.monotonic() >= self._backoff.get(ref, (0, 0))[1]:
            self._tasks[ref] = asyncio.create_task(self._reconcile(ref))

    async def _reconcile(self, ref: str) -> None:
        """Act on one ref. An error pauses that ref, and never stops the others."""
        try:
            self._open.discard(ref)
            oid = await self._repo.store.resolve(ref)
            if oid and hash((ref, oid)) not in self._done:
                outcome = await self._reconciler.reconcile(ref, oid)
                if outcome == "done":
                    self._done.add(hash((ref, oid)))
                else:
                    self._open.add(ref)
                if outcome == "back off":
                    self._pause(ref)
                elif ref not in self._reconciler.held_landings:
                    self._backoff.pop(ref, None)
        except Exception as error:
            expected = isinstance(error, CyberineError | OSError)
            said = error.in_full() if isinstance(error, CyberineError) else repr(error)
            _log.error("%s: %s", one_line(ref), one_line(said, 600), exc_info=not expected)
            self._open.add(ref)
            self._pause(ref)
        finally:
            del self._tasks[ref]

    def _pause(self, ref: str) -> None:
        pause = min(2 * self._backoff.get(ref, (1, 0))[0], _MAX_PAUSE_SECONDS)
        self._backoff[ref] = (pause, time.monotonic() + pause)
