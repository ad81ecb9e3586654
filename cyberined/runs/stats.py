"""The figures of `stats`: what came of each requester's runs, and how each engine has done."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from statistics import median
from typing import Any, NamedTuple

from cyberined.git.repository import Repository
from cyberined.git.upstream import RemoteBranch, UnreachableError
from cyberined.model.base import FORMAT
from cyberined.model.run import Run
from cyberined.model.selection import SYNTHESIS, Candidate
from cyberined.runs.lookup import all_current, list_runs
from cyberined.runs.people import names_of
from cyberined.runs.periods import Cost, Times, cost_since, times_of
from cyberined.text import count

_REMOTE_ANSWERS_SECONDS = 15
_ALWAYS = datetime.min.replace(tzinfo=UTC)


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


class Outcomes(NamedTuple):
    """What came of some runs in a period. Each landing, revert and job counts at its own time."""

    runs: int
    """Those that were requested in the period. A backlog counts as its items."""
    needed_a_person: int
    """How many of those runs wait for someone, or had someone step in."""
    landed: int
    """Whether or not they were reverted later."""
    reverted: int
    cost_usd: float | None
    cost_estimated: bool
    unpriced_jobs: int
    median_seconds_to_land: float | None
    """From the request."""


class Stats(NamedTuple):
    since: datetime | None
    total: Outcomes
    requesters: dict[str | None, Outcomes]
    """By each person's one name, the most runs first. None has the runs that recorded nobody."""
    engines: list[EngineStats]
    """Of the runs that were requested in the period."""
    problems: list[str]
    """Why the figures may be incomplete."""

    def to_json(self) -> dict[str, Any]:
        people = self.requesters.items()
        return {
            "format": FORMAT,
            "since": self.since and self.since.isoformat(),
            "total": self.total._asdict(),
            "requesters": [{"requester": name, **one._asdict()} for name, one in people],
            "problems": self.problems,
        }


class _Share(NamedTuple):
    """What one run adds to a period."""

    is_requested: bool
    needed_a_person: bool
    seconds_to_land: float | None
    is_reverted: bool
    cost: Cost


async def read_stats(repo: Repository, since: datetime | None = None) -> Stats:
    """Read every run, as an old one may have been reverted in the period. Fetch remote targets."""
    listed = await list_runs(repo)
    runs = [run for run in listed if isinstance(run, Run)]
    problems = await _fetch_targets(repo, runs)
    if unreadable := len(listed) - len(runs):
        problems.append(f"{count(unreadable, 'run')} could not be read; see `cyberine doctor`")
    runs, since = await all_current(repo, runs), since and since.astimezone()
    times, names = await times_of(repo, runs), await names_of(repo, runs)
    shares = defaultdict[str | None, list[_Share]](list)
    for run in runs:
        if share := await _share_of(repo, run, since or _ALWAYS, times[run.id]):
            shares[names.get(run.requester or "")].append(share)
    people = sorted(shares, key=lambda name: (-len(shares[name]), name or ""))
    return Stats(
        since,
        _outcomes([share for some in shares.values() for share in some]),
        {name: _outcomes(shares[name]) for name in people},
        _by_engine(run for run in runs if run.created >= (since or _ALWAYS)),
        problems,
    )


async def engine_stats(repo: Repository, limit: int) -> list[EngineStats]:
    """Say how the engines have done in the latest runs."""
    runs = [run for run in await list_runs(repo, limit) if isinstance(run, Run)]
    return _by_engine(await all_current(repo, runs))


async def _fetch_targets(repo: Repository, runs: Sequence[Run]) -> list[str]:
    """Fetch the remote branches that this repository's runs have landed on. Say what fails."""
    own = (run.config for run in runs if run.landed and run.owner == repo.identity)
    for remote, target in dict.fromkeys((one.remote, one.target) for one in own if one.remote):
        try:
            async with asyncio.timeout(_REMOTE_ANSWERS_SECONDS):
                await RemoteBranch(repo, remote, target).fetch()
        except (UnreachableError, TimeoutError) as error:
            why = str(error) or f"{remote} does not answer"
            return [f"reverts since the last fetch are not counted: {why}"]
    return []


async def _share_of(repo: Repository, run: Run, since: datetime, times: Times) -> _Share | None:
    seconds = None
    if times.landed and times.landed >= since:
        seconds = max(0, (times.landed - (run.config.requested or run.created)).total_seconds())
    is_requested = run.created >= since and not run.backlog
    is_reverted = times.undone is not None and times.undone >= since
    cost = await cost_since(repo, run, since)
    if not (is_requested or seconds is not None or is_reverted or any(cost)):
        return None
    return _Share(is_requested, is_requested and _needed_a_person(run), seconds, is_reverted, cost)


def _needed_a_person(run: Run) -> bool:
    """Say whether a run waits for someone or someone has stepped in, other than to merge it."""
    if run.status.standing in ("question", "decision", "held", "ready", "failed"):
        return True
    # A pull request's CI and conflicts start new attempts too.
    was_resumed = run.attempt > 1 and not run.delivery.pull_request
    was_cancelled = run.state == "cancelled" and run.started
    was_picked = run.result and run.result.choice.decided_by == "person"
    was_told = run.instructions or run.delivery.request
    return bool(was_resumed or was_cancelled or was_picked or was_told)


def _outcomes(shares: Sequence[_Share]) -> Outcomes:
    cost = Cost.total(one.cost for one in shares)
    seconds = [one.seconds_to_land for one in shares if one.seconds_to_land is not None]
    return Outcomes(
        runs=sum(one.is_requested for one in shares),
        needed_a_person=sum(one.needed_a_person for one in shares),
        landed=len(seconds),
        reverted=sum(one.is_reverted for one in shares),
        cost_usd=cost.cost_usd,
        cost_estimated=cost.cost_estimated,
        unpriced_jobs=cost.unpriced_jobs,
        median_seconds_to_land=median(seconds) if seconds else None,
    )


def _by_engine(runs: Iterable[Run]) -> list[EngineStats]:
    attempts: defaultdict[str, list[tuple[Run, Candidate]]] = defaultdict(list)
    for run in (run for run in runs if not run.active):
        for candidate in run.work.candidates:
            if candidate.name != SYNTHESIS and not candidate.degraded:
                attempts[candidate.engine].append((run, candidate))
    return [_stats_of(engine, attempts[engine]) for engine in sorted(attempts)]


def _stats_of(engine: str, attempts: Sequence[tuple[Run, Candidate]]) -> EngineStats:
    winners = [(run, one, run.result.choice.winner) for run, one in attempts if run.result]
    won = [run for run, one, winner in winners if winner == one.name]
    costs = [one.cost_usd for _, one in attempts if one.cost_usd is not None]
    return EngineStats(
        engine,
        len(attempts),
        _rate(one.eligible for run, one in attempts if run.config.settings.check),
        _rate(
            winner == one.name
            for run, one, winner in winners
            if winner not in (None, SYNTHESIS) and len(run.work.candidates) > 1
        ),
        sum(run.undone is not None for run in won),
        median(one.seconds for _, one in attempts),
        median(costs) if costs else None,
    )


def _rate(outcomes: Iterable[bool]) -> float | None:
    listed = list(outcomes)
    return sum(listed) / len(listed) if listed else None
