"""The driver's side: sending steps to workers, confirming failed checks, and taking in results."""

import asyncio
from collections.abc import Awaitable, Callable

from cyberined.errors import CyberineError
from cyberined.git.commits import CYBERINE, Author, user_of
from cyberined.git.remote import RetryingRemote
from cyberined.model.engine import Failure
from cyberined.model.names import Oid
from cyberined.model.settings import Temporal
from cyberined.model.steps import (
    CheckResult,
    CheckSpec,
    JobResult,
    JobSpec,
    StepId,
    StepSpec,
    key_of,
)
from cyberined.system.tasks import all_of
from cyberined.workers.base import Note, Recorder, Timeline
from cyberined.workers.local import LocalWorker
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal.connection import Connection
from cyberined.workers.temporal.messages import (
    CHECKS,
    COMMANDS,
    WorkflowInput,
    checks_on,
    offer_for,
)
from cyberined.workers.temporal.monitor import HeartbeatReader, WorkflowMonitor, write_log
from cyberined.workers.temporal.step_refs import StepRefs
from cyberined.workspace.collect import create_kept_worktree

_TOO_LATE = "this try ended too late to be used; its edits are kept"
_STOPPED = "this try was stopped; its edits are kept"
_NOT_DELIVERED = "this try was lost; its edits stay on the worker until that can deliver them"


class CheckConfirmer:
    """A worker's failure counts at once only if the check has passed on that worker before."""

    def __init__(
        self,
        workers: Callable[[], Awaitable[list[str]]],
        check_on: Callable[[str, CheckSpec], Awaitable[CheckResult | Failure]],
        note: Note,
    ) -> None:
        self._workers, self._check_on, self._note = workers, check_on, note
        self._proven: set[str | None] = set()
        self._doubted: set[str | None] = set()

    async def confirmed(self, order: CheckSpec, first: CheckResult) -> CheckResult:
        if first.ok:
            self._proven.add(first.worker)
        if first.worker in self._proven:
            return first
        others = set(await self._workers()) - {first.worker, *self._doubted}
        for worker in sorted(others, key=lambda other: (other not in self._proven, other)):
            second = await self._check_on(worker, order)
            if isinstance(second, Failure):
                self._doubted.add(worker)
                continue
            if second.ok:
                self._proven.add(worker)
                self._doubted.add(first.worker)
                await self._note(
                    f"the check failed on {first.worker}, and passed on {worker} with the same "
                    f"tree: it is flaky, or {first.worker} lacks something that it needs"
                )
            return second
        return first


