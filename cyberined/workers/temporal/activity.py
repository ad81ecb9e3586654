"""The worker's side of one step: fetching it, running it, heartbeats, and delivering its result.

A result stays on disk until it is delivered, so that the worker's death loses nothing.
"""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import deque
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from cyberined.errors import CyberineError
from cyberined.git.command import GitError
from cyberined.git.commits import CYBERINE, object_format
from cyberined.git.private_repository import snapshots_dir
from cyberined.git.remote import RefUpdate, RetryingRemote
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.base import FrozenModel, now
from cyberined.model.names import RESULTS, STEP_INPUTS, STEP_OUTPUTS
from cyberined.model.settings import Temporal, UserOnlySettings
from cyberined.model.steps import CheckResult, JobResult, JobSpec, StepId, StepSpec
from cyberined.redaction import without_login
from cyberined.system.files import remove_tree, state_home, write_atomically
from cyberined.system.locks import Lock, holding
from cyberined.system.tasks import first_of
from cyberined.workers.local import LocalWorker
from cyberined.workers.progress import DiffSizes, running_steps
from cyberined.workers.temporal.check_relay import CheckSender
from cyberined.workers.temporal.protocol import (
    Heartbeat,
    LogChunk,
    StepRequest,
    StepResponse,
    StepResult,
    WorkflowInput,
    read_message,
    write_message,
)
from cyberined.workspace.pool import Pool, log_directory
from cyberined.workspace.sessions import remove_old_sessions

# As `git lfs install` sets them. Without them, agents and checks would see pointers.
_LARGE_FILES = {"filter.lfs.process": "git-lfs filter-process", "filter.lfs.required": "true"}
_SNAPSHOT_SECONDS = 24 * 3600
_SESSION_SECONDS = 14 * 24 * 3600
_MAX_FETCH_SECONDS = 3600
_log = logging.getLogger(__name__)
_LOG_BYTES_PER_HEARTBEAT = 16 * 1024
# The server keeps only the latest heartbeat, so each repeats what the driver may have missed.
_HEARTBEATS_REPEATED = 5


def worker_directory() -> Path:
    return state_home() / "worker"


async def repack_mirrors() -> None:
    """Repack the mirrors that are due, and remove their expired snapshots and sessions."""
    for path in worker_directory().glob("repositories/*/*.git"):
        await (repo := Repository(path, None)).repack_if_due()
        # A worker is not told when a run or a contest ends.
        await asyncio.to_thread(remove_old_sessions, repo, _SESSION_SECONDS)
        for snapshot in list(snapshots_dir(repo).glob("*")):
            age = time.time() - snapshot.stat().st_mtime
            if age > _SNAPSHOT_SECONDS and not any(slot.in_use for slot in Pool(repo).slots()):
                # Renamed first, as a step may start and use the name during the removal.
                expired = snapshot.rename(snapshot.with_name(f"expired.{secrets.token_hex(8)}"))
                await asyncio.to_thread(remove_tree, expired)


@dataclass(frozen=True)
class Mirror:
    """A worker's copy of a project: a bare repository that fills as requests arrive."""

    remote: str
    args: WorkflowInput

    @cached_property
    def repo(self) -> Repository:
        digest = hashlib.sha256(f"{self.remote} {self._object_format}".encode()).hexdigest()[:10]
        directory = worker_directory() / "repositories" / digest
        return Repository(directory / f"{self.args.project}.git", None)

    @property
    def git_remote(self) -> RetryingRemote:
        return RetryingRemote(self.repo, self.remote)

    async def create(self) -> None:
        async with self._lock():
            if not self._marker("created").exists():
                # Agents need a name to commit, and submodules look for `origin`.
                origin = {"remote.origin.url": without_login(self.git_remote.url)}
                settings = CYBERINE.settings() | origin | _LARGE_FILES
                await self.repo.create(settings, f"--object-format={self._object_format}")
                self._marker("created").touch()

    async def fetch_request(self, git_remote: RetryingRemote) -> None:
        """Fetch the step's request. A lock and a ref keep the history from being sent twice."""
        request_commit = self.args.request_commit
        async with self._lock():
            await git_remote.fetch(STEP_INPUTS + self.args.step)
            await set_ref(self.repo.store, f"{STEP_INPUTS}latest", request_commit)
            if not self._marker("may-push").exists():  # test this before an agent costs money
                trial = f"{STEP_OUTPUTS}trial-{secrets.token_hex(8)}"
                await self.git_remote.put(trial, request_commit)
                await self.git_remote.swap({trial: RefUpdate(request_commit, None)})
                self._marker("may-push").touch()
        for commit in (await self.repo.store.read_commit(request_commit)).parents:
            await self.git_remote.transfer_lfs_files("fetch", commit)

    def _marker(self, name: str) -> Path:
        return self.repo.git_dir / "cyberine" / name

    @property
    def _object_format(self) -> str:
        return object_format(self.args.request_commit)

    def _lock(self) -> AbstractAsyncContextManager[Lock]:
        return holding(self.repo.lock_path("fetch"), _MAX_FETCH_SECONDS, what="the mirror")


