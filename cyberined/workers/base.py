"""The interface between a run and the machine that runs its jobs and checks."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from cyberined.model.check_reply import Checker
from cyberined.model.steps import CheckResult, CheckSpec, JobResult, JobSpec, StepId

Recorder = Callable[[StepId, JobResult], Awaitable[None]]
"""Records a job. The worker keeps the worktree until this returns, so a crash loses nothing."""


class Timeline(Protocol):
    async def note(self, event: str) -> None: ...

    async def notice(self, text: str) -> None:
        """Add an event to the run's timeline, and to its verdict too."""


class Worker(Protocol):
    """Runs one run's steps. A remote step outlives its call, so a later driver can attach to it."""

    async def run_job(
        self, spec: JobSpec, record: Recorder, checker: Checker | None = None
    ) -> JobResult:
        """Run a job, whose `cyberine check` is answered by `checker`."""

    async def run_check(self, spec: CheckSpec) -> CheckResult: ...

    async def can_call(self, provider: str) -> bool:
        """Say whether `api:PROVIDER` would have its key."""

    async def stop(self, step_id: StepId) -> None:
        """Stop a step whose call was cancelled."""

    async def recover(self, record: Recorder) -> None:
        """Stop all steps that have no caller, and record the jobs that are not yet recorded."""
