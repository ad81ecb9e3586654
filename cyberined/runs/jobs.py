"""Describing a job, and choosing where it runs, also for a run that is not recorded."""

from typing import Any

from cyberined.git.repository import Repository
from cyberined.model.base import evolve
from cyberined.model.commit_message import from_task
from cyberined.model.engine import Role
from cyberined.model.names import Oid
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.run_config import RunConfig
from cyberined.model.selection import MERGED
from cyberined.model.settings import UserOnlySettings
from cyberined.model.steps import Incremental, JobSpec, Prompt, Setup, StepId, timeout_name
from cyberined.prompts import render
from cyberined.workers.base import Timeline, Worker
from cyberined.workers.local import LocalWorker
from cyberined.workers.temporal import create_dispatcher
from cyberined.workspace.workspace import log_notice


def task_prompt(
    run: Run,
    request: Request,
    name: str,
    schema: dict[str, Any] | None = None,
    to: str | None = None,
    **values: object,
) -> Prompt:
    """Render a prompt about the task, with what the user has told all agents, or the agent `to`."""
    told = [one for one in run.instructions if to == MERGED or one.name in (None, to)]
    prompt = render(
        name,
        schema,
        task=request.task,
        backlog=request.context,
        check=run.config.settings.check,
        setup=Setup.of(run.config.settings, run.config.start),
        limits=run.config.settings.limits,
        failing_at_start=run.work.failing_at_start,
        earlier_run=run.config.follows,
        instructions=told,
        **values,
    )
    return evolve(prompt, told=tuple(one.id for one in told))


def job_spec(
    config: RunConfig,
    request: Request,
    step_id: StepId,
    *,
    name: str,
    role: Role,
    engine: str,
    start: Oid,
    prompt: Prompt,
) -> JobSpec:
    """Describe a first turn, with the limits and the setup that the settings give its role."""
    settings, limits = config.settings, config.settings.limits
    caches = Incremental(trusted=config.start, for_agent=True)
    return JobSpec(
        step_id=step_id,
        name=name,
        role=role,
        engine=engine,
        command=settings.command_of(engine),
        start=start,
        prompt=prompt,
        message=from_task(request.title, request.task),
        setup=Setup.of(settings, config.start),
        timeout=getattr(limits, timeout_name(role)),
        attached=config.attached,
        commands=tuple(filter(None, [settings.check])),
        incremental=caches if settings.incremental else None,
    )


def workers_for(
    repo: Repository, run: Run, user_only: UserOnlySettings, timeline: Timeline | None = None
) -> tuple[Worker, LocalWorker]:
    """Return the worker for jobs and checks, and the one for hooks and merge drivers."""
    config = run.config
    notify = timeline.notice if timeline else log_notice
    local = LocalWorker(repo, user_only, config.settings.limits.agents, run.id, notify)
    if config.on_workers and user_only.temporal:
        remote = create_dispatcher(local, user_only.temporal, run.request, config.base, timeline)
        return remote, local
    return local, local
