"""The seam between a run and wherever its jobs and checks happen."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from cyberined.model.steps import CheckResult, CheckSpec, JobResult, JobSpec, StepId

Recorder = Callable[[StepId, JobResult], Awaitable[None]]
"""A worker holds on to a job's worktree until this has returned, so no crash falls in between."""


Note = Callable[[str], Awaitable[None]]


class Timeline(Protocol):
    async def note(self, event: str) -> None: ...

    async def notice(self, text: str) -> None:
        """As `note`, and the verdict says it too."""


class Worker(Protocol):
    """Serves one run. A step on another machine outlives its call, for a later driver to attach."""

    async def run_job(self, order: JobSpec, record: Recorder) -> JobResult: ...

    async def run_check(self, order: CheckSpec) -> CheckResult: ...

    async def can_call(self, provider: str) -> bool:
        """Whether `api:PROVIDER` would have its key."""

    async def stop(self, ticket: StepId) -> None:
        """End a step whose call was cancelled."""

    async def recover(self, record: Recorder) -> None:
        """End all such steps, and record the jobs that were interrupted or that ended unheard."""
