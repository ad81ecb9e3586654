"""Runs in brief, as JSON. What is unknown or does not apply is null."""

import asyncio
from typing import Any

from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT
from cyberined.model.run import Run
from cyberined.runs.dropped import all_current
from cyberined.runs.index import list_runs, of_broken_ref, requests_without_a_claim
from cyberined.runs.wheel import driver_of

Report = dict[str, Any]

_ALWAYS = ("mode", "reason", "merge", "winner", "result", "landed", "cost_usd", "title", "created")
_IN_BRIEF = {"format", "id", "state", *_ALWAYS, "updated", "held", "forced", "undone", "request"}


def brief_report(repo: Repository, run: Run) -> Report:
    is_ours = run.home == repo.identity
    driver = driver_of(repo, run.id) if is_ours and (run.active or run.waiting_for) else None
    return run.model_dump(mode="json", include=_IN_BRIEF) | {
        "target": run.brief and run.brief.target,
        "dropped": run.dropped,
        "driven": run.active and driver is not None if is_ours else None,
        "suspended": driver is not None and driver.is_suspended() if is_ours else None,
        "waiting_for": run.waiting_for if driver or not is_ours else None,
    }


def waiting_report(run_id: str, reason: str) -> Report:
    return _without_a_run(run_id, "queued", reason)


async def listing(repo: Repository, most: int | None) -> list[Report]:
    """Newest first."""
    runs, doubtful = await asyncio.gather(list_runs(repo, most), requests_without_a_claim(repo))
    unreadable = {
        run.id: run.reason
        for run in (*map(of_broken_ref, doubtful.broken), *runs)
        if not isinstance(run, Run)
    }
    rows = []
    if doubtful.tips:
        from cyberined.operations.lookup import unclaimed  # seldom needed, and slow to import

        waiting = [one for one in await unclaimed(repo) if one.run_id not in unreadable]
        rows += [waiting_report(one.run_id, one.in_full()) for one in waiting]
    rows += [_without_a_run(name, "unreadable", reason) for name, reason in unreadable.items()]
    readable = await all_current(
        repo, [run for run in runs if isinstance(run, Run) and run.id not in unreadable]
    )
    return rows + [brief_report(repo, run) for run in readable]


def _without_a_run(run_id: str, state: str, reason: str) -> Report:
    return {
        "format": FORMAT,
        "id": run_id,
        **dict.fromkeys(_ALWAYS),
        "state": state,
        "reason": reason,
    }
