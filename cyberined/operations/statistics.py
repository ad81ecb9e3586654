"""How each engine has done in this repository's contests."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from cyberined.git.repository import Repository
from cyberined.model.contest import SYNTHESIS, Candidate
from cyberined.model.engine import EngineSpec
from cyberined.model.run import Run
from cyberined.runs.index import list_runs

_NEW_FOR_ATTEMPTS = 3
_RUNS_FOR_A_LINEUP = 200


class Standing(NamedTuple):
    engine: str
    attempts: int
    pass_rate: float | None
    """Of the attempts in runs with a check."""
    win_rate: float | None
    """Of the attempts in contests that one of several competitors won."""
    undone: int
    median_seconds: float
    median_cost_usd: float | None


async def standings(repo: Repository, most: int | None = None) -> list[Standing]:
    attempts: defaultdict[str, list[tuple[Run, Candidate]]] = defaultdict(list)
    for run in await list_runs(repo, most):
        if not isinstance(run, Run) or run.active:
            continue
        for candidate in run.candidates:
            if candidate.name != SYNTHESIS and not candidate.degraded:
                attempts[candidate.engine].append((run, candidate))
    return [_standing(engine, attempts[engine]) for engine in sorted(attempts)]


async def best_first(repo: Repository, engines: Sequence[str]) -> list[str]:
    """By record, but with one engine that has hardly had a turn in second place."""
    known = await standings(repo, _RUNS_FOR_A_LINEUP)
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


def _merit(standing: Standing) -> float:
    regretted = 2 * standing.undone / standing.attempts
    return (standing.pass_rate or 0) + (standing.win_rate or 0) - regretted


def _standing(engine: str, attempts: Sequence[tuple[Run, Candidate]]) -> Standing:
    checked = [one for run, one in attempts if run.brief and run.brief.settings.check]
    contested = [
        (run, one)
        for run, one in attempts
        if run.winner not in (None, SYNTHESIS) and len(run.candidates) > 1
    ]
    costs = [one.cost_usd for _, one in attempts if one.cost_usd is not None]
    return Standing(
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
