"""What a worker keeps on disk of a step until it is delivered, so that its death loses nothing."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Self

from cyberined.git.ferry import Ferry, Move
from cyberined.model.base import Value
from cyberined.model.names import DELIVERIES, ORDERS, RESULTS
from cyberined.model.orders import Order, Ticket
from cyberined.model.outcomes import Check, Job
from cyberined.model.trust import Temporal, Trust
from cyberined.system.folders import remove_tree, write_atomically
from cyberined.workers.local import LocalWorker
from cyberined.workers.logs import log_folder
from cyberined.workers.pool import Pool
from cyberined.workers.temporal.messages import Call, LogPiece
from cyberined.workers.temporal.mirror import Mirror, worker_folder
from cyberined.workers.temporal.parcels import Delivery, Done, Parcel, pack, unpack

_log = logging.getLogger(__name__)


class Site(Value):
    """What a worker brings to every step."""

    name: str
    temporal: Temporal
    trust: Trust
    agents: int


class _Entry(Value):
    call: Call
    remote: str
    outcome: Done | None


class Docket:
    def __init__(self, site: Site, mirror: Mirror) -> None:
        self._site, self._mirror = site, mirror
        self.call = mirror.call
        self._path = worker_folder() / "dockets" / f"{self.call.step}.json"

    @classmethod
    def left(cls, site: Site, step: str = "*") -> list[Self]:
        entries = map(_read, sorted(worker_folder().glob(f"dockets/{step}.json")))
        return [cls(site, Mirror(entry.remote, entry.call)) for entry in entries]

    @property
    def outcome(self) -> Job | Check | None:
        return _read(self._path).outcome

    def write(self, outcome: Job | Check | None) -> None:
        signed = outcome and outcome.model_copy(update={"worker": self._site.name})
        entry = _Entry(call=self.call, remote=self._mirror.remote, outcome=signed)
        write_atomically(self._path, entry.model_dump_json())

    async def record_job(self, _: Ticket, job: Job) -> None:
        self.write(job)

    async def order_and_worker(self) -> tuple[Order, LocalWorker]:
        parcel = await unpack(self._mirror.repo.store, Parcel, self.call.parcel)
        repo, site = replace(self._mirror.repo, author=parcel.author), self._site
        return parcel.order, LocalWorker(repo, site.trust, site.agents, self.call.step)

    async def settle(self, ferry: Ferry | None = None) -> None:
        """Deliver whatever there is, finished or not, and leave nothing of the step behind."""
        if not self._path.exists():
            return
        repo, step = self._mirror.repo, self.call.step
        order, worker = await self.order_and_worker()
        await worker.recover(self.record_job)
        await Pool(repo).clear_up()
        results = await repo.refs(f"{RESULTS}{step}/")
        if outcome := self.outcome:
            logs = log_folder(repo, step).glob("*.log")
            delivery = Delivery(
                ticket=order.ticket,
                outcome=outcome,
                results={ref.rpartition("/")[2]: commit for ref, commit in results.items()},
                log=next((LogPiece(name=log.name, data=log.read_bytes()) for log in logs), None),
            )
            await self._deliver(delivery, ferry or self._mirror.ferry)
        self._path.unlink()
        remove_tree(log_folder(repo, step))
        if results:
            await repo.delete_refs(results)

    async def _deliver(self, delivery: Delivery, ferry: Ferry) -> None:
        """The order's ref is exchanged for the outcome's, which only one try can do."""
        outcome, step = delivery.outcome, self.call.step
        for result in delivery.commits():
            await ferry.carry_large_files("push", result)
        commit = await pack(self._mirror.repo.store, delivery, f"Outcome of {outcome.name}")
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


def _read(path: Path) -> _Entry:
    return _Entry.model_validate_json(path.read_bytes())
