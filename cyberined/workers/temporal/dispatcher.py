"""The driver's side: sending steps to workers, confirming failed checks, and receiving results."""

import asyncio
from collections.abc import Awaitable, Callable

from cyberined.errors import CyberineError
from cyberined.git.commits import CYBERINE, Author, user_of
from cyberined.git.remote import RetryingRemote
from cyberined.model.base import evolve
from cyberined.model.check_reply import Checker
from cyberined.model.engine import TEMPORARY, Failure
from cyberined.model.names import Oid
from cyberined.model.settings import Temporal
from cyberined.model.steps import (
    UNUSED_SUFFIX,
    CheckResult,
    CheckSpec,
    JobResult,
    JobSpec,
    StepId,
    StepSpec,
    key_of,
)
from cyberined.system.tasks import all_of, first_of
from cyberined.workers.base import Recorder, Timeline
from cyberined.workers.local import LocalWorker
from cyberined.workers.pauses import record_result
from cyberined.workers.progress import RemoteProgressStore
from cyberined.workers.temporal.check_relay import CheckReceiver
from cyberined.workers.temporal.connection import Connection
from cyberined.workers.temporal.monitor import HeartbeatReader, WorkflowMonitor, write_log
from cyberined.workers.temporal.protocol import (
    CHECKS,
    COMMANDS,
    StepRefs,
    WorkflowInput,
    capability_for,
    checks_on,
)
from cyberined.workspace.collect import create_kept_worktree

_TOO_LATE = "this attempt ended too late to be used; its edits are kept"
_STOPPED = "this attempt was stopped; its edits are kept"
_NOT_DELIVERED = "this attempt was lost; its edits stay on the worker until that can deliver them"


class CheckConfirmer:
    """Repeats a failed check on another worker, unless some check has passed where it failed."""

    def __init__(
        self,
        workers: Callable[[], Awaitable[list[str]]],
        check_on: Callable[[str, CheckSpec], Awaitable[CheckResult | Failure]],
        timeline: Timeline | None,
    ) -> None:
        self._workers, self._check_on, self._timeline = workers, check_on, timeline
        self._passed_on: set[str | None] = set()
        self._unreliable: set[str | None] = set()

    async def confirm(self, spec: CheckSpec, first: CheckResult) -> CheckResult:
        if first.ok:
            self._passed_on.add(first.worker)
        if first.worker in self._passed_on:
            return first
        others = set(await self._workers()) - {first.worker, *self._unreliable}
        for worker in sorted(others, key=lambda other: (other not in self._passed_on, other)):
            second = await self._check_on(worker, spec)
            if isinstance(second, Failure):
                self._unreliable.add(worker)
                continue
            if second.ok:
                self._passed_on.add(worker)
                self._unreliable.add(first.worker)
            if second.ok and self._timeline:
                await self._timeline.notice(
                    f"the check failed on {first.worker}, and passed on {worker} with the same "
                    f"tree: it is flaky, or {first.worker} lacks something that it needs"
                )
            return second
        return first


