"""Who is at work: a run's driver holds the run's lock, and a daemon holds its repository's."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cyberined.errors import CyberineError
from cyberined.git.repository import Repository
from cyberined.model.backlog_policy import shortfall_of
from cyberined.model.base import evolve
from cyberined.model.names import RunId, WaitPhase
from cyberined.model.options import VARIABLES
from cyberined.model.pause import Pause
from cyberined.model.run import Run
from cyberined.model.wording import in_progress
from cyberined.runs.backlogs import backlog_of
from cyberined.runs.journal import Journal
from cyberined.runs.lookup import NotClaimedError, find_run, run_for
from cyberined.system.locks import (
    Cause,
    Holder,
    Lock,
    holder_of,
    is_held,
    on_behalf_of,
    try_lock,
    wait_for_lock,
)
from cyberined.system.process import Command, detach, inherited_env, module_command

_LOCK_WAIT_SECONDS = 0.5
DAEMON_START_SECONDS = 10.0
_POLL_SECONDS = 0.05


def is_driven(repo: Repository, run_id: RunId) -> bool:
    return is_held(repo.lock_path("runs", run_id))


def driver_of(repo: Repository, run_id: RunId) -> Holder | None:
    return holder_of(repo.lock_path("runs", run_id))


@asynccontextmanager
async def run_lock(repo: Repository, run_id: RunId) -> AsyncIterator[bool]:
    """Try to become the run's driver, and say whether that worked."""
    lock = await wait_for_lock(repo.lock_path("runs", run_id), _LOCK_WAIT_SECONDS)
    if lock is None:
        yield False
        return
    with lock:
        waiter = _RunWaiter(repo, run_id)
        await waiter.report(None, None, None)  # a driver that died may have been waiting
        with on_behalf_of(waiter):
            yield True


@asynccontextmanager
async def run_lock_unless(journal: Journal, gives_up: Callable[[Run], bool]) -> AsyncIterator[bool]:
    """Wait to become the run's driver, and say whether that worked.

    While another process drives the run, `gives_up` is asked about its latest state.
    """
    while True:
        async with run_lock(journal.repo, journal.run.id) as taken:
            run = await journal.refresh()
            if taken or gives_up(run):
                yield taken
                return


@asynccontextmanager
async def require_run_lock(journal: Journal, seconds: float = 5) -> AsyncIterator[Run]:
    """Become the run's driver, and yield its latest state. Raise if it keeps another driver."""
    tries = itertools.count(_LOCK_WAIT_SECONDS, _LOCK_WAIT_SECONDS)

    def is_too_late(run: Run) -> bool:
        if (driver := driver_of(journal.repo, run.id)) and driver.is_suspended():
            raise CyberineError(
                f"the driver of run {run.id} is suspended (process {driver.pid})",
                hint=f"Continue it with `fg` in its terminal, or with `{driver.continue_command}`. "
                + ("It then cancels the run." if run.cancel_requested else "Then try again."),
            )
        return next(tries) >= seconds

    async with run_lock_unless(journal, is_too_late) as taken:
        if not taken:
            raise in_progress(journal.run)
        yield journal.run


class _RunWaiter:
    """Records what a run waits for. Of several waits at once, the first to begin is shown."""

    def __init__(self, repo: Repository, name: RunId) -> None:
        self._repo, self.name = repo, name
        self._waits: dict[object, tuple[Cause, WaitPhase | None]] = {}

    async def report(self, wait: object, cause: "Cause | None", phase: WaitPhase | None) -> None:
        if cause:
            self._waits[wait] = cause, phase
        else:
            self._waits.pop(wait, None)
        with suppress(CyberineError, OSError):  # the work itself will meet the error, and name it
            if journal := await Journal.open(self._repo, RunId(self.name)):
                first, phase = next(iter(self._waits.values()), (None, None))
                pause, shown = (first, first.awaited) if isinstance(first, Pause) else (None, first)
                if pause:
                    phase = "waiting for the daily budget" if pause.kind == "budget" else "paused"
                event = f"waiting for {shown}" if shown else "no longer waiting"
                await journal.update(
                    event, lambda run: evolve(run, waiting_for=shown, wait_phase=phase, pause=pause)
                )


async def daemon_lock(repo: Repository) -> Lock | None:
    """Mark the repository as served. The lock is shared, as several daemons may serve one."""
    return await wait_for_lock(repo.lock_path("daemon"), 10, shared=True)


def is_served(repo: Repository) -> bool:
    lock = try_lock(repo.lock_path("daemon"))
    if lock:
        lock.release()
    return lock is None


async def ensure_daemon(repo: Repository) -> Path | None:
    """If no daemon serves the repository, start one that exits when idle. Return its log's path."""
    # With a wait, because another caller's look at the lock would pass for a daemon.
    lock = await wait_for_lock(repo.lock_path("daemon"), 0.05)
    if lock is None:
        return None
    lock.release()
    # This caller's variables are in its request already, and must not shape other people's.
    env = {name: value for name, value in inherited_env().items() if name not in VARIABLES}
    argv = [*module_command("cyberined.cli.daemon"), "--until-idle", str(repo.root)]
    repo.state_dir.mkdir(parents=True, exist_ok=True)
    with (path := repo.state_dir / "daemon.log").open("ab") as log:
        detach(Command(argv, repo.root, env), log)
    return path


async def wait_until_served(journal: Journal) -> None:
    """Wait for a daemon that has just been started, as long as the run is active."""
    deadline = time.monotonic() + DAEMON_START_SECONDS
    while journal.run.active and not is_served(journal.repo) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        await journal.refresh()


async def wait_until_claimed(repo: Repository, prefix: str) -> Journal:
    last_seen = time.monotonic()
    while True:
        try:
            journal = await find_run(repo, prefix)
            await _require_latest_file(journal)
            return journal
        except NotClaimedError:
            last_seen = time.monotonic() if is_served(repo) else last_seen
            if time.monotonic() - last_seen > DAEMON_START_SECONDS:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _require_latest_file(journal: Journal) -> None:
    """Raise if the run is a backlog whose file has been pushed again, and not yet taken in."""
    repo, run = journal.repo, journal.run
    oid = await repo.store.resolve(run.request_ref) if run.backlog and journal.is_local else None
    if oid and oid != run.request and not (await run_for(repo, run.request_ref, oid)).claimed:
        raise NotClaimedError(run.id, run.request_ref, oid)


async def active_run_behind(journal: Journal) -> Run | None:
    """Return the run if it is active, or else its backlog if that is active and may restart it."""
    if not ((run := await journal.refresh()).is_waiting or shortfall_of(run)):
        return run if run.active else None
    if (backlog := await backlog_of(journal.repo, run)) and backlog.run.active:
        return backlog.run
    return run if (run := await journal.refresh()).active else None


async def wait_until_inactive(journal: Journal) -> None:
    repo, last_seen = journal.repo, time.monotonic()
    while run := await active_run_behind(journal):
        last_seen = time.monotonic() if is_driven(repo, run.id) or is_served(repo) else last_seen
        if time.monotonic() - last_seen > DAEMON_START_SECONDS:
            raise CyberineError(
                f"run {run.id} is {run.state}, but nothing is driving it",
                hint=f"Run `cyberine resume {run.id}`, or start `cyberined`.",
            )
        await asyncio.sleep(_POLL_SECONDS)
