"""The seam between a run and wherever its jobs and checks happen."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from cyberined.model.orders import CheckOrder, JobOrder, Ticket
from cyberined.model.outcomes import Check, Job

Recorder = Callable[[Ticket, Job], Awaitable[None]]
"""A worker holds on to a job's worktree until this has returned, so no crash falls in between."""


Note = Callable[[str], Awaitable[None]]


class Timeline(Protocol):
    async def note(self, event: str) -> None: ...

    async def notice(self, text: str) -> None:
        """As `note`, and the verdict says it too."""


class Worker(Protocol):
    """Serves one run. A step on another machine outlives its call, for a later driver to attach."""

    async def run_job(self, order: JobOrder, record: Recorder) -> Job: ...

    async def run_check(self, order: CheckOrder) -> Check: ...

    async def can_call(self, provider: str) -> bool:
        """Whether `api:PROVIDER` would have its key."""

    async def stop(self, ticket: Ticket) -> None:
        """End a step whose call was cancelled."""

    async def recover(self, record: Recorder) -> None:
        """End all such steps, and record the jobs that were cut short or that ended unheard."""
