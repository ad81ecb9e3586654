"""Who goes on with a job when its engine hits a usage limit, or turns out to have no login."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cyberined.model.outcomes import Job

_MOST_TURNS_EACH = 4


class Shift(NamedTuple):
    engine: str
    not_before: datetime | None = None


def next_shift(engines: Sequence[str], so_far: Sequence[Job], patience: float) -> Shift | None:
    """An engine that has not had a turn; else the first to come back; None if none will in time."""
    latest = {job.engine: job for job in so_far}
    if fresh := [engine for engine in engines if engine not in latest]:
        return Shift(fresh[0])
    returning = [
        Shift(engine, job.failure.resets_at)
        for engine, job in latest.items()
        if job.failure
        and job.failure.kind == "limit"
        and job.failure.resets_at
        and job.failure.resets_at - job.started < timedelta(seconds=job.seconds + patience)
        and sum(other.engine == engine for other in so_far) < _MOST_TURNS_EACH
    ]
    return min(returning, key=lambda shift: shift.not_before or datetime.max, default=None)