class WorkerConfig(FrozenModel):
    """The worker's own settings, which apply to every step that it runs."""

    name: str
    temporal: Temporal
    user_only: UserOnlySettings
    agents: int


class _Entry(FrozenModel):
    args: WorkflowInput
    remote: str
    outcome: StepResult | None


class Outbox:
    """Keeps a step's result on disk until it has been pushed to the remote."""

    def __init__(self, config: WorkerConfig, mirror: Mirror) -> None:
        self._config, self._mirror = config, mirror
        self.args = mirror.args
        self._path = worker_directory() / "outbox" / f"{self.args.step}.json"
        self._notices: list[str] = []

    @classmethod
    def pending(cls, config: WorkerConfig, step: str = "*") -> list[Self]:
        """Return the outboxes that have not been flushed."""
        outboxes = []
        for path in sorted(worker_directory().glob(f"outbox/{step}.json")):
            try:
                entry = _read(path)
            except ValidationError:  # as after a loss of power; the driver sends the step again
                _log.warning("%s is damaged", path.replace(path.with_suffix(".damaged")))
            else:
                outboxes.append(cls(config, Mirror(entry.remote, entry.args)))
        return outboxes

    @property
    def outcome(self) -> JobResult | CheckResult | None:
        return _read(self._path).outcome

    def write(self, outcome: JobResult | CheckResult | None) -> None:
        attributed = outcome and outcome.model_copy(update={"worker": self._config.name})
        entry = _Entry(args=self.args, remote=self._mirror.remote, outcome=attributed)
        write_atomically(self._path, entry.model_dump_json(), durably=True)

    async def record_job(self, _: StepId, job: JobResult) -> None:
        self.write(job)

    async def _notify(self, text: str) -> None:
        _log.warning("%s", text)
        self._notices.append(f"on {self._config.name}, {text}")

    async def load_step(self) -> tuple[StepSpec, LocalWorker]:
        request = await read_message(self._mirror.repo.store, StepRequest, self.args.request_commit)
        repo, config = replace(self._mirror.repo, author=request.author), self._config
        worker = LocalWorker(repo, config.user_only, config.agents, self.args.step, self._notify)
        return request.spec, worker

    async def flush(self, git_remote: RetryingRemote | None = None) -> None:
        """Deliver the step's result, finished or not, and remove its files and refs."""
        if not self._path.exists():
            return
        repo, step = self._mirror.repo, self.args.step
        spec, worker = await self.load_step()
        await worker.recover(self.record_job)
        await Pool(repo).clean_up()
        results = await repo.refs(f"{RESULTS}{step}/")
        if outcome := self.outcome:
            logs = log_directory(repo, step).glob("*")
            response = StepResponse(
                step_id=spec.step_id,
                outcome=outcome,
                results={ref.rpartition("/")[2]: commit for ref, commit in results.items()},
                logs=tuple(LogChunk(name=log.name, data=log.read_bytes()) for log in logs),
                notices=tuple(self._notices),
            )
            await self._deliver(response, git_remote or self._mirror.git_remote)
        self._path.unlink()
        remove_tree(log_directory(repo, step))
        if results:
            await repo.delete_refs(results)

    async def _deliver(self, response: StepResponse, git_remote: RetryingRemote) -> None:
        """Exchange the request ref for the response ref, which only one attempt can do."""
        outcome, step, run = response.outcome, self.args.step, response.step_id.run
        for result in response.commits():
            await git_remote.transfer_lfs_files("push", result)
        commit = await write_message(git_remote.repo.store, response, f"Outcome of {outcome.name}")
        exchange = {
            STEP_INPUTS + step: RefUpdate(self.args.request_commit, None),
            STEP_OUTPUTS + step: RefUpdate(None, commit),
        }
        is_complete = not (isinstance(outcome, JobResult) and outcome.was_interrupted)
        if is_complete and await git_remote.swap(exchange):
            _log.info("%s: %s", run, outcome.describe())
        elif isinstance(outcome, JobResult):
            unused_ref = f"{STEP_OUTPUTS}{step}-unused-{commit[:12]}"
            await git_remote.put(unused_ref, commit)
            _log.info("%s: what %s made is kept as %s", run, outcome.name, unused_ref)


