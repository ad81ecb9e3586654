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
from cyberined.workers.progress import Progress, RemoteProgressStore
from cyberined.workers.temporal.check_relay import CheckReceiver
from cyberined.workers.temporal.connection import Connection
from cyberined.workers.temporal.protocol import Heartbeat, LogChunk, WorkflowInput, queue_for
from cyberined.workers.temporal.workflow import StepWorkflow
from cyberined.workspace.pool import log_directory
from cyberined.workspace.workspace import Notify

T = TypeVar("T")
Handle = WorkflowHandle[StepWorkflow, None]

_POLL_SECONDS = 1
_QUERY_SECONDS = 4
_POLLS_BETWEEN_QUERIES = 10


class HeartbeatReader:
    """Turns a step's heartbeats into the driver's log, progress and timeline."""

    def __init__(
        self,
        repo: Repository,
        spec: StepSpec,
        capability: str,
        note: Notify | None,
        checks: CheckReceiver | None,
    ) -> None:
        self._checks = checks
        self._repo, self._spec, self._capability, self._note = repo, spec, capability, note
        self._progress_store = RemoteProgressStore(repo)
        self._latest: Heartbeat | None = None
        self._noted: set[str] = set()

    async def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        spec, before = self._spec, self._latest
        if heartbeat == before:  # the server repeats the last heartbeat of a worker that is silent
            return
        self._latest = heartbeat
        if not before or before.started != heartbeat.started:
            self._progress_store.mark_idle(spec.step_id)
        if self._note and before and before.worker != heartbeat.worker:
            await self._note(f"{spec.name} moves from {before.worker} to {heartbeat.worker}")
        if self._checks:
            self._checks.on_request(heartbeat.check_request)
        if heartbeat.delay:
            await self._note_once(f"{spec.name} on {heartbeat.worker} is {heartbeat.delay}")
        if heartbeat.log:
            write_log(self._repo, spec.step_id.run, heartbeat.log)
            self._progress_store.save(heartbeat.log.name, self._progress(heartbeat))

    async def on_queued(self, *, is_served: bool) -> None:
        """Note that no worker has the step. `is_served` says whether a suitable one is alive."""
        spec = self._spec
        self._progress_store.mark_idle(spec.step_id)
        if not is_served:
            await self._note_once(f"{spec.name} waits for a worker that offers {self._capability}")

    async def _note_once(self, event: str) -> None:
        if self._note and event not in self._noted:
            self._noted.add(event)
            await self._note(event)

    def _progress(self, heartbeat: Heartbeat) -> Progress:
        spec = self._spec
        job, lane = None, None
        if isinstance(spec, JobSpec):
            job, lane = heartbeat.job or spec.job(called=False), spec.lane
            job = job.model_copy(update={"worker": heartbeat.worker})
        return Progress(
            step_id=spec.step_id,
            name=spec.name,
            lane=lane,
            started=heartbeat.started,
            job=job,
            activity=heartbeat.delay or heartbeat.activity,
            size=heartbeat.size,
            worker=heartbeat.worker,
            heard=now(),
        )


def write_log(repo: Repository, run: RunId, chunk: LogChunk) -> None:
    """Write a chunk at its offset, so that chunks may overlap and the whole log fills any gap."""
    path = log_directory(repo, run) / chunk.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), chunk.data, chunk.offset)


class _State(NamedTuple):
    is_open: bool
    is_started: bool
    heartbeat: Heartbeat | None


