"""When a run's landing and its costs happened, so that each counts in the right period.

A run's `updated` does not say: dismissing an old run, or a refused `undo`, moves that too.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from cyberined.git.commits import commit_times
from cyberined.git.repository import Repository
from cyberined.model.engine import Usage
from cyberined.model.names import RunId
from cyberined.model.run import Run
from cyberined.model.run_json import UnreadableRunError
from cyberined.model.steps import JobResult
from cyberined.runs.journal import Journal


class Times(NamedTuple):
    landed: datetime | None
    undone: datetime | None
    stopped: datetime | None
    """When it came to be as it is: landed, undone or otherwise at rest. None while it is active."""


async def times_of(repo: Repository, runs: Sequence[Run]) -> dict[RunId, Times]:
    """Date each landing and revert by its commit, or by the run if this clone lacks that."""
    commits = {one for run in runs for one in (run.landed, run.undone) if one}
    committed = await commit_times(repo.git, commits) if commits else {}

    def times(run: Run) -> Times:
        recorded = run.stopped or run.updated
        landed = committed.get(run.landed, recorded) if run.landed else None
        undone = committed.get(run.undone, recorded) if run.undone else None
        return Times(landed, undone, None if run.active else undone or landed or recorded)

    return {run.id: times(run) for run in runs}


class Cost(NamedTuple):
    cost_usd: float | None = None
    """None if no job's cost is known."""
    cost_estimated: bool = False
    unpriced_jobs: int = 0

    @classmethod
    def of(cls, usage: Usage, unpriced_jobs: int) -> Self:
        return cls(usage.cost_usd, usage.cost_estimated, unpriced_jobs)

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        costs = list(parts)
        known = [one.cost_usd for one in costs if one.cost_usd is not None]
        return cls(
            sum(known) if known else None,
            any(one.cost_estimated for one in costs),
            sum(one.unpriced_jobs for one in costs),
        )


async def cost_since(repo: Repository, run: Run, since: datetime) -> Cost:
    """Add up those of a run's jobs that started in the period."""
    if run.created >= since:
        return Cost.of(run.usage, run.unpriced_jobs)
    jobs: list[JobResult] = []
    with suppress(UnreadableRunError):  # `doctor` reports it
        if run.updated >= since and (journal := await Journal.open(repo, run.id)):
            jobs = await journal.results(JobResult)
    used = [job.usage for job in jobs if job.called and job.started >= since]
    return Cost.of(sum(used, Usage()), sum(usage.cost_usd is None for usage in used))
