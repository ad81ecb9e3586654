"""Runs in brief, as JSON. What is unknown or does not apply is null."""

import asyncio
from typing import Any

from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT
from cyberined.model.run import Run
from cyberined.runs.index import list_runs, requests_without_a_claim
from cyberined.runs.wheel import is_driven

Report = dict[str, Any]

_ALWAYS = ("mode", "reason", "merge", "winner", "result", "landed", "cost_usd", "title", "created")
_IN_BRIEF = {"format", "id", "state", *_ALWAYS, "updated", "held", "forced", "undone", "request"}


def brief_report(repo: Repository, run: Run) -> Report:
    return run.model_dump(mode="json", include=_IN_BRIEF) | {
        "target": run.brief and run.brief.target,
        "driven": run.active and is_driven(repo, run.id) if run.home == repo.identity else None,
    }


def waiting_report(run_id: str, reason: str) -> Report:
    return _without_a_run(run_id, "queued", reason)


async def listing(repo: Repository, most: int | None) -> list[Report]:
    """Newest first."""
    runs, doubtful = await asyncio.gather(list_runs(repo, most), requests_without_a_claim(repo))
    rows = []
    if doubtful:
        from cyberined.operations.lookup import unclaimed  # seldom needed, and slow to import

        rows += [waiting_report(one.run_id, one.in_full()) for one in await unclaimed(repo)]
    for run in runs:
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
