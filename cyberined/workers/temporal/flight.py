"""One step as Temporal has it, seen from the driver."""

import asyncio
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
from cyberined.model.engine import Failure
from cyberined.system.tasks import first_of
from cyberined.text import duration
from cyberined.workers.temporal.messages import Call, News, queue_for
from cyberined.workers.temporal.relay import Relay
from cyberined.workers.temporal.server import Server
from cyberined.workers.temporal.workflow import StepWorkflow

T = TypeVar("T")
Handle = WorkflowHandle[StepWorkflow, None]

_BEAT_SECONDS = 1
_ANSWER_SECONDS = 4
_BEATS_BETWEEN_QUESTIONS = 10


class _State(NamedTuple):
    is_open: bool
    is_taken: bool
    news: News | None


@dataclass(frozen=True)
class Flight:
    server: Server
    step: str

    async def see_through(self, call: Call, relay: Relay) -> Failure | None:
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

    async def _watch(self, call: Call, relay: Relay, patience: float) -> Failure | None:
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
                if state.news:
                    await relay.heard(state.news)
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

    async def _start(self, call: Call, patience: float) -> None:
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
        return _State(is_open, is_taken=False, news=None)
    [activity] = description.raw_description.pending_activities
    is_taken = activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
    beats = (News.model_validate_json(one.data) for one in activity.heartbeat_details.payloads)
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
