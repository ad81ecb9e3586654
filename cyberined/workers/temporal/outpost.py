"""A worker: it polls the queues of what it can offer, and runs the steps that come."""

import asyncio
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

from cyberined.system.tasks import all_of, first_of
from cyberined.workers.temporal.docket import Docket, Site
from cyberined.workers.temporal.errand import Errand
from cyberined.workers.temporal.messages import Call, checks_on, queue_for
from cyberined.workers.temporal.mirror import repack_mirrors
from cyberined.workers.temporal.reporter import Reporter
from cyberined.workers.temporal.roster import Roster, Work
from cyberined.workers.temporal.workflow import ACTIVITY, DECLINED, HANDED_BACK, StepWorkflow

_BEAT = timedelta(seconds=1)
_TIDYING_SECONDS = 60


class Outpost:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._roster = Roster(site.agents)

    async def serve(self, client: Client, offers: Sequence[str]) -> None:
        """Until cancelled. The steps in hand are then stopped, and left to other workers."""
        try:
            pollers = (self._poller(client, one) for one in (*offers, checks_on(self._site.name)))
            await all_of([self._tidy(), *(poller.run() for poller in pollers)])
        finally:
            await self._roster.stop()

    def _poller(self, client: Client, offer: str) -> Worker:
        few = FixedSizeSlotSupplier(8)
        return Worker(
            client,
            task_queue=queue_for(offer),
            identity=self._site.name,
            workflows=[StepWorkflow],
            activities=[self._carry_out],
            tuner=WorkerTuner.create_composite(
                activity_supplier=_Gate(lambda: self._roster.until_room_for(offer)),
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
    async def _carry_out(self, call: Call) -> None:
        if not self._roster.has_room_for(call.offer, call.step):
            raise _failure("it is full", HANDED_BACK)
        errand = Errand(self._site, call)
        work, reporter = self._roster.begin(call, errand.carry_out), Reporter(errand)
        try:
            trouble = await first_of(_shielded(work), _beat(reporter))
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if not (why and (why.cancel_requested or why.worker_shutdown)):
                # The work goes on, and the first try to deliver wins.
                raise _failure(f"{self._site.name} lost touch with Temporal") from None
            await first_of(self._roster.stop(call.step), _beat(reporter))
            if why.worker_shutdown:
                raise _failure("it is stopping", HANDED_BACK) from None
            raise
        if trouble:
            raise _failure(f"on {self._site.name}, {trouble}")
        if errand.is_declined:
            raise _failure("it cannot start there", DECLINED)

    async def _tidy(self) -> None:
        """Deliver what an earlier life of this worker, or a remote that was away, has left."""
        while True:
            for docket in Docket.left(self._site):
                if not self._roster.has(docket.call.step):
                    self._roster.begin(docket.call, docket.settle)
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


async def _beat(reporter: Reporter) -> None:
    while True:
        activity.heartbeat(await reporter.news())
        await asyncio.sleep(_BEAT.total_seconds())


def _failure(why: str, kind: str | None = None) -> ApplicationError:
    # For any other category the SDK logs a traceback.
    return ApplicationError(why, type=kind, category=ApplicationErrorCategory.BENIGN)
