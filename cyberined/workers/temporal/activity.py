"""The worker's side of one step: fetching it, running it, heartbeats, and delivering its result.

A result stays on disk until it is delivered, so that the worker's death loses nothing.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.model.base import FrozenModel, now
from cyberined.model.names import DELIVERIES, ORDERS, RESULTS
from cyberined.model.settings import Temporal, UserOnlySettings
from cyberined.model.steps import CheckResult, JobResult, JobSpec, StepId, StepSpec
from cyberined.system.files import remove_tree, write_atomically
from cyberined.system.tasks import first_of
from cyberined.workers.local import LocalWorker
from cyberined.workers.progress import DiffSizes, running_steps
from cyberined.workers.temporal.messages import Heartbeat, LogPiece, WorkflowInput
from cyberined.workers.temporal.mirror import Mirror, worker_directory
from cyberined.workers.temporal.step_refs import Done, StepRequest, StepResponse, pack, unpack
from cyberined.workspace.pool import Pool, log_directory

_log = logging.getLogger(__name__)
_LOG_BYTES_A_BEAT = 16 * 1024
# The server keeps only the latest heartbeat, so each repeats what the driver may have missed.
_BEATS_REPEATED = 5


class WorkerConfig(FrozenModel):
    """What a worker brings to every step."""

    name: str
    temporal: Temporal
    trust: UserOnlySettings
    agents: int


class _Entry(FrozenModel):
    call: WorkflowInput
    remote: str
    outcome: Done | None


class Outbox:
    def __init__(self, site: WorkerConfig, mirror: Mirror) -> None:
        self._site, self._mirror = site, mirror
        self.call = mirror.call
        self._path = worker_directory() / "dockets" / f"{self.call.step}.json"

    @classmethod
    def left(cls, site: WorkerConfig, step: str = "*") -> list[Self]:
        entries = map(_read, sorted(worker_directory().glob(f"dockets/{step}.json")))
        return [cls(site, Mirror(entry.remote, entry.call)) for entry in entries]

    @property
    def outcome(self) -> JobResult | CheckResult | None:
        return _read(self._path).outcome

    def write(self, outcome: JobResult | CheckResult | None) -> None:
        signed = outcome and outcome.model_copy(update={"worker": self._site.name})
        entry = _Entry(call=self.call, remote=self._mirror.remote, outcome=signed)
        write_atomically(self._path, entry.model_dump_json())

    async def record_job(self, _: StepId, job: JobResult) -> None:
        self.write(job)

    async def order_and_worker(self) -> tuple[StepSpec, LocalWorker]:
        parcel = await unpack(self._mirror.repo.store, StepRequest, self.call.parcel)
        repo, site = replace(self._mirror.repo, author=parcel.author), self._site
        return parcel.order, LocalWorker(repo, site.trust, site.agents, self.call.step)

    async def settle(self, git_remote: RetryingRemote | None = None) -> None:
        """Deliver whatever there is, finished or not, and leave nothing of the step behind."""
        if not self._path.exists():
            return
        repo, step = self._mirror.repo, self.call.step
        order, worker = await self.order_and_worker()
        await worker.recover(self.record_job)
        await Pool(repo).clean_up()
        results = await repo.refs(f"{RESULTS}{step}/")
        if outcome := self.outcome:
            logs = log_directory(repo, step).glob("*.log")
            delivery = StepResponse(
                ticket=order.ticket,
                outcome=outcome,
                results={ref.rpartition("/")[2]: commit for ref, commit in results.items()},
                log=next((LogPiece(name=log.name, data=log.read_bytes()) for log in logs), None),
            )
            await self._deliver(delivery, git_remote or self._mirror.git_remote)
        self._path.unlink()
        remove_tree(log_directory(repo, step))
        if results:
            await repo.delete_refs(results)

    async def _deliver(self, delivery: StepResponse, git_remote: RetryingRemote) -> None:
        """The order's ref is exchanged for the outcome's, which only one try can do."""
        outcome, step = delivery.outcome, self.call.step
        for result in delivery.commits():
            await git_remote.transfer_lfs_files("push", result)
        commit = await pack(self._mirror.repo.store, delivery, f"Outcome of {outcome.name}")
        exchange = {
            ORDERS + step: RefUpdate(self.call.parcel, None),
            DELIVERIES + step: RefUpdate(None, commit),
        }
        is_whole = not (isinstance(outcome, JobResult) and outcome.was_interrupted)
        if is_whole and await git_remote.swap(exchange):
            _log.info("%s: %s", delivery.ticket.run, outcome.summary())
        elif isinstance(outcome, JobResult):
            aside = f"{DELIVERIES}{step}-unused-{commit[:12]}"
            await git_remote.put(aside, commit)
            _log.info("%s: what %s made is kept as %s", delivery.ticket.run, outcome.name, aside)


def _read(path: Path) -> _Entry:
    return _Entry.model_validate_json(path.read_bytes())


class StepActivity:
    def __init__(self, site: WorkerConfig, call: WorkflowInput) -> None:
        self.site, self.call = site, call
        self.mirror = Mirror(site.temporal.remote, call)
        self.delay = ""
        """Why the remote keeps it waiting."""
        self.is_declined = False
        self._git_remote = replace(self.mirror.git_remote.with_long_retry, on_wait=self._waits)
        self._outbox = Outbox(site, self.mirror)

    async def carry_out(self) -> None:
        for earlier in Outbox.left(self.site, self.call.step):
            await earlier.settle()
        await self.mirror.create()
        if not await self._is_due():
            return
        await self.mirror.fetch_order(self._git_remote)
        self.delay = ""
        self._outbox.write(None)
        try:
            await first_of(self._work(), self._until_unwanted())
            # Nothing was spent, and the cause may be this machine's own, such as a dead login.
            outcome = self._outbox.outcome
            if self.call.may_decline and isinstance(outcome, JobResult) and not outcome.called:
                _log.warning("declined: %s", outcome.summary())
                self.is_declined = True
                self._outbox.write(None)
            await self._outbox.settle(self._git_remote)
        except asyncio.CancelledError:
            await self._outbox.settle()
            raise

    async def _is_due(self) -> bool:
        """False if an earlier try has delivered. Only the commit that Temporal names is run."""
        sent, delivered = ORDERS + self.call.step, DELIVERIES + self.call.step
        refs = await self._git_remote.refs(sent, delivered)
        if refs.get(sent) != self.call.parcel and delivered not in refs:
            raise CyberineError(
                "the order is not in this worker's `temporal.remote`",
                hint="Unless its run has ended, the driver's setting names another repository.",
            )
        return delivered not in refs

    async def _work(self) -> None:
        order, worker = await self._outbox.order_and_worker()
        _log.info("%s: %s starts", order.ticket.run, order.name)
        if isinstance(order, JobSpec):
            await worker.run_job(order, self._outbox.record_job)
        else:
            self._outbox.write(await worker.run_check(order))

    async def _until_unwanted(self) -> None:
        """Temporal's word that another try has delivered, or the run has ended, may never come."""
        sent = ORDERS + self.call.step
        while True:
            await asyncio.sleep(self.call.heartbeat_timeout)
            with suppress(GitError):
                if (await self.mirror.git_remote.refs(sent)).get(sent) != self.call.parcel:
                    return

    def _waits(self, why: str) -> None:
        _log.warning("%s", why)
        self.delay = why


