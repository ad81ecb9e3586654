"""The jobs of CI on any forge, and which of them count."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from cyberined.forges.base import APPROVAL_STATUS, Checks, FailedJob

State = Literal["running", "waiting", "failed", "ended"]
"""Only the forge's own CI is `running`. What passed, or was skipped or cancelled, has `ended`."""

_IN_QUEUE = "It failed in the merge queue, together with the target and the changes ahead of it."
# Gitea's Actions, Woodpecker, Drone and Travis name a status after the event as well as the job.
_EVENT = re.compile(
    r" \((push|pull_request\w*)\)$"
    r"|^(?P<service>ci/woodpecker|continuous-integration/(drone|travis-ci))/(pr|push)\b"
)


class Job(NamedTuple):
    """The latest try of a job, or the status that an outside service has set."""

    name: str
    state: State
    url: str | None = None
    summary: str = ""
    log_path: str | None = None
    is_workflow: bool = False
    """Whether it stands for the jobs of a workflow that have not started, whatever their names."""


def summarise(
    jobs: Iterable[Job],
    required: Iterable[str] = (),
    matches: Callable[[str, str], bool] = operator.eq,
) -> Checks:
    """Sum up the jobs whose name `matches` a required name, or all jobs if none is required."""
    counted = [job for job in jobs if job.name != APPROVAL_STATUS]
    remark = ""
    if wanted := set(required) - {APPROVAL_STATUS}:
        found = {one: {job for job in counted if matches(job.name, one)} for one in wanted}
        needed = set[Job]().union(*found.values())
        if not all(found.values()):
            needed |= {job for job in counted if job.is_workflow}
        # A required job often does no more than sum up others.
        if others := [job.name for job in counted if job.state == "failed" and job not in needed]:
            remark = f"These failed too, but are not required: {', '.join(others)}."
        counted = [job for job in counted if job in needed]
    counted = [job._replace(name=_EVENT.sub(r"\g<service>", job.name)) for job in counted]
    failed = {
        job.name: FailedJob(job.name, job.url, f"{job.summary}\n{remark}".strip(), job.log_path)
        for job in counted
        if job.state == "failed"
    }
    pending = frozenset(job.name for job in counted if job.state in ("running", "waiting"))
    return Checks(tuple(failed.values()), pending, any(job.state == "running" for job in counted))


def failures_in_queue(jobs: Iterable[Job]) -> list[Job]:
    """Pick the failures among the jobs of a merge queue's commit, and say where they happened."""
    failed = (job for job in jobs if job.state == "failed")
    return [job._replace(summary=f"{_IN_QUEUE}\n{job.summary}".strip()) for job in failed]


def state_of_status(state: str) -> State:
    """Translate the state of a commit status on GitHub or Gitea."""
    if state in ("failure", "error"):
        return "failed"
    return "waiting" if state == "pending" else "ended"
