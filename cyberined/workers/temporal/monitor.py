"""Following one step's workflow from the driver, and showing its heartbeats there."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import (
    Client,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError, TimeoutType
from temporalio.exceptions import TimeoutError as TemporalTimeoutError
from temporalio.service import RPCError, RPCStatusCode

from cyberined.errors import UsageError
from cyberined.git.repository import Repository
from cyberined.model.base import now
from cyberined.model.engine import Failure
from cyberined.model.names import RunId
from cyberined.model.steps import JobSpec, StepSpec
from cyberined.system.tasks import first_of
from cyberined.text import duration
from cyberined.workers.base import Note
from cyberined.workers.progress import Progress, RemoteProgressStore
from cyberined.workers.temporal.connection import Connection
from cyberined.workers.temporal.messages import Heartbeat, LogPiece, WorkflowInput, queue_for
from cyberined.workers.temporal.workflow import StepWorkflow
from cyberined.workspace.pool import log_directory

T = TypeVar("T")
Handle = WorkflowHandle[StepWorkflow, None]

_BEAT_SECONDS = 1
_ANSWER_SECONDS = 4
_BEATS_BETWEEN_QUESTIONS = 10


class HeartbeatReader:
    def __init__(self, repo: Repository, order: StepSpec, offer: str, note: Note) -> None:
        self._repo, self._order, self._offer, self._note = repo, order, offer, note
        self._progress_store = RemoteProgressStore(repo)
        self._latest: Heartbeat | None = None
        self._said: set[str] = set()

    async def heard(self, heartbeat: Heartbeat) -> None:
        order, before = self._order, self._latest
        if heartbeat == before:  # the server repeats the last heartbeat of a worker that is silent
            return
        self._latest = heartbeat
        if not before or before.started != heartbeat.started:
            self._progress_store.mark_idle(order.ticket)
        if before and before.worker != heartbeat.worker:
            await self._note(f"{order.name} moves from {before.worker} to {heartbeat.worker}")
        if heartbeat.delay:
            await self._say_once(f"{order.name} on {heartbeat.worker} is {heartbeat.delay}")
        if heartbeat.log:
            write_log(self._repo, order.ticket.run, heartbeat.log)
            self._progress_store.save(heartbeat.log.name, self._progress(heartbeat))

    async def queued(self, *, is_served: bool) -> None:
        """No worker has the step. `is_served` says whether one that could take it is alive."""
        self._progress_store.mark_idle(self._order.ticket)
        if not is_served:
            await self._say_once(f"{self._order.name} waits for a worker that offers {self._offer}")

    async def _say_once(self, event: str) -> None:
        if event not in self._said:
            self._said.add(event)
            await self._note(event)

    def _progress(self, heartbeat: Heartbeat) -> Progress:
        order = self._order
        job, lane = None, None
        if isinstance(order, JobSpec):
            job = (heartbeat.job or order.job(called=False)).model_copy(
                update={"worker": heartbeat.worker}
            )
            lane = order.lane
        return Progress(
            ticket=order.ticket,
            name=order.name,
            lane=lane,
            started=heartbeat.started,
            job=job,
            activity=heartbeat.delay or heartbeat.activity,
            size=heartbeat.size,
            worker=heartbeat.worker,
            heard=now(),
        )


def write_log(repo: Repository, run: RunId, piece: LogPiece) -> None:
    """At its own place, so that pieces may overlap, and the whole log fills any gap at the end."""
    path = log_directory(repo, run) / piece.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), piece.data, piece.offset)


class _State(NamedTuple):
    is_open: bool
    is_taken: bool
    heartbeat: Heartbeat | None


@dataclass(frozen=True)
class WorkflowMonitor:
    server: Connection
    step: str

    async def run(self, call: WorkflowInput, relay: HeartbeatReader) -> Failure | None:
        """Start the step, or attach to it. The failure is Temporal's; the outcome is in git."""
        limit = self.server.settings.worker_timeout
        await self._start(call, limit)
        # From here on a worker may be at it, which needs no server to finish.
        patience = max(limit, call.seconds)
        if unserved := await first_of(self._end(), self._watch(call, relay, patience)):
            await self.stop()
            return unserved
        return await self._on(_failure, patience)

    async def stop(self) -> None:
        """Returns once the worker has handed in what there is, or is taken for dead."""
        deadline = time.monotonic() + 2 * self.server.settings.heartbeat_timeout

        async def insist() -> None:
            while (state := await self._on(_state)) and state.is_open:
                if not state.is_taken or time.monotonic() > deadline:
                    await self._on(lambda handle: handle.terminate())
                await asyncio.sleep(_BEAT_SECONDS)

        # Without the server, a worker still stops when it sees that the order's ref has gone.
        with suppress(UsageError):
            await self._on(lambda handle: handle.cancel())
            await first_of(self._end(), insist())

    async def _watch(
        self, call: WorkflowInput, relay: HeartbeatReader, patience: float
    ) -> Failure | None:
        """Until the end, or until no worker has been there for too long."""
        limit, unserved, idle_beats = self.server.settings.worker_timeout, 0.0, 0
        while unserved <= limit:
            await asyncio.sleep(_BEAT_SECONDS)
            state = await self._on(_state, patience)
            if state is None:  # a server that keeps nothing on disk has been restarted
                await self._start(call, patience)
            elif not state.is_open:
                return None
            elif state.is_taken:
                unserved, idle_beats = 0, 0
                if state.heartbeat:
                    await relay.heard(state.heartbeat)
            elif unserved or (idle_beats := idle_beats + 1) % _BEATS_BETWEEN_QUESTIONS == 1:
                asked = time.monotonic()
                is_served = bool(await self._on(_is_served, patience))
                # One question may have gone to the open poll of a worker that has died.
                await relay.queued(is_served=is_served or not unserved)
                # Time in which the server was away is not held against the workers.
                unserved = 0 if is_served else unserved + _BEAT_SECONDS + time.monotonic() - asked
        detail = f"no worker has offered {call.offer} for {duration(limit)}"
        return Failure(kind="missing", detail=detail)

    async def _end(self) -> None:
        """Hears of the end at once, where polling would take up to a beat."""
        while True:
            with suppress(UsageError):
                if await self._on(_has_ended):
                    return
            await asyncio.sleep(_BEAT_SECONDS)

    async def _start(self, call: WorkflowInput, patience: float) -> None:
        await self.server.ask(
            lambda client: client.start_workflow(
                StepWorkflow.run,
                call,
                id=self.step,
                task_queue=queue_for(call.offer),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            ),
            patience=patience,
        )

    async def _on(self, act: Callable[[Handle], Awaitable[T]], patience: float = 0) -> T | None:
        """None if the server knows no such workflow, or none that is open for a change."""

        async def call(client: Client) -> T | None:
            try:
                return await act(client.get_workflow_handle_for(StepWorkflow.run, self.step))
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    return None
                raise

        return await self.server.ask(call, patience=patience)


