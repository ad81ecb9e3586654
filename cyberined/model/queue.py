"""The order in which queued runs start. The daemon and `status` both work it out from the runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import groupby

from cyberined.model.base import NEVER
from cyberined.model.run import Run


def latest_starts(runs: Iterable[Run]) -> dict[str | None, datetime]:
    """Return, by requester, when the latest of their runs started."""
    started = sorted((run for run in runs if run.started), key=lambda run: run.started or NEVER)
    return {run.requester: run.started or NEVER for run in started}


def in_order(runs: Iterable[Run], last_started: Mapping[str | None, datetime]) -> Iterator[Run]:
    """Yield the runs that have started before, and then the others by priority.

    Within one priority the requesters take turns, and each one's runs go oldest first.
    """
    waiting = sorted(runs, key=lambda run: (-run.config.settings.priority, *_arrival(run)))
    yield from sorted((run for run in waiting if run.started), key=lambda run: run.started or NEVER)
    new = [run for run in waiting if not run.started]
    first = {run.requester: run.created for run in reversed(new)}
    by_turn = sorted(first, key=lambda who: (last_started.get(who, NEVER), first[who]))
    turn = {who: number for number, who in enumerate(by_turn)}
    served = len(turn)
    for _, same_priority in groupby(new, lambda run: run.config.settings.priority):
        rounds: defaultdict[str | None, int] = defaultdict(int)
        ranked = []
        for run in same_priority:
            rounds[run.requester] += 1
            ranked.append(((rounds[run.requester], turn[run.requester]), run))
        for _, run in sorted(ranked, key=lambda pair: pair[0]):
            turn[run.requester], served = served, served + 1
            yield run


def _arrival(run: Run) -> tuple[datetime, int, datetime]:
    # Requests that are pushed together are claimed in no particular order.
    return run.config.requested or run.created, run.config.item or 0, run.created
