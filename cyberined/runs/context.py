"""What the modes, the judging and the landing are given: one run, and the means to work on it."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from cyberined.config.files import read_user_settings
from cyberined.git.command import Git
from cyberined.git.commits import tree_of
from cyberined.git.repository import Repository
from cyberined.git.store import set_ref
from cyberined.model.agent_answers import LastMessage, read_last_message
from cyberined.model.base import evolve
from cyberined.model.engine import READ_ONLY_ROLES, Role, Session
from cyberined.model.names import LANES, Oid, lane_name
from cyberined.model.request import Request, parse_request
from cyberined.model.result import Result
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED, Candidate
from cyberined.model.settings import Settings, UserOnlySettings
from cyberined.model.states import Stage
from cyberined.model.steps import CheckResult, FollowUp, JobResult, Prompt, key_of, latest_check_of
from cyberined.model.work import Cause, Turn, Work
from cyberined.prompts import render
from cyberined.runs.item_context import context_of
from cyberined.runs.jobs import task_prompt, workers_for
from cyberined.runs.journal import Journal
from cyberined.runs.steps import Steps
from cyberined.workspace.checkout_files import secrets_of
from cyberined.workspace.collect import pin


@dataclass(frozen=True)
class RunContext:
    journal: Journal
    request: Request
    user_only: UserOnlySettings
    steps: Steps

    @classmethod
    async def of(cls, journal: Journal) -> "RunContext":
        repo, user_only = journal.repo, read_user_settings().user_only
        commit = await repo.store.read_commit(journal.run.request)
        request = parse_request(commit.message, admitted=True)
        request = replace(request, context=await context_of(repo, journal.run))
        journal.secrets = await secrets_of(repo, user_only)
        workers = workers_for(repo, journal.run, user_only, journal)
        return cls(journal, request, user_only, Steps(journal, request, *workers))

    @property
    def repo(self) -> Repository:
        return self.journal.repo

    @property
    def git(self) -> Git:
        return self.repo.git

    @property
    def run(self) -> Run:
        return self.journal.run

    @property
    def work(self) -> Work:
        return self.run.work

    @property
    def result(self) -> Result:
        """The run's result, for code that runs only once there is one."""
        return self.run.decided

    @property
    def config(self) -> RunConfig:
        return self.run.config

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def may_check_ahead(self) -> bool:
        """Whether a check may start early, beside others. On workers, that would take a slot."""
        return not self.config.on_workers and self.settings.limits.agents > 1

    async def update(self, event: str, change: Callable[[Run], Run]) -> None:
        await self.journal.update(event, change)

    async def update_work(self, event: str, change: Callable[[Work], Work]) -> None:
        await self.update(event, lambda run: evolve(run, work=change(run.work)))

    async def update_result(self, event: str, change: Callable[[Result], Result]) -> None:
        await self.update(event, lambda run: run.with_result(change(run.decided)))

    async def enter(self, stage: Stage) -> None:
        await self.update(stage, lambda run: run.enter(stage))

    def prompt(
        self,
        name: str,
        schema: dict[str, Any] | None = None,
        to: str | None = None,
        **values: object,
    ) -> Prompt:
        return task_prompt(self.run, self.request, name, schema, to, **values)

    def follow_up(self, engine: str, session: Session | None, news: Prompt) -> FollowUp | None:
        """Make a prompt of only the news, if the engine has a session that holds all before."""
        if session is None:
            return None
        return FollowUp(
            engine, session, news.followed_by(self.prompt("turn_ending", in_full=False))
        )

    def last_message(self, job: JobResult) -> LastMessage:
        is_command = self.settings.is_plain_command(job.engine)
        # The error of a command quotes the end of its output.
        output = job.failure.detail.partition(": ")[2] if job.failure and is_command else ""
        return read_last_message(job.answer or output, self.request.task, is_log=is_command)

    async def last_turn_of(self, work: Candidate) -> JobResult | None:
        """Find the job that left the work as it is. Later jobs may have been discarded."""
        for job in reversed(await self.journal.results(JobResult)):
            has_ended = not job.failure or job.failure.kind == "timeout"
            if (
                job.name == work.name
                and job.ref == (work.ref if work.commit else None)
                and has_ended
            ):
                return job
        return None

    async def first_attempt(self, name: str, start: Oid) -> JobResult | None:
        """Find a competitor's finished first job, whatever its prompt was made from.

        A job's key changes with the values of its prompt, which differ between releases. Items are
        left out: no earlier release stored any, and a restarted item has had several first jobs.
        """
        jobs = [] if self.run.item else await self.journal.results(JobResult)
        own = (job for job in jobs if (job.name, job.start, job.turn) == (name, start, 1))
        return next((job for job in own if job.ok), None)

    async def with_artifacts(self, prompt: Prompt, work: Candidate) -> Prompt:
        """Add to a prompt the artifacts of a piece of work's authors, and those of its check."""
        result, tree = self.run.result, await tree_of(self.git, work.commit or self.config.start)
        author = result.choice.winner if result and work.name == MERGED else work.name
        rivals = {one.name for one in self.work.candidates} - {author}
        jobs = await self.journal.results(JobResult)
        own = (job for job in jobs if job.role not in READ_ONLY_ROLES and job.name not in rivals)
        check = latest_check_of(await self.journal.results(CheckResult), tree)
        left = [*(("author", job.artifacts) for job in own), ("check", check and check.artifacts)]
        named = (evolve(one, step=by) for by, some in left if some for one in some.files)
        if not (files := tuple({one.name: one for one in named}.values())):
            return prompt
        digest = key_of(*((one.name, one.size) for one in files))
        return prompt.followed_by(Prompt(text="", artifacts=files, digest=digest))

    async def authors(self) -> set[str]:
        """Name the engines whose edits are in the run."""
        jobs = await self.journal.results(JobResult)
        return {job.engine for job in jobs if job.role == "implement" and job.commit}

    async def keep(self, name: str, commit: Oid) -> str:
        """Keep a commit under the run's results, and return its ref."""
        return await pin(self.repo, self.run.id, name, commit)

    async def move_lane(self, lane: str, commit: Oid) -> None:
        await set_ref(self.repo.store, LANES + lane_name(self.run.id, lane), commit)

    async def engines_for(self, role: Role, authors: Collection[str] = ()) -> list[str]:
        """List the engines for a role: first those that have not failed, and are not authors."""
        settings = self.settings
        if chosen := getattr(settings.roles, role):
            return [chosen]
        jobs = [job for job in await self.journal.results(JobResult) if job.role == "implement"]
        broken = {job.engine for job in jobs} - {job.engine for job in jobs if job.ok}
        own = settings.swarm_fleet if self.run.mode == "swarm" else settings.fleet
        fleet = dict.fromkeys((*own, *settings.fleet, *settings.swarm.fleet))
        return sorted(fleet, key=lambda engine: (engine in broken, engine in authors))


@asynccontextmanager
async def open_context(journal: Journal) -> AsyncIterator[RunContext]:
    """Yield a run's context, and end its background steps on exit."""
    ctx = await RunContext.of(journal)
    async with ctx.steps.running():
        yield ctx


def turn_for(name: str, cause: Cause, **evidence: object) -> Turn:
    prompt = render("turn_evidence", None, cause=cause, **evidence)
    if isinstance(failure := evidence.get("failure"), CheckResult) and failure.artifacts:
        prompt = evolve(prompt, artifacts=failure.artifacts.files)
    return Turn(name=name, cause=cause, evidence=prompt)
