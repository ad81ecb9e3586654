"""The jobs of a commit on GitHub: statuses, check runs and the runs of Actions.

A fine-grained token cannot read a private repository's check runs, so other Apps' checks are not
seen. With such a token, a cancelled job counts as timed out if it ended within two minutes after a
`timeout-minutes` that the workflow gives as a number, or after the default of six hours.
"""

import base64
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import quote

from pydantic import Field
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from cyberined.forges.base import RefusedError, suppress_refusal
from cyberined.forges.jobs import Job, State, state_of_status
from cyberined.forges.logs import LOG_BYTES
from cyberined.forges.memo import Memo
from cyberined.forges.rest import Reply, RestClient
from cyberined.model.names import Oid
from cyberined.text import both_ends

KEPT_SECONDS = 600
"""How long a costly answer is kept, if nothing shows that it has changed."""

_FAILURES = ("failure", "timed_out", "startup_failure")
_NEED_A_PERSON = ("waiting", "action_required")
_TIMED_OUT = "exceeded the maximum execution time"
_DEFAULT_MINUTES = 360
_TIME_TO_STOP = timedelta(minutes=2)


class _Status(Reply):
    context: str
    state: str
    description: str | None = None
    target_url: str | None = None


class _Run(Reply):
    """What a check run, a workflow's run and a job of one have in common."""

    id: int
    status: str | None = None
    conclusion: str | None = None
    html_url: str | None = None

    @property
    def state(self) -> State:
        if self.status in _NEED_A_PERSON or self.conclusion in _NEED_A_PERSON:
            return "waiting"
        if self.status != "completed":
            return "running"
        return "failed" if self.conclusion in _FAILURES else "ended"


class _App(Reply):
    slug: str = ""


class _Output(Reply):
    title: str | None = None
    summary: str | None = None
    text: str | None = None


class _Suite(Reply):
    id: int


class _Check(_Run):
    """A check run, or a job of Actions, which has the id of its check run."""

    name: str
    started_at: datetime | None = None
    completed_at: datetime | None = None
    app: _App | None = _App(slug="github-actions")
    check_suite: _Suite | None = None
    output: _Output = _Output()

    @property
    def is_of_actions(self) -> bool:
        return bool(self.app and self.app.slug == "github-actions")

    @property
    def suite(self) -> int | None:
        return self.check_suite.id if self.check_suite else None

    @property
    def matrix(self) -> str:
        """Its name without the values of a matrix, as `test` for `test (linux)`."""
        return self.name.partition(" (")[0]

    def as_job(self, repo: str) -> Job:
        output = (self.output.title, self.output.summary, self.output.text)
        summary = both_ends("\n".join(filter(None, output)), LOG_BYTES)
        job = Job(self.name, self.state, self.html_url, summary)
        if self.is_of_actions:
            return job._replace(log_path=f"{repo}/actions/jobs/{self.id}/logs")
        return job._replace(state="waiting") if job.state == "running" else job


class _WorkflowRun(_Run):
    path: str
    workflow_id: int
    event: str
    head_sha: str
    check_suite_id: int | None = None
    updated_at: datetime


class _Annotation(Reply):
    message: str | None = None


class _File(Reply):
    content: str = ""


class _WorkflowJob(Reply):
    minutes: float | str = Field(_DEFAULT_MINUTES, alias="timeout-minutes")


class _Workflow(Reply):
    jobs: dict[str, _WorkflowJob]


