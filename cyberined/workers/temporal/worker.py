"""A worker: it polls the queues of what it can run, and keeps track of the steps in progress."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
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
from cyberined.workers.temporal.activity import (
    HeartbeatBuilder,
    Outbox,
    StepActivity,
    WorkerConfig,
    repack_mirrors,
)
from cyberined.workers.temporal.protocol import CHECKS, WorkflowInput, checks_on, queue_for
from cyberined.workers.temporal.workflow import ACTIVITY, DECLINED, HANDED_BACK, StepWorkflow

_log = logging.getLogger(__name__)

Work = asyncio.Task[str | None]
"""Its result is what went wrong."""
_BEAT = timedelta(seconds=1)
_TIDYING_SECONDS = 60


class ActiveSteps:
    def __init__(self, places: int) -> None:
        self._places = places
        self._calls: dict[Work, WorkflowInput] = {}
        self._freed = asyncio.Event()

    def has(self, step: str) -> bool:
        return bool(self._work_on(step))

    def has_room_for(self, offer: str, step: str | None = None) -> bool:
        """Agents and checks have `places` each, as on one machine."""
        calls = self._calls.values()
        others = {one.step for one in calls if _is_check(one.offer) == _is_check(offer)} - {step}
        return len(others) < self._places

    async def until_room_for(self, offer: str) -> None:
        while not self.has_room_for(offer):
            self._freed.clear()
            await self._freed.wait()

    def begin(self, call: WorkflowInput, act: Callable[[], Awaitable[None]]) -> Work:
        """After any earlier work on the same step, so that a second try finds its outcome."""
        work = asyncio.create_task(_after(self._work_on(call.step), act, call))
        self._calls[work] = call
        work.add_done_callback(self._end)
        return work

    async def stop(self, step: str | None = None) -> None:
        """Returns once what was made so far is delivered."""
        if stopping := self._work_on(step):
            for work in stopping:
                if not work.cancelling():  # a second cancellation would cut that short
                    work.cancel()
            await asyncio.wait(stopping)

    def _work_on(self, step: str | None) -> list[Work]:
        return [work for work, call in self._calls.items() if step in (None, call.step)]

    def _end(self, work: Work) -> None:
        del self._calls[work]
        self._freed.set()


def _is_check(offer: str) -> bool:
    return offer.startswith(CHECKS)


async def _after(
    earlier: list[Work], act: Callable[[], Awaitable[None]], call: WorkflowInput
) -> str | None:
    try:
        if earlier:
            await asyncio.wait(earlier)
        await act()
    except (CyberineError, OSError) as error:
        trouble = error.in_full() if isinstance(error, CyberineError) else str(error)
        _log.error("%s: %s", call.step, trouble)
        return trouble
    except Exception as error:
        _log.exception("%s met a bug in cyberine", call.step)
        return f"a bug in cyberine: {error!r}"
    return None


class WorkerService:
    def __init__(self, site: WorkerConfig) -> None:
        self._site = site
        self._active = ActiveSteps(site.agents)

    async def serve(self, client: Client, offers: Sequence[str]) -> None:
        """Until cancelled. The steps in hand are then stopped, and left to other workers."""
        try:
            pollers = (self._poller(client, one) for one in (*offers, checks_on(self._site.name)))
            await all_of([self._tidy(), *(poller.run() for poller in pollers)])
        finally:
            await self._active.stop()

    def _poller(self, client: Client, offer: str) -> Worker:
        few = FixedSizeSlotSupplier(8)
        return Worker(
            client,
            task_queue=queue_for(offer),
            identity=self._site.name,
            workflows=[StepWorkflow],
            activities=[self._carry_out],
            tuner=WorkerTuner.create_composite(
                activity_supplier=_Gate(lambda: self._active.until_room_for(offer)),
                workflow_supplier=few,
                local_activity_supplier=few,
                nexus_supplier=few,
            ),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # A cached workflow would wait for this worker after it has died.
            max_cached_workflows=0,
            # Cancellation arrives only in the answer to a heartbeat.
            max_heartbeat_throttle_interval=_BEAT,
        )

    @activity.defn(name=ACTIVITY)
    async def _carry_out(self, call: WorkflowInput) -> None:
        if not self._active.has_room_for(call.offer, call.step):
            raise _failure("it is full", HANDED_BACK)
        step_activity = StepActivity(self._site, call)
        work, reporter = (
            self._active.begin(call, step_activity.carry_out),
            HeartbeatBuilder(step_activity),
        )
        try:
            trouble = await first_of(_shielded(work), _beat(reporter))
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if not (why and (why.cancel_requested or why.worker_shutdown)):
                # The work goes on, and the first try to deliver wins.
                raise _failure(f"{self._site.name} lost touch with Temporal") from None
            await first_of(self._active.stop(call.step), _beat(reporter))
            if why.worker_shutdown:
                raise _failure("it is stopping", HANDED_BACK) from None
            raise
        if trouble:
            raise _failure(f"on {self._site.name}, {trouble}")
        if step_activity.is_declined:
            raise _failure("it cannot start there", DECLINED)

    async def _tidy(self) -> None:
        """Deliver what an earlier life of this worker, or a remote that was away, has left."""
        while True:
            for outbox in Outbox.left(self._site):
                if not self._active.has(outbox.call.step):
                    self._active.begin(outbox.call, outbox.settle)
            await repack_mirrors()
            await asyncio.sleep(_TIDYING_SECONDS)


@dataclass(frozen=True)
class _Gate(CustomSlotSupplier):
    """Polls only while there is room.

    A poll holds no place, or an idle queue would starve the rest. So two queues may each bring a
    step for the last place, and one is then handed back.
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


async def _shielded(work: Work) -> str | None:
    return await asyncio.shield(work)


async def _beat(reporter: HeartbeatBuilder) -> None:
    while True:
        activity.heartbeat(await reporter.heartbeat())
        await asyncio.sleep(_BEAT.total_seconds())


def _failure(why: str, kind: str | None = None) -> ApplicationError:
    # For any other category the SDK logs a traceback.
    return ApplicationError(why, type=kind, category=ApplicationErrorCategory.BENIGN)
