"""Runs as JSON. What is unknown or does not apply is null."""

from typing import Any

from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT
from cyberined.model.outcomes import Check, ChunkResult, Job, Planned
from cyberined.model.run import Run
from cyberined.operations.lookup import list_runs, unclaimed
from cyberined.runs.journal import Journal
from cyberined.runs.wheel import is_driven

Report = dict[str, Any]

_ALWAYS = ("mode", "reason", "merge", "winner", "result", "landed", "cost_usd", "title", "created")
_IN_BRIEF = {"format", "id", "state", *_ALWAYS, "updated", "held", "forced", "undone", "request"}
_IN_FULL = {
    *("input_tokens", "output_tokens", "unpriced_jobs", "decided_by", "explanation"),
    *(
        "matrix",
        "new_tests",
        "doubts",
        "notices",
        "pull_request",
        "review",
        "analysis",
        "candidates",
    ),
}


def brief_report(repo: Repository, run: Run) -> Report:
    return run.model_dump(mode="json", include=_IN_BRIEF) | {
        "target": run.brief and run.brief.target,
        "driven": run.active and is_driven(repo, run.id) if run.home == repo.identity else None,
    }


async def full_report(journal: Journal) -> Report:
    run = journal.run
    planned = (await journal.outcomes(Planned))[-1:]
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs, checks = await journal.outcomes(Job), await journal.outcomes(Check)
    return {
        **brief_report(journal.repo, run),
        **run.model_dump(mode="json", include=_IN_FULL),
        "base": run.brief and run.brief.base,
        "plan": planned[0].model_dump(mode="json", exclude={"kind"}) if planned else None,
        "chunks": [chunk.model_dump(mode="json", exclude={"kind"}) for chunk in chunks.values()],
        "jobs": [job.model_dump(mode="json", exclude={"kind", "answer"}) for job in jobs],
        "checks": [check.model_dump(mode="json", exclude={"kind"}) for check in checks],
    }


def waiting_report(run_id: str, reason: str) -> Report:
    return _without_a_run(run_id, "queued", reason)


async def listing(repo: Repository, most: int | None) -> list[Report]:
    """Newest first."""
    rows = [waiting_report(one.run_id, one.in_full()) for one in await unclaimed(repo)]
    for run in await list_runs(repo, most):
        rows.append(
            brief_report(repo, run)
            if isinstance(run, Run)
            else _without_a_run(run.id, "unreadable", run.reason)
        )
    return rows


def _without_a_run(run_id: str, state: str, reason: str) -> Report:
    return {
        "format": FORMAT,
        "id": run_id,
        **dict.fromkeys(_ALWAYS),
        "state": state,
        "reason": reason,
    }
