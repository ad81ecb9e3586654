"""The three steps that every mode is built from: job, check and merge.

Each is recorded in the run's ref when it ends, under a key made of its inputs, and is answered from
there if it is asked for again. So resuming a run is calling its mode once more.
"""

import asyncio
import shlex
from asyncio import Task
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from cyberined.git.changelogs import with_changelogs_merged
from cyberined.git.commits import (
    MergedTree,
    commit_tree,
    graft,
    independent,
    latest_subjects,
    tree_of,
)
from cyberined.model.base import evolve
from cyberined.model.check_reply import CheckReply
from cyberined.model.commit_message import from_task
from cyberined.model.engine import TEMPORARY, Role
from cyberined.model.names import Oid
from cyberined.model.pause import Pause
from cyberined.model.plan import Chunk
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.states import Failed, Held, StopError
from cyberined.model.steps import (
    CheckResult,
    CheckSpec,
    FollowUp,
    Incremental,
    JobResult,
    JobSpec,
    MergeResult,
    Prompt,
    Setup,
    StepId,
    StepResult,
    describe_call,
    key_of,
)
from cyberined.prompts import render
from cyberined.runners.records import GO_ON_VARIABLE
from cyberined.runs.agent_checks import AgentChecks
from cyberined.runs.budget import Budget
from cyberined.runs.jobs import job_spec
from cyberined.runs.journal import Journal, StepCache
from cyberined.runs.known_results import KnownResults, shared_key
from cyberined.runs.lessons import read_lessons
from cyberined.runs.pauses import announce, wait_out
from cyberined.runs.spending import budget_pause, note_cost
from cyberined.system.tasks import in_thread, task_group
from cyberined.text import escape_controls, utf8_safe
from cyberined.workers.base import Worker
from cyberined.workers.local import LocalWorker
from cyberined.workers.pauses import machine_pause, pause_of
from cyberined.workspace.collect import pin
from cyberined.workspace.hooks_and_drivers import NewCommit

T = TypeVar("T", bound=StepResult)
V = TypeVar("V")