def _read(path: Path) -> _Entry:
    return _Entry.model_validate_json(path.read_bytes())


class StepActivity:
    """One attempt at a step on this worker."""

    def __init__(self, config: WorkerConfig, args: WorkflowInput) -> None:
        self.config, self.args = config, args
        self.mirror = Mirror(config.temporal.remote, args)
        self.delay = ""
        """Why the step is waiting for the remote, if it is."""
        self.is_declined = False
        self._git_remote = replace(self.mirror.git_remote.with_long_retry, on_wait=self._on_wait)
        self._outbox = Outbox(config, self.mirror)
        self.checks = CheckSender(self.mirror.git_remote, args.heartbeat_timeout)

    async def run(self) -> None:
        for earlier in Outbox.pending(self.config, self.args.step):
            await earlier.flush()
        await self.mirror.create()
        if not await self._needs_running():
            return
        await self.mirror.fetch_request(self._git_remote)
        self.delay = ""
        self._outbox.write(None)
        try:
            await first_of(self._work(), self._until_withdrawn())
            # Nothing was spent, and the cause may be this machine's own, such as an expired login.
            outcome = self._outbox.outcome
            if self.args.may_decline and isinstance(outcome, JobResult) and not outcome.called:
                _log.warning("declined: %s", outcome.describe())
                self.is_declined = True
                self._outbox.write(None)
            await self._outbox.flush(self._git_remote)
        except asyncio.CancelledError:
            await self._outbox.flush()
            raise

    async def _needs_running(self) -> bool:
        """Return False if an earlier attempt has delivered. Raise if the request is missing."""
        sent, delivered = STEP_INPUTS + self.args.step, STEP_OUTPUTS + self.args.step
        refs = await self._git_remote.refs(sent, delivered)
        if refs.get(sent) != self.args.request_commit and delivered not in refs:
            raise CyberineError(
                "the step's request is not in this worker's `temporal.remote`",
                hint="Unless its run has ended, the driver's setting names another repository.",
            )
        return delivered not in refs

    async def _work(self) -> None:
        spec, worker = await self._outbox.load_step()
        _log.info("%s: %s starts", spec.step_id.run, spec.name)
        if isinstance(spec, JobSpec):
            await worker.run_job(spec, self._outbox.record_job, self.checks.ask)
        else:
            self._outbox.write(await worker.run_check(spec))

    async def _until_withdrawn(self) -> None:
        """Wait until the request ref is gone, as Temporal's cancellation may never arrive."""
        sent = STEP_INPUTS + self.args.step
        while True:
            await asyncio.sleep(self.args.heartbeat_timeout)
            with suppress(GitError):
                if (await self.mirror.git_remote.refs(sent)).get(sent) != self.args.request_commit:
                    return

    def _on_wait(self, reason: str) -> None:
        _log.warning("%s", reason)
        self.delay = reason


class HeartbeatBuilder:
    def __init__(self, step_activity: StepActivity) -> None:
        self._step_activity = step_activity
        self._repo, self._step = step_activity.mirror.repo, step_activity.args.step
        self._sizes = DiffSizes()
        self._offsets = deque([0], maxlen=_HEARTBEATS_REPEATED)
        self._latest = Heartbeat(worker=step_activity.config.name, started=now(), log=None)

    async def heartbeat(self) -> Heartbeat:
        """Return the next heartbeat. Old values stay, as the lease and the log end first."""
        update: dict[str, object] = {
            "beat": self._latest.beat + 1,
            "log": self._next_chunk() or self._latest.log,
            "delay": self._step_activity.delay,
            "check_request": self._step_activity.checks.request,
        }
        for progress in await running_steps(self._repo, self._step, self._sizes):
            job = progress.job and progress.job.model_copy(update={"answer": ""})
            update |= {"job": job, "activity": progress.activity, "size": progress.size}
        self._latest = self._latest.model_copy(update=update)
        return self._latest

    def _next_chunk(self) -> LogChunk | None:
        for path in log_directory(self._repo, self._step).glob("*.log"):
            with suppress(FileNotFoundError), path.open("rb") as file:
                offset = file.seek(self._offsets[0])
                data = file.read(self._offsets[-1] - offset + _LOG_BYTES_PER_HEARTBEAT)
                self._offsets.append(offset + len(data))
                return LogChunk(name=path.name, offset=offset, data=data)
        return None