@dataclass(frozen=True)
class WorkflowMonitor:
    connection: Connection
    step: str

    async def run(self, args: WorkflowInput, reader: HeartbeatReader) -> Failure | None:
        """Start the workflow or attach to it. Return Temporal's failure; the result is in git."""
        limit = self.connection.settings.worker_timeout
        await self._start(args, limit)
        # From here on a worker may be running the step, and needs no server to finish it.
        timeout = max(limit, args.seconds)
        if unserved := await first_of(self._until_ended(), self._watch(args, reader, timeout)):
            await self.stop()
            return unserved
        return await self._with_handle(_failure, timeout)

    async def stop(self) -> None:
        """Cancel the workflow, and wait until the worker has delivered or is presumed dead."""
        deadline = time.monotonic() + 2 * self.connection.settings.heartbeat_timeout

        async def terminate_if_stuck() -> None:
            while (state := await self._with_handle(_state)) and state.is_open:
                if not state.is_started or time.monotonic() > deadline:
                    await self._with_handle(lambda handle: handle.terminate())
                await asyncio.sleep(_POLL_SECONDS)

        # Without the server, a worker still stops when it sees that the request ref is gone.
        with suppress(UsageError):
            await self._with_handle(lambda handle: handle.cancel())
            await first_of(self._until_ended(), terminate_if_stuck())

    async def _watch(
        self, args: WorkflowInput, reader: HeartbeatReader, timeout: float
    ) -> Failure | None:
        """Pass on heartbeats until the workflow ends, or has had no worker for too long."""
        limit, unserved, idle_polls = self.connection.settings.worker_timeout, 0.0, 0
        while unserved <= limit:
            await asyncio.sleep(_POLL_SECONDS)
            state = await self._with_handle(_state, timeout)
            if state is None:  # a server that keeps nothing on disk has been restarted
                await self._start(args, timeout)
            elif not state.is_open:
                return None
            elif state.is_started:
                unserved, idle_polls = 0, 0
                if state.heartbeat:
                    await reader.on_heartbeat(state.heartbeat)
            elif unserved or (idle_polls := idle_polls + 1) % _POLLS_BETWEEN_QUERIES == 1:
                asked = time.monotonic()
                is_served = bool(await self._with_handle(_is_served, timeout))
                # One query may have gone to the open poll of a worker that has died.
                await reader.on_queued(is_served=is_served or not unserved)
                # Time in which the server was unreachable does not count.
                unserved = 0 if is_served else unserved + _POLL_SECONDS + time.monotonic() - asked
        detail = f"no worker has offered {args.capability} for {duration(limit)}"
        return Failure(kind="missing", detail=detail)

    async def _until_ended(self) -> None:
        """Wait for the workflow's end with a long poll, which returns at once when it comes."""
        while True:
            with suppress(UsageError):
                if await self._with_handle(_has_ended):
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def _start(self, args: WorkflowInput, timeout: float) -> None:
        await self.connection.request(
            lambda client: client.start_workflow(
                StepWorkflow.run,
                args,
                id=self.step,
                task_queue=queue_for(args.capability),
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            ),
            timeout=timeout,
        )

    async def _with_handle(
        self, action: Callable[[Handle], Awaitable[T]], timeout: float = 0
    ) -> T | None:
        """Apply `action` to the workflow. Return None if it is unknown, or closed to changes."""

        async def rpc(client: Client) -> T | None:
            try:
                return await action(client.get_workflow_handle_for(StepWorkflow.run, self.step))
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    return None
                raise

        return await self.connection.request(rpc, timeout=timeout)


async def _state(handle: Handle) -> _State:
    description = await handle.describe()
    is_open = description.status == WorkflowExecutionStatus.RUNNING
    if not description.raw_description.pending_activities:
        return _State(is_open, is_started=False, heartbeat=None)
    [activity] = description.raw_description.pending_activities
    is_started = activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    heartbeats = (
        Heartbeat.model_validate_json(payload.data)
        for payload in activity.heartbeat_details.payloads
    )
    return _State(is_open, is_started, next(heartbeats, None))


async def _is_served(handle: Handle) -> bool:
    with suppress(TimeoutError, RPCError, WorkflowQueryFailedError):
        return await asyncio.wait_for(handle.query(StepWorkflow.is_served), _QUERY_SECONDS)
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
            return Failure(
                kind="other", detail="its worker stopped responding, and so did the next"
            )
        detail = cause.message if isinstance(cause, ApplicationError) else f"Temporal: {cause}"
        return Failure(kind="other", detail=detail)
    return None