async def _state(handle: Handle) -> _State:
    description = await handle.describe()
    is_open = description.status == WorkflowExecutionStatus.RUNNING
    if not description.raw_description.pending_activities:
        return _State(is_open, is_taken=False, heartbeat=None)
    [activity] = description.raw_description.pending_activities
    is_taken = activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    beats = (Heartbeat.model_validate_json(one.data) for one in activity.heartbeat_details.payloads)
    return _State(is_open, is_taken, next(beats, None))


async def _is_served(handle: Handle) -> bool:
    with suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
        return await asyncio.wait_for(handle.query(StepWorkflow.is_served), _ANSWER_SECONDS)
    return False


async def _has_ended(handle: Handle) -> bool:
    with suppress(WorkflowFailureError):
        await handle.result()
    return True


async def _failure(handle: Handle) -> Failure | None:
    try:
        await handle.result()
    except WorkflowFailureError as error:
        cause = error.cause.__cause__ or error.cause
        if isinstance(cause, TemporalTimeoutError) and cause.type == TimeoutType.HEARTBEAT:
            return Failure(kind="other", detail="its worker fell silent, and so did the next")
        detail = cause.message if isinstance(cause, ApplicationError) else f"Temporal: {cause}"
        return Failure(kind="other", detail=detail)
    return None
