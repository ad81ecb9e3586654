"""Calling a planner for a request that does not become a run, as a dry run and `plan` do."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from cyberined.config.files import read_user_settings
from cyberined.git.repository import Repository
from cyberined.judging.check import require_setup
from cyberined.model.base import evolve
from cyberined.model.engine import Role
from cyberined.model.names import RunId
from cyberined.model.request import Request
from cyberined.model.run import Run
from cyberined.model.steps import JobResult, Prompt, StepId, key_of
from cyberined.planning.planner import CallPlanner
from cyberined.runs.jobs import job_spec, workers_for
from cyberined.runs.pauses import wait_out
from cyberined.runs.spending import budget_pause, note_cost
from cyberined.system.files import remove_tree
from cyberined.workers.base import Worker
from cyberined.workspace.pool import log_directory


@asynccontextmanager
async def unrecorded_jobs(
    repo: Repository, run: Run, request: Request, role: Role = "plan"
) -> AsyncIterator[tuple[Worker, CallPlanner]]:
    """Yield a worker, and a function that runs a job on it. Only the jobs' cost is recorded."""
    # A run of the same id may exist, whose logs and interrupted jobs are not to be removed below.
    run = evolve(run, id=RunId(f"planning-{secrets.token_hex(4)}"))
    worker, _ = workers_for(repo, run, read_user_settings().user_only)

    async def count_cost(_: StepId, job: JobResult) -> None:
        note_cost(run.id, job)

    async def call(name: str, engine: str, prompt: Prompt) -> JobResult:
        await wait_out(budget_pause)
        about = job_spec(
            run.config,
            request,
            StepId(run=run.id, key=key_of(name, engine)),
            name=name,
            role=role,
            engine=engine,
            start=run.config.start,
            prompt=prompt,
        )
        spec = evolve(about, max_cost_usd=run.config.settings.limits.budget_usd)
        job = await worker.run_job(spec, count_cost)
        require_setup(run, job, "Fix that, then try again.")
        return job

    try:
        yield worker, call
    finally:
        await worker.recover(count_cost)
        remove_tree(log_directory(repo, run.id))
