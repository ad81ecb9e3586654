"""Serving one repository: watching its refs, and acting on each request, run and command."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from itertools import islice
from typing import Literal

from watchfiles import awatch

from cyberined.api.control import going_on
from cyberined.daemon.commands import execute_command
from cyberined.daemon.liveness import announce
from cyberined.errors import CyberineError
from cyberined.git.checkout import can_update_branch
from cyberined.git.repository import Repository
from cyberined.lifecycle.admit import claim
from cyberined.lifecycle.runner import drive
from cyberined.model.names import CLAIMS, COMMANDS, REQUESTS, RUNS, Oid, RunId, run_id_for
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.runs.lock import is_driven, run_lock
from cyberined.runs.lookup import read_runs, run_for
from cyberined.system.tasks import first_of
from cyberined.text import one_line

_SUREST_RESCAN_SECONDS = 300
_CLOCK_TICK_NS = 2 * 10**9  # some file systems keep times no finer

_log = logging.getLogger(__name__)
StepResult = Literal["settled", "open", "setback"]
"""The ref needs nothing more unless it moves; or another look soon; or one after a pause."""

_MAX_RUNS_AT_ONCE = 48
RESCAN_SECONDS = 2.0
_WATCHED = (REQUESTS, RUNS, COMMANDS)
_IDLE_SECONDS = 3.0
_MAX_PAUSE_SECONDS = 300.0
_REFS_A_BATCH = 200


async def watch_refs(
    repo: Repository, prefixes: Collection[str], changed: Callable[[str | None], None]
) -> None:
    """Calls back with a ref's name, or with None where it cannot tell which."""
    # Not refs/cyberine itself: packing refs removes that directory, and the watch would die unseen.
    directories = [path for name in ("refs", "reftable") if (path := repo.git_dir / name).is_dir()]
    try:
        async for events in awatch(*directories, watch_filter=None, step=5, debounce=20):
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


class RefChangeDetector:
    """Tells from a few time stamps that listing thousands of refs would show nothing new."""

    def __init__(self, repo: Repository, prefixes: Collection[str]) -> None:
        self._paths = [repo.git_dir / name for name in (*prefixes, "packed-refs", "reftable")]
        self._stamps: list[int] | None = None
        self._since = 0.0

    def has_changed(self) -> bool:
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


class Reconciler:
    def __init__(self, repo: Repository, look_at: Callable[[str], None]) -> None:
        self._repo, self._look_at = repo, look_at
        self._places = asyncio.Semaphore(_MAX_RUNS_AT_ONCE)
        self.held_landings: set[str] = set()

    async def reconcile(self, ref: str, oid: Oid) -> StepResult:
        if ref.startswith(COMMANDS):
            await execute_command(self._repo, ref, oid)
            return "open"
        if ref.startswith(REQUESTS):
            return await self._request(ref, oid)
        return await self._run(RunId(ref.removeprefix(RUNS)), oid)

    async def old_runs_among(self, refs: dict[str, Oid]) -> set[str]:
        """Through git, as reading thousands through libgit2 fills caches that never shrink."""
        runs = await read_runs(self._repo, {ref: refs[ref] for ref in refs if ref.startswith(RUNS)})
        return {RUNS + run.id for run in runs if isinstance(run, Run) and self._needs_nothing(run)}

    def _needs_nothing(self, run: Run) -> bool:
        return run.home != self._repo.identity or not (run.active or run.waits_for_checkout)

    async def _request(self, ref: str, oid: Oid) -> StepResult:
        if await self._repo.store.resolve(CLAIMS + run_id_for(ref)) == oid:
            return "settled"
        run_id, claimed = await run_for(self._repo, ref, oid)
        if not claimed and (journal := await claim(self._repo, run_id, ref, oid)):
            _log.info("%s: claimed", run_id)
            self._look_at(RUNS + journal.run.id)
        return "settled" if claimed else "open"

    async def _run(self, run_id: RunId, oid: Oid) -> StepResult:
        journal = await Journal.open(self._repo, run_id)
        if journal is None or journal.tip != oid:
            return "open"
        run = journal.run
        if self._needs_nothing(run):
            return "settled"
        if is_driven(self._repo, run_id):
            return "open"
        if run.active:
            await self._drive(journal)
            return "open"
        assert run.brief
        assert run.result
        self.held_landings.add(RUNS + run_id)
        if not await can_update_branch(self._repo, run.brief.target, run.brief.base, run.result):
            return "open"
        await self._drive(journal)
        # What held it again cannot be seen from here, so asking at once would do no good.
        return "setback" if journal.run.waits_for_checkout else "open"

    async def _drive(self, journal: Journal) -> None:
        run_id = journal.run.id
        self.held_landings.discard(RUNS + run_id)
        # One that waits for another run must not keep that from getting a place.
        waits = journal.run.brief and journal.run.brief.after
        async with nullcontext() if waits else self._places, run_lock(self._repo, run_id) as taken:
            run = await journal.refresh()
            if taken and run.waits_for_checkout and not run.active:
                run = await journal.set("the checkout is free again", **going_on(run))
            if taken and run.active:
                _log.info("%s: driving", run_id)
                run = await drive(journal)
                _log.info("%s: %s: %s", run_id, run.state, one_line(run.reason or "", 600))


class Server:
    def __init__(self, repo: Repository) -> None:
        self._repo = repo
        self._attendant = Reconciler(repo, self._look_at)
        self._stillness = RefChangeDetector(repo, _WATCHED)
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
        if self._stillness.has_changed():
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
                outcome = await self._attendant.reconcile(ref, oid)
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
        pause = min(2 * self._setbacks.get(ref, (1, 0))[0], _MAX_PAUSE_SECONDS)
        self._setbacks[ref] = (pause, time.monotonic() + pause)
