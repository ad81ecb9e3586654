"""The jobs of a pipeline on GitLab."""

from datetime import datetime

from cyberined.forges.base import suppress_refusal
from cyberined.forges.jobs import Job, State
from cyberined.forges.rest import Reply, RestClient

_ENDED = ("success", "failed", "canceled", "skipped")
_BLOCKED = ("manual", "scheduled")
_MAX_DEPTH = 3  # of pipelines that trigger others


class Pipeline(Reply):
    id: int
    project_id: int
    sha: str
    ref: str
    status: str
    source: str | None = None
    created_at: datetime
    web_url: str | None = None

    @property
    def is_of_a_train(self) -> bool:
        return self.ref.startswith("refs/merge-requests/") and self.ref.endswith("/train")


class _Job(Reply):
    """A job, a trigger of another pipeline, or the status that an outside service has set."""

    id: int
    name: str
    status: str
    allow_failure: bool | None = None
    web_url: str | None = None
    target_url: str | None = None
    description: str | None = None
    failure_reason: str | None = None
    downstream_pipeline: Pipeline | None = None

    def as_job(self, *, may_run: bool, log_path: str | None = None) -> Job:
        state: State = "running" if may_run and self.status not in _BLOCKED else "waiting"
        if self.status in _ENDED:
            state = "failed" if self.status == "failed" else "ended"
        summary = self.failure_reason or self.description or ""
        return Job(self.name, state, self.web_url or self.target_url, summary, log_path)


async def jobs_of(api: RestClient, pipeline: Pipeline, depth: int = _MAX_DEPTH) -> list[Job]:
    """List the jobs that decide a pipeline's outcome, with those of the pipelines it triggered."""
    if pipeline.status in ("success", "skipped"):
        return []
    # A fork's pipeline runs in the fork, or in the target if a member has started it.
    project = f"projects/{pipeline.project_id}"
    own = await _latest(api, f"{project}/pipelines/{pipeline.id}/jobs")
    triggers = await _latest(api, f"{project}/pipelines/{pipeline.id}/bridges")
    path = f"{project}/repository/commits/{pipeline.sha}/statuses"
    statuses = await _latest(api, path, pipeline_id=str(pipeline.id))
    # A job is `created` until those before it have ended, which a manual one may never do.
    is_blocked = pipeline.status in _BLOCKED or any(
        one.status in _BLOCKED for one in own + triggers
    )

    def may_run(job: _Job) -> bool:
        return not (is_blocked and job.status == "created")

    jobs = [
        one.as_job(may_run=may_run(one), log_path=f"{project}/jobs/{one.id}/trace") for one in own
    ]
    for one in triggers:
        below = []
        if one.downstream_pipeline and one.status != "success" and depth:
            below = await jobs_of(api, one.downstream_pipeline, depth - 1)
        below = [job._replace(name=f"{one.name}: {job.name}") for job in below]
        jobs += below or [one.as_job(may_run=may_run(one))]
    names = {one.name for one in own + triggers}
    jobs += [one.as_job(may_run=False) for one in statuses if one.name not in names]
    if pipeline.status == "failed" and all(job.state == "ended" for job in jobs):
        jobs.append(Job("pipeline", "failed", pipeline.web_url, "It failed with no job to show."))
    return jobs


async def _latest(api: RestClient, path: str, **query: str) -> list[_Job]:
    jobs: list[_Job] = []
    with suppress_refusal(403, 404):  # another project's pipeline may be closed to us
        jobs = await api.linked_pages(_Job, path, **query)
    latest = {job.name: job for job in sorted(jobs, key=lambda job: job.id)}.values()
    return [job for job in latest if not job.allow_failure]
