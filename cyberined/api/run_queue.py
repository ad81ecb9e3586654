"""The daemon's queue of one repository's runs, which lets each start when there is room."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from cyberined.model.base import now
from cyberined.model.names import RunId
from cyberined.model.queue import in_order, latest_starts
from cyberined.model.run import Run

_MAX_RUNS_AT_ONCE = 48


class RunQueue:
    """A run starts while those in progress need fewer agents than `limits.agents`."""

    def __init__(self) -> None:
        self._waiting: dict[RunId, tuple[Run, asyncio.Event]] = {}
        self._in_progress: dict[RunId, int] = {}
        """The number of agents that each may have at work."""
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
    def place(self, run_id: RunId) -> Iterator[Callable[[Run], Awaitable[bool]]]:
        """Yield a function that waits until the run may start. Its place lasts as the context does.

        The function says whether the run has had to wait for another's end.
        """
        has_waited = False

        async def wait(run: Run) -> bool:
            nonlocal has_waited
            if run_id not in self._in_progress:
                ended = self._ended
                self._waiting[run_id] = (run, turn := asyncio.Event())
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
        any_run = next(reversed(self._waiting.values()), None)
        if self._holds or not (any_run and self._has_room_for(any_run[0])):
            return
        for run in in_order([run for run, _ in self._waiting.values()], self._last_started):
            if not self._has_room_for(run):
                return
            # How many agents the workers can take is not known here.
            self._in_progress[run.id] = 0 if run.config.on_workers else run.config.settings.width
            if not run.started:
                self._last_started[run.requester] = now()
            self._waiting.pop(run.id)[1].set()

    def _has_room_for(self, run: Run) -> bool:
        has_agents = sum(self._in_progress.values()) < run.config.settings.limits.agents
        return has_agents and len(self._in_progress) < _MAX_RUNS_AT_ONCE
