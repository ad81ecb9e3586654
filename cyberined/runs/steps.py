"""The three steps that every mode is built from (job, check and merge), and who does a job.

Each is recorded in the run's ref when it ends, and is answered from there if it is asked for
again. So resuming a run is calling its mode once more.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

from cyberined.git.commits import MergedTree, commit_tree, independent, latest_subjects, tree_of
from cyberined.git.store import set_ref
from cyberined.model.base import now
from cyberined.model.commit_message import from_task
from cyberined.model.engine import READ_ONLY_ROLES, Role
from cyberined.model.names import LANES, Oid, lane_name
from cyberined.model.plan import Chunk
from cyberined.model.request import Request
from cyberined.model.run import Run, RunConfig, State
from cyberined.model.settings import Settings, UserOnlySettings
from cyberined.model.steps import (
    CheckResult,
    CheckSpec,
    JobResult,
    JobSpec,
    MergeResult,
    Prompt,
    Setup,
    StepResult,
    key_of,
)
from cyberined.prompts import render
from cyberined.runs.budget import Budget
from cyberined.runs.journal import Journal, StepCache
from cyberined.text import escape_controls
from cyberined.workers.base import Worker
from cyberined.workers.local import LocalWorker
from cyberined.workers.temporal import dispatcher
from cyberined.workspace.collect import pin
from cyberined.workspace.hooks_and_drivers import NewCommit

_MAX_TURNS_EACH = 4
T = TypeVar("T", bound=StepResult)


class EngineAttempt(NamedTuple):
    engine: str
    not_before: datetime | None = None


def next_attempt(
    engines: Sequence[str], so_far: Sequence[JobResult], patience: float
) -> EngineAttempt | None:
    """An engine that has not had a turn; else the first to come back; None if none will in time."""
    latest = {job.engine: job for job in so_far}
    if fresh := [engine for engine in engines if engine not in latest]:
        return EngineAttempt(fresh[0])
    returning = [
        EngineAttempt(engine, job.failure.resets_at)
        for engine, job in latest.items()
        if job.failure
        and job.failure.kind == "limit"
        and job.failure.resets_at
        and job.failure.resets_at - job.started < timedelta(seconds=job.seconds + patience)
        and sum(other.engine == engine for other in so_far) < _MAX_TURNS_EACH
    ]
    return min(
        returning,
        key=lambda engine_attempt: engine_attempt.not_before or datetime.max,
        default=None,
    )


class Steps:
    def __init__(self, journal: Journal, request: Request, trust: UserOnlySettings) -> None:
        self.journal, self.request, self.trust = journal, request, trust
        self.repo, self.git = journal.repo, journal.repo.git
        self.here = LocalWorker(self.repo, trust, self.settings.limits.agents, self.run.id)
        self.worker: Worker = self.here
        if self.brief.on_workers and trust.temporal:
            self.worker = dispatcher(
                self.here, trust.temporal, self.run.request, self.brief.base, journal
            )
        self._cache, self._budget = StepCache(journal), Budget(journal, self.worker)

    @property
    def run(self) -> Run:
        return self.journal.run

    @property
    def brief(self) -> RunConfig:
        assert self.run.brief, "a refused request has no steps"
        return self.run.brief

    @property
    def settings(self) -> Settings:
        return self.brief.settings

    @property
    def _setup(self) -> Setup | None:
        return Setup.of(self.settings, self.brief.start)

    async def job(
        self,
        name: str,
        role: Role,
        engines: Sequence[str],
        start: Oid,
        prompt: Prompt,
        *,
        given: Sequence[object] = (),
        message: str | None = None,
        lane: str | None = None,
        chunk: Chunk | None = None,
        keep_worktree: bool = False,
        has_rivals: bool = False,
        patience: float | None = None,
    ) -> JobResult:
        """Have the first engine work, and the others take over if it is unavailable.

        `given` is whatever, beside `start`, makes this job a new one. `patience` is how long it may
        wait for a usage limit to end.
        """
        limits = self.settings.limits
        judges = role in READ_ONLY_ROLES or role == "synthesize"

        if role in ("implement", "synthesize") and chunk is None:
            subjects = await latest_subjects(self.git, self.brief.base)
            prompt = prompt.followed_by(render("commit_style", subjects=subjects))

        def order_for(engine_attempt: EngineAttempt, key: str, partial: Oid | None) -> JobSpec:
            return JobSpec(
                ticket=self._cache.ticket(key),
                name=name,
                role=role,
                engine=engine_attempt.engine,
                command=self.settings.command_of(engine_attempt.engine),
                start=start,
                partial=partial,
                prompt=prompt.followed_by(render("takeover")) if partial else prompt,
                message=message or from_task(self.request.title, self.request.task),
                setup=self._setup,
                timeout=limits.judge_timeout if judges else limits.timeout,
                lane=lane,
                chunk=chunk.id if chunk else None,
                files=chunk.owns_files if chunk else (),
                keep_worktree=keep_worktree,
                has_rivals=has_rivals,
                commands=tuple(filter(None, [self.settings.check])),
            )

        attempts: list[JobResult] = []
        # Each time that the user asks to try again, every engine gets a new turn.
        turns: list[JobResult] = []
        while not attempts or attempts[-1].was_unavailable:
            key = key_of("job", name, start, len(attempts), *given)
            job = await self._cache.recall(key, JobResult)
            is_of_this_attempt = job is None or self._cache.is_of_this_attempt(key)
            if job is None:
                engine_attempt = next_attempt(engines, turns, patience or limits.reset_timeout)
                if engine_attempt is None:
                    break
                partial = attempts[-1].commit if attempts and role != "mediate" else None
                job = await self._work(order_for(engine_attempt, key, partial), engine_attempt)
            attempts.append(job)
            if is_of_this_attempt:
                turns.append(job)
        return attempts[-1]

    async def check(self, name: str, commit: Oid, *, again: object = None) -> CheckResult | None:
        """None if the run has no check. A tree is checked once, and once more per `again`."""
        command = self.settings.check
        if command is None:
            return None
        tree = await tree_of(self.git, commit)
        inputs = ("check", tree, command, self.settings.setup, again)

        async def run() -> CheckResult:
            order = CheckSpec(
                ticket=self._cache.ticket(key_of(*inputs)),
                name=name,
                commit=commit,
                tree=tree,
                command=command,
                setup=self._setup,
                timeout=self.settings.limits.check_timeout,
            )
            return await self.worker.run_check(order)

        return await self.once(inputs, CheckResult, run)

    async def merge(self, name: str, commits: Sequence[Oid], message: str) -> MergeResult:
        """One commit that holds them all, or the first conflict."""
        tips = await independent(self.git, commits)
        if len(tips) == 1:
            return MergeResult(name=name, commit=tips[0])
        return await self.once(
            ("merge", *tips), MergeResult, lambda: self._merge(name, tips, message)
        )

    async def merge_trees(self, ours: Oid, theirs: Oid) -> MergedTree:
        limit = self.settings.limits.check_timeout
        return await self.here.merge_trees(ours, theirs, self._setup, limit)

    async def run_commit_hooks(self, commit: NewCommit) -> tuple[Oid, str]:
        limit = self.settings.limits.check_timeout
        return await self.here.run_commit_hooks(commit, self._setup, limit)

    async def amend(self, name: str, commit: Oid, tree: Oid) -> Oid:
        """Return a commit of the tree that takes another's place. A resume gets the same one."""

        async def make() -> MergeResult:
            old = await self.repo.store.read_commit(commit)
            parents, message = old.parents, old.message
            if commit in (self.brief.start, self.run.contest and self.run.contest.start):
                parents, message = (commit,), from_task(self.run.title, self.request.task)
            new = await commit_tree(
                self.git, tree, parents, self.journal.secrets.redact_text(message)
            )
            await self.keep(f"{name}-amended", new)
            return MergeResult(name=f"{name}-amended", commit=new)

        return (await self.once(("amend", commit, tree), MergeResult, make)).commit

    async def once(
        self, inputs: Sequence[object], kind: type[T], produce: Callable[[], Awaitable[T]]
    ) -> T:
        return await self._cache.once(key_of(*inputs), kind, produce)

    async def enter(self, state: State) -> None:
        await self.journal.set(state, state=state)

    async def recover(self, *, workers_too: bool = True) -> None:
        """Record the jobs whose calls were interrupted. Those on workers are stopped for that."""
        await (self.worker if workers_too else self.here).recover(self._cache.record_job)

    async def keep(self, name: str, commit: Oid) -> str:
        return await pin(self.repo, self.run.id, name, commit)

    async def move_lane(self, lane: str, commit: Oid) -> None:
        await set_ref(self.repo.store, LANES + lane_name(self.run.id, lane), commit)

    async def _work(self, order: JobSpec, engine_attempt: EngineAttempt) -> JobResult:
        who = order.name if order.name == order.engine else f"{order.name}: {order.engine}"
        if engine_attempt.not_before:
            until = f"{engine_attempt.not_before.astimezone():%H:%M:%S}"
            await self.journal.note(f"{who} waits for its usage limit to end at {until}")
            await asyncio.sleep((engine_attempt.not_before - now()).total_seconds())

        async def work() -> JobResult:
            await self.journal.note(f"{who} starts")
            return await self.worker.run_job(order, self._cache.record_job)

        return await self._budget.spend_on(order.ticket, work)

    async def _merge(self, name: str, tips: list[Oid], message: str) -> MergeResult:
        """In pairs, round by round: adding one at a time would go over the whole tree for each."""
        pending, conflicts = deque(tips), list[str]()
        while len(pending) > 1 and not conflicts:
            pair = [pending.popleft(), pending.popleft()]
            result = await self.merge_trees(*pair)
            conflicts = [escape_controls(path) for path in result.conflicts]
            if pending and not conflicts:  # only a stepping stone, so git need not be started
                pending.append(await self.repo.store.write_commit(result.tree, pair, message))
        whole = await commit_tree(self.git, result.tree, pair if conflicts else tips, message)
        await self.keep(name, whole)
        return MergeResult(name=name, commit=whole, conflicts=(*conflicts,), remaining=(*pending,))


async def engines_for(role: Role, steps: Steps, authors: Collection[str] = ()) -> list[str]:
    """The fleet, best first: one that has not let this run down, and did not write the work."""
    settings = steps.settings
    if chosen := getattr(settings.roles, role):
        return [chosen]
    attempts = [job for job in await steps.journal.outcomes(JobResult) if job.role == "implement"]
    broken = {job.engine for job in attempts} - {job.engine for job in attempts if job.ok}
    own = settings.swarm_fleet if steps.run.mode == "swarm" else settings.fleet
    fleet = dict.fromkeys((*own, *settings.fleet, *settings.swarm.fleet))
    return sorted(fleet, key=lambda engine: (engine in broken, engine in authors))
