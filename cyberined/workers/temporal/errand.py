"""The worker's side of one step: fetch the order, carry it out, deliver the outcome."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.model.names import DELIVERIES, ORDERS
from cyberined.model.orders import JobOrder
from cyberined.model.outcomes import Job
from cyberined.system.tasks import first_of
from cyberined.workers.temporal.docket import Docket, Site
from cyberined.workers.temporal.messages import Call
from cyberined.workers.temporal.mirror import Mirror

_log = logging.getLogger(__name__)


class Errand:
    def __init__(self, site: Site, call: Call) -> None:
        self.site, self.call = site, call
        self.mirror = Mirror(site.temporal.remote, call)
        self.delay = ""
        """Why the remote keeps it waiting."""
        self.is_declined = False
        self._ferry = replace(self.mirror.ferry.patient, on_wait=self._waits)
        self._docket = Docket(site, self.mirror)

    async def carry_out(self) -> None:
        for earlier in Docket.left(self.site, self.call.step):
            await earlier.settle()
        await self.mirror.create()
        if not await self._is_due():
            return
        await self.mirror.fetch_order(self._ferry)
        self.delay = ""
        self._docket.write(None)
        try:
            await first_of(self._work(), self._until_unwanted())
            # Nothing was spent, and the cause may be this machine's own, such as a dead login.
            outcome = self._docket.outcome
            if self.call.may_decline and isinstance(outcome, Job) and not outcome.called:
                _log.warning("declined: %s", outcome.summary())
                self.is_declined = True
                self._docket.write(None)
            await self._docket.settle(self._ferry)
        except asyncio.CancelledError:
            await self._docket.settle()
            raise

    async def _is_due(self) -> bool:
        """False if an earlier try has delivered. Only the commit that Temporal names is run."""
        sent, delivered = ORDERS + self.call.step, DELIVERIES + self.call.step
        refs = await self._ferry.refs(sent, delivered)
        if refs.get(sent) != self.call.parcel and delivered not in refs:
            raise CyberineError(
                "the order is not in this worker's `temporal.remote`",
                hint="Unless its run has ended, the driver's setting names another repository.",
            )
        return delivered not in refs

    async def _work(self) -> None:
        order, worker = await self._docket.order_and_worker()
        _log.info("%s: %s starts", order.ticket.run, order.name)
        if isinstance(order, JobOrder):
            await worker.run_job(order, self._docket.record_job)
        else:
            self._docket.write(await worker.run_check(order))

    async def _until_unwanted(self) -> None:
        """Temporal's word that another try has delivered, or the run has ended, may never come."""
        sent = ORDERS + self.call.step
        while True:
            await asyncio.sleep(self.call.heartbeat_timeout)
            with suppress(GitError):
                if (await self.mirror.ferry.refs(sent)).get(sent) != self.call.parcel:
                    return

    def _waits(self, why: str) -> None:
        _log.warning("%s", why)
        self.delay = why
