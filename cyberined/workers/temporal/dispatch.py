"""The driver's side: sending a run's steps to workers, and taking in what they made."""

import asyncio

from cyberined.errors import CyberineError
from cyberined.git.ferry import Ferry
from cyberined.git.identity import CYBERINE, Author, user_of
from cyberined.model.engine import Failure
from cyberined.model.ids import Oid
from cyberined.model.orders import CheckOrder, JobOrder, Order, Ticket, key_of
from cyberined.model.outcomes import Check, Job
from cyberined.model.trust import Temporal
from cyberined.system.tasks import all_of
from cyberined.workers.base import Recorder, Timeline
from cyberined.workers.kept import keep_here
from cyberined.workers.local import LocalWorker
from cyberined.workers.progress import Board
from cyberined.workers.temporal.flight import Flight
from cyberined.workers.temporal.messages import CHECKS, COMMANDS, Call, checks_on, offer_for
from cyberined.workers.temporal.opinions import Opinions
from cyberined.workers.temporal.postbox import Postbox
from cyberined.workers.temporal.relay import Relay, write_log
from cyberined.workers.temporal.server import Server

_TOO_LATE = "this try ended too late to be used; its edits are kept"
_STOPPED = "this try was stopped; its edits are kept"
_NOT_DELIVERED = "this try was lost; its edits stay on the worker until that can deliver them"


class Dispatcher:
    def __init__(
        self, here: LocalWorker, settings: Temporal, request: Oid, base: Oid, timeline: Timeline
    ) -> None:
        self._here, self._repo, self._run = here, here.repo, here.owner
        self._base, self._timeline = base, timeline
        self._server, self._board = Server(settings), Board(here.repo)
        self._postbox = Postbox(Ferry(here.repo, settings.remote), here.owner, request)
        self._in_flight: set[str] = set()
        self._author: Author | None = None
        self._first_contact = asyncio.Lock()
        self._opinions = Opinions(self.workers, self.check_on, timeline.notice)

    async def run_job(self, order: JobOrder, record: Recorder) -> Job:
        sent = order.model_copy(update={"keep_worktree": False})
        job = await self._outcome(sent, offer_for(order), record)
        if isinstance(job, Failure):
            if job.kind == "missing" and await self._is_deserted(order):
                raise self._cannot_go_on(order, job)
            await record(order.ticket, job := order.job(failure=job, called=False))
        assert isinstance(job, Job)
        if order.keep_worktree and job.called and not job.was_unavailable:
            await keep_here(self._repo, order, job)
        return job

    async def run_check(self, order: CheckOrder) -> Check:
        check = await self._outcome(order, CHECKS, None)
        if isinstance(check, Failure):
            raise self._cannot_go_on(order, check)
        assert isinstance(check, Check)
        return await self._opinions.confirmed(order, check)

    async def check_on(self, worker: str, order: CheckOrder) -> Check | Failure:
        key = key_of(order.ticket.key, worker)
        own = order.model_copy(update={"ticket": order.ticket.model_copy(update={"key": key})})
        check = await self._outcome(own, checks_on(worker), None)
        assert not isinstance(check, Job)
        return check

    async def workers(self, offer: str = CHECKS) -> list[str]:
        return await self._server.offering(offer, patience=self._server.settings.worker_timeout)

    async def can_call(self, provider: str) -> bool:
        return bool(await self.workers(f"api:{provider}"))

    async def stop(self, ticket: Ticket) -> None:
        await self._stop(self._postbox.step(ticket))
        self._board.mark_idle(ticket)

    async def recover(self, record: Recorder) -> None:
        # First those that are known here, which must stop even if the remote is away.
        await all_of(map(self._stop, list(self._in_flight)))
        await self._here.recover(record)
        found = await self._postbox.look()
        if found.orders:
            await all_of(map(self._stop, found.orders))
            await all_of(self._postbox.withdraw(*order) for order in found.orders.items())
            found = await self._postbox.look()
        for name, commit in sorted(found.deliveries.items()):
            await self._take(self._postbox, name, commit, record)
        for log_name, progress in self._board.posts(self._run):
            if progress.job and progress.job.called:
                await _record_aside(record, progress.ticket, progress.job, _NOT_DELIVERED)
            self._board.remove(log_name)

    async def _outcome(
        self, order: Order, offer: str, record: Recorder | None
    ) -> Job | Check | Failure:
        """The remote has the last word: a worker may deliver although Temporal has given it up."""
        postbox, step, failure = self._postbox.patient, self._postbox.step(order.ticket), None
        found = await postbox.look(step)
        if not found.deliveries:
            call = self._call(order, offer, found.orders.get(step) or await self._send(order))
            self._in_flight.add(step)
            relay = Relay(self._repo, order, offer, self._timeline.note)
            failure = await Flight(self._server, step).see_through(call, relay)
            self._in_flight.discard(step)
            if not (found := await postbox.look(step)).deliveries:
                await postbox.withdraw(step, call.parcel)
                found = await postbox.look(step)
        try:
            if found.deliveries:
                return await self._take(postbox, step, found.deliveries[step], record)
            return failure or Failure(kind="other", detail="its worker delivered nothing")
        finally:
            self._board.mark_idle(order.ticket)

    def _call(self, order: Order, offer: str, parcel: Oid) -> Call:
        return Call(
            step=self._postbox.step(order.ticket),
            parcel=parcel,
            project=self._repo.name,
            offer=offer,
            seconds=order.timeout + (order.setup.timeout if order.setup else 0),
            heartbeat_timeout=self._server.settings.heartbeat_timeout,
        )

    async def _send(self, order: Order) -> Oid:
        async with self._first_contact:
            if self._author is None:
                await self._postbox.lodge_history(self._base)  # no waiting: it may be forbidden
                self._author = await user_of(self._repo.git) or CYBERINE
        return await self._postbox.patient.send(order, self._author)

    async def _stop(self, step: str) -> None:
        await Flight(self._server, step).stop()
        self._in_flight.discard(step)

    async def _take(
        self, postbox: Postbox, name: str, commit: Oid, record: Recorder | None
    ) -> Job | Check:
        """Each part can be done twice, and the ref goes last."""
        delivery = await postbox.receive(name, commit)
        ticket, outcome = delivery.ticket, delivery.outcome
        if delivery.log:
            write_log(self._repo, self._run, delivery.log)
        if isinstance(outcome, Job) and record and name == postbox.step(ticket):
            await record(ticket, outcome)
        elif isinstance(outcome, Job) and record:
            why = _STOPPED if outcome.was_interrupted else _TOO_LATE
            await _record_aside(record, ticket, outcome, why)
        if delivery.log:
            self._board.remove(delivery.log.name)
        await self._postbox.clear(name, commit)
        return outcome

    async def _is_deserted(self, order: JobOrder) -> bool:
        """With no worker at all, each further step would only wait as long again."""
        return offer_for(order) == COMMANDS or not await self.workers()

    def _cannot_go_on(self, order: Order, failure: Failure) -> CyberineError:
        remedy = "Start `cyberine worker`" if failure.kind == "missing" else "Mend that"
        return CyberineError(
            f"{order.name} could not be run: {failure.detail}",
            hint=f"{remedy}, then run `cyberine resume {self._run}`.",
        )


async def _record_aside(record: Recorder, ticket: Ticket, job: Job, why: str) -> None:
    """For work that is kept and whose cost counts, but that answers no step."""
    unused = job.model_copy(update={"failure": Failure(kind="interrupted", detail=why)})
    await record(ticket.model_copy(update={"key": f"{ticket.key}-unused"}), unused)
