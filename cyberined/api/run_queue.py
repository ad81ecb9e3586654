"""The daemon's queue of one repository's runs, which lets each start when there is room."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import filterfalse

from cyberined.model.base import now
from cyberined.model.names import RunId
from cyberined.model.queue import in_order, latest_starts
from cyberined.model.run import Run
from cyberined.runs.journal import Journal
from cyberined.workers.pauses import pause_before_start

_MAX_RUNS_AT_ONCE = 48
_POLL_SECONDS = 1


class RunQueue:
    """Starts a run while the runs in progress need fewer agents than `limits.agents`.

    A run whose engines are all paused stays in the queue, and lets later runs pass. A run that an
    issue blocks has no place, and queues again once it is free.
    """

    def __init__(self) -> None:
        self._waiting: dict[RunId, tuple[Run, Journal, asyncio.Event]] = {}
        self._in_progress: dict[RunId, Journal] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._last_started: dict[str | None, datetime] = {}
        self._holds = self._ended = 0

    def remember_starts(self, runs: Iterable[Run]) -> None:
        for requester, at in latest_starts(runs).items():
            self._last_started[requester] = max(at, self._last_started.get(requester, at))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Start no run meanwhile, as others are arriving that may come before it."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            self._advance_soon()

    @contextmanager
    def place(self, journal: Journal) -> Iterator[Callable[[Run], Awaitable[bool]]]:
        """Yield a function that waits until the run may start. Its place lasts as the context does.

        The function says whether the run has had to wait for another's end.
        """
        run_id, has_waited = journal.run.id, False

        async def wait(run: Run) -> bool:
            nonlocal has_waited
            if run_id not in self._in_progress and not run.is_blocked:
                ended = self._ended
                self._waiting[run_id] = (run, journal, turn := asyncio.Event())
                self._advance_soon()
                await turn.wait()
                has_waited = self._ended > ended
            return has_waited

        try:
            yield wait
        finally:
            self._waiting.pop(run_id, None)
            self._ended += self._in_progress.pop(run_id, None) is not None
            self._advance_soon()

    def _advance_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._holds or not self._waiting:
            return
        # Nothing tells the queue that a pause has begun or ended.
        self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._advance)
        for run_id in [one for one, journal in self._in_progress.items() if journal.run.is_blocked]:
            del self._in_progress[run_id]
        if not self._has_room_for(next(reversed(self._waiting.values()))[0]):
            return
        runs = (run for run, _, _ in self._waiting.values())
        for run in in_order(filterfalse(pause_before_start, runs), self._last_started):
            if not self._has_room_for(run):
                return
            if not run.started:
                self._last_started[run.requester] = now()
            _, self._in_progress[run.id], turn = self._waiting.pop(run.id)
            turn.set()

    def _has_room_for(self, run: Run) -> bool:
        agents = sum(_agents_for(journal.run) for journal in self._in_progress.values())
        has_agents = agents < run.config.settings.limits.agents
        return has_agents and len(self._in_progress) < _MAX_RUNS_AT_ONCE


def _agents_for(run: Run) -> int:
    """Count the agents that a run in progress may have at work on this machine."""
    is_idle = run.pause and run.pause.engine and run.pause.holds_at(now())
    # With one agent at a time, each item starts from the last one's landing, and so needs no merge.
    is_done = run.item and run.phase == "landing" and run.config.settings.limits.agents > 1
    return 0 if is_idle or is_done or run.config.on_workers else run.config.settings.width
