"""The worker service: polling a queue for each capability, and tracking the steps in progress."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    PollerBehaviorSimpleMaximum,
    SlotPermit,
    Worker,
    WorkerTuner,
)

from cyberined.errors import CyberineError
from cyberined.system.tasks import all_of, first_of
from cyberined.workers.pauses import machine_pause
from cyberined.workers.temporal.activity import (
    HeartbeatBuilder,
    Outbox,
    StepActivity,
    WorkerConfig,
    repack_mirrors,
)
from cyberined.workers.temporal.protocol import CHECKS, WorkflowInput, checks_on, queue_for
from cyberined.workers.temporal.workflow import ACTIVITY, DECLINED, REQUEUED, StepWorkflow

_log = logging.getLogger(__name__)

StepTask = asyncio.Task[str | None]
"""A step in progress. Its result is an error message, or None."""
_HEARTBEAT_INTERVAL = timedelta(seconds=1)
_CLEANUP_SECONDS = 60
_PAUSE_POLL_SECONDS = 2


class ActiveSteps:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._inputs: dict[StepTask, WorkflowInput] = {}
        self._freed = asyncio.Event()

    def has(self, step: str) -> bool:
        return bool(self._tasks_for(step))

    def has_room_for(self, capability: str, step: str | None = None) -> bool:
        """Return whether one more step fits. Jobs and checks each have the whole capacity."""
        is_check, inputs = _is_check(capability), self._inputs.values()
        alike = {args.step for args in inputs if _is_check(args.capability) == is_check}
        return len(alike - {step}) < self._capacity and not machine_pause()

    async def until_room_for(self, capability: str) -> None:
        while not self.has_room_for(capability):
            self._freed.clear()
            with suppress(TimeoutError):  # nothing tells when a full disk has space again
                await asyncio.wait_for(self._freed.wait(), _PAUSE_POLL_SECONDS)

    def start(self, args: WorkflowInput, action: Callable[[], Awaitable[None]]) -> StepTask:
        """Run `action` after earlier attempts at the step, so that it finds their result."""
        task = asyncio.create_task(_run_after(self._tasks_for(args.step), action, args))
        self._inputs[task] = args
        task.add_done_callback(self._on_done)
        return task

    async def stop(self, step: str | None = None) -> None:
        """Cancel one step or all, and wait until their work so far is delivered."""
        if stopping := self._tasks_for(step):
            for task in stopping:
                if not task.cancelling():  # a second cancellation would interrupt the delivery
                    task.cancel()
            await asyncio.wait(stopping)

    def _tasks_for(self, step: str | None) -> list[StepTask]:
        return [task for task, args in self._inputs.items() if step in (None, args.step)]

    def _on_done(self, task: StepTask) -> None:
        del self._inputs[task]
        self._freed.set()


def _is_check(capability: str) -> bool:
    return capability.startswith(CHECKS)


async def _run_after(
    earlier: list[StepTask], action: Callable[[], Awaitable[None]], args: WorkflowInput
) -> str | None:
    try:
        if earlier:
            await asyncio.wait(earlier)
        await action()
    except (CyberineError, OSError) as error:
        error_message = error.in_full() if isinstance(error, CyberineError) else str(error)
        _log.error("%s: %s", args.step, error_message)
        return error_message
    except Exception as error:
        _log.exception("%s met a bug in cyberine", args.step)
        return f"a bug in cyberine: {error!r}"
    return None


class WorkerService:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._active = ActiveSteps(config.agents)

    async def serve(self, client: Client, capabilities: Sequence[str]) -> None:
        """Run steps until cancelled. Then stop the unfinished ones, for other workers to take."""
        try:
            served = (*capabilities, checks_on(self._config.name))
            pollers = (self._poller(client, capability) for capability in served)
            await all_of([self._clean_up(), *(poller.run() for poller in pollers)])
        finally:
            await self._active.stop()

    def _poller(self, client: Client, capability: str) -> Worker:
        fixed_slots = FixedSizeSlotSupplier(8)
        return Worker(
            client,
            task_queue=queue_for(capability),
            identity=self._config.name,
            workflows=[StepWorkflow],
            activities=[self._run_activity],
            tuner=WorkerTuner.create_composite(
                activity_supplier=_SlotSupplier(lambda: self._active.until_room_for(capability)),
                workflow_supplier=fixed_slots,
                local_activity_supplier=fixed_slots,
                nexus_supplier=fixed_slots,
            ),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # A cached workflow would wait for this worker after it has died.
            max_cached_workflows=0,
            # Cancellation arrives only in the answer to a heartbeat.
            max_heartbeat_throttle_interval=_HEARTBEAT_INTERVAL,
        )

    @activity.defn(name=ACTIVITY)
    async def _run_activity(self, args: WorkflowInput) -> None:
        if not self._active.has_room_for(args.capability, args.step):
            raise _activity_error("it is full", REQUEUED)
        step_activity = StepActivity(self._config, args)
        task = self._active.start(args, step_activity.run)
        heartbeats = HeartbeatBuilder(step_activity)
        try:
            error_message = await first_of(_shielded(task), _send_heartbeats(heartbeats))
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if not (details and (details.cancel_requested or details.worker_shutdown)):
                # The step keeps running, and the first attempt to deliver wins.
                raise _activity_error(f"{self._config.name} lost contact with Temporal") from None
            await first_of(self._active.stop(args.step), _send_heartbeats(heartbeats))
            if details.worker_shutdown:
                raise _activity_error("it is stopping", REQUEUED) from None
            raise
        if error_message:
            raise _activity_error(f"on {self._config.name}, {error_message}")
        if step_activity.is_declined:
            raise _activity_error("it cannot start there", DECLINED)

    async def _clean_up(self) -> None:
        """Deliver the results that a restart or an unreachable remote has left behind."""
        while True:
            for outbox in Outbox.pending(self._config):
                if not self._active.has(outbox.args.step):
                    self._active.start(outbox.args, outbox.flush)
            try:
                await repack_mirrors()
            except (CyberineError, OSError) as error:  # no reason to stop the steps in progress
                _log.warning("the mirrors were not cleaned up: %s", error)
            await asyncio.sleep(_CLEANUP_SECONDS)


@dataclass(frozen=True)
class _SlotSupplier(CustomSlotSupplier):
    """Lets a queue be polled only while the worker has room.

    A poll reserves no slot, or an idle queue would starve the rest. So two queues may each bring a
    step for the last slot, and one is then requeued.
    """

    until_room: Callable[[], Awaitable[None]]

    async def reserve_slot(self, ctx: object) -> SlotPermit:
        await self.until_room()
        return SlotPermit()

    def try_reserve_slot(self, ctx: object) -> None:
        return None

    def mark_slot_used(self, ctx: object) -> None:
        pass

    def release_slot(self, ctx: object) -> None:
        pass


async def _shielded(task: StepTask) -> str | None:
    return await asyncio.shield(task)


async def _send_heartbeats(heartbeats: HeartbeatBuilder) -> None:
    while True:
        activity.heartbeat(await heartbeats.heartbeat())
        await asyncio.sleep(_HEARTBEAT_INTERVAL.total_seconds())


def _activity_error(reason: str, kind: str | None = None) -> ApplicationError:
    # For any other category the SDK logs a traceback.
    return ApplicationError(reason, type=kind, category=ApplicationErrorCategory.BENIGN)
