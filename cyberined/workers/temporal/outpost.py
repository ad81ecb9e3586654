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
from cyberined.workers.temporal.errand import Errand, Site, dockets
from cyberined.workers.temporal.messages import Call, queue_for
from cyberined.workers.temporal.mirror import Mirror, repack_mirrors
from cyberined.workers.temporal.reporter import Reporter
from cyberined.workers.temporal.roster import Roster, Work
from cyberined.workers.temporal.workflow import ACTIVITY, HANDED_BACK, StepWorkflow

_BEAT = timedelta(seconds=1)
_TIDYING_SECONDS = 600


class Outpost:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._roster = Roster(site.agents)

    async def serve(self, client: Client, offers: Sequence[str]) -> None:
        """Until cancelled. The steps in hand are then stopped, and left to other workers."""
        try:
            await all_of([self._tidy(), *(self._poller(client, offer).run() for offer in offers)])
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
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            # A cached workflow would wait for this worker after it has died.
            max_cached_workflows=0,
            # Cancellation arrives only in the answer to a heartbeat.
            max_heartbeat_throttle_interval=_BEAT,
        )

    @activity.defn(name=ACTIVITY)
    async def _carry_out(self, call: Call) -> None:
        if not self._roster.has_room_for(call.offer, call.step):
            raise _failure("it is full", hands_back=True)
        errand = Errand(self._site, Mirror(self._site.temporal.remote, call))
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
                raise _failure("it is stopping", hands_back=True) from None
            raise
        if trouble:
            raise _failure(f"on {self._site.name}, {trouble}")

    async def _tidy(self) -> None:
        """Deliver what an earlier life of this worker, or a remote that was away, has left."""
        while True:
            for errand in [Errand.left_in(docket, self._site) for docket in dockets()]:
                if not self._roster.has(errand.call.step):
                    self._roster.begin(errand.call, errand.settle)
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


def _failure(why: str, *, hands_back: bool = False) -> ApplicationError:
    return ApplicationError(
        why,
        type=HANDED_BACK if hands_back else None,
        non_retryable=hands_back,
        category=ApplicationErrorCategory.BENIGN,  # or the SDK logs a traceback
    )