class Dispatcher:
    """The `Worker` that sends one run's steps to other machines."""

    def __init__(
        self,
        local: LocalWorker,
        settings: Temporal,
        request: Oid,
        base: Oid,
        timeline: Timeline | None,
    ) -> None:
        self._local, self._repo, self._run = local, local.repo, local.owner
        self._base, self._note = base, timeline.note if timeline else None
        self._connection = Connection(settings)
        self._progress_store = RemoteProgressStore(local.repo)
        self._step_refs = StepRefs(RetryingRemote(self._repo, settings.remote), self._run, request)
        self._in_flight: set[str] = set()
        self._author: Author | None = None
        self._first_push = asyncio.Lock()
        self._confirmer = CheckConfirmer(self.workers, self.check_on, timeline)

    async def run_job(
        self, spec: JobSpec, record: Recorder, checker: Checker | None = None
    ) -> JobResult:
        sent = evolve(spec, keep_worktree=False)
        checks = checker and CheckReceiver(self._step_refs.git_remote, checker)
        running = self._run_step(sent, capability_for(spec), record, checks)
        job = await (first_of(running, checks.serve()) if checks else running)
        if isinstance(job, Failure):
            if job.kind == "missing" and await self._has_no_workers(spec):
                raise self._step_error(spec, job)
            await record(spec.step_id, job := spec.job(failure=job, called=False))
        assert isinstance(job, JobResult)
        if not job.failure or job.failure.kind in TEMPORARY:  # a dead login is one worker's matter
            await record_result(spec, job.failure, on_workers=True)
        if spec.keep_worktree and job.called and not job.was_unavailable:
            await create_kept_worktree(self._repo, spec, job)
        return job

    async def run_check(self, spec: CheckSpec) -> CheckResult:
        check = await self._run_step(spec, CHECKS, None)
        if isinstance(check, Failure):
            raise self._step_error(spec, check)
        assert isinstance(check, CheckResult)
        return await self._confirmer.confirm(spec, check)

    async def check_on(self, worker: str, spec: CheckSpec) -> CheckResult | Failure:
        """Run the check on one particular worker."""
        key = key_of(spec.step_id.key, worker)
        targeted = evolve(spec, step_id=evolve(spec.step_id, key=key))
        check = await self._run_step(targeted, checks_on(worker), None)
        assert not isinstance(check, JobResult)
        return check

    async def workers(self, capability: str = CHECKS) -> list[str]:
        """Return the names of the live workers that have the capability."""
        timeout = self._connection.settings.worker_timeout
        return await self._connection.workers_with(capability, timeout=timeout)

    async def can_call(self, provider: str) -> bool:
        return bool(await self.workers(f"api:{provider}"))

    async def stop(self, step_id: StepId) -> None:
        await self._stop(self._step_refs.step(step_id))
        self._progress_store.mark_idle(step_id)

    async def recover(self, record: Recorder) -> None:
        # The steps that this driver sent must stop even if the remote is unreachable.
        await all_of(map(self._stop, list(self._in_flight)))
        await self._local.recover(record)
        found = await self._step_refs.list_refs()
        if found.requests:
            await all_of(map(self._stop, found.requests))
            await all_of(self._step_refs.withdraw(*sent) for sent in found.requests.items())
            found = await self._step_refs.list_refs()
        for name, commit in sorted(found.responses.items()):
            await self._receive(self._step_refs, name, commit, record)
        for log_name, progress in self._progress_store.entries(self._run):
            if progress.job and progress.job.called:
                await _record_unused(record, progress.step_id, progress.job, _NOT_DELIVERED)
            self._progress_store.remove(log_name)

    async def _run_step(
        self,
        spec: StepSpec,
        capability: str,
        record: Recorder | None,
        checks: CheckReceiver | None = None,
    ) -> JobResult | CheckResult | Failure:
        """Send the step, or attach to it, and return its result.

        The remote's refs decide, as a worker may deliver after Temporal has given up on it.
        """
        step_refs, failure = self._step_refs.with_long_retry, None
        step = step_refs.step(spec.step_id)
        found = await step_refs.list_refs(step)
        if not found.responses:
            args = WorkflowInput(
                step=step,
                request_commit=found.requests.get(step) or await self._send(spec),
                project=self._repo.name,
                capability=capability,
                seconds=spec.timeout + (spec.setup.timeout if spec.setup else 0),
                heartbeat_timeout=self._connection.settings.heartbeat_timeout,
            )
            self._in_flight.add(step)
            reader = HeartbeatReader(self._repo, spec, capability, self._note, checks)
            failure = await WorkflowMonitor(self._connection, step).run(args, reader)
            self._in_flight.discard(step)
            if not (found := await step_refs.list_refs(step)).responses:
                await step_refs.withdraw(step, args.request_commit)
                found = await step_refs.list_refs(step)
        try:
            if found.responses:
                return await self._receive(step_refs, step, found.responses[step], record)
            return failure or Failure(kind="other", detail="its worker delivered nothing")
        finally:
            self._progress_store.mark_idle(spec.step_id)

    async def _send(self, spec: StepSpec) -> Oid:
        async with self._first_push:
            if self._author is None:
                await self._step_refs.push_history(self._base)  # no retry: it may be denied
                self._author = await user_of(self._repo.git) or CYBERINE
        return await self._step_refs.with_long_retry.send(spec, self._author)

    async def _stop(self, step: str) -> None:
        await WorkflowMonitor(self._connection, step).stop()
        self._in_flight.discard(step)

    async def _receive(
        self, step_refs: StepRefs, name: str, commit: Oid, record: Recorder | None
    ) -> JobResult | CheckResult:
        """Record a response. This is safe to repeat, and deletes the ref last."""
        response = await step_refs.receive(name, commit)
        step_id, outcome = response.step_id, response.outcome
        for log in response.logs:
            write_log(self._repo, self._run, log)
        for notice in response.notices:
            await self._local.notify(notice)
        if isinstance(outcome, JobResult) and record and name == step_refs.step(step_id):
            await record(step_id, outcome)
        elif isinstance(outcome, JobResult) and record:
            reason = _STOPPED if outcome.was_interrupted else _TOO_LATE
            await _record_unused(record, step_id, outcome, reason)
        for log in response.logs:
            self._progress_store.remove(log.name)
        await self._step_refs.delete_response(name, commit)
        return outcome

    async def _has_no_workers(self, spec: JobSpec) -> bool:
        """Return whether no worker is alive, so that later steps would time out too."""
        return capability_for(spec) == COMMANDS or not await self.workers()

    def _step_error(self, spec: StepSpec, failure: Failure) -> CyberineError:
        fix = "Start `cyberine worker`" if failure.kind == "missing" else "Fix that"
        return CyberineError(
            f"{spec.name} could not be run: {failure.detail}",
            hint=f"{fix}, then run `cyberine resume {self._run}`.",
        )


async def _record_unused(record: Recorder, step_id: StepId, job: JobResult, reason: str) -> None:
    """Record a job whose result the run does not use, to keep its edits and count its cost."""
    unused = evolve(job, failure=Failure(kind="interrupted", detail=reason))
    await record(evolve(step_id, key=step_id.key + UNUSED_SUFFIX), unused)