class Dispatcher:
    def __init__(
        self, here: LocalWorker, settings: Temporal, request: Oid, base: Oid, timeline: Timeline
    ) -> None:
        self._here, self._repo, self._run = here, here.repo, here.owner
        self._base, self._timeline = base, timeline
        self._server, self._progress_store = Connection(settings), RemoteProgressStore(here.repo)
        self._step_refs = StepRefs(RetryingRemote(here.repo, settings.remote), here.owner, request)
        self._in_flight: set[str] = set()
        self._author: Author | None = None
        self._first_contact = asyncio.Lock()
        self._opinions = CheckConfirmer(self.workers, self.check_on, timeline.notice)

    async def run_job(self, order: JobSpec, record: Recorder) -> JobResult:
        sent = order.model_copy(update={"keep_worktree": False})
        job = await self._outcome(sent, offer_for(order), record)
        if isinstance(job, Failure):
            if job.kind == "missing" and await self._is_deserted(order):
                raise self._cannot_go_on(order, job)
            await record(order.ticket, job := order.job(failure=job, called=False))
        assert isinstance(job, JobResult)
        if order.keep_worktree and job.called and not job.was_unavailable:
            await create_kept_worktree(self._repo, order, job)
        return job

    async def run_check(self, order: CheckSpec) -> CheckResult:
        check = await self._outcome(order, CHECKS, None)
        if isinstance(check, Failure):
            raise self._cannot_go_on(order, check)
        assert isinstance(check, CheckResult)
        return await self._opinions.confirmed(order, check)

    async def check_on(self, worker: str, order: CheckSpec) -> CheckResult | Failure:
        key = key_of(order.ticket.key, worker)
        own = order.model_copy(update={"ticket": order.ticket.model_copy(update={"key": key})})
        check = await self._outcome(own, checks_on(worker), None)
        assert not isinstance(check, JobResult)
        return check

    async def workers(self, offer: str = CHECKS) -> list[str]:
        return await self._server.offering(offer, patience=self._server.settings.worker_timeout)

    async def can_call(self, provider: str) -> bool:
        return bool(await self.workers(f"api:{provider}"))

    async def stop(self, ticket: StepId) -> None:
        await self._stop(self._step_refs.step(ticket))
        self._progress_store.mark_idle(ticket)

    async def recover(self, record: Recorder) -> None:
        # First those that are known here, which must stop even if the remote is away.
        await all_of(map(self._stop, list(self._in_flight)))
        await self._here.recover(record)
        found = await self._step_refs.look()
        if found.orders:
            await all_of(map(self._stop, found.orders))
            await all_of(self._step_refs.withdraw(*order) for order in found.orders.items())
            found = await self._step_refs.look()
        for name, commit in sorted(found.deliveries.items()):
            await self._take(self._step_refs, name, commit, record)
        for log_name, progress in self._progress_store.entries(self._run):
            if progress.job and progress.job.called:
                await _record_aside(record, progress.ticket, progress.job, _NOT_DELIVERED)
            self._progress_store.remove(log_name)

    async def _outcome(
        self, order: StepSpec, offer: str, record: Recorder | None
    ) -> JobResult | CheckResult | Failure:
        """The remote has the last word: a worker may deliver although Temporal has given it up."""
        step_refs, step, failure = (
            self._step_refs.with_long_retry,
            self._step_refs.step(order.ticket),
            None,
        )
        found = await step_refs.look(step)
        if not found.deliveries:
            call = self._call(order, offer, found.orders.get(step) or await self._send(order))
            self._in_flight.add(step)
            relay = HeartbeatReader(self._repo, order, offer, self._timeline.note)
            failure = await WorkflowMonitor(self._server, step).run(call, relay)
            self._in_flight.discard(step)
            if not (found := await step_refs.look(step)).deliveries:
                await step_refs.withdraw(step, call.parcel)
                found = await step_refs.look(step)
        try:
            if found.deliveries:
                return await self._take(step_refs, step, found.deliveries[step], record)
            return failure or Failure(kind="other", detail="its worker delivered nothing")
        finally:
            self._progress_store.mark_idle(order.ticket)

    def _call(self, order: StepSpec, offer: str, parcel: Oid) -> WorkflowInput:
        return WorkflowInput(
            step=self._step_refs.step(order.ticket),
            parcel=parcel,
            project=self._repo.name,
            offer=offer,
            seconds=order.timeout + (order.setup.timeout if order.setup else 0),
            heartbeat_timeout=self._server.settings.heartbeat_timeout,
        )

    async def _send(self, order: StepSpec) -> Oid:
        async with self._first_contact:
            if self._author is None:
                await self._step_refs.lodge_history(self._base)  # no waiting: it may be forbidden
                self._author = await user_of(self._repo.git) or CYBERINE
        return await self._step_refs.with_long_retry.send(order, self._author)

    async def _stop(self, step: str) -> None:
        await WorkflowMonitor(self._server, step).stop()
        self._in_flight.discard(step)

    async def _take(
        self, step_refs: StepRefs, name: str, commit: Oid, record: Recorder | None
    ) -> JobResult | CheckResult:
        """Each part can be done twice, and the ref goes last."""
        delivery = await step_refs.receive(name, commit)
        ticket, outcome = delivery.ticket, delivery.outcome
        if delivery.log:
            write_log(self._repo, self._run, delivery.log)
        if isinstance(outcome, JobResult) and record and name == step_refs.step(ticket):
            await record(ticket, outcome)
        elif isinstance(outcome, JobResult) and record:
            why = _STOPPED if outcome.was_interrupted else _TOO_LATE
            await _record_aside(record, ticket, outcome, why)
        if delivery.log:
            self._progress_store.remove(delivery.log.name)
        await self._step_refs.clear(name, commit)
        return outcome

    async def _is_deserted(self, order: JobSpec) -> bool:
        """With no worker at all, each further step would only wait as long again."""
        return offer_for(order) == COMMANDS or not await self.workers()

    def _cannot_go_on(self, order: StepSpec, failure: Failure) -> CyberineError:
        remedy = "Start `cyberine worker`" if failure.kind == "missing" else "Fix that"
        return CyberineError(
            f"{order.name} could not be run: {failure.detail}",
            hint=f"{remedy}, then run `cyberine resume {self._run}`.",
        )


async def _record_aside(record: Recorder, ticket: StepId, job: JobResult, why: str) -> None:
    """For work that is kept and whose cost counts, but that answers no step."""
    unused = job.model_copy(update={"failure": Failure(kind="interrupted", detail=why)})
    await record(ticket.model_copy(update={"key": f"{ticket.key}-unused"}), unused)