class HeartbeatBuilder:
    def __init__(self, step_activity: StepActivity) -> None:
        self._step_activity = step_activity
        self._repo, self._step = step_activity.mirror.repo, step_activity.call.step
        self._sizes = DiffSizes()
        self._offsets = deque([0], maxlen=_BEATS_REPEATED)
        self._news = Heartbeat(worker=step_activity.site.name, started=now(), log=None)

    async def heartbeat(self) -> Heartbeat:
        """What was last known stays, as the lease and the log go before the step ends."""
        fresh: dict[str, object] = {
            "beat": self._news.beat + 1,
            "log": self._next_piece() or self._news.log,
            "delay": self._step_activity.delay,
        }
        for progress in await running_steps(self._repo, self._step, self._sizes):
            job = progress.job and progress.job.model_copy(update={"answer": ""})
            fresh |= {"job": job, "activity": progress.activity, "size": progress.size}
        self._news = self._news.model_copy(update=fresh)
        return self._news

    def _next_piece(self) -> LogPiece | None:
        for path in log_directory(self._repo, self._step).glob("*.log"):
            with suppress(FileNotFoundError), path.open("rb") as file:
                offset = file.seek(self._offsets[0])
                data = file.read(self._offsets[-1] - offset + _LOG_BYTES_A_BEAT)
                self._offsets.append(offset + len(data))
                return LogPiece(name=path.name, offset=offset, data=data)
        return None
