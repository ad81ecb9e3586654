"""The seam between a run and wherever its jobs and checks happen."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from cyberined.model.orders import CheckOrder, JobOrder, Ticket
from cyberined.model.outcomes import Check, Job

Recorder = Callable[[Ticket, Job], Awaitable[None]]
"""A worker holds on to a job's worktree until this has returned, so no crash falls in between."""


class Worker(Protocol):
    async def run_job(self, order: JobOrder, record: Recorder) -> Job: ...

    async def run_check(self, order: CheckOrder) -> Check: ...
