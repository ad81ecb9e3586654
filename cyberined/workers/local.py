"""Jobs and checks on this machine."""

import time

from cyberined.engines.api.providers import providers_at_hand
from cyberined.engines.catalog import engine_for, own_state
from cyberined.git.command import GitError
from cyberined.git.repository import Repository
from cyberined.git.snapshot import Provided, note_provided
from cyberined.model.decision import CheckStatus
from cyberined.model.engine import Failure
from cyberined.model.ids import Oid, RunId
from cyberined.model.orders import CheckOrder, JobOrder, Setup, Ticket
from cyberined.model.outcomes import Check, Job
from cyberined.model.settings import Settings
from cyberined.model.trust import Trust
from cyberined.system.tasks import Throttle
from cyberined.workers import health
from cyberined.workers.agent import prompt_file, run_agent
from cyberined.workers.base import Recorder
from cyberined.workers.collection import UncollectedError, collect, give_back
from cyberined.workers.environment import keys_here
from cyberined.workers.hooks import CommitHooks
from cyberined.workers.pool import Lease, Pool
from cyberined.workers.station import SetupError, Station, Stations

_NEWS_SECONDS = 0.2
_SHELL_CANNOT_RUN = (126, 127)


class LocalWorker:
    """Its leases, logs and results are filed under `owner`: a run, or one step of a distant run."""

    def __init__(self, repo: Repository, trust: Trust, agents: int, owner: RunId) -> None:
        self.repo, self.owner, self._trust = repo, owner, trust
        self._stations = Stations(Pool(repo), trust, agents, owner)

    async def can_call(self, provider: str) -> bool:
        return provider in providers_at_hand(self._trust, keys_here(self._trust))

    async def run_job(self, order: JobOrder, record: Recorder) -> Job:
        run = order.ticket.run
        async with self._stations.take("agents", run, order.name, order.timeout, order.lane) as at:
            ready = await health.pause_for(order) or await self._prepare(order, at)
            if isinstance(ready, Failure):
                await record(order.ticket, job := order.job(failure=ready, called=False))
                return job
            lease = await self._work(order, at, Lease.of(order, self.owner, ready))
            job = await collect(at.slot, lease, self._trust)
            await record(order.ticket, job)
            if order.keep_worktree and not (job.failure and job.failure.kind == "limit"):
                at.slot.write_lease(lease.model_copy(update={"kept_at": job.tip}))
            else:
                await give_back(at.slot, lease)
            return job

    async def run_check(self, order: CheckOrder) -> Check:
        run = order.ticket.run
        async with self._stations.take("checks", run, order.name, order.timeout) as at:
            began = time.monotonic()
            status, code, output = await self._check(order, at)
            return Check(
                name=order.name,
                commit=order.commit,
                tree=order.tree,
                command=order.command,
                status=status,
                exit_code=code,
                output=output,
                seconds=time.monotonic() - began,
            )

    async def run_commit_hooks(
        self, settings: Settings, parent: Oid, tree: Oid, message: str
    ) -> tuple[Oid, str]:
        """The tree and the message as the user's commit hooks leave them."""
        hooks = await CommitHooks.of(self.repo)
        if not hooks.names:
            return tree, message
        limit = settings.limits.check_timeout
        async with self._stations.take("checks", self.owner, "commit-hooks", limit) as at:
            return await hooks.run(at, Setup.of(settings), parent, tree, message)

    async def stop(self, ticket: Ticket) -> None:
        """Here a job ends with the call that runs it."""

    async def recover(self, record: Recorder) -> None:
        troubles = []
        async for slot, lease in self._stations.pool.reclaim(self.owner):
            if not lease.kept_at:
                try:
                    await record(lease.ticket, await collect(slot, lease, self._trust))
                    await give_back(slot, lease)
                except UncollectedError as trouble:
                    troubles.append(trouble)
        if troubles:
            raise troubles[0]

    async def _check(self, order: CheckOrder, at: Station) -> tuple[CheckStatus, int | None, str]:
        try:
            await at.prepare(order.commit, order.setup)
        except SetupError as error:
            return "setup-failed", error.exit_code, str(error)
        at.bare_bench.log(f"$ {order.command}")
        bench = at.bench([order.command])
        try:
            code = await bench.execute(["sh", "-c", order.command])
        except TimeoutError:
            return "timeout", None, bench.last_output()
        if code in _SHELL_CANNOT_RUN:
            return "not-found", code, bench.last_output()
        return "failed" if code else "passed", code, bench.last_output()

    async def _prepare(self, order: JobOrder, at: Station) -> Provided | Failure:
        worktree = at.slot.worktree
        # Setup would trip over conflict markers, so a mediator's runs on one side of the merge.
        mediates = order.role == "mediate"
        sides = (await self.repo.store.read_commit(order.start)).parents if mediates else ()
        try:
            first = sides[0] if sides else order.partial or order.start
            has_extras = await at.prepare(first, order.setup)
            if sides:
                await worktree.present_conflict(sides[0], sides[1], order.start)
            return await note_provided(worktree) if has_extras else Provided()
        except (SetupError, GitError, OSError) as error:
            return Failure(kind="setup", detail=at.bare_bench.redact(str(error)))

    async def _work(self, order: JobOrder, at: Station, lease: Lease) -> Lease:
        """Run the agent, with the lease on disk always saying how far it has come."""
        engine = engine_for(order.engine, order.command, self._trust, self.repo.checkout)
        words = order.command.command if order.command else ()
        state = own_state(engine, at.bare_bench.env).paths
        # A user's own command may write what it likes in a read-only role: that is thrown away.
        bench = at.bench(words, state, read_only=order.read_only and not order.command)
        bench.keys = keys_here(self._trust)
        bench.env = {
            **bench.env,
            **{name: key for name, key in bench.keys.items() if name in self._trust.pass_env},
            **order.variables(),
            "CYBERINE_PROMPT_FILE": str(prompt_file(bench.scratch)),
        }
        began = time.monotonic()

        def save(**outcome: object) -> Lease:
            so_far = {"usage": bench.usage, "seconds": time.monotonic() - began, **outcome}
            job = lease.job.model_copy(update=so_far)
            current = lease.model_copy(update={"job": job, "activity": bench.activity})
            at.slot.write_lease(current)
            return current

        save()
        try:
            with Throttle(save, _NEWS_SECONDS) as bench.on_change:
                answer, failure = await run_agent(engine, order, bench, at.slot.worktree)
        except BaseException:
            save()
            raise
        save(answer=answer, failure=failure)
        called = not (failure and failure.kind == "missing")
        return save(answer=answer, failure=await health.report(order, failure), called=called)