class Steps:
    """Runs and records one run's steps. Hooks and merge drivers always run on `local`."""

    def __init__(
        self, journal: Journal, request: Request, worker: Worker, local: LocalWorker
    ) -> None:
        self.worker, self._local = worker, local
        self._journal, self._request = journal, request
        self._repo, self._git = journal.repo, journal.repo.git
        self._cache, self._budget = StepCache(journal), Budget(journal, worker)
        self._known = KnownResults(journal.repo)
        self._tasks: asyncio.TaskGroup
        self._background: dict[object, Task[Any]] = {}
        self._ahead: Task[object] | None = None
        self._agents_starting, self._agents_started = 0, asyncio.Event()
        self._jobs_at_work = 0
        self.before_pause: Callable[[], Awaitable[None]] | None = None
        """Called before a job waits for an engine, to release what other runs may need."""
        self.reply_to_agent: Callable[[str, Oid], Coroutine[Any, Any, CheckReply]] = _no_reply
        """Answers `cyberine check`, given the job's name and a commit of its files."""

    async def job(
        self,
        name: str,
        role: Role,
        engines: Sequence[str],
        start: Oid,
        prompt: Prompt,
        *,
        variant: Sequence[object] = (),
        partial: Oid | None = None,
        turn: int = 1,
        follow_up: FollowUp | None = None,
        message: str | None = None,
        lane: str | None = None,
        chunk: Chunk | None = None,
        keep_worktree: bool = False,
        has_rivals: bool = False,
        waits_out: Callable[[Pause], bool] = lambda _: True,
    ) -> JobResult:
        """Have the first engine do a job, and the others take over if it is unavailable.

        `variant` tells apart jobs with the same name, start and prompt, such as a repeat that the
        user has asked for. `partial` is work on top of `start` to go on from. A call that was cut
        off is gone on from. If all engines are paused, the job waits while `waits_out` holds.
        """
        if self._ahead and self._ahead is not asyncio.current_task():
            await asyncio.wait([self._ahead])
        if role in ("implement", "synthesize") and chunk is None:
            prompt = prompt.followed_by(
                await self.shared(("style", self._config.base), self._commit_style)
            )

        def spec_for(engine: str, key: str) -> JobSpec:
            spec = job_spec(
                self._config,
                self._request,
                self._cache.new_id(key),
                name=name,
                role=role,
                engine=engine,
                start=start,
                prompt=prompt,
            )
            goes_on = follow_up if follow_up and follow_up.engine == engine else None
            return evolve(
                spec,
                partial=partial,
                turn=turn,
                session=goes_on.session if goes_on else None,
                follow_up=goes_on.prompt if goes_on else None,
                message=message or spec.message,
                lane=lane,
                chunk=chunk.id if chunk else None,
                files=chunk.owns_files if chunk else (),
                keep_worktree=keep_worktree,
                has_rivals=has_rivals,
            )

        # An item that starts again must not get its last answers back, even on the same commit.
        if (item := self._journal.run.item) and item.began:
            variant = [*variant, item.began.isoformat()]
        calls: list[JobResult] = []
        in_this_attempt: list[JobResult] = []  # each attempt may call every engine anew
        cut_off: list[JobResult] = []
        # A job stays the same one when its run moves to the target's tip.
        moved = self._journal.run.work.moved
        first_start, first_partial = (
            moved.get(start, start),
            partial and moved.get(partial, partial),
        )
        while not calls or calls[-1].was_unavailable:
            key = key_of(
                "job", name, first_start, len(calls), *variant, prompt.digest, first_partial
            )
            record = await self._cache.get(key)
            job = record.outcome if record else None
            # A job that changed nothing runs again if the run has moved to a newer commit.
            if isinstance(job, JobResult) and (job.start == start or job.commit):
                cut_off += self._interrupted(key, job.engine, prompt)
            elif engine := await self._next_engine(engines, in_this_attempt, waits_out):
                cut_off += self._interrupted(key, engine, prompt)
                job = await self._run_job(await self._going_on(spec_for(engine, key), cut_off))
            else:
                break
            calls.append(job)
            cut_off.append(job)
            if (
                record is None
                or job is not record.outcome
                or record.attempt == self._journal.run.attempt
            ):
                in_this_attempt.append(job)
        return await self._put_on(start, calls[-1])

    async def check(
        self,
        name: str,
        commit: Oid,
        *,
        again: object = None,
        files: Sequence[str] = (),
        is_baseline: bool = False,
        is_trial: bool = False,
        goes_on: bool = False,
        built_on: Sequence[Oid] = (),
    ) -> CheckResult | None:
        """Run the check, if there is one. A tree is checked once, and once more per `again`.

        With `files`, only those test files run, provided that `check_files` is set. With `goes_on`,
        test runners that have run all their tests exit 0 even if some failed, and the check is a
        trial. With `built_on`, it may use the build caches of the first commit's own check, and the
        object files of the others' and of the start's.
        """
        settings = self._config.settings
        if (command := settings.check) is None:
            return None
        is_trial = is_trial or goes_on
        may_land = not (files or is_trial)  # the other trees are made only to try tests on them
        if files := files if settings.check_files else ():
            # With `./`, a name that starts with a dash cannot become a flag.
            arguments = (f"./{file}" if file.startswith("-") else file for file in files)
            command = f"set -- {shlex.join(arguments)}; {settings.check_files}"
        if goes_on:
            command = f"export {GO_ON_VARIABLE}=1; {command}"
        tree = await tree_of(self._git, commit)
        trusted = self._config.start if again is None or is_trial else None
        inputs = self._check_inputs(tree, command, again)
        caches = Incremental(trusted=trusted, saves=may_land)
        if trusted and built_on and await tree_of(self._git, built_on[0]) != tree:
            # A file that a reused `setup` has made would look older than the build that used it.
            takes_build = bool(files) and not settings.setup_inputs
            others = (*built_on[1:], trusted)
            caches = Incremental(trusted=built_on[0], objects_of=others, takes_build=takes_build)
            # A check that has used the caches of unlanded work must never allow a landing.
            may_land, is_trial = False, is_trial or not files
            inputs.append("on the work's own build")

        async def run() -> CheckResult:
            spec = CheckSpec(
                step_id=self._cache.new_id(key_of(*inputs)),
                name=name,
                commit=commit,
                tree=tree,
                command=command,
                setup=self._setup,
                timeout=settings.limits.check_timeout,
                report=settings.check_report,
                is_baseline=is_baseline,
                keeps_artifacts=may_land and not is_baseline,
                incremental=caches if settings.incremental else None,
            )
            check = await self.worker.run_check(spec)
            # A pass that names no tests is shared too, or each run would repeat the check.
            if not (files or is_trial) and (check.ok or (check.tests and check.status == "failed")):
                await in_thread(self._known.put, self._shared_key(tree), check)
            return evolve(check, files=tuple(map(utf8_safe, files)), is_trial=is_trial)

        return await self.once(inputs, CheckResult, run)

    async def known_check(self, commit: Oid) -> CheckResult | None:
        """Return any run's recent check of the tree.

        A user who tries again may have changed the machine. Then only a pass still counts, and not
        for the run's own start.
        """
        known = await in_thread(self._known.get, self._shared_key(await tree_of(self._git, commit)))
        still_counts = known and known.passes_every_test and commit != self._config.start
        return known if still_counts or self._journal.run.attempt == 1 else None

    async def baseline_check(self, commit: Oid) -> CheckResult | None:
        """Return a known check of a commit with no agent's work in it, or else check it.

        Runs that start together share one check.
        """
        settings, key = self._config.settings, self._shared_key(await tree_of(self._git, commit))
        if (known := await self.known_check(commit)) or settings.check is None:
            return known
        seconds = 0 if self._journal.run.attempt > 1 else settings.limits.check_timeout
        async with self._known.finding_out(key, seconds):
            known = await self.known_check(commit)
            return known or await self.check("check-at-start", commit, is_baseline=True)

    async def adopt_check(self, name: str, commit: Oid, other: Journal) -> None:
        """Record as this run's own the check of the commit's tree, if it passed in another run."""
        inputs = self._check_inputs(await tree_of(self._git, commit), self._config.settings.check)
        record = await StepCache(other).get(key_of(*inputs))
        if record and isinstance(check := record.outcome, CheckResult) and check.ok:
            adopted = evolve(check, name=name, commit=commit, artifacts=None)
            await self.once(inputs, CheckResult, lambda: asyncio.sleep(0, adopted))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Allow background work, which ends with this context. An error in it is raised here."""
        async with task_group() as self._tasks:
            try:
                yield
            finally:
                for task in self._background.values():
                    task.cancel()

    def in_background(self, key: object, work: Callable[[], Coroutine[Any, Any, V]]) -> Task[V]:
        """Start work that may be awaited later. It is started once for each key."""
        if key not in self._background:
            self._background[key] = self._tasks.create_task(work())
        return self._background[key]

    async def call_ahead(self, jobs: Callable[[], Coroutine[Any, Any, object]]) -> None:
        """Start jobs that are expected to be asked for. Later jobs wait, and may get their answers.

        They go on in the background, unless `recover` stops them.
        """
        if self._ahead:
            await asyncio.wait([self._ahead])
        self._ahead = self.in_background(object(), jobs)

    async def shared(self, key: object, work: Callable[[], Coroutine[Any, Any, V]]) -> V:
        """Await background work that others may need too, even if this caller is cancelled."""
        return await asyncio.shield(self.in_background(key, work))

    def pause_of(self, engines: Sequence[str]) -> Pause | None:
        """Return what a job must wait for, if all of these engines are paused."""
        # A run that began on workers goes on here if the user no longer has any.
        return pause_of(evolve(self._config, on_workers=self.worker is not self._local), engines)

    async def agents_have_started(self) -> None:
        """Wait until the jobs that were asked for together have all gone to the worker."""
        await self._agents_started.wait()

    async def merge(self, name: str, commits: Sequence[Oid], message: str) -> MergeResult:
        """Merge the commits into one, or stop at the first conflict."""
        tips = await independent(self._git, commits)
        if len(tips) == 1:
            return MergeResult(name=name, commit=tips[0])
        return await self.once(
            ("merge", *tips), MergeResult, lambda: self._merge(name, tips, message)
        )

    async def amend(self, name: str, commit: Oid, tree: Oid) -> Oid:
        """Commit the tree with the commit's parents and message. A resume gets the same id."""
        run, old = self._journal.run, await self._repo.store.read_commit(commit)
        parents, message = old.parents, old.message
        if commit in (run.config.start, run.work.contest and run.work.contest.start):
            parents, message = (commit,), from_task(run.title, self._request.task)
        inputs = ("amend", commit, tree)
        return await self.commit_once(inputs, f"{name}-amended", tree, parents, message)

    async def commit_once(
        self, inputs: Sequence[object], name: str, tree: Oid, parents: Sequence[Oid], message: str
    ) -> Oid:
        """Make a commit and keep it under the run's results, unless these inputs have made one."""

        async def make() -> MergeResult:
            redacted = self._journal.secrets.redact_text(message)
            new = await commit_tree(self._git, tree, parents, redacted)
            await pin(self._repo, self._journal.run.id, name, new)
            return MergeResult(name=name, commit=new)

        return (await self.once(inputs, MergeResult, make)).commit

    async def rebase(self, commit: Oid, base: Oid, onto: Oid) -> MergeResult:
        """Make one commit on `onto` of what has changed since `base`. A resume gets the same id."""

        async def make() -> MergeResult:
            old = await self._repo.store.read_commit(commit)
            merged = await self.merge_trees(await graft(self._git, onto, base), commit)
            new = await commit_tree(self._git, merged.tree, [onto, *old.parents[1:]], old.message)
            await pin(self._repo, self._journal.run.id, "rebase", new)
            conflicts = tuple(map(escape_controls, merged.conflicts))
            return MergeResult(name="rebase", commit=new, conflicts=conflicts)

        if commit == base:
            return MergeResult(name="rebase", commit=onto)
        return await self.once(("rebase", commit, onto), MergeResult, make)

    async def once(
        self, inputs: Sequence[object], kind: type[T], produce: Callable[[], Awaitable[T]]
    ) -> T:
        """Run and record any other step, unless one with these inputs is recorded."""
        return await self._cache.get_or_run(key_of(*inputs), kind, produce)

    async def merge_trees(self, ours: Oid, theirs: Oid) -> MergedTree:
        limit = self._config.settings.limits.check_timeout
        merged = await self._local.merge_trees(ours, theirs, self._setup, limit)
        return await with_changelogs_merged(self._git, merged)

    async def run_commit_hooks(self, commit: NewCommit) -> tuple[Oid, str]:
        limit = self._config.settings.limits.check_timeout
        return await self._local.run_commit_hooks(commit, self._setup, limit)

    async def recover(self, *, workers_too: bool = True) -> None:
        """Record the jobs whose calls were interrupted. Those on workers are stopped for that."""
        if self._ahead and self._ahead.cancel():
            await asyncio.wait([self._ahead])
        await (self.worker if workers_too else self._local).recover(self._record_job)

    async def _record_job(self, step: StepId, job: JobResult) -> None:
        await self._cache.record_job(step, job)
        note_cost(step.run, job)

    @property
    def _config(self) -> RunConfig:
        return self._journal.run.config

    @property
    def _setup(self) -> Setup | None:
        return Setup.of(self._config.settings, self._config.start)

    async def _commit_style(self) -> Prompt:
        base = self._journal.run.work.moved.get(self._config.base, self._config.base)
        return render("commit_style", subjects=await latest_subjects(self._git, base))

    def _check_inputs(self, tree: Oid, command: str | None, again: object = None) -> list[object]:
        settings = self._config.settings
        return ["check", tree, command, settings.setup, again, *settings.surroundings_key]

    def _shared_key(self, tree: Oid) -> str:
        return shared_key(tree, self._config.settings)

    async def _is_same_tree(self, one: Oid, other: Oid) -> bool:
        return await tree_of(self._git, one) == await tree_of(self._git, other)

    def _interrupted(self, key: str, engine: str, prompt: Prompt) -> list[JobResult]:
        """List the interrupted calls whose work the engine is to go on from.

        A plain command may be a script that would repeat half its edits. So it goes on only where
        the user has since acted on the run, and not after a crash that nobody has seen.
        """
        takes_all = not self._config.settings.is_plain_command(engine)
        return [
            job
            for attempt, job in self._cache.interrupted(key)
            if takes_all or (attempt, job.told) != (self._journal.run.attempt, prompt.told)
        ]

    async def _going_on(self, spec: JobSpec, cut_off: Sequence[JobResult]) -> JobSpec:
        """Have a job go on from the files of its calls that were cut off, and in their session.

        A session is told the user's instructions that it lacks, and no others. Any job is told
        what became of its work when the user tried again.
        """
        # A mediator's worktree is a merge in progress, which cannot be made from half its edits.
        if cut_off and spec.role != "mediate":
            last = cut_off[-1]
            if not await self._is_same_tree(
                (work := await self._put_on(spec.start, last)).tip, spec.partial or spec.start
            ):
                prompt = spec.prompt.followed_by(render("takeover"))
                spec = evolve(spec, partial=work.commit, prompt=prompt, doubts=work.doubts)
                spec = evolve(spec, session=None, follow_up=None)
            for job in cut_off:
                has_session = job.engine == spec.engine and job.session
                # A session knows nothing of what another call has written since.
                if has_session and await self._is_same_tree(job.tip, last.tip):
                    news = render("go_on", was_cut_off=True, has_moved=False, instructions=())
                    spec = evolve(spec, session=job.session, follow_up=news)
        so_far = self._journal.run.work
        is_on_first_base = not (so_far.began_at or spec.read_only or spec.role == "mediate")
        conflicts = so_far.conflicts if is_on_first_base else ()
        go_on = partial(render, "go_on", was_cut_off=False, conflicts=conflicts)
        has_moved = spec.start in so_far.moved and bool(spec.partial or spec.turn > 1)
        if has_moved or conflicts:
            news = go_on(has_moved=has_moved, instructions=())
            spec = evolve(spec, prompt=spec.prompt.followed_by(news))
        if not (spec.session and spec.follow_up):
            return spec
        jobs = [
            job for job in await self._journal.results(JobResult) if job.session == spec.session
        ]
        lacking = set(spec.prompt.told).difference(spec.follow_up.told, *(job.told for job in jobs))
        told = [one for one in self._journal.run.instructions if one.is_due and one.id in lacking]
        news = go_on(has_moved=any(job.start != spec.start for job in jobs), instructions=told)
        return evolve(spec, follow_up=spec.follow_up.followed_by(news))

    async def _put_on(self, start: Oid, job: JobResult) -> JobResult:
        """Return a job as if it had begun at `start`, to which its run may since have moved."""
        if job.start == start:
            return job
        commit = job.commit and (await self.rebase(job.commit, job.start, start)).commit
        return evolve(job, start=start, commit=commit)

    async def _next_engine(
        self, engines: Sequence[str], calls: Sequence[JobResult], waits_out: Callable[[Pause], bool]
    ) -> str | None:
        """Choose the first engine that is not paused, and wait for one if all are.

        Return None if the latest of the job's `calls` so far is to be its outcome.
        """
        dead = {job.engine for job in calls if job.failure and job.failure.kind not in TEMPORARY}
        engines = [engine for engine in engines if engine not in dead]

        def awaited() -> Pause | None:
            pause = self.pause_of(engines)
            return pause if pause and waits_out(pause) else None

        while pause := self.pause_of(engines):
            if not waits_out(pause):
                return None if calls else engines[0]  # its refusal is then recorded
            if self.before_pause:
                await self.before_pause()
            await wait_out(awaited, self._journal, is_idle=lambda: not self._jobs_at_work)
        return min(engines, key=lambda one: bool(self.pause_of([one])), default=None)

    async def _run_job(self, spec: JobSpec) -> JobResult:
        who = describe_call(spec.name, spec.engine, spec.turn)
        await wait_out(lambda: machine_pause(self._repo.git_dir) or budget_pause(), self._journal)
        # Lessons are added here, so that they are the latest, and are no part of the job's key.
        if not spec.read_only and (lessons := await read_lessons(self._repo.store)):
            spec = evolve(spec, prompt=spec.prompt.followed_by(render("lessons", lessons=lessons)))

        async def work(left: float | None) -> JobResult:
            self._agents_starting += 1
            try:
                await self._journal.update(f"{who} starts", _with_one_more_call)
            finally:
                self._agents_starting -= 1
            if not self._agents_starting:
                self._agents_started.set()
            within_budget = evolve(spec, max_cost_usd=left)
            return await self.worker.run_job(within_budget, self._record_job, checks.ask)

        checks = AgentChecks(self._git, self.in_background, partial(self.reply_to_agent, spec.name))
        self._jobs_at_work += 1
        result = None
        try:
            job = await self._budget.spend_on(spec.step_id, work)
            result = job.commit and await tree_of(self._git, job.commit)
        finally:
            self._jobs_at_work -= 1
            checks.stop_all_but(result)
        if pause := self.pause_of([spec.engine]):
            await announce(self._journal, pause)
        return job

    async def _merge(self, name: str, tips: list[Oid], message: str) -> MergeResult:
        """Merge in pairs, round by round: adding one at a time would read the tree for each."""
        pending, conflicts = deque(tips), list[str]()
        while len(pending) > 1 and not conflicts:
            pair = [pending.popleft(), pending.popleft()]
            result = await self.merge_trees(*pair)
            conflicts = [escape_controls(path) for path in result.conflicts]
            if pending and not conflicts:  # this commit is temporary, so git need not be started
                pending.append(await self._repo.store.write_commit(result.tree, pair, message))
        whole = await commit_tree(self._git, result.tree, pair if conflicts else tips, message)
        await pin(self._repo, self._journal.run.id, name, whole)
        return MergeResult(name=name, commit=whole, conflicts=(*conflicts,), remaining=(*pending,))


async def _no_reply(_name: str, _commit: Oid) -> CheckReply:
    return CheckReply.refusal("this job has no driver to ask")


def _with_one_more_call(run: Run) -> Run:
    if run.allowance.calls >= run.max_calls:
        raise StopError(Held(cause="allowance") if run.result else Failed(cause="allowance"))
    return run.count_call()
