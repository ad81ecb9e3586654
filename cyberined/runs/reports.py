"""What readers are told: runs in brief and in full, dropped landings, and each engine's record."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

from cyberined.git.commits import graft, merge_trees, missing_from, tree_of
from cyberined.git.repository import Repository
from cyberined.model.base import FORMAT
from cyberined.model.candidates import SYNTHESIS, Candidate
from cyberined.model.engine import EngineSpec
from cyberined.model.names import Oid
from cyberined.model.run import Run
from cyberined.model.steps import CheckResult, ChunkResult, JobResult, PlanResult
from cyberined.runs.journal import Journal
from cyberined.runs.lock import driver_of
from cyberined.runs.lookup import list_runs, of_broken_ref, requests_without_a_claim

Report = dict[str, Any]

_ALWAYS = ("mode", "reason", "merge", "winner", "result", "landed", "cost_usd", "title", "created")
_IN_BRIEF = {"format", "id", "state", *_ALWAYS, "updated", "held", "forced", "undone", "request"}
_IN_FULL = {
    *("input_tokens", "output_tokens", "unpriced_jobs", "decided_by", "explanation", "matrix"),
    *("new_tests", "doubts", "notices", "pull_request", "review", "analysis", "candidates"),
}
_NEW_FOR_ATTEMPTS = 3
_RUNS_FOR_A_LINEUP = 200


async def current(repo: Repository, run: Run) -> Run:
    return (await all_current(repo, [run]))[0]


async def all_current(repo: Repository, runs: Sequence[Run]) -> list[Run]:
    """The runs as their targets show them now: one whose landing is gone is `ready` again."""
    landings: dict[str, set[Oid]] = defaultdict(set)
    for run in runs:
        if target := _landed_on(repo, run):
            landings[target].update(filter(None, (run.landed, run.undone)))
    gone = await missing_from(repo.git, landings)
    return [_without(run, gone.get(_landed_on(repo, run) or "", set())) for run in runs]


async def target_has_changes(repo: Repository, run: Run) -> bool:
    """Whether the target has all of the result in some form, as it does after a rebase."""
    assert run.brief
    assert run.result
    tip = await repo.branch_tip(run.brief.target)
    if tip is None:
        return False
    merged = await merge_trees(repo.git, await graft(repo.git, tip, run.brief.base), run.result)
    return not merged.conflicts and merged.tree == await tree_of(repo.git, tip)


def _landed_on(repo: Repository, run: Run) -> str | None:
    # In a clone, the branch may only be behind.
    return run.brief.target if run.landed and run.brief and run.home == repo.identity else None


def _without(run: Run, gone: set[Oid]) -> Run:
    if not (run.brief and run.landed) or (run.undone and run.undone not in gone):
        return run
    landed, target = f"landed as {run.landed[:12]}", run.brief.target
    if run.landed in gone:
        return run.with_(
            **dict.fromkeys(("merge", "landed", "landing", "undone", "reverting")),
            state="ready",
            reason=f"dropped: it {landed}, which is no longer part of {target}. "
            f"`cyberine land {run.id}` lands it again.",
            dropped=run.landed,
            held=True,
            forced=False,
        )
    if run.undone:
        reason = f"{landed}; its revert {run.undone[:12]} is no longer part of {target}"
        return run.with_(undone=None, reverting=None, reason=reason)
    return run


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
        from cyberined.runs.lookup import unclaimed  # seldom needed, and slow to import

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


async def full_report(journal: Journal) -> Report:
    run = await current(journal.repo, journal.run)
    planned = (await journal.outcomes(PlanResult))[-1:]
    chunks = {chunk.id: chunk for chunk in await journal.outcomes(ChunkResult)}
    jobs, checks = await journal.outcomes(JobResult), await journal.outcomes(CheckResult)
    return {
        **brief_report(journal.repo, run),
        **run.model_dump(mode="json", include=_IN_FULL),
        "base": run.brief and run.brief.base,
        "plan": planned[0].model_dump(mode="json", exclude={"kind"}) if planned else None,
        "chunks": [chunk.model_dump(mode="json", exclude={"kind"}) for chunk in chunks.values()],
        "jobs": [job.model_dump(mode="json", exclude={"kind", "answer"}) for job in jobs],
        "checks": [check.model_dump(mode="json", exclude={"kind"}) for check in checks],
    }


class EngineStats(NamedTuple):
    engine: str
    attempts: int
    pass_rate: float | None
    """Of the attempts in runs with a check."""
    win_rate: float | None
    """Of the attempts in contests that one of several competitors won."""
    undone: int
    median_seconds: float
    median_cost_usd: float | None


async def engine_stats(repo: Repository, most: int | None = None) -> list[EngineStats]:
    attempts: defaultdict[str, list[tuple[Run, Candidate]]] = defaultdict(list)
    for run in await list_runs(repo, most):
        if not isinstance(run, Run) or run.active:
            continue
        for candidate in run.candidates:
            if candidate.name != SYNTHESIS and not candidate.degraded:
                attempts[candidate.engine].append((run, candidate))
    return [_stats_of(engine, attempts[engine]) for engine in sorted(attempts)]


async def best_first(repo: Repository, engines: Sequence[str]) -> list[str]:
    """By record, but with one engine that has hardly had a turn in second place."""
    known = await engine_stats(repo, _RUNS_FOR_A_LINEUP)
    own = {
        name: [one for one in known if EngineSpec.parse(one.engine).name == name]
        for name in engines
    }
    tried = [
        name for name in engines if sum(one.attempts for one in own[name]) >= _NEW_FOR_ATTEMPTS
    ]
    new = [name for name in engines if name not in tried]
    tried.sort(key=lambda name: -max(map(_merit, own[name])))
    return [*tried[:1], *new[:1], *tried[1:], *new[1:]]


def _merit(standing: EngineStats) -> float:
    regretted = 2 * standing.undone / standing.attempts
    return (standing.pass_rate or 0) + (standing.win_rate or 0) - regretted


def _stats_of(engine: str, attempts: Sequence[tuple[Run, Candidate]]) -> EngineStats:
    checked = [one for run, one in attempts if run.brief and run.brief.settings.check]
    contested = [
        (run, one)
        for run, one in attempts
        if run.winner not in (None, SYNTHESIS) and len(run.candidates) > 1
    ]
    costs = [one.cost_usd for _, one in attempts if one.cost_usd is not None]
    return EngineStats(
        engine,
        len(attempts),
        _share(one.check == "passed" for one in checked),
        _share(run.winner == one.name for run, one in contested),
        sum(bool(run.undone) and run.winner == one.name for run, one in attempts),
        median(one.seconds for _, one in attempts),
        median(costs) if costs else None,
    )


def _share(outcomes: Iterable[bool]) -> float | None:
    listed = list(outcomes)
    return sum(listed) / len(listed) if listed else None
