"""The worker's side of one step: fetch the order, carry it out, deliver the outcome.

A docket on disk says how far that has come, so that a worker which died can still deliver.
"""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.ferry import Ferry, Move
from cyberined.model.base import Value
from cyberined.model.names import DELIVERIES, ORDERS, RESULTS
from cyberined.model.orders import JobOrder, Ticket
from cyberined.model.outcomes import Check, Job
from cyberined.model.trust import Temporal, Trust
from cyberined.system.folders import remove_tree, write_atomically
from cyberined.system.tasks import first_of
from cyberined.workers.local import LocalWorker
from cyberined.workers.logs import log_folder
from cyberined.workers.pool import Pool
from cyberined.workers.temporal.messages import Call, LogPiece
from cyberined.workers.temporal.mirror import Mirror, worker_folder
from cyberined.workers.temporal.parcels import Delivery, Done, Parcel, pack, unpack

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """What a worker brings to every step."""

    name: str
    temporal: Temporal
    trust: Trust
    agents: int


class Docket(Value):
    call: Call
    remote: str
    outcome: Done | None = None


def dockets() -> list[Path]:
    return sorted(worker_folder().glob("dockets/*.json"))


@dataclass(frozen=True)
class Errand:
    site: Site
    mirror: Mirror

    @classmethod
    def left_in(cls, docket: Path, site: Site) -> "Errand":
        left = Docket.model_validate_json(docket.read_bytes())
        return cls(site, Mirror(left.remote, left.call))

    @property
    def call(self) -> Call:
        return self.mirror.call

    async def carry_out(self) -> None:
        if self._docket.exists():
            await self.left_in(self._docket, self.site).settle()
        await self.mirror.create()
        if not await self._is_due():
            return
        await self.mirror.fetch_order()
        self._write_docket(None)
        try:
            await first_of(self._work(), self._until_unwanted())
            await self.settle(patiently=True)
        except asyncio.CancelledError:
            await self.settle()
            raise

    async def settle(self, *, patiently: bool = False) -> None:
        """Deliver whatever there is, finished or not, and leave nothing of the step behind."""
        if not self._docket.exists():
            return
        repo, step = self.mirror.repo, self.call.step
        parcel, worker = await self._open()
        await worker.recover(self._record)
        await Pool(repo).clear_up()
        results = await repo.refs(f"{RESULTS}{step}/")
        if outcome := Docket.model_validate_json(self._docket.read_bytes()).outcome:
            logs = log_folder(repo, step).glob("*.log")
            delivery = Delivery(
                ticket=parcel.order.ticket,
                outcome=outcome,
                results={ref.rpartition("/")[2]: commit for ref, commit in results.items()},
                log=next((LogPiece(name=log.name, data=log.read_bytes()) for log in logs), None),
            )
            await self._deliver(
                delivery, self.mirror.ferry.patient if patiently else self.mirror.ferry
            )
        self._docket.unlink()
        remove_tree(log_folder(repo, step))
        if results:
            await repo.delete_refs(results)

    @property
    def _docket(self) -> Path:
        return worker_folder() / "dockets" / f"{self.call.step}.json"

    def _write_docket(self, outcome: Job | Check | None) -> None:
        signed = outcome and outcome.model_copy(update={"worker": self.site.name})
        docket = Docket(call=self.call, remote=self.mirror.remote, outcome=signed)
        write_atomically(self._docket, docket.model_dump_json())

    async def _record(self, _: Ticket, job: Job) -> None:
        self._write_docket(job)

    async def _open(self) -> tuple[Parcel, LocalWorker]:
        parcel = await unpack(self.mirror.repo.store, Parcel, self.call.parcel)
        repo = replace(self.mirror.repo, author=parcel.author)
        return parcel, LocalWorker(repo, self.site.trust, self.site.agents, self.call.step)

    async def _is_due(self) -> bool:
        """False if an earlier try has delivered. Only the commit that Temporal names is run."""
        sent, delivered = ORDERS + self.call.step, DELIVERIES + self.call.step
        refs = await self.mirror.ferry.patient.refs(sent, delivered)
        if refs.get(sent) != self.call.parcel and delivered not in refs:
            raise CyberineError(
                "the order is not in this worker's `temporal.remote`",
                hint="Drivers and workers must name the same repository.",
            )
        return delivered not in refs

    async def _work(self) -> None:
        parcel, worker = await self._open()
        order = parcel.order
        _log.info("%s: %s starts", order.ticket.run, order.name)
        if isinstance(order, JobOrder):
            await worker.run_job(order, self._record)
        else:
            self._write_docket(await worker.run_check(order))

    async def _until_unwanted(self) -> None:
        """Temporal's word that another try has delivered, or the run has ended, may never come."""
        sent = ORDERS + self.call.step
        while True:
            await asyncio.sleep(self.call.heartbeat_timeout)
            with suppress(GitError):
                if (await self.mirror.ferry.refs(sent)).get(sent) != self.call.parcel:
                    return

    async def _deliver(self, delivery: Delivery, ferry: Ferry) -> None:
        """The order's ref is exchanged for the outcome's, which only one try can do."""
        outcome, step = delivery.outcome, self.call.step
        for result in delivery.commits():
            await ferry.carry_large_files("push", result)
        commit = await pack(self.mirror.repo.store, delivery, f"Outcome of {outcome.name}")
        exchange = {
            ORDERS + step: Move(self.call.parcel, None),
            DELIVERIES + step: Move(None, commit),
        }
        is_whole = not (isinstance(outcome, Job) and outcome.was_interrupted)
        if is_whole and await ferry.swap(exchange):
            _log.info("%s: %s", delivery.ticket.run, outcome.summary())
        elif isinstance(outcome, Job):
            aside = f"{DELIVERIES}{step}-unused-{commit[:12]}"
            await ferry.put(aside, commit)
            _log.info("%s: what %s made is kept as %s", delivery.ticket.run, outcome.name, aside)
