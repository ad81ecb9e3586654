"""Jobs and checks on this machine."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from cyberined.engines.catalog import engine_for
from cyberined.git.command import GitError
from cyberined.git.repository import Repository
from cyberined.git.snapshot import Provided, note_provided
from cyberined.model.base import now
from cyberined.model.engine import Failure
from cyberined.model.ids import Oid, RunId
from cyberined.model.orders import CheckOrder, JobOrder
from cyberined.model.outcomes import Check, CheckStatus, Job
from cyberined.model.settings import Settings, Trust
from cyberined.system.folders import remove_tree, state_home
from cyberined.system.locks import one_of
from cyberined.system.log import Log
from cyberined.workers.agent import prompt_file, run_agent
from cyberined.workers.base import Recorder
from cyberined.workers.bench import LocalBench
from cyberined.workers.collection import collect
from cyberined.workers.environment import keys_here, without_keys
from cyberined.workers.hooks import CommitHooks
from cyberined.workers.logs import new_log_path
from cyberined.workers.pool import Lease, Pool, Slot
from cyberined.workers.ports import reserve_ports
from cyberined.workers.preparation import SetupError, prepare

_INTERRUPTED = Failure(kind="interrupted", detail="it was interrupted")
_NEWS_SECONDS = 0.2
_SHELL_CANNOT_RUN = (126, 127)


class LocalWorker:
    def __init__(self, repo: Repository, trust: Trust, agents: int) -> None:
        self._repo, self._trust, self._agents = repo, trust, agents
        self._pool = Pool(repo)

    async def run_job(self, order: JobOrder, record: Recorder) -> Job:
        place = self._place("agents", order.ticket.run, order.name, order.timeout, order.lane)
        async with place as (slot, bench):
            job = Job(
                name=order.name,
                role=order.role,
                engine=order.engine,
                chunk=order.chunk,
                start=order.start,
                started=now(),
                failure=_INTERRUPTED,
            )
            try:
                provided = await self._prepare_for_agent(order, slot, bench)
            except (SetupError, GitError, OSError) as error:
                failure = Failure(kind="setup", detail=bench.redact(str(error)))
                job = job.model_copy(update={"failure": failure})
                await record(order.ticket, job)
                return job
            lease = Lease(
                ticket=order.ticket,
                job=job,
                lane=order.lane,
                message=order.message,
                provided=provided,
            )
            lease = await self._work(order, slot, bench, lease)
            job = await collect(slot, lease)
            await record(order.ticket, job)
            if order.keep_worktree:
                slot.write_lease(lease.model_copy(update={"kept_at": job.tip}))
            else:
                await slot.give_back(lease)
            return job

    async def run_check(self, order: CheckOrder) -> Check:
        async with self._place("checks", order.run, order.name, order.timeout) as (slot, bench):
            began = time.monotonic()

            def ended(status: CheckStatus, code: int | None) -> Check:
                return Check(
                    name=order.name,
                    commit=order.commit,
                    tree=order.tree,
                    command=order.command,
                    status=status,
                    exit_code=code,
                    output=bench.last_output(),
                    seconds=time.monotonic() - began,
                )

            try:
                await prepare(slot.worktree, order.commit, order.setup, bench, order.timeout)
                bench.log(f"$ {order.command}")
                code = await bench.execute(["sh", "-c", order.command])
            except SetupError as error:
                return ended("setup-failed", error.exit_code)
            except TimeoutError:
                return ended("timeout", None)
            if code in _SHELL_CANNOT_RUN:
                return ended("not-found", code)
            return ended("failed" if code else "passed", code)

    async def run_commit_hooks(
        self, run: RunId, settings: Settings, parent: Oid, tree: Oid, message: str
    ) -> tuple[Oid, str]:
        """The tree and the message as the user's commit hooks leave them."""
        hooks = await CommitHooks.of(self._repo)
        if not hooks.names:
            return tree, message
        limit = settings.limits.check_timeout
        async with self._place("checks", run, "commit-hooks", limit) as (slot, bench):
            return await hooks.run(slot.worktree, bench, settings.setup, parent, tree, message)

    async def recover(self, run: RunId, record: Recorder) -> None:
        """Record the jobs that were cut short, and those that ended just as their driver did."""
        async for slot, lease in self._pool.reclaim(run):
            if not lease.kept_at:
                await record(lease.ticket, await collect(slot, lease))
                await slot.give_back(lease)

    @asynccontextmanager
    async def _place(
        self, queue: str, run: RunId, step: str, timeout: float, lane: str | None = None
    ) -> AsyncIterator[tuple[Slot, LocalBench]]:
        async with (
            one_of(state_home() / queue, self._agents) as turn,
            self._pool.borrow(size=self._agents, lane=lane) as (slot, lock),
        ):
            if slot.scratch.exists():
                remove_tree(slot.scratch)
            slot.scratch.mkdir(mode=0o700)
            secrets = keys_here(self._trust).values()
            with reserve_ports() as port, Log(new_log_path(self._repo, run, step), secrets) as log:
                env = without_keys(self._trust) | {"CYBERINE_RUN": run, "CYBERINE_PORT": str(port)}
                locks = [turn.fd, lock.fd]
                yield (
                    slot,
                    LocalBench(slot.worktree.path, slot.scratch, env, {}, log, timeout, locks),
                )

    async def _prepare_for_agent(self, order: JobOrder, slot: Slot, bench: LocalBench) -> Provided:
        # Setup would trip over conflict markers, so a mediator's runs on one side of the merge.
        mediates = order.role == "mediate"
        sides = (await self._repo.store.read_commit(order.start)).parents if mediates else ()
        first = sides[0] if sides else order.start
        has_extras = await prepare(slot.worktree, first, order.setup, bench, order.setup_timeout)
        if sides:
            await slot.worktree.present_conflict(sides[0], sides[1], order.start)
        return await note_provided(slot.worktree) if has_extras else Provided()

    async def _work(self, order: JobOrder, slot: Slot, bench: LocalBench, lease: Lease) -> Lease:
        """Run the agent, with the lease on disk always saying how far it has come."""
        env = without_keys(self._trust, but=self._trust.pass_env) | dict(bench.env)
        env |= {"CYBERINE_ROLE": order.role, "CYBERINE_PROMPT_FILE": str(prompt_file(slot.scratch))}
        if order.chunk:
            env |= {"CYBERINE_CHUNK": order.chunk, "CYBERINE_FILES": "\n".join(order.files)}
        bench = replace(bench, env=env, keys=keys_here(self._trust), activity="")
        engine = engine_for(order.engine, order.command, self._trust, self._repo.checkout)

        def save(**outcome: object) -> Lease:
            seconds = (now() - lease.job.started).total_seconds()
            job = lease.job.model_copy(update={"usage": bench.usage, "seconds": seconds, **outcome})
            current = lease.model_copy(update={"job": job, "activity": bench.activity})
            slot.write_lease(current)
            return current

        save()
        news = _Throttle(save)
        bench.on_change = lambda _: news.request()
        try:
            answer, failure = await run_agent(engine, order, bench, slot.worktree)
        finally:
            news.cancel()
            save()
        return save(answer=answer, failure=failure)


class _Throttle:
    """Calls a function soon after it is asked to, and no more than a few times a second."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._pending: asyncio.TimerHandle | None = None

    def request(self) -> None:
        if self._pending is None:
            self._pending = asyncio.get_running_loop().call_later(_NEWS_SECONDS, self._fire)

    def cancel(self) -> None:
        if self._pending:
            self._pending.cancel()

    def _fire(self) -> None:
        self._pending = None
        self._action()