class GitHubCI:
    def __init__(self, api: RestClient, project: str) -> None:
        self._api, self._repo = api, f"repos/{quote(project)}"
        self._may_read_checks = Memo[bool](KEPT_SECONDS, settling_seconds=0)
        self._jobs = Memo[list[Job]](KEPT_SECONDS)

    async def jobs(self, commit: Oid) -> list[Job]:
        path = f"{self._repo}/commits/{commit}/status"
        statuses = [
            Job(one.context, state_of_status(one.state), one.target_url, one.description or "")
            for one in await self._api.linked_pages(_Status, path, "statuses")
        ]
        if await self._may_read_checks.get(None, partial(self._try_check_runs, commit)):
            checks = await self._check_runs(commit)
            jobs = await self._jobs.get(commit, partial(self._by_checks, commit, checks), checks)
        else:
            runs = await self._workflow_runs(commit)
            jobs = await self._jobs.get(commit, partial(self._by_runs, runs), runs)
        if any(job.state == "running" for job in jobs):
            self._jobs.forget(commit)
        return jobs + statuses

    async def _try_check_runs(self, commit: Oid) -> bool:
        with suppress_refusal(403):  # a fine-grained token has no permission for checks
            await self._check_runs(commit)
            return True
        return False

    async def _check_runs(self, commit: Oid) -> list[_Check]:
        path = f"{self._repo}/commits/{commit}/check-runs"
        return await self._api.linked_pages(_Check, path, "check_runs", filter="latest")

    async def _workflow_runs(self, commit: Oid) -> list[_WorkflowRun]:
        path = f"{self._repo}/actions/runs"
        with suppress_refusal(404):  # the server has no Actions
            return await self._api.linked_pages(
                _WorkflowRun, path, "workflow_runs", head_sha=commit
            )
        return []

    async def _jobs_of(self, run: _WorkflowRun) -> list[_Check]:
        path = f"{self._repo}/actions/runs/{run.id}/jobs"
        return await self._api.linked_pages(_Check, path, "jobs", filter="latest")

    async def _by_checks(self, commit: Oid, checks: list[_Check]) -> list[Job]:
        runs: list[_WorkflowRun] = []
        with suppress_refusal(403):  # the token may not read Actions
            runs = await self._workflow_runs(commit)
        suites = {run.check_suite_id for run in runs}
        jobs = await self._convert([one for one in checks if one.suite not in suites], None)
        for run in _latest(runs):
            own = [one for one in checks if one.suite == run.check_suite_id]
            if run.state == "failed" and all(one.state != "failed" for one in own):
                own = await self._jobs_of(run)  # it may have failed since the checks were read
            jobs += await self._convert(own, run)
        return jobs

    async def _by_runs(self, runs: list[_WorkflowRun]) -> list[Job]:
        jobs = []
        for run in _latest(runs):
            jobs += await self._convert(await self._jobs_of(run), run)
        return jobs

    async def _convert(self, checks: Sequence[_Check], run: _WorkflowRun | None) -> list[Job]:
        # One job's failure cancels the rest of its matrix.
        broken = {one.matrix for one in checks if one.state == "failed"}
        jobs = []
        for one in checks:
            job = one.as_job(self._repo)
            is_unexplained = one.conclusion == "cancelled" and one.matrix not in broken
            if is_unexplained and one.is_of_actions and await self._timed_out(one, run):
                job = job._replace(state="failed", summary=f"It {_TIMED_OUT}.")
            jobs.append(job)
        if run and run.state == "failed" and not jobs:
            summary = f"The workflow {run.path} could not start, as happens when it is invalid."
            jobs.append(Job(run.path, "failed", run.html_url, summary, is_workflow=True))
        elif run and run.state in ("running", "waiting"):
            # A job that needs another has no check run until it starts.
            jobs.append(Job(run.path, run.state, run.html_url, is_workflow=True))
        return jobs

    async def _timed_out(self, job: _Check, run: _WorkflowRun | None) -> bool:
        """Say whether a cancelled job had reached its `timeout-minutes`."""
        if job.suite is not None:
            path = f"{self._repo}/check-runs/{job.id}/annotations"
            notes = await self._api.linked_pages(_Annotation, path)
            return any(_TIMED_OUT in (one.message or "") for one in notes)
        # Without the permission for checks, only its duration tells.
        if not (run and job.started_at and job.completed_at):
            return False
        duration = job.completed_at - job.started_at
        return any(limit <= duration <= limit + _TIME_TO_STOP for limit in await self._limits(run))

    async def _limits(self, run: _WorkflowRun) -> list[timedelta]:
        """List the limits on time that the workflow's file gives its jobs as plain numbers."""
        path = f"{self._repo}/contents/{quote(run.path.partition('@')[0])}"
        with suppress(RefusedError, YAMLError, ValueError, OverflowError):
            file = await self._api.get(_File, path, ref=run.head_sha)
            workflow = YAML(typ="safe", pure=True).load(base64.b64decode(file.content))
            minutes = (job.minutes for job in _Workflow.model_validate(workflow).jobs.values())
            return [timedelta(minutes=one) for one in minutes if not isinstance(one, str)]
        return []


def _latest(runs: list[_WorkflowRun]) -> list[_WorkflowRun]:
    by_age = sorted(runs, key=lambda run: run.id)
    return list({(run.workflow_id, run.event): run for run in by_age}.values())
